"""The instructions that move no data: flags, barriers and modes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ascmm.simulator.faults import Unsupported
from ascmm.simulator.hazards import Flag
from ascmm.simulator.instruction import Instruction, within
from ascmm.simulator.work import CUBE, FIXPIPE, MTE1, MTE2, PIPES, SCALAR, Await, Barrier, Signal, Work

if TYPE_CHECKING:
    from ascmm.simulator.core import Core

PIPE_NAMES = {"mte2": MTE2, "mte1": MTE1, "m": CUBE, "fix": FIXPIPE}


@dataclass(frozen=True)
class SetFlag(Instruction):
    event: str
    event_id: int = within(0, 5)  # CANN reserves the other two

    @property
    def flag(self) -> Flag:
        return Flag(self.event, self.event_id)

    def pipe(self, side: int) -> int:
        if (name := self.event.split("_")[side]) not in PIPE_NAMES:
            raise Unsupported(f"the event {self.event.upper()} ({self.location})")
        return PIPE_NAMES[name]

    def describe(self) -> Work:
        return Signal(self.pipe(0), str(self.flag))

    def execute(self, core: Core, *addresses: int) -> None:
        core.hazards.set_flag(self.work.pipe, self.flag, self.location)


@dataclass(frozen=True)
class WaitFlag(SetFlag):
    def describe(self) -> Work:
        return Await(self.pipe(1), str(self.flag))

    def execute(self, core: Core, *addresses: int) -> None:
        core.hazards.wait_flag(self.work.pipe, self.flag, self.location)


@dataclass(frozen=True)
class PipeBarrier(Instruction):
    pipe: str

    def describe(self) -> Work:
        if self.pipe != "all" and self.pipe not in PIPE_NAMES:
            raise Unsupported(f"a barrier on PIPE_{self.pipe.upper()} ({self.location})")
        return Barrier(PIPE_NAMES.get(self.pipe, SCALAR))

    def execute(self, core: Core, *addresses: int) -> None:
        core.hazards.barrier(range(len(PIPES)) if self.pipe == "all" else [self.work.pipe])


@dataclass(frozen=True)
class SetAtomic(Instruction):
    """Sets the type in which stores add to GM; with none, they overwrite."""

    dtype: str

    def describe(self) -> Work:
        return Work(SCALAR)

    def execute(self, core: Core, *addresses: int) -> None:
        core.atomic_dtype = self.dtype


@dataclass(frozen=True)
class SetRowMajor(Instruction):
    """SetMMLayoutTransform: the order in which the cube writes L0C. It changes no number."""

    enabled: int = within(0, 1)

    def describe(self) -> Work:
        return Work(SCALAR)

    def execute(self, core: Core, *addresses: int) -> None:
        core.row_major = bool(self.enabled)
