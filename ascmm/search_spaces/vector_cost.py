"""The vector cores' part of the cost model: their time for a tile of a mixed kernel, in cycles."""

from typing import NamedTuple

from ascmm.arithmetic import Number, ceil_div, least, most
from ascmm.hardware import SUB_BLOCKS, Chip, Profile, rates
from ascmm.hardware.rates import TransferShape
from ascmm.records import Problem
from ascmm.search_spaces import pieces
from ascmm.search_spaces.description import Schedule

FP32_LANES, FP16_LANES = 64, 128  # the values that an instruction takes in a cycle


class Cycles(NamedTuple):
    steady: Number = 0  # from one tile to the next
    exposed: Number = 0  # once in a launch, while the cube core idles


class Piece(NamedTuple):
    """How long each pipe works on a piece, and how much later a load's data arrives."""

    load: Number
    compute: Number
    store: Number
    latency: Number


def dequantising(
    problem: Problem, chip: Chip, profile: Profile, plan: Schedule, tile: tuple[Number, Number], cores: Number
) -> Cycles:
    """Of a `tile` of so many rows and columns, while so many cube cores work."""
    (height, columns), cores = tile, SUB_BLOCKS * cores
    count, rows = _cut(height, plan.sum_piece)
    sums = TransferShape(rows, 4 * columns, 4 * pieces.sum_pitch(plan.tile_n), False)
    passes = 3 + 1.5 * problem.token_scale  # half of the token scales' reads meet the sums' in UB's banks
    piece = Piece(
        rates.ub_load_cycles(chip, profile, sums, cores, 0) + 2 * profile.ub_copy_cycles,
        passes * (rows * columns / FP32_LANES + profile.vector_latency_cycles),
        rates.ub_store_cycles(chip, profile, TransferShape(rows, 2 * columns, 2 * problem.n, False), cores),
        profile.ub_latency_cycles,
    )
    return _through_ring(profile, piece, count, pieces.SUM_BUFFERS, plan.sum_stages)


def widening(
    problem: Problem, chip: Chip, profile: Profile, plan: Schedule, panel: tuple[Number, Number], cores: Number
) -> Cycles:
    """The same for one weight `panel` of so many columns and so much of K."""
    along_k, cores = problem.layout == "nk", SUB_BLOCKS * cores
    (lines, length), whole_length = panel if along_k else panel[::-1], problem.k if along_k else problem.n
    count, rows = _cut(lines, plan.weight_piece)
    values = rows * pieces.weight_pitch(length)
    miss_share = 1 / ceil_div(problem.m, plan.tile_m)
    packed = TransferShape(rows, length / 2, ceil_div(whole_length, 2), False)
    piece = Piece(
        rates.ub_load_cycles(chip, profile, packed, cores, miss_share),
        2 * (values / FP16_LANES + profile.vector_latency_cycles),
        rates.ub_store_cycles(chip, profile, TransferShape(1, values, rates.LINE_BYTES, False), cores),
        profile.ub_latency_cycles + miss_share * profile.ub_miss_cycles,
    )
    return _through_ring(profile, piece, count, pieces.WEIGHT_BUFFERS, plan.weight_stages)


def _cut(lines: Number, piece_lines: Number) -> tuple[Number, Number]:
    """The number of a vector core's pieces, and their average lines."""
    half = ceil_div(lines, SUB_BLOCKS)
    count = ceil_div(half, least(half, piece_lines))
    return count, half / count


def _through_ring(profile: Profile, piece: Piece, count: Number, buffers: int, stages: Number) -> Cycles:
    load, compute, store, latency = piece
    each = most(load, compute, store, (most(load, store) + latency + compute) / buffers)
    alone = (
        profile.cross_core_cycles + load + compute + store + latency + profile.ub_latency_cycles + (count - 1) * each
    )
    # A stage comes round once the other side has done its part, which is taken to last as long.
    return Cycles(most(count * each, (alone + profile.cross_core_cycles + count * each) / stages), alone)
