"""Records a kernel's instruction stream without its addresses, compressed by what repeats.

A loop that runs again with the same sizes is not run again: its stream is shared. That keeps the cost of a
trace near the number of output tiles, not of instructions.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from ascmm.hardware import BLOCK_BYTES
from ascmm.simulator.call import Call, CoreId, Machine
from ascmm.simulator.memory import Tile
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.reading.lowering import Issue
from ascmm.simulator.work import Compute, Work

LEAF_LENGTH = 64  # below this, timing a run of instructions again is cheaper than looking it up
BANK_GROUPS = 16  # UB's data blocks lie in them in turn, so each source of a repeat takes half


@dataclass(frozen=True, eq=False)
class Stream:
    """Instructions, or else shorter streams, in order."""

    works: tuple[Work, ...] = ()
    parts: tuple["Stream", ...] = ()

    @cached_property
    def counts(self) -> Counter[Work]:
        counts = Counter(self.works)
        for part, repeats in Counter(self.parts).items():
            counts.update({work: count * repeats for work, count in part.counts.items()})
        return counts

    @property
    def leaves(self) -> list["Stream"]:
        return [self] if self.works else self._leaves  # cached, [self] would be a reference cycle

    @cached_property
    def _leaves(self) -> list["Stream"]:
        return [leaf for part in self.parts for leaf in part.leaves]

    @cached_property
    def weight(self) -> float:
        return sum(work.weight for work in self.works) + sum(part.weight for part in self.parts)


def trace(call: Call) -> Iterator[tuple[CoreId, Stream, list[Tile]]]:
    """Each core of a launch with its stream and, in a cube kernel, the tiles that it stores."""
    blocks = min(call.blocks, call.resident_blocks) if call.program.kernel_type == "vector" else call.blocks
    known = dict[Hashable, Any]()
    for core_id in call.core_ids(*range(blocks)):
        call.program.run(recorder := Recorder(call, core_id, known))
        for later in call.core_ids(*range(core_id.block + blocks, call.blocks, blocks)):  # they wait for this core
            recorder.core_id, recorder.tpipe = later, None
            call.program.run(recorder)
        yield core_id, recorder.shared(recorder.close()), recorder.tiles


class Recorder(Machine):
    def __init__(self, call: Call, core_id: CoreId, known: dict[Hashable, Any]) -> None:
        super().__init__(call, core_id)
        self.tiles: list[Tile] = []
        self.turns: tuple[int, ...] = (0, 0, 0, 0)  # the buffers that the Matmul API used last
        self.requests: list[Any] = []  # the regions that a vector core has asked that API for
        self._known = known
        self._works: list[Work] = []
        self._parts: list[Stream] = []

    def code(self, issue: Issue) -> str:
        if issue.stores and self.call.program.kernel_type == "cube":  # only its model of L2 needs the tiles
            return f"machine.store({issue.instruction}, {issue.addresses[0]})"
        if issue.memories[1:] == ("UB", "UB"):
            return f"recorder.combine({issue.instruction}, {issue.addresses[1]} - {issue.addresses[2]})"
        return f"recorder.run({issue.instruction})"

    def add(self, *works: Work) -> None:
        self._works += works

    def run(self, instruction: Instruction, *addresses: int) -> None:
        self._works += instruction.works

    def store(self, instruction: Instruction, address: int) -> None:
        self._works += instruction.works
        self.tiles.append(instruction.stored_tile(address))

    def combine(self, instruction: Instruction, distance_bytes: int) -> None:
        """An instruction with two sources in UB, which lie that far apart."""
        clear = distance_bytes // BLOCK_BYTES % BANK_GROUPS == BANK_GROUPS // 2
        self._works += instruction.works if clear else _conflicting(instruction.works)

    def section(self, body: Callable[..., Any], *arguments: Hashable) -> Any:
        """Record `body(self, *arguments)` once, then reuse it. It must store nothing, and depend on nothing else."""
        if not (found := self._known.get(key := (body, arguments))):
            outer = self._works, self._parts
            self._works, self._parts = [], []
            found = self._known[key] = body(self, *arguments), self.close()
            self._works, self._parts = outer
        result, stream = found
        if stream.parts:
            self.flush()
            self._parts.append(stream)
        else:
            self._works += stream.works
            self.cut()
        return result

    def cut(self) -> None:
        """Mark a place where the stream is likely to repeat."""
        if len(self._works) >= LEAF_LENGTH:
            self.flush()

    def close(self) -> Stream:
        if not self._parts:
            return Stream(works=tuple(self._works))
        self.flush()
        return self.shared(Stream(parts=tuple(self._parts)))

    def flush(self) -> None:
        if self._works:
            self._parts.append(self.shared(Stream(works=tuple(self._works))))
            self._works = []

    def shared(self, stream: Stream) -> Stream:
        return self._known.setdefault(stream.works or stream.parts, stream)


@lru_cache(maxsize=4096)
def _conflicting(works: tuple[Work, ...]) -> tuple[Work, ...]:
    return tuple(replace(work, bank_conflict=True) if isinstance(work, Compute) else work for work in works)
