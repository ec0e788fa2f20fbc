"""Times cores that wait for each other. Between two cross-core flags, each is its own `CorePipes`."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import groupby
from typing import Any

from ascmm.simulator.call import CoreId
from ascmm.simulator.flags import CrossCoreFlags
from ascmm.simulator.timing.pipeline import CorePipes
from ascmm.simulator.timing.trace import Stream
from ascmm.simulator.work import CrossAwait, CrossSignal, Work

Piece = Stream | CrossSignal | CrossAwait


def cut_at_flags(streams: Mapping[CoreId, Stream]) -> dict[CoreId, list[Piece]]:
    """Each core's cross-core flags, and between them the longest streams that have none."""

    @cache
    def pieces(stream: Stream) -> list[Piece]:
        if not any(map(_crosses, stream.counts)):
            return [stream]
        found = [piece for part in stream.parts for piece in pieces(part)]
        for crosses, group in groupby(stream.works, _crosses):
            works: tuple[Any, ...] = tuple(group)
            found += works if crosses else [leaf(works)]
        return found

    leaf = cache(Stream)
    return {core_id: pieces(stream) for core_id, stream in streams.items()}


class BlockTimeline:
    """When each piece of each core starts. `pipelines` has one for each kind of core."""

    def __init__(self, pieces: Mapping[CoreId, list[Piece]], pipelines: Mapping[str, CorePipes]) -> None:
        self._pipelines = pipelines
        self._flags = CrossCoreFlags[int](list(pieces), max)
        self._starts: dict[CoreId, list[tuple[Stream, int, int]]] = {core_id: [] for core_id in pieces}
        self._waits: dict[CoreId, list[tuple[Work, int, int]]] = {core_id: [] for core_id in pieces}
        self.ticks = 0
        self._flags.run({core_id: self._play(core_id, each) for core_id, each in pieces.items()})

    def timeline(self, core_id: CoreId) -> Iterator[tuple[Work, int]]:
        """Each of a core's own instructions, with the tick at which it starts."""
        for stream, now, state in self._starts[core_id]:
            yield from self._pipelines[core_id.kind].timeline(stream, now, state)

    def waits(self, core_id: CoreId) -> list[tuple[Work, int, int]]:
        """Each wait for another core, with its start and its length in ticks."""
        return self._waits[core_id]

    def _play(self, core_id: CoreId, pieces: list[Piece]) -> Iterator[CrossAwait]:
        pipeline, now, state = self._pipelines[core_id.kind], 0, 0
        for piece in pieces:
            if isinstance(piece, Stream):
                self._starts[core_id].append((piece, now, state))
                elapsed, state = pipeline.advance(piece, state)
            elif isinstance(piece, CrossSignal):
                elapsed, _, latency = pipeline.cost(piece)
                self._flags.set(core_id, piece, now + max(elapsed, pipeline.drained(state, piece.pipe)) + latency)
                state = pipeline.idle(state, elapsed)
            else:
                yield piece
                elapsed = max(pipeline.cost(piece).issue, self._flags.take(core_id, piece.flag) - now)
                self._waits[core_id].append((piece, now, elapsed))
                state = pipeline.idle(state, elapsed)
            now += elapsed
        self.ticks = max(self.ticks, now + pipeline.finished(state))


def _crosses(work: Work) -> bool:
    return isinstance(work, CrossSignal | CrossAwait)
