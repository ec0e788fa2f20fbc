"""Whether a config may run, and if not, why. Every other part asks here."""

import logging
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

from ascmm.arithmetic import round_up
from ascmm.errors import InputError
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS, chip
from ascmm.records import LAYOUTS, VENDOR, Config, Problem, Target
from ascmm.search_spaces.description import Family
from ascmm.search_spaces.registry import families, family

log = logging.getLogger(__name__)

OUT_DTYPES = {"fp16": ("fp16", "fp32"), "bf16": ("bf16", "fp32"), "fp32": ("fp32",), "int8": ("int32", "fp16")}
MOST_ELEMENTS = 2**31 - 1  # a kernel's integers are int32
LARGEST_KNOB = 2**24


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
        _warn_once(reason)
        raise IllegalConfig(reason) from error


@cache
def _warn_once(reason: str) -> None:
    log.warning("The family %s", reason)


def why_untunable(problem: Problem) -> str | None:
    """Why no kernel of any family can run this problem."""
    if problem.dtype not in OUT_DTYPES:
        return f"{problem.dtype} is not supported; use one of {', '.join(OUT_DTYPES)}"
    if problem.out_dtype not in OUT_DTYPES[problem.dtype]:
        return f"{problem.dtype} inputs give {' or '.join(OUT_DTYPES[problem.dtype])}, not {problem.out_dtype}"
    if problem.layout not in LAYOUTS:
        return f"unknown weight layout {problem.layout!r}; use one of {', '.join(LAYOUTS)}"
    m, n, k = problem.m, problem.n, problem.k
    if not 0 < min(m, n, k) <= max(m, n, k) < 2**30:  # a kernel rounds them up, and doubles N
        return "M, N and K must be positive and below 2^30"
    packed = round_up(n, FRACTAL_ROWS) * round_up(k, BLOCK_BYTES // problem.element_bytes)
    for name, elements in (("x", m * k), ("weight", packed if problem.layout == "nz" else n * k), ("y", m * n)):
        if elements > MOST_ELEMENTS:
            return f"{name} has {elements:,} elements, and a kernel addresses fewer than 2^31"
    return None


def why_unsupported(kind: Family, problem: Problem, target: Target) -> str | None:
    """Why no config of this family can run this problem."""
    if chip(target.soc).architecture not in kind.architectures:
        return f"{kind.name} does not run on {target.soc}"
    try:
        with guarded(kind):
            return why_untunable(problem) or kind.unsupported(problem, target)
    except IllegalConfig as error:
        return str(error)


def resolve(problem: Problem, target: Target, config: Mapping[str, Any]) -> Config:
    """`config` with every knob filled in; raises `IllegalConfig` with the first rule that it breaks."""
    if config.get("family") == "vendor":
        return _resolve_vendor(problem, target, config)
    if not isinstance(config.get("family"), str):
        raise IllegalConfig('a config names its family, as in {"family": "direct"}')
    kind, given = family(config["family"]), Config(config).knobs
    if reason := why_unsupported(kind, problem, target):
        raise IllegalConfig(reason)
    for name, value in given.items():
        if name not in kind.knobs:
            raise IllegalConfig(f"{kind.name} has no knob {name!r}; its knobs: {', '.join(kind.knobs)}")
        if not isinstance(value, Integral) or not kind.knobs[name] <= int(value) <= LARGEST_KNOB:
            raise IllegalConfig(f"{name} is a whole number from {kind.knobs[name]} to 2^24, not {value!r}")
    with guarded(kind):
        knobs = kind.complete(problem, target, given)
        for holds, reason in kind.rules(problem, target, knobs):
            if not holds:
                raise IllegalConfig(reason)
        return Config(family=kind.name, **{name: int(knobs[name]) for name in kind.knobs})


def legal_or_none(problem: Problem, target: Target, config: Mapping[str, Any]) -> Config | None:
    try:
        return resolve(problem, target, config)
    except IllegalConfig:
        return None


def default_config(problem: Problem, target: Target) -> Config | None:
    """The defaults of the first family that can run the problem."""

    def first_legal(names: Iterable[str]) -> Config | None:
        return next(filter(None, (legal_or_none(problem, target, {"family": name}) for name in names)), None)

    # Ours first: listing all families imports every installed plugin.
    return first_legal(["direct", "mdl"]) or (None if why_untunable(problem) else first_legal(families()))


def _resolve_vendor(problem: Problem, target: Target, config: Mapping[str, Any]) -> Config:
    if len(config) > 1:
        raise IllegalConfig("vendor has no knobs")
    if target.backend != "npu":
        raise IllegalConfig("vendor runs on the npu back end only")
    if problem.dtype != problem.out_dtype or problem.layout == "nz":
        raise IllegalConfig("F.linear takes a plain floating-point weight, and gives the input's dtype")
    return VENDOR
