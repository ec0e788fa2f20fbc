"""The fit to published timings, which were taken in many ways, and may not say which tiling ran."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from math import log

import numpy as np
import pandas as pd

from ascmm.autotune.calibration import Point, improve, settle
from ascmm.backends.sim import Simulation
from ascmm.hardware import Profile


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


def fit(observations: Sequence[Observation], start: FittedModel, *, names: Iterable[str] = ()) -> FittedModel:
    """With `names`, those constants alone."""
    fitter = Fitter(start, names)
    return fitter.model_at(settle(partial(fitter.solve, observations), fitter.origin))


def error_summary(table: pd.DataFrame, by: str | list[str], column: str = "predicted_us") -> str:
    """The absolute error of each group of rows, and its bias, in percent of `measured_us`."""
    table = table.assign(error=100 * (table[column] / table.measured_us - 1), size=lambda rows: rows.error.abs())
    summary = table.groupby(by).agg(
        rows=(column, "size"),
        predicted=(column, "count"),
        median=("size", "median"),
        p90=("size", lambda size: size.quantile(0.9)),
        worst=("size", "max"),
        bias=("error", "median"),
    )
    return summary.round(1).to_string()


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

        return improve(errors, point, weights)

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
