"""Configs for a problem that was never tuned, borrowed from the winners of similar ones.

A winner's knobs are moved to the closest values that suit the new problem. Those that follow the shape, such as
a tile's height, are then varied, and the cost model picks. Nothing here knows a knob by name.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from math import inf, log2
from typing import NamedTuple

from ascmm.arithmetic import round_up
from ascmm.errors import InputError
from ascmm.hardware import FRACTAL_ROWS, Target
from ascmm.operations import operation_of
from ascmm.problems import AnyProblem, Problem, as_matmul
from ascmm.records import Config, Winner
from ascmm.search_spaces import Family, IllegalConfig, estimate_us, family, guarded, legal_or_none, why_unsupported

DOUBT_PER_DOUBLING = 0.02  # what a neighbour's evidence loses with distance
DOUBT_OF_A_CHANGE = 0.02  # what the model must promise before a tuned value is given up
RANGES_PER_DOUBLING = 8  # of M

Knobs = Mapping[str, int]


class Guess(NamedTuple):
    """A legal config, and the winner that it was adapted from."""

    config: Config
    neighbour: Winner


@lru_cache(4096)
def top_of_range(problem: Problem) -> Problem:
    """The problem at the largest M of its range. A range is whole blocks of the cube, so its sizes need like tiles."""
    if problem.m <= FRACTAL_ROWS:
        return problem
    doubling_starts = 1 << (problem.m - 1).bit_length() - 1
    return replace(problem, m=round_up(problem.m, max(FRACTAL_ROWS, doubling_starts // RANGES_PER_DOUBLING)))


def borrow(winners: Iterable[Winner], problem: AnyProblem, target: Target, count: int = 4) -> list[Guess]:
    """The configs of the nearest `count` winners, adapted to be legal here: distinct, best guess first.

    Winners may be of any shape, dtype and core count. Those of a family that this process does not know, or
    that cannot run the problem, are passed over.
    """
    winners = [each for each in winners if each.problem.operation == problem.operation]
    known = filter(is_known, {each.config.family for each in winners})
    usable = {name for name in known if not why_unsupported(family(name), problem, target)}
    nearest = heapq.nsmallest(
        count,
        (each for each in winners if each.config.family in usable),
        key=lambda each: distance(each, problem, target),
    )
    scored, search = [], _Search(problem, target)
    for neighbour in nearest:
        apart = distance(neighbour, problem, target)
        with suppress(IllegalConfig), guarded(family(neighbour.config.family)):
            for config, model_us in _adaptations(neighbour, search):
                if model_us is None or (not apart and config == neighbour.config):
                    # It has no estimate, or needs none: first if it is the nearest, and else last.
                    scored.append((0 if neighbour is nearest[0] else inf, config, neighbour))
                else:
                    scored.append((model_us * (1 + DOUBT_PER_DOUBLING * apart), config, neighbour))
    guesses: dict[Config, Guess] = {}
    for _, config, neighbour in sorted(scored, key=lambda each: each[0]):
        guesses.setdefault(config, Guess(config, neighbour))
    return list(guesses.values())


def distance(winner: Winner, problem: AnyProblem, target: Target) -> float:
    """How little a winner says about a problem, in doublings of a dimension."""
    (_, size), (_, tuned_size) = map(operation_of(problem).layer, (problem, winner.problem))
    return abs(log2(tuned_size / size)) + layer_distance(winner, problem, target)


def layer_distance(winner: Winner, problem: AnyProblem, target: Target) -> float:
    """The part of the distance that does not depend on M."""
    return operation_of(problem).distance(problem, winner.problem) + abs(log2(winner.target.cores / target.cores))


def is_known(name: str) -> bool:
    """Whether this process knows a family. Plugins are imported only for a name that is not ours."""
    try:
        return bool(family(name))
    except InputError:
        return False


class _Search:
    """For one problem. Neighbours have many variants in common, so it remembers what it has worked out."""

    def __init__(self, problem: AnyProblem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.legal, self.model_us = cache(self._legal), cache(self._model_us)

    def _legal(self, name: str, *knobs: tuple[str, int]) -> Config | None:
        """A legal config that keeps the knobs if it can, and else leaves the last ones to their defaults."""
        config = legal_or_none(self.problem, self.target, {"family": name, **dict(knobs)})
        return config if config or not knobs else self.legal(name, *knobs[:-1])

    def _model_us(self, config: Config) -> float | None:
        problem, target, schedule = self.problem, self.target, family(config.family).schedule
        return estimate_us(as_matmul(problem), target, schedule(problem, target, config)) if schedule else None


def _adaptations(neighbour: Winner, search: _Search) -> Iterator[tuple[Config, float | None]]:
    """Legal variants of a winner's config, each with the model's time if its family has a model."""
    kind, problem, target = family(neighbour.config.family), search.problem, search.target
    there, here = kind.space(neighbour.problem, neighbour.target), kind.space(problem, target)
    chosen = _chosen_knobs(kind, neighbour, there)
    moved = {name: _move(value, there.get(name), here.get(name)) for name, value in chosen.items()}
    # A table that was tuned for repeatable sums keeps them.
    may_reorder = kind.reorders_sum(neighbour.problem, kind.complete(neighbour.problem, neighbour.target, chosen))
    in_order = dict(kind.same_order) if kind.same_order.items() <= neighbour.config.items() else {}
    shaped = [name for name in here if name in moved and here[name] != there.get(name)]
    for at, knobs in enumerate(_variants(moved, shaped, here)):
        config = search.legal(kind.name, *(in_order | dict(knobs)).items())
        if config and (may_reorder or not kind.reorders_sum(problem, config)):
            if (model_us := search.model_us(config)) is None:
                yield config, None
                return
            yield config, model_us * (1 + DOUBT_OF_A_CHANGE * (at > 0))


def _chosen_knobs(kind: Family, neighbour: Winner, space: Mapping[str, Sequence[int]]) -> Knobs:
    """The knobs that were searched or set by hand. The rest follow from these, and are worked out anew."""
    knobs = {name: value for name, value in neighbour.config.items() if name in kind.knobs}
    searched = {name: knobs[name] for name in space if name in knobs}
    derived = kind.complete(neighbour.problem, neighbour.target, searched)
    return searched | {name: value for name, value in knobs.items() if derived[name] != value}


def _move(value: int, there: Sequence[int] | None, here: Sequence[int] | None) -> int:
    """The value among `here` that is closest; a value from outside the usual space stays."""
    if not here or (there and value not in there):
        return value
    return min(here, key=lambda other: abs(log2((other + 1) / (value + 1))))


def _variants(knobs: Knobs, shaped: list[str], space: Mapping[str, Sequence[int]]) -> Iterator[Knobs]:
    yield knobs
    yield {name: value for name, value in knobs.items() if name not in shaped}
    for name in shaped:
        below = max((value for value in space[name] if value < knobs[name]), default=None)
        above = min((value for value in space[name] if value > knobs[name]), default=None)
        yield from ({**knobs, name: value} for value in (below, above) if value is not None)
    yield {}
    # The first knob decides how evenly the tiles divide among the cores, and the defaults of the others follow it.
    for name in list(knobs)[:1]:
        yield from ({name: value} for value in space.get(name, ()) if knobs[name] / 2 < value <= knobs[name] * 2)
