"""A winner as a reader wants it: beside its name, its count and the ratios that say how good it is."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from statistics import geometric_mean

from ascmm.db.store import Store, combined
from ascmm.hardware import roofline_us
from ascmm.records import Shape, Winner


@dataclass(frozen=True)
class Result:
    winner: Winner
    name: str = ""
    count: int = 1

    @property
    def over_hand_rule(self) -> float | None:
        return self.winner.baseline_us / self.winner.latency_us if self.winner.baseline_us else None

    @property
    def over_vendor(self) -> float | None:
        return self.winner.vendor_us / self.winner.latency_us if self.winner.vendor_us else None

    @property
    def roofline_us(self) -> float:
        return roofline_us(self.winner.problem, self.winner.target)

    @property
    def roofline_share(self) -> float:
        return self.roofline_us / self.winner.latency_us


@dataclass(frozen=True)
class Saving:
    """The time of some shapes, each as often as its count says, before tuning and after."""

    shapes: int
    before_us: float
    tuned_us: float

    @property
    def saved_us(self) -> float:
        return self.before_us - self.tuned_us

    @property
    def share(self) -> float:
        return self.saved_us / self.before_us


def results_of(winners: Iterable[Winner], shapes: Iterable[Shape] = ()) -> list[Result]:
    """The winners in the order given, named and counted by the shapes."""
    listed = combined(shapes)
    pairs = ((winner, listed.get(winner.problem, Shape(winner.problem))) for winner in winners)
    return [Result(winner, shape.name, shape.count) for winner, shape in pairs]


def stored_results(store: Store) -> list[Result]:
    """Every winner, a target at a time, in the order of its workload."""
    results = []
    for target, winners in groupby(store.winners(), lambda winner: winner.target):
        shapes = store.shapes(target)
        unplaced = {winner.problem: winner for winner in winners}
        listed = [unplaced.pop(shape.problem) for shape in shapes if shape.problem in unplaced]
        results += results_of([*listed, *unplaced.values()], shapes)
    return results


def saving(results: Iterable[Result], against: str = "baseline_us") -> Saving | None:
    """Against the hand rule, or `vendor_us`. Shapes without that time are left out of both sums."""
    known = [result for result in results if getattr(result.winner, against)]
    before_us = sum(result.count * getattr(result.winner, against) for result in known)
    tuned_us = sum(result.count * result.winner.latency_us for result in known)
    return Saving(len(known), before_us, tuned_us) if before_us else None


def typical(ratios: Iterable[float | None]) -> float | None:
    """The geometric mean of those that are known."""
    known = [ratio for ratio in ratios if ratio]
    return geometric_mean(known) if known else None
