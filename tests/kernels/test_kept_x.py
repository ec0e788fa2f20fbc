"""`keep_x` where L1 holds only a part of x, and where each core stays on one part of K."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ascmm import Problem
from ascmm.backends.sim import Simulation
from ascmm.hardware import SHIPPED_PROFILE
from ascmm.search_spaces import estimate_us, family, legal_or_none
from ascmm.search_spaces.direct import keeping
from tests.kernels.oracle import assert_right
from tests.kernels.strategies import TARGET

FORMS = [
    ("direct", {"dtype": "bf16", "bias": True}),
    ("direct", {"dtype": "fp16", "out_dtype": "fp32", "layout": "kn", "x_layout": "km"}),
    ("w8a8", {"dtype": "int8", "out_dtype": "bf16", "layout": "kn_nz", "token_scale": True}),
    ("w4a8", {"dtype": "int8", "out_dtype": "bf16", "weight_dtype": "int4", "token_scale": True}),
]


@pytest.mark.parametrize(("name", "fields"), FORMS, ids=str)
@settings(max_examples=6)
@given(data=st.data(), down=st.integers(1, 2), rows=st.sampled_from([160, 256]), stages=st.integers(1, 3))
def test_any_part_of_x_may_stay_in_l1(name, fields, data, down, rows, stages):
    config = {"family": name, "keep_x": 1, "tile_m": rows, "tile_n": 32, "l1_stages": stages}
    config["tile_k"] = tile_k = 512 if fields["dtype"] == "int8" else 256
    if (parts := data.draw(st.integers(1, 1 if name == "w4a8" else 2))) > 1:
        config["split_k"] = parts
    config["blocks"] = down * parts * data.draw(st.integers(1, 2))
    k = data.draw(st.integers(7 * parts, 9 * parts)) * tile_k + data.draw(st.sampled_from([0, 1, 100]))
    problem = Problem(down * rows - data.draw(st.integers(0, 20)), data.draw(st.integers(70, 130)), k, **fields)
    assume(config := legal_or_none(problem, TARGET, config))
    assert keeping(problem, TARGET, config)["x_slots"] * tile_k * parts < k
    assert_right(problem, config)


@pytest.mark.parametrize(
    ("shape", "tile", "kept", "gain"),
    [
        ((176, 7168, 2048), {"tile_m": 176, "tile_n": 128}, {}, 1.05),
        ((176, 4096, 14336), {"tile_m": 176, "tile_n": 112}, {"split_k": 20}, 1.1),
    ],
)
def test_keeping_x_saves_time_and_the_cost_model_knows(shape, tile, kept, gain):
    problem, times_us = Problem(*shape, "bf16"), []
    for knobs in ({}, {"keep_x": 1, **kept}):
        simulation = Simulation(problem, TARGET, {"family": "direct", "tile_k": 256, **tile, **knobs})
        times_us.append(simulation.latency_us(SHIPPED_PROFILE))
        schedule = family("direct").schedule(problem, TARGET, simulation.config)
        assert estimate_us(problem, TARGET, schedule) == pytest.approx(times_us[-1], rel=0.05)
    assert times_us[0] > gain * times_us[1]


def test_a_ring_that_just_fills_l1_loses_no_slot_to_scales_that_vector_cores_hold():
    config = {"family": "w8a8", "keep_x": 1, "tile_m": 128, "tile_n": 128, "tile_k": 512, "l1_stages": 4}
    assert_right(Problem(128, 256, 2560, **FORMS[2][1]), config | {"blocks": 1})


@pytest.mark.parametrize(("name", "fields"), FORMS, ids=str)
@settings(max_examples=6)
@given(m=st.integers(1, 100), n=st.integers(1, 900), abreast=st.integers(1, 4))
def test_trimmed_tiles_cover_the_output(name, fields, m, n, abreast):
    config = {"family": name, "keep_x": 1, "tile_m": 48, "tile_n": 128, "blocks": abreast * -(-m // 48)}
    assert_right(Problem(m, n, 40, **fields), config)


def test_trimmed_tiles_make_the_busiest_cores_share_smaller():
    """As whole tiles, it would be 112 rows and 448 columns."""
    config = {"family": "w8a8", "keep_x": 1, "tile_m": 112, "tile_n": 224}
    simulation = Simulation(Problem(200, 4096, 512, **FORMS[2][1]), TARGET, config)
    stores = [work for work, *_ in simulation.timing(SHIPPED_PROFILE).timeline() if work.pipe == "fixpipe"]
    assert [(work.rows, work.row_bytes // 4) for work in stores] == [(100, 224), (100, 192)]
