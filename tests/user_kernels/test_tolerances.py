"""The default tolerance fails small errors that are systematic, and passes the rounding of honest kernels."""

import asc
import numpy as np
import pytest
from ml_dtypes import bfloat16

import ascmm
from ascmm.operations import Operation
from ascmm.user_kernels.inputs import ENDS, move_largest, parts_of_a_row
from tests.simulator.vector_kernels import barrier, in_gm, in_ub, vector_kernel
from tests.user_kernels.relu import SIM

SEEDS = range(5)


def is_right(found, expected, tolerance=None):
    operation = Operation()
    operation.tolerance = tolerance
    return operation.agrees(None, found, expected).all()


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def rms_norm(x, dropped=np.s_[:0]):
    """Sums in fp32 or better, and rounds each later step to the type of x."""
    squares = np.square(np.delete(x, dropped, 1).astype(np.promote_types(x.dtype, np.float32)))
    return x * (1 / np.sqrt((squares.sum(1, keepdims=True) / x.shape[1]).astype(x.dtype))).astype(x.dtype)


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers * (1 / powers.sum(1, np.promote_types(x.dtype, np.float32), keepdims=True)).astype(x.dtype)


def long_sum(x):
    """Of positive values, in eight steps on each lane and then by halves."""
    lanes = np.abs(x).reshape(len(x), 8, -1).cumsum(1)[:, -1]
    while lanes.shape[1] > 1:
        lanes = lanes[:, ::2] + lanes[:, 1::2]
    return lanes[:, 0]


@np.errstate(over="ignore")
def gelu(x):
    number = x.dtype.type
    return x / (number(1) + np.exp(number(-1.5957691) * (x + number(0.044715) * x * x * x)))


HONEST = {
    "rms_norm": rms_norm,
    "softmax": softmax,
    "long_sum": long_sum,
    "gelu": gelu,
    "exp": lambda x: np.exp(x * x.dtype.type(0.7)),
    "product": lambda x: (x.dtype.type(1) + x / x.dtype.type(8)).reshape(len(x), -1, 16).prod(2),
    "cancellation": lambda x: x[:, 1:] * x.dtype.type(1.1) - x[:, :-1] * x.dtype.type(0.9),
}


@pytest.mark.parametrize("name", HONEST)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_honest_rounding_passes(name, dtype):
    for seed in SEEDS:
        for rows in (1, 3, 4, 16):
            x = normal(seed, (rows, 1024), dtype)
            found = HONEST[name](x)
            assert found.dtype == dtype and is_right(found, HONEST[name](x.astype(float))), (seed, rows)


@pytest.mark.parametrize("shape", [(16,), (4096,), (1, 256), (64, 64)])
@pytest.mark.parametrize(("dtype", "factor"), [(bfloat16, 1.03), (bfloat16, 0.98), (np.float16, 1.004)])
def test_a_small_wrong_factor_fails_unless_the_tolerance_allows_it(shape, dtype, factor):
    expected = normal(0, shape, float)
    assert not is_right((expected * factor).astype(dtype), expected)
    assert is_right((expected * factor).astype(dtype), expected, tolerance=0.05)


@pytest.mark.parametrize("shape", [(32, 4096), (-1,)])
def test_an_fp16_rms_norm_that_drops_8_of_4096_values_fails(shape):
    for seed in SEEDS:
        x = normal(seed, (32, 4096), np.float16)
        assert not is_right(rms_norm(x, np.s_[:8]).reshape(shape), rms_norm(x.astype(float)).reshape(shape))


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_with_few_rows_it_fails_on_the_values_of_some_check_and_honest_kernels_pass(rows):
    for seed in range(8):
        checks = []
        for places in (ENDS, *parts_of_a_row(4096)):
            move_largest(x := normal(seed, (rows, 4096), np.float16), places)
            checks.append(x)
        start = np.random.default_rng(seed).integers(500)
        for dropped in (np.r_[:8], np.r_[:8] + 8 * start + 3, np.r_[start:4096:512][:8]):
            assert not all(is_right(rms_norm(x, dropped), rms_norm(x.astype(float))) for x in checks)
        for x in checks[seed::8]:
            assert (np.sort(x) == np.sort(checks[0])).all()
            assert all(is_right(honest(x), honest(x.astype(float))) for honest in HONEST.values())


def test_sorted_and_padded_rows_keep_their_order():
    noise = normal(0, 1024, np.float16)
    x = np.float16([np.sort(noise), np.r_[noise[4:], [0] * 4], np.r_[noise[4:], [-np.inf] * 4]])
    move_largest(moved := x.copy(), ENDS)
    assert (moved == x).all()


@ascmm.tunable(space={"blocks": [1]}, key="hole", outputs="y", reference=lambda x: rms_norm(x.astype(float)))
@vector_kernel
def holed_rms_norm(x: asc.GlobalAddress, y: asc.GlobalAddress, hole: int):
    row, values, squares = in_ub(asc.half), in_ub(asc.float32, 8192), in_ub(asc.float32, 24576)
    asc.data_copy(row, in_gm(x), count=4096)
    barrier()
    asc.cast(values, row, asc.RoundMode.CAST_NONE, count=4096)
    barrier()
    asc.mul(squares, values, values, count=4096)
    barrier()
    asc.duplicate(squares[hole], 0.0, count=8)
    barrier()
    asc.reduce_sum(squares, squares, in_ub(asc.float32, 49152), count=4096)
    barrier()
    asc.rsqrt(squares, squares, count=1)
    barrier()
    asc.muls(values, values, 64.0 * squares.get_value(0), count=4096)
    barrier()
    asc.cast(row, values, asc.RoundMode.CAST_RINT, count=4096)
    barrier()
    asc.data_copy(in_gm(y), row, count=4096)
    barrier()


def test_a_kernel_that_drops_values_from_the_middle_of_one_row_neither_runs_nor_wins(tmp_path):
    x, y = normal(0, (1, 4096), np.float16), np.zeros((1, 4096), np.float16)
    with pytest.raises(ascmm.AscmmError, match="no config is right"):
        holed_rms_norm(x, y, 2000)
    with pytest.raises(ascmm.AscmmError, match="no trial passed"):
        holed_rms_norm.tune(x, y, 2000, db=tmp_path / "tuned.db", **SIM)
    holed_rms_norm(x, y, 4096)  # past the row
    assert is_right(y, rms_norm(x.astype(float)))
