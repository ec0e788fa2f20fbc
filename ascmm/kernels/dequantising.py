"""Turns the cube's int32 sums into `sums * scale[n] * token_scale[m]`, in fp16 or bf16.

The cube core puts each tile into a ring. Each vector core takes half of its rows, a piece of `sum_piece` rows at a
time, while the cube works on the next tile.
"""

import asc
from asc import ConstExpr, GlobalTensor, HardEvent, LocalTensor, PipeID

from ascmm.kernels import cube, rings
from ascmm.kernels.buffers import Handover
from ascmm.kernels.cube import ceil_div, least, padded
from ascmm.kernels.rings import SUM_RING, RingTiling
from ascmm.kernels.walks import Tile, wide
from ascmm.schemes import SCALES
from ascmm.search_spaces.pieces import SUM_BUFFERS, sum_buffer, sum_pitch

CAST_TO_BF16 = "AscendC::Cast($0.ReinterpretCast<bfloat16_t>(), $1, AscendC::RoundMode::CAST_RINT, $2)"
CAST_FROM_BF16 = "AscendC::Cast($0, $1.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE, $2)"
FP32, BF16, FP16, PACKED = map(SCALES.index, ("fp32", "bf16", "fp16", "uint64"))  # the values of `scale_type`
ODD_LANES = 0xAAAA_AAAA_AAAA_AAAA
DROPPED_BITS = 13  # the fixpipe ignores these low bits of a packed scale, so we do too
LANES, BLOCK_LANES = 64, 8  # the fp32 values of a repeat, and of a data block

INPUTS = Handover(HardEvent.MTE2_V, HardEvent.V_MTE2)
RESULTS = Handover(HardEvent.V_MTE3, HardEvent.MTE3_V)


@asc.jit
def write_to_ring(
    tiling: RingTiling,
    tile: Tile,
    ring: GlobalTensor,
    sums: LocalTensor,
    scales: LocalTensor,
    turn: int,
    form: ConstExpr,
) -> None:
    """The cube core's part, as a pipeline's `write_tile`."""
    pitch = sum_pitch(tiling.tile_n)
    stage = rings.stage_of(ring, asc.get_block_idx(), turn, tiling.sum_stages, tiling.tile_m * pitch)
    SUM_RING.claim()
    cube.fixpipe(stage, sums, scales, tile.rows, tile.columns, pitch, form)
    SUM_RING.publish()


@asc.jit
def open_sum_buffers() -> None:
    for buffer in range(SUM_BUFFERS):
        INPUTS.open(buffer)
        RESULTS.open(buffer)


@asc.jit
def claim_sum_buffers() -> None:
    for buffer in range(SUM_BUFFERS):
        INPUTS.claim(buffer)
        RESULTS.claim(buffer)


@asc.jit
def dequantise(
    tiling: RingTiling, tile: Tile, ring: GlobalTensor, scale: GlobalTensor, token_scale: GlobalTensor, y: GlobalTensor,
    turn: int, form: ConstExpr,
) -> None:  # fmt: skip
    """A vector core's half of the block's tile number `turn`."""
    top, height = rings.own_half(tile.rows)
    pitch = sum_pitch(tiling.tile_n)
    stage = rings.stage_of(ring, rings.vector_block(), turn, tiling.sum_stages, tiling.tile_m * pitch)
    pieces = ceil_div(height, tiling.sum_piece)
    first_buffer = turn * pieces % SUM_BUFFERS
    SUM_RING.receive()
    for piece in range(pieces):
        row, buffer = top + piece * tiling.sum_piece, (first_buffer + piece) % SUM_BUFFERS
        rows = least(tiling.sum_piece, top + height - row)
        scales = scale[wide(form.walk.vector_start(tiling, tile)) * scale_bytes(tiling)]
        load_piece(tiling, stage[row * pitch], scales, token_scale[tile.row + row], rows, tile.columns, buffer, form)
        scale_piece(tiling, rows, tile.columns, buffer, form)
        store_piece(tiling, y[form.walk.y_start(tiling, tile) + row * tiling.n], rows, tile.columns, buffer, form)
    SUM_RING.open()


@asc.jit
def load_piece(
    tiling: RingTiling, sums: GlobalTensor, scales: GlobalTensor, token_scales: GlobalTensor, rows: int, columns: int,
    buffer: int, form: ConstExpr,
) -> None:  # fmt: skip
    """In UB a row is padded to 16 values, so that the results' rows start on data blocks too."""
    blocks, gap = padded(columns) // BLOCK_LANES, (sum_pitch(tiling.tile_n) - padded(columns)) // BLOCK_LANES
    INPUTS.claim(buffer)
    asc.data_copy(_part(tiling, buffer, "sums", asc.int32), sums, asc.DataCopyParams(rows, blocks, gap, 0))
    layout = sum_buffer(tiling.sum_piece, tiling.tile_n)
    address = buffer * layout.size_bytes + (layout.scales if tiling.scale_type == FP32 else layout.stored_scales)
    rings.load_rows(rings.in_ub(asc.int8, address), scales, 1, scale_bytes(tiling) * columns)
    if form.token_scale:
        rings.load_rows(_part(tiling, buffer, "token_scales"), token_scales, 1, 4 * rows)
    INPUTS.publish(buffer)


@asc.jit
def scale_piece(tiling: RingTiling, rows: int, columns: int, buffer: int, form: ConstExpr) -> None:
    """In place. Each multiplication takes 64 columns, with one repeat for each row."""
    values, scales = _part(tiling, buffer, "sums"), _part(tiling, buffer, "scales")
    spread, stride = _part(tiling, buffer, "spread"), padded(columns) // BLOCK_LANES
    INPUTS.receive(buffer)
    asc.cast(values, _part(tiling, buffer, "sums", asc.int32), asc.RoundMode.CAST_RINT, count=rows * padded(columns))
    convert_scales(tiling, columns, buffer)
    if form.token_scale:  # each row's scale comes to fill a data block
        asc.brcb(spread, _part(tiling, buffer, "token_scales"), ceil_div(rows, BLOCK_LANES), asc.BrcbRepeatParams(1, 8))
    asc.pipe_barrier(PipeID.PIPE_V)
    for left in range(0, columns, LANES):
        by_column = asc.BinaryRepeatParams(1, 1, 1, stride, stride, 0)
        asc.mul(values[left], values[left], scales[left], least(LANES, columns - left), rows, by_column)
    asc.pipe_barrier(PipeID.PIPE_V)
    if form.token_scale:
        for strip in range(0, columns, LANES):
            by_row = asc.BinaryRepeatParams(1, 1, 0, stride, stride, 1)
            asc.mul(values[strip], values[strip], spread, least(LANES, columns - strip), rows, by_row)
        asc.pipe_barrier(PipeID.PIPE_V)


@asc.jit
def scale_bytes(tiling: RingTiling) -> int:
    return 4 if tiling.scale_type == FP32 else 8 if tiling.scale_type == PACKED else 2


@asc.jit
def convert_scales(tiling: RingTiling, columns: int, buffer: int) -> None:
    """Make fp32 of column scales that are stored in another type."""
    scales, halves = _part(tiling, buffer, "scales"), _part(tiling, buffer, "stored_scales", asc.float16)
    if tiling.scale_type == BF16:
        asc.inline(CAST_FROM_BF16, (scales, halves, columns))
    elif tiling.scale_type == FP16:
        asc.cast(scales, halves, asc.RoundMode.CAST_NONE, count=columns)
    elif tiling.scale_type == PACKED:
        # A cast from int64 would saturate. So clear each high half, and add it to its low half as an fp32.
        pairs, bits = _part(tiling, buffer, "stored_scales"), _part(tiling, buffer, "scales", asc.uint32)
        repeats = ceil_div(2 * columns, LANES)
        asc.duplicate(pairs, 0.0, [ODD_LANES, 0], repeats, 1, 8)
        asc.pipe_barrier(PipeID.PIPE_V)
        asc.pair_reduce_sum(scales, pairs, repeats, LANES, 1, 1, 8)
        asc.pipe_barrier(PipeID.PIPE_V)
        asc.shift_right(bits, bits, DROPPED_BITS, count=columns)
        asc.pipe_barrier(PipeID.PIPE_V)
        asc.shift_left(bits, bits, DROPPED_BITS, count=columns)


@asc.jit
def store_piece(tiling: RingTiling, y: GlobalTensor, rows: int, columns: int, buffer: int, form: ConstExpr) -> None:
    values, results = _part(tiling, buffer, "sums"), _part(tiling, buffer, "results", asc.float16)
    RESULTS.claim(buffer)
    if form.result_dtype == "bf16":
        asc.inline(CAST_TO_BF16, (results, values, rows * padded(columns)))
    else:
        asc.cast(results, values, asc.RoundMode.CAST_RINT, count=rows * padded(columns))
    INPUTS.open(buffer)
    RESULTS.publish(buffer)
    RESULTS.receive(buffer)
    asc.data_copy_pad(y, results, asc.DataCopyExtParams(rows, 2 * columns, 0, 2 * (tiling.n - columns), 0))
    RESULTS.open(buffer)


def _part(tiling: RingTiling, buffer: int, name: str, dtype: asc.DataType = asc.float32) -> LocalTensor:
    layout = sum_buffer(tiling.sum_piece, tiling.tile_n)
    return rings.in_ub(dtype, buffer * layout.size_bytes + getattr(layout, name))
