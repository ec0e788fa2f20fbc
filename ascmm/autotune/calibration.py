"""Fits the simulator's timing constants to measured times, such as the `npu` trials of a database."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from ascmm.backends.sim import Simulation
from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.hardware import DEVICE, SHIPPED_PROFILE, Profile, profile_for
from ascmm.problems import AnyProblem, Problem
from ascmm.search_spaces import IllegalConfig, families
from ascmm.simulator import Unsupported

TYPICAL_ERROR = 0.15  # in log time; a row that is further off counts for less
PULL = 0.3  # towards the starting value, which holds a constant that the data says nothing about
STEP = 0.03  # of the finite differences; times move in whole ticks
SETTLED = 0.1  # once no constant moves by more, the slopes need not be found again
MOST_STEPS = 8

FEWEST_TRIALS = 8
MOST_TRIALS = 400  # more would slow the fit and hardly move it
FOLDS = 4  # one is left out

Point = tuple[float, ...]  # the log of each constant over its starting value


def fit(times_us: Mapping[Simulation, float], start: Profile) -> Profile:
    """Least squares on log times and log constants, with a loss that forgives outliers."""
    values = asdict(start)

    def profile_at(point: Point) -> Profile:
        return Profile(**dict(zip(values, (np.exp(point) * list(values.values())).tolist(), strict=True)))

    errors = cache(lambda point: np.log(_ratios(times_us, profile_at(point))))
    return profile_at(settle(partial(improve, errors), (0.0,) * len(values)))


def settle(step: Callable[[Point], Point], point: Point) -> Point:
    for _ in range(MOST_STEPS):
        point, earlier = step(point), point
        if np.allclose(point, earlier, rtol=0, atol=SETTLED):
            break
    return point


def improve(errors: Callable[[Point], np.ndarray], point: Point, weights: np.ndarray | float = 1) -> Point:
    """A better point, found with the slopes at this one. Those are nearly all the work: a simulation a constant."""

    def residuals(point: np.ndarray) -> np.ndarray:
        return np.r_[weights * _forgiving(errors(tuple(point))), PULL * point]

    def jacobian(point: np.ndarray) -> np.ndarray:
        now, small = errors(tuple(point)), 1e-6
        gains = weights * (_forgiving(now + small) - _forgiving(now)) / small
        return np.r_[gains[:, None] * slopes, PULL * np.eye(len(point))]

    here = errors(point)
    slopes = np.array([errors(tuple(point + step)) - here for step in STEP * np.eye(len(point))]).T / STEP
    return tuple(least_squares(residuals, point, jacobian, ftol=0.01, max_nfev=6).x)


def _ratios(times_us: Mapping[Simulation, float], profile: Profile) -> np.ndarray:
    return np.array([simulation.latency_us(profile) / measured_us for simulation, measured_us in times_us.items()])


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
    times_us = _measured_times_us(db)
    if len(times_us) < FEWEST_TRIALS:
        raise InputError(
            f"{db} holds {len(times_us)} npu trials of the current kernels, and a fit needs {FEWEST_TRIALS}; "
            "run ascmm-tune --backend npu first"
        )
    fold = folds([simulation.problem for simulation in times_us], FOLDS)
    if not any(fold):  # a single shape
        fold = [index % FOLDS for index in range(len(times_us))]
    held_out = {each: times_us[each] for each, number in zip(times_us, fold, strict=True) if number == 0}
    before = profile_for(next(iter(times_us)).target.soc, start)
    after = fit({each: times_us[each] for each in times_us if each not in held_out}, before)
    errors = (float(np.median(np.abs(_ratios(held_out, profile) - 1))) for profile in (before, after))
    return Calibration(after, len(times_us) - len(held_out), len(held_out), *errors)


def _measured_times_us(db: Path | str) -> dict[Simulation, float]:
    """Of the latest trial of each config, where it succeeded and the kernel has not changed since."""
    with Store(db, read_only=True) as store:
        latest = {(trial.problem, trial.target, trial.config): trial for trial in store.all_trials(DEVICE)}
    fingerprints = {name: family.fingerprint for name, family in families().items() if not family.needs_device}
    timed = [
        (key, trial.measurement.latency_us)
        for key, trial in latest.items()
        if trial.measurement.latency_us and trial.provenance.kernel == fingerprints.get(trial.config.family)
    ]
    times_us = {}
    for key, latency_us in random.Random(0).sample(timed, min(len(timed), MOST_TRIALS)):
        with suppress(Unsupported, IllegalConfig):
            times_us[Simulation(*key)] = latency_us
    return times_us
