"""A kernel with its arguments: what a family's `plan` gives to a back end."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from ascmm.hardware import Target
from ascmm.operations import TensorSpec, operation_of
from ascmm.problems import AnyProblem
from ascmm.records import Config
from ascmm.search_spaces import family

# PyAsc generates code through one global builder. Meanwhile, no other thread can even make one of its structs.
compiling = threading.RLock()


@dataclass(frozen=True)
class Pointer:
    """A pointer argument, which the back end aims at the operation's tensor called `operand`.

    `dtype` is the element type that the kernel declares. Where the problem has no such operand, the kernel
    gets a pointer that it must not follow.
    """

    operand: str
    dtype: str
    native: bool = False  # bf16 is declared as itself where PyAsc has it, and not as fp16
    offset_bytes: int = 0  # from the start of that tensor, where several arguments share its memory


@dataclass(frozen=True)
class Launch:
    """An `@asc.jit` kernel and, by name, what it takes: integers, `Pointer`s, structs and constants."""

    kernel: Any
    blocks: int
    arguments: Mapping[str, Any]
    workspaces: tuple[TensorSpec, ...] = ()  # further tensors, which the back end allocates
    options: Mapping[str, Any] = field(default_factory=dict)  # for the compiler, over those of `@asc.jit`
    bypassing_l2: tuple[str, ...] = ()  # tensors that an NPU reads without keeping them in L2; simulators ignore this

    def tensors(self, problem: AnyProblem) -> list[TensorSpec]:
        return [*operation_of(problem).tensors(problem), *self.workspaces]


def plan(problem: AnyProblem, target: Target, config: Config) -> Launch:
    """The launch that runs a config from `search_spaces.resolve`. For the vendor's op, a torch call instead."""
    planner = family(config.family).plan
    with compiling:
        return (resolve_name(planner) if isinstance(planner, str) else planner)(problem, target, config)
