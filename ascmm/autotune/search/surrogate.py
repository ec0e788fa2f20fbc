"""A Gaussian process over a fixed list of points, conditioned on one of them at a time.

The kernel is fixed, so a new observation costs one pass over the list and nothing is ever refitted.
"""

import numpy as np

# The process is a sum of three parts. Lengths are against features that span 0 to 1.
CONSTANT_VARIANCE = 1.0
SINGLE_VARIANCE, SINGLE_LENGTH = 2.0, 0.1  # what each feature does alone, which may be a cliff
JOINT_VARIANCE, JOINT_LENGTH = 0.3, 1.5  # what they do together, which is smooth
NOISE_VARIANCE = 0.01
MOST_OBSERVATIONS = 512  # bounds memory and time; later ones are not learnt from


class Surrogate:
    """A constant, an exponential kernel for each column of `features`, and a Matern-5/2 one over all of them."""

    def __init__(self, features: np.ndarray) -> None:
        self.observed: list[int] = []
        self._columns = np.ascontiguousarray(features.T, np.float32)
        self._variance = np.full(len(features), CONSTANT_VARIANCE + SINGLE_VARIANCE + JOINT_VARIANCE, np.float32)
        # With L the Cholesky factor of the observed points' covariance: inverse(L), and inverse(L) @ covariance.
        self._whitener = np.zeros((MOST_OBSERVATIONS, MOST_OBSERVATIONS))
        self._basis = np.empty((MOST_OBSERVATIONS, len(features)), np.float32)

    def observe(self, row: int) -> None:
        """Count on a value at `row`. That narrows the doubt around it before the value is known."""
        count = len(self.observed)
        if count == MOST_OBSERVATIONS:
            return
        earlier = self._basis[:count, row]
        pivot = np.sqrt(self._variance[row] + NOISE_VARIANCE)
        self._whitener[count, : count + 1] = np.append(-earlier @ self._whitener[:count, :count], 1) / pivot
        self._basis[count] = (self._covariance(row) - earlier @ self._basis[:count]) / pivot
        self._variance -= np.square(self._basis[count])
        self.observed.append(row)

    def predict(self, values: np.ndarray, least_scale: float) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation at every row, given the values of the first rows observed."""
        values = values[:MOST_OBSERVATIONS]
        count, centre = len(values), float(values.mean())
        whitened = self._whitener[:count, :count] @ (values - centre)
        scale = max(float(np.sqrt(np.square(whitened).mean())), least_scale)
        mean = centre + whitened.astype(np.float32) @ self._basis[:count]
        return mean, scale * np.sqrt(np.maximum(self._variance, 1e-9))

    def _covariance(self, row: int) -> np.ndarray:
        single, squared = np.zeros((2, len(self._variance)), np.float32)
        for column in self._columns:
            apart = np.abs(column - column[row])
            single += np.exp(apart / -SINGLE_LENGTH) / len(self._columns)
            squared += apart * apart
        distance = np.sqrt(5 * squared) / JOINT_LENGTH
        joint = (1 + distance + distance * distance / 3) * np.exp(-distance)
        return CONSTANT_VARIANCE + SINGLE_VARIANCE * single + JOINT_VARIANCE * joint
