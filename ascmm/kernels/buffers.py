"""Where the cube pipeline keeps its data on the chip, and the flags that guard each buffer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import asc
from asc import HardEvent, LocalTensor, TPosition

from ascmm.kernels.cube import Form
from ascmm.runtime.frontend import extension, record


@record
class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    tile_m: int
    tile_n: int
    tile_k: int
    base_k: int
    l1_stages: int
    l0_stages: int
    l0c_stages: int
    swizzle: int
    split_k: int
    stagger: int
    keep_x: int


DeepTiling: Any = extension(Tiling, "DeepTiling", "x_tile_k")


def make_tiling(*values: int) -> Tiling:
    """From its fields in order. A kernel first cuts `swizzle` to the output's height, so that no band overflows."""
    return Tiling(**dict(zip(Tiling.__annotations__, values, strict=True)))


@dataclass(frozen=True)
class Handover:
    """The two events by which one pipe fills a buffer and another drains it. Each stage has its own id."""

    filled: HardEvent
    drained: HardEvent
    first_id: int = 0

    def open(self, stage: int = 0) -> None:
        """Mark a stage as empty: at the start, and when its reader has finished."""
        asc.set_flag(self.drained, self.first_id + stage)

    def claim(self, stage: int = 0) -> None:
        """Wait for a stage to be empty: before filling it, and at the end, so that no flag stays raised."""
        asc.wait_flag(self.drained, self.first_id + stage)

    def publish(self, stage: int = 0) -> None:
        asc.set_flag(self.filled, self.first_id + stage)

    def receive(self, stage: int = 0) -> None:
        asc.wait_flag(self.filled, self.first_id + stage)


PANELS = Handover(HardEvent.MTE2_MTE1, HardEvent.MTE1_MTE2)
BIAS = Handover(HardEvent.MTE2_MTE1, HardEvent.MTE1_MTE2, first_id=4)
# A TPipe holds M_MTE1 ids 0 to 2, and pyasc-dev puts one into every kernel.
BLOCKS = Handover(HardEvent.MTE1_M, HardEvent.M_MTE1, first_id=3)
BIAS_TABLE = Handover(HardEvent.MTE1_M, HardEvent.M_MTE1, first_id=5)
SUMS = Handover(HardEvent.M_FIX, HardEvent.FIX_M)
SCALE = Handover(HardEvent.MTE2_FIX, HardEvent.FIX_MTE2)


@asc.jit
def next_stage(stage: int, stages: int) -> int:
    return stage + 1 if stage + 1 < stages else 0  # a division is slow on the scalar unit


@asc.jit
def open_all(tiling: Tiling, form: asc.ConstExpr) -> None:
    for stage in range(tiling.l1_stages):
        PANELS.open(stage)
    for stage in range(tiling.l0_stages):
        BLOCKS.open(stage)
    for stage in range(tiling.l0c_stages * form.sums_need_events):
        SUMS.open(stage)
    _each_vector(Handover.open, form)


@asc.jit
def claim_all(tiling: Tiling, form: asc.ConstExpr) -> None:
    """The twin of `open_all`. They cannot be one helper, since PyAsc compiles a helper once for each name."""
    for stage in range(tiling.l1_stages):
        PANELS.claim(stage)
    for stage in range(tiling.l0_stages):
        BLOCKS.claim(stage)
    for stage in range(tiling.l0c_stages * form.sums_need_events):
        SUMS.claim(stage)
    _each_vector(Handover.claim, form)


def _each_vector(action: Callable[[Handover], None], form: Form) -> None:
    for handover, used in ((BIAS, form.bias), (BIAS_TABLE, form.bias_in_table), (SCALE, form.scaled)):
        if used:
            action(handover)


# L1 holds the weight panels, the scale, the bias, and then the x panels, whose number varies.
def weight_panel(tiling: Tiling, stage: int, form: Form) -> LocalTensor:
    return _slot(form.element, TPosition.B1, 0, stage, tiling.tile_n * tiling.tile_k)


def scale_vector(tiling: Tiling, form: Form, dtype: asc.DataType = asc.uint64) -> LocalTensor:
    return _slot(dtype, TPosition.C1, _scale_address(tiling, form), 0, tiling.tile_n * 8 // dtype.sizeof())


def bias_vector(tiling: Tiling, form: Form) -> LocalTensor:
    dtype = asc.int32 if form.dtype == "int8" else form.element
    length = tiling.tile_n * _bias_bytes(form) // dtype.sizeof()
    return _slot(dtype, TPosition.C1, _bias_address(tiling, form), 0, length)


def x_panel(tiling: Tiling, slot: int, form: Form) -> LocalTensor:
    address = _bias_address(tiling, form) + tiling.tile_n * _bias_bytes(form)
    return _slot(form.element, TPosition.A1, address, slot, tiling.tile_m * _x_depth(tiling, form))


def x_block(tiling: Tiling, stage: int, form: Form) -> LocalTensor:
    return _slot(form.element, TPosition.A2, 0, stage, tiling.tile_m * tiling.base_k)


def weight_block(tiling: Tiling, stage: int, form: Form) -> LocalTensor:
    return _slot(form.element, TPosition.B2, 0, stage, tiling.tile_n * tiling.base_k)


def sum_block(tiling: Tiling, stage: int, form: Form) -> LocalTensor:
    return _slot(form.sum, TPosition.CO1, 0, stage, tiling.tile_m * tiling.tile_n)


def bias_table(form: Form) -> LocalTensor:
    return _slot(form.sum, TPosition.C2, 0, 0, 256)


def _x_depth(tiling: Any, form: Form) -> int:
    return tiling.x_tile_k if form.deep_x else tiling.tile_k


def _scale_address(tiling: Tiling, form: Form) -> int:
    return tiling.l1_stages * tiling.tile_n * tiling.tile_k * form.element_bytes


def _bias_address(tiling: Tiling, form: Form) -> int:
    return _scale_address(tiling, form) + tiling.tile_n * (8 * form.scaled)


def _bias_bytes(form: Form) -> int:
    return form.bias * (32 if form.dtype == "bf16" else 4)


def _slot(dtype: asc.DataType, position: TPosition, address: int, index: int, length: int) -> LocalTensor:
    return LocalTensor(dtype, position, address + index * length * dtype.sizeof(), length)
