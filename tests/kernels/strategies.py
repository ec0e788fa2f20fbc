"""Random problems, and random legal configs for them."""

from hypothesis import strategies as st

from ascmm import Problem
from ascmm.hardware import make_target
from ascmm.search_spaces import legal_or_none

TARGET = make_target()
EDGES = st.sampled_from([16, 32, 48, 64, 128, 256])
SWITCH, STAGES = st.integers(0, 1), st.integers(1, 2)
SHARED = {
    "base_k": st.sampled_from([16, 32, 64, 96, 128]),
    "l0_stages": STAGES,
    "l0c_stages": STAGES,
    "blocks": st.integers(1, 6),
}
MATMUL_API = SHARED | {
    "base_m": EDGES,
    "base_n": EDGES,
    "region_m": st.integers(0, 200),
    "region_n": st.sampled_from([0, 48, 100, 256]),
    "iterate_order": SWITCH,
    "unit_flag": SWITCH,
    "step_m": STAGES,
    "step_n": STAGES,
}
KNOBS = {
    "direct": SHARED
    | {
        "tile_m": EDGES,
        "tile_n": EDGES,
        "tile_k": st.sampled_from([32, 64, 128, 160, 256]),
        "l1_stages": st.integers(1, 4),
        "swizzle": st.integers(1, 4),
        "split_k": st.integers(1, 3),
        "unit_flag": SWITCH,
        "stagger": SWITCH,
        "keep_x": SWITCH,
    },
    "norm": MATMUL_API | {"depth_a1": st.integers(1, 6), "depth_b1": st.integers(1, 6)},
    "mdl": MATMUL_API
    | {"step_k_a": st.sampled_from([1, 2, 8]), "step_k_b": st.sampled_from([1, 4]), "k_reorder": SWITCH},
}
KNOBS["w8a8"] = KNOBS["direct"] | {
    "sum_stages": st.sampled_from([1, 2, 3, 6]),
    "sum_piece": st.sampled_from([1, 5, 8, 16, 33]),
}
KNOBS["w4a8"] = KNOBS["w8a8"] | {"weight_stages": st.integers(1, 3), "weight_piece": st.sampled_from([7, 16, 33, 64])}
del KNOBS["w4a8"]["split_k"]


def problems(dtype="fp16", out_dtype="", bias=False, layout="nk", multiple=1, **later):
    """`later` has further fields, each a value or a strategy."""
    later = {name: value if isinstance(value, st.SearchStrategy) else st.just(value) for name, value in later.items()}
    sides = st.integers(1, 300 // multiple).map(lambda size: size * multiple)
    depths = st.integers(1, 520 // multiple).map(lambda size: size * multiple)
    return st.builds(
        Problem, st.integers(1, 150), sides, depths, *map(st.just, (dtype, out_dtype, bias, layout)), **later
    )


@st.composite
def routings(draw, problem):
    """The rows of each expert: often none, and perhaps fewer than M in all. None for a matmul without groups."""
    if problem.groups == 1:
        return None
    ends = st.sampled_from([0, problem.m // 2, problem.m]) | st.integers(0, problem.m)
    totals = sorted(draw(st.lists(ends, min_size=problem.groups, max_size=problem.groups)))
    return [total - before for before, total in zip([0, *totals], totals, strict=False)]


@st.composite
def legal_configs(draw, problem, family, **fixed):
    """Each drawn knob is kept if the config stays legal with it."""
    config = {"family": family, **fixed}
    for knob in draw(st.permutations(sorted(KNOBS[family].keys() - fixed.keys()))):
        if legal_or_none(problem, TARGET, candidate := config | {knob: draw(KNOBS[family][knob])}):
            config = candidate
    return legal_or_none(problem, TARGET, config)
