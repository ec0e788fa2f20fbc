"""Buffer locks, with which the Ascend 950 orders its pipes. A lock is granted in program order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ascmm.simulator.instructions.control import PIPE_NAMES
from ascmm.simulator.reading.instruction import Arguments, Instruction, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.running.core import Core
from ascmm.simulator.work import Await, Signal, Work

LOCK, UNLOCK = "ascendc.get_buf", "ascendc.rls_buf"


@dataclass(frozen=True)
class Lock(Instruction):
    needs = "buffer locks"
    pipe: str
    other_pipes: tuple[str, ...]  # that use this lock
    lock: int = within(0, 31)

    def describe(self) -> Work:
        return Await(self.pipe, f"lock {self.lock} for {self.pipe}")

    def execute(self, core: Core, *addresses: int) -> None:
        core.hazards.lock(self.pipe, self.lock, self.location)


@dataclass(frozen=True)
class Unlock(Lock):
    @cached_property
    def works(self) -> tuple[Work, ...]:
        """It holds up only the other pipes: a pipe that locks again does not wait for itself."""
        return tuple(Signal(self.pipe, f"lock {self.lock} for {other}") for other in self.other_pipes)

    def execute(self, core: Core, *addresses: int) -> None:
        core.hazards.unlock(self.pipe, self.lock, self.location)


@lowers(LOCK, UNLOCK)
def _lock(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    pipe, lock = _pipe_and_lock(op)
    uses = (_pipe_and_lock(other) for other in lowering.function.walk() if other.name == LOCK)
    others = tuple(sorted({user for user, its_lock in uses if its_lock == lock} - {pipe}))
    lowering.issue(op, Lock if op.name == LOCK else Unlock, Arguments(fixed=[pipe, others, lock]))


def _pipe_and_lock(op: IrOp) -> tuple[str, int]:
    return PIPE_NAMES[op.words[0].removeprefix("pipe_")], int(op.words[1])
