"""The winners of one chip and back end, indexed to answer for any problem."""

import heapq
import logging
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from ascmm.db.reader import Findings
from ascmm.errors import InputError
from ascmm.hardware import Target
from ascmm.lookup.neighbours import borrow, is_known, layer_distance
from ascmm.operations import operation_of
from ascmm.provenance import is_stale
from ascmm.records import VENDOR, AnyProblem, Config, Verdict, Winner
from ascmm.search_spaces import (
    REMOVED,
    default_config,
    default_configs,
    families,
    fingerprint,
    legal_or_none,
    why_untunable,
)
from ascmm.search_spaces.registry import USER_KERNEL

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
    gain_us: float = 0  # the least that it saves over the fallback, by device times at this M or on both sides of it

    @property
    def backend(self) -> str:
        return self.target.backend

    @property
    def latency_us(self) -> float | None:
        """The stored time. A borrowed or default config has none."""
        return self.winner.latency_us if self.winner and self.source == "exact" else None


class Catalogue:
    def __init__(self, findings: Findings, target: Target) -> None:
        """The winners are those of the target's chip and back end. The failures and passes are all of a file's."""
        self.winners, self.failures, self.passes = findings
        self._wrong = {(each.problem, _key(each.config)) for each in self.failures if _bars_config(each, target)}
        self._layers: dict[Hashable, dict[int, Winner]] = {}
        for winner in self.winners:
            layer, m = _layer(winner.problem, winner.target)
            self._layers.setdefault(layer, {})[m] = winner
        self._near: dict[Hashable, list[Winner]] = {}
        self._unknown_families: set[str] = set()

    def tuned(self, problem: AnyProblem, target: Target) -> dict[int, Winner]:
        """The winners of this problem's layer, by M."""
        return self._layers.get(_layer(problem, target)[0], {})

    def is_wrong(self, problem: AnyProblem, config: Config) -> bool:
        """Whether the file says that this config failed for this problem."""
        return (problem, _key(config)) in self._wrong

    def choose(self, problem: AnyProblem, target: Target) -> Choice:
        if reason := why_untunable(problem):
            raise InputError(f"{problem}: {reason}")
        for choice in self._candidates(problem, target):
            if not self.is_wrong(problem, choice.config):
                return choice
        raise InputError(f"{problem}: no kernel family runs this correctly on {target.soc}")

    def _candidates(self, problem: AnyProblem, target: Target) -> Iterator[Choice]:
        """The best first. The later ones take longer to find."""
        choice, tuned = partial(Choice, problem, target), self.tuned(problem, target)
        _, m = _layer(problem, target)
        own = tuned.get(m)
        if own and self._is_usable(own) and (config := legal_or_none(problem, target, own.config)):
            yield choice(config, "exact", own, _is_stale(own), _gain_us(own))
        evidence = _winners_around(tuned, m)
        gain_us = min((_gain_us(each) if self._is_usable(each) else 0 for each in evidence), default=0)
        for config, neighbour in borrow(self._winners_near(problem, target), problem, target, NEIGHBOURS):
            stale = any(map(_is_stale, [neighbour, *evidence] if gain_us else [neighbour]))
            yield choice(config, "nearest", neighbour, stale, 0 if config == VENDOR else gain_us)
        if config := default_config(problem, target):
            yield choice(config, "default")
            yield from (choice(each, "default") for each in default_configs(problem, target, families()))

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


def _key(config: Config) -> Hashable:
    """A config that was stored before a knob existed lacks it, and is the same as one that has it at 0."""
    return frozenset((name, value) for name, value in config.items() if value)


def _bars_config(failure: Verdict, target: Target) -> bool:
    """A wrong output counts wherever it was seen. Only a user's kernel can tell whether it was mended since."""
    if failure.target.soc != target.soc or failure.config.family.startswith(USER_KERNEL):
        return False
    return failure.status == "wrong" or (failure.status != "illegal" and failure.target.backend == target.backend)


def _is_stale(winner: Winner) -> bool:
    return is_stale(winner.provenance, winner.target.backend, fingerprint(winner.config.family))


def _gain_us(winner: Winner) -> float:
    """The time that a winner saves over the vendor's op, as far as that is known."""
    return 0 if winner.config == VENDOR or winner.vendor_us is None else max(0, winner.vendor_us - winner.latency_us)


def _winners_around(tuned: dict[int, Winner], m: int) -> list[Winner]:
    """Those at the tuned M on each side of this one, if they are near enough to say anything of it."""
    if not tuned or not min(tuned) / EVIDENCE_RATIO <= m <= max(tuned) * EVIDENCE_RATIO:
        return []
    below = max((each for each in tuned if each <= m), default=min(tuned))
    above = min((each for each in tuned if each >= m), default=max(tuned))
    return [tuned[below], tuned[above]]
