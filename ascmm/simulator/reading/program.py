"""Translates a kernel's IR into Python functions: for its numbers, for its timing, and for its outline."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from textwrap import indent
from typing import Any

from ascmm.simulator.faults import Fault
from ascmm.simulator.reading import ir, values
from ascmm.simulator.reading.instruction import Assign, Body, Branch, Instruction, Invoke, Issue, Loop, Statement
from ascmm.simulator.reading.lowering import Lowering

VARIABLE = re.compile(r"\bv\d+\b")


class Program:
    """A compiled kernel. `signature` gives each argument's kind: "pointer", "tiling", "struct" or a dtype.

    `kernel_type` says what a block is: a "cube" core, a "vector" core, or a cube and two vector cores ("mixed").
    With `auto_sync`, the compiler adds the barriers within the vector pipe, and the flags to and from the scalar unit.
    """

    def __init__(self, ir_text: str, kernel_type: str = "cube", auto_sync: bool = False) -> None:
        self.kernel_type, self.auto_sync = kernel_type, auto_sync
        self.joins_all_cores = bool(re.search(r"cross_core_set_flag \S+, 0,", ir_text))
        self.writes_other_cores = "copy_direction<co1, vec" in ir_text
        function = ir.parse(ir_text)
        lowering = Lowering(function, kernel_type)
        kinds = values.declare(lowering, function)
        self.location, self.names, self.signature = function.location, list(kinds), list(kinds.values())
        statements, functions = lowering.lower(), values.FUNCTIONS | lowering.functions
        self._compiled = cache(lambda translation: translation(functions).compile(statements))

    def start(self, machine: Any) -> Iterator[Instruction]:
        """Give each instruction, with its addresses, to `machine.run`, but yield those that cross cores."""
        with self._faults():
            yield from self._compiled(_Translation)(machine) or ()

    def run(self, machine: Any) -> None:
        """As `start`, on a machine that has no others to wait for."""
        for instruction in self.start(machine):
            machine.run(instruction)

    def trace(self, machine: object, *, tiles: bool = True) -> None:
        """Give each instruction's work to a `Recorder` and, with `tiles`, the address of each store."""
        with self._faults():
            self._compiled(_TileTracing if tiles else _Tracing)(machine)

    def outline(self, machine: object) -> None:
        """Give each instruction, with its addresses on the chip, to `machine.step`."""
        with self._faults():
            self._compiled(_Outlining)(machine)

    def list_addresses(self, machine: object) -> None:
        """Append the addresses in GM, which `outline` leaves out, to `machine.addresses`."""
        with self._faults():
            self._compiled(_Addressing)(machine)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except ZeroDivisionError as error:
            raise Fault(self.location, "the kernel divides by zero") from error


class _Translation:
    """Writes statements last to first, and drops all that nothing later needs."""

    looks_up_loops = False

    def __init__(self, functions: dict[str, Any]) -> None:
        self._objects = dict(functions)
        self._sections: dict[str, str] = {}

    def compile(self, statements: list[Statement]) -> Callable[[object], Iterator[Instruction] | None]:
        kernel = _suite("def kernel(machine):", self._statements(statements, set()))
        exec("\n".join([*self._sections.values(), kernel]), self._objects)
        return self._objects["kernel"]

    def _statements(self, statements: list[Statement], live: set[str]) -> list[str]:
        """Code for `statements`. Turns `live`, the variables needed after them, into those needed before."""
        return [code for statement in reversed(statements) if (code := self._statement(statement, live))][::-1]

    def _statement(self, statement: Statement, live: set[str]) -> str:
        match statement:
            case Loop():
                return self._loop(statement, live)
            case Branch():
                return self._branch(statement, live)
            case Assign(name, expression):
                if name not in live:
                    return ""
                live.remove(name)
                live |= _variables(expression)
                return f"{name} = {expression}"
            case Invoke(function, arguments):
                code = f"{self._name(function)}({_list(['machine', *arguments])})"
            case Issue():
                code = self._issue(statement)
        live |= _variables(code)
        return code

    def _issue(self, issue: Issue) -> str:
        if issue.crosses_cores:
            return f"yield {self._instruction(issue)}"
        return f"machine.run({_list([self._instruction(issue), *issue.addresses])})"

    def _instruction(self, issue: Issue) -> str:
        return f"{self._name(issue.make)}({_list(issue.fields)})"

    def _repeats(self, issue: Issue) -> bool:
        """Whether a loop with this in it may be run once, and then looked up."""
        return False

    def _branch(self, branch: Branch, live: set[str]) -> str:
        wanted = live.intersection(branch.results)
        (then, then_needs), (otherwise, otherwise_needs) = (
            self._body(body, branch.results, wanted) for body in (branch.then, branch.otherwise)
        )
        if not then and not otherwise:
            return ""
        live -= wanted
        live |= then_needs | otherwise_needs | _variables(branch.condition)
        return f"{_suite(f'if {branch.condition}:', then)}\n{_suite('else:', otherwise)}"

    def _loop(self, loop: Loop, live: set[str]) -> str:
        carried, wanted = list(loop.carried), live.intersection(loop.carried)
        body, needs = self._body(loop.body, carried, wanted)
        while more := needs.intersection(carried) - wanted:
            wanted |= more
            body, needs = self._body(loop.body, carried, wanted)
        if not body:
            return ""
        results = sorted(wanted)
        start = [f"{name} = {loop.carried[name]}" for name in results]
        code = [*start, _suite(f"for {loop.index} in range({_list(loop.bounds)}):", body)]
        needs = needs - {loop.index, *carried} | _variables(*loop.bounds, *(loop.carried[name] for name in results))
        live -= wanted
        live |= needs
        if not self.looks_up_loops or not _repeatable(loop.body, self._repeats):
            return "\n".join(code)
        name, inputs = f"loop_{loop.index}", sorted(needs)
        self._sections[name] = _suite(
            f"def {name}({_list(['machine', *inputs])}):", [*code, f"return [{_list(results)}]"]
        )
        return f"[{_list(results)}] = machine.section({_list([name, *inputs])})"

    def _body(self, body: Body, names: list[str], wanted: set[str]) -> tuple[list[str], set[str]]:
        """Code that ends by assigning the `wanted` ones of the yielded `names`, and the variables that it needs."""
        yields = {name: value for name, value in zip(names, body.yields, strict=True) if name in wanted}
        needs = _variables(*yields.values())
        ending = [f"{_list(yields)} = {_list(yields.values())}"] if yields else []
        return [*self._statements(body.statements, needs), *ending], needs

    def _name(self, value: object) -> str:
        self._objects[name := f"object_{id(value)}"] = value
        return name


class _Tracing(_Translation):
    looks_up_loops = True

    def _issue(self, issue: Issue) -> str:
        if issue.combines:
            return f"machine.combine({self._instruction(issue)}, {issue.addresses[1]} - {issue.addresses[2]})"
        return f"machine.extend({self._instruction(issue)}.works)"

    def _repeats(self, issue: Issue) -> bool:
        return True


class _TileTracing(_Tracing):
    def _issue(self, issue: Issue) -> str:
        if issue.stores:
            return f"machine.store({self._instruction(issue)}, {issue.addresses[0]})"
        return super()._issue(issue)

    def _repeats(self, issue: Issue) -> bool:
        return not issue.stores


class _Outlining(_Tracing):
    def _issue(self, issue: Issue) -> str:
        if issue.peeks:  # the value steers the outline, and taking it checks its address
            return f"machine.peeked.add({self._instruction(issue)}.places[0].argument)"
        addresses = list(issue.addresses)
        if issue.stores or issue.loads:
            addresses[issue.loads] = "None"
        return f"machine.step({self._name(issue.make)}, {_tuple(issue.fields)}, {_tuple(addresses)})"


class _Addressing(_Translation):
    def _issue(self, issue: Issue) -> str:
        return f"machine.addresses.append({issue.addresses[issue.loads]})" if issue.stores or issue.loads else ""


def _repeatable(body: Body, repeats: Callable[[Issue], bool]) -> bool:
    """Whether equal inputs give an equal stream, and the body does nothing besides."""
    for statement in body.statements:
        match statement:
            case Invoke():
                return False
            case Issue() if not repeats(statement):
                return False
            case Assign(expression=expression) if "machine" in expression:
                return False
            case Loop(body=inner) if not _repeatable(inner, repeats):
                return False
            case Branch(then=then, otherwise=otherwise) if not (
                _repeatable(then, repeats) and _repeatable(otherwise, repeats)
            ):
                return False
    return True


def _variables(*code: str) -> set[str]:
    return set(VARIABLE.findall(" ".join(code)))


def _list(items: Iterable[str]) -> str:
    return ", ".join(items)


def _tuple(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


def _suite(header: str, lines: list[str]) -> str:
    return header + "\n" + indent("\n".join(lines or ["pass"]), " ")
