"""Translates a kernel's IR into a Python function, one for each kind of machine that goes through it."""

import re
from collections.abc import Callable, Iterator
from textwrap import indent
from typing import Any

from ascmm.simulator.faults import Fault
from ascmm.simulator.reading import ir, scalars, tensors
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.reading.lowering import Assign, Branch, Issue, Loop, Lowering, Statement

VARIABLE = re.compile(r"\bv\d+\b")
TARGETS = re.compile(r"^ *(.*?) = ", re.MULTILINE)


class Program:
    """A compiled kernel. `signature` gives each argument's kind: "pointer", "tiling", "struct" or a dtype.

    `kernel_type` says what a block is: a "cube" core, a "vector" core, or a cube and two vector cores ("mixed").
    With `auto_sync`, the compiler adds the barriers within the vector pipe, and the flags to and from the scalar unit.
    """

    def __init__(self, ir_text: str, kernel_type: str = "cube", auto_sync: bool = False) -> None:
        self.kernel_type, self.auto_sync = kernel_type, auto_sync
        self.joins_all_cores = bool(re.search(r"cross_core_set_flag \S+, 0,", ir_text))
        self.writes_other_cores = "copy_direction<co1, vec" in ir_text
        lowering = Lowering(function := ir.parse(ir_text), kernel_type)
        kinds = tensors.declare_arguments(lowering)
        self.location, self.names, self.signature = function.location, list(kinds), list(kinds.values())
        self._statements, self._objects = lowering.lower(), scalars.FUNCTIONS | lowering.objects
        self._kernels: dict[type, Callable[[Any], Iterator[Instruction] | None]] = {}

    def start(self, machine: Any) -> Iterator[Instruction]:
        """Go through the kernel on a `Machine`, and yield whatever its `code` does."""
        if type(machine) not in self._kernels:
            names: dict[str, Any] = dict(self._objects)
            exec(_Translation(machine).source(self._statements), names)
            self._kernels[type(machine)] = names["kernel"]
        try:
            yield from self._kernels[type(machine)](machine) or ()
        except ZeroDivisionError as error:
            raise Fault(self.location, "the kernel divides by zero") from error

    def run(self, machine: Any) -> None:
        """As `start`, for a machine that never waits."""
        list(self.start(machine))


class _Translation:
    """Writes statements last to first, and drops all that nothing later needs.

    The code has two names for the machine. A loop that uses it only as `recorder` does nothing but record, and the
    same for the same inputs. Such a loop becomes a function, which `Recorder.section` runs once and then looks up.
    """

    def __init__(self, machine: Any) -> None:
        self._machine, self._sections = machine, dict[str, str]()

    def source(self, statements: list[Statement]) -> str:
        kernel = _suite("def kernel(machine):", ["recorder = machine", *self._statements(statements, set())])
        return "\n".join([*self._sections.values(), kernel])

    def _statements(self, statements: list[Statement], live: set[str]) -> list[str]:
        """Code for `statements`. Turns `live`, the variables needed after them, into those needed before."""
        return [code for statement in reversed(statements) if (code := self._statement(statement, live))][::-1]

    def _statement(self, statement: Statement, live: set[str]) -> str:
        match statement:
            case Assign(name, expression, has_effect) if has_effect or name in live:
                live.discard(name)
                live |= _variables(expression)
                return f"{name} = {expression}"
            case Issue():
                live |= _variables(code := self._machine.code(statement))
                return code
            case Branch(condition, then, otherwise):
                second, first = self._statements(otherwise, needs := set(live)), self._statements(then, live)
                if first or second:
                    live |= needs | _variables(condition)
                    return f"{_suite(f'if {condition}:', first)}\n{_suite('else:', second)}"
            case Loop():
                return self._loop(statement, live)
        return ""

    def _loop(self, loop: Loop, live: set[str]) -> str:
        results = live & loop.carried
        body = self._statements(loop.body, needs := set(wanted := results))
        while not needs & loop.carried <= wanted:  # one turn needs more of the turn before
            wanted = wanted | needs & loop.carried
            body = self._statements(loop.body, needs := set(wanted))
        if not body:
            return ""
        inputs = needs - {loop.counter} | results | _variables(*loop.bounds)
        live |= inputs
        header = f"for {loop.counter} in range({', '.join(loop.bounds)}):"
        if "machine" in "".join(body) or not hasattr(self._machine, "section"):
            return _suite(header, body)
        if not wanted and "section" in "".join(body):
            body = self._as_turn(f"turn_{loop.counter}", body, inputs | {loop.counter})
        return self._section(f"loop_{loop.counter}", [_suite(header, body)], inputs, results)

    def _as_turn(self, name: str, body: list[str], given: set[str]) -> list[str]:
        """Do a turn's arithmetic first, and make the rest a section. Tiles lie apart, but most have the same sizes.

        No variable is carried from turn to turn, so arithmetic may move up unless it reads what the rest assigns.
        """
        first, rest, settled = [], [], set(given)  # those that the rest has not assigned so far
        for code in body:
            targets = _variables(*TARGETS.findall(code))
            if "recorder" not in code and _variables(code) <= settled | targets:
                first.append(code)
                given, settled = given | targets, settled | targets
            else:
                rest.append(code)
                settled -= targets
        # The flush makes the turn a stream of its own, which is then shared and not copied.
        return [*first, self._section(name, [*rest, "recorder.flush()"], given & _variables(*rest), set())]

    def _section(self, name: str, lines: list[str], inputs: set[str], results: set[str]) -> str:
        taken, given = ", ".join(sorted(inputs)), ", ".join(sorted(results))
        self._sections[name] = _suite(f"def {name}(recorder, {taken}):", [*lines, f"return [{given}]"])
        return f"[{given}] = recorder.section({name}, {taken})"


def _variables(*code: str) -> set[str]:
    return set(VARIABLE.findall(" ".join(code)))


def _suite(header: str, lines: list[str]) -> str:
    return header + "\n" + indent("\n".join(lines or ["pass"]), " ")
