"""What a target's history tells: what each night changed, and what failed."""

from datetime import date, datetime, time, timedelta
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Row, func, select

from ascmm.db import schema
from ascmm.db.merging import winners_from_history
from ascmm.db.rows import row_id
from ascmm.db.store import Store, records_by_id
from ascmm.db.verdicts import END_OF_TIME_NS
from ascmm.hardware import Target
from ascmm.problems import AnyProblem, Problem
from ascmm.report.explaining import Failure, group_failures

NIGHTS = 7  # the most that a page offers
LEAST_CHANGE = 0.02  # a smaller change in a winner's time is not shown
KINDS = ("withdrawn", "replaced", "timed again", "new")  # in the order that they deserve attention


class Change(NamedTuple):
    problem: AnyProblem
    old: Row[Any] | None  # rows of `winner_history`, each with the `json` of its config
    new: Row[Any] | None

    @property
    def kind(self) -> str:
        if not self.old or not self.new:
            return "new" if self.new else "withdrawn"
        return "timed again" if self.new.config_id == self.old.config_id else "replaced"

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
    def winners_before(place: int) -> dict[AnyProblem, Row[Any]]:
        noon_ns = int(datetime.combine(evenings[place], time(12)).timestamp()) * 10**9 if evenings[place:] else None
        with store.reading() as connection:
            rows = winners_from_history(connection, noon_ns or END_OF_TIME_NS).values()
        return {problems[row.problem_id]: row for row in rows if row.target_id == target_id}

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


def trials_and_failures(store: Store, target: Target) -> tuple[int, list[Failure]]:
    """How many trials a target has, and those that failed, each with its problem."""
    trials = schema.trials.c
    failed = select(*trials["status", "reason", "problem_id"]).filter_by(target_id=row_id(target))
    with store.reading() as connection:
        count = connection.scalar(select(func.count()).where(trials.target_id == row_id(target))) or 0
        rows = connection.execute(failed.where(trials.status != "ok").order_by(trials.problem_id, trials.at_ns)).all()
        problems = records_by_id(connection, Problem)
    return count, group_failures((status, reason, problems.get(key)) for status, reason, key in rows)
