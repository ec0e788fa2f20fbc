"""`direct` on kn_nz, a transposed x, groups and batches."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascmm import Problem, runtime, simulator
from ascmm.backends import sim
from ascmm.search_spaces import default_config, hand_rule, resolve
from ascmm.simulator import NUMPY_DTYPES, Buffer
from tests.kernels.oracle import assert_close, assert_right, example
from tests.kernels.strategies import TARGET, legal_configs, problems, routings

FORMS = [
    {"dtype": "int8", "out_dtype": "fp16", "bias": True, "layout": "kn_nz"},
    {"dtype": "bf16", "layout": "kn_nz", "x_layout": "km"},
    {"dtype": "fp16", "bias": True, "x_layout": "km"},
    {"dtype": "int8", "layout": "kn", "x_layout": "km"},
    {"dtype": "fp32", "layout": "kn", "x_layout": "km"},
    {"dtype": "fp32", "layout": "nz", "x_layout": "km"},
    {"dtype": "fp16", "groups": 5},
    {"dtype": "bf16", "bias": True, "layout": "kn", "groups": 5},
    {"dtype": "int8", "out_dtype": "fp16", "bias": True, "layout": "kn_nz", "groups": 5},
    {"dtype": "bf16", "layout": "kn", "batch": 3},
    {"dtype": "fp32", "x_layout": "km", "batch": 3},
]
STACKS = {"groups": st.integers(2, 7), "batch": st.integers(2, 4)}
GROUPED = Problem(40, 40, 70, groups=4)
SMALL_TILES = {"family": "direct", "tile_m": 16, "blocks": 3}


def run_with(problem, inputs, config=SMALL_TILES, **arguments):
    """With some of the launch's arguments replaced, as a torch op does."""
    launch = runtime.plan(problem, TARGET, resolve(problem, TARGET, config))
    y = np.zeros((problem.batch * problem.m, problem.n), NUMPY_DTYPES[problem.out_dtype])
    buffers = {name: Buffer(np.ascontiguousarray(array)) for name, array in (inputs | {"y": y}).items()}
    buffers |= {spec.name: Buffer(np.full(spec.size_bytes, 0xFF, np.uint8)) for spec in launch.workspaces}
    simulator.execute(sim.make_call(replace(launch, arguments=launch.arguments | arguments), TARGET, buffers))
    return y


@pytest.mark.parametrize("fields", FORMS, ids=str)
@settings(max_examples=7)
@given(data=st.data())
def test_direct_is_right_for_any_shape_routing_and_legal_config(fields, data):
    problem = data.draw(problems(**{name: STACKS.get(name, value) for name, value in fields.items()}))
    assert_right(problem, data.draw(legal_configs(problem, "direct")), data.draw(routings(problem)))


@pytest.mark.parametrize("fields", FORMS, ids=str)
def test_the_tuners_check_passes_the_baseline_on_odd_numbers_of_fractals(fields):
    problem = Problem(41, 70, 87, **fields)
    result = sim.SimBackend().check(problem, TARGET, hand_rule(problem, TARGET)[1])
    assert (result.status, result.reason, result.checked) == ("ok", "", True)


@pytest.mark.parametrize(("m", "fields"), [(1, FORMS[2]), (16, FORMS[2]), (32, FORMS[3]), (1, FORMS[10])], ids=str)
def test_a_transposed_x_that_needs_no_converting(m, fields):
    assert_right(Problem(m, 40, 100, **fields), {"family": "direct", "tile_k": 64})


def test_running_totals_give_what_counts_give():
    inputs, expected = example(GROUPED, [17, 0, 3, 11])
    assert_close(GROUPED, run_with(GROUPED, inputs | {"counts": inputs["counts"].cumsum()}, cumulative=1), expected)


@settings(max_examples=25)
@given(
    counts=st.lists(
        st.integers(-50, 50) | st.sampled_from([-(2**63), 2**63 - 1, 2**31, 2**32 + 5, 5 - 2**32]),
        min_size=4,
        max_size=4,
    ),
    cumulative=st.integers(0, 1),
)
def test_any_counts_are_cut_to_the_rows_of_x(counts, cumulative):
    """The simulator faults on any access outside a tensor."""
    ends = [0]
    for value in counts:
        ends.append(min(GROUPED.m, max(ends[-1], value if cumulative else ends[-1] + value)))
    inputs, expected = example(GROUPED, np.diff(ends))
    assert_close(GROUPED, run_with(GROUPED, inputs | {"counts": np.array(counts)}, cumulative=cumulative), expected)


def test_a_batch_reads_transposed_views_in_place():
    problem = Problem(20, 24, 40, "bf16", layout="kn", batch=3)
    inputs, expected = example(problem)
    views = {name: np.pad(array.transpose(1, 0, 2), ((0, 0), (0, 0), (0, 5))) for name, array in inputs.items()}
    strides = {"x_batch_stride": 45, "x_pitch": 3 * 45, "weight_batch_stride": 29, "weight_pitch": 3 * 29}
    assert_close(problem, run_with(problem, views, **strides), expected)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(3, 1024, 4200, "int8", layout="kn_nz", groups=1024),  # its last experts lie past 2^32 bytes
        Problem(2, 40, 66_100, "bf16", layout="kn_nz"),
        Problem(66_001, 16, 20, "bf16", x_layout="km"),
    ],
    ids=str,
)
def test_sizes_past_32_bit_offsets_and_16_bit_strides(problem):
    result = sim.SimBackend().check(problem, TARGET, default_config(problem, TARGET))
    assert (result.status, result.reason, result.checked) == ("ok", "", True)


def test_many_small_products_fill_all_cores():
    assert default_config(Problem(4, 128, 512, "bf16", batch=32), TARGET)["blocks"] == TARGET.cores
