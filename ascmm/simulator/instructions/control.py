"""The instructions that move no data: flags, barriers, modes, and the buffer locks of the Ascend 950."""

from functools import cached_property
from typing import Any

import numpy as np

from ascmm.hardware.architectures import CORE_KINDS, SCALAR, CoreKind
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.reading.instruction import Arguments, Instruction, within
from ascmm.simulator.reading.ir import IrOp, dtype_name
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.running.core import Core
from ascmm.simulator.running.hazards import Flag
from ascmm.simulator.work import FLAGS_PER_VECTOR, ONE_VECTOR, Await, Barrier, CrossAwait, CrossSignal, Signal, Work

PIPE_NAMES = {name: pipe for kind in CORE_KINDS for pipe, name in kind.pipes.items()}
ATOMIC_FOLDS: dict[str, np.ufunc] = {"add": np.add, "max": np.maximum, "min": np.minimum}
LOCK, UNLOCK = "ascendc.get_buf", "ascendc.rls_buf"


class SetFlag(Instruction):
    ir_names = ("ascendc.set_flag",)
    by_library = False
    event: str
    event_id: int = within(0, 5)  # CANN reserves the other two

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        return Arguments(fields=operands, fixed=[op.words[0]])

    @cached_property
    def flag(self) -> Flag:
        return Flag(self.event, self.event_id)

    @cached_property
    def pipes(self) -> list[str]:
        """The one that sets it, and the one that waits."""
        if not PIPE_NAMES.keys() >= set(names := self.event.split("_")):
            raise Unsupported(f"the event {self.event.upper()} ({self.location})")
        return [PIPE_NAMES[name] for name in names]

    def concerns(self, core: Core) -> bool:
        """CANN leaves out the events of the other kind of core."""
        return self.pipes[0] in core.kind.pipes and self.pipes[1] in core.kind.pipes

    def describe(self) -> Work:
        return Signal(self.pipes[0], str(self.flag))

    def execute(self, core: Core, *addresses: int) -> None:
        if self.concerns(core):
            core.hazards.set_flag(self.work.pipe, self.flag, self.location, by_library=self.by_library)


class WaitFlag(SetFlag):
    ir_names = ("ascendc.wait_flag",)

    def describe(self) -> Work:
        return Await(self.pipes[1], str(self.flag))

    def execute(self, core: Core, *addresses: int) -> None:
        if self.concerns(core):
            core.hazards.wait_flag(self.work.pipe, self.flag, self.location)


class PipeBarrier(Instruction):
    ir_names = ("ascendc.pipe_barrier",)
    pipe: str

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        return Arguments(fixed=[op.words[0].removeprefix("pipe_")])

    def describe(self) -> Work:
        if self.pipe == "s":
            raise Fault(self.location, "a barrier on PIPE_S is illegal: the scalar unit keeps its own order")
        if self.pipe != "all" and self.pipe not in PIPE_NAMES:
            raise Unsupported(f"a barrier on PIPE_{self.pipe.upper()} ({self.location})")
        return Barrier(PIPE_NAMES.get(self.pipe, SCALAR))

    def execute(self, core: Core, *addresses: int) -> None:
        if self.work.pipe in core.kind.pipes:
            core.hazards.barrier(list(core.kind.pipes) if self.pipe == "all" else [self.work.pipe])


class SetAtomic(Instruction):
    """Sets how and in which type stores combine with what GM holds; with no type, they overwrite."""

    ir_names = (*(f"ascendc.set_atomic_{fold}" for fold in (*ATOMIC_FOLDS, "none")), "ascendc.init_soc_state")
    dtype: str
    fold: str

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        if (fold := op.name.rpartition("_")[2]) in ATOMIC_FOLDS:
            return Arguments(fixed=[dtype_name(op.attribute("dtype") or ""), fold])
        return Arguments(fixed=["", "add"])

    def execute(self, core: Core, *addresses: int) -> None:
        core.hazards.atomic_dtype, core.atomic_fold = self.dtype, ATOMIC_FOLDS[self.fold]


class SetRowMajor(Instruction):
    """SetMMLayoutTransform: the order in which the cube writes L0C. It changes no number."""

    ir_names = ("ascendc.set_mm_layout_transform",)
    enabled: int = within(0, 1)

    def execute(self, core: Core, *addresses: int) -> None:
        core.hazards.row_major = bool(self.enabled)


class CrossCoreWaitFlag(Instruction):
    """The chip ignores a wait's mode and pipe: the core issues nothing more until the flag comes."""

    ir_names = ("ascendc.cross_core_wait_flag",)
    crosses_cores = True
    pipe: str
    mode_id: int
    flag_id: int

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        _, mode, pipe, *_ = op.words
        own_ids = f" + {FLAGS_PER_VECTOR} * machine.core_id.sub_block" * (int(mode) == ONE_VECTOR)
        return Arguments(fields=[operands[0] + own_ids], fixed=[pipe.removeprefix("pipe_"), int(mode)])

    def __post_init__(self) -> None:
        self.require_range("flag_id", 0, FLAGS_PER_VECTOR * (2 if self.mode_id == ONE_VECTOR else 1) - 1)

    def describe(self) -> Work:
        return CrossAwait(SCALAR, self.flag_id, self.location)


class CrossCoreSetFlag(CrossCoreWaitFlag):
    ir_names = ("ascendc.cross_core_set_flag",)

    def check(self, kind: CoreKind) -> None:
        if self.mode_id == ONE_VECTOR and "flags of mode 4" not in kind.features:
            raise Fault(self.location, "the chip has no cross-core flags of mode 4")

    def describe(self) -> Work:
        if self.mode_id != ONE_VECTOR:
            self.require_range("mode_id", 0, 2)
            if PIPE_NAMES.get(self.pipe, SCALAR) == SCALAR:
                raise Fault(self.location, f"a cross-core flag cannot be set on PIPE_{self.pipe.upper()}")
        mode = self.mode_id + self.flag_id // FLAGS_PER_VECTOR
        return CrossSignal(PIPE_NAMES[self.pipe], self.flag_id, mode, self.location)


class Lock(Instruction):
    needs = "buffer locks"
    pipe: str
    other_pipes: tuple[str, ...]  # that use this lock
    lock: int = within(0, 31)

    def describe(self) -> Work:
        return Await(self.pipe, f"lock {self.lock} for {self.pipe}")

    def execute(self, core: Core, *addresses: int) -> None:
        core.hazards.lock(self.pipe, self.lock, self.location)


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
    uses = (_pipe_and_lock(other) for other in lowering.function.find(LOCK))
    others = tuple(sorted({user for user, its_lock in uses if its_lock == lock} - {pipe}))
    lowering.issue(op, Lock if op.name == LOCK else Unlock, Arguments(fixed=[pipe, others, lock]))


def _pipe_and_lock(op: IrOp) -> tuple[str, int]:
    return PIPE_NAMES[op.words[0].removeprefix("pipe_")], int(op.words[1])
