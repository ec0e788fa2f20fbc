"""The knobs and rules of `w8a8` and `w4a8`, and where their kernel keeps its data: in UB, and in its rings.

Their cube cores run `direct`'s pipeline, and so keep to its rules. A piece is what a vector core works on at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ascmm.arithmetic import Number, ceil_div, least, most
from ascmm.hardware import BLOCK_BYTES, SUB_BLOCKS, Target
from ascmm.hardware.rates import LINE_BYTES
from ascmm.records import Problem
from ascmm.search_spaces import direct, sizes
from ascmm.search_spaces.description import Family, Knobs, Rule, Schedule

UB_BYTES = 184 * 1024  # CANN keeps the rest of its 192 KiB
BANKS_BYTES = 512  # UB's banks come round again after these
# Together they take the six event ids from MTE2 to the vector pipe. The weights need more, since they come from HBM.
SUM_BUFFERS, WEIGHT_BUFFERS = 2, 3
MOST_RING_STAGES = 8
MOST_REPEATS = 255  # of a vector instruction; also its longest stride, in data blocks
SUM_PIECE_VALUES, WEIGHT_PIECE_VALUES = 4096, 16384  # by default; both fit UB together
SUM_KNOBS, WEIGHT_KNOBS = {"sum_stages": 1, "sum_piece": 1}, {"weight_stages": 1, "weight_piece": 1}  # least values
FIXED = {"split_k": 1, "x_tile_k": 0}  # the knobs of `direct` that they lack


class SumBuffer(NamedTuple):
    """The addresses of a piece's parts."""

    sums: Number
    scales: Number
    stored_scales: Number  # before they become fp32, if they are of another type
    spread: Number  # the token scales, a data block each
    token_scales: Number
    results: Number
    end: Number


class WeightBuffer(NamedTuple):
    """The addresses of a piece as int4, fp16 and int8. All buffers share the fp16 one."""

    packed: Number
    halves: Number
    widened: Number
    end: Number


def sum_buffer(rows: Number, columns: Number, index: Number) -> SumBuffer:
    # Two sources are read at once only if they lie half of the banks apart.
    scales = _whole(rows * columns * 4, BANKS_BYTES) + BANKS_BYTES // 2
    stored_scales = scales + _whole(columns * 4, BANKS_BYTES)
    spread = stored_scales + _whole(columns * 8, BANKS_BYTES)
    token_scales = spread + _whole(rows, 8) * BLOCK_BYTES
    results = token_scales + _whole(rows * 4, BLOCK_BYTES)
    size = _whole(results + rows * columns * 2, BANKS_BYTES)
    return SumBuffer(*(index * size + at for at in (0, scales, stored_scales, spread, token_scales, results, size)))


def weight_buffer(start: Number, lines: Number, length: Number, index: Number) -> WeightBuffer:
    values = lines * weight_pitch(length)
    halves = start + values // 2 * WEIGHT_BUFFERS
    widened = halves + values * (2 + index)
    return WeightBuffer(start + values // 2 * index, halves, widened, widened + values)


def sum_pitch(columns: Number) -> Number:
    """Of a tile in its ring, in int32 values. A store is much faster if its rows start on L2's lines."""
    return _whole(columns, LINE_BYTES // 4)


def weight_pitch(length: Number) -> Number:
    """Of a panel in UB and in its ring: a line of int4 values takes whole data blocks."""
    return _whole(length, 2 * BLOCK_BYTES)


def as_stored(along_n: Number, along_k: Number, layout: str) -> tuple[Number, Number]:
    """Two sizes or places in a weight, as they are across its lines and along them."""
    return (along_n, along_k) if layout in ("nk", "nz") else (along_k, along_n)


def _whole(size: Number, unit: int) -> Number:
    """As `round_up`, but also for a kernel's run-time values, whose `//` truncates."""
    return (size + unit - 1) // unit * unit


def cube_part(problem: Problem) -> Problem:
    """What the cube cores compute."""
    out_dtype = problem.sum_dtype if problem.scaled_by_vectors else problem.out_dtype
    return replace(problem, out_dtype=out_dtype, weight_dtype="", token_scale=False)


def space(problem: Problem, target: Target) -> dict[str, Sequence[int]]:
    values = {name: each for name, each in direct.space(cube_part(problem), target).items() if name not in FIXED}
    if not problem.scheme.widens:
        half = ceil_div(sizes.tallest(problem), SUB_BLOCKS)
        return {**values, "sum_stages": [2, 4], "sum_piece": sizes.covering(half, [8, 16, 32], 1)}
    if problem.layout == "nk":
        return {**values, "weight_stages": [2, 4], "weight_piece": [8, 16, 32, 64]}
    # A line of such a panel is only tile_n / 2 bytes, and memory is slow to give short ones.
    widths = sorted({*values["tile_n"], *sizes.covering(problem.n, [384, 512, 1024], problem.column_unit)})
    return {**values, "tile_n": widths, "weight_stages": [2, 4], "weight_piece": [16, 32, 64, 128]}


def complete(problem: Problem, target: Target, given: Knobs) -> Knobs:
    knobs = {"sum_stages": 2, **direct.complete(cube_part(problem), target, {**given, **FIXED})}
    knobs.setdefault("sum_piece", _piece(knobs["tile_m"], knobs["tile_n"], SUM_PIECE_VALUES))
    if problem.scheme.widens:
        lines, length = as_stored(knobs["tile_n"], knobs["tile_k"], problem.layout)
        knobs.setdefault("weight_stages", 4)
        knobs.setdefault("weight_piece", _piece(lines, weight_pitch(length), WEIGHT_PIECE_VALUES))
    return knobs


def _piece(lines: Number, length: Number, values: int) -> Number:
    """Cut a vector core's half of the lines into equal pieces of at most so many values, and give a piece's lines."""
    half = ceil_div(lines, SUB_BLOCKS)
    return ceil_div(half, ceil_div(half, most(1, least(MOST_REPEATS, values // length))))


def rules(problem: Problem, target: Target, knobs: Knobs) -> Iterator[Rule]:
    yield from direct.rules(cube_part(problem), target, {**knobs, **FIXED})
    ub_bytes = 0
    if problem.scaled_by_vectors:
        yield knobs["sum_stages"] <= MOST_RING_STAGES, f"a ring has at most {MOST_RING_STAGES} stages"
        yield knobs["sum_piece"] <= MOST_REPEATS, f"sum_piece is at most {MOST_REPEATS} rows"
        yield knobs["tile_n"] // 8 <= MOST_REPEATS, f"vector cores scale at most {8 * MOST_REPEATS} columns"
        ub_bytes = sum_buffer(knobs["sum_piece"], knobs["tile_n"], SUM_BUFFERS - 1).end
    if problem.scheme.widens:
        yield knobs["weight_stages"] <= MOST_RING_STAGES, f"a ring has at most {MOST_RING_STAGES} stages"
        _, length = as_stored(knobs["tile_n"], knobs["tile_k"], problem.layout)
        ub_bytes = weight_buffer(ub_bytes, knobs["weight_piece"], length, WEIGHT_BUFFERS - 1).end
    yield ub_bytes <= UB_BYTES, "the pieces overflow UB"


def schedule(problem: Problem, target: Target, knobs: Knobs) -> Schedule:
    own = {name: knobs[name] for name in (*SUM_KNOBS, *WEIGHT_KNOBS) if name in knobs}
    return replace(direct.schedule(problem, target, {**knobs, **FIXED}), **own)


W8A8 = Family(
    name="w8a8",
    knobs={name: least for name, least in direct.DIRECT.knobs.items() if name not in FIXED} | SUM_KNOBS,
    space=space,
    complete=complete,
    rules=rules,
    plan="ascmm.kernels.mixed:plan",
    revision="eaf240d0f42c",
    unsupported=lambda problem, target: (
        None if problem.scaled_by_vectors else "w8a8 is for int8 with a token scale, or to bf16"
    ),
    schedule=schedule,
    variants=frozenset({"token_scale", "int8_to_bf16", "kn_nz", "x_layout", "groups"}),
    plain=False,
)
W4A8 = replace(
    W8A8,
    name="w4a8",
    revision="387de06d0000",
    knobs={**W8A8.knobs, **WEIGHT_KNOBS},
    unsupported=lambda problem, target: None if problem.scheme.widens else "w4a8 is for int4 weights",
    variants=frozenset({"weight_dtype", "token_scale", "int8_to_bf16", "x_layout"}),
)
