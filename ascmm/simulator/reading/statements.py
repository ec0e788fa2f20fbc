"""A kernel reduced to scalar arithmetic, control flow and effects.

A value is Python text: the name of a variable, or a literal.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ascmm.simulator.memory import Place


class Tensor(NamedTuple):
    place: Place
    address: str
    bypasses_l2: str = "0"  # a kernel may decide this as it runs

    def as_type(self, dtype: str) -> "Tensor":
        return self._replace(place=self.place._replace(dtype=dtype))


@dataclass(frozen=True)
class Assign:
    name: str
    expression: str


@dataclass(frozen=True)
class Issue:
    """An instruction. `make` builds it from its fields; the addresses affect its result, but not its time."""

    make: Callable[..., Any]
    fields: list[str]
    addresses: list[str]
    stores: bool = False  # its first address is in GM
    loads: bool = False  # its second is
    combines: bool = False  # its second and third are in UB, where their distance does affect its time
    crosses_cores: bool = False
    peeks: bool = False  # the scalar unit reads GM


@dataclass(frozen=True)
class Invoke:
    """`function(machine, *arguments)`."""

    function: Callable[..., None]
    arguments: list[str]


@dataclass(frozen=True)
class Body:
    statements: list["Statement"]
    yields: list[str]


@dataclass(frozen=True)
class Loop:
    index: str
    bounds: list[str]
    carried: dict[str, str]  # each variable that the body yields, with its first value
    body: Body


@dataclass(frozen=True)
class Branch:
    condition: str
    results: list[str]
    then: Body
    otherwise: Body


Statement = Assign | Issue | Invoke | Loop | Branch
