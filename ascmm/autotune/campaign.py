"""The contests of one run, from the most urgent shape down, until all are done or the time is."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ascmm.autotune.contest import OUT_OF_TIME, Contest, RunContext, Verdict
from ascmm.autotune.outcome import Outcome, Tuned, Untuned
from ascmm.autotune.plan import Case, Standings, rounds, waves, why_skipped
from ascmm.autotune.pool import DevicePool
from ascmm.autotune.settings import Settings
from ascmm.autotune.site import Site
from ascmm.autotune.space import Space
from ascmm.autotune.worker import Halted, StopSignal
from ascmm.db.failures import RETRY, has_failures
from ascmm.db.reader import read_winners
from ascmm.db.store import Store

log = logging.getLogger(__name__)

Progress = Callable[[int, int, str], None]  # contests ended, contests in this round, a line about the last


def log_progress(ended: int, total: int, line: str) -> None:
    log.info("[%d/%d] %s", ended, total, line)


class Campaign:
    """Making one reads the database, if there is one, and changes nothing."""

    def __init__(self, cases: Sequence[Case], db: Path, site: Site, settings: Settings, trials: int) -> None:
        self._cases, self._db, self._site, self._settings, self._trials = cases, db, site, settings, trials
        self._standings = Standings(read_winners(db) if db.exists() else [], site.host, settings)
        self._untuned = {case: Untuned(case, why) for case in cases if (why := why_skipped(case, settings))}
        self._new_trials: Counter[Case] = Counter()
        self._to_retry: set[Case] = set()
        if settings.retry_failed and db.exists():
            with Store(db, read_only=True) as store:
                self._to_retry = {case for case in cases if has_failures(store, *case.key)}

    def dry_run(self) -> Outcome:
        """What `run` would do."""
        outcome = Outcome(self._site.host.backend, self._site.host.soc)
        for case in self._open_cases(self._trials):
            narrowed = self._settings.knob_values
            if narrowed and not (space := Space(*case.key, self._settings)).has_choices:
                self._untuned[case] = Untuned(case, space.why_empty())
            else:
                outcome.to_tune.append(Untuned(case, self._standings.state(case)))
        waiting = {each.case for each in outcome.to_tune}
        return self._fill(outcome, [case for case in self._cases if case not in waiting])

    def run(self, deadline: float, progress: Progress) -> Outcome:
        # Past the deadline, the contests in flight have one trial's timeout to name a winner.
        stop = StopSignal(deadline + self._site.timeout_s)
        devices = self._site.devices(stop, len(self._open_cases(self._trials)))
        # The devices open first, so that a broken host leaves no new file.
        with suppress(Halted), DevicePool(devices, stop) as pool, Store(self._db) as store:
            self._list_shapes(store)
            context = RunContext(store, self._site.host, self._settings, deadline)
            try:
                for trials in rounds(self._trials, timed=deadline < math.inf):
                    self._hold_round(context, pool, trials, progress)
            finally:
                pool.halt()  # its threads write to the store
        return self._fill(Outcome(self._site.host.backend, self._site.host.soc), self._cases)

    def _open_cases(self, trials: int) -> list[Case]:
        cases = (case for case in self._cases if case not in self._untuned)
        unfinished = (case for case in cases if case in self._to_retry or not self._standings.is_done(case, trials))
        return sorted(unfinished, key=self._standings.urgency, reverse=True)

    def _list_shapes(self, store: Store) -> None:
        store.begin_run(RETRY if self._settings.retry_failed else "tune")
        for target in dict.fromkeys(case.target for case in self._cases):
            tunable = (case for case in self._cases if case.target == target and case not in self._untuned)
            store.add_shapes([case.shape for case in tunable], target)

    def _hold_round(self, context: RunContext, pool: DevicePool, trials: int, progress: Progress) -> None:
        cases, winners, ended = self._open_cases(trials), self._standings.winners, 0
        for wave in waves(cases):
            if time.monotonic() > context.deadline:
                return
            donors = [each for _, each in sorted(winners.items()) if each.target.backend == context.host.backend]
            contests = {case: Contest(context, case, trials, winners.get(case.key), donors) for case in wave}
            try:
                tasks = [partial(each.run, retry=case in self._to_retry) for case, each in contests.items()]
                for verdict in pool.run(tasks):
                    if verdict.reason != OUT_OF_TIME:
                        self._note(verdict)
                        progress(ended := ended + 1, len(cases), _summary(verdict))
            finally:
                self._new_trials.update({case: contest.new_trials for case, contest in contests.items()})

    def _note(self, verdict: Verdict) -> None:
        self._to_retry.discard(verdict.case)
        if verdict.winner:
            self._standings.winners[verdict.case.key] = verdict.winner
        else:
            self._untuned[verdict.case] = Untuned(verdict.case, verdict.reason, verdict.failed)

    def _fill(self, outcome: Outcome, cases: Sequence[Case]) -> Outcome:
        for case in cases:
            if case not in self._untuned and (winner := self._standings.current(case)):
                outcome.results.append(Tuned(case.shape, winner, self._new_trials[case]))
            else:
                untuned = self._untuned.get(case, Untuned(case, OUT_OF_TIME))
                outcome.skipped.append(replace(untuned, new_trials=self._new_trials[case]))
        return outcome


def _summary(verdict: Verdict) -> str:
    if not (winner := verdict.winner):
        return f"{verdict.case}: no winner"
    kind = "simulated" if winner.target.simulated else "measured"
    return f"{verdict.case}: {winner.config.family}, {winner.latency_us:.1f} us {kind}"
