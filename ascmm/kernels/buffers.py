"""Where the cube pipeline keeps its data on the chip, and the flags that guard each buffer.

As in CATLASS, A is x, B is the weight and C is the sums. L1 holds panels of A and B, and L0 holds blocks of all three.
"""

from collections.abc import Callable
from dataclasses import dataclass

import asc
from asc import HardEvent, LocalTensor, TPosition

from ascmm.hardware import BLOCK_BYTES
from ascmm.kernels.arguments import Args, CompileOptions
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


def guard_l0_c(action: Callable[..., None], args: Args, stage: int) -> None:
    """Apply a method of `BufferFlags` to L0C, unless unit flags guard that."""
    if not args.options.unit_flag:
        action(L0_C, stage)


@inlined
def for_each_stage(action: Callable[..., None], args: Args) -> None:
    """Apply a method of `BufferFlags` to every buffer of the cube core."""
    for stage in range(args.l1_stages):
        action(L1_AB, stage)
    for stage in range(args.l0_stages):
        action(L0_AB, stage)
    for stage in range(args.l0c_stages):
        guard_l0_c(action, args, stage)
    if args.options.bias:
        action(L1_BIAS)
    if args.options.bias_in_table:
        action(BIAS_TABLE)
    if args.options.fixpipe_scales:
        action(L1_SCALE)


# L1 holds the weight's panels, the scale, the bias, and then x's panels, whose number varies.
def l1_b(args: Args, stage: int) -> LocalTensor:
    return _slot(args.options.element, TPosition.B1, args.tile_n * args.tile_k, stage)


def l1_scale(args: Args, dtype: asc.DataType = asc.uint64) -> LocalTensor:
    return _slot(dtype, TPosition.C1, args.tile_n * PACKED_SCALE_BYTES // dtype.sizeof(), start=_past_b(args))


def l1_bias(args: Args) -> LocalTensor:
    options, dtype = args.options, ASC_DTYPES[args.options.scheme.bias]
    start = _past_b(args, PACKED_SCALE_BYTES * options.fixpipe_scales)
    return _slot(dtype, TPosition.C1, args.tile_n * _bias_bytes(options) // dtype.sizeof(), start=start)


def l1_a(args: Args, slot: int) -> LocalTensor:
    options, depth = args.options, args.x_tile_k if args.options.deep_x else args.tile_k
    start = _past_b(args, PACKED_SCALE_BYTES * options.fixpipe_scales + _bias_bytes(options))
    return _slot(options.element, TPosition.A1, args.tile_m * depth, slot, start)


def l0_a(args: Args, stage: int) -> LocalTensor:
    return _slot(args.options.element, TPosition.A2, args.tile_m * args.base_k, stage)


def l0_b(args: Args, stage: int) -> LocalTensor:
    return _slot(args.options.element, TPosition.B2, args.tile_n * args.base_k, stage)


def l0_c(args: Args, stage: int) -> LocalTensor:
    return _slot(args.options.sum, TPosition.CO1, args.tile_m * args.tile_n, stage)


def bias_table(args: Args) -> LocalTensor:
    return _slot(args.options.sum, TPosition.C2, BIAS_TABLE_LENGTH)


def _past_b(args: Args, column_bytes: int = 0) -> int:
    """The address after the weight's panels, and so many more bytes for each column."""
    return args.tile_n * (args.l1_stages * args.tile_k * args.options.element_bytes + column_bytes)


def _bias_bytes(options: CompileOptions) -> int:
    """For each column. A bias that is multiplied is a matrix of one column group."""
    return BLOCK_BYTES if options.bias_in_sums else options.sum.sizeof() * options.bias


def _slot(dtype: asc.DataType, position: TPosition, length: int, index: int = 0, start: int = 0) -> LocalTensor:
    return LocalTensor(dtype, position, start + index * length * dtype.sizeof(), length)
