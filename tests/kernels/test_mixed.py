"""`w8a8` and `w4a8`: the kernels whose vector cores scale the sums, or widen the weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascmm import Problem
from ascmm.backends import sim
from ascmm.runtime.layouts import scale_as
from ascmm.runtime.tensors import to_numpy, torch_dtype
from ascmm.schemes import SCALES
from ascmm.search_spaces import IllegalConfig, default_config, hand_rule, resolve
from tests.kernels.oracle import assert_close, assert_right, example
from tests.kernels.strategies import TARGET, legal_configs, problems, routings
from tests.kernels.test_variants import SMALL_TILES, run_with

MIXED_FORMS = [
    {"out_dtype": "bf16", "layout": "kn_nz", "token_scale": True},
    {"out_dtype": "fp16", "bias": True, "layout": "kn", "x_layout": "km", "token_scale": True},
    {"out_dtype": "bf16", "bias": True, "layout": "nz"},
    {"out_dtype": "bf16", "bias": True, "token_scale": True, "groups": 5},
    {"out_dtype": "fp16", "bias": True, "weight_dtype": "int4"},
    {"out_dtype": "bf16", "layout": "kn", "x_layout": "km", "weight_dtype": "int4", "token_scale": True},
    {"out_dtype": "bf16", "layout": "kn_nz", "weight_dtype": "int4", "token_scale": True, "groups": 5},
    {"out_dtype": "fp16", "bias": True, "layout": "kn_nz", "weight_dtype": "int4"},
    {"out_dtype": "fp16", "weight_dtype": "int4", "groups": 5},
]


def family_of(problem):
    return "w4a8" if problem.weight_dtype == "int4" else "w8a8"


@pytest.mark.parametrize("fields", MIXED_FORMS, ids=str)
@settings(max_examples=8)
@given(data=st.data())
def test_a_mixed_kernel_is_right_for_any_shape_routing_and_legal_config(fields, data):
    groups = {"groups": st.integers(2, 7)} if "groups" in fields else {}
    problem = data.draw(problems("int8", **fields | groups))
    assert_right(problem, data.draw(legal_configs(problem, family_of(problem))), data.draw(routings(problem)))


@pytest.mark.parametrize("fields", MIXED_FORMS, ids=str)
def test_the_tuners_check_passes_the_baseline_on_odd_sizes(fields):
    problem = Problem(41, 71, 87, "int8", **fields)
    result = sim.SimBackend().check(problem, TARGET, hand_rule(problem, TARGET)[1])
    assert (result.status, result.reason, result.checked) == ("ok", "", True)


@pytest.mark.parametrize("stages", [1, 8])
def test_both_rings_come_round_while_a_vector_core_and_a_block_have_no_work(stages):
    knobs = {"tile_n": 32, "tile_k": 32, "sum_stages": stages, "weight_stages": stages, "unit_flag": 0}
    assert_right(Problem(33, 161, 65, "int8", **MIXED_FORMS[5]), {"family": "w4a8", "tile_m": 32, "blocks": 1, **knobs})
    assert_right(Problem(2, 9, 1, "int8", **MIXED_FORMS[5]), {"family": "w4a8", "blocks": 3, **knobs})


def test_running_totals_reach_the_vector_cores_too():
    problem = Problem(40, 40, 70, "int8", **MIXED_FORMS[3])
    inputs, expected = example(problem, [17, 0, 3, 11, 0])
    totals = inputs | {"counts": inputs["counts"].cumsum()}
    assert_close(problem, run_with(problem, totals, SMALL_TILES | {"family": "w8a8"}, cumulative=1), expected)


@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize("fields", [MIXED_FORMS[index] for index in (1, 3, 5)], ids=str)
@settings(max_examples=3)
@given(data=st.data())
def test_column_scales_are_read_in_place_whatever_their_type(fields, dtype, data):
    problem = replace(data.draw(problems("int8", **fields)), n=data.draw(st.sampled_from([289, 1, 37, 70])))
    config = data.draw(legal_configs(problem, family_of(problem), blocks=2))
    inputs, expected = example(problem, data.draw(routings(problem)))
    generator = np.random.default_rng(0)
    stored = torch.from_numpy(inputs["scale"] * generator.choice(np.float32([-1, 1]), inputs["scale"].shape))
    if dtype == "uint64":  # with anything in the high half, and in the low bits that do not count
        high = torch.from_numpy(generator.integers(-(2**31), 2**31, stored.shape))
        high[..., ::3] = -1  # a NaN, if read as an fp32
        stored = stored.view(torch.int32).long() & 2**32 - 1 | high << 32
    else:
        stored = stored.to(torch_dtype(dtype))
    y = run_with(problem, inputs | {"scale": to_numpy(stored)}, config, scale_type=SCALES.index(dtype))
    converted = scale_as(stored, torch.float32).numpy()
    np.testing.assert_array_equal(y, run_with(problem, inputs | {"scale": converted}, config))
    if problem.groups == 1:
        assert_close(problem, y, expected / inputs["scale"] * converted)


def test_the_fixpipe_keeps_the_scaling_that_it_can_do():
    static = Problem(8, 64, 64, "int8", "fp16", layout="kn_nz")
    others = [replace(static, out_dtype="bf16"), replace(static, token_scale=True)]
    assert [default_config(each, TARGET).family for each in (static, *others)] == ["direct", "w8a8", "w8a8"]


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"sum_piece": 64, "tile_n": 256}, "overflow UB"),
        ({"weight_piece": 512}, "overflow UB"),
        ({"sum_stages": 9}, "at most 8 stages"),
        ({"sum_piece": 256}, "at most 255 rows"),
    ],
)
def test_rules(knobs, reason):
    with pytest.raises(IllegalConfig, match=reason):
        resolve(Problem(128, 4096, 512, "int8", **MIXED_FORMS[5]), TARGET, {"family": "w4a8", **knobs})
