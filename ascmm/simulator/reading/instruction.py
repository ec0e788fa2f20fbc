"""What all instructions have in common.

Defining a subclass of `Instruction` with `ir_names` teaches it to the simulator. It becomes a dataclass, whose fields
are in the order of Ascend C's parameter structs. Addresses are in bytes, and come with each execution.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

from ascmm.hardware.architectures import SCALAR, CoreKind
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.memory import Place, Tile
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.work import Transfer, Work

UINT8, UINT16, UINT32 = 2**8 - 1, 2**16 - 1, 2**32 - 1


class Tensor(NamedTuple):
    """While a kernel is read, each of its numbers is Python text: the name of a variable, or a literal."""

    place: Place
    address: str

    def as_type(self, dtype: str) -> "Tensor":
        return self._replace(place=self.place._replace(dtype=dtype))


def within(least: int, most: int) -> Any:
    """A field with its valid range. A count of 0 is outside it, because the device then silently does nothing."""
    return field(metadata={"range": (least, most)})


def only(value: int) -> Any:
    """A field that selects a feature which the simulator lacks."""
    return within(value, value)


class Arguments(NamedTuple):
    """What an operation of the IR gives an instruction."""

    tensors: Sequence[Tensor] = ()  # the destination, then the sources
    fields: Sequence[str] = ()  # the fields that the kernel computes, as Python text
    fixed: Sequence[Any] = ()  # the fields before those, which the IR spells out
    scalars: Sequence[str] = ()  # numbers that, like addresses, change its result but not its time
    only_if: str = ""  # a condition, without which it is not issued


INSTRUCTIONS: list[tuple[re.Pattern[str], type["Instruction"]]] = []


@dataclass(eq=False)
class Instruction:
    location: str
    places: tuple[Place, ...]  # the destination, then the sources
    routes: ClassVar[set[tuple[str, ...]]] = {()}  # the memories that `places` may lie in
    needs: ClassVar[str] = ""  # one of a `CoreKind`'s features
    dtypes: ClassVar[tuple[str, ...]] = ()  # if only some types will do
    writes_other_cores: ClassVar[bool] = False  # its destination may be in their memory
    crosses_cores: ClassVar[bool] = False  # it needs the other cores, so the kernel yields it to its caller

    # Operations and `asc.inline` fragments. A fragment is spelt out again here, not imported from the kernel, so
    # that a kernel cannot change its C++ without the simulator being taught what the new text means.
    ir_names: ClassVar[tuple[str | re.Pattern[str], ...]] = ()

    def __init_subclass__(cls) -> None:
        dataclass(eq=False)(cls)
        for name in vars(cls).get("ir_names", ()):
            INSTRUCTIONS.append((re.compile(re.escape(name)) if isinstance(name, str) else name, cls))

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        """None for a form of the operation that this class does not model. Most take tensors, then their fields."""
        tensors = list(takewhile(lambda operand: isinstance(operand, Tensor), operands))
        match operands[len(tensors) :]:
            case [*numbers, list(struct)]:
                return Arguments(tensors, [*numbers, *struct])
            case numbers:
                return Arguments(tensors, numbers) if len(numbers) == cls.field_count() else None

    def __post_init__(self) -> None:
        if (route := tuple(place.memory for place in self.places)) not in self.routes:
            raise Unsupported(f"{self.title} between {' and '.join(route)} ({self.location})")
        for each in _ranges(type(self)):  # type: ignore[arg-type]
            self.require_range(*each)

    def require_range(self, name: str, least: int, most: int) -> None:
        if not least <= (value := getattr(self, name)) <= most:
            if least == most:
                raise Unsupported(f"{self.title} with {name}={value} ({self.location})")
            raise Fault(self.location, f"{self.title}.{name} is {value}; the field holds {least} to {most}")

    def check(self, kind: CoreKind) -> None:
        """Raise unless this kind of core has it for the types of its operands."""
        if self.dtypes:
            self.require_dtype(kind, self.places, self.dtypes)

    def require_dtype(
        self, kind: CoreKind, places: Sequence[Place], dtypes: Sequence[str], on_950: Sequence[str] = ()
    ) -> None:
        """These operands must all have the same type, and one of these. The 950's list is not known to be whole."""
        given, has_more = dict.fromkeys(place.dtype for place in places), "more types" in kind.features
        if len(given) == 1 and (places[0].dtype in dtypes or (has_more and places[0].dtype in on_950)):
            return
        what = f"{self.title} of {' and '.join(given)}"
        if has_more:
            raise Unsupported(f"{what} ({self.location})")
        raise Fault(self.location, f"the chip has no {what}" + f"; it takes {', '.join(dtypes)}" * bool(dtypes))

    @cached_property
    def title(self) -> str:
        """What messages call it."""
        return type(self).__name__

    @classmethod
    def field_count(cls) -> int:
        return len(cls.__match_args__) - len(Instruction.__match_args__)

    @classmethod
    def position(cls, name: str) -> int:
        """The index of a field in the parameter struct."""
        return cls.__match_args__.index(name) - len(Instruction.__match_args__)

    @cached_property
    def works(self) -> tuple[Work, ...]:
        return (self.work,)

    @cached_property
    def work(self) -> Work:
        return self.describe()

    def describe(self) -> Work:
        """What the timing model needs to know of it."""
        return Work(SCALAR)

    def transfer(self, pipe: str, rows: int, row_bytes: int, pitch_bytes: int, converts: bool = False) -> Transfer:
        """The work of a copy from or to its tensor in GM."""
        place = next(place for place in self.places if place.memory == "GM")
        return Transfer(pipe, rows, row_bytes, pitch_bytes, converts, place.argument)

    def execute(self, core: Any, *addresses: int) -> None:
        """Apply it to a `running.core.Core`. Its scalars, if it has any, follow the addresses."""
        raise NotImplementedError

    def stored_tile(self, address: int) -> Tile:
        """What it writes. Only an instruction whose destination is in global memory is asked."""
        raise NotImplementedError


@cache
def _ranges(kind: Any) -> list[tuple[Any, ...]]:
    return [(each.name, *each.metadata["range"]) for each in fields(kind) if each.metadata]


def decode(op: IrOp, operands: list[Any]) -> tuple[type[Instruction], Arguments]:
    """The instruction that an operation stands for. Where several share its name, the tensors' memories decide."""
    kinds = [kind for name, kind in INSTRUCTIONS if name.fullmatch(op.spelling)]
    candidates = [(kind, arguments) for kind in kinds if (arguments := kind.decode(op, operands))]
    if not candidates:
        raise op.unsupported()
    for kind, arguments in candidates:
        if tuple(tensor.place.memory for tensor in arguments.tensors) in kind.routes:
            return kind, arguments
    return candidates[0]  # which refuses its route, if the kernel ever reaches it
