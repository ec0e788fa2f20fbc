"""Whether stored winners still hold: timed again, or set beside those of an older database."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist

from ascmm.autotune.promotion import FINAL_SAMPLES, SIGNIFICANCE, latency_us, spread_us
from ascmm.autotune.workers import open_pool
from ascmm.autotune.workers.host import Host, WorkerOptions
from ascmm.backends import Backend
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.records import VENDOR, Measurement, Trial, Winner
from ascmm.search_spaces import IllegalConfig, legal_or_none, resolve

log = logging.getLogger(__name__)

TOLERANCE = 0.05
LOOKS = 3  # a slowdown must show in each, since a busy neighbour can slow a whole profile
MEDIAN_ERROR = 0.93 / math.sqrt(FINAL_SAMPLES)  # of normal samples, in interquartile ranges


@dataclass(frozen=True)
class Finding:
    """How a winner fares now: `ok`, `slower`, the status of a failed trial, or `unchecked` if its check did not end."""

    winner: Winner
    status: str
    latency_us: float | None = None
    reason: str = ""
    measurement: Measurement | None = None  # the run that showed a regression, or whose check was cut short

    @classmethod
    def failed(cls, winner: Winner, measurement: Measurement) -> "Finding":
        return cls(winner, measurement.status, reason=measurement.reason, measurement=measurement)

    @property
    def regressed(self) -> bool:
        return self.status not in ("ok", "unchecked")


@dataclass(frozen=True)
class SlowdownTest:
    """Calls a time slower if it is so by `tolerance`, and by more than noise explains in `shapes` tries."""

    shapes: int
    tolerance: float = TOLERANCE

    def compare(self, winner: Winner, now_us: float, now_spread_us: float) -> Finding:
        error_us = MEDIAN_ERROR * math.hypot(winner.spread_us, now_spread_us)
        noise_us = error_us * NormalDist().inv_cdf(1 - SIGNIFICANCE / self.shapes)
        slower = now_us - winner.latency_us > max(winner.latency_us * self.tolerance, noise_us)
        return Finding(winner, "slower" if slower else "ok", now_us)

    def retime(self, winner: Winner, device: Backend) -> Finding:
        problem, target = winner.timed_problem, winner.target
        try:
            config = resolve(problem, target, winner.config)
        except IllegalConfig as error:
            return Finding.failed(winner, Measurement("illegal", reason=str(error)))
        except InputError as error:  # its plugin is not loaded
            return Finding(winner, "unchecked", reason=str(error))
        for _ in range(LOOKS):
            (now,) = device.measure(problem, target, [config], samples=FINAL_SAMPLES)
            if now.status == "ok" and not now.checked:
                now = device.check(problem, target, config)
            if now.status == "not run":
                return Finding(winner, "unchecked", reason=now.reason)
            if now.is_unfinished:
                return Finding(winner, "unchecked", now.latency_us, now.reason, now)
            if now.status != "ok":
                return Finding.failed(winner, now)
            finding = self.compare(winner, latency_us(now), spread_us(now.samples_us))
            if not finding.regressed:
                return replace(finding, reason=now.reason)
            if len(now.samples_us) < 2:
                break
        return replace(finding, measurement=now)


def check_winners(
    db: Path, options: WorkerOptions, tolerance: float = TOLERANCE, *, reopen: bool = False
) -> list[Finding]:
    """Check and time the winners of one back end again, stale ones too. Only `reopen` writes to the file."""
    winners = _winners(db)
    backends = {winner.target.backend for winner in winners}
    if options.backend == "auto" and len(backends) == 1:
        options = replace(options, backend=backends.pop())
    with open_pool(options) as pool:
        backend, soc = pool.host.backend, pool.host.soc
        socs = {each.target.soc for each in winners if each.target.backend == backend}
        socs &= {soc} if options.soc or not pool.host.traits.simulated else socs  # a simulator can be any chip
        if not socs:
            raise InputError(f"{db}: no winner is of {soc} on the {backend} back end")
        mine = [each for each in winners if each.target.backend == backend and each.target.soc in socs]
        if len(mine) < len(winners):
            log.info("Leaving out %d winners of other back ends or chips.", len(winners) - len(mine))
        test = SlowdownTest(len(mine), tolerance)
        with pool.started(len(mine)):
            log.info("Checking %d winners.", len(mine))
            findings = [finding for _, finding in pool.run(test.retime, mine)]
    findings.sort(key=lambda finding: (finding.winner.target, finding.winner.problem))
    if reopen:
        _reopen(db, findings, pool.host)
    return findings


def compare_databases(db: Path, old: Path, tolerance: float = TOLERANCE) -> list[Finding]:
    """Each winner of `old`, beside the time of the one that `db` has for the same problem and target."""
    now, before = {(each.timed_problem, each.target): each for each in _winners(db)}, _winners(old)
    if not any((each.timed_problem, each.target) in now for each in before):
        raise InputError(f"{db} and {old} have no shape on the same target, so there is nothing to compare")
    test = SlowdownTest(len(before), tolerance)
    return [
        test.compare(winner, successor.latency_us, successor.spread_us)
        if (successor := now.get((winner.timed_problem, winner.target)))
        else Finding(winner, "unchecked", reason=f"{db} has no winner for it")
        for winner in before
    ]


def _winners(db: Path) -> list[Winner]:
    if not (winners := read_winners(db)):
        raise InputError(f"{db}: there is no winner in it yet")
    return sorted(winners, key=lambda winner: (winner.target, winner.problem))


def _reopen(db: Path, findings: Sequence[Finding], host: Host) -> None:
    """Store each regression as a trial, withdraw the winners that did not pass, and reopen their shapes."""
    with Store(db, create=False) as store:
        store.begin_run("check")
        for finding in findings:
            if not finding.measurement:
                continue
            winner = finding.winner
            provenance = replace(host.provenances[winner.config.family], live_rows=winner.provenance.live_rows)
            if finding.status == "slower":
                # One that is no longer faster than its rival is not launched until both are timed again.
                has_lost = winner.config != VENDOR and (finding.latency_us or 0) >= (winner.vendor_us or math.inf)
                store.set_winner(replace(winner, search="", vendor_us=None if has_lost else winner.vendor_us))
            else:
                store.drop_winner(winner.problem, winner.target)
            config = legal_or_none(winner.problem, winner.target, winner.config) or winner.config  # as it was run
            store.add_trials([Trial(winner.problem, winner.target, config, provenance, finding.measurement)])
