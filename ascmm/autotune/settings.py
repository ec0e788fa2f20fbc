"""What a search may try, and what may win it."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ascmm.errors import InputError
from ascmm.hardware import SHIPPED_PROFILE, Profile
from ascmm.records import VENDOR, Config, Problem, Provenance
from ascmm.search_spaces import families, family
from ascmm.search_spaces.legality import LARGEST_KNOB
from ascmm.shapes.values import parse_size
from ascmm.shapes.yaml_file import Node, load_yaml

MOST_TRIALS = 10**9  # stands for no limit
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

    def may_serve(self, problem: Problem, config: Config) -> bool:
        if not self.deterministic or config == VENDOR:
            return True
        return bool(family(config.family).is_deterministic(problem, config.knobs))

    def may_win(self, problem: Problem, config: Config) -> bool:
        return config.family in self.families and self.may_serve(problem, config)

    def may_try(self, problem: Problem, config: Config) -> bool:
        chosen = self.knob_values.get(config.family, {})
        return self.may_win(problem, config) and all(config[knob] in chosen[knob] for knob in chosen)

    def digest(self, provenances: Mapping[str, Provenance]) -> str:
        """Equal for two searches if the end of one leaves nothing to do for the other."""
        spaces = [
            (name, provenances[name], sorted(self.knob_values.get(name, {}).items())) for name in sorted(self.families)
        ]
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
