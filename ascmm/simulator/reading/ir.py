"""Reads the text form of PyAsc's IR, which has one operation per line, into a tree."""

import ast
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from textwrap import shorten

from ascmm.dtypes import DTYPES
from ascmm.simulator.faults import Unsupported

DTYPE_NAMES = {dtype.ir: name for name, dtype in DTYPES.items()}
INLINE = "emitasc.verbatim"  # what `asc.inline` becomes
FUSED = ("emitasc.vec_scope", "emitasc.vf_for")
VALUE = re.compile(r"%[\w.-]+(?:#\d+)?")
OPERATION = re.compile(r"(?:(%[\w.-]+)(?::(\d+))? = )?\"?([\w.]*)\"?(.*)")
LOCATION = re.compile(r" loc\((#\w+)\)$")


@dataclass
class IrOp:
    name: str
    text: str  # all that follows the name
    results: list[str]
    location: str = ""  # file:line in the kernel's source
    regions: list[list["IrOp"]] = field(default_factory=list)
    source: tuple[str, int] = ("", 0)  # that file's path, and the line

    @property
    def values(self) -> list[str]:
        return VALUE.findall(self.text)

    @property
    def words(self) -> list[str]:
        return self.text.replace(",", " ").split()

    @property
    def spelling(self) -> str:
        """What identifies the operation: its name or, for an `asc.inline` fragment, its C++."""
        return self.text.split('"')[1] if self.name == INLINE else self.name

    @property
    def method(self) -> str:
        """The last part of its name."""
        return self.name.rpartition(".")[2]

    def attribute(self, name: str) -> str | None:
        """The value of `name = value` among the operation's attributes."""
        found = re.search(rf"\b{name} = (\w+)", self.text)
        return found[1] if found else None

    def walk(self) -> Iterator["IrOp"]:
        """The operations within it, at any depth."""
        for operation in chain.from_iterable(self.regions):
            yield operation
            yield from operation.walk()

    def find(self, name: str) -> list["IrOp"]:
        return [operation for operation in self.walk() if operation.name == name]

    def unsupported(self) -> Unsupported:
        """Names it as the author wrote it, since the compiler's own names mean little to them."""
        if self.name == INLINE:
            return Unsupported(f"the inline code {self.spelling!r} ({self.location})")
        if self.name in FUSED or self.name.endswith(("_reg", "reg_tensor", "get_phy_addr_v2")):
            return Unsupported(f"the code that vf_fusion=True or inline_vf makes ({self.location})")
        name, statement = re.sub(r"^\w+\.|_l\d$", "", self.name), _statement(*self.source)
        if statement and name not in statement and re.search(r"_l\d$", self.name):  # a helper hides it
            statement = f"{name} in {statement}"
        return Unsupported(f"{statement or name} ({self.location})")


def parse(text: str) -> IrOp:
    """The kernel function of a module."""
    aliases = dict(re.findall(r"^(#\w+) = loc\((.*)\)$", text, re.MULTILINE))
    stack = [IrOp("root", "", [], regions=[[]])]
    for line in map(str.strip, text.splitlines()):
        if not line or line.startswith(("#", "^")):  # a location, or the arguments of a `while` loop's body
            continue
        alias = LOCATION.search(line)
        line = line[: alias.start()] if alias else line
        if line.startswith("}") and line.endswith("{"):
            stack[-1].regions.append([])
        elif line.startswith("}"):
            _locate(stack.pop(), alias, aliases)
        elif match := OPERATION.fullmatch(line):
            result, count, name, rest = match.groups()
            results = [f"{result}#{index}" for index in range(int(count))] if count else [result] * bool(result)
            stack[-1].regions[-1].append(operation := IrOp(name, rest, results))
            _locate(operation, alias, aliases)
            if line.endswith("{"):
                operation.regions.append([])
                stack.append(operation)
    (module,) = stack[0].regions[0]
    function = next(operation for operation in module.regions[0] if operation.name == "func.func")
    function.location = function.location or "the kernel"
    for operation in function.walk():  # those that PyAsc's passes add have no line of their own
        operation.location = operation.location or function.location
    return function


def dtype_name(name: str, location: str = "the kernel") -> str:
    if name not in DTYPE_NAMES:
        raise Unsupported(f"values of type {name} ({location})")
    return DTYPE_NAMES[name]


def element_type(op: IrOp) -> str:
    """The type of the elements of the tensor that an operation gives."""
    return dtype_name(re.findall(r"x([a-z]+\d+)>", op.text)[-1], op.location)


def _locate(op: IrOp, alias: re.Match[str] | None, aliases: dict[str, str]) -> None:
    """Give it its line and, where it was inlined, that of the call that led there."""
    if lines := _lines(alias[1], aliases) if alias else []:
        op.source = lines[0]
        op.location = ", called from ".join(f"{Path(path).name}:{line}" for path, line in lines[:2])


def _lines(alias: str, aliases: dict[str, str]) -> list[tuple[str, int]]:
    if place := re.fullmatch(r'"(.*)":(\d+):\d+', aliases[alias]):
        return [(place[1], int(place[2]))]
    return [line for inner in re.findall(r"#\w+", aliases[alias]) for line in _lines(inner, aliases)]


def _statement(path: str, line: int) -> str:
    """The innermost statement on a line of a file, or the head of it; "" for a whole function, or a lost file."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(path))))
    except SyntaxError:  # a cell of a notebook, or a file that has been edited since
        return ""
    around = [node for node in nodes if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)]
    if not around or isinstance(around[-1], ast.FunctionDef):
        return ""
    return f"`{shorten(ast.unparse(around[-1]).splitlines()[0], 160)}`"
