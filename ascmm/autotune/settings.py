"""What a search may try, and what may win it."""

import hashlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ascmm.errors import InputError
from ascmm.hardware import SHIPPED_PROFILE, Profile, Target
from ascmm.problems import AnyProblem
from ascmm.records import Config, Provenance, Winner
from ascmm.search_spaces import families, family, legal_or_none, why_unsupported, why_untunable
from ascmm.search_spaces.legality import LARGEST_KNOB
from ascmm.shapes.values import parse_size
from ascmm.shapes.yaml_file import Node, load_yaml

SAMPLERS = "gap", "tpe", "random", "exhaustive"
MOST_TRIALS = 10**9  # stands for no limit
ENOUGH = "+"  # ends the digest of a winner whose search stopped early, as only a default run does
MOST_COMBINATIONS = 1_000_000  # of one family's values, for one shape

KnobValues = Mapping[str, Mapping[str, tuple[int, ...]]]  # by family, then by knob


@dataclass(frozen=True)
class Settings:
    families: tuple[str, ...]
    knob_values: KnobValues = field(default_factory=dict)  # in place of a family's own
    deterministic: bool = False
    sampler: str = "gap"
    seed: int = 0
    profile: Profile = SHIPPED_PROFILE
    retry_failed: bool = False
    provenances: Mapping[str, Provenance] = field(default_factory=dict)  # of a trial of each loaded family
    trials: int = MOST_TRIALS  # of each shape, earlier runs included
    may_stop_early: bool = False  # and a layer's shapes may share their trials
    deadline: float = math.inf  # on the monotonic clock

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def why_skipped(self, problem: AnyProblem, target: Target) -> str | None:
        """Why none of the families can run a problem."""
        kinds = [kind for kind in map(family, self.families) if kind.computes(problem)]
        if any(not why_unsupported(kind, problem, target) for kind in kinds):
            return None
        kinds = [kind for kind in kinds if not kind.why_not_on(target)] or kinds  # the run has named those already
        reasons = dict.fromkeys(str(why_unsupported(kind, problem, target)) for kind in kinds)
        return why_untunable(problem) or "; ".join(reasons) or "no family computes it"

    def may_serve(self, problem: AnyProblem, config: Config) -> bool:
        return not self.deterministic or bool(family(config.family).is_deterministic(problem, config.knobs))

    def may_win(self, problem: AnyProblem, config: Config) -> bool:
        return config.family in self.families and self.may_serve(problem, config)

    def may_try(self, problem: AnyProblem, config: Config) -> bool:
        chosen = self.knob_values.get(config.family, {})
        return self.may_win(problem, config) and all(config.get(knob, 0) in chosen[knob] for knob in chosen)

    def incumbent(self, winner: Winner) -> Config | None:
        """The config of a stored winner, stale or not, if it may be timed again to defend its place."""
        is_loaded = winner.config.family in self.provenances
        config = legal_or_none(winner.problem, winner.target, winner.config) if is_loaded else None
        return config if config and self.may_serve(winner.problem, config) else None

    def is_current(self, winner: Winner, timed_problem: AnyProblem | None = None) -> bool:
        """Whether a stored winner still holds. If its plugin is not loaded, only its toolchain is compared."""
        if timed_problem not in (None, winner.timed_problem):
            return False
        provenance = replace(winner.provenance, live_rows="")
        if winner.config.family not in self.provenances:
            return not self.deterministic and replace(provenance, kernel="") in self.provenances.values()
        return provenance == self.provenances[winner.config.family] and self.incumbent(winner) is not None

    def is_final(self, winner: Winner) -> bool:
        """Whether the search that chose a current winner has left nothing for this one to do."""
        has_enough = winner.trials >= self.trials or (self.may_stop_early and winner.search.endswith(ENOUGH))
        return has_enough and winner.search.removesuffix(ENOUGH) == self.digest(winner.problem)

    def digest(self, problem: AnyProblem) -> str:
        """A hash of the search settings. If it is unchanged, the shape is not tuned again."""
        names = sorted(name for name in self.families if not family(name).why_not_for(problem))
        spaces = [(name, self.provenances[name], sorted(self.knob_values.get(name, {}).items())) for name in names]
        return hashlib.sha256(repr((spaces, self.deterministic, self.sampler)).encode()).hexdigest()[:12]


def read_space_file(path: Path | str) -> KnobValues:
    """A YAML file that maps family to knob to values."""
    knob_values = {}
    for name, node in load_yaml(Path(path)).mapping(families()).items():
        least = family(name).knobs
        knobs = {knob: _values(values, knob, least[knob]) for knob, values in node.mapping(least).items()}
        if math.prod(map(len, knobs.values())) > MOST_COMBINATIONS:
            raise node.error(f"the values of {name} are over the limit of {MOST_COMBINATIONS:,} combinations")
        knob_values[name] = knobs
    return knob_values


def _values(node: Node, knob: str, least: int) -> tuple[int, ...]:
    if not node.items():
        raise node.error(f"{knob} lists no value")
    return tuple(sorted({item.parse(partial(_value, knob, least)) for item in node.items()}))


def _value(knob: str, least: int, text: str) -> int:
    switches = {"0": 0, "false": 0, "true": 1}
    value = switches[text.lower()] if text.lower() in switches else parse_size(text, knob, LARGEST_KNOB)
    if value < least:
        raise InputError(f"{knob} must be at least {least}, not {text}")
    return value
