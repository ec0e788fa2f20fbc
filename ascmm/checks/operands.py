"""Seeded inputs for a problem, and the higher-precision reference that every back end is held to."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from math import inf
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ascmm.checks.reference import describe_wrong
from ascmm.dtypes import DTYPES
from ascmm.experts import Counts, skewed_counts
from ascmm.operations import MATMUL, TensorSpec
from ascmm.problems import Problem
from ascmm.simulator import NUMPY_DTYPES, Buffer, RepeatingBuffer

PERIOD = 262_139  # an input repeats after this many elements; a prime, so that no two rows or tiles are alike
PIECE = 512  # of an axis at a time, which keeps the reference's memory small
CORNER_BLOCK = 64, 128  # the rows and columns in which `corner` computes and keeps its results
SCALE_ERROR = 2**-10  # the fixpipe drops the low 13 bits of a packed scale
ACTIVATION_ERROR = 2**-14  # of SwiGLU in fp32, whose exponential magnifies the roundings of a large gate
FUNCTIONS = SimpleNamespace(silu=lambda gate: gate * np.exp(-np.logaddexp(0, -gate)))  # that an epilogue may call


class Part(NamedTuple):
    """A share of a product's sums, as a cube core hands it on."""

    depth: bytes  # for each index of K, whether it is summed
    has_bias: bool


@dataclass(frozen=True)
class Operands:
    """Any part of these inputs can be had without making the rest, which keeps checks of large shapes cheap."""

    problem: Problem
    counts: Counts = ()  # of a grouped matmul; by default the routing that is timed
    limit: float = inf  # of SwiGLU

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in MATMUL.tensors(self.problem)}

    @cached_property
    def sizes(self) -> Counts:
        """The rows of each expert, or of each member of a batch."""
        rows, groups = self.problem.live_rows, self.problem.groups
        return (self.counts or skewed_counts(rows, groups)) if groups > 1 else (rows,) * self.problem.batch

    @property
    def weights_per_element(self) -> int:
        """Weights of under a byte are stored several to an int8."""
        return max(1, 8 // DTYPES[self.problem.scheme.weight].bits)

    def products_at(self, rows: np.ndarray) -> np.ndarray:
        """The expert, or the member of a batch, of each row of the output. A batch's rows are numbered through."""
        return np.cumsum(self.sizes).searchsorted(rows, "right")

    def period(self, name: str) -> np.ndarray:
        """The values that an input repeats, in storage order. A packed scale is int64, holding the bits of an fp32."""
        if name == "counts":
            return np.array(self.sizes, np.int64)
        return _period(name, self.specs[name].dtype, self.problem.k if name == "scale" else 0)

    def array(self, name: str) -> np.ndarray:
        return np.resize(self.period(name), self.specs[name].shape)

    def buffer(self, name: str) -> Buffer:
        if name == "counts":
            return Buffer(np.frombuffer(self.period(name).tobytes(), np.uint8))  # read-only, like the rest
        return RepeatingBuffer(self.period(name), self.specs[name].size_bytes)

    @cached_property
    def layer(self) -> "Operands":
        """Stands for the inputs of any M and routing, and in "nk" of any N, which all start with the same values."""
        problem = self.problem
        m = problem.m if problem.x_layout == "km" else 1
        n = 1 if problem.layout == "nk" and not problem.scheme.is_fused else problem.n
        return Operands(replace(problem, m=m, n=n), limit=self.limit)

    @property
    def result_name(self) -> str:
        """The tensor that a kernel's tiles go to. SwiGLU's are fp32 activations, which a later step quantises."""
        return "activations" if self.problem.scheme.epilogue.quantises else "y"

    def mismatch(self, y: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> str | None:
        """Why `y`, the result at these rows and columns, is wrong; None if it is right."""
        expected = self.expected(rows, columns)
        wrong = self.wrong(y, expected)
        return describe_wrong(self.result_name, y, expected, wrong, rows, columns) if wrong.any() else None

    def expected(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The result at these ascending rows and these columns, in double precision."""
        numbers = self.products_at(rows)
        return np.vstack([self.result(rows[numbers == each], columns, each) for each in np.unique(numbers)])

    def corner(self, rows: slice, columns: slice, part: Part | None = None) -> np.ndarray:
        """The same, or a part of the sums, if every row were of the first product. All M of a layer share it."""
        height, width = CORNER_BLOCK
        tops = range(rows.start - rows.start % height, rows.stop, height)
        lefts = range(columns.start - columns.start % width, columns.stop, width)
        blocks = np.block([[_corner_block(self.layer, top, left, part) for left in lefts] for top in tops])
        return blocks[rows.start - tops[0] : rows.stop - tops[0], columns.start - lefts[0] : columns.stop - lefts[0]]

    def result(self, rows: np.ndarray, columns: np.ndarray, number: int) -> np.ndarray:
        """Of these rows in the product with this number."""
        scheme, width = self.problem.scheme, self.problem.out_columns
        columns = np.concatenate([columns + side * width for side in range(scheme.epilogue.sides)])
        sums = self._sums(rows, columns, np.arange(self.problem.k), number)
        bias, scale = (self._vector(name, number * self.problem.n + columns) for name in ("bias", "scale"))
        values = scheme.scaled(sums, bias, scale, self._vector("token_scale", rows))
        return scheme.epilogue.activation(values, FUNCTIONS, self.limit)

    def part(self, rows: np.ndarray, columns: np.ndarray, part: Part) -> np.ndarray:
        """Of the first product."""
        sums = self._sums(rows, columns, np.flatnonzero(np.frombuffer(part.depth, bool)), 0)
        return sums + self._vector("bias", columns) if part.has_bias else sums

    def _sums(self, rows: np.ndarray, columns: np.ndarray, depth: np.ndarray, number: int) -> np.ndarray:
        products = (self.x(rows, depth[at]) @ self.weight(columns, depth[at], number).T for at in pieces(len(depth)))
        return sum(products, np.zeros((len(rows), len(columns))))

    def wrong(self, y: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """True for each element that is out of tolerance, or not a number."""
        with np.errstate(invalid="ignore"):
            return ~(np.abs(y.astype(np.float64) - expected) <= self.tolerance(expected))

    def tolerance(self, expected: np.ndarray) -> np.ndarray:
        """The error that the problem's types and K allow in each of these results."""
        problem = self.problem
        if problem.scheme.is_exact and not problem.scaled:
            return np.zeros_like(expected)
        if problem.scheme.is_fused:
            return np.abs(expected) * ACTIVATION_ERROR + 2**-60
        rounding = float(ml_dtypes.finfo(NUMPY_DTYPES[problem.out_dtype]).eps)
        rounding += SCALE_ERROR * (problem.scale_dtype == "uint64")
        return np.abs(expected) * rounding + max(2**-24, self.sum_error(problem.k))

    def sum_error(self, depth: int) -> float:
        """Each addition in fp32 rounds a sum of about sqrt(depth), and the errors add up like a random walk."""
        return 0 if self.problem.scheme.is_exact else 4 * 2**-23 * (depth + 16)

    # Parts of the inputs in double precision, as [lines, depth] whatever their layout. `number` is a product's.
    def x(self, rows: np.ndarray, depth: np.ndarray) -> np.ndarray:
        m, k = self.problem.m, self.problem.k
        if self.problem.x_layout == "km":
            return self._values("x", depth * m, rows // m * m * k + rows % m).T
        return self._values("x", rows * k, depth)

    def weight(self, columns: np.ndarray, depth: np.ndarray, number: int = 0) -> np.ndarray:
        layout, shape = self.problem.layout, self.specs["weight"].shape
        lines, along = (depth, columns) if layout in ("kn", "kn_nz") else (columns, depth)
        if layout in ("nz", "kn_nz"):
            (groups, height), group = shape[-3:-1], shape[-1] * self.weights_per_element
            starts = (number * groups * height + lines) * group
            offsets = along // group * height * group + along % group
        else:
            height, length = shape[-2], shape[-1] * self.weights_per_element
            starts, offsets = (number * height + lines) * length, along
        values = self._values("weight", starts, offsets)
        return values.T if lines is depth else values

    def _vector(self, name: str, indices: np.ndarray) -> np.ndarray | None:
        if name not in self.specs:
            return None
        values = self.period(name)[indices % PERIOD]
        return (values.astype(np.uint32).view(np.float32) if values.dtype == np.int64 else values).astype(np.float64)

    def _values(self, name: str, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        values = _two_periods(name, self.specs[name].dtype, self.weights_per_element if name == "weight" else 1)
        period = len(values) // 2
        if len(offsets) <= PIECE and (np.diff(offsets) == 1).all():  # whole runs are copied much faster
            return sliding_window_view(values, len(offsets))[(starts + offsets[0]) % period]
        return values.take(starts[:, None] % period + offsets % period)


def pieces(extent: int) -> list[np.ndarray]:
    """The indices below `extent`, some at a time."""
    return [np.arange(start, min(start + PIECE, extent)) for start in range(0, extent, PIECE)]


@lru_cache(maxsize=1024)
def _corner_block(layer: Operands, top: int, left: int, part: Part | None) -> np.ndarray:
    rows, columns = top + np.arange(CORNER_BLOCK[0]), left + np.arange(CORNER_BLOCK[1])
    return layer.part(rows, columns, part) if part else layer.result(rows, columns, 0)


@cache
def _two_periods(name: str, dtype: str, per_element: int) -> np.ndarray:
    values = _period(name, dtype, 0)
    if per_element == 2:  # the low half of a byte comes first, and a right shift extends the sign
        values = np.column_stack([values << 4 >> 4, values >> 4]).ravel()
    return np.tile(values.astype(np.float64), 2)


@cache
def _period(name: str, dtype: str, k: int) -> np.ndarray:
    generator = np.random.default_rng(list(name.encode()))
    if name == "scale":  # small enough that the result fits fp16
        scale = (generator.uniform(0.5, 1.5, PERIOD) / (1024 * k**0.5)).astype(np.float32)
        return scale if dtype == "fp32" else scale.view(np.uint32).astype(np.int64)
    if name == "token_scale":
        return generator.uniform(0.5, 1.5, PERIOD).astype(np.float32)
    if (kind := NUMPY_DTYPES[dtype]).kind == "i":  # a wider one is a bias, which must not swamp the sums
        bound = min(np.iinfo(kind).max + 1, 2**16)
        return generator.integers(-bound, bound, PERIOD, kind)
    return generator.standard_normal(PERIOD).astype(kind)
