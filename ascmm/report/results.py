"""What a report says of a target: each winner with its name and count, and the steps that the shapes make up.

A step is one forward pass of one model at one M. Only the times within one step may be added up.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePath
from typing import NamedTuple

from sqlalchemy import and_, select

from ascmm import provenance
from ascmm.db import schema
from ascmm.db.listings import combined, title
from ascmm.db.rows import row_id
from ascmm.db.store import Store, records_by_id
from ascmm.errors import InputError
from ascmm.hardware import Target
from ascmm.operations import roofline_us
from ascmm.operations.matmul import MATMUL
from ascmm.records import UNREAD, AnyProblem, Listing, Problem, Provenance, Shape, Winner
from ascmm.report.words import VENDORS_OP, baseline_name
from ascmm.schemes import X_DTYPES
from ascmm.search_spaces import fingerprint

NO_WINNER = "no config has passed yet, the run ended first, or the winner was dropped"

# In a list, a name such as `llama-3.1-8b.tp2.qkv` starts with its model. One such as `mlp.up` starts with a module.
_MODULE = r"model|layers?|blocks?|h|\w*att(?:n|ention)|mlp|ffn|moe|\w*experts?|(?:en|de)coder|transformer|torch|aten"
_MODEL = re.compile(rf"(?!(?:{_MODULE}|tp|)[_\d]*\.)[^.,]+(?:(?<=\d)\.\d[^.,]*)*\.(?:tp\d+\.)?|tp\d+\.", re.IGNORECASE)


class Row(NamedTuple):
    shape: Shape
    winner: Winner | None
    skipped: str = ""  # why it has no winner

    @property
    def total_us(self) -> float:
        return self.shape.count * self.winner.latency_us if self.winner else 0.0


class Gain(NamedTuple):
    """Both times are of the same shapes: those that have a winner, and a time for the baseline if one is named."""

    baseline: str
    baseline_us: float | None
    tuned_us: float
    uncovered: float  # the other shapes' share of the step. A lower bound: one with no winner counts at its roofline

    @property
    def speed_up(self) -> float | None:
        return self.baseline_us and self.baseline_us / self.tuned_us


@dataclass(frozen=True)
class Step:
    model: str
    m: int  # its tokens; 0 for the kernels that are no matmuls
    rows: list[Row]  # the costliest first
    unread_rows: int = 0  # of its model's file, which may belong to any step

    @property
    def total_us(self) -> float:
        return sum(row.total_us for row in self.rows)

    def gain(self, target: Target) -> Gain:
        """Against the vendor's op if that was measured for any of the shapes."""
        won = [(row.shape.count, row.winner) for row in self.rows if row.winner and row.shape.count]
        against = "vendor_us" if any(winner.vendor_us for _, winner in won) else "baseline_us"
        compared = [(count, winner) for count, winner in won if getattr(winner, against)]
        names = {VENDORS_OP if against == "vendor_us" else baseline_name(winner.problem) for _, winner in compared}
        tuned_us = sum(count * winner.latency_us for count, winner in compared or won)
        all_us = sum(row.total_us or row.shape.count * _least_us(row.shape.problem, target) for row in self.rows)
        return Gain(
            " and ".join(sorted(names, reverse=True)),
            sum(count * getattr(winner, against) for count, winner in compared) or None,
            tuned_us,
            1 - tuned_us / all_us if all_us and len(compared or won) < len(self.rows) else 0.0,
        )


def steps_of(listings: Sequence[Listing], winners: Iterable[Winner]) -> list[Step]:
    """Of one target, by model and then M. Winners that nothing lists make up a model of their own."""
    won = {winner.problem: winner for winner in winners}
    latest = {(each.shape.problem, each.shape.name, each.shape.origin): each for each in listings}
    unlisted = won.keys() - {problem for problem, _, _ in latest}
    models: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for shape, skipped, _ in [*latest.values(), *(Listing(Shape(problem)) for problem in sorted(unlisted))]:
        if shape.problem.operation != UNREAD:
            named = not shape.origin.tokens and _MODEL.match(shape.name)
            winner = won.get(shape.problem)
            key = shape.origin.source, shape.origin.workload, named[0][:-1] if named else ""
            models[key].append(Row(shape, winner, "" if winner else skipped or NO_WINNER))
    unread = Counter[str]()
    for shape, _, _ in unread_rows(listings):
        unread[shape.origin.source] += shape.count
    return [
        Step(name, m, sorted(rows, key=lambda row: -row.total_us), unread[source])
        for name, ((source, _, _), model) in zip(_model_names(list(models)), models.items(), strict=True)
        for m, rows in sorted(_by_tokens(model).items(), key=lambda item: item[0] or float("inf"))
    ]


def unread_rows(listings: Sequence[Listing]) -> list[Listing]:
    """The rows that a reader could make no problem of, when it last read their file."""
    read_ns = {each.shape.origin.source: each.at_ns for each in listings if not each.skipped}
    unread = (each for each in listings if each.shape.problem.operation == UNREAD)
    return [each for each in unread if each.at_ns >= read_ns.get(each.shape.origin.source, 0)]


def where_unread(shape: Shape) -> str:
    rows = f"{shape.count:,} rows from " if shape.count > 1 else ""
    return f"{title(shape.origin.source)}, {rows}line {shape.problem.to_dict()['sizes']['line']}"


def _model_names(keys: Sequence[tuple[str, str, str]]) -> list[str]:
    """Short, and all different: files of one name get their folder's, and then a number."""
    sources = Counter(map(title, {source for source, _, _ in keys}))
    names, seen = [], Counter[str]()
    for source, workload, prefix in keys:
        file = title(source)
        if sources[file] > 1:
            folders = (part for part in reversed(PurePath(source).parent.parts) if part != file)
            file = str(PurePath(next(folders, ""), file))
        name = ", ".join(filter(None, [file, workload.rpartition("#")[0], prefix])) or "shapes from no file"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def _by_tokens(rows: Sequence[Row]) -> Mapping[int, list[Row]]:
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


def _least_us(problem: AnyProblem, target: Target) -> float:
    """A type that the cube cannot multiply counts as one of 16 bits."""
    if isinstance(problem, Problem) and MATMUL.why_untunable(problem):
        dtype = problem.dtype if problem.dtype in X_DTYPES else "fp16"
        problem = replace(problem, dtype=dtype, weight_dtype="", out_dtype="")
    return roofline_us(problem, target)


@dataclass(frozen=True)
class Result:
    winner: Winner
    name: str = ""
    count: int = 1
    stale: bool = False
    slower_us: float | None = None  # its time when `check` last found it slower

    @property
    def roofline_us(self) -> float | None:
        """None for an operation that is not loaded."""
        return roofline_us(self.winner.timed_problem, self.winner.target) or None

    @property
    def roofline_share(self) -> float | None:
        return self.roofline_us and self.roofline_us / self.winner.latency_us


@dataclass(frozen=True)
class Section:
    """What a report says of one target. Nothing is summed or ranked across targets."""

    target: Target
    results: dict[AnyProblem, Result]  # in the order of the workload
    steps: list[Step]
    unread: list[Listing]


def section_of(target: Target, winners: list[Winner], listings: list[Listing]) -> Section:
    shapes = combined(each.shape for each in listings if not each.skipped)
    won = {winner.problem: winner for winner in winners}
    results = {
        problem: Result(won[problem], each.name, each.count) for problem, each in shapes.items() if problem in won
    }
    results |= {problem: Result(winner) for problem, winner in won.items() if problem not in results}
    return Section(target, results, steps_of(listings, winners), unread_rows(listings))


def stored_sections(store: Store) -> list[Section]:
    """Measured targets first, and of a chip's core counts the largest."""
    winners, is_stale, sections = store.winners(), cache(_is_stale), []
    for target in sorted(store.targets(), key=lambda each: (each.simulated, each.backend, each.soc, -each.cores)):
        own = [winner for winner in winners if winner.target == target]
        sections.append(section := section_of(target, own, store.listings(target)))
        slower_us = _slower_times_us(store, target)
        for problem, result in section.results.items():
            stale = is_stale(result.winner.provenance, target.backend, result.winner.config.family)
            section.results[problem] = replace(result, stale=stale, slower_us=slower_us.get(problem))
    return sections


def _is_stale(stored: Provenance, backend: str, family: str) -> bool:
    """As far as this machine can tell: reports are also written where there is no CANN, or no plugin."""
    try:
        kernel = fingerprint(family)
    except InputError:
        kernel = stored.kernel
    return provenance.seems_stale(stored, backend, kernel)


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
