"""What all instructions share.

Fields are in the order of Ascend C's parameter structs. Addresses are in bytes, and come with each execution.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.memory import Place
from ascmm.simulator.work import Work

if TYPE_CHECKING:
    from ascmm.simulator.core import Core


def within(least: int, most: int) -> Any:
    """A field with its valid range. A count of 0 is outside it, because the device then silently does nothing."""
    return field(metadata={"range": (least, most)})


def only(value: int) -> Any:
    """A field that selects a feature which the simulator lacks."""
    return field(metadata={"only": value})


@dataclass(frozen=True)
class Instruction:
    location: str
    places: tuple[Place, ...]  # the destination, then the sources
    routes: ClassVar[set[tuple[str, ...]]] = {()}

    def __post_init__(self) -> None:
        name, route = type(self).__name__, tuple(place.memory for place in self.places)
        if route not in self.routes:
            raise Unsupported(f"{name} between {' and '.join(route)} ({self.location})")
        for each in fields(self):
            value = getattr(self, each.name)
            if value != each.metadata.get("only", value):
                raise Unsupported(f"{name} with {each.name}={value} ({self.location})")
            if (limits := each.metadata.get("range")) and not limits[0] <= value <= limits[1]:
                raise Fault(self.location, f"{name}.{each.name} is {value}; the field holds {limits[0]} to {limits[1]}")

    @classmethod
    def position(cls, name: str) -> int:
        """Of a field in the parameter struct."""
        return cls.__match_args__.index(name) - len(Instruction.__match_args__)

    @cached_property
    def works(self) -> tuple[Work, ...]:
        return (self.work,)

    @cached_property
    def work(self) -> Work:
        return self.describe()

    def describe(self) -> Work:
        raise NotImplementedError

    def execute(self, core: Core, *addresses: int) -> None:
        raise NotImplementedError
