"""The epilogue `swiglu_quant`, on W8A8 and W4A8 experts."""

from dataclasses import replace
from math import inf

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ascmm
from ascmm import Problem, runtime
from ascmm.backends import sim
from ascmm.checks.comparison import prepare, quantised_mismatch, reference_activations
from ascmm.runtime import frontend
from ascmm.runtime.operands import MatmulInputs
from ascmm.search_spaces import IllegalConfig, default_config, hand_rule, resolve, why_untunable
from tests.kernels.oracle import example
from tests.kernels.strategies import TARGET, legal_configs, problems, routings
from tests.kernels.test_mixed import family_of

FUSED = {"dtype": "int8", "epilogue": "swiglu_quant"}
FUSED_FORMS = [
    FUSED | {"layout": "kn_nz", "groups": 5},
    FUSED | {"layout": "kn_nz", "groups": 5, "weight_dtype": "int4"},
    FUSED | {"layout": "nk"},
    FUSED | {"layout": "kn", "weight_dtype": "int4"},
]


def hard_example(problem, counts):
    """Rows of zeros, gates that overflow the exponential, and NaN in the rows that no expert gets."""
    inputs, product = example(problem, counts)
    factors = np.resize(np.float32([1, 0.01, 1, 2**30, 1, 256, 0.1]), problem.m)
    inputs["token_scale"] = np.where(np.arange(problem.m) < len(product), inputs["token_scale"] * factors, np.nan)
    inputs["x"][0, 2::5], product[2::5] = 0, 0
    return inputs, product * factors[: len(product), None]


def activations(product, limit=inf):
    gate, up = np.hsplit(product, 2)
    gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    with np.errstate(over="ignore"):
        return gate / (1 + np.exp(-gate)) * up


def assert_quantised(outputs, expected):
    """Rows that belong to no expert must be left as `sim.run_all` gave them: zero."""
    (y, rest), (scale, other_scales) = (np.split(outputs[name], [len(expected)]) for name in ("y", "y_scale"))
    assert (y.dtype, scale.dtype) == (np.int8, np.float32) and not rest.any() and not other_scales.any()
    maxima = np.abs(expected).max(1)
    np.testing.assert_allclose(scale, maxima / 127, 1e-4, 1e-30, equal_nan=False)
    assert not y[maxima == 0].any()
    fits_fp32 = maxima > 1e-28
    np.testing.assert_allclose(y[fits_fp32], expected[fits_fp32] / maxima[fits_fp32, None] * 127, 0, 0.51)


@pytest.mark.parametrize("fields", FUSED_FORMS, ids=str)
@settings(max_examples=6)
@given(data=st.data(), limit=st.sampled_from([inf, 7.0, 0.5]), cumulative=st.booleans())
def test_it_is_right_for_any_shape_routing_limit_and_legal_config(fields, data, limit, cumulative):
    problem = data.draw(problems(**fields | ({"groups": st.integers(2, 7)} if "groups" in fields else {})))
    problem = replace(problem, n=2 * problem.n)
    config = data.draw(legal_configs(problem, family_of(problem)))
    inputs, product = hard_example(problem, data.draw(routings(problem)))
    if cumulative and "counts" in inputs:
        inputs["counts"] = inputs["counts"].cumsum()
    outputs = sim.run_all(problem, TARGET, config, inputs, {"limit": limit, "cumulative": int(cumulative)})
    assert_quantised(outputs, activations(product, limit))


def test_int4_experts_as_vllm_ascend_stores_them_with_packed_scales():
    problem = Problem(20, 192, 64, **FUSED_FORMS[1])
    inputs, product = example(problem, counts := [3, 0, 10, 1, 4])
    bits = inputs["scale"].view(np.uint32) >> 13 << 13
    product *= np.repeat(bits.view(np.float32) / inputs["scale"].astype(float), counts, 0)
    assert inputs["weight"].shape == (5, 3, 64, 32)
    packed = inputs | {"scale": bits.astype(np.int64)}
    assert_quantised(sim.run_all(problem, TARGET, {"family": "w4a8"}, packed, {"scale_type": 3}), activations(product))


@pytest.mark.parametrize(
    ("problem", "knobs"),
    [
        (Problem(9, 24576, 32, **FUSED), {"blocks": 1}),  # the longest row
        (Problem(600, 2, 32, **FUSED), {"blocks": 1}),  # the most rows in a piece
        (Problem(40, 200, 70, **FUSED_FORMS[3]), {"blocks": 1, "tile_n": 64, "sum_stages": 3, "weight_stages": 1}),
    ],
    ids=str,
)
def test_the_buffers_come_round(problem, knobs):
    inputs, product = hard_example(problem, None)
    outputs = sim.run_all(problem, TARGET, {"family": family_of(problem), **knobs}, inputs)
    assert_quantised(outputs, activations(product))


@pytest.mark.parametrize("fields", FUSED_FORMS, ids=str)
def test_the_tuners_check_passes_the_baseline_on_odd_sizes(fields):
    problem = Problem(41, 2 * 135, 87, **fields)
    result = sim.SimBackend().check(problem, TARGET, hand_rule(problem, TARGET)[1])
    assert (result.status, result.reason, result.checked) == ("ok", "", True)


@pytest.mark.parametrize(
    ("instruction", "reason"),
    [
        ("maxs", "activations["),  # only a run with a limit shows that this is missing
        ("max", "on test activations"),
        ("cross_core_wait_flag", "race in activations"),
    ],
)
def test_the_tuners_check_finds_a_missing_step(instruction, reason, monkeypatch):
    import asc

    from ascmm.kernels import rings

    if instruction.startswith("cross_core"):
        monkeypatch.setattr(rings, "wait_for_all_vector_cores", lambda pipe: None)
    elif instruction == "maxs":
        real = asc.maxs
        monkeypatch.setattr(asc, "maxs", lambda a, b, c, count: real(a, b, c if type(c) is float else -1e9, count))
    else:
        monkeypatch.setattr(asc, instruction, lambda *_, **__: None)
    monkeypatch.setattr(frontend, "_lowered", {})
    problem = Problem(3, 2 * 65, 32, **FUSED)
    result = sim.SimBackend().check(problem, TARGET, default_config(problem, TARGET))
    assert result.status == "wrong" and reason in result.reason


def test_it_is_tuned_stored_and_looked_up_apart_from_the_plain_matmul(tmp_path):
    (result,) = ascmm.tune(
        [Problem(16, 128, 64, **FUSED, groups=2)], tmp_path / "a.db", backend="sim", trials=2
    ).results
    table, sizes = ascmm.load(tmp_path / "a.db"), {"m": 16, "n": 128, "k": 64, "groups": 2}
    choice = table.lookup(**sizes, **FUSED)
    assert (choice.source, choice.config) == ("exact", result.winner.config) and result.winner.baseline_us
    assert table.lookup(**sizes, dtype="int8", out_dtype="bf16", token_scale=True).source != "exact"


def test_the_comparison_on_a_device_passes_the_kernel_and_no_planted_error():
    problem = Problem(20, 140, 64, **FUSED, groups=3)
    inputs, _ = hard_example(problem, [7, 0, 9])
    outputs = sim.run_all(problem, TARGET, {"family": "w8a8"}, inputs, {"limit": 7.0})
    y, scale = (torch.from_numpy(outputs[name].copy()) for name in ("y", "y_scale"))
    tensors = {name: torch.from_numpy(array) for name, array in (inputs | {"x": inputs["x"][0]}).items()}
    assert prepare(problem, tensors, limit=7.0)({"y": y, "y_scale": scale}) is None
    assert prepare(problem, tensors)({"y": y, "y_scale": scale})
    expected = reference_activations(MatmulInputs.of(problem, tensors), 7.0)
    assert quantised_mismatch(y, scale, y[:16] * scale[:16, None], steps=1) is None
    assert quantised_mismatch(y, scale * 1.002, expected).startswith("y_scale[0, 0]")
    truncated = (expected / scale[:16, None]).nan_to_num().to(torch.int8)
    assert quantised_mismatch(truncated, scale, expected).startswith("y[")


def test_fusing_adds_the_barrier_that_needs_batch_mode():
    def has_barrier(problem):
        launch = runtime.plan(problem, TARGET, default_config(problem, TARGET))
        return "CrossCoreSetFlag<0" in frontend.lower(launch, TARGET.soc).source

    fused = Problem(8, 64, 64, **FUSED_FORMS[0])
    assert has_barrier(fused) and not has_barrier(replace(fused, epilogue="none", out_dtype="bf16"))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"n": 65}, "it is even"),
        ({"bias": True}, "no bias"),
        ({"out_dtype": "bf16"}, "with swiglu_quant give int8, not bf16"),
        ({"dtype": "bf16"}, "needs an int8 x"),
        ({"epilogue": "gelu"}, "unknown epilogue"),
    ],
)
def test_a_problem_that_no_kernel_can_run(fields, reason):
    assert reason in why_untunable(Problem(**{"m": 8, "n": 64, "k": 64} | FUSED | fields))


@pytest.mark.parametrize(
    ("n", "knobs", "reason"),
    [(128, {"sum_stages": 1}, "a pair of tiles"), (96, {"tile_n": 32}, "no multiple of 32"), (24578, {}, "24,576")],
)
def test_rules(n, knobs, reason):
    with pytest.raises(IllegalConfig, match=reason):
        resolve(Problem(8, n, 64, **FUSED_FORMS[0]), TARGET, {"family": "w8a8", **knobs})
