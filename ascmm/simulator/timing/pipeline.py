"""Times the cores of a block. On each, the scalar unit issues in order, into a short queue for each pipe.

Time is in whole ticks and is kept relative to the scalar unit. A stream that starts from a state seen before
therefore ends exactly as it did then, and is looked up rather than played. Cores meet only at cross-core flags.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from ascmm.hardware.architectures import SCALAR
from ascmm.simulator.call import CoreId
from ascmm.simulator.flags import CrossCoreFlags
from ascmm.simulator.timing.trace import Stream
from ascmm.simulator.work import Await, Barrier, CrossAwait, CrossSignal, Overhead, ScalarAccess, Signal, Work


class Cost(NamedTuple):
    """In ticks. `latency` delays the result, but not the pipe's next instruction."""

    issue: int
    busy: int = 0
    latency: int = 0


class PipeState(NamedTuple):
    free: tuple[int, ...]  # when each pipe can start on more
    finished: tuple[int, ...]  # when all its results so far are in
    flags: tuple[tuple[str, int], ...]
    queues: tuple[tuple[int, ...], ...]  # when each waiting instruction leaves its queue


class CorePipes:
    """States go by their numbers, and 0 is that of an idle core."""

    def __init__(self, cost: Callable[[Work], Cost], pipes: Sequence[str], queue_depth: int) -> None:
        self.cost, self._pipes = cost, pipes
        self._step = cache(lambda work: (work, type(work), pipes.index(work.pipe), *cost(work)))
        self._scalar, self._queue_depth = pipes.index(SCALAR), queue_depth
        idle = PipeState((0,) * len(pipes), (0,) * len(pipes), (), ((),) * len(pipes))
        self._states, self._numbers = [idle], {idle: 0}
        self._known: dict[tuple[Stream, int], tuple[int, int]] = {}
        self.idle = cache(self._idle)

    def advance(self, stream: Stream, state: int) -> tuple[int, int]:
        """The ticks that it takes to issue a stream, and the state after that."""
        if (key := (stream, state)) not in self._known:
            elapsed = 0
            for part in stream.parts:
                ticks, state = self._known.get((part, state)) or self.advance(part, state)
                elapsed += ticks
            if stream.works:
                elapsed, after = self._play(stream, self._states[state], None)
                state = self._number(after)
            self._known[key] = elapsed, state
        return self._known[key]

    def finished(self, state: int) -> int:
        """The ticks until all results are in."""
        return max(self._states[state].finished)

    def drained(self, state: int, pipe: str) -> int:
        """The ticks until one pipe has done all that it was given."""
        free, finished, *_ = self._states[state]
        return max(free[index := self._pipes.index(pipe)], finished[index])

    def spans(self, stream: Stream, now: int, number: int) -> Iterator[tuple[Work, int, int]]:
        """Each instruction with its first tick and its length, if the stream starts `now` from the state `number`."""
        state = self._states[number]
        for leaf in stream.leaves:
            starts: list[int] = []
            elapsed, state = self._play(leaf, state, starts.append)
            for work, start in zip(leaf.works, starts, strict=True):
                issue, busy, _ = self.cost(work)
                is_scalar = isinstance(work, Overhead | ScalarAccess)
                yield (work, now + start - issue, issue) if is_scalar else (work, now + start, busy)
            now += elapsed

    def _idle(self, state: int, ticks: int) -> int:
        """The state after the scalar unit has issued nothing for a while."""
        free, finished, flags, queues = self._states[state]
        return self._number(_seen_from(ticks, free, finished, flags, queues))

    def _number(self, state: PipeState) -> int:
        if state not in self._numbers:
            self._numbers[state] = len(self._states)
            self._states.append(state)
        return self._numbers[state]

    def _play(self, leaf: Stream, state: PipeState, note: Callable[[int], None] | None) -> tuple[int, PipeState]:
        now, depth = 0, self._queue_depth
        free, finished, flags = list(state.free), list(state.finished), dict(state.flags)
        queues = [deque(queue, depth) for queue in state.queues]
        for work, kind, pipe, issue, busy, latency in map(self._step, leaf.works):
            now += issue
            queue = queues[pipe]
            if len(queue) == depth and queue[0] > now:
                now = queue[0]
            start = free[pipe] if free[pipe] > now else now
            if kind is Await:
                if (raised := flags.pop(work.flag, 0)) > start:
                    start = raised
                if pipe == self._scalar:
                    now = start
            elif kind is Signal:
                flags[work.flag] = (finished[pipe] if finished[pipe] > start else start) + latency
            elif kind is Barrier:
                start = max(start, *finished) if pipe == self._scalar else max(start, finished[pipe])
                now = start if pipe == self._scalar else now
            else:
                finished[pipe] = start + busy + latency
            free[pipe] = start + busy
            queue.append(start)
            if note:
                note(start)
        return now, _seen_from(now, free, finished, flags.items(), queues)


def _seen_from(now: int, free: Sequence[int], finished: Sequence[int], flags: Any, queues: Any) -> PipeState:
    """The fields of a state, in any kind of collection, made relative to a later tick."""
    return PipeState(
        tuple([tick - now if tick > now else 0 for tick in free]),
        tuple([tick - now if tick > now else 0 for tick in finished]),
        tuple(sorted([(flag, tick - now) for flag, tick in flags if tick > now])),
        tuple([tuple([tick - now for tick in queue if tick > now]) for queue in queues]),
    )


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

    def spans(self, core_id: CoreId) -> Iterator[tuple[Work, int, int]]:
        """A core's waits for other cores and then its instructions, each with its first tick and its length."""
        yield from self._waits[core_id]
        for stream, now, state in self._starts[core_id]:
            yield from self._pipelines[core_id.kind].spans(stream, now, state)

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
