"""Fits the simulator's timing constants to measured times, such as the `npu` trials of a database."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy.optimize import approx_fprime, least_squares

from ascmm.backends.sim import Simulation
from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.hardware import SHIPPED_PROFILE, Profile, profile_for
from ascmm.records import AnyProblem, Problem, Trial
from ascmm.search_spaces import IllegalConfig, families
from ascmm.simulator import Unsupported
from ascmm.traits import DEVICE

TYPICAL_ERROR = 0.15  # in log time; a row that is further off counts for less
PULL = 0.3  # towards the starting value, which holds a constant that the data says nothing about
STEP = 0.03  # of the finite differences; times move in whole ticks

FEWEST_TRIALS = 8
MOST_TRIALS = 400  # more would slow the fit and hardly move it
FOLDS = 4  # one is left out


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


def fit(observations: Sequence[Observation], start: Model, *, steps: int = 8, names: Iterable[str] = ()) -> Model:
    """Least squares on log times and log constants, with a loss that forgives outliers. With `names`, those alone."""
    constants = {name: getattr(start.profile, name) for name in names} or asdict(start.profile)

    def model_at(point: np.ndarray) -> Model:
        values = (np.exp(point) * [*constants.values(), *start.offsets_us.values()]).tolist()
        profile = replace(start.profile, **dict(zip(constants, values, strict=False)))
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


def folds(problems: Sequence[AnyProblem], count: int) -> list[int]:
    """A fold for each problem. Those of equal sizes share theirs, so no shape helps to predict itself."""
    shapes = [(each.m, each.n, each.k) if isinstance(each, Problem) else (0, each.sizes) for each in problems]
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
    before = Model(profile_for(observations[0].simulations[0].target.soc, start))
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
