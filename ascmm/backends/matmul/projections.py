"""Compares every element of a large output for a small part of the price of computing it.

For a random vector r, `y @ r` must equal `x @ (weight.T @ r)`, and likewise from the other side. Each sum spans one
short segment of a row or column: over a whole one, the rounding of the right elements would hide a wrong one.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ascmm.backends.matmul.operands import Operands, pieces
from ascmm.records import Problem

SEGMENT = 256
# A sum is suspect if it is off by this many times the root sum square of its elements' tolerances. Rounding uses
# under a third of a tolerance on average, so a right sum rarely is, and a suspect is then compared exactly.
SUSPECT = 2

Values = Callable[[np.ndarray, np.ndarray], np.ndarray]


def mismatch(problem: Problem, y: np.ndarray) -> str | None:
    """Why `y` is wrong; None if it is right."""
    operands = Operands(problem)
    down, across = _factors(problem.m), _factors(problem.n)
    row_sums, column_sums = _expected_sums(problem)
    for band, rows in enumerate(pieces(problem.m, SEGMENT)):
        for strip, columns in enumerate(pieces(problem.n, SEGMENT)):
            stored = y[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            with np.errstate(all="ignore"):
                values = stored.astype(np.float64)
                slack = np.square(operands.tolerance(values))
                agrees = _agrees(values, slack, across[columns], row_sums[rows, strip])
                agrees = agrees and _agrees(values.T, slack.T, down[rows], column_sums[columns, band])
            if not agrees and (reason := operands.mismatch(stored, rows, columns)):
                return reason
    return None


def _agrees(values: np.ndarray, slack: np.ndarray, factors: np.ndarray, expected: np.ndarray) -> bool:
    allowed = SUSPECT * np.sqrt(slack @ np.square(factors))
    return bool(np.isfinite(allowed).all() and (np.abs(values @ factors - expected) <= allowed).all())


def _factors(extent: int) -> np.ndarray:
    """Integers, so that sums of integers stay exact, and of like size, so that each element counts."""
    generator = np.random.default_rng(extent)
    return generator.integers(512, 1024, extent) * generator.choice([-1.0, 1.0], extent)


@lru_cache(maxsize=1)  # all configs of a problem share them
def _expected_sums(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Of each segment of each row, [M, segments], and of each column, [N, segments]."""
    operands, columns = Operands(problem), np.arange(problem.n)
    bias, scale = operands.bias(columns), operands.scale(columns)
    down, across = _factors(problem.m), _factors(problem.n) * scale
    row_sums = _project(operands.x, problem.m, operands.weight, across, problem.k)
    row_sums += np.add.reduceat(bias * across, range(0, problem.n, SEGMENT))
    column_sums = _project(operands.weight, problem.n, operands.x, down, problem.k)
    column_sums += np.outer(bias, np.add.reduceat(down, range(0, problem.m, SEGMENT)))
    return row_sums, column_sums * scale[:, None]


def _project(kept: Values, extent: int, folded: Values, factors: np.ndarray, k: int) -> np.ndarray:
    """`kept @ folded.T`, after each segment of `folded`'s rows is summed with these factors."""
    segments = pieces(len(factors), SEGMENT)
    sums = np.zeros((extent, len(segments)))
    for depth in pieces(k):
        vectors = np.array([factors[lines] @ folded(lines, depth) for lines in segments])
        for lines in pieces(extent, SEGMENT):
            sums[lines] += kept(lines, depth) @ vectors.T
    return sums
