"""Follows the data that the cores of a block pass to each other through workspaces, without running anything.

It knows less than a real run: a flag vouches only for the pipe that sets it, and a copy counts as touching every byte
from its first to its last. So what it clears is safe, and what it doubts takes a real run.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ascmm.simulator.call import CoreId
from ascmm.simulator.flags import CrossCoreFlags
from ascmm.simulator.proof.outline import Path, TileTrace
from ascmm.simulator.running.blocks import MOST_SETS
from ascmm.simulator.work import CUBE_AND_VECTORS, CrossAwait, CrossSignal, Transfer, Work

# For a core and a pipe, the number of its latest copy that has finished. For a core and a flag, its waits so far.
Clock = dict[tuple[CoreId, str | int], int]
Store = tuple[CoreId, int]  # the index of a core's stretch


class Doubt(Exception):
    """The cores may race, or use their flags in a way that is not followed here."""


class Use(NamedTuple):
    """The bytes of a workspace that a pipe reads or writes."""

    argument: int
    start: int
    end: int
    pipe: tuple[CoreId, str]
    writes: bool


class Event(NamedTuple):
    """A cross-core flag, or a copy with the position of its address in its stretch."""

    work: Work
    position: int = -1
    writes: bool = False


def events_of(path: Path, workspaces: Collection[int]) -> list[Event]:
    events, position = [], 0
    for step in path.steps:
        work = getattr(step.instruction, "work", None)
        if isinstance(work, CrossSignal | CrossAwait):
            events.append(Event(work))
        elif any(place.argument in workspaces for place in step.global_places):
            if not isinstance(work, Transfer):
                raise Doubt("more than copies touch a workspace")
            events.append(Event(work, position, step.instruction.places[0].memory == "GM"))
        position += len(step.global_places)
    return events


class Exchange:
    """Of one block. Raises `Doubt`, or `Fault` for a deadlock."""

    def __init__(self, stretches: Mapping[CoreId, Sequence[TileTrace]], events: Callable[[Path], list[Event]]) -> None:
        # For a stretch, by the position of each read of a workspace: the stores that it finds there.
        self.deliveries: dict[Store, dict[int, list[Store]]] = defaultdict(dict)
        self._events = events
        self._flags = CrossCoreFlags[Clock](list(stretches), _latest)
        self._sets = Counter[tuple[CoreId, int]]()
        self._pipes: dict[tuple[CoreId, int], str] = {}  # that set each flag
        self._last: dict[Use, tuple[int, Store]] = {}
        self._overlapping: dict[Use, list[Use]] = {}
        self._copies = 0
        self._flags.run({core_id: self._follow(core_id, each) for core_id, each in stretches.items()})
        if any(self._flags.counters.values()) or any(self._flags.unmatched.values()):
            raise Doubt("a cross-core flag is left set")

    def extents(self) -> Iterator[tuple[int, int, int]]:
        """Each workspace that the block uses, with the start and the end of its part."""
        for argument in {use.argument for use in self._last}:
            own = [use for use in self._last if use.argument == argument]
            yield argument, min(use.start for use in own), max(use.end for use in own)

    def _follow(self, core_id: CoreId, stretches: Sequence[TileTrace]) -> Iterator[CrossAwait]:
        clock: Clock = {}
        for index, (path, addresses, _) in enumerate(stretches):
            for work, position, writes in self._events(path):
                if isinstance(work, Transfer):
                    start = addresses[position]
                    end = start + (work.rows - 1) * work.pitch_bytes + work.row_bytes
                    self._copy(Use(work.argument, start, end, (core_id, work.pipe), writes), clock, index, position)
                elif isinstance(work, CrossSignal):
                    self._set(core_id, work, clock)
                elif isinstance(work, CrossAwait):
                    yield work
                    clock = _latest(clock, self._flags.take(core_id, work.flag))
                    clock[core_id, work.flag] = clock.get((core_id, work.flag), 0) + 1

    def _set(self, core_id: CoreId, signal: CrossSignal, clock: Clock) -> None:
        key = core_id, signal.flag
        if signal.mode != CUBE_AND_VECTORS or self._pipes.setdefault(key, signal.pipe) != signal.pipe:
            raise Doubt("a cross-core flag has another mode, or comes from two pipes")
        self._sets[key] += 1
        for waiter in self._flags.parties(core_id, signal.mode)[1]:
            if self._sets[key] - clock.get((waiter, signal.flag), 0) > MOST_SETS:
                raise Doubt("a cross-core flag's counter may overflow")
        self._flags.set(core_id, signal, clock | {(core_id, signal.pipe): self._copies})

    def _copy(self, use: Use, clock: Clock, index: int, position: int) -> None:
        earlier = [(*self._last[other], other) for other in self._others(use) if other in self._last]
        if any((use.writes or other.writes) and clock.get(other.pipe, 0) < time for time, _, other in earlier):
            raise Doubt("two copies may race in a workspace")
        stretch = use.pipe[0], index
        if not use.writes:  # what was there at an earlier read is taken for poison, which can only fail a right kernel
            since = max((time for time, _, other in earlier if not other.writes), default=0)
            self.deliveries[stretch][position] = [store for time, store, _ in sorted(earlier) if time > since]
        self._copies += 1
        self._last[use] = self._copies, stretch

    def _others(self, use: Use) -> list[Use]:
        """The uses so far that share bytes with this one, and itself."""
        if use not in self._overlapping:
            self._overlapping[use] = [use]
            for other, theirs in self._overlapping.items():
                if other != use and other.argument == use.argument and other.start < use.end and use.start < other.end:
                    theirs.append(use)
                    self._overlapping[use].append(other)
        return self._overlapping[use]


def _latest(one: Clock, other: Clock) -> Clock:
    return one | {key: time for key, time in other.items() if time > one.get(key, 0)}
