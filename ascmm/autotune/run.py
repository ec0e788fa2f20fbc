"""A run over many shapes: from the most urgent down, until all are done or the time is up."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ascmm.autotune.batches import run_all
from ascmm.autotune.outcome import OUT_OF_TIME, Case, Outcome, Tuned, Untuned
from ascmm.autotune.planning import Plan
from ascmm.autotune.progress import Countdown, Progress, estimate
from ascmm.autotune.search.space import Space
from ascmm.autotune.settings import MOST_TRIALS, Settings
from ascmm.autotune.shape import ShapeTuner
from ascmm.autotune.workers.pool import DevicePool
from ascmm.autotune.workers.process import Halted
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.db.verdicts import RETRY
from ascmm.operations import roofline_us
from ascmm.problems import Listing
from ascmm.records import Winner
from ascmm.report.results import run_sections

FIRST_ROUND_TRIALS = 16


class Run:
    """Making one reads the database, if there is one, and changes nothing."""

    def __init__(
        self, cases: Sequence[Case], listings: list[Listing], db: Path, pool: DevicePool, settings: Settings
    ) -> None:
        self._cases, self._listings, self._db, self._pool, self._settings = cases, listings, db, pool, settings
        self._stored = {(each.problem, each.target): each for each in (read_winners(db) if db.exists() else [])}
        self._untuned = {case: Untuned(case, why) for case in cases if (why := settings.why_skipped(*case.key))}
        self._winners = {  # those that still hold
            case: winner
            for case in cases
            if (winner := self._stored.get(case.key)) and settings.is_current(winner, case.timed_problem)
        }
        self._new_trials: Counter[Case] = Counter()
        self._to_retry: set[Case] = set()
        if settings.retry_failed and db.exists():
            with Store(db, read_only=True) as store:
                self._to_retry = {case for case in cases if store.failures(*case.key)}

    def dry_run(self) -> Outcome:
        """What `run` would do."""
        settings = self._settings
        for case in self._open_cases(settings) if settings.knob_values else ():
            if why := Space(case.timed_problem, case.target, settings).why_empty():
                self._untuned[case] = Untuned(case, why)
        trials = self._trials_left(self._plan(settings))
        states = {case: "stale" if case.key in self._stored else "new" for case in trials}
        to_tune = [Untuned(case, "unfinished" if case in self._winners else state) for case, state in states.items()]
        planned = estimate(trials, len(self._pool.devices_for(len(trials)))) if settings.trials < MOST_TRIALS else None
        return replace(self._outcome([c for c in self._cases if c not in trials]), to_tune=to_tune, estimate=planned)

    def run(self, progress: Progress) -> Outcome:
        """Past the deadline, shapes in flight have one trial's timeout to finish."""
        self._pool.stop.at = self._settings.deadline + self._pool.host.timeout_s
        # The devices open first, so that a broken host leaves no new file.
        with suppress(Halted), self._pool.started(len(self._open_cases(self._settings))), Store(self._db) as store:
            store.begin_run(RETRY if self._settings.retry_failed else "tune")
            self._store_listings(store)
            try:
                for settings in _rounds(self._settings):
                    self._run_round(store, settings, progress)
            finally:
                self._pool.halt()  # its threads write to the store
        return self._outcome(self._cases)

    def _store_listings(self, store: Store) -> None:
        reasons = {case.key: each.reason for case, each in self._untuned.items()}
        for target in dict.fromkeys(case.target for case in self._cases):
            by_reason = defaultdict(list)
            for shape, skipped, _ in self._listings:
                by_reason[skipped or reasons.get((shape.problem, target), "")].append(shape)
            for reason, shapes in by_reason.items():
                store.add_shapes(shapes, target, skipped=reason)

    def _run_round(self, store: Store, settings: Settings, progress: Progress) -> None:
        plan = self._plan(settings)
        countdown = Countdown(self._trials_left(plan), settings.deadline, progress)
        for wave in plan.waves():
            if settings.is_late:
                return
            stored = {
                key: each for key, each in sorted(self._stored.items()) if key[1].backend == self._pool.host.backend
            }
            tuners = [
                ShapeTuner(store, settings, case, stored, lead, retry=case in self._to_retry)
                for case, lead in wave.items()
            ]
            self._to_retry -= wave.keys()
            try:
                for tuner, result in run_all(tuners, self._pool):
                    countdown.end(tuner.case, result)
            finally:
                for tuner in tuners:
                    self._new_trials[tuner.case] += tuner.new_trials
                    if isinstance(tuner.result, Winner):
                        self._winners[tuner.case] = self._stored[tuner.case.key] = tuner.result
                        plan.add(tuner.result)
                    elif tuner.result:
                        self._untuned[tuner.case] = tuner.result

    def _plan(self, settings: Settings) -> Plan:
        listed = (case for case in self._cases if case not in self._untuned)
        return Plan(self._open_cases(settings), listed, self._stored.values(), settings)

    def _trials_left(self, plan: Plan) -> dict[Case, int]:
        """Less those of a search that has ended before, but at least the check of its winner."""
        spent = {case: winner.trials for case, winner in self._winners.items()}
        return {case: max(1, trials - spent.get(case, 0)) for case, trials in plan.trials().items()}

    def _open_cases(self, settings: Settings) -> list[Case]:
        done = {case for case, winner in self._winners.items() if settings.is_final(winner)} - self._to_retry
        return sorted((c for c in self._cases if c not in done and c not in self._untuned), key=self._urgency)

    def _urgency(self, case: Case) -> tuple[int, float]:
        """First what has no current winner, by its time in a forward pass; then by the time left to gain."""
        floor_us = roofline_us(case.timed_problem, case.target)
        if winner := self._winners.get(case):
            return 1, -case.shape.count * (winner.latency_us - floor_us)
        stale = self._stored.get(case.key)
        return 0, -case.shape.count * (stale.latency_us if stale else floor_us)

    def _outcome(self, cases: Sequence[Case]) -> Outcome:
        """It says of each winner what the report says, so that the two always agree."""
        won = {case: self._winners[case] for case in cases if case in self._winners and case not in self._untuned}
        sections = run_sections(self._db, list(won.values()), self._listings)
        reported = {section.target: section.results for section in sections}
        outcome = Outcome(self._pool.host.backend, self._pool.host.soc, listings=self._listings, sections=sections)
        for case in cases:
            if case in won:
                its, trials = reported[case.target][case.shape.problem], self._new_trials[case]
                outcome.results.append(Tuned(case.shape, won[case], trials, its.note, its.service, its.profiled_us))
            else:
                untuned = self._untuned.get(case, Untuned(case, OUT_OF_TIME))
                outcome.skipped.append(replace(untuned, new_trials=self._new_trials[case]))
        return outcome


def _rounds(settings: Settings) -> Iterator[Settings]:
    """Against the clock, every shape gets a few trials before any gets many."""
    trials = FIRST_ROUND_TRIALS
    while settings.deadline < math.inf and trials < settings.trials:
        yield replace(settings, trials=trials)
        trials *= 2
    yield settings
