"""Widens int4 weights to int8, since the cube multiplies no mixed types.

Each vector core takes half of a panel's lines, a piece of `weight_piece` lines at a time, and puts them into a ring.
A line is a row of the weight as it is stored: along K for `nk`, and along N for `kn`. In `kn_nz` it is a row of
a column group, so there a panel is widened as strips of one column group each. In the others it is a single strip.
"""

from functools import partial

import asc
from asc import GlobalTensor, LocalTensor, PipeID

from ascmm.hardware import BLOCK_BYTES
from ascmm.kernels import cube, rings
from ascmm.kernels.arguments import Args, ceil_div, least, padded
from ascmm.kernels.rings import WEIGHT_RING, in_ub
from ascmm.kernels.schedulers import WorkTile, find_chunk
from ascmm.runtime.frontend import inlined
from ascmm.search_spaces import mixed
from ascmm.search_spaces.mixed import SUM_BUFFERS, WEIGHT_BUFFERS, as_stored, line_pitch, strip_width

CAST_FROM_INT4 = "AscendC::Cast($0, $1.ReinterpretCast<AscendC::int4b_t>(), AscendC::RoundMode::CAST_NONE, $2)"


@inlined
def read_from_ring(args: Args, tile: WorkTile, l1_b: LocalTensor, k: int, depth: int, number: int) -> None:
    """The cube core's part, as a pipeline's `copy_weight`."""
    stage, width = ring_stage(args, asc.get_block_idx(), number), strip_width(tile.columns, args.options.layout)
    lines, length = as_stored(width, depth, args.options.layout)
    height = padded(tile.columns) if mixed.is_along_k(args.options.layout) else args.tile_k
    WEIGHT_RING.wait_full()
    for start in range(0, tile.columns * args.tile_k, width * args.tile_k):
        cube.copy_rows(l1_b[start], height, stage[start], lines, length, line_pitch(length), args.options.c0)
    WEIGHT_RING.set_empty()


def ring_stage(args: Args, block: int, number: int) -> GlobalTensor:
    lines, length = as_stored(args.tile_n, args.tile_k, args.options.layout)
    return args.gm.weight_ring[(block * args.weight_stages + number % args.weight_stages) * lines * line_pitch(length)]


@inlined
def wait_for_ring(args: Args, tiles: int) -> None:
    """After so many tiles, wait for the stages that are still in use, so that no flag stays set."""
    for _stage in range(least(args.weight_stages, tiles * ceil_div(args.k, args.tile_k))):
        WEIGHT_RING.wait_empty()


@inlined
def widen(args: Args, tile: WorkTile, turn: int) -> None:
    """A vector core's half of the panels of the block's tile number `turn`, in the cube's order."""
    chunks, width = ceil_div(tile.depth, args.tile_k), strip_width(tile.columns, args.options.layout)
    strips = ceil_div(tile.columns, width)
    for chunk in range(chunks):
        k, depth = find_chunk(tile, chunk, args.tile_k)
        lines, length = as_stored(width, depth, args.options.layout)
        number = turn * chunks + chunk
        stage = ring_stage(args, rings.vector_block(), number)
        top, height = rings.own_share(lines)
        pieces = ceil_div(height, args.weight_piece)
        first_buffer = number * strips * pieces % WEIGHT_BUFFERS
        if number >= args.weight_stages:  # the first round need not wait for the cube core to start
            WEIGHT_RING.wait_empty()
        for strip in range(strips):
            for index in range(pieces):
                line = top + index * args.weight_piece
                source = find_line(args, tile, tile.column + strip * width, k, line)
                target = stage[strip * width * args.tile_k + line * line_pitch(length)]
                buffer = (first_buffer + strip * pieces + index) % WEIGHT_BUFFERS
                widen_piece(args, source, target, least(args.weight_piece, top + height - line), length, buffer)
        WEIGHT_RING.set_full()


def find_line(args: Args, tile: WorkTile, column: int, k: int, line: int) -> GlobalTensor:
    """A line of the strip that starts at this column and k. The weight is declared as bytes, of two values each."""
    if args.options.layout == "kn_nz":
        return tile.weight(args, column // 2, (k + line) * BLOCK_BYTES)
    first_line, start = as_stored(column, k, args.options.layout)
    return tile.weight(args, first_line + line, start // 2)


def widen_piece(args: Args, source: GlobalTensor, target: GlobalTensor, rows: int, length: int, buffer: int) -> None:
    """No cast goes from int4 to int8, so this goes through fp16."""
    options, row_bytes, count = args.options, ceil_div(length, 2), rows * line_pitch(length)
    start = mixed.sum_bytes(args.sum_piece, args.tile_n, 1, options.scheme) * options.dequantises
    _, longest = as_stored(strip_width(args.tile_n, options.layout), args.tile_k, options.layout)
    addresses = mixed.weight_buffer(start, args.weight_piece, longest, buffer)
    packed, halves, widened = map(in_ub, (asc.int8, asc.float16, asc.int8), addresses)
    # In NZ form the lines have no gaps, and one long copy is faster than many short ones.
    lines = (1, rows * row_bytes) if options.layout == "kn_nz" else (rows, row_bytes, args.weight_pitch - row_bytes)

    def to_int8() -> None:
        asc.pipe_barrier(PipeID.PIPE_V)
        asc.cast(widened, halves, asc.RoundMode.CAST_NONE, count=count)
        asc.pipe_barrier(PipeID.PIPE_V)

    load, store = partial(rings.load_rows, packed, source, *lines), partial(asc.data_copy, target, widened, count=count)
    to_fp16 = partial(asc.inline, CAST_FROM_INT4, (halves, packed, count))
    rings.through_ub(SUM_BUFFERS + buffer, load, to_fp16, to_int8, store)
