"""The winners of one chip and back end, indexed to answer for any problem."""

import heapq
import logging
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from ascmm.db.reader import Findings
from ascmm.errors import InputError
from ascmm.hardware import Target
from ascmm.lookup.neighbours import Guess, borrow, is_known, layer_distance, top_of_range
from ascmm.operations import operation_of
from ascmm.problems import AnyProblem, Problem
from ascmm.provenance import is_stale
from ascmm.records import VENDOR, Config, Verdict, Winner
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
        self._failed: dict[AnyProblem, list[Verdict]] = {}
        for failure in (each for each in self.failures if _bars_config(each, target)):
            self._failed.setdefault(failure.problem, []).append(failure)
        self._layers: dict[tuple[Hashable, int], dict[int, Winner]] = {}
        for winner in self.winners:
            layer, m = _layer(winner.problem, winner.target)
            self._layers.setdefault(layer, {})[m] = winner
        self._near: dict[Hashable, list[Winner]] = {}
        self._by_range: dict[Hashable, list[Guess]] = {}
        self._stale: dict[Hashable, bool] = {}
        self._unknown_families: set[str] = set()

    def tuned(self, problem: AnyProblem, target: Target) -> dict[int, Winner]:
        """The winners of this problem's layer, by M."""
        return self._layers.get(_layer(problem, target)[0], {})

    def is_wrong(self, problem: AnyProblem, config: Config) -> bool:
        """Whether the file says that this config failed for this problem, however its knobs were spelt then.

        The failure of another revision of the kernel ends once today's has won with that config.
        """
        failures = self._failed.get(problem, ())
        if not (revisions := {each.provenance.kernel for each in failures if _is_of(each, config)}):
            return False
        today, (layer, m) = fingerprint(config.family), operation_of(problem).layer(problem)
        winners = (tuned[m] for key, tuned in self._layers.items() if key[0] == layer and m in tuned)
        return today in revisions or not any(
            each.provenance.kernel == today and each.config == config for each in winners
        )

    def choose(self, problem: AnyProblem, target: Target) -> Choice:
        if reason := why_untunable(problem):
            raise InputError(f"{problem}: {reason}")
        for choice in self._candidates(problem, target):
            if not self.is_wrong(problem, choice.config):
                return choice
        raise InputError(f"{problem}: no kernel family runs this correctly on {target.soc}")

    def glance(self, problem: AnyProblem, target: Target) -> Choice:
        """The evidence that `choose` will have, without its search. A neighbour's config is not yet made legal."""
        if own := self._own(problem, target):
            return own
        nearby = self._winners_around(problem, target) or self._winners_near(problem, target)
        if not nearby:
            return Choice(problem, target, Config(), "default")
        return self._borrowed(problem, target, Guess(nearby[0].config, nearby[0]))

    def _candidates(self, problem: AnyProblem, target: Target) -> Iterator[Choice]:
        """The best first. The later ones take longer to find."""
        if own := self._own(problem, target):
            yield own
        yield from (self._borrowed(problem, target, guess) for guess in self._guesses(problem, target))
        if config := default_config(problem, target):
            yield Choice(problem, target, config, "default")
            others = default_configs(problem, target, families())
            yield from (Choice(problem, target, each, "default") for each in others)

    def _own(self, problem: AnyProblem, target: Target) -> Choice | None:
        own = self.tuned(problem, target).get(_layer(problem, target)[1])
        if own and self._is_sound(own) and (config := legal_or_none(problem, target, own.config)):
            return Choice(problem, target, config, "exact", own, self._is_stale(own), _gain_us(own))
        return None

    def _borrowed(self, problem: AnyProblem, target: Target, guess: Guess) -> Choice:
        (config, neighbour), evidence = guess, self._winners_around(problem, target)
        gain_us = min((_gain_us(each) if self._is_sound(each) else 0 for each in evidence), default=0)
        stale = any(map(self._is_stale, [neighbour, *evidence] if gain_us else [neighbour]))
        return Choice(problem, target, config, "nearest", neighbour, stale, 0 if config == VENDOR else gain_us)

    def _guesses(self, problem: AnyProblem, target: Target) -> Iterator[Guess]:
        """A server meets thousands of M, and a search takes milliseconds. So one search serves a whole range of M."""
        winners = self._winners_near(problem, target)
        if isinstance(problem, Problem):
            top = top_of_range(problem)
            if (top, target) not in self._by_range:
                self._by_range[top, target] = borrow(winners, top, target, NEIGHBOURS)
            for config, neighbour in self._by_range[top, target]:
                if legal := legal_or_none(problem, target, config):
                    yield Guess(legal, neighbour)
        yield from borrow(winners, problem, target, NEIGHBOURS)

    def _winners_around(self, problem: AnyProblem, target: Target) -> list[Winner]:
        """Those at the tuned M on each side of this one, the nearer first, if they are near enough to be evidence."""
        tuned, (_, m) = self.tuned(problem, target), _layer(problem, target)
        if not tuned or not min(tuned) / EVIDENCE_RATIO <= m <= max(tuned) * EVIDENCE_RATIO:
            return []
        below = max((each for each in tuned if each <= m), default=min(tuned))
        above = min((each for each in tuned if each >= m), default=max(tuned))
        return [tuned[below], tuned[above]] if m * m <= below * above else [tuned[above], tuned[below]]

    def _winners_near(self, problem: AnyProblem, target: Target) -> list[Winner]:
        layer, _ = _layer(problem, target)
        if layer not in self._near:
            usable = (list(filter(self._is_sound, tuned.values())) for tuned in self._layers.values())
            alike = (tuned for tuned in usable if tuned and tuned[0].problem.operation == problem.operation)
            nearest = heapq.nsmallest(NEAR_LAYERS, alike, key=lambda tuned: layer_distance(tuned[0], problem, target))
            self._near[layer] = [winner for tuned in nearest for winner in tuned]
        return self._near[layer]

    def _is_stale(self, winner: Winner) -> bool:
        """Remembered, since it reads CANN's version from the disk."""
        provenance, name = key = winner.provenance, winner.config.family
        if key not in self._stale:
            self._stale[key] = is_stale(provenance, winner.target.backend, fingerprint(name))
        return self._stale[key]

    def _is_sound(self, winner: Winner) -> bool:
        """A wrong kernel may be fast because it skips work, so its time is no evidence for another."""
        name = winner.config.family
        if not (known := is_known(name)) and name not in self._unknown_families:
            self._unknown_families.add(name)
            cause = "which was removed: tune its shapes again" if name in REMOVED else "whose plugin is not loaded"
            log.warning("Passing over the winners of the family %r, %s.", name, cause)
        return known and not self.is_wrong(winner.problem, winner.config)


def _layer(problem: AnyProblem, target: Target) -> tuple[tuple[Hashable, int], int]:
    layer, m = operation_of(problem).layer(problem)
    return (layer, target.cores), m


def _is_of(failure: Verdict, config: Config) -> bool:
    """A config that was stored before a knob existed lacks it."""
    is_same_family = failure.config.family == config.family
    return is_same_family and config in (failure.config, legal_or_none(failure.problem, failure.target, failure.config))


def _bars_config(failure: Verdict, target: Target) -> bool:
    """A wrong output counts wherever it was seen. Only a user's kernel can tell whether it was mended since."""
    if failure.target.soc != target.soc or failure.config.family.startswith(USER_KERNEL):
        return False
    return failure.status == "wrong" or (failure.status != "illegal" and failure.target.backend == target.backend)


def _gain_us(winner: Winner) -> float:
    """The time that a winner saves over the vendor's op, as far as that is known."""
    return 0 if winner.config == VENDOR or winner.vendor_us is None else max(0, winner.vendor_us - winner.latency_us)
