"""The steps that a target's shapes make up, and what a server gains in each.

A step is one forward pass of one model at one M. Only the times within one step may be added up.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from ascmm.db.listings import title
from ascmm.operations.matmul import MATMUL
from ascmm.problems import UNREAD, AnyProblem, Listing, Problem, Shape
from ascmm.records import Winner
from ascmm.report.serving import Service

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


def unread_rows(listings: Sequence[Listing]) -> list[Listing]:
    """The rows that were skipped when their file was last read."""
    read_ns = {each.shape.origin.source: each.at_ns for each in listings if not each.skipped}
    unread = (each for each in listings if each.shape.problem.operation == UNREAD)
    return [each for each in unread if each.at_ns >= read_ns.get(each.shape.origin.source, 0)]


def where_unread(shape: Shape) -> str:
    rows = f"{shape.count:,} rows from " if shape.count > 1 else ""
    return f"{title(shape.origin.source)}, {rows}line {shape.problem.to_dict()['sizes']['line']}"


def _model_names(keys: Sequence[tuple[str, str, str]]) -> list[str]:
    """A short name for each model. Files of the same name are told apart by their folders, and then by a number."""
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
