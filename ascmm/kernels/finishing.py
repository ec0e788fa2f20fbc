"""Vector cores finish the cube's sums: they add up the parts of K, multiply by the scales, and round.

The cube core puts each tile into a ring. Each vector core takes half of its rows, a piece of `sum_piece` rows at a
time, while the cube works on the next tile. With `split_k`, the blocks that have a tile's parts share out its rows, and
read each other's rings. They add the parts in the order of K, so every run gives the same result.
"""

from collections.abc import Callable
from functools import partial

import asc
from asc import GlobalTensor, LocalTensor, PipeID, RoundMode

from ascmm.kernels import cube, rings
from ascmm.kernels.arguments import Args, ceil_div, least, padded, wide
from ascmm.kernels.rings import SUM_RING, in_ub, through_ub
from ascmm.kernels.schedulers import WorkTile, count_units
from ascmm.runtime.frontend import inlined
from ascmm.schemes import DROPPED_BITS, SCALES
from ascmm.search_spaces.mixed import SUM_BUFFERS, SumBuffer, sum_buffer, sum_pitch

CAST_TO_BF16 = "AscendC::Cast($0.ReinterpretCast<bfloat16_t>(), $1, AscendC::RoundMode::CAST_RINT, $2)"
CAST_FROM_BF16 = "AscendC::Cast($0, $1.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE, $2)"
FP32, BF16, FP16, PACKED = map(SCALES.index, ("fp32", "bf16", "fp16", "uint64"))  # the values of `scale_type`
LANES, BLOCK_LANES = 64, 8  # the fp32 values of a repeat, and of a data block
ODD_LANES = 0xAAAA_AAAA_AAAA_AAAA


def write_to_ring(args: Args, tile: WorkTile, l0_c: LocalTensor, turn: int) -> None:
    """The cube core's part, as a pipeline's `write_tile`."""
    stage = ring_stage(args, asc.get_block_idx(), turn)
    SUM_RING.wait_empty()
    cube.fixpipe(args, stage, l0_c, tile.rows, tile.columns, sum_pitch(args.tile_n))
    SUM_RING.set_full()


def ring_stage(args: Args, block: int, turn: int) -> GlobalTensor:
    return args.gm.sum_ring[(block * args.sum_stages + turn % args.sum_stages) * stage_values(args)]


def stage_values(args: Args) -> int:
    return args.tile_m * sum_pitch(args.tile_n)


@inlined
def for_each_free_stage(action: Callable[[], None], args: Args) -> None:
    """Of the ring, before the first tile and after the last. With `split_k` a stage is freed one turn late."""
    if args.options.vectors_finish:
        for _stage in range(args.sum_stages - (1 if args.options.splits else 0)):
            action()


@inlined
def for_each_piece(args: Args, tile: WorkTile, turn: int, run_piece: Callable[[WorkTile, int, int], None]) -> None:
    """Call `run_piece(piece, its first row within the tile, buffer)` for this vector core's rows."""
    top, height = rings.own_share(tile.rows, args.split_k)
    pieces = ceil_div(height, args.sum_piece)
    first_buffer = turn * pieces % SUM_BUFFERS
    for index in range(pieces):
        done = index * args.sum_piece
        piece = tile._replace(row=tile.row + top + done, rows=least(args.sum_piece, height - done))
        run_piece(piece, top + done, (first_buffer + index) % SUM_BUFFERS)


def finish_tile(args: Args, tile: WorkTile, turn: int) -> None:
    """A vector core's share of the block's tile number `turn`."""

    def run_piece(piece: WorkTile, row: int, buffer: int) -> None:
        ub = sum_buffer(args.sum_piece, args.tile_n, args.split_k, args.options.scheme, buffer)
        y, results = piece.y(args), in_ub(args.gm.y.dtype, ub.results)
        through_ub(
            buffer,
            partial(load_piece, args, piece, turn, row * sum_pitch(args.tile_n), ub),
            partial(compute_piece, args, piece, ub),
            partial(round_piece, args, results, piece, ub),
            partial(rings.store_rows, y, args.n, results, padded(piece.columns), piece.rows, piece.columns),
        )

    SUM_RING.wait_full()
    if args.options.splits:  # after this, all parts of the tile are stored, and no core still reads the tile before it
        rings.wait_for_all_vector_cores(PipeID.PIPE_MTE2)
        SUM_RING.set_empty()
    for_each_piece(args, tile, turn, run_piece)
    if not args.options.splits:
        SUM_RING.set_empty()


@inlined
def join_last_barrier(args: Args, tiles: int) -> None:
    """With `split_k`, the others wait even for a block that has no tile in the last turn."""
    if tiles * asc.get_block_num() < count_units(args, args.m):
        rings.wait_for_all_vector_cores(PipeID.PIPE_MTE2)


@inlined
def load_piece(args: Args, piece: WorkTile, turn: int, offset: int, ub: SumBuffer) -> None:
    """From `offset` in its tile. In UB a row is padded to 16 values, so that the results' rows start on data blocks."""
    blocks = padded(piece.columns) // BLOCK_LANES
    rows = asc.DataCopyParams(piece.rows, blocks, sum_pitch(args.tile_n) // BLOCK_LANES - blocks, 0)
    first_block, dtype = rings.vector_block() // args.split_k * args.split_k, args.options.sum
    first_part, ring_values = ring_stage(args, first_block, turn)[offset], args.sum_stages * stage_values(args)
    asc.data_copy(in_ub(dtype, ub.sums), first_part, rows)
    if args.options.splits:
        for part in range(1, args.split_k):
            asc.data_copy(in_ub(dtype, ub.later_part(part)), first_part[part * ring_values], rows)
    if args.options.dequantises:
        scale_bytes = 4 if args.scale_type == FP32 else 8 if args.scale_type == PACKED else 2
        target = in_ub(asc.int8, ub.scales if args.scale_type == FP32 else ub.stored_scales)
        source = args.gm.scale[wide(piece.vector_offset(args)) * scale_bytes]
        rings.load_rows(target, source, 1, scale_bytes * piece.columns)
    if args.options.token_scale:
        rings.load_rows(in_ub(asc.float32, ub.token_scales), args.gm.token_scale[piece.row], 1, 4 * piece.rows)


@inlined
def compute_piece(args: Args, piece: WorkTile, ub: SumBuffer) -> None:
    if args.options.splits:
        sums = in_ub(args.options.sum, ub.sums)
        for part in range(1, args.split_k):
            asc.add(sums, sums, in_ub(args.options.sum, ub.later_part(part)), count=piece.rows * padded(piece.columns))
            asc.pipe_barrier(PipeID.PIPE_V)
    if args.options.dequantises:
        scale_piece(args, piece, ub)


@inlined
def scale_piece(args: Args, piece: WorkTile, ub: SumBuffer) -> None:
    """In place, to fp32. Each multiplication takes 64 columns, with one repeat for each row."""
    values, scales, spread = in_ub(asc.float32, ub.sums), in_ub(asc.float32, ub.scales), in_ub(asc.float32, ub.spread)
    rows, columns, stride = piece.rows, piece.columns, padded(piece.columns) // BLOCK_LANES
    asc.cast(values, in_ub(asc.int32, ub.sums), RoundMode.CAST_RINT, count=rows * padded(columns))
    convert_scales(args.scale_type, columns, ub)
    if args.options.token_scale:  # each row's scale comes to fill a data block
        asc.brcb(spread, in_ub(asc.float32, ub.token_scales), ceil_div(rows, BLOCK_LANES), asc.BrcbRepeatParams(1, 8))
    asc.pipe_barrier(PipeID.PIPE_V)
    for left in range(0, columns, LANES):
        by_column = asc.BinaryRepeatParams(dst_rep_stride=stride, src0_rep_stride=stride, src1_rep_stride=0)
        asc.mul(values[left], values[left], scales[left], least(LANES, columns - left), rows, by_column)
    asc.pipe_barrier(PipeID.PIPE_V)
    if args.options.token_scale:
        for left in range(0, columns, LANES):
            by_row = asc.BinaryRepeatParams(
                src1_blk_stride=0, dst_rep_stride=stride, src0_rep_stride=stride, src1_rep_stride=1
            )
            asc.mul(values[left], values[left], spread, least(LANES, columns - left), rows, by_row)
        asc.pipe_barrier(PipeID.PIPE_V)


@inlined
def convert_scales(scale_type: int, columns: int, ub: SumBuffer) -> None:
    """Make fp32 of column scales that are stored in another type."""
    scales, halves = in_ub(asc.float32, ub.scales), in_ub(asc.float16, ub.stored_scales)
    if scale_type == BF16:
        asc.inline(CAST_FROM_BF16, (scales, halves, columns))
    elif scale_type == FP16:
        asc.cast(scales, halves, RoundMode.CAST_NONE, count=columns)
    elif scale_type == PACKED:
        # A cast from int64 would saturate. So clear each high half, and add it to its low half as an fp32.
        pairs, bits = in_ub(asc.float32, ub.stored_scales), in_ub(asc.uint32, ub.scales)
        repeats = ceil_div(2 * columns, LANES)
        asc.duplicate(pairs, 0.0, [ODD_LANES, 0], repeats, dst_block_stride=1, dst_repeat_stride=8)
        asc.pipe_barrier(PipeID.PIPE_V)
        asc.pair_reduce_sum(scales, pairs, repeats, LANES, dst_rep_stride=1, src_blk_stride=1, src_rep_stride=8)
        asc.pipe_barrier(PipeID.PIPE_V)
        asc.shift_right(bits, bits, DROPPED_BITS, count=columns)
        asc.pipe_barrier(PipeID.PIPE_V)
        asc.shift_left(bits, bits, DROPPED_BITS, count=columns)


def round_piece(args: Args, results: LocalTensor, piece: WorkTile, ub: SumBuffer) -> None:
    count = piece.rows * padded(piece.columns)
    if args.options.out_dtype == "bf16":
        asc.inline(CAST_TO_BF16, (results, in_ub(asc.float32, ub.sums), count))
    elif args.options.out_dtype == "fp16":
        asc.cast(results, in_ub(asc.float32, ub.sums), RoundMode.CAST_RINT, count=count)
    else:
        asc.adds(results, in_ub(args.options.sum, ub.sums), 0, count=count)
