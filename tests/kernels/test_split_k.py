"""`split_k`: vector cores add up the parts of K."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascmm import Problem
from ascmm.backends import sim
from ascmm.hardware import SHIPPED_PROFILE
from ascmm.search_spaces import estimate_us, family, resolve
from ascmm.search_spaces.direct import keeping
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


@pytest.mark.parametrize(("name", "fields"), FORMS, ids=str)
@settings(max_examples=6)
@given(data=st.data(), m=st.integers(1, 40), n=st.integers(70, 500), parts=st.integers(2, 5), rest=st.integers(0, 63))
def test_parts_may_take_turns_at_being_the_longer_ones(name, fields, data, m, n, parts, rest):
    chunks = parts * data.draw(st.integers(1, 2)) + data.draw(st.integers(1, parts - 1))
    problem = Problem(m, n, 64 * chunks - rest, **fields)
    fixed = {"keep_x": 1, "tile_m": 32, "tile_n": 32, "tile_k": 64, "split_k": parts, "blocks": parts * -(-m // 32)}
    config = data.draw(legal_configs(problem, name, **fixed))
    assert keeping(problem, TARGET, config)["shifts"]
    assert_right(problem, config)


def test_taking_turns_evens_out_the_cores_work_and_the_cost_model_knows():
    """16 chunks in 5 parts: without it, a core would have 4 in each of its 10 turns."""
    problem, config = Problem(128, 5120, 4096, "bf16"), {"keep_x": 1, "tile_n": 128, "tile_k": 256, "split_k": 5}
    simulation = sim.Simulation(problem, TARGET, {"family": "direct", **config})
    timing = simulation.timing(SHIPPED_PROFILE)
    depth = sum(work.depth for work, *_ in timing.timeline() if work.pipe == "cube")
    assert depth == 10 * 4096 / 5
    schedule = family("direct").schedule(problem, TARGET, simulation.config)
    assert estimate_us(problem, TARGET, schedule) == pytest.approx(timing.latency_us, rel=0.05)


def test_equal_rows_give_equal_results_when_parts_take_turns():
    problem, generator = Problem(48, 200, 220, "fp32"), np.random.default_rng(0)
    x, weight = np.tile(generator.standard_normal(220, np.float32), (48, 1)), generator.random((200, 220), np.float32)
    config = {"family": "direct", "keep_x": 1, "stagger": 0, "tile_m": 16, "tile_n": 16, "tile_k": 32, "split_k": 3}
    assert keeping(problem, TARGET, resolve(problem, TARGET, config))["shifts"]
    y = sim.run_all(problem, TARGET, config, {"x": x, "weight": weight})["y"]
    assert (y[16:] == y[:-16]).all()  # a tile apart, since the host's BLAS rounds the rows of one in different ways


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


@pytest.mark.parametrize("k", [2560, 2700])
def test_a_large_one_is_proved_without_a_whole_run(monkeypatch, k):
    monkeypatch.setattr(sim.Simulation, "outputs", None)
    config = {"family": "direct", "keep_x": 1, "tile_m": 80, "tile_n": 128, "split_k": 5}
    result = sim.SimBackend().check(Problem(150, 1500, k, "bf16"), TARGET, config)
    assert (result.status, result.checked) == ("ok", True)
