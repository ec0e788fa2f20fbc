"""Times the cores of a block. On each, the scalar unit issues in order, into a short queue for each pipe.

Time is in whole ticks and is kept relative to the scalar unit. A stream that starts from a state seen before
therefore ends exactly as it did then, and is looked up rather than played. Cores meet only at cross-core flags.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(eq=False)
class PipeState:
    """Equal states of one `CorePipes` are one object."""

    free: tuple[int, ...]  # when each pipe can start on more
    finished: tuple[int, ...]  # when all its results so far are in
    flags: tuple[tuple[str, int], ...]
    queues: tuple[tuple[int, ...], ...]  # when each waiting instruction leaves its queue


class CorePipes:
    def __init__(self, cost: Callable[[Work], Cost], pipes: Sequence[str], queue_depth: int) -> None:
        self.cost, self.pipes, self._queue_depth = cost, pipes, queue_depth
        self._step = cache(lambda work: (work, type(work), pipes.index(work.pipe), *cost(work)))
        self._state, self.advance = cache(PipeState), cache(self._advance)
        self.at_rest = self._state((0,) * len(pipes), (0,) * len(pipes), (), ((),) * len(pipes))
        # The state after the scalar unit has issued nothing for some ticks.
        self.idle = cache(lambda state, ticks: self._seen_from(ticks, **vars(state)))

    def forget(self) -> None:
        """The caches and this object hold each other, and the garbage collector is slow to free so many states."""
        for each in (self._step, self._state, self.advance, self.idle):
            each.cache_clear()

    def _advance(self, piece: Stream | CrossSignal, state: PipeState) -> tuple[int, PipeState, int]:
        """The ticks that it takes to issue, the state after that, and for a flag the ticks until it arrives."""
        if isinstance(piece, CrossSignal):
            (issue, _, latency), pipe = self.cost(piece), self.pipes.index(piece.pipe)
            return issue, self.idle(state, issue), max(issue, state.free[pipe], state.finished[pipe]) + latency
        elapsed = 0
        for part in piece.parts:
            ticks, state, _ = self.advance(part, state)
            elapsed += ticks
        return (*self._play(piece, state, None), 0) if piece.works else (elapsed, state, 0)

    def spans(self, stream: Stream, now: int, state: PipeState) -> Iterator[tuple[Work, int, int]]:
        """Each instruction with its first tick and its length, if the stream starts `now`."""
        for leaf in stream.leaves:
            starts: list[int] = []
            elapsed, state = self._play(leaf, state, starts.append)
            for work, start in zip(leaf.works, starts, strict=True):
                issue, busy, _ = self.cost(work)
                is_scalar = isinstance(work, Overhead | ScalarAccess)
                yield (work, now + start - issue, issue) if is_scalar else (work, now + start, busy)
            now += elapsed

    def _play(self, leaf: Stream, state: PipeState, note: Callable[[int], None] | None) -> tuple[int, PipeState]:
        now, depth, scalar = 0, self._queue_depth, self.pipes.index(SCALAR)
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
                if pipe == scalar:
                    now = start
            elif kind is Signal:
                flags[work.flag] = (finished[pipe] if finished[pipe] > start else start) + latency
            elif kind is Barrier:
                start = max(start, *finished) if pipe == scalar else max(start, finished[pipe])
                now = start if pipe == scalar else now
            else:
                finished[pipe] = start + busy + latency
            free[pipe] = start + busy
            queue.append(start)
            if note:
                note(start)
        return now, self._seen_from(now, free, finished, flags.items(), queues)

    def _seen_from(self, now: int, free: Sequence[int], finished: Sequence[int], flags: Any, queues: Any) -> PipeState:
        """The fields of a state, in any kind of collection, made relative to a later tick."""
        return self._state(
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
    """Plays the pieces of all cores together. `pipelines` has one for each kind of core."""

    def __init__(self, pieces: Mapping[CoreId, list[Piece]], pipelines: Mapping[str, CorePipes]) -> None:
        self._pieces, self._pipelines, self.ticks = pieces, pipelines, 0
        self._waits: dict[CoreId, list[int]] = {core_id: [] for core_id in pieces}  # how long each took
        flags = CrossCoreFlags[int](list(pieces), max)
        flags.run({core_id: self._play(core_id, flags) for core_id in pieces})
        for pipeline in pipelines.values():
            pipeline.forget()

    def spans(self, core_id: CoreId) -> Iterator[tuple[Work, int, int]]:
        """A core's instructions and its waits for other cores, each with its first tick and its length."""
        pipeline, waits = self._pipelines[core_id.kind], iter(self._waits[core_id])
        now, state = 0, pipeline.at_rest
        for piece in self._pieces[core_id]:
            if isinstance(piece, CrossAwait):
                yield piece, now, (elapsed := next(waits))
                state = pipeline.idle(state, elapsed)
            else:
                yield from pipeline.spans(piece, now, state) if isinstance(piece, Stream) else ()
                elapsed, state, _ = pipeline.advance(piece, state)
            now += elapsed

    def _play(self, core_id: CoreId, flags: CrossCoreFlags[int]) -> Iterator[CrossAwait]:
        pipeline, waits = self._pipelines[core_id.kind], self._waits[core_id]
        now, state = 0, pipeline.at_rest
        for piece in self._pieces[core_id]:
            if isinstance(piece, CrossAwait):
                yield piece
                waits.append(elapsed := max(pipeline.cost(piece).issue, flags.take(core_id, piece.flag) - now))
                state = pipeline.idle(state, elapsed)
            else:
                elapsed, state, arrival = pipeline.advance(piece, state)
                if isinstance(piece, CrossSignal):
                    flags.set(core_id, piece, now + arrival)
            now += elapsed
        self.ticks = max(self.ticks, now + max(state.finished))


def _crosses(work: Work) -> bool:
    return isinstance(work, CrossSignal | CrossAwait)
