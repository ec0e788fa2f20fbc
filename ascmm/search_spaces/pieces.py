"""Where the mixed kernels keep their data, in UB and in their rings. The kernels and their rules both ask here.

A piece is what a vector core works on at a time. Sizes may be a kernel's run-time values, whose `//` truncates.
"""

from typing import NamedTuple

from ascmm.arithmetic import Number
from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.rates import LINE_BYTES

UB_BYTES = 184 * 1024  # CANN keeps the rest of its 192 KiB
# Together they take the six event ids from MTE2 to the vector pipe. The weights need more, since they come from HBM.
SUM_BUFFERS, WEIGHT_BUFFERS = 2, 3
BANKS_BYTES = 512  # UB's banks come round again after these


class SumBuffer(NamedTuple):
    """The addresses of a piece's parts, from the start of its buffer."""

    sums: Number
    scales: Number
    stored_scales: Number  # before they become fp32, if they are of another type
    spread: Number  # the token scales, a data block each
    token_scales: Number
    results: Number
    size_bytes: Number


class WeightBuffers(NamedTuple):
    """The values of a piece, and the addresses of its int4, fp16 and int8 forms. All buffers share the fp16 one."""

    values: Number
    packed: Number
    halves: Number
    widened: Number
    end: Number


def sum_buffer(rows: Number, columns: Number) -> SumBuffer:
    # Two sources are read at once only if they lie half of the banks apart.
    scales = _whole(rows * columns * 4, BANKS_BYTES) + BANKS_BYTES // 2
    stored_scales = scales + _whole(columns * 4, BANKS_BYTES)
    spread = stored_scales + _whole(columns * 8, BANKS_BYTES)
    token_scales = spread + _whole(rows, 8) * BLOCK_BYTES
    results = token_scales + _whole(rows * 4, BLOCK_BYTES)
    size_bytes = _whole(results + rows * columns * 2, BANKS_BYTES)
    return SumBuffer(0, scales, stored_scales, spread, token_scales, results, size_bytes)


def weight_buffers(start: Number, lines: Number, length: Number) -> WeightBuffers:
    values = lines * weight_pitch(length)
    halves = values // 2 * WEIGHT_BUFFERS + start
    widened = halves + values * 2
    return WeightBuffers(values, start, halves, widened, widened + values * WEIGHT_BUFFERS)


def sum_pitch(columns: Number) -> Number:
    """Of a tile in its ring, in int32 values. A store is much faster if its rows start on L2's lines."""
    return _whole(columns, LINE_BYTES // 4)


def weight_pitch(length: Number) -> Number:
    """Of a panel in UB and in its ring: a line of int4 values takes whole data blocks."""
    return _whole(length, 2 * BLOCK_BYTES)


def _whole(size: Number, unit: int) -> Number:
    return (size + unit - 1) // unit * unit
