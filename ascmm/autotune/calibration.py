"""Fits the simulator to the `npu` trials of a database."""

import random
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ascmm.autotune.fitting import Model, Observation, fit, folds
from ascmm.backends.sim import Simulation
from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.hardware import SHIPPED_PROFILE, Profile
from ascmm.records import Trial
from ascmm.search_spaces import IllegalConfig, families
from ascmm.simulator import Unsupported
from ascmm.traits import DEVICE

FEWEST_TRIALS = 8
MOST_TRIALS = 400  # more would slow the fit and hardly move it
FOLDS = 4  # one is left out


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
    before = Model(start)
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
