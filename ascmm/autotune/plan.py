"""What a run has to do, and in which order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ascmm.autotune.settings import Settings
from ascmm.autotune.site import Host
from ascmm.hardware import roofline_us
from ascmm.records import VENDOR, Problem, Provenance, Shape, Target, Winner
from ascmm.search_spaces import IllegalConfig, family, legal_or_none, resolve, why_unsupported, why_untunable

FIRST_ROUND_TRIALS = 16
FIRST_WAVE, LARGEST_WAVE = 8, 256

Key = tuple[Problem, Target]


@dataclass(frozen=True)
class Case:
    """One shape on one target."""

    shape: Shape
    target: Target

    @property
    def key(self) -> Key:
        return self.shape.problem, self.target

    def __str__(self) -> str:
        return f"{self.shape.problem} on {self.target.cores} cores"


class Standings:
    """The winners so far, seen from one run's host and settings."""

    def __init__(self, winners: Sequence[Winner], host: Host, settings: Settings) -> None:
        self.winners: dict[Key, Winner] = {(each.problem, each.target): each for each in winners}
        self._provenances = host.provenances
        self._search = settings.digest(host.provenances)
        self._settings = settings

    def current(self, case: Case) -> Winner | None:
        """The case's winner, unless it is stale or may not be served."""
        winner = self.winners.get(case.key)
        return winner if winner and is_current(winner, self._provenances, self._settings) else None

    def is_done(self, case: Case, trials: int) -> bool:
        winner = self.current(case)
        return winner is not None and winner.search == self._search and winner.trials >= trials

    def state(self, case: Case) -> str:
        return "unfinished" if self.current(case) else "stale" if case.key in self.winners else "new"

    def urgency(self, case: Case) -> tuple[bool, float]:
        """First what has no current winner, by its time in a forward pass; then by the time left to gain."""
        floor_us = roofline_us(*case.key)
        if winner := self.current(case):
            return False, case.shape.count * (winner.latency_us - floor_us)
        stale = self.winners.get(case.key)
        return True, case.shape.count * (stale.latency_us if stale else floor_us)


def is_current(winner: Winner, provenances: Mapping[str, Provenance], settings: Settings) -> bool:
    """Whether a stored winner may stay. One of a plugin that is not loaded is judged by its toolchain alone."""
    if winner.config.family not in provenances:
        return not settings.deterministic and replace(winner.provenance, kernel="") == provenances["vendor"]
    config = legal_or_none(winner.problem, winner.target, winner.config)
    fresh = winner.provenance == provenances[winner.config.family]
    return fresh and config is not None and settings.may_serve(winner.problem, config)


def why_skipped(case: Case, settings: Settings) -> str | None:
    """Why none of the families can run the case."""
    reasons = [_why_not(name, *case.key) for name in settings.families]
    return why_untunable(case.shape.problem) or ("; ".join(dict.fromkeys(map(str, reasons))) if all(reasons) else None)


def rounds(trials: int, timed: bool) -> Iterator[int]:
    """The totals to reach in turn. Against the clock, every shape gets a few trials before any gets many."""
    total = FIRST_ROUND_TRIALS
    while timed and total < trials:
        yield total
        total *= 2
    yield trials


def waves(cases: Sequence[Case]) -> Iterator[Sequence[Case]]:
    """Groups that run side by side. A case learns only from earlier waves, which makes runs repeatable."""
    start, size = 0, FIRST_WAVE
    while wave := cases[start : start + size]:
        yield wave
        start, size = start + size, min(2 * size, LARGEST_WAVE)


def _why_not(name: str, problem: Problem, target: Target) -> str | None:
    if name != "vendor":
        return why_unsupported(family(name), problem, target)
    try:
        resolve(problem, target, VENDOR)
    except IllegalConfig as error:
        return str(error)
    return None
