"""The epilogue `swiglu_quant`: `silu(gate) * up` of N's two halves, as int8 with a scale for each row.

A cube core takes its tiles in pairs: some gate columns, and then the up columns that go with them. While it works on
the next pair, its vector cores make fp32 activations of this one. A row's scale needs all of its activations, so the
vector cores of all blocks then wait for each other, and share out the rows to quantise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import asc
from asc import LocalTensor, PipeID, RoundMode

from ascmm.hardware import SUB_BLOCKS
from ascmm.kernels import finishing, rings
from ascmm.kernels.arguments import Args, ceil_div, least, padded
from ascmm.kernels.finishing import BLOCK_LANES, LANES
from ascmm.kernels.rings import SUM_RING, in_ub, through_ub
from ascmm.kernels.schedulers import Prefetch, RunTile, WorkTile
from ascmm.runtime.frontend import inlined
from ascmm.search_spaces.mixed import ROW_VALUES, SUM_BUFFERS, sum_buffer, sum_pitch

LARGEST_INT8 = 127.0
LEAST_MAXIMUM = 2.0**-120  # stands in for that of a row of zeros. 127 over it is still finite
MOST_ROWS = 64  # of a piece to quantise
# In UB, each of its buffers starts with the values, and has the results and their scales. All share what follows.
RESULTS, SCALES, BUFFER_BYTES = accumulate([4 * ROW_VALUES, ROW_VALUES, 4 * MOST_ROWS])
SCRATCH, MAXIMA, FACTORS, SPREAD = accumulate([SUM_BUFFERS * BUFFER_BYTES, 4 * ROW_VALUES, *[4 * MOST_ROWS] * 2])


@dataclass(frozen=True)
class PairScheduler:
    """Lets another scheduler share out the gate's tiles. Each is followed by its tile of the up columns."""

    scheduler: Callable[..., tuple[int, int]]

    def __call__(self, args: Args, core: int, prefetch: Prefetch | None, run_tile: RunTile) -> tuple[int, int]:
        gates = args._replace(n=args.n // 2, tile_n=args.gate_n)
        pairs, rows = self.scheduler(gates, core, prefetch, partial(run_pair, args, run_tile))
        return 2 * pairs, rows


@inlined
def run_pair(args: Args, run_tile: RunTile, pair: int, gate: WorkTile, next_gate: WorkTile, has_next: bool) -> None:
    """A loop, since a second call would double the kernel's code."""
    up = gate._replace(column=gate.column + args.n // 2 - args.up_lead, columns=gate.columns + args.up_lead)
    for side in range(2):
        run_tile(2 * pair + side, pick(side, gate, up), pick(side, up, next_gate), side == 0 or has_next)


def pick(index: int, first: WorkTile, second: WorkTile) -> WorkTile:
    """`(first, second)[index]`, for an index that is known only at run time."""
    return WorkTile._make(a if a is b else pick_value(index, a, b) for a, b in zip(first, second, strict=True))


@inlined
def pick_value(index: int, first: int, second: int) -> int:
    return first if index == 0 else second


def activate(args: Args, up_tile: WorkTile, turn: int) -> None:
    """A vector core's half of the pair that ends with the block's tile number `turn`."""
    half, lead, pitch = args.n // 2, args.up_lead, sum_pitch(args.tile_n)

    def run_piece(piece: WorkTile, row: int, buffer: int) -> None:
        gate, up = (sum_buffer(args.sum_piece, args.tile_n, 1, args.options.scheme, buffer, side) for side in (0, 1))
        results, gate_sums, up_sums = (in_ub(asc.float32, at) for at in (gate.results, gate.sums, up.sums))
        target, width = args.gm.activations[piece.row * half + piece.column], padded(piece.columns)

        def load() -> None:
            finishing.load_piece(args, piece, turn - 1, row * pitch, gate)
            up_piece = piece._replace(column=piece.column + half)
            finishing.load_piece(args, up_piece, turn, row * pitch + lead, up)

        def scale() -> None:
            finishing.scale_piece(args, piece, gate)
            finishing.scale_piece(args, piece, up)

        multiply = partial(swiglu, results, gate_sums, up_sums, args.limit, piece.rows * width)
        store = partial(rings.store_rows, target, half, results, width, piece.rows, piece.columns)
        through_ub(buffer, load, scale, multiply, store)

    SUM_RING.wait_full()
    SUM_RING.wait_full()
    gate_tile = up_tile._replace(column=up_tile.column + lead - half, columns=up_tile.columns - lead)
    finishing.for_each_piece(args, gate_tile, turn // 2, run_piece)
    SUM_RING.set_empty()
    SUM_RING.set_empty()


def swiglu(results: LocalTensor, gate: LocalTensor, up: LocalTensor, limit: float, count: int) -> None:
    """As `gate / (1 + exp(-gate)) * up`. Where the exponential overflows, that gives 0 and not NaN."""
    asc.mins(gate, gate, limit, count=count)
    asc.mins(up, up, limit, count=count)
    asc.pipe_barrier(PipeID.PIPE_V)
    asc.maxs(up, up, limit * -1.0, count=count)
    asc.muls(results, gate, -1.0, count=count)
    asc.pipe_barrier(PipeID.PIPE_V)
    asc.exp(results, results, count=count)
    asc.pipe_barrier(PipeID.PIPE_V)
    asc.adds(results, results, 1.0, count=count)
    asc.pipe_barrier(PipeID.PIPE_V)
    asc.div(results, gate, results, count=count)
    asc.pipe_barrier(PipeID.PIPE_V)
    asc.mul(results, results, up, count=count)


@inlined
def quantise(args: Args, all_rows: int) -> None:
    """A vector core's part of the first `all_rows` rows. In UB, a row is padded to whole repeats."""
    columns, cores = args.n // 2, SUB_BLOCKS * asc.get_block_num()
    width = ceil_div(columns, LANES) * LANES
    height = least(least(all_rows // cores + 1, MOST_ROWS), ROW_VALUES // width)
    asc.pipe_barrier(PipeID.PIPE_ALL)  # the rows take the place of all other buffers
    rings.wait_for_all_vector_cores(PipeID.PIPE_MTE3)
    for top in range(asc.get_block_idx() * height, all_rows, cores * height):
        rows, buffer = least(height, all_rows - top), top // (cores * height) % SUM_BUFFERS
        ub, gap_blocks = buffer * BUFFER_BYTES, (width - columns) // BLOCK_LANES
        values, source = in_ub(asc.float32, ub), args.gm.activations[top * columns]
        through_ub(
            buffer,
            partial(rings.load_rows, values, source, rows, 4 * columns, ub_gap=gap_blocks),
            partial(find_maxima, ub, rows, columns, width),
            partial(round_rows, ub, rows, width),
            partial(store_quantised, args, ub, top, rows, columns, width),
        )


def store_quantised(args: Args, ub: int, top: int, rows: int, columns: int, width: int) -> None:
    rings.store_rows(args.gm.y[top * columns], columns, in_ub(asc.int8, ub + RESULTS), width, rows, columns)
    rings.store_rows(args.gm.y_scale[top], rows, in_ub(asc.float32, ub + SCALES), rows, 1, rows)


@inlined
def find_maxima(ub: int, rows: int, columns: int, width: int) -> None:
    """Fold each row's sizes onto its first 64 lanes, and then reduce those, which is the slow step."""
    sizes, whole_repeats, tail = in_ub(asc.float32, SCRATCH), columns // LANES, columns % LANES
    asc.abs(sizes, in_ub(asc.float32, ub), count=rows * width)
    asc.pipe_barrier(PipeID.PIPE_V)
    if whole_repeats > 1:
        for start in range(0, rows * width, width):
            onto_first = asc.BinaryRepeatParams(dst_rep_stride=0, src1_rep_stride=0)
            asc.max(sizes[start], sizes[start + LANES], sizes[start], LANES, whole_repeats - 1, onto_first)
        asc.pipe_barrier(PipeID.PIPE_V)
    if whole_repeats > 0 and tail > 0:
        for start in range(0, rows * width, width):
            asc.max(sizes[start], sizes[start + columns - tail], sizes[start], count=tail)
        asc.pipe_barrier(PipeID.PIPE_V)
    asc.whole_reduce_max(
        in_ub(asc.float32, MAXIMA), sizes, least(columns, LANES), rows,
        dst_rep_stride=1, src_blk_stride=1, src_rep_stride=width // BLOCK_LANES, order=asc.ReduceOrder.ORDER_ONLY_VALUE,
    )  # fmt: skip
    asc.pipe_barrier(PipeID.PIPE_V)


@inlined
def round_rows(ub: int, rows: int, width: int) -> None:
    values, maxima = in_ub(asc.float32, ub), in_ub(asc.float32, MAXIMA)
    factors, spread = in_ub(asc.float32, FACTORS), in_ub(asc.float32, SPREAD)
    asc.muls(in_ub(asc.float32, ub + SCALES), maxima, 1 / LARGEST_INT8, count=rows)
    asc.duplicate(factors, LARGEST_INT8, count=rows)
    asc.pipe_barrier(PipeID.PIPE_V)
    asc.maxs(maxima, maxima, LEAST_MAXIMUM, count=rows)
    asc.pipe_barrier(PipeID.PIPE_V)
    asc.div(factors, factors, maxima, count=rows)
    asc.pipe_barrier(PipeID.PIPE_V)
    asc.brcb(spread, factors, ceil_div(rows, BLOCK_LANES), asc.BrcbRepeatParams(1, 8))
    asc.pipe_barrier(PipeID.PIPE_V)
    for row in range(rows):
        one_block = asc.BinaryRepeatParams(src1_blk_stride=0, src1_rep_stride=0)
        asc.mul(values[row * width], values[row * width], spread[row * BLOCK_LANES], LANES, width // LANES, one_block)
    asc.pipe_barrier(PipeID.PIPE_V)
    # No cast goes from fp32 to int8. After rounding to odd, the second rounding gives what a single one would.
    asc.cast(in_ub(asc.float16, SCRATCH), values, RoundMode.CAST_ODD, count=rows * width)
    asc.pipe_barrier(PipeID.PIPE_V)
    asc.cast(in_ub(asc.int8, ub + RESULTS), in_ub(asc.float16, SCRATCH), RoundMode.CAST_RINT, count=rows * width)
    asc.pipe_barrier(PipeID.PIPE_V)
