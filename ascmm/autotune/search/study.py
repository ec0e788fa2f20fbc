"""One search: an in-memory Optuna study, driven by ask and tell."""

from collections.abc import Iterable

import optuna
from optuna.distributions import IntDistribution
from optuna.trial import TrialState

from ascmm.autotune.search.samplers import SAMPLERS, Candidates, History

optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce every study


class Search:
    """Proposes rows of `candidates`, each at most once, starting with those of `first`.

    >>> search = Search(candidates, "gap", seed=0)
    >>> for row in search.ask():
    ...     search.tell(row, time_of(row))
    """

    def __init__(self, candidates: Candidates, sampler: str, seed: int, first: Iterable[int] = ()) -> None:
        self._sampler = SAMPLERS[sampler](candidates, seed)
        self._study = optuna.create_study(sampler=self._sampler)
        self._space = {"row": IntDistribution(0, len(candidates) - 1)}
        self._first = list(dict.fromkeys(first))
        self._untried = set(range(len(candidates)))
        self._running: dict[int, optuna.Trial] = {}

    def ask(self, count: int = 1) -> list[int]:
        """Up to `count` rows to measure; none when all are tried or nothing is left to gain."""
        if self._sampler.nothing_to_gain(History.of(self._study)):
            return []
        rows = []
        for _ in range(min(count, len(self._untried))):
            rows.append(self._start(next((row for row in self._first if row in self._untried), None)))
        return rows

    def tell(self, row: int, latency_us: float | None) -> None:
        """Report a latency, or None for a failure. A row that was not asked for is an earlier result."""
        if row not in self._running:
            self._start(row)
        state = TrialState.FAIL if latency_us is None else TrialState.COMPLETE
        self._study.tell(self._running.pop(row), latency_us, state)

    def exclude(self, rows: range) -> None:
        """Propose none of these from now on."""
        self._untried.difference_update(rows)
        self._sampler.excluded[rows] = True

    def _start(self, row: int | None) -> int:
        if row is not None:
            self._study.enqueue_trial({"row": row})
        trial = self._study.ask(dict(self._space))
        self._running[trial.params["row"]] = trial
        self._untried.remove(trial.params["row"])
        return trial.params["row"]
