"""Records a kernel's instruction stream without its addresses, compressed by what repeats.

A loop that runs again with the same sizes is not run again: its stream is shared. That keeps the cost of a
trace near the number of output tiles, not of instructions.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from ascmm.simulator.call import Call, Machine
from ascmm.simulator.memory import Tile
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.work import Work

LEAF_LENGTH = 64  # below this, timing a run of instructions again is cheaper than looking it up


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


@dataclass(frozen=True)
class Trace:
    """The stream of each block, and the tiles that it stores."""

    streams: list[Stream]
    tiles: list[list[Tile]]

    @property
    def all_tiles(self) -> list[Tile]:
        return list(chain.from_iterable(self.tiles))


def record_trace(call: Call) -> Trace:
    trace, known = Trace([], []), dict[Hashable, Any]()
    for block in range(call.blocks):
        recorder = Recorder(call, block, known)
        call.program.trace(recorder)
        trace.streams.append(recorder.close())
        trace.tiles.append(recorder.tiles)
    return trace


class Recorder(Machine):
    def __init__(self, call: Call, block: int, known: dict[Hashable, Any]) -> None:
        super().__init__(call, block)
        self.tiles: list[Tile] = []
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
        self.tiles.append(instruction.stored_tile(address))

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
        return self._shared(Stream(parts=tuple(self._parts)))

    def _flush(self) -> None:
        if self._works:
            self._parts.append(self._shared(Stream(works=tuple(self._works))))
            self._works = []

    def _shared(self, stream: Stream) -> Stream:
        return self._known.setdefault(stream.works or stream.parts, stream)
