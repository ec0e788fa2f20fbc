"""What the last run, and whatever came after it, did to the winners."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, select

from ascmm.db import schema
from ascmm.db.history import standing_winners
from ascmm.db.rows import parse_config, row_id
from ascmm.db.store import Store, named
from ascmm.records import Config, Problem, Target, Winner

KINDS = ("dropped", "replaced", "timed again", "new")  # in the order that they deserve attention


@dataclass(frozen=True)
class Change:
    problem: Problem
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


@dataclass(frozen=True)
class LastRun:
    started_ns: int
    finished: bool
    first: bool
    changes: list[Change]


def last_run(store: Store, target: Target, winners: list[Winner]) -> LastRun | None:
    """None where there is no history to tell from, as in a snapshot."""
    target_id = row_id(target)
    with store.reading() as connection:
        runs = _latest_runs(connection, target_id)
        if not runs or not connection.execute(select(schema.winner_history).limit(1)).first():
            return None
        started_ns = min(run.started_ns for run in runs)
        problems = named(connection, Problem)
        before = {
            problems[row.problem_id]: (parse_config(row.json), row.latency_us)
            for row in standing_winners(connection, started_ns).values()
            if row.target_id == target_id
        }
    now = {winner.problem: winner for winner in winners}
    changes = [
        Change(problem, now.get(problem), *before.get(problem, ()))
        for problem in now | before
        if problem not in now or before.get(problem) != (now[problem].config, now[problem].latency_us)
    ]
    changes.sort(key=lambda change: (KINDS.index(change.kind), -abs(change.growth)))
    return LastRun(started_ns, all(run.ended_ns for run in runs), not before, changes)


def _latest_runs(connection: Connection, target_id: int) -> list[Row[Any]]:
    """The last run that listed shapes for the target, and those of other hosts that were going on then."""
    runs, shapes = schema.runs, schema.shapes
    listers = select(shapes.c.run_id).where(shapes.c.target_id == target_id)
    query = select(runs).where(runs.c.id.in_(listers)).order_by(runs.c.started_ns.desc())
    if not (last := connection.execute(query).first()):
        return []
    overlapping = select(runs).where(runs.c.started_ns <= last.started_ns, runs.c.ended_ns > last.started_ns)
    return [last, *connection.execute(overlapping)]
