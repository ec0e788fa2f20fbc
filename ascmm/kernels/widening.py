"""Widens int4 weights to int8, since the cube multiplies no mixed types.

Each vector core takes half of a panel's lines, a piece of `weight_piece` lines at a time, and puts them into a ring.
A line is a row of the weight as it is stored: along K for `nk`, and along N for `kn`.
"""

from typing import Any

import asc
from asc import ConstExpr, GlobalTensor, HardEvent, LocalTensor, PipeID

from ascmm.kernels import cube, pipeline, rings
from ascmm.kernels.buffers import Handover
from ascmm.kernels.cube import ceil_div, least
from ascmm.kernels.rings import WEIGHT_RING, RingTiling
from ascmm.kernels.walks import Tile
from ascmm.search_spaces.pieces import SUM_BUFFERS, WEIGHT_BUFFERS, sum_buffer, weight_buffers, weight_pitch

CAST_FROM_INT4 = "AscendC::Cast($0, $1.ReinterpretCast<AscendC::int4b_t>(), AscendC::RoundMode::CAST_NONE, $2)"

PACKED = Handover(HardEvent.MTE2_V, HardEvent.V_MTE2, first_id=SUM_BUFFERS)
WIDENED = Handover(HardEvent.V_MTE3, HardEvent.MTE3_V, first_id=SUM_BUFFERS)


@asc.jit
def read_from_ring(
    tiling: RingTiling,
    tile: Tile,
    panel: LocalTensor,
    ring: GlobalTensor,
    k: int,
    depth: int,
    turn: int,
    form: ConstExpr,
) -> None:
    """The cube core's part, as a pipeline's `copy_weight`."""
    stage = _stage(tiling, ring, asc.get_block_idx(), turn, form)
    lines, length = _as_stored(tile.columns, depth, form)
    height = cube.padded(tile.columns) if form.weight_along_k else tiling.tile_k
    WEIGHT_RING.receive()
    cube.copy_rows(panel, height, stage, lines, length, weight_pitch(length), form)
    WEIGHT_RING.open()


@asc.jit
def open_weight_buffers() -> None:
    for buffer in range(WEIGHT_BUFFERS):
        PACKED.open(buffer)
        WIDENED.open(buffer)


@asc.jit
def claim_weight_buffers() -> None:
    for buffer in range(WEIGHT_BUFFERS):
        PACKED.claim(buffer)
        WIDENED.claim(buffer)


@asc.jit
def claim_ring(tiling: RingTiling, tiles: int) -> None:
    """After so many tiles, wait for the stages that are still in use, so that no flag stays set."""
    for _stage in range(least(tiling.weight_stages, tiles * ceil_div(tiling.k, tiling.tile_k))):
        WEIGHT_RING.claim()


@asc.jit
def widen(tiling: RingTiling, tile: Tile, weight: GlobalTensor, ring: GlobalTensor, turn: int, form: ConstExpr) -> None:
    """A vector core's half of the panels of the block's tile number `turn`, in the cube's order."""
    chunks, pitch_bytes = ceil_div(tile.depth, tiling.tile_k), ceil_div(_as_stored(tiling.n, tiling.k, form)[1], 2)
    for chunk in range(chunks):
        k, depth = pipeline.find_chunk(tiling, tile, chunk)
        first_line, start = _as_stored(tile.column, k, form)
        lines, length = _as_stored(tile.columns, depth, form)
        source = weight[first_line * pitch_bytes + start // 2]
        stage = _stage(tiling, ring, rings.vector_block(), turn * chunks + chunk, form)
        top, height = rings.own_half(lines)
        pieces = ceil_div(height, tiling.weight_piece)
        first_buffer = (turn * chunks + chunk) * pieces % WEIGHT_BUFFERS
        if turn * chunks + chunk >= tiling.weight_stages:  # the first round need not wait for the cube core to start
            WEIGHT_RING.claim()
        for piece in range(pieces):
            line, buffer = top + piece * tiling.weight_piece, (first_buffer + piece) % WEIGHT_BUFFERS
            rows = least(tiling.weight_piece, top + height - line)
            target = stage[line * weight_pitch(length)]
            widen_piece(tiling, source[line * pitch_bytes], pitch_bytes, target, rows, length, buffer, form)
        WEIGHT_RING.publish()


@asc.jit
def widen_piece(
    tiling: RingTiling, source: GlobalTensor, pitch_bytes: int, target: GlobalTensor, rows: int, length: int,
    buffer: int, form: ConstExpr,
) -> None:  # fmt: skip
    """No cast goes from int4 to int8, so this goes through fp16."""
    start = sum_buffer(tiling.sum_piece, tiling.tile_n).size_bytes * (SUM_BUFFERS * form.dequantises)
    layout = weight_buffers(start, tiling.weight_piece, _as_stored(tiling.tile_n, tiling.tile_k, form)[1])
    packed = rings.in_ub(asc.int8, layout.packed + buffer * layout.values // 2)
    halves, widened = (
        rings.in_ub(asc.float16, layout.halves),
        rings.in_ub(asc.int8, layout.widened + buffer * layout.values),
    )
    row_bytes, count = ceil_div(length, 2), rows * weight_pitch(length)
    PACKED.claim(buffer)
    rings.load_rows(packed, source, rows, row_bytes, pitch_bytes - row_bytes)
    PACKED.publish(buffer)

    PACKED.receive(buffer)
    asc.inline(CAST_FROM_INT4, (halves, packed, count))
    PACKED.open(buffer)
    asc.pipe_barrier(PipeID.PIPE_V)
    WIDENED.claim(buffer)
    asc.cast(widened, halves, asc.RoundMode.CAST_NONE, count=count)
    asc.pipe_barrier(PipeID.PIPE_V)
    WIDENED.publish(buffer)

    WIDENED.receive(buffer)
    asc.data_copy(target, widened, count=count)
    WIDENED.open(buffer)


def _as_stored(along_n: int, along_k: int, form: Any) -> tuple[int, int]:
    """Two sizes or places, as they are across the weight's lines and along them."""
    return (along_n, along_k) if form.weight_along_k else (along_k, along_n)


def _stage(tiling: RingTiling, ring: GlobalTensor, block: int, turn: int, form: Any) -> GlobalTensor:
    lines, length = _as_stored(tiling.tile_n, tiling.tile_k, form)
    return rings.stage_of(ring, block, turn, tiling.weight_stages, lines * weight_pitch(length))
