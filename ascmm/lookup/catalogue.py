"""The winners of one chip and back end, indexed to answer for any problem."""

import heapq
import logging
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from ascmm.errors import InputError
from ascmm.hardware import Target
from ascmm.lookup.neighbours import borrow, is_known, layer_distance
from ascmm.operations import operation_of
from ascmm.provenance import is_stale
from ascmm.records import VENDOR, AnyProblem, Config, Winner
from ascmm.search_spaces import REMOVED, default_config, fingerprint, legal_or_none, why_untunable

log = logging.getLogger(__name__)

NEIGHBOURS = 2  # to borrow from; more make a first lookup slower, and no better
NEAR_LAYERS = 8  # the layers whose winners are searched for neighbours
EVIDENCE_RATIO = 2  # how far past its smallest and largest tuned M a layer's results still count as evidence


@dataclass(frozen=True, slots=True)
class Choice:
    """What to run for a problem on a target. `config` is legal for exactly these."""

    problem: AnyProblem
    target: Target
    config: Config
    source: Literal["exact", "nearest", "default"]
    winner: Winner | None = field(default=None, repr=False)  # the problem's own, or the neighbour's
    stale: bool = False  # that winner was timed with another CANN, PyAsc, simulator or kernel
    beats_vendor: bool = False  # device times say so, at this M or on both sides of it
    gain_us: float = 0  # by how much, at the least

    @property
    def backend(self) -> str:
        return self.target.backend

    @property
    def latency_us(self) -> float | None:
        """The stored time. A borrowed or default config has none."""
        return self.winner.latency_us if self.winner and self.source == "exact" else None


class Catalogue:
    def __init__(self, winners: Iterable[Winner]) -> None:
        self.winners = list(winners)
        self._layers: dict[Hashable, dict[int, Winner]] = {}
        for winner in self.winners:
            layer, m = _layer(winner.problem, winner.target)
            self._layers.setdefault(layer, {})[m] = winner
        self._near: dict[Hashable, list[Winner]] = {}
        self._unknown_families: set[str] = set()

    def tuned(self, problem: AnyProblem, target: Target) -> dict[int, Winner]:
        """The winners of this problem's layer, by M."""
        return self._layers.get(_layer(problem, target)[0], {})

    def choose(self, problem: AnyProblem, target: Target) -> Choice:
        if reason := why_untunable(problem):
            raise InputError(f"{problem}: {reason}")
        choice, tuned = partial(Choice, problem, target), self.tuned(problem, target)
        _, m = _layer(problem, target)
        own = tuned.get(m)
        if own and self._is_usable(own) and (config := legal_or_none(problem, target, own.config)):
            return choice(config, "exact", own, _is_stale(own), _gain_us(own) > 0, _gain_us(own))
        if guesses := borrow(self._winners_near(problem, target), problem, target, NEIGHBOURS):
            config, neighbour = guesses[0]
            gain_us = 0 if config == VENDOR else _gain_around_us(tuned, m)
            return choice(config, "nearest", neighbour, _is_stale(neighbour), gain_us > 0, gain_us)
        if config := default_config(problem, target):
            return choice(config, "default")
        raise InputError(f"{problem}: no kernel family runs this on {target.soc}")

    def _winners_near(self, problem: AnyProblem, target: Target) -> list[Winner]:
        layer, _ = _layer(problem, target)
        if layer not in self._near:
            usable = (list(filter(self._is_usable, tuned.values())) for tuned in self._layers.values())
            alike = (tuned for tuned in usable if tuned and tuned[0].problem.operation == problem.operation)
            nearest = heapq.nsmallest(NEAR_LAYERS, alike, key=lambda tuned: layer_distance(tuned[0], problem, target))
            self._near[layer] = [winner for tuned in nearest for winner in tuned]
        return self._near[layer]

    def _is_usable(self, winner: Winner) -> bool:
        name = winner.config.family
        if not (known := is_known(name)) and name not in self._unknown_families:
            self._unknown_families.add(name)
            cause = "which was removed: tune its shapes again" if name in REMOVED else "whose plugin is not loaded"
            log.warning("Passing over the winners of the family %r, %s.", name, cause)
        return known


def _layer(problem: AnyProblem, target: Target) -> tuple[Hashable, int]:
    layer, m = operation_of(problem).layer(problem)
    return (layer, target.cores), m


def _is_stale(winner: Winner) -> bool:
    return is_stale(winner.provenance, winner.target.backend, fingerprint(winner.config.family))


def _gain_us(winner: Winner) -> float:
    """The time that a winner saves over the vendor's op, as far as that is known."""
    return 0 if winner.config == VENDOR or winner.vendor_us is None else max(0, winner.vendor_us - winner.latency_us)


def _gain_around_us(tuned: dict[int, Winner], m: int) -> float:
    """The smaller of the gains at the tuned M on each side of this one."""
    if not tuned or not min(tuned) / EVIDENCE_RATIO <= m <= max(tuned) * EVIDENCE_RATIO:
        return 0
    below = max((each for each in tuned if each <= m), default=min(tuned))
    above = min((each for each in tuned if each >= m), default=max(tuned))
    return min(_gain_us(tuned[below]), _gain_us(tuned[above]))
