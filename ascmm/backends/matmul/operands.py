"""Seeded inputs for a problem, and the higher-precision reference that every back end is held to."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np

from ascmm.arithmetic import round_up
from ascmm.backends.reference import describe_wrong
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS
from ascmm.operations import MATMUL
from ascmm.records import Problem
from ascmm.simulator import NUMPY_DTYPES, Buffer, RepeatingBuffer

PERIOD = 262_139  # an input repeats after this many elements; a prime, so that no two rows or tiles are alike
PIECE = 512  # of an axis at a time, which keeps the reference's memory small
SCALE_ERROR = 2**-10  # the fixpipe drops the low 13 bits of a scale


def pack_nz(weight: np.ndarray) -> np.ndarray:
    """[N, K] as [K / C0, N, C0], where C0 is 32 bytes of elements; N and K are padded with zeros."""
    (n, k), group = weight.shape, BLOCK_BYTES // weight.itemsize
    padded = np.zeros((round_up(n, FRACTAL_ROWS), round_up(k, group)), weight.dtype)
    padded[:n, :k] = weight
    return np.ascontiguousarray(padded.reshape(len(padded), -1, group).transpose(1, 0, 2))


@dataclass(frozen=True)
class Operands:
    """Any part of these inputs can be had without making the rest, which keeps checks of large shapes cheap."""

    problem: Problem

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape in which each tensor is stored."""
        return {spec.name: spec.shape for spec in MATMUL.tensors(self.problem)}

    def period(self, name: str) -> np.ndarray:
        """The values that an input repeats, in storage order. A scale is int64, holding the bits of an fp32."""
        return _period(name, self.problem.dtype, self.problem.k if name == "scale" else 0)

    def array(self, name: str) -> np.ndarray:
        return np.resize(self.period(name), self.shapes[name])

    def buffer(self, name: str) -> Buffer:
        return RepeatingBuffer(self.period(name), int(np.prod(self.shapes[name])) * self.period(name).itemsize)

    def mismatch(self, y: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> str | None:
        """Why `y`, the output at these rows and columns, is wrong; None if it is right."""
        expected = self.expected(rows, columns)
        wrong = self.wrong(y, expected)
        return describe_wrong("y", y, expected, wrong, rows, columns) if wrong.any() else None

    def whole_mismatch(self, y: np.ndarray) -> str | None:
        """As `mismatch`, for all of the output, a part at a time."""
        parts = product(pieces(self.problem.m), pieces(self.problem.n))
        return next(filter(None, (self.mismatch(y[np.ix_(*part)], *part) for part in parts)), None)

    def expected(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The output at these rows and columns, in double precision."""
        products = sum(self.x(rows, depth) @ self.weight(columns, depth).T for depth in pieces(self.problem.k))
        return (products + self.bias(columns)) * self.scale(columns)

    def wrong(self, y: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """True for each element that is out of tolerance, or not a number."""
        with np.errstate(invalid="ignore"):
            return ~(np.abs(y.astype(np.float64) - expected) <= self.tolerance(expected))

    def tolerance(self, expected: np.ndarray) -> np.ndarray:
        """The error that the problem's types and K allow in each of these results."""
        problem = self.problem
        if problem.out_dtype == "int32":
            return np.zeros_like(expected)
        rounding = float(ml_dtypes.finfo(NUMPY_DTYPES[problem.out_dtype]).eps)
        if problem.scaled:
            return np.abs(expected) * (rounding + SCALE_ERROR) + 2**-24
        # Each of K additions in fp32 rounds a sum of about sqrt(K), and the errors add up like a random walk.
        return np.abs(expected) * rounding + 4 * 2**-23 * (problem.k + 16)

    # Parts of the inputs in double precision. The weight is [columns, depth] whatever its layout.
    def x(self, rows: np.ndarray, depth: np.ndarray) -> np.ndarray:
        return self._values("x", rows * self.problem.k, depth)

    def weight(self, columns: np.ndarray, depth: np.ndarray) -> np.ndarray:
        problem, group = self.problem, BLOCK_BYTES // self.problem.element_bytes
        if problem.layout == "nk":
            return self._values("weight", columns * problem.k, depth)
        if problem.layout == "kn":
            return self._values("weight", columns, depth * problem.n)
        group_starts = depth // group * round_up(problem.n, FRACTAL_ROWS) * group
        return self._values("weight", columns * group, group_starts + depth % group)

    def bias(self, columns: np.ndarray) -> np.ndarray:
        if not self.problem.bias:
            return np.zeros(len(columns))
        return self.period("bias")[columns % PERIOD].astype(np.float64)

    def scale(self, columns: np.ndarray) -> np.ndarray:
        if not self.problem.scaled:
            return np.ones(len(columns))
        return self.period("scale")[columns % PERIOD].astype(np.uint32).view(np.float32).astype(np.float64)

    def _values(self, name: str, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return _two_periods(name, self.problem.dtype).take(starts[:, None] % PERIOD + offsets % PERIOD)


def pieces(extent: int, length: int = PIECE) -> list[np.ndarray]:
    """The indices below `extent`, so many at a time."""
    return [np.arange(start, min(start + length, extent)) for start in range(0, extent, length)]


@cache
def _two_periods(name: str, dtype: str) -> np.ndarray:
    return np.tile(_period(name, dtype, 0).astype(np.float64), 2)


@cache
def _period(name: str, dtype: str, k: int) -> np.ndarray:
    generator = np.random.default_rng(list(name.encode()))
    if name == "scale":  # small enough that the result fits fp16
        scale = generator.uniform(0.5, 1.5, PERIOD) / (1024 * k**0.5)
        return scale.astype(np.float32).view(np.uint32).astype(np.int64)
    if dtype != "int8":
        return generator.standard_normal(PERIOD).astype(NUMPY_DTYPES[dtype])
    if name == "bias":
        return generator.integers(-(2**16), 2**16, PERIOD, np.int32)
    return generator.integers(-128, 128, PERIOD, np.int8)
