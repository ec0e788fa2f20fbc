"""Fits the simulator's timing constants to measured times."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np
from scipy.optimize import approx_fprime, least_squares

from ascmm.backends.sim import Simulation
from ascmm.hardware import Profile
from ascmm.records import Problem

TYPICAL_ERROR = 0.15  # in log time; a row that is further off counts for less
PULL = 0.3  # towards the starting value, which holds a constant that the data says nothing about
STEP = 0.03  # of the finite differences; times move in whole ticks


@dataclass(frozen=True)
class Observation:
    """A measured time, and the configs that may have run: the fastest is its prediction."""

    simulations: Sequence[Simulation]
    measured_us: float
    method: str = ""  # how it was timed
    weight: float = 1
    busy_us: Mapping[str, float] = field(default_factory=dict)  # by pipe, where the source gives it


@dataclass(frozen=True)
class Model:
    profile: Profile
    offsets_us: Mapping[str, float] = field(default_factory=dict)  # what a timing method adds to the profiler's time

    def predict_us(self, simulations: Sequence[Simulation], method: str = "") -> float:
        return min(each.latency_us(self.profile) for each in simulations) + self.offsets_us.get(method, 0)

    def errors(self, observations: Sequence[Observation]) -> np.ndarray:
        """Relative, with their signs."""
        return np.array(
            [self.predict_us(each.simulations, each.method) / each.measured_us - 1 for each in observations]
        )


def fit(observations: Sequence[Observation], start: Model, *, steps: int = 8) -> Model:
    """Least squares on log times and log constants, with a loss that forgives outliers."""
    constants = asdict(start.profile)

    def model_at(point: np.ndarray) -> Model:
        values = (np.exp(point) * [*constants.values(), *start.offsets_us.values()]).tolist()
        profile = Profile(**dict(zip(constants, values, strict=False)))
        return Model(profile, dict(zip(start.offsets_us, values[len(constants) :], strict=True)))

    def residuals(point: np.ndarray) -> np.ndarray:
        model = model_at(point)
        misfits = [misfit for observation in chosen for misfit in _misfits(model, observation)]
        return np.r_[misfits, PULL * point]

    point = np.zeros(len(constants) + len(start.offsets_us))
    for _ in range(2):  # which of an observation's configs is the fastest changes slowly
        chosen = [_fastest_only(observation, model_at(point).profile) for observation in observations]
        point = least_squares(
            residuals, point, lambda point: approx_fprime(point, residuals, STEP), ftol=0.01, max_nfev=1 + steps // 2
        ).x
    return model_at(point)


def folds(problems: Sequence[Problem], count: int) -> list[int]:
    """A fold for each problem. Those of one M, N and K share theirs, so no shape helps to predict itself."""
    shapes = [(problem.m, problem.n, problem.k) for problem in problems]
    order = sorted(set(shapes))
    random.Random(0).shuffle(order)
    fold_of = {shape: index % count for index, shape in enumerate(order)}
    return [fold_of[shape] for shape in shapes]


def _fastest_only(observation: Observation, profile: Profile) -> Observation:
    return replace(observation, simulations=[min(observation.simulations, key=lambda each: each.latency_us(profile))])


def _misfits(model: Model, observation: Observation) -> Iterator[float]:
    predicted_us = model.predict_us(observation.simulations, observation.method)
    errors = [np.log(predicted_us / observation.measured_us)]
    if observation.busy_us:
        busy_us = observation.simulations[0].timing(model.profile).busy_us
        errors += [(busy_us[pipe] - each) / observation.measured_us for pipe, each in observation.busy_us.items()]
    for error in errors:  # squared, this is the Cauchy loss
        yield (np.sign(error) * TYPICAL_ERROR * np.sqrt(observation.weight * np.log1p((error / TYPICAL_ERROR) ** 2)))
