"""Compares every element of a large output for a small part of the price of computing it.

For a random vector r, `y @ r` must equal `x @ (weight.T @ r)`, and likewise from the other side. Each sum spans one
short segment of a row or column: over a whole one, the rounding of the right elements would hide a wrong one.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from ascmm.checks.operands import Operands, Product, pieces

SEGMENT = 256
# A sum is suspect if it is off by this many times the root sum square of its elements' tolerances. Rounding uses
# under a third of a tolerance on average, so a right sum rarely is, and a suspect is then compared exactly.
SUSPECT = 2

Values = Callable[[np.ndarray, np.ndarray], np.ndarray]
Sums = tuple[np.ndarray, np.ndarray]  # of each segment of each row, [M, segments], and of each column, [N, segments]


def mismatch(operands: Operands, y: np.ndarray) -> str | None:
    """Why `y` is wrong; None if it is right."""
    found = (_mismatch(operands, y, *each) for each in zip(operands.products, _all_sums(operands), strict=True))
    return next(filter(None, found), None)


def _mismatch(operands: Operands, y: np.ndarray, product: Product, sums: Sums) -> str | None:
    down, across = _factors(product.rows), _factors(operands.problem.n)
    row_sums, column_sums = sums
    for band, rows in enumerate(pieces(product.rows, SEGMENT)):
        for strip, columns in enumerate(pieces(operands.problem.n, SEGMENT)):
            stored = y[product.top + rows, columns[0] : columns[-1] + 1]
            with np.errstate(all="ignore"):
                values = stored.astype(np.float64)
                slack = np.square(operands.tolerance(values))
                agrees = _agrees(values, slack, across[columns], row_sums[rows, strip])
                agrees = agrees and _agrees(values.T, slack.T, down[rows], column_sums[columns, band])
            if not agrees and (reason := operands.mismatch(stored, product.top + rows, columns)):
                return reason
    return None


def _agrees(values: np.ndarray, slack: np.ndarray, factors: np.ndarray, expected: np.ndarray) -> bool:
    allowed = SUSPECT * np.sqrt(slack @ np.square(factors))
    return bool(np.isfinite(allowed).all() and (np.abs(values @ factors - expected) <= allowed).all())


def _factors(extent: int) -> np.ndarray:
    """Integers, so that sums of integers stay exact, and of like size, so that each element counts."""
    generator = np.random.default_rng(extent)
    return generator.integers(512, 1024, extent) * generator.choice([-1.0, 1.0], extent)


@lru_cache(maxsize=3)  # all configs of a problem share them, for each of its routings
def _all_sums(operands: Operands) -> list[Sums]:
    return [_expected_sums(operands, product) for product in operands.products]


def _expected_sums(operands: Operands, product: Product) -> Sums:
    def x(rows: np.ndarray, depth: np.ndarray) -> np.ndarray:
        return operands.x(top + rows, depth)

    (number, top, m), n, k = product, operands.problem.n, operands.problem.k
    weight = partial(operands.weight, number=number)
    bias, scale = operands.bias(np.arange(n), number), operands.scale(np.arange(n), number)
    token_scale = operands.token_scale(top + np.arange(m))
    down, across = _factors(m) * token_scale, _factors(n) * scale
    row_sums = _project(x, m, weight, across, k) + np.add.reduceat(bias * across, range(0, n, SEGMENT))
    column_sums = _project(weight, n, x, down, k) + np.outer(bias, np.add.reduceat(down, range(0, m, SEGMENT)))
    return row_sums * token_scale[:, None], column_sums * scale[:, None]


def _project(kept: Values, extent: int, folded: Values, factors: np.ndarray, k: int) -> np.ndarray:
    """`kept @ folded.T`, after each segment of `folded`'s rows is summed with these factors."""
    segments = pieces(len(factors), SEGMENT)
    sums = np.zeros((extent, len(segments)))
    for depth in pieces(k):
        vectors = np.array([factors[lines] @ folded(lines, depth) for lines in segments])
        for lines in pieces(extent, SEGMENT):
            sums[lines] += kept(lines, depth) @ vectors.T
    return sums
