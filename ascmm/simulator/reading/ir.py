"""Reads the text form of PyAsc's IR, which has one operation per line, into a tree."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from ascmm.dtypes import DTYPES
from ascmm.simulator.faults import Unsupported

DTYPE_NAMES = {dtype.ir: name for name, dtype in DTYPES.items()}
INLINE = "emitasc.verbatim"  # what `asc.inline` becomes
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

    def attribute(self, name: str) -> str | None:
        """The value of `name = value` among the operation's attributes."""
        found = re.search(rf"\b{name} = (\w+)", self.text)
        return found[1] if found else None

    def walk(self) -> Iterator["IrOp"]:
        """The operations within it, at any depth."""
        for operation in chain.from_iterable(self.regions):
            yield operation
            yield from operation.walk()

    def unsupported(self) -> Unsupported:
        what = f"the inline code {self.spelling!r}" if self.name == INLINE else f"the operation {self.name}"
        return Unsupported(f"{what} ({self.location})")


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
            stack.pop().location = _source_line(alias, aliases)
        elif match := OPERATION.fullmatch(line):
            result, count, name, rest = match.groups()
            results = [f"{result}#{index}" for index in range(int(count))] if count else [result] * bool(result)
            stack[-1].regions[-1].append(operation := IrOp(name, rest, results, _source_line(alias, aliases)))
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


def _source_line(alias: re.Match[str] | None, aliases: dict[str, str]) -> str:
    """The line of an operation and, where it was inlined, of the call that led there."""
    lines = _lines(alias[1], aliases) if alias else []
    return ", called from ".join(lines[:2])


def _lines(alias: str, aliases: dict[str, str]) -> list[str]:
    if place := re.fullmatch(r'"(.*)":(\d+):\d+', aliases[alias]):
        return [f"{Path(place[1]).name}:{place[2]}"]
    return [line for inner in re.findall(r"#\w+", aliases[alias]) for line in _lines(inner, aliases)]
