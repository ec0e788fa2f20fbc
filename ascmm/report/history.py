"""What a target's history tells: what each night changed, and how the search went."""

from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from functools import cache
from math import inf
from typing import NamedTuple

import pandas as pd
from sqlalchemy import select

from ascmm.db import schema
from ascmm.db.merging import winners_from_history
from ascmm.db.rows import parse_config, row_id
from ascmm.db.store import Store, records_by_id
from ascmm.db.verdicts import END_OF_TIME_NS
from ascmm.hardware import Target
from ascmm.problems import AnyProblem, Problem
from ascmm.records import Config, Provenance, Winner
from ascmm.report.explaining import Failure, group_failures

NIGHTS = 7  # the most that a page offers
LEAST_CHANGE = 0.02  # a smaller change in a winner's time is not shown
KINDS = ("withdrawn", "replaced", "timed again", "new")  # in the order that they deserve attention


class PastWinner(NamedTuple):
    config: Config
    latency_us: float
    spread_us: float


class Change(NamedTuple):
    problem: AnyProblem
    old: PastWinner | None
    new: PastWinner | None

    @property
    def kind(self) -> str:
        if not self.old or not self.new:
            return "new" if self.new else "withdrawn"
        return "timed again" if self.new.config == self.old.config else "replaced"

    @property
    def growth(self) -> float:
        """The change of latency as a share of the old one."""
        return self.new.latency_us / self.old.latency_us - 1 if self.old and self.new else 0.0

    @property
    def is_real(self) -> bool:
        """Another config, or a time that moved by more than noise does."""
        if not self.old or not self.new or self.kind == "replaced":
            return True
        return abs(self.growth) > max(LEAST_CHANGE, self.new.spread_us / self.old.latency_us)


class Period(NamedTuple):
    """From noon of its first day to noon of its last, in local time. A night's commands count together."""

    first_day: date
    last_day: date
    changes: list[Change]


def periods_of(store: Store, target: Target) -> list[Period]:
    """The latest nights in which a winner changed, newest first, and then all of those together."""
    target_id, day = row_id(target), timedelta(days=1)
    with store.reading() as connection:
        problems = records_by_id(connection, Problem)
        moments = connection.scalars(select(schema.winner_history.c.at_ns).filter_by(target_id=target_id))
        evenings = sorted({(datetime.fromtimestamp(at_ns // 10**9) - day / 2).date() for at_ns in moments})

    @cache
    def winners_before(place: int) -> dict[AnyProblem, PastWinner]:
        noon_ns = int(datetime.combine(evenings[place], time(12)).timestamp()) * 10**9 if evenings[place:] else None
        with store.reading() as connection:
            rows = winners_from_history(connection, noon_ns or END_OF_TIME_NS).values()
        return {
            problems[row.problem_id]: PastWinner(parse_config(row.json), row.latency_us, row.spread_us)
            for row in rows
            if row.target_id == target_id
        }

    def period(first: int, last: int) -> Period:
        old, new = winners_before(first), winners_before(last + 1)
        changes = [change for each in new | old if (change := Change(each, old.get(each), new.get(each))).is_real]
        changes.sort(key=lambda change: (KINDS.index(change.kind), -abs(change.growth)))
        return Period(evenings[first], evenings[last] + day, changes)

    shown = range(len(evenings))[-NIGHTS:]
    nights = [night for place in reversed(shown) if (night := period(place, place)).changes]
    return [*nights, period(shown[0], shown[-1])] if len(nights) > 1 else nights


def latest_run(store: Store, target: Target) -> tuple[int, bool] | None:
    """When the last run that listed shapes for the target began, and whether it has ended."""
    runs = schema.runs.c
    listed_by = select(schema.shapes.c.run_id).filter_by(target_id=row_id(target))
    query = select(runs.started_ns, runs.ended_ns).where(runs.id.in_(listed_by)).order_by(runs.started_ns.desc())
    with store.reading() as connection:
        run = connection.execute(query).first()
    return (run.started_ns, bool(run.ended_ns)) if run else None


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
