"""Fits the simulator's timing constants to measured times, such as the `npu` trials of a database."""

import random
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from math import log
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from ascmm.backends.sim import Simulation
from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.hardware import DEVICE, SHIPPED_PROFILE, Profile, profile_for
from ascmm.problems import AnyProblem, Problem
from ascmm.records import Trial
from ascmm.search_spaces import IllegalConfig, families
from ascmm.simulator import Unsupported

TYPICAL_ERROR = 0.15  # in log time; a row that is further off counts for less
PULL = 0.3  # towards the starting value, which holds a constant that the data says nothing about
STEP = 0.03  # of the finite differences; times move in whole ticks
SETTLED = 0.1  # once no constant moves by more, the slopes need not be found again

FEWEST_TRIALS = 8
MOST_TRIALS = 400  # more would slow the fit and hardly move it
FOLDS = 4  # one is left out

Point = tuple[float, ...]


@dataclass(frozen=True)
class Observation:
    """A measured time, and the configs that may have run: the fastest is its prediction."""

    simulations: Sequence[Simulation]
    measured_us: float
    method: str = ""  # how it was timed
    weight: float = 1
    busy_us: Mapping[str, float] = field(default_factory=dict)  # by pipe, where the source gives it
    extras: Mapping[str, float] = field(default_factory=dict)  # what else was timed, in multiples of the offsets


@dataclass(frozen=True)
class FittedModel:
    profile: Profile
    offsets_us: Mapping[str, float] = field(default_factory=dict)  # what a timing method, or an extra, adds

    def predict_us(
        self, simulations: Sequence[Simulation], method: str = "", extras: Mapping[str, float] | None = None
    ) -> float:
        return min(each.latency_us(self.profile) for each in simulations) + self.added_us(method, extras or {})

    def added_us(self, method: str, extras: Mapping[str, float]) -> float:
        return sum(self.offsets_us.get(name, 0) * amount for name, amount in {method: 1, **extras}.items())

    def errors(self, observations: Sequence[Observation]) -> np.ndarray:
        """Relative, with their signs."""
        predicted_us = [self.predict_us(each.simulations, each.method, each.extras) for each in observations]
        return np.array(predicted_us) / [each.measured_us for each in observations] - 1


def fit(
    observations: Sequence[Observation], start: FittedModel, *, steps: int = 8, names: Iterable[str] = ()
) -> FittedModel:
    """Least squares on log times and log constants, with a loss that forgives outliers. With `names`, those alone."""
    fitter = Fitter(start, names)
    point = fitter.origin
    for _ in range(steps):
        point, earlier = fitter.solve(observations, point), point
        if np.allclose(point, earlier, rtol=0, atol=SETTLED):
            break
    return fitter.model_at(point)


class Fitter:
    """A point holds the log of each constant over its starting value.

    Nearly all the work is in the slopes, which need a simulation for each constant. They depend on no measured time,
    so several fits from one point share them.
    """

    def __init__(self, start: FittedModel, names: Iterable[str] = ()) -> None:
        self._start = start
        values = asdict(start.profile) | dict(start.offsets_us)
        self._values = {name: values[name] for name in names} or values
        self.origin = (0.0,) * len(self._values)
        self.model_at = cache(self._model_at)
        self._latency_us = cache(lambda simulation, profile: simulation.latency_us(profile))
        self._busy_us = cache(lambda simulation, profile: simulation.timing(profile).mean_busy_us)

    def solve(self, observations: Sequence[Observation], point: Point) -> Point:
        """A better point, found with the slopes at this one."""
        profile = self.model_at(point).profile
        chosen = [min(each.simulations, key=lambda config: self._latency_us(config, profile)) for each in observations]
        weights = np.sqrt([each.weight for each in observations for _ in range(1 + len(each.busy_us))])

        def errors(point: Point) -> np.ndarray:
            model = self.model_at(tuple(point))
            return np.concatenate([self._errors(model, *each) for each in zip(observations, chosen, strict=True)])

        def residuals(point: np.ndarray) -> np.ndarray:
            return np.r_[weights * _forgiving(errors(tuple(point))), PULL * point]

        def jacobian(point: np.ndarray) -> np.ndarray:
            now, small = errors(tuple(point)), 1e-6
            gains = weights * (_forgiving(now + small) - _forgiving(now)) / small
            return np.r_[gains[:, None] * slopes, PULL * np.eye(len(point))]

        here = errors(point)
        slopes = np.array([errors(point + step) - here for step in STEP * np.eye(len(point))]).T / STEP
        return tuple(least_squares(residuals, point, jacobian, ftol=0.01, max_nfev=6).x)

    def _model_at(self, point: Point) -> FittedModel:
        values = dict(zip(self._values, (np.exp(point) * list(self._values.values())).tolist(), strict=True))
        offsets_us = {name: values.pop(name, us) for name, us in self._start.offsets_us.items()}
        return FittedModel(replace(self._start.profile, **values), offsets_us)

    def _errors(self, model: FittedModel, observation: Observation, simulation: Simulation) -> list[float]:
        """Of its time, and then of each pipe's."""
        predicted_us = self._latency_us(simulation, model.profile) + model.added_us(
            observation.method, observation.extras
        )
        errors = [log(predicted_us / observation.measured_us)]
        if observation.busy_us:
            busy_us = self._busy_us(simulation, model.profile)
            errors += [(busy_us[pipe] - each) / observation.measured_us for pipe, each in observation.busy_us.items()]
        return errors


def _forgiving(errors: np.ndarray) -> np.ndarray:
    """Squared, this is the Cauchy loss."""
    return np.sign(errors) * TYPICAL_ERROR * np.sqrt(np.log1p((errors / TYPICAL_ERROR) ** 2))


def folds(problems: Sequence[AnyProblem], count: int) -> list[int]:
    """A fold for each problem. Those of equal sizes share theirs, so no shape helps to predict itself."""
    shapes = [(each.m, each.n, each.k) if isinstance(each, Problem) else (0, each.sizes) for each in problems]
    order = sorted(set(shapes))
    random.Random(0).shuffle(order)
    fold_of = {shape: index % count for index, shape in enumerate(order)}
    return [fold_of[shape] for shape in shapes]


@dataclass(frozen=True)
class Calibration:
    """The errors are medians of the absolute relative error, on trials that the fit did not see."""

    profile: Profile
    fitted_trials: int
    held_out_trials: int
    error_before: float
    error_after: float


def calibrate(db: Path | str, *, start: Profile = SHIPPED_PROFILE) -> Calibration:
    """Fit the timing constants to three quarters of the measured shapes, and score them on the rest."""
    observations = _observations(_measured_trials(db))
    if len(observations) < FEWEST_TRIALS:
        raise InputError(
            f"{db} holds {len(observations)} npu trials of the current kernels, and a fit needs {FEWEST_TRIALS}; "
            "run ascmm-tune --backend npu first"
        )
    fold = folds([each.simulations[0].problem for each in observations], FOLDS)
    if not any(fold):  # a single shape
        fold = [index % FOLDS for index in range(len(observations))]
    held_out = [each for each, number in zip(observations, fold, strict=True) if number == 0]
    fitted = [each for each, number in zip(observations, fold, strict=True) if number != 0]
    before = FittedModel(profile_for(observations[0].simulations[0].target.soc, start))
    after = fit(fitted, before)
    errors = (float(np.median(np.abs(model.errors(held_out)))) for model in (before, after))
    return Calibration(after.profile, len(fitted), len(held_out), *errors)


def _measured_trials(db: Path | str) -> list[Trial]:
    """The latest trial of each config, where it succeeded and the kernel has not changed since."""
    with Store(db, read_only=True) as store:
        latest = {(trial.problem, trial.target, trial.config): trial for trial in store.all_trials(DEVICE)}
    fingerprints = {name: family.fingerprint for name, family in families().items() if not family.needs_device}
    passed = (trial for trial in latest.values() if trial.measurement.status == "ok")
    return [trial for trial in passed if trial.provenance.kernel == fingerprints.get(trial.config.family)]


def _observations(trials: list[Trial]) -> list[Observation]:
    observations = []
    for trial in random.Random(0).sample(trials, min(len(trials), MOST_TRIALS)):
        assert trial.measurement.latency_us
        with suppress(Unsupported, IllegalConfig):
            simulation = Simulation(trial.problem, trial.target, trial.config)
            observations.append(Observation([simulation], trial.measurement.latency_us))
    return observations
