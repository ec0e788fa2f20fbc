"""The search of one shape: an Optuna study, and the samplers that it can have.

A study has one parameter, the row of a listed candidate, so that no proposal is illegal or a repeat.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState
from scipy.special import ndtr

from ascmm.autotune.search.space import Candidates
from ascmm.autotune.search.surrogate import Surrogate

RANDOM_STARTS = 4  # without a prior, the trials before there is anything to learn from
LEAST_DOUBT = 0.3  # a prior that has been right so far may still be this far off elsewhere
# These trials favour configs unlike those so far. They come early enough that a budget of 16 can use what they find.
EXPLORING_TRIALS, EXPLORING_BOLDNESS = range(3, 11), 3
STOPPING_DOUBT = 0.05
LEAST_PATIENCE = 16  # trials without a gain before a search may stop early
NEGLIGIBLE_GAIN = 1e-4

optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce every study


class History(NamedTuple):
    """The rows proposed so far, and the latencies of those that have ended: NaN for a failure."""

    rows: list[int]
    latencies_us: list[float]

    @classmethod
    def of(cls, study: optuna.Study) -> "History":
        trials = [trial for trial in study.get_trials(deepcopy=False) if trial.params]
        ended = [trial.value or np.nan for trial in trials if trial.state.is_finished()]
        return cls([trial.params["row"] for trial in trials], ended)


class CandidateSampler(optuna.samplers.RandomSampler):
    """Proposes the open candidate with the highest score. Unless a subclass scores them, it picks at random."""

    def __init__(self, candidates: Candidates, seed: int) -> None:
        super().__init__(seed)
        self.candidates, self.random = candidates, np.random.default_rng(seed)
        self.prior_us = np.ones(len(candidates)) if candidates.prior_us is None else candidates.prior_us
        self.is_open = np.ones(len(candidates), bool)  # neither tried nor excluded

    def scores(self, history: History) -> np.ndarray:
        return np.zeros(len(self.candidates))

    def nothing_to_gain(self, history: History) -> bool:
        return False

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> int:
        scores = np.where(self.is_open, self.scores(History.of(study)), -np.inf)
        return int(self.random.choice(np.flatnonzero(scores == scores.max())))


class ExhaustiveSampler(CandidateSampler):
    """Everything, in the order of the prior."""

    def scores(self, history: History) -> np.ndarray:
        return -self.prior_us


class TpeSampler(CandidateSampler):
    """Optuna's TPE over ordered knobs, each proposal moved to the nearest untried candidate."""

    def __init__(self, candidates: Candidates, seed: int) -> None:
        super().__init__(candidates, seed)
        self._ranks = _ranks(candidates.knobs)
        self._highest = self._ranks.max(axis=0)
        self._space: dict[str, BaseDistribution] = {
            f"knob_{index}": IntDistribution(0, int(highest)) for index, highest in enumerate(self._highest)
        }
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        self._learnt = 0

    def scores(self, history: History) -> np.ndarray:
        for row, latency_us in list(zip(history.rows, history.latencies_us, strict=False))[self._learnt :]:
            knobs = dict(zip(self._space, self._ranks[row].tolist(), strict=True))
            value = np.inf if np.isnan(latency_us) else latency_us
            self._study.add_trial(optuna.create_trial(params=knobs, distributions=self._space, value=value))
            self._learnt += 1
        proposal = self._study.ask(self._space)
        self._study.tell(proposal, state=optuna.trial.TrialState.FAIL)  # only where it lands is measured
        wanted = np.array([proposal.params[name] for name in self._space])
        return -np.square((self._ranks - wanted) / self._highest).sum(axis=1)


class GapSampler(CandidateSampler):
    """Learns the gap between the prior and the measurements, and proposes by expected improvement."""

    def __init__(self, candidates: Candidates, seed: int) -> None:
        super().__init__(candidates, seed)
        ranks = _ranks(np.hstack([each for each in (candidates.knobs, candidates.schedules) if each is not None]))
        self._surrogate = Surrogate(ranks / ranks.max(axis=0))

    def scores(self, history: History) -> np.ndarray:
        timed = np.isfinite(history.latencies_us).sum()
        if self.candidates.prior_us is None:
            return -self.prior_us if timed < RANDOM_STARTS else self._expected_gain(history, LEAST_DOUBT)
        if not timed or self.prior_us[history.rows].min() > self.prior_us[self.is_open].min():
            return -self.prior_us
        boldness = EXPLORING_BOLDNESS if len(history.rows) in EXPLORING_TRIALS else 1
        return self._expected_gain(history, LEAST_DOUBT, boldness)

    def nothing_to_gain(self, history: History) -> bool:
        """Whether the last half of the trials found no gain, and the model expects none."""
        patience = max(LEAST_PATIENCE, len(history.latencies_us) // 2)
        earlier, recent = history.latencies_us[:-patience], history.latencies_us[-patience:]
        best_us = min(filter(np.isfinite, earlier), default=None)
        if best_us is None or any(latency_us < best_us * (1 - NEGLIGIBLE_GAIN) for latency_us in recent):
            return False
        return np.delete(self._expected_gain(history, STOPPING_DOUBT), history.rows).max(initial=0) < NEGLIGIBLE_GAIN

    def _expected_gain(self, history: History, least_doubt: float, boldness: float = 1) -> np.ndarray:
        """By what part of the best time so far each candidate is expected to improve on it."""
        for row in history.rows[len(self._surrogate.observed) :]:
            self._surrogate.observe(row)
        latencies_us = np.array(history.latencies_us)
        ended = history.rows[: len(latencies_us)]
        best_us = np.nanmin(latencies_us)
        prior_us = self.prior_us * np.nanmedian(latencies_us / self.prior_us[ended])
        expected = _merit(best_us / prior_us).astype(np.float32)
        measured = _merit(best_us / np.nan_to_num(latencies_us, nan=np.nanmax(latencies_us)))
        gap, doubt = self._surrogate.predict(measured - expected[ended], least_doubt)
        doubt *= boldness
        lead = (expected + gap) / doubt
        return doubt * (lead * ndtr(lead) + np.exp(-lead * lead / 2) / np.sqrt(2 * np.pi))


def _ranks(table: np.ndarray) -> np.ndarray:
    """Each value's place among those of its column, without the columns that have only one."""
    varying = np.ascontiguousarray(table.T[(table != table[:1]).any(axis=0)])
    return np.array([np.unique(column).searchsorted(column) for column in varying]).reshape(-1, len(table)).T


def _merit(speed_up: np.ndarray) -> np.ndarray:
    """The relative gain over the best time. It levels off for slow configs, whose exact times do not matter."""
    return np.where(speed_up < 1, (speed_up * speed_up - 1) / 2, np.log(speed_up))


SAMPLERS: dict[str, type[CandidateSampler]] = {
    "gap": GapSampler,
    "tpe": TpeSampler,
    "random": CandidateSampler,
    "exhaustive": ExhaustiveSampler,
}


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
        self._running: dict[int, optuna.Trial] = {}

    def ask(self, count: int = 1) -> list[int]:
        """Up to `count` rows to measure; none when all are tried or nothing is left to gain."""
        if self._sampler.nothing_to_gain(History.of(self._study)):
            return []
        is_open = self._sampler.is_open
        first = (row for row in self._first if is_open[row])
        return [self._start(next(first, None)) for _ in range(min(count, is_open.sum()))]

    def tell(self, row: int, latency_us: float | None) -> None:
        """Report a latency, or None for a failure. A row that was not asked for is an earlier result."""
        if row not in self._running:
            self._start(row)
        state = TrialState.FAIL if latency_us is None else TrialState.COMPLETE
        self._study.tell(self._running.pop(row), latency_us, state)

    def exclude(self, rows: range) -> None:
        """Propose none of these from now on."""
        self._sampler.is_open[rows] = False

    def _start(self, row: int | None) -> int:
        if row is not None:
            self._study.enqueue_trial({"row": row})
        trial = self._study.ask(dict(self._space))
        self._running[trial.params["row"]] = trial
        self._sampler.is_open[trial.params["row"]] = False
        return trial.params["row"]
