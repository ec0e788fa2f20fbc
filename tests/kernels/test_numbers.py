"""The kernels' compiled output, run on the simulator, against numpy in double precision."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ascmm import Config, Problem
from ascmm.backends import sim
from ascmm.search_spaces import default_config, hand_rule, resolve
from tests.kernels.oracle import assert_right
from tests.kernels.strategies import TARGET, legal_configs, problems

DIRECT_FORMS = [
    ("fp16", "fp16", False, "nk"),
    ("fp16", "fp16", True, "kn"),
    ("fp16", "fp32", True, "nz"),
    ("bf16", "bf16", True, "nk"),
    ("bf16", "bf16", False, "nz"),
    ("bf16", "fp32", True, "kn"),
    ("fp32", "fp32", True, "nk"),
    ("fp32", "fp32", False, "nz"),
    ("int8", "int32", True, "nk"),
    ("int8", "fp16", True, "nz"),
    ("int8", "int32", True, "kn"),
    ("fp32", "fp32", True, "kn"),
]
MATMUL_API_FORMS = [
    ("fp16", "fp16", False, "nz"),
    ("fp16", "fp32", True, "nk"),
    ("fp32", "fp32", True, "kn"),
    ("int8", "int32", False, "nk"),
    ("int8", "fp16", True, "kn"),
]


@pytest.mark.parametrize("form", DIRECT_FORMS, ids=str)
@settings(max_examples=12)
@given(data=st.data())
def test_direct_is_right_for_any_shape_and_legal_config(form, data):
    problem = data.draw(problems(*form))
    assert_right(problem, data.draw(legal_configs(problem, "direct")))


@pytest.mark.parametrize("form", [DIRECT_FORMS[index] for index in (1, 9, 11)], ids=str)
@settings(max_examples=10)
@given(data=st.data(), x_tile_k=st.sampled_from([64, 96, 256]))
def test_panels_of_x_may_be_deeper_than_the_weights(form, data, x_tile_k):
    problem = data.draw(problems(*form))
    config = data.draw(legal_configs(problem, "direct", tile_k=32, x_tile_k=x_tile_k, blocks=2))
    assert config["x_tile_k"] == x_tile_k
    assert_right(problem, config)


def test_a_config_that_lacks_x_tile_k_copies_x_as_deep_as_the_weight():
    problem, config = Problem(128, 512, 1024), {"family": "direct", "tile_k": 128}
    assert resolve(problem, TARGET, config | {"x_tile_k": 128}) == resolve(problem, TARGET, config)
    assert resolve(problem, TARGET, config)["x_tile_k"] == 0


@pytest.mark.parametrize("family", ["norm", "mdl"])
@pytest.mark.parametrize("form", MATMUL_API_FORMS, ids=str)
@settings(max_examples=8)
@given(data=st.data())
def test_the_matmul_api_is_right_for_any_shape_and_legal_config(family, form, data):
    problem = data.draw(problems(*form, multiple=16 if form[3] == "nz" else 1))
    config = data.draw(legal_configs(problem, family))
    assume(config)
    assert_right(problem, config)


@pytest.mark.parametrize("shape", [(16, 256, 512), (64, 80, 512), (384, 512, 512)], ids=str)
@pytest.mark.parametrize("family", ["direct", "norm", "mdl"])
@settings(max_examples=3)
@given(data=st.data())
def test_shapes_that_the_pyasc_example_gets_wrong(shape, family, data):
    problem = Problem(*shape, layout="nz")
    assert_right(*hand_rule(problem, TARGET))
    assert_right(problem, data.draw(legal_configs(problem, family, blocks=4)))


@pytest.mark.parametrize("shape", [(64, 128, 200), (1, 1, 1), (17, 1, 33), (5, 33, 1)], ids=str)
def test_several_k_tiles_with_a_ragged_tail_and_the_smallest_sizes(shape):
    assert_right(Problem(*shape), {"family": "direct", "tile_m": 48, "tile_n": 48, "tile_k": 64, "base_k": 48})


@pytest.mark.parametrize(
    "problem",
    [
        Problem(3, 24, 65536),
        Problem(2, 151936, 48, "bf16", layout="nz"),
        Problem(2, 66001, 40, "fp16", bias=True, layout="kn"),
        Problem(2, 66001, 40, "fp32", bias=True, layout="kn"),
        Problem(300, 50257, 768, "bf16", bias=True),
        Problem(8190, 28672, 1000),
    ],
    ids=str,
)
def test_sizes_past_the_16_bit_strides_and_large_ones(problem):
    result = sim.SimBackend().check(problem, TARGET, default_config(problem, TARGET))
    assert (result.status, result.reason, result.checked) == ("ok", "", True)


def test_a_tensor_past_two_to_the_31_is_refused():
    result = sim.SimBackend().check(Problem(16, 65536, 32768), TARGET, Config(family="direct"))
    assert result.status == "illegal"
    assert "2^31" in result.reason
