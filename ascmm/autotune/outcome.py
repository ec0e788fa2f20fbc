"""What a run is asked to tune, and what it reports."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ascmm.db.snapshots import public_message
from ascmm.hardware import BACKEND_TRAITS, Target
from ascmm.operations import roofline_us
from ascmm.problems import AnyProblem, Listing, Shape, with_live_rows
from ascmm.records import Winner
from ascmm.report.results import Section
from ascmm.report.serving import Service
from ascmm.shapes.coverage import Coverage

OUT_OF_TIME = "the time budget ran out"


@dataclass(frozen=True)
class Case:
    """One shape on one target."""

    shape: Shape
    target: Target

    @property
    def key(self) -> tuple[AnyProblem, Target]:
        return self.shape.problem, self.target

    @cached_property
    def timed_problem(self) -> AnyProblem:
        rows = round(getattr(self.shape.problem, "m", 0) * self.shape.live_share, 6)  # 0.1 x 30 is a little over 3
        return with_live_rows(self.shape.problem, math.ceil(rows))

    def __str__(self) -> str:
        return f"{self.shape.problem} on {self.target.cores} cores"


@dataclass(frozen=True)
class Tuned:
    shape: Shape
    winner: Winner
    new_trials: int
    note: str = ""  # what its check left out, or why it will not be served
    service: Service = field(default_factory=Service)  # what a server with default settings would do with it
    profiled_us: float | None = None


@dataclass(frozen=True)
class Untuned:
    """A shape that has no winner, and why. `failed` is set where configs were tried and none worked."""

    case: Case
    reason: str
    failed: bool = False
    new_trials: int = 0


class Estimate(NamedTuple):
    """Roughly what a run has left to do."""

    trials: int
    seconds: float


@dataclass(frozen=True)
class Outcome:
    """Each shape, on each core count, in one of the lists. Only a dry run has any `to_tune`."""

    backend: str
    soc: str
    results: list[Tuned] = field(default_factory=list)
    skipped: list[Untuned] = field(default_factory=list)
    to_tune: list[Untuned] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)  # of each model and profile
    listings: list[Listing] = field(default_factory=list)  # the names and counts of each model, unmerged
    sections: list[Section] = field(default_factory=list)  # what a report says of this run
    estimate: Estimate | None = None  # of a dry run, unless its search has no limit

    @property
    def new_trials(self) -> int:
        return sum(each.new_trials for each in self.results) + sum(each.new_trials for each in self.skipped)

    def to_dict(self) -> dict[str, Any]:
        """The document that `ascmm-tune --json` prints."""
        return {
            "backend": self.backend,
            "soc": self.soc,
            "simulated": BACKEND_TRAITS[self.backend].simulated,
            "results": [_tuned(each) for each in self.results],
            "skipped": [_untuned(each) | {"new_trials": each.new_trials} for each in self.skipped],
            "to_tune": [_untuned(each) for each in self.to_tune],
            "coverage": [each.to_dict() for each in self.coverage],
            "estimate": self.estimate and self.estimate._asdict(),
        }


def _case(case: Case) -> dict[str, Any]:
    shape, target = case.shape, case.target
    listing = {"name": shape.name, "count": shape.count}
    return shape.problem.to_dict() | listing | {"cores": target.cores, "cache": target.cache}


def _untuned(untuned: Untuned) -> dict[str, Any]:
    return _case(untuned.case) | {"reason": public_message(untuned.reason)}


def _tuned(tuned: Tuned) -> dict[str, Any]:
    winner = tuned.winner
    return _case(Case(tuned.shape, winner.target)) | {
        "config": dict(winner.config),
        "latency_us": winner.latency_us,
        "spread_us": winner.spread_us,
        "tied": winner.tied,
        "baseline_us": winner.baseline_us,
        "vendor_us": winner.vendor_us,
        "roofline_us": roofline_us(winner.timed_problem, winner.target),
        "new_trials": tuned.new_trials,
        "note": public_message(tuned.note) or None,
        "profiled_us": tuned.profiled_us,
        **tuned.service.to_dict(),
    }
