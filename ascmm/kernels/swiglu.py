"""The epilogue `swiglu_quant`: `silu(gate) * up` of N's two halves, as int8 with a scale for each row.

A cube core takes its tiles in pairs: some gate columns, and then the up columns that go with them. While it works on
the next pair, its vector cores make fp32 activations of this one. A row's scale needs all of its activations, so the
vector cores of all blocks then wait for each other, and share out the rows to quantise.
"""

from functools import partial

import asc
from asc import LocalTensor, PipeID, RoundMode

from ascmm.hardware import SUB_BLOCKS
from ascmm.kernels import finishing, rings
from ascmm.kernels.arguments import CompileOptions, GlobalTensors, Tiling, ceil_div, least, padded
from ascmm.kernels.finishing import BLOCK_LANES, LANES, through_ub
from ascmm.kernels.rings import SUM_RING, in_ub
from ascmm.kernels.schedulers import BlockScheduler, GroupScheduler, Prefetch, RunTile, WorkTile
from ascmm.runtime.frontend import inlined, variables
from ascmm.search_spaces.mixed import MOST_ROWS, ROW_VALUES, SUM_BUFFERS, RowBuffer, row_buffer, sum_buffer, sum_pitch

LARGEST_INT8 = 127.0
LEAST_MAXIMUM = 2.0**-120  # stands in for that of a row of zeros. 127 over it is still finite


class PairScheduler(BlockScheduler):
    """Shares out the gate's tiles, and lets each be followed by its tile of the up columns."""

    def run(
        self, tiling: Tiling, gm: GlobalTensors, core: int, prefetch: Prefetch | None, run_tile: RunTile
    ) -> tuple[int, int]:
        gates = tiling._replace(n=tiling.n // 2, tile_n=tiling.gate_n)
        pairs, rows = super().run(gates, gm, core, prefetch, partial(run_pair, tiling, run_tile))
        return 2 * pairs, rows


class GroupPairScheduler(PairScheduler, GroupScheduler):
    """The same for groups of rows."""


@inlined
def run_pair(
    tiling: Tiling, run_tile: RunTile, pair: int, gate: WorkTile, next_gate: WorkTile, has_next: bool,
    l1_stage: int, l0_stage: int,
) -> tuple[int, int]:  # fmt: skip
    """A loop, since a second call would double the kernel's code."""
    up = gate._replace(column=gate.column + tiling.n // 2 - tiling.up_lead, columns=gate.columns + tiling.up_lead)
    l1_next, l0_next = variables(l1_stage, l0_stage)
    for side in range(2):
        tile, next_tile = pick(side, gate, up), pick(side, up, next_gate)
        l1_next, l0_next = run_tile(2 * pair + side, tile, next_tile, side == 0 or has_next, l1_next, l0_next)
    return l1_next, l0_next


def pick(index: int, first: WorkTile, second: WorkTile) -> WorkTile:
    """`(first, second)[index]`, for an index that is known only at run time."""
    return WorkTile._make(a if a is b else pick_value(index, a, b) for a, b in zip(first, second, strict=True))


@inlined
def pick_value(index: int, first: int, second: int) -> int:
    return first if index == 0 else second


def activate(tiling: Tiling, gm: GlobalTensors, up_tile: WorkTile, turn: int, options: CompileOptions) -> None:
    """A vector core's half of the pair that ends with the block's tile number `turn`."""
    half, lead, pitch = tiling.n // 2, tiling.up_lead, sum_pitch(tiling.tile_n)

    def run_piece(piece: WorkTile, row: int, buffer: int) -> None:
        gate, up = (sum_buffer(tiling.sum_piece, tiling.tile_n, 1, options.scheme, buffer, side) for side in (0, 1))
        results, gate_sums, up_sums = (in_ub(asc.float32, at) for at in (gate.results, gate.sums, up.sums))
        target, width = gm.activations[piece.row * half + piece.column], padded(piece.columns)

        def load() -> None:
            finishing.load_piece(tiling, gm, piece, turn - 1, row * pitch, gate, options)
            up_piece = piece._replace(column=piece.column + half)
            finishing.load_piece(tiling, gm, up_piece, turn, row * pitch + lead, up, options)

        def scale() -> None:
            finishing.scale_piece(tiling, piece, gate, options)
            finishing.scale_piece(tiling, piece, up, options)

        multiply = partial(swiglu, results, gate_sums, up_sums, tiling.limit, piece.rows * width)
        store = partial(rings.store_rows, target, half, results, width, piece.rows, piece.columns)
        through_ub(buffer, load, scale, multiply, store)

    SUM_RING.wait_full()
    SUM_RING.wait_full()
    gate_tile = up_tile._replace(column=up_tile.column + lead - half, columns=up_tile.columns - lead)
    finishing.for_each_piece(tiling, gate_tile, turn // 2, run_piece)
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
def quantise(tiling: Tiling, gm: GlobalTensors, all_rows: int) -> None:
    """A vector core's part of the first `all_rows` rows. In UB, a row is padded to whole repeats."""
    columns, cores = tiling.n // 2, SUB_BLOCKS * asc.get_block_num()
    width = ceil_div(columns, LANES) * LANES
    height = least(least(all_rows // cores + 1, MOST_ROWS), ROW_VALUES // width)
    asc.pipe_barrier(PipeID.PIPE_ALL)  # the rows take the place of all other buffers
    rings.wait_for_all_vector_cores(PipeID.PIPE_MTE3)
    for top in range(asc.get_block_idx() * height, all_rows, cores * height):
        rows, buffer = least(height, all_rows - top), top // (cores * height) % SUM_BUFFERS
        ub, gap_blocks = row_buffer(buffer), (width - columns) // BLOCK_LANES
        values, source = in_ub(asc.float32, ub.values), gm.activations[top * columns]
        through_ub(
            buffer,
            partial(rings.load_rows, values, source, rows, 4 * columns, target_gap_blocks=gap_blocks),
            partial(find_maxima, ub, rows, columns, width),
            partial(round_rows, ub, rows, width),
            partial(store_quantised, gm, ub, top, rows, columns, width),
        )


def store_quantised(gm: GlobalTensors, ub: RowBuffer, top: int, rows: int, columns: int, width: int) -> None:
    rings.store_rows(gm.y[top * columns], columns, in_ub(asc.int8, ub.results), width, rows, columns)
    rings.store_rows(gm.y_scale[top], rows, in_ub(asc.float32, ub.scales), rows, 1, rows)


@inlined
def find_maxima(ub: RowBuffer, rows: int, columns: int, width: int) -> None:
    """Fold each row's sizes onto its first 64 lanes, and then reduce those, which is the slow step."""
    sizes, whole_repeats, tail = in_ub(asc.float32, ub.scratch), columns // LANES, columns % LANES
    asc.abs(sizes, in_ub(asc.float32, ub.values), count=rows * width)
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
        in_ub(asc.float32, ub.maxima), sizes, least(columns, LANES), rows,
        dst_rep_stride=1, src_blk_stride=1, src_rep_stride=width // BLOCK_LANES, order=asc.ReduceOrder.ORDER_ONLY_VALUE,
    )  # fmt: skip
    asc.pipe_barrier(PipeID.PIPE_V)


@inlined
def round_rows(ub: RowBuffer, rows: int, width: int) -> None:
    values, maxima = in_ub(asc.float32, ub.values), in_ub(asc.float32, ub.maxima)
    factors, spread = in_ub(asc.float32, ub.factors), in_ub(asc.float32, ub.spread)
    asc.muls(in_ub(asc.float32, ub.scales), maxima, 1 / LARGEST_INT8, count=rows)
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
    asc.cast(in_ub(asc.float16, ub.scratch), values, RoundMode.CAST_ODD, count=rows * width)
    asc.pipe_barrier(PipeID.PIPE_V)
    asc.cast(in_ub(asc.int8, ub.results), in_ub(asc.float16, ub.scratch), RoundMode.CAST_RINT, count=rows * width)
    asc.pipe_barrier(PipeID.PIPE_V)
