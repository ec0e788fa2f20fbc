"""The knobs and rules of `w8a8` and `w4a8`, and where their kernel keeps its data: in UB, and in its rings.

Their cube cores run `direct`'s pipeline, and so keep to its rules. A piece is what a vector core works on at a time.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ascmm.arithmetic import Number, ceil_div, least, most, round_down, round_up, where
from ascmm.hardware import BLOCK_BYTES, SUB_BLOCKS, Target
from ascmm.hardware.rates import LINE_BYTES
from ascmm.problems import Problem
from ascmm.schemes import Scheme
from ascmm.search_spaces import direct, sizes
from ascmm.search_spaces.description import Family, Knobs, Rule, Schedule

UB_BYTES = 184 * 1024  # CANN keeps the rest of its 192 KiB
BANKS_BYTES = 512  # UB's banks come round again after these
# Together they take the six event ids from MTE2 to the vector pipe. The weights need more, since they come from HBM.
SUM_BUFFERS, WEIGHT_BUFFERS = 2, 3
MOST_RING_STAGES = 8
DEEP_RING_STAGES = 6  # with `split_k`: nobody has published what its barrier costs, and a deep ring hides a slow one
MOST_REPEATS = 255  # of a vector instruction; also its longest stride, in data blocks
SUM_PIECE_VALUES, WEIGHT_PIECE_VALUES = 4096, 16384  # by default; both fit UB together
ROW_VALUES = 12288  # of a piece of whole rows, to quantise
INT4_GROUP = 2 * BLOCK_BYTES  # the columns of a column group in NZ form
SUM_KNOBS, WEIGHT_KNOBS = {"sum_stages": 1, "sum_piece": 1}, {"weight_stages": 1, "weight_piece": 1}  # least values
WEIGHT_PIECES = {"nk": [8, 16, 32, 64], "kn": [16, 32, 64, 128], "kn_nz": [128, 256]}  # to search
LACKING = {"x_tile_k": 0, "split_k": 1}  # knobs of `direct`: both lack the first, and `w4a8` the second


class SumBuffer(NamedTuple):
    """The addresses of a piece's parts."""

    sums: Number
    parts: Number  # with `split_k`, the sums of the later parts of K
    scales: Number
    stored_scales: Number  # before they become fp32, if they are of another type
    spread: Number  # the token scales, a data block each
    token_scales: Number
    results: Number

    def later_part(self, part: Number) -> Number:
        return self.parts + (part - 1) * (self.parts - self.sums - BANKS_BYTES // 2)


def sum_buffer(
    rows: Number, columns: Number, split_k: Number, scheme: Scheme, index: Number, side: int = 0
) -> SumBuffer:
    """For SwiGLU a piece has two sides, gate and up. They share their results."""
    part_bytes = _whole(rows * columns * 4, BANKS_BYTES)
    parts = part_bytes + BANKS_BYTES // 2  # two sources are read at once only if they lie half of the banks apart
    scales = parts + part_bytes * (split_k - 1)
    stored_scales = scales + _whole(columns * 4, BANKS_BYTES)
    spread = stored_scales + _whole(columns * 8, BANKS_BYTES)
    token_scales = spread + _whole(rows, 8) * BLOCK_BYTES
    side_bytes = _whole(token_scales + rows * 4, BANKS_BYTES)
    results = side_bytes * scheme.epilogue.sides + BANKS_BYTES // 2
    size = _whole(results + rows * columns * (2 if scheme.scales and not scheme.is_fused else 4), BANKS_BYTES)
    inputs = (side * side_bytes + at for at in (0, parts, scales, stored_scales, spread, token_scales))
    return SumBuffer(*(index * size + at for at in (*inputs, results)))


def sum_bytes(rows: Number, columns: Number, split_k: Number, scheme: Scheme) -> Number:
    """Of all buffers for sums. They come first in UB."""
    return sum_buffer(rows, columns, split_k, scheme, SUM_BUFFERS).sums


def weight_buffer(start: Number, lines: Number, length: Number, index: Number) -> tuple[Number, ...]:
    """The addresses of a piece as int4, as fp16 and as int8. All buffers share the fp16 one."""
    values = lines * line_pitch(length)
    halves = start + values // 2 * WEIGHT_BUFFERS
    return start + values // 2 * index, halves, halves + values * (2 + index)


def sum_pitch(columns: Number) -> Number:
    """Of a tile in its ring, in int32 values. A store is much faster if its rows start on L2's lines."""
    return _whole(columns, LINE_BYTES // 4)


def line_pitch(length: Number) -> Number:
    """Of a panel in UB and in its ring: a line of int4 values takes whole data blocks."""
    return _whole(length, INT4_GROUP)


def is_along_k(layout: str) -> bool:
    """Whether the weight's lines run along K, as the cube wants them."""
    return layout in ("nk", "nz")


def as_stored(along_n: Number, along_k: Number, layout: str) -> tuple[Number, Number]:
    """Two sizes or places in a weight, as they are across its lines and along them."""
    return (along_n, along_k) if is_along_k(layout) else (along_k, along_n)


def strip_width(columns: Number, layout: str) -> Number:
    """The columns of a panel that are widened together."""
    return INT4_GROUP if layout == "kn_nz" else columns


def up_lead(problem: Problem) -> int:
    """Where the weight's lines run along N, a tile starts on a whole unit. So a tile of the up columns starts early."""
    return problem.out_columns % problem.column_unit if problem.scheme.is_fused and problem.layout != "nk" else 0


def gate_width(problem: Problem, tile_n: Number) -> Number:
    """It leaves room for that early start."""
    return tile_n - round_up(up_lead(problem), problem.column_unit)


def _whole(size: Number, unit: int) -> Number:
    """As `round_up`, but also for a kernel's run-time values, whose `//` truncates."""
    return (size + unit - 1) // unit * unit


def cube_part(problem: Problem) -> Problem:
    """What the cube cores share out. With SwiGLU that is half of N, since each tile brings its pair."""
    out_dtype = problem.sum_dtype if problem.scaled_by_vectors else problem.out_dtype
    n = problem.out_columns + round_up(up_lead(problem), problem.column_unit)
    return replace(problem, n=n, out_dtype=out_dtype, weight_dtype="", token_scale=False, epilogue="none")


def _legal_width(problem: Problem, columns: Number) -> Number:
    unit = problem.column_unit
    return most(round_down(columns, unit), round_up(up_lead(problem), unit) + unit)


def space(problem: Problem, target: Target) -> dict[str, list[int]]:
    values = direct.space(cube_part(problem), target)
    del values["x_tile_k"]
    if problem.scheme.is_fused or problem.scheme.widens:
        del values["split_k"]
    unit, widths = problem.column_unit, values["tile_n"]
    if problem.scheme.widens and problem.layout == "kn":  # a line is only tile_n / 2 bytes, and short ones are slow
        widths = [*widths, *sizes.covering(problem.out_columns, [384, 512, 1024], unit)]
    values["tile_n"] = sorted({_legal_width(problem, round_up(width, unit)) for width in widths})
    if problem.scheme.widens:
        return {**values, "weight_stages": [2, 4], "weight_piece": WEIGHT_PIECES[problem.layout]}
    if len(values.get("split_k", ())) > 1:  # the best pieces depend on the split, as their defaults do
        return {**values, "sum_stages": [DEEP_RING_STAGES]}
    half, sides = ceil_div(sizes.tallest(problem), SUB_BLOCKS), problem.scheme.epilogue.sides
    pieces = sizes.covering(half, [8 // sides, 16 // sides, 32 // sides], 1)
    return {**values, "sum_stages": [2 * sides, 4 * sides], "sum_piece": pieces}


def complete(problem: Problem, target: Target, given: Knobs) -> Knobs:
    cube, given = cube_part(problem), {**given}
    if "tile_n" not in given:
        given["tile_n"] = _legal_width(problem, direct.complete(cube, target, given)["tile_n"])
    knobs = dict(direct.complete(cube, target, given))
    knobs = sum_knobs(problem, knobs) | knobs
    if problem.scheme.widens:
        lines, length = as_stored(strip_width(knobs["tile_n"], problem.layout), knobs["tile_k"], problem.layout)
        knobs.setdefault("weight_stages", 4)
        knobs.setdefault("weight_piece", _piece(lines, line_pitch(length), WEIGHT_PIECE_VALUES))
    return knobs


def sum_knobs(problem: Problem, knobs: Knobs) -> dict[str, Number]:
    """Their defaults. `direct` has no such knobs, and takes these for its `split_k`."""
    sides, split_k, columns = problem.scheme.epilogue.sides, knobs.get("split_k", 1), knobs["tile_n"]
    values = least(SUM_PIECE_VALUES // sides, MOST_REPEATS * columns, direct.MOST_PART_VALUES // split_k)
    piece = _piece(ceil_div(knobs["tile_m"], split_k), columns, values)
    return {"sum_stages": where(split_k > 1, DEEP_RING_STAGES, 2 * sides), "sum_piece": piece}


def _piece(lines: Number, length: Number, values: int) -> Number:
    """Cut a vector core's half of the lines into equal pieces of at most so many values, and give a piece's lines."""
    half = ceil_div(lines, SUB_BLOCKS)
    return ceil_div(half, ceil_div(half, most(1, values // length)))


def rules(problem: Problem, target: Target, knobs: Knobs) -> Iterator[Rule]:
    yield from direct.rules(cube_part(problem), target, knobs)
    ub_bytes, unit, split_k = 0, problem.column_unit, knobs["split_k"]
    yield (split_k == 1) | (knobs["sum_stages"] >= 2), "with split_k, sum_stages is at least 2"
    yield knobs["tile_n"] % unit == 0, f"tile_n must be a multiple of {unit}"
    if problem.scheme.is_fused:
        yield knobs["sum_stages"] >= 2, "the ring must hold a pair of tiles, so sum_stages is at least 2"
        yield (knobs["keep_x"] == 0) & (split_k == 1), "keep_x and split_k are not for SwiGLU"
        yield gate_width(problem, knobs["tile_n"]) > 0, f"N / 2 is no multiple of {unit}, so tile_n must be above that"
    if problem.scaled_by_vectors:
        yield knobs["sum_stages"] <= MOST_RING_STAGES, f"a ring has at most {MOST_RING_STAGES} stages"
        yield knobs["sum_piece"] <= MOST_REPEATS, f"sum_piece is at most {MOST_REPEATS} rows"
        yield knobs["tile_n"] // 8 <= MOST_REPEATS, f"vector cores scale at most {8 * MOST_REPEATS} columns"
        ub_bytes = sum_bytes(knobs["sum_piece"], knobs["tile_n"], split_k, problem.scheme)
    if problem.scheme.widens:
        yield knobs["weight_stages"] <= MOST_RING_STAGES, f"a ring has at most {MOST_RING_STAGES} stages"
        _, length = as_stored(strip_width(knobs["tile_n"], problem.layout), knobs["tile_k"], problem.layout)
        *_, ub_bytes = weight_buffer(ub_bytes, knobs["weight_piece"], length, WEIGHT_BUFFERS)  # past the last one
    yield ub_bytes <= UB_BYTES, "the pieces overflow UB"


def schedule(problem: Problem, target: Target, knobs: Knobs) -> Schedule:
    own = {name: knobs[name] for name in (*SUM_KNOBS, *WEIGHT_KNOBS) if name in knobs}
    if problem.scheme.is_fused:
        own["region_n"] = 2 * gate_width(problem, knobs["tile_n"])
    return replace(direct.schedule(problem, target, {**LACKING, **knobs}), **own)


def _why_too_wide(problem: Problem) -> str | None:
    too_wide = problem.scheme.is_fused and problem.out_columns > ROW_VALUES
    return f"a row of SwiGLU must fit UB, so N is at most {2 * ROW_VALUES:,}" if too_wide else None


W8A8 = Family(
    name="w8a8",
    knobs={name: least for name, least in direct.DIRECT.knobs.items() if name != "x_tile_k"} | SUM_KNOBS,
    space=space,
    complete=complete,
    rules=rules,
    plan="ascmm.kernels.mixed:plan",
    revision="d8cb94236088",
    unsupported=lambda problem, target: (
        _why_too_wide(problem) if problem.scaled_by_vectors else "w8a8 is for int8 with a token scale, or to bf16"
    ),
    schedule=schedule,
    variants=frozenset({"token_scale", "int8_to_bf16", "kn_nz", "x_layout", "groups", "epilogue"}),
    dtypes=("int8",),
    plain=False,
)
W4A8 = replace(
    W8A8,
    name="w4a8",
    revision="baa87ed37752",
    knobs={name: least for name, least in W8A8.knobs.items() if name != "split_k"} | WEIGHT_KNOBS,
    unsupported=lambda problem, target: _why_too_wide(problem) if problem.scheme.widens else "w4a8 is for int4 weights",
    variants=W8A8.variants | {"weight_dtype"},
)
