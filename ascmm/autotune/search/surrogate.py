"""A Gaussian process over a fixed list of points, conditioned on one of them at a time.

The kernel is fixed, so a new observation costs one pass over the list and nothing is ever refitted.
"""

import numpy as np
from scipy.linalg import solve_triangular

LENGTH_SCALE = 3.0  # against features that span 0 to 1: smooth, since a search has few points to learn from
NOISE_VARIANCE = 0.01  # as a part of the signal's variance
MOST_OBSERVATIONS = 512  # bounds memory and time; later ones are not learnt from


class Surrogate:
    """A Matern-5/2 process plus an unknown constant, over the rows of `features`."""

    def __init__(self, features: np.ndarray) -> None:
        self.observed: list[int] = []
        self._features = (features / LENGTH_SCALE).astype(np.float32)
        self._squares = np.square(self._features).sum(axis=1)
        self._variance = np.full(len(features), 2, np.float32)
        # With L the Cholesky factor of the observed points' covariance: L, and inverse(L) @ covariance.
        self._cholesky = np.zeros((MOST_OBSERVATIONS, MOST_OBSERVATIONS), np.float32)
        self._basis = np.empty((MOST_OBSERVATIONS, len(features)), np.float32)

    def observe(self, row: int) -> None:
        """Count on a value at `row`. That narrows the doubt around it before the value is known."""
        count = len(self.observed)
        if count == MOST_OBSERVATIONS:
            return
        earlier = self._basis[:count, row]
        pivot = np.sqrt(self._variance[row] + NOISE_VARIANCE)
        self._cholesky[count, : count + 1] = *earlier, pivot
        self._basis[count] = (self._covariance(row) - earlier @ self._basis[:count]) / pivot
        self._variance -= np.square(self._basis[count])
        self.observed.append(row)

    def predict(self, values: np.ndarray, least_scale: float) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation at every row, given the values of the first rows observed."""
        values = values[:MOST_OBSERVATIONS]
        count, centre = len(values), float(values.mean())
        whitened = solve_triangular(self._cholesky[:count, :count], values - centre, lower=True)
        scale = max(float(np.sqrt(np.square(whitened).mean())), least_scale)
        mean = centre + whitened.astype(np.float32) @ self._basis[:count]
        return mean, scale * np.sqrt(np.maximum(self._variance, 1e-9))

    def _covariance(self, row: int) -> np.ndarray:
        squared = self._squares + self._squares[row] - 2 * (self._features @ self._features[row])
        distance = np.sqrt(5 * np.maximum(squared, 0))
        return 1 + (1 + distance + distance * distance / 3) * np.exp(-distance)
