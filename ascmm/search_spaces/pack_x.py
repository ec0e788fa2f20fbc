"""The knobs and rules of `pack_x`. Its cube cores run `direct`'s pipeline, and so keep to its rules."""

from dataclasses import replace

from ascmm.hardware import Target
from ascmm.records import Problem
from ascmm.search_spaces import direct
from ascmm.search_spaces.description import Family

WHOLE_K = {"split_k": 1}
# The simulator has to run this kernel in full to check it, which past these is too slow.
MOST_ROWS, MOST_COLUMNS = 1024, 32768


def unsupported(problem: Problem, target: Target) -> str | None:
    if problem.x_layout != "km" or problem.element_bytes > 2:
        return "pack_x is for a transposed x of int8 or a 16-bit type"
    if problem.m > MOST_ROWS or problem.n > MOST_COLUMNS or problem.k >= 2**31 // (2 * MOST_ROWS):
        return f"pack_x takes M up to {MOST_ROWS:,}, N up to {MOST_COLUMNS:,} and K below 2^20"
    return None


PACK_X = Family(
    name="pack_x",
    knobs={name: least for name, least in direct.PIPELINE_KNOBS.items() if name not in WHOLE_K},
    space=lambda problem, target: {
        name: values for name, values in direct.space(problem, target).items() if name not in WHOLE_K
    },
    complete=lambda problem, target, given: direct.complete(problem, target, {**given, **WHOLE_K}),
    rules=lambda problem, target, knobs: direct.rules(problem, target, {**knobs, **WHOLE_K}),
    plan="ascmm.kernels.pack_x:plan",
    revision="1",
    unsupported=unsupported,
    schedule=lambda problem, target, knobs: replace(
        direct.schedule(problem, target, {**knobs, **WHOLE_K}), packs_x=True
    ),
    same_order=direct.DIRECT.same_order,
    variants=frozenset({"x_layout", "kn_nz"}),
    plain=False,
)
