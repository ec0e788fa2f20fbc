"""Configs for a problem that was never tuned, borrowed from the winners of similar ones."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import log2

from ascmm.errors import InputError
from ascmm.hardware import roofline_us
from ascmm.records import VENDOR, Config, Problem, Target, Winner
from ascmm.search_spaces import Family, estimate_us, family, legal_or_none

DONORS = 4
DOUBT_PER_DOUBLING = 0.02  # what a donor's evidence loses with distance


@dataclass(frozen=True, slots=True)
class Guess:
    """A legal config, the winner that it was adapted from, and a rough time that serves only to rank it."""

    config: Config
    donor: Winner
    score_us: float


def borrow(winners: Iterable[Winner], problem: Problem, target: Target, donors: int = DONORS) -> list[Guess]:
    """The configs of the nearest `donors` winners, adapted to be legal here: distinct, best guess first.

    Winners may be of any shape, dtype and core count, but of one back end: their times are compared.
    Those of a family that this process does not know are passed over.
    """
    winners = list(winners)
    known = {name for name in {each.config.family for each in winners} if is_known(name)}
    usable = (each for each in winners if each.config.family in known)
    guesses = []
    for donor in heapq.nsmallest(donors, usable, key=lambda each: distance(each, problem, target)):
        kind = None if donor.config == VENDOR else family(donor.config.family)
        # The model's error at the donor is taken to hold here too.
        scale = donor.latency_us / _model_us(kind, donor.problem, donor.target, donor.config)
        scale *= 1 + DOUBT_PER_DOUBLING * distance(donor, problem, target)
        for config in _adaptations(kind, donor, problem, target):
            guesses.append(Guess(config, donor, scale * _model_us(kind, problem, target, config)))
    best: dict[Config, Guess] = {}
    for guess in sorted(guesses, key=lambda guess: guess.score_us):
        best.setdefault(guess.config, guess)
    return list(best.values())


def distance(winner: Winner, problem: Problem, target: Target) -> float:
    """How little a winner says about a problem, in doublings of a dimension."""
    return abs(log2(winner.problem.m / problem.m)) + layer_distance(winner, problem, target)


def layer_distance(winner: Winner, problem: Problem, target: Target) -> float:
    """The part of the distance that does not depend on M."""
    other = winner.problem
    return (
        abs(log2(other.n / problem.n))
        + abs(log2(other.k / problem.k)) / 2
        + abs(log2(winner.target.cores / target.cores))
        + 4 * (other.element_bytes != problem.element_bytes)
        + 2 * (other.layout != problem.layout)
        + ((other.dtype, other.out_dtype, other.bias) != (problem.dtype, problem.out_dtype, problem.bias)) / 2
    )


def is_known(name: str) -> bool:
    """Whether this process can run a family. Plugins are imported only for a name that is not ours."""
    try:
        return name == VENDOR.family or bool(family(name))
    except InputError:
        return False


def _model_us(kind: Family | None, problem: Problem, target: Target, config: Config) -> float:
    if kind is None or kind.schedule is None:
        return roofline_us(problem, target)
    return estimate_us(problem, target, kind.schedule(problem, target, config.knobs))


def _adaptations(kind: Family | None, donor: Winner, problem: Problem, target: Target) -> Iterator[Config]:
    if kind is None:
        yield from filter(None, [legal_or_none(problem, target, donor.config)])
        return
    if kind.unsupported(problem, target):
        return
    space = kind.space(problem, target)
    chosen = {
        name: _closest(space[name], value) for name, value in donor.config.knobs.items() if name in space
    }
    yield from filter(None, [_repair(kind, chosen, problem, target)])


def _closest(values: Sequence[int], wanted: int) -> int:
    return min(values, key=lambda value: abs(log2((value + 1) / (wanted + 1))))


def _repair(kind: Family, knobs: Mapping[str, int], problem: Problem, target: Target) -> Config | None:
    """A legal config that keeps the knobs if it can, and else leaves the last ones to their defaults."""
    items = list(knobs.items())
    tries = ({"family": kind.name, **dict(items[:kept])} for kept in range(len(items), -1, -1))
    return next(filter(None, (legal_or_none(problem, target, config) for config in tries)), None)
