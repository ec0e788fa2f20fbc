from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascmm import Problem
from ascmm.hardware import make_target
from ascmm.provenance import fingerprint
from ascmm.schemes import LAYOUTS, SCHEMES
from ascmm.search_spaces import IllegalConfig, cann_default, default_config, family, hand_rule, legal_or_none, resolve
from ascmm.search_spaces.legality import why_unsupported, why_untunable

TARGET = make_target()
SIZES = st.integers(1, 300) | st.integers(1, 40000)
PLAIN_SCHEMES = [each for each in SCHEMES if not each.widens and not each.is_fused]
PROBLEMS = st.builds(
    lambda m, n, k, types, bias, layout: Problem(m, n, k, *types, bias, layout),
    SIZES,
    SIZES,
    SIZES,
    st.sampled_from([(each.x, out) for each in PLAIN_SCHEMES for out in each.outputs]),
    st.booleans(),
    st.sampled_from(LAYOUTS),
)
NAMES = {"direct": ("tile_m", "tile_n"), "norm": ("base_m", "base_n"), "mdl": ("base_m", "base_n")}


@given(PROBLEMS, st.integers(1, 20))
def test_every_problem_has_a_legal_default(problem, cores):
    target = make_target(cores=cores)
    assert default_config(problem, target)["blocks"] <= cores
    for name in NAMES:
        assert why_unsupported(family(name), problem, target) or resolve(problem, target, {"family": name})


@given(SIZES, st.integers(1, 12288), SIZES, st.sampled_from(["nk", "kn", "kn_nz"]), st.sampled_from(["int8", "int4"]))
def test_fused_and_4_bit_experts_have_a_legal_default_and_baseline(m, width, k, layout, weight_dtype):
    fused = Problem(m, 2 * width, k, "int8", layout=layout, weight_dtype=weight_dtype, epilogue="swiglu_quant")
    for problem in (fused, replace(fused, groups=7), replace(fused, groups=7, epilogue="none", out_dtype="bf16")):
        assert default_config(problem, TARGET) and hand_rule(problem, TARGET)


@given(PROBLEMS, st.sampled_from([{"x_layout": "km"}, {"groups": 3}, {"groups": 1024}, {"batch": 2, "x_layout": "km"}]))
def test_every_variant_has_a_legal_default_and_baseline(plain, fields):
    if not why_untunable(problem := replace(plain, **fields)):
        assert default_config(problem, TARGET) and hand_rule(problem, TARGET)


@given(PROBLEMS, st.sampled_from(list(NAMES)), st.randoms(use_true_random=True))
def test_rules_judge_a_column_as_they_judge_each_config(problem, name, random):
    kind = family(name)
    if why_unsupported(kind, problem, TARGET):
        return
    given_knobs = {knob: np.array(random.choices(values, k=20)) for knob, values in kind.space(problem, TARGET).items()}
    knobs = kind.complete(problem, TARGET, given_knobs)
    legal = np.all([np.broadcast_to(holds, 20) for holds, _ in kind.rules(problem, TARGET, knobs)], axis=0)
    for row in range(20):
        config = legal_or_none(
            problem, TARGET, {"family": name} | {knob: int(column[row]) for knob, column in given_knobs.items()}
        )
        assert bool(config) == legal[row]
        assert not config or config == kind.config({knob: np.broadcast_to(knobs[knob], 20)[row] for knob in kind.knobs})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["fp16", "fp32", "int8"])
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("memory", ["L0A", "L0B", "L0C"])
def test_l0_may_be_filled_exactly_and_not_one_step_more(name, dtype, stages, memory):
    problem, (rows, columns) = Problem(4096, 4096, 4096, dtype), NAMES[name]
    if memory == "L0C":
        full, grown = {rows: 128, columns: 256 // stages, "base_k": 32, "l0c_stages": stages}, rows
    else:
        grown, other = (rows, columns) if memory == "L0A" else (columns, rows)
        full = {grown: 256, other: 16, "base_k": 256 // stages // problem.element_bytes, "l0_stages": stages}
    assert resolve(problem, TARGET, {"family": name, **full})
    with pytest.raises(IllegalConfig, match=memory):
        resolve(problem, TARGET, {"family": name, **full, grown: full[grown] + 16})


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "int8"])
@pytest.mark.parametrize("stages", [1, 2, 4])
def test_l1_may_be_filled_exactly_and_not_one_step_more(dtype, stages):
    problem = Problem(4096, 4096, 4096, dtype)
    full = {"family": "direct", "tile_m": 128, "tile_n": 128, "l1_stages": stages}
    full["tile_k"] = 2048 // stages // problem.element_bytes
    assert resolve(problem, TARGET, full)
    for over, config in (
        (problem, full | {"tile_k": full["tile_k"] + 32}),
        (Problem(4096, 4096, 4096, dtype, bias=True), full),
    ):
        with pytest.raises(IllegalConfig, match="L1"):
            resolve(over, TARGET, config)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"family": "norm", "depth_a1": 16, "depth_b1": 9}, "overflow L1"),
        ({"family": "mdl", "step_k_a": 2, "depth_a1": 6}, "depth_a1 must be 1 or 2 times"),
        ({"family": "mdl", "step_m": 2, "step_k_a": 2}, "step_m above 1"),
        ({"family": "mdl", "step_k_a": 3, "step_k_b": 2}, "one must divide the other"),
        ({"family": "direct", "keep_x": 1, "tile_m": 256, "stagger": 0, "swizzle": 16}, "needs stagger"),
        ({"family": "direct", "keep_x": 1, "tile_m": 16, "swizzle": 1}, "one swizzle"),
        ({"family": "direct", "keep_x": 1, "tile_m": 256, "blocks": 19, "swizzle": 16}, "a multiple of split_k"),
        ({"family": "direct", "split_k": 17, "tile_k": 256}, "split_k leaves a part"),
        ({"family": "direct", "blocks": 21}, "core count"),
        ({"family": "direct", "tile_m": 0}, "whole number"),
        ({"family": "direct", "tile_m": "64"}, "whole number"),
        ({"family": "vendor"}, "npu back end"),
        ({"tile_m": 64}, "names its family"),
    ],
)
def test_an_illegal_config_gets_the_rule_that_it_breaks(config, reason):
    with pytest.raises(IllegalConfig, match=reason):
        resolve(Problem(4096, 4096, 4096), TARGET, config)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((128, 256, 1024), {"family": "norm", "region_m": 64, "region_n": 64, "base_k": 128, "blocks": 8}),
        ((4096, 512, 512), {"family": "mdl", "region_m": 1024, "region_n": 128, "k_reorder": 1, "blocks": 16}),
        ((4096, 512, 1024), {"family": "mdl", "k_reorder": 0}),
        ((256, 640, 512), {"family": "direct", "tile_m": 64, "tile_n": 64, "base_k": 512, "l1_stages": 1}),
        ((100, 640, 512), {"family": "norm", "base_m": 64, "base_n": 64, "region_n": 64, "blocks": 20}),
        ((512, 1024, 768), {"family": "norm", "base_m": 128, "region_m": 128, "region_n": 128}),
        ((16, 6144, 4096), {"family": "norm", "region_m": 16, "region_n": 3072, "blocks": 2}),
        ((2048, 4096, 4096), {"family": "norm", "region_m": 208, "region_n": 2048, "blocks": 20}),
    ],
)
def test_the_hand_rule(shape, expected):
    _, config = hand_rule(Problem(*shape, layout="nz"), TARGET)
    assert expected.items() <= config.items()


@pytest.mark.parametrize(
    ("shape", "config"),
    [
        ((1024, 3072, 4096), {"family": "direct", "tile_k": 512}),
        ((16, 4096, 4096), {"family": "direct", "tile_k": 1024}),
        ((16, 256, 1024), {"family": "direct", "split_k": 8}),
        ((128, 512, 512), {"family": "direct", "tile_m": 64, "tile_n": 64, "tile_k": 512, "base_k": 512}),
        ((256, 512, 512), {"family": "direct", "keep_x": 1}),
        ((1024, 3072, 4096), {"family": "norm", "base_m": 128, "base_n": 256, "base_k": 128}),
        ((1024, 3072, 11008), {"family": "mdl", "step_k_a": 8}),
        ((1024, 3072, 11008), {"family": "mdl", "step_k_b": 2}),
        ((1024, 3072, 4096), {"family": "mdl", "step_k_a": 3}),
        ((1024, 3072, 4096), {"family": "mdl", "depth_a1": 6}),
        ((1024, 1024, 512), {"family": "mdl", "step_m": 2}),
    ],
    ids=str,
)
def test_knobs_that_are_left_out_make_room_for_those_given(shape, config):
    assert config.items() <= resolve(Problem(*shape), TARGET, config).items()


def test_an_int8_kn_weight_is_taken_32_columns_at_a_time():
    problem = Problem(16, 48, 16384, "int8", layout="kn")
    assert default_config(problem, TARGET)["tile_n"] % 32 == 0
    assert cann_default(problem, TARGET)[1]["base_n"] == 64
    assert not legal_or_none(problem, TARGET, {"family": "mdl", "base_n": 48})


def test_fp16_stands_in_for_a_bf16_baseline_of_the_matmul_api():
    assert hand_rule(Problem(2048, 4096, 4096, "bf16"), TARGET)[0].dtype == "fp16"
    assert hand_rule(Problem(64, 64, 512, "bf16"), TARGET)[0].dtype == "bf16"


def test_canns_default_gives_each_operand_half_of_l1():
    _, config = cann_default(Problem(4096, 4096, 4096), TARGET)
    assert [config[knob] for knob in ("step_k_a", "step_k_b", "depth_a1", "depth_b1")] == [8, 4, 16, 8]


def test_a_fingerprint_follows_the_code_and_ignores_the_comments(tmp_path):
    sources = [
        "def f(a):\n    return a + 1",
        'def f(a):\n  """Adds."""\n  return (a+1)  # one',
        "def f(a):\n    return a + 2",
    ]
    for number, source in enumerate(sources):
        (tmp_path / f"{number}.py").write_text(source)
    plain, commented, changed = (fingerprint(tmp_path / f"{number}.py") for number in range(3))
    assert plain == commented != changed


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x[a:]", "x[:a]"),
        ("if a:\n    b()\nelse:\n    c()", "if a:\n    b()\n    c()"),
        ("try:\n    a()\nfinally:\n    b()\n    c()", "try:\n    a()\n    b()\nfinally:\n    c()"),
        ("def f(a, *, b): pass", "def f(a, b): pass"),
        ("def f(*, a=1, b): pass", "def f(*, a, b=1): pass"),
        ("f(*a)", "f(**a)"),
        ("a = 0", "a = False"),
    ],
)
def test_a_fingerprint_sees_where_each_part_of_the_code_stands(tmp_path, before, after):
    (tmp_path / "a.py").write_text(before)
    first = fingerprint(tmp_path / "a.py")
    (tmp_path / "a.py").write_text(after)
    assert fingerprint(tmp_path / "a.py") != first


@pytest.mark.parametrize("name", ["norm", "mdl"])
def test_the_static_tilings_that_cann_miscomputes_are_illegal(name, monkeypatch):
    monkeypatch.setattr("ascmm.search_spaces.matmul_api.pyasc_is_dev", lambda: True)
    static = {"family": name, "static": 1}
    with pytest.raises(IllegalConfig, match="CANN miscomputes"):
        resolve(Problem(1024, 2048, 64), make_target(), static)
    assert resolve(Problem(1024, 2048, 64), make_target(), static | {"base_k": 32})
    assert resolve(Problem(1024, 2048, 64), make_target(), static | {"region_m": 256})
    assert resolve(Problem(128, 2048, 64), make_target(), static)


@pytest.mark.parametrize("layout", ["nk", "nz"])
def test_the_int8_panels_that_cann_miscomputes_are_illegal(layout):
    config = {"family": "mdl", "base_n": 48, "step_n": 2, "region_n": 96}
    problem = Problem(16, 96, 128, "int8", layout=layout)
    with pytest.raises(IllegalConfig, match="CANN miscomputes"):
        resolve(problem, make_target(), config)
    assert resolve(problem, make_target(), config | {"base_n": 32})
    assert resolve(problem, make_target(), config | {"step_n": 1})
    assert resolve(Problem(16, 96, 128, layout=layout), make_target(), config)
