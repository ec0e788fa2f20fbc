"""What a kernel family tells the tuner about itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

from ascmm import provenance
from ascmm.arithmetic import Number
from ascmm.hardware import Target, chip
from ascmm.operations import MATMUL, Operation
from ascmm.operations.base import P
from ascmm.problems import AnyProblem, Problem
from ascmm.records import Config

Knobs = Mapping[str, Number]
Rule = tuple[Number, str]  # whether it holds, and the reason to give where it does not


@dataclass(frozen=True)
class Schedule:
    """A tiling in terms that no family owns, from which the cost model estimates a time."""

    tile_m: Number  # the output block in L0C
    tile_n: Number
    tile_k: Number  # the depth of one copy into L1
    base_k: Number  # the depth of one Mmad
    blocks: Number
    l1_stages: Number = 1
    l0_stages: Number = 1
    l0c_stages: Number = 1
    unit_flag: Number = 0  # a store overlaps the Mmads on both sides of it
    split_k: Number = 1
    region_m: Number = 0  # the output that a core takes at a time; 0 is one tile
    region_n: Number = 0
    x_reuse: Number = 1  # the tiles that one copy of an x panel serves
    weight_reuse: Number = 1
    band_tiles: Number = 0  # the tiles along M that the cores finish before they move along N; 0 is all
    staggered: Number = 0
    api_round: str = ""  # for the Matmul API, the profile's constant for the scalar time of one round
    x_tile_k: Number = 0  # the depth of one copy of x, if it is not `tile_k`
    sum_stages: Number = 2  # of the ring through which vector cores take the sums, where the problem needs them
    sum_piece: Number = 16  # the rows that one of them takes at a time
    weight_stages: Number = 2  # the same for int4 weights, which they widen
    weight_piece: Number = 16
    shifts: Number = 0  # the parts of `split_k` take turns at being the longer ones


@dataclass(frozen=True)
class Family(Generic[P]):
    """One kernel, its knobs and its rules.

    `complete`, `rules`, `schedule` and `reorders_sum` are called with integer knobs, and with numpy columns of
    them: write them with `&`, `|` and `ascmm.search_spaces.arithmetic`.
    """

    name: str
    knobs: Mapping[str, int]  # every knob, with its least value
    space: Callable[[P, Target], Mapping[str, Sequence[int]]]  # the values to search, of some knobs
    complete: Callable[[P, Target, Knobs], Knobs]  # fills in the knobs that are left out
    rules: Callable[[P, Target, Knobs], Iterable[Rule]]
    plan: Callable[[P, Target, Config], Any] | str  # gives the `Launch`; or "module:function" of that
    sources: tuple[Path, ...] = ()  # a change to the code in these, or in a plugin's own, makes results stale
    unsupported: Callable[[P, Target], str | None] = lambda problem, target: None
    schedule: Callable[[P, Target, Knobs], Schedule] | None = None  # without it the search has no prior
    reorders_sum: Callable[[P, Knobs], Number] = lambda problem, knobs: False  # from run to run
    architectures: tuple[str, ...] = ("c220",)
    same_order: Mapping[str, int] = field(default_factory=dict)  # the knobs at which all tiles sum K in one order
    revision: str = ""  # of a built-in kernel, in place of `sources`: changed whenever what it emits changes
    operation: Operation | None = MATMUL  # what it computes; None for every operation
    needs_device: bool = False
    dtypes: tuple[str, ...] = ("fp16", "bf16", "fp32", "int8")  # of a matmul's x
    variants: frozenset[str] = frozenset()  # those of `Problem.variants` that it can run
    plain: bool = True  # whether it also runs problems that have no variant

    @cached_property
    def fingerprint(self) -> str:
        """The kernel's part of a provenance."""
        return self.revision + (provenance.fingerprint(*self.sources) if self.sources else "")

    def config(self, knobs: Knobs) -> Config:
        return Config(family=self.name, **{name: int(knobs[name]) for name in self.knobs})

    def computes(self, problem: AnyProblem) -> bool:
        return self.operation is None or self.operation.name == problem.operation

    def why_not_for(self, problem: AnyProblem) -> str | None:
        """Why it is not meant for this kind of problem, whatever the sizes."""
        if not self.computes(problem):
            return f"{self.name} does not compute {problem.operation}"
        if self.operation and isinstance(problem, Problem) and problem.dtype not in self.dtypes:
            return f"{self.name} does not take {problem.dtype}"
        if self.operation and (missing := problem.variants - self.variants):
            return f"{self.name} does not take {' or '.join(sorted(missing))}"
        return None if self.plain or problem.variants else f"{self.name} does not take a plain matmul"

    def why_not_on(self, target: Target) -> str | None:
        if chip(target.soc).architecture not in self.architectures:
            return f"{self.name} does not run on {target.soc}"
        if self.needs_device and target.simulated:
            return f"{self.name} runs on the npu back end only, not on {target.backend}"
        return None

    def order_knobs(self, problem: AnyProblem) -> Mapping[str, int]:
        """The knob values that a deterministic config has. Integer sums are exact in any order."""
        return {} if isinstance(problem, Problem) and problem.scheme.is_exact else self.same_order

    def is_deterministic(self, problem: P, knobs: Knobs) -> Number:
        """Whether equal rows give equal results, within a batch and from run to run."""
        holds = self.reorders_sum(problem, knobs) == 0
        for name, value in self.order_knobs(problem).items():
            holds = holds & (knobs[name] == value)
        return holds
