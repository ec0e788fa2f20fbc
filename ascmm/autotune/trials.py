"""One shape's trials: those that are stored and still count, and those that a run adds."""

import logging
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from ascmm.autotune import promotion
from ascmm.autotune.outcome import Case
from ascmm.backends import Request
from ascmm.db.store import Store
from ascmm.problems import PaddedProblem
from ascmm.records import VENDOR, Config, Measurement, Provenance, Trial
from ascmm.search_spaces import legal_or_none

log = logging.getLogger(__name__)

SEARCH_SAMPLES = 10

T = TypeVar("T")
Steps = Generator[Request, list[Measurement], T]  # yields what it needs timed, and is sent the results


class ShapeTrials:
    """What is known of one shape's configs under today's toolchain.

    A config's latest trial counts, but a wrong one stays so until it passes a retry. Stale trials do not count.
    """

    def __init__(self, store: Store, case: Case, provenances: Mapping[str, Provenance]) -> None:
        self._key = problem, target = case.key
        self.problem, self.target = case.timed_problem, target
        live_rows = str(self.problem.live_rows) if isinstance(self.problem, PaddedProblem) else ""
        self.provenances = {name: replace(each, live_rows=live_rows) for name, each in provenances.items()}
        self.by_config: dict[Config, Measurement] = {}
        self._store = store
        self._new: set[Config] = set()
        for trial in filter(self._counts, trials := store.trials(problem, target)):
            self.by_config[trial.config] = trial.measurement
        wrong = {(each.config, each.provenance): each for each in trials if each.measurement.status == "wrong"}
        for failure in (each for each in store.failures(problem, target) if each.status == "wrong"):
            elsewhere = Trial(*failure[:4], Measurement("wrong", reason="a merged snapshot says so"))
            if self._counts(trial := wrong.get((failure.config, failure.provenance), elsewhere)):
                self.by_config[trial.config] = trial.measurement
        self._inherited = set(self.by_config)

    @property
    def new_trials(self) -> int:
        return len(self._new)

    def failures(self) -> list[Config]:
        return [config for config, result in self.by_config.items() if result.status != "ok"]

    def measure(self, configs: Iterable[Config]) -> Steps[None]:
        """Time those that have no result yet."""
        missing = [config for config in dict.fromkeys(configs) if config not in self.by_config]
        # A simulator gains nothing from a batch, so there each trial is saved before the next begins.
        for batch in filter(None, [[each] for each in missing] if self.target.simulated else [missing]):
            leader_us = next(map(self.latency_us, self.ranking()), None)
            self.record(batch, (yield Request(self.problem, self.target, batch, SEARCH_SAMPLES, leader_us)))

    def record(self, configs: Sequence[Config], measurements: Sequence[Measurement]) -> None:
        """A config that did not run is remembered for this run only."""
        results = dict(zip(configs, measurements, strict=True))
        ran = {config: result for config, result in results.items() if result.status != "not run"}
        self._store.add_trials(
            Trial(*self._key, config, self.provenances[config.family], measurement)
            for config, measurement in ran.items()
        )
        self._new |= (ran.keys() - self._inherited) | (ran.keys() & self.failures())
        self.by_config |= results
        for config, result in results.items():  # said aloud, or a family that never works would lose unnoticed
            if result.status == "not run":
                log.warning("%s: a %s trial did not run: %s", self.problem, config.family, result.reason)
            elif result.status != "ok":
                log.warning("%s: a %s trial failed, %s: %s", self.problem, config.family, result.status, result.reason)
            elif result.reason:
                log.warning("%s: a %s trial was %s", self.problem, config.family, result.reason)

    def not_run(self) -> Counter[str]:
        """By family."""
        return Counter(config.family for config, result in self.by_config.items() if result.status == "not run")

    def ran(self) -> list[Config]:
        return [config for config, result in self.by_config.items() if result.status != "not run"]

    def _counts(self, trial: Trial) -> bool:
        current = trial.provenance == self.provenances.get(trial.config.family)
        # Without a time for the rival no kernel is served, so each run tries a failed one again.
        is_failed_rival = trial.config == VENDOR and trial.measurement.status != "ok"
        legal = current and legal_or_none(self.problem, self.target, trial.config) == trial.config
        return legal and not is_failed_rival

    def ranking(self) -> list[Config]:
        """The configs that work, fastest first."""
        working = (config for config, result in self.by_config.items() if result.status == "ok")
        return sorted(working, key=lambda config: promotion.latency_us(self.by_config[config]))

    def latency_us(self, config: Config) -> float | None:
        return self.by_config[config].latency_us if config in self.by_config else None
