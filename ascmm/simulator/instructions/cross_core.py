"""The flags with which cores wait for each other. `running.blocks` carries them out."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ascmm.hardware.architectures import SCALAR
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.instructions.control import PIPE_NAMES
from ascmm.simulator.reading.instruction import Arguments, Instruction, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.work import CrossAwait, CrossSignal


@dataclass(frozen=True)
class CrossCoreFlag(Instruction):
    crosses_cores: ClassVar = True

    def execute(self, core: Any, *addresses: int) -> None:
        raise Unsupported(f"a cross-core flag on a core that runs alone ({self.location})")


@dataclass(frozen=True)
class CrossCoreSetFlag(CrossCoreFlag):
    ir_names = ("ascendc.cross_core_set_flag",)
    pipe: str
    mode_id: int = within(0, 2)
    flag_id: int = within(0, 15)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        _, mode, pipe, *_ = op.words
        return Arguments(fields=operands, fixed=[pipe.removeprefix("pipe_"), int(mode)])

    def describe(self) -> CrossSignal:
        if PIPE_NAMES.get(self.pipe, SCALAR) == SCALAR:
            raise Fault(self.location, f"a cross-core flag cannot be set on PIPE_{self.pipe.upper()}")
        return CrossSignal(PIPE_NAMES[self.pipe], self.flag_id, self.mode_id, self.location)


@dataclass(frozen=True)
class CrossCoreWaitFlag(CrossCoreFlag):
    """The chip ignores a wait's mode and pipe: the core issues nothing more until the flag comes."""

    ir_names = ("ascendc.cross_core_wait_flag",)
    flag_id: int = within(0, 15)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        return Arguments(fields=operands)

    def describe(self) -> CrossAwait:
        return CrossAwait(SCALAR, self.flag_id, self.location)
