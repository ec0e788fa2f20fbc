"""What a report says of a target. The tuner's summary, the tables, the page and the JSON all show these records.

A step is one forward pass of one model at one M. Only the times within one step may be added up.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ascmm.db.listings import combined, title
from ascmm.db.rows import row_id
from ascmm.db.store import Store, driver, records_by_id
from ascmm.hardware import Target
from ascmm.lookup.table import Table, load
from ascmm.operations import roofline_us
from ascmm.operations.matmul import MATMUL
from ascmm.problems import UNREAD, AnyProblem, Listing, Origin, Problem, Shape
from ascmm.records import Winner
from ascmm.report.serving import Deployment, Service, is_stale, seems_stale_here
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

# In a list, a name such as `llama-3.1-8b.tp2.qkv` starts with its model. One such as `mlp.up` starts with a module.
_MODULE = r"model|layers?|blocks?|h|\w*att(?:n|ention)|mlp|ffn|moe|\w*experts?|(?:en|de)coder|transformer|torch|aten"
_MODEL = re.compile(rf"(?!(?:{_MODULE}|tp|)[_\d]*\.)[^.,]+(?:(?<=\d)\.\d[^.,]*)*\.(?:tp\d+\.)?|tp\d+\.", re.IGNORECASE)


class Row(NamedTuple):
    """One layer of one step."""

    shape: Shape
    winner: Winner | None = None
    skipped: str = ""  # why it has no winner
    service: Service = Service()
    roofline_us: float = 0  # 0 for an operation that is not loaded
    stale: bool = False
    slower_us: float | None = None  # its winner's time when `check` last found it slower
    note: str = ""  # what its winner's check left out, or that the vendor's op failed

    @property
    def profiled_us(self) -> float | None:
        return self.shape.origin.profiled_us

    @property
    def roofline_share(self) -> float | None:
        return self.roofline_us / self.winner.latency_us if self.winner and self.roofline_us else None

    @property
    def total_us(self) -> float:
        """A layer with no winner counts at its roofline, so the true time is no less."""
        return self.shape.count * (self.winner.latency_us if self.winner else self.roofline_us)

    @property
    def vendor_total_us(self) -> float:
        """0 if the vendor's op was not timed."""
        return self.shape.count * (self.winner.vendor_us or 0) if self.winner else 0


class Gain(NamedTuple):
    """Against the vendor's op, which a simulator cannot time. A layer that is not served gains nothing."""

    baseline_us: float | None  # of the layers for which the vendor's op was timed
    tuned_us: float  # of the same layers in a server that has the table. With no baseline, the time of all winners
    untimed_us: float  # the least that the other layers take
    saved_us: float
    speed_up: float | None  # of the whole step, and so an upper bound if some of it is untimed
    uncovered: float  # the share of the step that is not served


@dataclass(frozen=True)
class Step:
    model: str
    m: int  # its tokens; 0 for the kernels that are no matmuls
    rows: list[Row]  # the costliest first
    unread_rows: int = 0  # the rows of its model's file that could not be read. They may belong to any step

    @cached_property
    def total_us(self) -> float:
        return sum(row.total_us for row in self.rows)

    @property
    def is_partial(self) -> bool:
        return any(row.shape.count and not row.winner for row in self.rows)

    def gain(self) -> Gain:
        baseline_us = sum(row.vendor_total_us for row in self.rows)
        untimed_us = sum(row.total_us for row in self.rows if not row.vendor_total_us)
        left_us = sum(row.vendor_total_us or row.total_us for row in self.rows if not row.service.is_served)
        uncovered = left_us / (baseline_us + untimed_us or 1)
        if not baseline_us:
            untuned_us = sum(row.total_us for row in self.rows if not row.winner)
            return Gain(None, sum(row.total_us for row in self.rows if row.winner), untuned_us, 0, None, uncovered)
        saved_us = sum(row.shape.count * row.service.saved_us for row in self.rows)
        speed_up = (baseline_us + untimed_us) / (baseline_us + untimed_us - saved_us)
        return Gain(baseline_us, baseline_us - saved_us, untimed_us, saved_us, speed_up, uncovered)


class Section:
    """All that a report says of one target. Nothing is summed or ranked across targets."""

    def __init__(self, target: Target, rows: list[Row], listings: Sequence[Listing]) -> None:
        read_ns = {each.shape.origin.source: each.at_ns for each in listings if not each.skipped}
        unread = (each for each in listings if each.shape.problem.operation == UNREAD)
        # The rows that were skipped when their file was last read.
        self.unread = [each for each in unread if each.at_ns >= read_ns.get(each.shape.origin.source, 0)]
        self.target, self.steps, self.results = target, steps_of(rows, self.unread), _results(rows)
        self.winners = [row.winner for row in self.results.values() if row.winner]
        self.withdrawn = {row.shape.problem for row in rows if row.skipped == WITHDRAWN}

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
        yield Section(target, list(_rows(store, table_for(target.soc), target, listed, won)), listed)


def _rows(
    store: Store, table: Table | None, target: Target, listings: Iterable[Listing], won: dict[AnyProblem, Winner]
) -> Iterator[Row]:
    """A row for each listed layer. A winner that no file lists gets one with no name."""
    latest = {(each.shape.problem, each.shape.name, each.shape.origin.without_times()): each for each in listings}
    unlisted = won.keys() - {problem for problem, _, _ in latest}
    is_withdrawn, slower_us = (dict(query(store, sql, target)) for sql in (_IS_WITHDRAWN, _SLOWER_US))
    notes = {} if target.traits.embedded else dict(query(store, _NOTES, target))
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


def query(store: Store, sql: str, *records: Target | AnyProblem) -> list[Any]:
    """The rows of a query whose parameters are the ids of these records."""
    with store.reading() as connection:
        return driver(connection).execute(sql, list(map(row_id, records))).fetchall()


def problems_by_id(store: Store) -> dict[int, AnyProblem]:
    with store.reading() as connection:
        return records_by_id(connection, Problem)


def _least_us(problem: AnyProblem, target: Target) -> float:
    """The roofline. A type that the cube cannot multiply counts as fp16."""
    if isinstance(problem, Problem) and MATMUL.why_untunable(problem):
        dtype = problem.dtype if problem.dtype in X_DTYPES else "fp16"
        problem = replace(problem, dtype=dtype, weight_dtype="", out_dtype="")
    return roofline_us(problem, target)


def _results(rows: list[Row]) -> dict[AnyProblem, Row]:
    """A row for each winner. The layers that share it may be served differently; it shows the one served best."""
    layers: dict[AnyProblem, list[Row]] = defaultdict(list)
    for row in (row for row in rows if row.winner):
        layers[row.shape.problem].append(row)
    results = {}
    for problem, own in layers.items():
        best = max(own, key=lambda row: (row.service.saved_us, row.service.not_served != "fused"))
        origin = Origin(profiled_us=next(filter(None, (row.profiled_us for row in reversed(own))), None))
        results[problem] = best._replace(shape=replace(combined(row.shape for row in own)[problem], origin=origin))
    return results


def steps_of(rows: Iterable[Row], unread: Iterable[Listing] = ()) -> list[Step]:
    """The steps of one target, sorted by model and then by M."""
    models: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in rows:
        origin = row.shape.origin
        named = not origin.tokens and _MODEL.match(row.shape.name)
        models[origin.source, origin.workload, named[0][:-1] if named else ""].append(row)
    unread_in = Counter[str]()
    for shape, _, _ in unread:
        unread_in[shape.origin.source] += shape.count
    return [
        Step(name, m, sorted(rows, key=lambda row: -row.total_us), unread_in[source])
        for name, ((source, _, _), model) in zip(_model_names(list(models)), models.items(), strict=True)
        for m, rows in sorted(_by_tokens(model).items(), key=lambda item: item[0] or float("inf"))
    ]


def where_unread(shape: Shape) -> str:
    rows = f"{shape.count:,} rows from " if shape.count > 1 else ""
    return f"{title(shape.origin.source)}, {rows}line {shape.problem.to_dict()['sizes']['line']}"


def _model_names(keys: Sequence[tuple[str, str, str]]) -> list[str]:
    """A short name for each model. A number tells apart files of the same name, since a folder may name a host."""
    names, seen = [], Counter[str]()
    for source, workload, prefix in keys:
        name = ", ".join(filter(None, [title(source), workload.rpartition("#")[0], prefix])) or "shapes from no file"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def _by_tokens(rows: Sequence[Row]) -> dict[int, list[Row]]:
    """A model's config says which step a shape is in. In a list, the step is the shape's M, except for experts.

    Their M is a multiple of the tokens. If they have as many sizes as the other layers, the sizes pair up in order.
    """
    matmuls = [row.shape.problem for row in rows if isinstance(row.shape.problem, Problem)]
    plain = sorted({problem.m for problem in matmuls if problem.groups == 1})
    experts: dict[Hashable, set[Problem]] = defaultdict(set)
    for problem in (problem for problem in matmuls if problem.groups > 1):
        experts[MATMUL.layer(problem)[0]].add(problem)
    paired = (zip(sorted(layer), plain, strict=True) for layer in experts.values() if len(layer) == len(plain))
    tokens: dict[AnyProblem, int] = {problem: m for pairs in paired for problem, m in pairs}
    steps = defaultdict(list)
    for row in rows:
        listed = row.shape.problem
        steps[row.shape.origin.tokens or tokens.get(listed) or getattr(listed, "m", 0)].append(row)
    return steps
