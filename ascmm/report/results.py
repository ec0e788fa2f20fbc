"""A winner as a reader wants it: beside its name, its count and the ratios that say how good it is."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from statistics import geometric_mean

from sqlalchemy import and_, select

from ascmm import provenance
from ascmm.db import schema
from ascmm.db.rows import row_id
from ascmm.db.store import Store, combined, records_by_id
from ascmm.errors import InputError
from ascmm.operations import roofline_us
from ascmm.records import AnyProblem, Problem, Provenance, Shape, Target, Winner
from ascmm.search_spaces import fingerprint


@dataclass(frozen=True)
class Result:
    winner: Winner
    name: str = ""
    count: int = 1
    stale: bool = False
    slower_us: float | None = None  # its time when `check` last found it slower

    @property
    def over_hand_rule(self) -> float | None:
        return self.winner.baseline_us / self.winner.latency_us if self.winner.baseline_us else None

    @property
    def over_vendor(self) -> float | None:
        return self.winner.vendor_us / self.winner.latency_us if self.winner.vendor_us else None

    @property
    def roofline_us(self) -> float | None:
        """None for an operation that is not loaded."""
        return roofline_us(self.winner.problem, self.winner.target) or None

    @property
    def roofline_share(self) -> float | None:
        return self.roofline_us and self.roofline_us / self.winner.latency_us


@dataclass(frozen=True)
class Saving:
    """The time of some shapes, each as often as its count says, before tuning and after."""

    shapes: int
    before_us: float
    tuned_us: float

    @property
    def saved_us(self) -> float:
        return self.before_us - self.tuned_us

    @property
    def share(self) -> float:
        return self.saved_us / self.before_us


def results_of(winners: Iterable[Winner], shapes: Iterable[Shape] = ()) -> list[Result]:
    """The winners in the order given, named and counted by the shapes."""
    listed = combined(shapes)
    pairs = ((winner, listed.get(winner.problem, Shape(winner.problem))) for winner in winners)
    return [Result(winner, shape.name, shape.count) for winner, shape in pairs]


def stored_results(store: Store) -> list[Result]:
    """Every winner, a target at a time, in the order of its workload."""
    results, is_stale = [], cache(_is_stale)
    for target, winners in groupby(store.winners(), lambda winner: winner.target):
        shapes = store.shapes(target)
        unplaced = {winner.problem: winner for winner in winners}
        listed = [unplaced.pop(shape.problem) for shape in shapes if shape.problem in unplaced]
        slower_us = _slower_times_us(store, target)
        for result in results_of([*listed, *unplaced.values()], shapes):
            winner = result.winner
            stale = is_stale(winner.provenance, target.backend, winner.config.family)
            results.append(replace(result, stale=stale, slower_us=slower_us.get(winner.problem)))
    return results


def saving(results: Iterable[Result], against: str = "baseline_us") -> Saving | None:
    """Against the hand rule, or `vendor_us`. Shapes without that time are left out of both sums."""
    known = [result for result in results if getattr(result.winner, against)]
    before_us = sum(result.count * getattr(result.winner, against) for result in known)
    tuned_us = sum(result.count * result.winner.latency_us for result in known)
    return Saving(len(known), before_us, tuned_us) if before_us else None


def typical(ratios: Iterable[float | None]) -> float | None:
    """The geometric mean of those that are known."""
    known = [ratio for ratio in ratios if ratio]
    return geometric_mean(known) if known else None


def _is_stale(stored: Provenance, backend: str, family: str) -> bool:
    """As far as this machine can tell: reports are also written where there is no CANN, or no plugin."""
    try:
        kernel = fingerprint(family)
    except InputError:
        kernel = stored.kernel
    return provenance.is_stale(stored if provenance.cann_version() else replace(stored, cann=""), backend, kernel)


def _slower_times_us(store: Store, target: Target) -> dict[AnyProblem, float]:
    """The trials that `check --reopen` stored for winners which no tune has decided again."""
    winner, trial, run = schema.winners.c, schema.trials.c, schema.runs.c
    same = (trial[name] == winner[name] for name in ("target_id", "problem_id", "config_id"))
    query = (
        select(winner.problem_id, trial.latency_us)
        .join_from(schema.winners, schema.trials, and_(*same, trial.at_ns > winner.at_ns))
        .join(schema.runs, run.id == trial.run_id)
        .where(winner.target_id == row_id(target), run.command == "check", trial.status == "ok")
        .order_by(trial.at_ns)
    )
    with store.reading() as connection:
        problems = records_by_id(connection, Problem)
        return {problems[problem_id]: latency_us for problem_id, latency_us in connection.execute(query)}
