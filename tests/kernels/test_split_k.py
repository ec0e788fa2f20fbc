"""`split_k`: vector cores add up the parts of K."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascmm import Problem
from ascmm.backends import sim
from ascmm.hardware import SHIPPED_PROFILE
from ascmm.search_spaces import estimate_us, family
from tests.kernels.oracle import assert_right
from tests.kernels.strategies import TARGET, legal_configs

W8A8 = {"dtype": "int8", "out_dtype": "bf16", "layout": "kn_nz", "token_scale": True}
FORMS = [
    ("direct", {"dtype": "bf16", "bias": True}),
    ("direct", {"dtype": "fp16", "bias": True, "layout": "nz"}),
    ("direct", {"dtype": "fp16", "out_dtype": "fp32", "layout": "kn", "x_layout": "km"}),
    ("direct", {"dtype": "int8", "bias": True, "layout": "kn"}),
    ("w8a8", W8A8 | {"bias": True}),
]


@pytest.mark.parametrize(("name", "fields"), FORMS, ids=str)
@settings(max_examples=6)
@given(data=st.data(), m=st.integers(1, 70), n=st.integers(1, 200), k=st.integers(330, 700), parts=st.integers(2, 5))
def test_it_is_right_and_adds_the_bias_once(name, fields, data, m, n, k, parts):
    problem = Problem(m, n, k, **fields)
    assert_right(problem, data.draw(legal_configs(problem, name, split_k=parts, tile_k=64)))


@pytest.mark.parametrize(("n", "stages"), [(20, 2), (220, 2), (220, 3)])
def test_blocks_with_a_tile_fewer_or_with_none_hold_nobody_up(n, stages):
    config = {"family": "w8a8", "tile_n": 32, "tile_k": 32, "split_k": 2, "blocks": 4, "sum_stages": stages}
    assert_right(Problem(9, n, 70, **W8A8), config)


def test_the_parts_are_added_in_the_order_of_k():
    """In fp32, 2^24 + 1 is 2^24. So only an order that starts with the first two parts gives 0."""
    problem, x = Problem(40, 70, 48, "fp32"), np.zeros((40, 48), np.float32)
    x[:, ::16] = 2**24, 1, -(2**24)
    config = {"family": "direct", "tile_m": 16, "tile_n": 32, "tile_k": 16, "split_k": 3, "blocks": 6}
    assert not sim.run_all(problem, TARGET, config, {"x": x, "weight": np.ones((70, 48), np.float32)})["y"].any()


@pytest.mark.parametrize(
    ("shape", "whole", "split"),
    [
        ((9, 128, 6144), {"tile_n": 32, "tile_k": 1024}, {"tile_n": 32, "split_k": 4}),
        ((136, 7168, 4096), {"tile_m": 144, "tile_n": 192}, {"tile_m": 144, "tile_n": 96, "split_k": 4}),
    ],
)
def test_it_saves_time_in_w8a8_and_the_cost_model_knows(shape, whole, split):
    problem, times_us = Problem(*shape, **W8A8), []
    for knobs in (whole, split):
        simulation = sim.Simulation(problem, TARGET, {"family": "w8a8", "keep_x": 1, "tile_k": 512, **knobs})
        times_us.append(simulation.latency_us(SHIPPED_PROFILE))
        schedule = family("w8a8").schedule(problem, TARGET, simulation.config)
        assert estimate_us(problem, TARGET, schedule) == pytest.approx(times_us[-1], rel=0.05)
    assert times_us[0] > 1.03 * times_us[1]


def test_a_large_one_is_proved_without_a_whole_run(monkeypatch):
    monkeypatch.setattr(sim.Simulation, "outputs", None)
    config = {"family": "direct", "keep_x": 1, "tile_m": 80, "tile_n": 128, "split_k": 5}
    result = sim.SimBackend().check(Problem(150, 1500, 2560, "bf16"), TARGET, config)
    assert (result.status, result.checked) == ("ok", True)
