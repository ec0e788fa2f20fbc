"""Where the cube pipeline keeps its data on the chip, and the flags that guard each buffer.

As in CATLASS, A is x, B is the weight and C is the sums. L1 holds panels of A and B, and L0 holds blocks of all three.
"""

from collections.abc import Callable
from dataclasses import dataclass

import asc
from asc import HardEvent, LocalTensor, TPosition

from ascmm.hardware import BLOCK_BYTES
from ascmm.kernels.arguments import CompileOptions, Tiling
from ascmm.runtime.frontend import ASC_DTYPES, inlined

PACKED_SCALE_BYTES = 8
BIAS_TABLE_LENGTH = 256


@dataclass(frozen=True)
class BufferFlags:
    """The two events by which one pipe fills a buffer and another empties it. Each stage has its own id.

    A kernel starts by setting every stage empty. It ends by waiting until each is empty, so that no flag stays set.
    """

    full: HardEvent
    empty: HardEvent
    first_id: int = 0

    def set_empty(self, stage: int = 0) -> None:
        asc.set_flag(self.empty, self.first_id + stage)

    def wait_empty(self, stage: int = 0) -> None:
        asc.wait_flag(self.empty, self.first_id + stage)

    def set_full(self, stage: int = 0) -> None:
        asc.set_flag(self.full, self.first_id + stage)

    def wait_full(self, stage: int = 0) -> None:
        asc.wait_flag(self.full, self.first_id + stage)


L1_AB = BufferFlags(HardEvent.MTE2_MTE1, HardEvent.MTE1_MTE2)
L1_BIAS = BufferFlags(HardEvent.MTE2_MTE1, HardEvent.MTE1_MTE2, first_id=4)
L1_SCALE = BufferFlags(HardEvent.MTE2_FIX, HardEvent.FIX_MTE2)
# A TPipe holds M_MTE1 ids 0 to 2, and pyasc-dev puts one into every kernel.
L0_AB = BufferFlags(HardEvent.MTE1_M, HardEvent.M_MTE1, first_id=3)
BIAS_TABLE = BufferFlags(HardEvent.MTE1_M, HardEvent.M_MTE1, first_id=5)
L0_C = BufferFlags(HardEvent.M_FIX, HardEvent.FIX_M)


@inlined
def next_stage(stage: int, stages: int) -> int:
    return stage + 1 if stage + 1 < stages else 0  # a division is slow on the scalar unit


@inlined
def for_each_stage(action: Callable[..., None], tiling: Tiling, options: CompileOptions) -> None:
    """Apply a method of `BufferFlags` to every buffer of the cube core."""
    for stage in range(tiling.l1_stages):
        action(L1_AB, stage)
    for stage in range(tiling.l0_stages):
        action(L0_AB, stage)
    if options.l0c_needs_flags:
        for stage in range(tiling.l0c_stages):
            action(L0_C, stage)
    if options.bias:
        action(L1_BIAS)
    if options.bias_in_table:
        action(BIAS_TABLE)
    if options.fixpipe_scales:
        action(L1_SCALE)


# L1 holds the weight's panels, the scale, the bias, and then x's panels, whose number varies.
def l1_b(tiling: Tiling, stage: int, options: CompileOptions) -> LocalTensor:
    return _slot(options.element, TPosition.B1, 0, stage, tiling.tile_n * tiling.tile_k)


def l1_scale(tiling: Tiling, options: CompileOptions, dtype: asc.DataType = asc.uint64) -> LocalTensor:
    length = tiling.tile_n * PACKED_SCALE_BYTES // dtype.sizeof()
    return _slot(dtype, TPosition.C1, _scale_address(tiling, options), 0, length)


def l1_bias(tiling: Tiling, options: CompileOptions) -> LocalTensor:
    dtype = ASC_DTYPES[options.scheme.bias]
    length = tiling.tile_n * _bias_bytes(options) // dtype.sizeof()
    return _slot(dtype, TPosition.C1, _bias_address(tiling, options), 0, length)


def l1_a(tiling: Tiling, slot: int, options: CompileOptions) -> LocalTensor:
    address = _bias_address(tiling, options) + tiling.tile_n * _bias_bytes(options)
    depth = tiling.x_tile_k if options.deep_x else tiling.tile_k
    return _slot(options.element, TPosition.A1, address, slot, tiling.tile_m * depth)


def l0_a(tiling: Tiling, stage: int, options: CompileOptions) -> LocalTensor:
    return _slot(options.element, TPosition.A2, 0, stage, tiling.tile_m * tiling.base_k)


def l0_b(tiling: Tiling, stage: int, options: CompileOptions) -> LocalTensor:
    return _slot(options.element, TPosition.B2, 0, stage, tiling.tile_n * tiling.base_k)


def l0_c(tiling: Tiling, stage: int, options: CompileOptions) -> LocalTensor:
    return _slot(options.sum, TPosition.CO1, 0, stage, tiling.tile_m * tiling.tile_n)


def bias_table(options: CompileOptions) -> LocalTensor:
    return _slot(options.sum, TPosition.C2, 0, 0, BIAS_TABLE_LENGTH)


def _scale_address(tiling: Tiling, options: CompileOptions) -> int:
    return tiling.l1_stages * tiling.tile_n * tiling.tile_k * options.element_bytes


def _bias_address(tiling: Tiling, options: CompileOptions) -> int:
    return _scale_address(tiling, options) + tiling.tile_n * (PACKED_SCALE_BYTES * options.fixpipe_scales)


def _bias_bytes(options: CompileOptions) -> int:
    """For each column. A bias that is multiplied is a matrix of one column group."""
    return BLOCK_BYTES if options.bias_in_sums else options.sum.sizeof() * options.bias


def _slot(dtype: asc.DataType, position: TPosition, address: int, index: int, length: int) -> LocalTensor:
    return LocalTensor(dtype, position, address + index * length * dtype.sizeof(), length)
