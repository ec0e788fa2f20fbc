"""One launch of a kernel, and what every way of running it has in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ascmm.hardware import SUB_BLOCKS, Chip
from ascmm.simulator.faults import Fault
from ascmm.simulator.memory import Buffer, Place
from ascmm.simulator.reading.lowering import Issue
from ascmm.simulator.reading.program import Program

MOST_BLOCKS = 65535


class CoreId(NamedTuple):
    """Which core of a launch this is."""

    block: int
    kind: str  # "cube" or "vector"
    number: int  # what `get_block_idx` gives
    sub_block: int = 0

    def __str__(self) -> str:
        return f"{self.kind} core {self.number}"


@dataclass(frozen=True)
class Call:
    """`arguments` follows `program.signature`: numbers, buffers (None, for timing alone) and struct bytes."""

    program: Program
    arguments: Sequence[float | Buffer | bytes | None]
    blocks: int
    chip: Chip

    def __post_init__(self) -> None:
        # More blocks than cores take turns, unless they wait for each other.
        take_turns = self.program.kernel_type == "vector" and not self.program.joins_all_cores
        most = MOST_BLOCKS if take_turns or self.program.kernel_type == "cube" else self.resident_blocks
        if not 1 <= self.blocks <= most:
            kernel = f"a {self.program.kernel_type} kernel on {self.chip.soc}"
            raise Fault(self.program.location, f"{kernel} takes 1 to {most} blocks, not {self.blocks}")

    @property
    def resident_blocks(self) -> int:
        """As many as the chip runs at a time."""
        return self.chip.cores * (SUB_BLOCKS if self.program.kernel_type == "vector" else 1)

    def buffer(self, location: str, place: Place, address: int, extent_bytes: int) -> Buffer:
        """The one behind a pointer, which must hold these bytes."""
        buffer, end = self.arguments[place.argument], address + extent_bytes
        size = buffer.size_bytes if isinstance(buffer, Buffer) else 0
        if not isinstance(buffer, Buffer) or address < 0 or end > size:
            name = self.program.names[place.argument]
            raise Fault(location, f"overflow: bytes {address} to {end} of {name}, which has {size}")
        return buffer

    def core_ids(self, *blocks: int) -> list[CoreId]:
        """The cores that run these blocks."""
        if self.program.kernel_type != "mixed":
            return [CoreId(block, self.program.kernel_type, block) for block in blocks]
        cores = [("cube", 1, 0), *(("vector", SUB_BLOCKS, half) for half in range(SUB_BLOCKS))]
        return [CoreId(block, kind, count * block + half, half) for block in blocks for kind, count, half in cores]


class Machine:
    """One core of a launch. Each subclass takes something else from its instructions."""

    matmul: Any  # the state of the Matmul API's model, once the kernel has registered an object
    tpipe: Any = None  # the state of its TPipe, once it has a queue or buffer

    def __init__(self, call: Call, core_id: CoreId) -> None:
        self.call, self.core_id = call, core_id
        self.kind = call.chip.design.core_kinds[core_id.kind]

    def code(self, issue: Issue) -> str:
        """The Python statement, if any, that gives an instruction to this kind of machine."""
        raise NotImplementedError

    def run(self, instruction: Any, *addresses: int) -> None:
        """Take an instruction that a library issues, such as a queue's flag."""
