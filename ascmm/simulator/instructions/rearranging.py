"""The vector instructions that move elements within UB: broadcast, gather, copy and transpose."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ascmm.arithmetic import ceil_div
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS
from ascmm.hardware.architectures import VECTOR
from ascmm.simulator.faults import Fault
from ascmm.simulator.instructions.lanes import (
    MOVABLE,
    REPEAT_BLOCKS,
    UINT8,
    UINT16,
    Elementwise,
    Lanewise,
    Walk,
    forms,
    lane_fields,
    name_and_form,
    require_dtype,
)
from ascmm.simulator.memory import NUMPY_DTYPES
from ascmm.simulator.reading.instruction import Arguments, Instruction, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.running.core import Core
from ascmm.simulator.work import Compute


@dataclass(frozen=True)
class Brcb(Instruction):
    """Each repeat takes the next eight values, and fills one data block with each."""

    ir_names = ("ascendc.brcb_l0",)
    routes: ClassVar = {("UB", "UB")}
    repeat_times: int = within(0, UINT8)
    dst_blk_stride: int = within(1, UINT16)
    dst_rep_stride: int = within(0, UINT16)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        target, source, repeats, strides = operands
        return Arguments([target, source], [repeats, *strides])

    def __post_init__(self) -> None:
        super().__post_init__()
        require_dtype(self, self.places, MOVABLE)

    def describe(self) -> Compute:
        return Compute(VECTOR, "unary", self.repeat_times)

    def execute(self, core: Core, *addresses: int) -> None:
        if count := self.repeat_times * REPEAT_BLOCKS:
            walk = Walk((self.repeat_times, REPEAT_BLOCKS), (self.dst_rep_stride, self.dst_blk_stride))
            blocks = ceil_div(count * self.places[1].element_bytes, BLOCK_BYTES)
            _require_apart(self, addresses[0], walk, addresses[1] // BLOCK_BYTES + np.arange(blocks))
            values = core.values(self, 1, addresses, blocks)[:count]
            core.write(self, addresses, *walk).view(values.dtype)[...] = values.reshape(*walk.counts, 1)


@dataclass(frozen=True)
class Gather(Lanewise):
    """Each lane takes the element that lies so many bytes into the source. The offsets are consecutive."""

    ir_names = forms("gather")
    dst_rep_stride: int = within(0, UINT16)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        (name, form), (target, source, offsets, base, *walk) = name_and_form(op), operands
        if form != "count":
            walk = [*walk[:-1], ["1", walk[-1]]]
        return Arguments([target, source, offsets], lane_fields(form, walk), [name, form], [base])

    def __post_init__(self) -> None:
        super().__post_init__()
        require_dtype(self, self.places[:2], MOVABLE)

    @property
    def width(self) -> int:
        return REPEAT_BLOCKS * BLOCK_BYTES // self.places[0].element_bytes

    def describe(self) -> Compute:
        return self.compute_work("gather")

    def execute(self, core: Core, *addresses: int) -> None:
        if not self.reach:
            return
        place, walk = self.places[0], self.walk(0)
        offset_strides = self.width * self.places[2].element_bytes // BLOCK_BYTES, 1
        offsets = self.load(2, core.read(self, 2, addresses, self.walk(2).counts, offset_strides))
        if not core.computes:  # then the offsets are not known, nor is what they read
            core.write(self, addresses, *walk)
            return
        offsets = offsets.astype(np.int64) + addresses[3]
        if (offsets % place.element_bytes).any():
            raise Fault(self.location, f"gather's offsets are in bytes, and one does not start an {place.dtype}")
        _require_apart(self, addresses[0], walk, (addresses[1] + offsets) // BLOCK_BYTES)
        first, last = int(offsets.min()) // BLOCK_BYTES, int(offsets.max()) // BLOCK_BYTES
        source = core.values(self, 1, (0, addresses[1] + first * BLOCK_BYTES), last - first + 1)
        values = source[(offsets - first * BLOCK_BYTES) // place.element_bytes]
        self.save(core.write(self, addresses, *walk), values)


@dataclass(frozen=True)
class MaskedCopy(Elementwise):
    """Copy, which takes a mask and repeats where DataCopy takes rows."""

    ir_names = ("ascendc.copy_l0", "ascendc.copy_l1")
    dst_rep_stride: int = within(0, 4095)
    src0_rep_stride: int = within(0, 4095)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        target, source, *walk, sets_mask = operands
        form = "mask" if len(walk) == 3 else "bits"  # the ends of its two names are the other way round
        return Arguments([target, source], lane_fields(form, walk), ["copy", form]) if sets_mask == "1" else None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_dtype(self, self.places, MOVABLE)

    def describe(self) -> Compute:
        return self.compute_work("unary")

    def apply(self, *operands: Any) -> Any:
        return operands[0]


@dataclass(frozen=True)
class Transpose(Instruction):
    """Of 16 x 16 elements, in place or not."""

    ir_names = ("ascendc.transpose",)
    routes: ClassVar = {("UB", "UB")}

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        return Arguments(operands)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_dtype(self, self.places, ("fp16", "int16", "uint16"))

    def describe(self) -> Compute:
        return Compute(VECTOR, "unary", FRACTAL_ROWS // REPEAT_BLOCKS)

    def execute(self, core: Core, *addresses: int) -> None:
        walk = Walk((1, FRACTAL_ROWS), (0, 1))
        source = target = core.write(self, addresses, *walk)
        if addresses[0] != addresses[1]:
            _require_apart(self, addresses[0], walk, addresses[1] // BLOCK_BYTES + np.arange(FRACTAL_ROWS))
            source = core.read(self, 1, addresses, *walk)
        dtype = NUMPY_DTYPES[self.places[0].dtype]
        target[0].view(dtype)[...] = source[0].view(dtype).T.copy()


def _require_apart(by: Instruction, address: int, walk: Walk, source_blocks: np.ndarray) -> None:
    start = address // BLOCK_BYTES
    near = source_blocks[(source_blocks >= start) & (source_blocks < start + walk.extent)]
    if near.size and np.isin(near, walk.blocks(start)).any():
        raise Fault(by.location, f"overlap: {by.title} writes over its source")
