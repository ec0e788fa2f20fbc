"""Widens int4 weights to int8, since the cube multiplies no mixed types.

Each vector core takes half of a panel's lines, a piece of `weight_piece` lines at a time, and puts them into a ring.
A line is a row of the weight as it is stored: along K for `nk`, and along N for `kn`. In `kn_nz` it is a row of
a column group, so there a panel is widened as strips of one column group each. In the others it is a single strip.
"""

from collections.abc import Callable

import asc
from asc import GlobalTensor, HardEvent, LocalTensor, PipeID

from ascmm.hardware import BLOCK_BYTES
from ascmm.kernels import cube, rings
from ascmm.kernels.arguments import CompileOptions, GlobalTensors, Tiling, ceil_div, least, padded, wide
from ascmm.kernels.buffers import BufferFlags
from ascmm.kernels.rings import WEIGHT_RING, in_ub
from ascmm.kernels.schedulers import WorkTile, find_chunk
from ascmm.runtime.frontend import inlined
from ascmm.search_spaces.mixed import (
    INT4_GROUP,
    SUM_BUFFERS,
    WEIGHT_BUFFERS,
    as_stored,
    strip_width,
    sum_bytes,
    weight_buffer,
    weight_pitch,
)

CAST_FROM_INT4 = "AscendC::Cast($0, $1.ReinterpretCast<AscendC::int4b_t>(), AscendC::RoundMode::CAST_NONE, $2)"

UB_PACKED = BufferFlags(HardEvent.MTE2_V, HardEvent.V_MTE2, first_id=SUM_BUFFERS)
UB_WIDENED = BufferFlags(HardEvent.V_MTE3, HardEvent.MTE3_V, first_id=SUM_BUFFERS)


@inlined
def read_from_ring(
    tiling: Tiling, gm: GlobalTensors, tile: WorkTile, l1_b: LocalTensor, k: int, depth: int, number: int,
    options: CompileOptions,
) -> None:  # fmt: skip
    """The cube core's part, as a pipeline's `copy_weight`."""
    stage = ring_stage(tiling, gm, asc.get_block_idx(), number, options)
    width = strip_width(tile.columns, options.layout)
    lines, length = as_stored(width, depth, options.layout)
    height = padded(tile.columns) if options.weight_along_k else tiling.tile_k
    WEIGHT_RING.wait_full()
    for start in range(0, tile.columns * tiling.tile_k, width * tiling.tile_k):
        cube.copy_rows(l1_b[start], height, stage[start], lines, length, weight_pitch(length), options.c0)
    WEIGHT_RING.set_empty()


def ring_stage(tiling: Tiling, gm: GlobalTensors, block: int, number: int, options: CompileOptions) -> GlobalTensor:
    lines, length = as_stored(tiling.tile_n, tiling.tile_k, options.layout)
    return rings.stage_of(gm.weight_ring, block, number, tiling.weight_stages, lines * weight_pitch(length))


def for_each_buffer(action: Callable[[BufferFlags, int], None]) -> None:
    for buffer in range(WEIGHT_BUFFERS):
        action(UB_PACKED, buffer)
        action(UB_WIDENED, buffer)


@inlined
def wait_for_ring(tiling: Tiling, tiles: int) -> None:
    """After so many tiles, wait for the stages that are still in use, so that no flag stays set."""
    for _stage in range(least(tiling.weight_stages, tiles * ceil_div(tiling.k, tiling.tile_k))):
        WEIGHT_RING.wait_empty()


@inlined
def widen(tiling: Tiling, gm: GlobalTensors, tile: WorkTile, turn: int, options: CompileOptions) -> None:
    """A vector core's half of the panels of the block's tile number `turn`, in the cube's order."""
    chunks, width = ceil_div(tile.depth, tiling.tile_k), strip_width(tile.columns, options.layout)
    strips = ceil_div(tile.columns, width)
    for chunk in range(chunks):
        k, depth = find_chunk(tile, chunk, tiling.tile_k)
        lines, length = as_stored(width, depth, options.layout)
        number = turn * chunks + chunk
        stage = ring_stage(tiling, gm, rings.vector_block(), number, options)
        top, height = rings.own_share(lines)
        pieces = ceil_div(height, tiling.weight_piece)
        first_buffer = number * strips * pieces % WEIGHT_BUFFERS
        if number >= tiling.weight_stages:  # the first round need not wait for the cube core to start
            WEIGHT_RING.wait_empty()
        for strip in range(strips):
            source, pitch_bytes = find_strip(tiling, gm, tile.product, tile.column + strip * width, k, options.layout)
            for index in range(pieces):
                line = top + index * tiling.weight_piece
                buffer = (first_buffer + strip * pieces + index) % WEIGHT_BUFFERS
                rows = least(tiling.weight_piece, top + height - line)
                target = stage[strip * width * tiling.tile_k + line * weight_pitch(length)]
                widen_piece(tiling, source[line * pitch_bytes], pitch_bytes, target, rows, length, buffer, options)
        WEIGHT_RING.set_full()


def find_strip(
    tiling: Tiling, gm: GlobalTensors, product: int, column: int, k: int, layout: str
) -> tuple[GlobalTensor, int]:
    """Where a strip of the packed weight starts, and the bytes from one of its lines to the next."""
    if layout == "kn_nz":
        group = wide(product) * ceil_div(tiling.n, INT4_GROUP) + column // INT4_GROUP
        return gm.weight[(group * padded(tiling.k) + k) * BLOCK_BYTES], BLOCK_BYTES
    (lines, length), (line, start) = as_stored(tiling.n, tiling.k, layout), as_stored(column, k, layout)
    pitch_bytes = ceil_div(length, 2)
    return gm.weight[(wide(product) * lines + line) * pitch_bytes + start // 2], pitch_bytes


@inlined
def widen_piece(
    tiling: Tiling, source: GlobalTensor, pitch_bytes: int, target: GlobalTensor, rows: int, length: int, buffer: int,
    options: CompileOptions,
) -> None:  # fmt: skip
    """No cast goes from int4 to int8, so this goes through fp16."""
    start = sum_bytes(tiling.sum_piece, tiling.tile_n, 1, options.scheme) * options.dequantises
    longest = as_stored(strip_width(tiling.tile_n, options.layout), tiling.tile_k, options.layout)[1]
    ub = weight_buffer(start, tiling.weight_piece, longest, buffer)
    packed, halves, widened = in_ub(asc.int8, ub.packed), in_ub(asc.float16, ub.halves), in_ub(asc.int8, ub.widened)
    row_bytes, count = ceil_div(length, 2), rows * weight_pitch(length)
    UB_PACKED.wait_empty(buffer)
    if options.layout == "kn_nz":  # its lines have no gaps, and one long copy is faster than many short ones
        rings.load_rows(packed, source, 1, rows * row_bytes)
    else:
        rings.load_rows(packed, source, rows, row_bytes, pitch_bytes - row_bytes)
    UB_PACKED.set_full(buffer)

    UB_PACKED.wait_full(buffer)
    asc.inline(CAST_FROM_INT4, (halves, packed, count))
    UB_PACKED.set_empty(buffer)
    asc.pipe_barrier(PipeID.PIPE_V)
    UB_WIDENED.wait_empty(buffer)
    asc.cast(widened, halves, asc.RoundMode.CAST_NONE, count=count)
    asc.pipe_barrier(PipeID.PIPE_V)
    UB_WIDENED.set_full(buffer)

    UB_WIDENED.wait_full(buffer)
    asc.data_copy(target, widened, count=count)
    UB_WIDENED.set_empty(buffer)
