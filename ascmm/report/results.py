"""What a report says of a target. The tuner's summary, the tables, the page and the JSON all show these records."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import Select, and_, select

from ascmm.db import schema
from ascmm.db.listings import combined
from ascmm.db.rows import row_id
from ascmm.db.store import Store, records_by_id
from ascmm.hardware import Target
from ascmm.lookup.table import Table, load
from ascmm.operations import roofline_us
from ascmm.operations.matmul import MATMUL
from ascmm.problems import UNREAD, AnyProblem, Listing, Problem, Shape
from ascmm.records import Winner
from ascmm.report.forecast import Forecast, forecasts_of
from ascmm.report.serving import Deployment, Service, is_stale, seems_stale_here
from ascmm.report.steps import Row, Step, steps_of, unread_rows
from ascmm.schemes import X_DTYPES

NO_WINNER = "no config has passed yet, or the run ended first"
WITHDRAWN = "its winner failed, and was withdrawn"
NO_RIVAL = "the vendor's op failed, so nothing shows that this winner is faster, and it will not be served; run again"


@dataclass(frozen=True)
class Result:
    winner: Winner
    name: str = ""
    count: int = 1
    service: Service = Service()  # noqa: RUF009, since it is frozen
    stale: bool = False
    slower_us: float | None = None  # its time when `check` last found it slower
    profiled_us: float | None = None
    note: str = ""  # what its check left out, or that its rival failed

    @property
    def roofline_us(self) -> float | None:
        """None for an operation that is not loaded."""
        return roofline_us(self.winner.timed_problem, self.winner.target) or None

    @property
    def roofline_share(self) -> float | None:
        return self.roofline_us and self.roofline_us / self.winner.latency_us


@dataclass(frozen=True)
class Section:
    """All that a report says of one target. Nothing is summed or ranked across targets."""

    target: Target
    results: dict[AnyProblem, Result]  # in the order of the workload
    steps: list[Step]
    forecasts: dict[str, Forecast]  # for the models that are profiles
    unread: list[Listing]

    @property
    def withdrawn(self) -> set[AnyProblem]:
        return {row.shape.problem for step in self.steps for row in step.rows if row.skipped == WITHDRAWN}


def stored_sections(store: Store) -> list[Section]:
    """Measured targets first, and of a chip's core counts the largest."""
    targets = sorted(store.targets(), key=lambda each: (each.simulated, each.backend, each.soc, -each.cores))
    return list(_sections(store, store.winners(), {target: store.listings(target) for target in targets}))


def run_sections(db: Path | str, winners: list[Winner], listings: list[Listing]) -> list[Section]:
    """The same for one run alone: the shapes that it listed, and their winners."""
    if not winners:
        return []
    with Store(db, read_only=True) as store:
        return list(_sections(store, winners, {winner.target: listings for winner in winners}))


def _sections(store: Store, winners: list[Winner], listings: dict[Target, list[Listing]]) -> Iterator[Section]:
    seems_stale_here.cache_clear()
    chips = {winner.target.soc for winner in winners}
    table_for = cache(lambda soc: load(store.path, soc=soc) if soc in chips else None)  # as a server does
    for target, listed in listings.items():
        won = {winner.problem: winner for winner in winners if winner.target == target}
        rows, unread = list(_rows(store, table_for(target.soc), target, listed, won)), unread_rows(listed)
        steps = steps_of(rows, unread)
        yield Section(target, _results(store, target, rows), steps, forecasts_of(steps, unread, target), unread)


def _rows(
    store: Store, table: Table | None, target: Target, listings: Iterable[Listing], won: dict[AnyProblem, Winner]
) -> Iterator[Row]:
    """A row for each listed layer. A winner that no file lists gets one with no name."""
    latest = {(each.shape.problem, each.shape.name, each.shape.origin.without_times()): each for each in listings}
    unlisted = won.keys() - {problem for problem, _, _ in latest}
    history = schema.winner_history.c
    changes = select(history.problem_id, history.config_id).filter_by(target_id=row_id(target)).order_by(history.at_ns)
    changes = changes.where(history.config_id.is_not(None) | history.replaces.is_not(None))
    withdrawn = {problem for problem, config_id in _by_problem(store, changes).items() if config_id is None}
    deployment = Deployment(table, target, latest.values())
    for listing in [*latest.values(), *(Listing(Shape(problem)) for problem in sorted(unlisted))]:
        if (problem := listing.shape.problem).operation != UNREAD:
            winner = won.get(problem)
            skipped = "" if winner else listing.skipped or (WITHDRAWN if problem in withdrawn else NO_WINNER)
            least_us = _least_us(winner.timed_problem if winner else problem, target)
            yield Row(listing.shape, winner, skipped, deployment.service(listing, winner), least_us)


def _least_us(problem: AnyProblem, target: Target) -> float:
    """The roofline. A type that the cube cannot multiply counts as fp16."""
    if isinstance(problem, Problem) and MATMUL.why_untunable(problem):
        dtype = problem.dtype if problem.dtype in X_DTYPES else "fp16"
        problem = replace(problem, dtype=dtype, weight_dtype="", out_dtype="")
    return roofline_us(problem, target)


def _results(store: Store, target: Target, rows: list[Row]) -> dict[AnyProblem, Result]:
    """Layers that share a winner may be served differently. The result shows the layer that is served best."""
    layers: dict[Winner, list[Row]] = defaultdict(list)
    for row in rows:
        if row.winner:
            layers[row.winner].append(row)
    trial, run = schema.trials.c, schema.runs.c
    checks = select(run.id).filter_by(command="check")
    since = trial.at_ns > schema.winners.c.at_ns  # an earlier check was of an earlier winner
    slower_us = _of_winners(store, target, trial.latency_us, since, trial.run_id.in_(checks))
    notes = {} if target.traits.embedded else _of_winners(store, target, trial.reason, trial.checked)
    results = {}
    for winner, own in layers.items():
        problem, shape = winner.problem, combined(row.shape for row in own)[winner.problem]
        has_no_rival = isinstance(problem, Problem) and not target.simulated and winner.vendor_us is None
        results[problem] = Result(
            *(winner, shape.name, shape.count),
            service=max((row.service for row in own), key=lambda each: (each.saved_us, each.not_served != "fused")),
            stale=is_stale(winner),
            slower_us=slower_us.get(problem),
            profiled_us=next(filter(None, (row.shape.origin.profiled_us for row in reversed(own))), None),
            note=NO_RIVAL if has_no_rival else notes.get(problem, ""),
        )
    return results


def _of_winners(store: Store, target: Target, column: Any, *conditions: Any) -> dict[AnyProblem, Any]:
    """A column of the latest trial of each winner's config that passed and meets the conditions."""
    winner, trial = schema.winners.c, schema.trials.c
    same = (trial[name] == winner[name] for name in ("target_id", "problem_id", "config_id"))
    query = select(winner.problem_id, column).join_from(schema.winners, schema.trials, and_(*same, *conditions))
    return _by_problem(
        store, query.where(winner.target_id == row_id(target), trial.status == "ok").order_by(trial.at_ns)
    )


def _by_problem(store: Store, query: Select[Any, Any]) -> dict[AnyProblem, Any]:
    """The query gives a problem's id and a value. The last value of each problem counts."""
    with store.reading() as connection:
        found = connection.execute(query).all()
        problems = records_by_id(connection, Problem) if found else {}
    return {problems[problem_id]: value for problem_id, value in found}
