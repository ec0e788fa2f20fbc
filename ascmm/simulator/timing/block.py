"""Times cores that wait for each other. Between two cross-core flags, each is its own `Pipeline`."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import groupby
from typing import Any

from ascmm.simulator.call import Seat
from ascmm.simulator.flags import CrossCoreFlags
from ascmm.simulator.timing.pipeline import Pipeline
from ascmm.simulator.timing.trace import Stream
from ascmm.simulator.work import CrossAwait, CrossSignal, Work

Piece = Stream | CrossSignal | CrossAwait


def cut_at_flags(streams: Mapping[Seat, Stream]) -> dict[Seat, list[Piece]]:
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
    return {seat: pieces(stream) for seat, stream in streams.items()}


class Schedule:
    """When each piece of each core starts. `pipelines` has one for each kind of core."""

    def __init__(self, pieces: Mapping[Seat, list[Piece]], pipelines: Mapping[str, Pipeline]) -> None:
        self._pipelines = pipelines
        self._flags = CrossCoreFlags[int](list(pieces), max)
        self._starts: dict[Seat, list[tuple[Stream, int, int]]] = {seat: [] for seat in pieces}
        self._waits: dict[Seat, list[tuple[Work, int, int]]] = {seat: [] for seat in pieces}
        self.ticks = 0
        self._flags.run({seat: self._play(seat, each) for seat, each in pieces.items()})

    def timeline(self, seat: Seat) -> Iterator[tuple[Work, int]]:
        """Each of a core's own instructions, with the tick at which it starts."""
        for stream, now, state in self._starts[seat]:
            yield from self._pipelines[seat.kind].timeline(stream, now, state)

    def waits(self, seat: Seat) -> list[tuple[Work, int, int]]:
        """Each wait for another core, with its start and its length in ticks."""
        return self._waits[seat]

    def _play(self, seat: Seat, pieces: list[Piece]) -> Iterator[CrossAwait]:
        pipeline, now, state = self._pipelines[seat.kind], 0, 0
        for piece in pieces:
            if isinstance(piece, Stream):
                self._starts[seat].append((piece, now, state))
                elapsed, state = pipeline.advance(piece, state)
            elif isinstance(piece, CrossSignal):
                elapsed, _, latency = pipeline.cost(piece)
                self._flags.set(seat, piece, now + max(elapsed, pipeline.drained(state, piece.pipe)) + latency)
                state = pipeline.idle(state, elapsed)
            else:
                yield piece
                elapsed = max(pipeline.cost(piece).issue, self._flags.take(seat, piece.flag) - now)
                self._waits[seat].append((piece, now, elapsed))
                state = pipeline.idle(state, elapsed)
            now += elapsed
        self.ticks = max(self.ticks, now + pipeline.finished(state))


def _crosses(work: Work) -> bool:
    return isinstance(work, CrossSignal | CrossAwait)
