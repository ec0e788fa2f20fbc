"""Any matmul in plain numpy: inputs as a kernel takes them, and their product in double precision."""

import ml_dtypes
import numpy as np

from ascmm.arithmetic import round_up
from ascmm.backends import sim
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS
from ascmm.simulator import NUMPY_DTYPES
from tests.kernels.strategies import TARGET


def stored(problem, weight):
    """One [N, K] weight in the problem's layout."""
    lines = weight.T if problem.layout.startswith("kn") else weight
    if problem.weight_dtype == "int4":
        lines = np.pad(lines, ((0, 0), (0, lines.shape[1] % 2)))
        lines = lines[:, ::2] & 15 | lines[:, 1::2] << 4
    return pack_nz(lines) if problem.layout.endswith("nz") else lines


def example(problem, counts=None):
    """Seeded inputs by name, and the rows of the output that they define. `counts` is for a grouped matmul."""
    generator = np.random.default_rng(0)

    def draw(dtype, *shape):
        if "int" not in dtype:
            return generator.standard_normal(shape).astype(NUMPY_DTYPES[dtype])
        limit = 8 if dtype == "int4" else 128
        return generator.integers(-limit, limit, shape).astype(dtype.replace("int4", "int8"))

    m, n, k, stack = problem.m, problem.n, problem.k, problem.groups * problem.batch
    x, weights = draw(problem.dtype, problem.batch, m, k), draw(problem.weight_dtype, stack, n, k)
    inputs = {
        "x": x.transpose(0, 2, 1) if problem.x_layout == "km" else x,
        "weight": np.stack([stored(problem, each) for each in weights]),
    }
    bias, scale, token_scale = np.zeros((stack, n)), np.ones((stack, n)), np.ones(problem.batch * m)
    if problem.bias:
        bias = inputs["bias"] = draw(problem.bias_dtype, stack, n)
    if problem.scaled:
        scale = generator.uniform(1e-4, 1e-3, (stack, n)).astype(np.float32)
        inputs["scale"] = scale if problem.scale_dtype == "fp32" else scale.view(np.uint32).astype(np.int64)
    if problem.token_scale:
        token_scale = inputs["token_scale"] = generator.uniform(0.5, 2, m).astype(np.float32)
    if problem.groups > 1:
        inputs["counts"] = np.array(counts, np.int64)
    owners = np.repeat(np.arange(stack), counts if problem.groups > 1 else m)
    rows = x.reshape(-1, k)[: len(owners)].astype(float)
    sums = np.vstack([rows[owners == index] @ weights[index].astype(float).T for index in range(stack)])
    return inputs, (sums + bias.astype(float)[owners]) * scale[owners] * token_scale[: len(owners), None]


def assert_close(problem, y, expected):
    """Rows that belong to no expert must be left as `sim.run_all` gave them: zero."""
    assert y.dtype == NUMPY_DTYPES[problem.out_dtype]
    y, rest = np.split(y.reshape(-1, problem.n).astype(float), [len(expected)])
    assert not rest.any()
    if problem.out_dtype == "int32":
        np.testing.assert_array_equal(y, expected)
    else:
        packed_scale = problem.scaled and problem.scale_dtype == "uint64"
        rounding = float(ml_dtypes.finfo(NUMPY_DTYPES[problem.out_dtype]).eps) + packed_scale * 2**-10
        np.testing.assert_allclose(y, expected, rounding, 2**-21 * problem.k, equal_nan=False)


def assert_right(problem, config, counts=None):
    inputs, expected = example(problem, counts)
    assert_close(problem, sim.run_all(problem, TARGET, config, inputs)["y"], expected)


def pack_nz(weight: np.ndarray) -> np.ndarray:
    """[N, K] as [K / C0, N, C0], where C0 is 32 bytes of elements; N and K are padded with zeros."""
    (n, k), group = weight.shape, BLOCK_BYTES // weight.itemsize
    padded = np.zeros((round_up(n, FRACTAL_ROWS), round_up(k, group)), weight.dtype)
    padded[:n, :k] = weight
    return np.ascontiguousarray(padded.reshape(len(padded), -1, group).transpose(1, 0, 2))
