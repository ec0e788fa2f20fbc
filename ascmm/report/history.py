"""What a target's history tells: what the last run changed, and how the search went."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

import pandas as pd
from sqlalchemy import Connection, Row, select

from ascmm.db import schema
from ascmm.db.merging import winners_from_history
from ascmm.db.rows import parse_config, row_id
from ascmm.db.store import Store, records_by_id
from ascmm.hardware import Target
from ascmm.records import AnyProblem, Config, Problem, Provenance, Winner
from ascmm.report.explaining import Failure, group_failures

LEAST_CHANGE = 0.02  # a smaller change in a winner's time is not shown
KINDS = ("dropped", "replaced", "timed again", "new")  # in the order that they deserve attention


@dataclass(frozen=True)
class Change:
    problem: AnyProblem
    winner: Winner | None
    old_config: Config | None = None
    old_us: float | None = None

    @property
    def kind(self) -> str:
        if self.winner is None:
            return "dropped"
        if self.old_config is None:
            return "new"
        return "timed again" if self.winner.config == self.old_config else "replaced"

    @property
    def growth(self) -> float:
        """The change of latency as a share of the old one."""
        return self.winner.latency_us / self.old_us - 1 if self.winner and self.old_us else 0.0

    @property
    def is_real(self) -> bool:
        """Another config, or a time that moved by more than noise does."""
        if self.kind != "timed again":
            return True
        assert self.winner and self.old_us
        return abs(self.growth) > max(LEAST_CHANGE, self.winner.spread_us / self.old_us)


@dataclass(frozen=True)
class LastRun:
    started_ns: int
    finished: bool
    first: bool
    changes: list[Change]


def last_run(store: Store, target: Target, winners: list[Winner]) -> LastRun | None:
    """None where there is no history to tell from, and for a snapshot, whose runs name no host."""
    target_id = row_id(target)
    with store.reading() as connection:
        runs = _latest_runs(connection, target_id)
        if not runs or not connection.execute(select(schema.winner_history).limit(1)).first():
            return None
        started_ns = min(run.started_ns for run in runs)
        problems = records_by_id(connection, Problem)
        before = {
            problems[row.problem_id]: (parse_config(row.json), row.latency_us)
            for row in winners_from_history(connection, started_ns).values()
            if row.target_id == target_id
        }
    now = {winner.problem: winner for winner in winners}
    pairs = (Change(problem, now.get(problem), *before.get(problem, ())) for problem in now | before)
    changes = [change for change in pairs if change.is_real]
    changes.sort(key=lambda change: (KINDS.index(change.kind), -abs(change.growth)))
    return LastRun(started_ns, all(run.ended_ns for run in runs), not before, changes)


def _latest_runs(connection: Connection, target_id: int) -> list[Row[Any]]:
    """The last run that listed shapes for the target, and those of other hosts that were going on then."""
    runs, shapes = schema.runs, schema.shapes
    listed_by = select(shapes.c.run_id).filter_by(target_id=target_id, skipped="")
    query = select(runs).where(runs.c.id.in_(listed_by), runs.c.host != "").order_by(runs.c.started_ns.desc())
    if not (last := connection.execute(query).first()):
        return []
    overlapping = select(runs).where(runs.c.started_ns <= last.started_ns, runs.c.ended_ns > last.started_ns)
    return [last, *connection.execute(overlapping)]


@dataclass(frozen=True)
class SearchSummary:
    trials: int
    failures: list[Failure]
    progress: pd.DataFrame  # by configs tried: quantiles over the shapes, of the best time so far / the best


def search_of(store: Store, target: Target, winners: list[Winner]) -> SearchSummary:
    column = schema.trials.c
    query = (
        select(*column["problem_id", "config_id", "provenance_id", "status", "latency_us", "reason"])
        .where(column.target_id == row_id(target))
        .order_by(column.problem_id, column.at_ns)
    )
    with store.reading() as connection:
        trials = pd.read_sql(query, connection, dtype={"latency_us": float})
        problems, provenances = records_by_id(connection, Problem), records_by_id(connection, Provenance)
    failed = trials[trials.status != "ok"]
    failures = group_failures(zip(failed.status, failed.reason, map(problems.get, failed.problem_id), strict=True))
    return SearchSummary(len(trials), failures, _progress(_like_winners(trials, winners, provenances)))


def _like_winners(trials: pd.DataFrame, winners: list[Winner], provenances: dict[int, Provenance]) -> pd.DataFrame:
    """The trials of shapes that have a winner, under its toolchain: other times do not compare with it."""
    toolchains = {key: replace(provenance, kernel="") for key, provenance in provenances.items()}
    pairs = [
        (row_id(winner.problem), key)
        for winner in winners
        for key, toolchain in toolchains.items()
        if toolchain == replace(winner.provenance, kernel="")
    ]
    return trials[pd.MultiIndex.from_frame(trials[["problem_id", "provenance_id"]]).isin(pairs)]


def _progress(trials: pd.DataFrame) -> pd.DataFrame:
    """A config takes its place from its first trial and its time from its last; a failed one has no time."""
    configs = trials.fillna({"latency_us": inf}).groupby(["problem_id", "config_id"], sort=False, as_index=False)
    times = configs[["latency_us"]].last()
    by_shape = times.groupby("problem_id").latency_us
    gap = by_shape.cummin() / by_shape.transform("min")
    steps = pd.DataFrame({"shape": by_shape.ngroup(), "tried": by_shape.cumcount() + 1, "gap": gap})[gap < inf]
    gaps = steps.pivot(index="shape", columns="tried", values="gap").ffill(axis="columns")
    return gaps.quantile([0.1, 0.5, 0.9]).T
