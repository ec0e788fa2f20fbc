"""The contests of one run, from the most urgent shape down, until all are done or the time is."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ascmm.autotune.contest import OUT_OF_TIME, Contest, RunContext, Verdict
from ascmm.autotune.outcome import Outcome, Tuned, Untuned
from ascmm.autotune.plan import Job, Standings, rounds, waves, why_skipped
from ascmm.autotune.pool import DevicePool
from ascmm.autotune.settings import Settings
from ascmm.autotune.site import Site
from ascmm.autotune.space import Space
from ascmm.autotune.worker import Halted, StopSignal
from ascmm.db.reader import read_winners
from ascmm.db.store import Store

log = logging.getLogger(__name__)

Progress = Callable[[int, int, str], None]  # contests ended, contests in this round, a line about the last


def log_progress(ended: int, total: int, line: str) -> None:
    log.info("[%d/%d] %s", ended, total, line)


class Campaign:
    """Making one reads the database, if there is one, and changes nothing."""

    def __init__(self, jobs: Sequence[Job], db: Path, site: Site, settings: Settings, trials: int) -> None:
        self._jobs, self._db, self._site, self._settings, self._trials = jobs, db, site, settings, trials
        self._standings = Standings(read_winners(db) if db.exists() else [], site.host, settings)
        self._untuned = {job: Untuned(job, why) for job in jobs if (why := why_skipped(job, settings))}
        self._new_trials: Counter[Job] = Counter()

    def dry_run(self) -> Outcome:
        """What `run` would do."""
        outcome = Outcome(self._site.host.backend, self._site.host.soc)
        for job in self._open_jobs(self._trials):
            narrowed = self._settings.knob_values
            if narrowed and not (space := Space(*job.key, self._settings)).has_choices:
                self._untuned[job] = Untuned(job, space.why_empty())
            else:
                outcome.to_tune.append(Untuned(job, self._standings.state(job)))
        waiting = {each.job for each in outcome.to_tune}
        return self._fill(outcome, [job for job in self._jobs if job not in waiting])

    def run(self, deadline: float, progress: Progress) -> Outcome:
        # Past the deadline, the contests in flight have one trial's timeout to name a winner.
        stop = StopSignal(deadline + self._site.timeout_s)
        devices = self._site.devices(stop, len(self._open_jobs(self._trials)))
        # The devices open first, so that a broken host leaves no new file.
        with suppress(Halted), DevicePool(devices, stop) as pool, Store(self._db) as store:
            self._list_shapes(store)
            context = RunContext(store, self._site.host, self._settings, deadline)
            try:
                for trials in rounds(self._trials, timed=deadline < math.inf):
                    self._hold_round(context, pool, trials, progress)
            finally:
                pool.halt()  # its threads write to the store
        return self._fill(Outcome(self._site.host.backend, self._site.host.soc), self._jobs)

    def _open_jobs(self, trials: int) -> list[Job]:
        jobs = (job for job in self._jobs if job not in self._untuned)
        unfinished = (job for job in jobs if not self._standings.is_done(job, trials))
        return sorted(unfinished, key=self._standings.urgency, reverse=True)

    def _list_shapes(self, store: Store) -> None:
        store.begin_run("tune")
        for target in dict.fromkeys(job.target for job in self._jobs):
            tunable = (job for job in self._jobs if job.target == target and job not in self._untuned)
            store.add_shapes([job.shape for job in tunable], target)

    def _hold_round(self, context: RunContext, pool: DevicePool, trials: int, progress: Progress) -> None:
        jobs, winners, ended = self._open_jobs(trials), self._standings.winners, 0
        for wave in waves(jobs):
            if time.monotonic() > context.deadline:
                return
            donors = [each for _, each in sorted(winners.items()) if each.target.backend == context.host.backend]
            contests = {job: Contest(context, job, trials, winners.get(job.key), donors) for job in wave}
            try:
                for verdict in pool.run([contest.run for contest in contests.values()]):
                    if verdict.reason != OUT_OF_TIME:
                        self._note(verdict)
                        progress(ended := ended + 1, len(jobs), _summary(verdict))
            finally:
                self._new_trials.update({job: contest.new_trials for job, contest in contests.items()})

    def _note(self, verdict: Verdict) -> None:
        if verdict.winner:
            self._standings.winners[verdict.job.key] = verdict.winner
        else:
            self._untuned[verdict.job] = Untuned(verdict.job, verdict.reason, verdict.failed)

    def _fill(self, outcome: Outcome, jobs: Sequence[Job]) -> Outcome:
        for job in jobs:
            if job not in self._untuned and (winner := self._standings.current(job)):
                outcome.results.append(Tuned(job.shape, winner, self._new_trials[job]))
            else:
                outcome.skipped.append(self._untuned.get(job, Untuned(job, OUT_OF_TIME)))
        return outcome


def _summary(verdict: Verdict) -> str:
    if not (winner := verdict.winner):
        return f"{verdict.job}: no winner"
    kind = "simulated" if winner.target.simulated else "measured"
    return f"{verdict.job}: {winner.config.family}, {winner.latency_us:.1f} us {kind}"
