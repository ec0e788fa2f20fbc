"""Whether a config may run, and if not, why. Every other part asks here."""

import logging
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

from ascmm.errors import InputError
from ascmm.hardware import Target
from ascmm.operations import Baseline, operation_of
from ascmm.problems import AnyProblem
from ascmm.records import Config
from ascmm.search_spaces.description import Family
from ascmm.search_spaces.registry import families, family

LARGEST_KNOB = 2**24
_warn_once = cache(logging.getLogger(__name__).warning)


class IllegalConfig(InputError):
    """A config breaks a rule. The message is the rule's reason."""


@contextmanager
def guarded(kind: Family) -> Iterator[None]:
    """Turn an exception in a family's own code into a refusal, so that a plugin's bug stops no other family."""
    try:
        yield
    except IllegalConfig:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"{kind.name} raised {error!r} at {Path(place.filename).name}:{place.lineno}"
        _warn_once("The family %s", reason)
        raise IllegalConfig(reason) from error


def why_untunable(problem: AnyProblem) -> str | None:
    """Why no kernel of any family can run this problem."""
    return operation_of(problem).why_untunable(problem)


def why_unsupported(kind: Family, problem: AnyProblem, target: Target) -> str | None:
    """Why no config of this family can run this problem."""
    if not kind.computes(problem):
        return kind.why_not_for(problem)
    if reason := kind.why_not_on(target):
        return reason
    try:
        with guarded(kind):
            return why_untunable(problem) or kind.why_not_for(problem) or kind.unsupported(problem, target)
    except IllegalConfig as error:
        return str(error)


def resolve(problem: AnyProblem, target: Target, config: Mapping[str, Any]) -> Config:
    """`config` with every knob filled in; raises `IllegalConfig` with the first rule that it breaks."""
    if not isinstance(config.get("family"), str):
        raise IllegalConfig('a config names its family, as in {"family": "direct"}')
    kind, given = family(config["family"]), Config(config).knobs
    if reason := why_unsupported(kind, problem, target):
        raise IllegalConfig(reason)
    for name, value in given.items():
        if name not in kind.knobs:
            raise IllegalConfig(f"{kind.name} has no knob {name!r}; its knobs: {', '.join(kind.knobs) or 'none'}")
        if not isinstance(value, Integral) or not kind.knobs[name] <= int(value) <= LARGEST_KNOB:
            raise IllegalConfig(f"{name} is a whole number from {kind.knobs[name]} to 2^24, not {value!r}")
    with guarded(kind):
        knobs = kind.complete(problem, target, given)
        for holds, reason in kind.rules(problem, target, knobs):
            if not holds:
                raise IllegalConfig(reason)
        return kind.config(knobs)


def legal_or_none(problem: AnyProblem, target: Target, config: Mapping[str, Any]) -> Config | None:
    try:
        return resolve(problem, target, config)
    except IllegalConfig:
        return None


def default_configs(problem: AnyProblem, target: Target, names: Iterable[str]) -> list[Config]:
    """The defaults of those of the families that can run the problem."""
    return list(filter(None, (legal_or_none(problem, target, {"family": name}) for name in names)))


def default_config(problem: AnyProblem, target: Target) -> Config | None:
    """The defaults of the first kernel that can run the problem."""
    # Ours first: listing all families imports every installed plugin.
    found = default_configs(problem, target, ["direct", "mdl", "w8a8", "w4a8"])
    found = found or default_configs(problem, target, families())
    return next((config for config in found if config.knobs), None)


def hand_rule(problem: AnyProblem, target: Target) -> tuple[AnyProblem, Config] | None:
    return _if_legal(operation_of(problem).baseline(problem, target), target)


def cann_default(problem: AnyProblem, target: Target) -> tuple[AnyProblem, Config] | None:
    return _if_legal(operation_of(problem).vendor_tiling(problem, target), target)


def _if_legal(baseline: Baseline | None, target: Target) -> tuple[AnyProblem, Config] | None:
    if baseline and (config := legal_or_none(baseline[0], target, baseline[1])):
        return baseline[0], config
    return None
