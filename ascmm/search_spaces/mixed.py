"""The knobs and rules of `w8a8` and `w4a8`. Their cube cores run `direct`'s pipeline, and so keep to its rules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ascmm.arithmetic import Number, ceil_div, least, most
from ascmm.hardware import SUB_BLOCKS, Target
from ascmm.records import Problem
from ascmm.search_spaces import direct, pieces, sizes
from ascmm.search_spaces.description import Family, Knobs, Rule, Schedule

MOST_RING_STAGES = 8
MOST_REPEATS = 255  # of a vector instruction; also its longest stride, in data blocks
SUM_PIECE_VALUES, WEIGHT_PIECE_VALUES = 4096, 16384  # by default; both fit UB together
SUM_KNOBS, WEIGHT_KNOBS = {"sum_stages": 1, "sum_piece": 1}, {"weight_stages": 1, "weight_piece": 1}  # least values
WHOLE_K = {"split_k": 1}  # a scale applies to a whole sum


def cube_part(problem: Problem) -> Problem:
    """What the cube cores compute."""
    out_dtype = "int32" if problem.scaled_by_vectors else problem.out_dtype
    return replace(problem, out_dtype=out_dtype, weight_dtype="", token_scale=False)


def space(problem: Problem, target: Target) -> dict[str, Sequence[int]]:
    values: dict[str, Sequence[int]] = {**direct.space(cube_part(problem), target)}
    del values["split_k"]
    if problem.weight_dtype == "int4":
        values["weight_stages"] = [2, 4]
        if problem.layout == "nk":
            return values | {"weight_piece": [8, 16, 32, 64]}
        # A line of such a panel is only tile_n / 2 bytes, and memory is slow to give short ones.
        widths = sorted({*values["tile_n"], *sizes.covering(problem.n, [384, 512, 1024], problem.column_unit)})
        return values | {"tile_n": widths, "weight_piece": [16, 32, 64, 128]}
    half = ceil_div(sizes.tallest(problem), SUB_BLOCKS)
    return values | {"sum_stages": [2, 4], "sum_piece": sizes.covering(half, [8, 16, 32], 1)}


def complete(problem: Problem, target: Target, given: Knobs) -> Knobs:
    knobs = {"sum_stages": 2, **direct.complete(cube_part(problem), target, {**given, **WHOLE_K})}
    knobs.setdefault("sum_piece", _piece(knobs["tile_m"], knobs["tile_n"], SUM_PIECE_VALUES))
    if problem.weight_dtype == "int4":
        lines, length = _panel(problem, knobs)
        knobs.setdefault("weight_stages", 4)
        knobs.setdefault("weight_piece", _piece(lines, pieces.weight_pitch(length), WEIGHT_PIECE_VALUES))
    return knobs


def _piece(lines: Number, length: Number, values: int) -> Number:
    """The lines of equal pieces, which hold at most so many values, of a vector core's half."""
    half = ceil_div(lines, SUB_BLOCKS)
    return ceil_div(half, ceil_div(half, most(1, least(MOST_REPEATS, values // length))))


def _panel(problem: Problem, knobs: Knobs) -> tuple[Number, Number]:
    """The lines of a weight panel as it is stored, and their length."""
    return (knobs["tile_n"], knobs["tile_k"]) if problem.layout == "nk" else (knobs["tile_k"], knobs["tile_n"])


def rules(problem: Problem, target: Target, knobs: Knobs) -> Iterator[Rule]:
    yield from direct.rules(cube_part(problem), target, {**knobs, **WHOLE_K})
    ub_bytes = 0
    if problem.scaled_by_vectors:
        yield knobs["sum_stages"] <= MOST_RING_STAGES, f"a ring has at most {MOST_RING_STAGES} stages"
        yield knobs["sum_piece"] <= MOST_REPEATS, f"sum_piece is at most {MOST_REPEATS} rows"
        yield knobs["tile_n"] // 8 <= MOST_REPEATS, f"vector cores scale at most {8 * MOST_REPEATS} columns"
        ub_bytes = pieces.SUM_BUFFERS * pieces.sum_buffer(knobs["sum_piece"], knobs["tile_n"]).size_bytes
    if problem.weight_dtype == "int4":
        yield knobs["weight_stages"] <= MOST_RING_STAGES, f"a ring has at most {MOST_RING_STAGES} stages"
        ub_bytes = pieces.weight_buffers(ub_bytes, knobs["weight_piece"], _panel(problem, knobs)[1]).end
    yield ub_bytes <= pieces.UB_BYTES, "the pieces overflow UB"


def schedule(problem: Problem, target: Target, knobs: Knobs) -> Schedule:
    own = {name: knobs[name] for name in (*SUM_KNOBS, *WEIGHT_KNOBS) if name in knobs}
    return replace(direct.schedule(problem, target, {**knobs, **WHOLE_K}), **own)


W8A8 = Family(
    name="w8a8",
    knobs={name: least for name, least in direct.PIPELINE_KNOBS.items() if name not in WHOLE_K} | SUM_KNOBS,
    space=space,
    complete=complete,
    rules=rules,
    plan="ascmm.kernels.mixed:plan",
    revision="346f530905b1",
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
    revision="d92eed51f563",
    knobs={**W8A8.knobs, **WEIGHT_KNOBS},
    unsupported=lambda problem, target: None if problem.weight_dtype == "int4" else "w4a8 is for int4 weights",
    variants=frozenset({"weight_dtype", "token_scale", "int8_to_bf16", "x_layout"}),
)
