"""Records a kernel's instruction stream without its addresses, compressed by what repeats.

A loop that runs again with the same sizes is not run again: its stream is shared. That keeps the cost of a
trace near the number of output tiles, not of instructions.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

from ascmm.hardware import BLOCK_BYTES
from ascmm.simulator.call import Call, CoreId, Machine
from ascmm.simulator.memory import Tile
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.work import Compute, Work

LEAF_LENGTH = 64  # below this, timing a run of instructions again is cheaper than looking it up
BANK_GROUPS = 16  # UB's data blocks lie in them in turn, so each source of a repeat takes half

Stores = list[tuple[int, Tile]]  # each with the index of the argument that it goes to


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

    @cached_property
    def weight(self) -> float:
        return sum(work.weight for work in self.works) + sum(part.weight for part in self.parts)


class Trace:
    """The stream of each core of a launch, and the tiles that it stores."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.core_ids = [core_id for block in range(call.blocks) for core_id in call.core_ids(block)]
        # A vector core stores many small pieces. Its timing needs none of them, so they are listed only on request.
        recordings = self._with_tiles if call.program.kernel_type == "cube" else self._record(tiles=False)
        self.streams = [stream for stream, _ in recordings]

    @cached_property
    def tiles(self) -> list[list[Tile]]:
        return [[tile for _, tile in stores] for _, stores in self._with_tiles]

    @property
    def all_tiles(self) -> list[Tile]:
        return list(chain.from_iterable(self.tiles))

    def tiles_of(self, argument: int, blocks: range | None = None) -> list[Tile]:
        """The tiles that all blocks, or these, store through one of the kernel's pointers."""
        seated = zip(self.core_ids, self._with_tiles, strict=True)
        chosen = (stores for core_id, (_, stores) in seated if blocks is None or core_id.block in blocks)
        return [tile for stores in chosen for target, tile in stores if target == argument]

    @cached_property
    def _with_tiles(self) -> list[tuple[Stream, Stores]]:
        return self._record(tiles=True)

    def _record(self, *, tiles: bool) -> list[tuple[Stream, Stores]]:
        known = dict[Hashable, Any]()
        recorders = [Recorder(self._call, core_id, known) for core_id in self.core_ids]
        for recorder in recorders:
            self._call.program.trace(recorder, tiles=tiles)
        return [(recorder.shared(recorder.close()), recorder.stores) for recorder in recorders]


def record_trace(call: Call) -> Trace:
    return Trace(call)


class Recorder(Machine):
    def __init__(self, call: Call, core_id: CoreId, known: dict[Hashable, Any]) -> None:
        super().__init__(call, core_id)
        self.stores: Stores = []
        self.turns: tuple[int, ...] = (0, 0, 0, 0)  # the buffers that the Matmul API used last
        self._known = known
        self._works: list[Work] = []
        self._parts: list[Stream] = []

    def add(self, work: Work) -> None:
        self._works.append(work)

    def extend(self, works: Iterable[Work]) -> None:
        self._works += works

    def store(self, instruction: Instruction, address: int) -> None:
        self._works += instruction.works
        self.stores.append((instruction.places[0].argument, instruction.stored_tile(address)))

    def combine(self, instruction: Instruction, distance_bytes: int) -> None:
        """An instruction with two sources in UB, which lie that far apart."""
        clear = distance_bytes // BLOCK_BYTES % BANK_GROUPS == BANK_GROUPS // 2
        self._works += instruction.works if clear else _conflicting(instruction.works)

    def section(self, body: Callable[..., Any], *arguments: Hashable) -> Any:
        """Record `body(self, *arguments)` once, then reuse it. It must store nothing, and depend on nothing else."""
        if (key := (body, arguments)) not in self._known:
            outer = self._works, self._parts
            self._works, self._parts = [], []
            self._known[key] = body(self, *arguments), self.close()
            self._works, self._parts = outer
        result, stream = self._known[key]
        if stream.parts:
            self._flush()
            self._parts.append(stream)
        else:
            self._works += stream.works
            self.cut()
        return result

    def cut(self) -> None:
        """Mark a place where the stream is likely to repeat."""
        if len(self._works) >= LEAF_LENGTH:
            self._flush()

    def close(self) -> Stream:
        if not self._parts:
            return Stream(works=tuple(self._works))
        self._flush()
        return self.shared(Stream(parts=tuple(self._parts)))

    def _flush(self) -> None:
        if self._works:
            self._parts.append(self.shared(Stream(works=tuple(self._works))))
            self._works = []

    def shared(self, stream: Stream) -> Stream:
        return self._known.setdefault(stream.works or stream.parts, stream)


@lru_cache(maxsize=4096)
def _conflicting(works: tuple[Work, ...]) -> tuple[Work, ...]:
    return tuple(replace(work, bank_conflict=True) if isinstance(work, Compute) else work for work in works)
