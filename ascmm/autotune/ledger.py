"""What is known of one shape's configs under today's toolchain."""

import logging
from collections.abc import Mapping, Sequence

from ascmm.autotune.promotion import latency_us
from ascmm.db.store import Store
from ascmm.records import Config, Measurement, Problem, Provenance, Target, Trial
from ascmm.search_spaces import legal_or_none

log = logging.getLogger(__name__)


class Ledger:
    """A config's latest trial counts, but one that was ever wrong stays so. Stale trials do not count."""

    def __init__(self, store: Store, problem: Problem, target: Target, provenances: Mapping[str, Provenance]) -> None:
        self.problem, self.target = problem, target
        self.results: dict[Config, Measurement] = {}
        self._store, self._provenances = store, provenances
        for trial in store.trials(problem, target):
            config = trial.config
            current = trial.provenance == provenances.get(config.family)
            wrong = config in self.results and self.results[config].status == "wrong"
            if current and not wrong and legal_or_none(problem, target, config) == config:
                self.results[config] = trial.measurement
        self._inherited = len(self.results)

    @property
    def new_trials(self) -> int:
        return len(self.results) - self._inherited

    def record(self, configs: Sequence[Config], measurements: Sequence[Measurement]) -> None:
        results = dict(zip(configs, measurements, strict=True))
        self._store.add_trials(
            Trial(self.problem, self.target, config, self._provenances[config.family], measurement)
            for config, measurement in results.items()
        )
        self.results |= results
        for config, result in results.items():
            if result.status != "ok":  # or a family that never works would lose unnoticed
                log.warning("%s: a %s trial failed, %s: %s", self.problem, config.family, result.status, result.reason)

    def ranking(self) -> list[Config]:
        """The configs that work, fastest first."""
        working = (config for config, result in self.results.items() if result.status == "ok")
        return sorted(working, key=lambda config: latency_us(self.results[config]))

    def latency_us(self, config: Config) -> float | None:
        return self.results[config].latency_us if config in self.results else None
