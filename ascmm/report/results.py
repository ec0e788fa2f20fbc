"""What a report says of a target. The tuner's summary, the tables, the page and the JSON all show these records."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from ascmm.db.listings import combined
from ascmm.db.rows import row_id
from ascmm.db.store import Store, driver
from ascmm.hardware import Target
from ascmm.lookup.table import Table, load
from ascmm.operations import roofline_us
from ascmm.operations.matmul import MATMUL
from ascmm.problems import UNREAD, AnyProblem, Listing, Origin, Problem, Shape
from ascmm.records import Winner
from ascmm.report.forecast import Forecast, forecasts_of
from ascmm.report.serving import Deployment, is_stale, seems_stale_here
from ascmm.report.steps import Row, Step, steps_of, unread_rows
from ascmm.schemes import X_DTYPES

NO_WINNER = "no config has passed yet, or the run ended first"
WITHDRAWN = "its winner failed, and was withdrawn"
NO_RIVAL = "the vendor's op failed, so nothing shows that this winner is faster, and it will not be served; run again"

# Each query gives a problem's id and a value. Of a problem's values, the last counts.
_IS_WITHDRAWN = "SELECT problem_id, config_id IS NULL FROM winner_history WHERE target_id = ? ORDER BY at_ns"
_OF_WINNERS = """SELECT problem_id, trials.{column} FROM winners JOIN trials USING (target_id, problem_id, config_id)
                 WHERE target_id = ? AND status = 'ok' AND {condition} ORDER BY trials.at_ns"""
_CHECKED_SINCE = "trials.at_ns > winners.at_ns AND trials.run_id IN (SELECT id FROM runs WHERE command = 'check')"
_SLOWER_US = _OF_WINNERS.format(column="latency_us", condition=_CHECKED_SINCE)
_NOTES = _OF_WINNERS.format(column="reason", condition="checked")


@dataclass(frozen=True)
class Section:
    """All that a report says of one target. Nothing is summed or ranked across targets."""

    target: Target
    results: dict[AnyProblem, Row]  # a row for each winner, which stands for all the layers that share it
    steps: list[Step]
    forecasts: dict[str, Forecast]  # for the models that are profiles
    unread: list[Listing]

    @property
    def winners(self) -> list[Winner]:
        return [row.winner for row in self.results.values() if row.winner]

    @property
    def withdrawn(self) -> set[AnyProblem]:
        return {row.shape.problem for step in self.steps for row in step.rows if row.skipped == WITHDRAWN}

    @property
    def verdict(self) -> str:
        """The first thing to know of its matmuls."""
        served = [row.service.served for problem, row in self.results.items() if isinstance(problem, Problem)]
        if not served:
            return ""
        if self.target.simulated:
            return (
                "A server would use none of these winners, because their times are simulated. Any gain is an estimate. "
                "For a table to serve, tune on the NPU."
            )
        used, in_graphs = len(served) - served.count("no"), served.count("in graphs")
        line = f"A server would use {f'{used:,}' if used else 'none'} of these {len(served):,} winners"
        return line + (f", {in_graphs:,} of them only in captured graphs." if in_graphs else ".")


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
        yield Section(target, _results(rows), steps, forecasts_of(steps, unread, target), unread)


def _rows(
    store: Store, table: Table | None, target: Target, listings: Iterable[Listing], won: dict[AnyProblem, Winner]
) -> Iterator[Row]:
    """A row for each listed layer. A winner that no file lists gets one with no name."""
    latest = {(each.shape.problem, each.shape.name, each.shape.origin.without_times()): each for each in listings}
    unlisted = won.keys() - {problem for problem, _, _ in latest}
    is_withdrawn, slower_us = (_by_problem_id(store, query, target) for query in (_IS_WITHDRAWN, _SLOWER_US))
    notes = {} if target.traits.embedded else _by_problem_id(store, _NOTES, target)
    deployment = Deployment(table, target, latest.values())
    for listing in [*latest.values(), *(Listing(Shape(problem)) for problem in sorted(unlisted))]:
        if (problem := listing.shape.problem).operation == UNREAD:
            continue
        winner, key = won.get(problem), row_id(problem)
        least_us = _least_us(winner.timed_problem if winner else problem, target)
        row = Row(listing.shape, winner, service=deployment.service(listing, winner), roofline_us=least_us)
        if winner:
            has_no_rival = isinstance(problem, Problem) and not target.simulated and winner.vendor_us is None
            note = NO_RIVAL if has_no_rival else notes.get(key, "")
            yield row._replace(stale=is_stale(winner), slower_us=slower_us.get(key), note=note)
        else:
            yield row._replace(skipped=listing.skipped or (WITHDRAWN if is_withdrawn.get(key) else NO_WINNER))


def _by_problem_id(store: Store, query: str, target: Target) -> dict[int, Any]:
    with store.reading() as connection:
        return dict(driver(connection).execute(query, [row_id(target)]))


def _least_us(problem: AnyProblem, target: Target) -> float:
    """The roofline. A type that the cube cannot multiply counts as fp16."""
    if isinstance(problem, Problem) and MATMUL.why_untunable(problem):
        dtype = problem.dtype if problem.dtype in X_DTYPES else "fp16"
        problem = replace(problem, dtype=dtype, weight_dtype="", out_dtype="")
    return roofline_us(problem, target)


def _results(rows: list[Row]) -> dict[AnyProblem, Row]:
    """Layers that share a winner may be served differently. Its row shows the layer that is served best."""
    layers: dict[AnyProblem, list[Row]] = defaultdict(list)
    for row in (row for row in rows if row.winner):
        layers[row.shape.problem].append(row)
    results = {}
    for problem, own in layers.items():
        best = max(own, key=lambda row: (row.service.saved_us, row.service.not_served != "fused"))
        origin = Origin(profiled_us=next(filter(None, (row.profiled_us for row in reversed(own))), None))
        results[problem] = best._replace(shape=replace(combined(row.shape for row in own)[problem], origin=origin))
    return results
