"""Follows the data that cores pass to each other through workspaces, without running anything.

It knows less than a real run: a flag vouches only for the pipe that sets it, and a copy counts as touching every byte
from its first to its last. So what it clears is safe, and what it doubts takes a real run.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from functools import cache

from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.flags import MOST_SETS, CrossCoreFlags
from ascmm.simulator.proof.outline import Inconclusive, Outline, Path, Segment
from ascmm.simulator.work import CrossAwait, CrossSignal, Transfer, Work

PAGE_BYTES = 2**18  # copies are filed by page, so that each is compared only with those nearby

# For a core and a pipe, the number of its latest copy that has finished. For a core and a flag, its waits so far.
Clock = dict[tuple[CoreId, str | int], int]
Store = tuple[CoreId, int]  # a core, and the number of the path that ends with the store


@dataclass
class Doubt(Exception):
    """These blocks may have a fault."""

    reason: str
    blocks: list[int]


@dataclass(slots=True)
class _Use:
    """The bytes of a workspace that one copy reads or writes."""

    start: int
    end: int
    pipe: tuple[CoreId, str]
    time: int
    store: Store | None  # None for a read, and for a write that a later one has touched


class Exchange:
    """Raises `Doubt`, or `Fault` for a deadlock."""

    def __init__(self, call: Call, outline: Outline, workspaces: Collection[int]) -> None:
        # By the index of a read's address: the stores that it finds intact, and how many bytes on each one starts.
        self.deliveries: dict[int, tuple[tuple[Store, int], ...]] = {}
        self._buffers = {argument: call.arguments[argument] for argument in workspaces}
        self._outline, self._copies = outline, 0
        self._events = cache(self._events_of)
        self._flags = CrossCoreFlags[Clock](list(outline.cores), _latest)
        self._sets = Counter[tuple[CoreId, int]]()
        self._ways: dict[tuple[CoreId, int], tuple[str, int]] = {}  # the pipe and the mode of each core's sets
        self._pages: dict[Hashable, tuple[dict[Hashable, _Use], ...]] = defaultdict(lambda: ({}, {}))  # reads, writes
        self._flags.run({core_id: self._follow(core_id) for core_id in outline.cores})
        for core_id, _ in self._flags.left_set():
            raise Doubt("a cross-core flag is left set", [core_id.block])

    def _events_of(self, part: Path | Segment) -> list[tuple[Work, int, bool]]:
        """The flags and the copies in a workspace, each with the place of its address, and whether it writes."""
        events, position = list[tuple[Work, int, bool]](), 0
        if isinstance(part, Path):
            for segment in part.segments:
                events += [(work, position + place, writes) for work, place, writes in self._events(segment)]
                position += segment.address_count
            return events
        for step in part.steps:
            work, shares = step.instruction.work, any(place.argument in self._buffers for place in step.global_places)
            if work and (shares or isinstance(work, CrossSignal | CrossAwait)):
                events.append((work, position, step.stores))
            elif shares:
                raise Inconclusive("the Matmul API uses a workspace")
            position += len(step.global_places)
        return events

    def _follow(self, core_id: CoreId) -> Iterator[CrossAwait]:
        clock: Clock = {}
        for number, (path, start) in enumerate(self._outline.cores[core_id]):
            for work, position, writes in self._events(path):
                if isinstance(work, Transfer):
                    self._copy(core_id, work, start + position, (core_id, number) if writes else None, clock)
                elif isinstance(work, CrossSignal):
                    self._set(core_id, work, clock)
                elif isinstance(work, CrossAwait):
                    yield work
                    clock = _latest(clock, self._flags.take(core_id, work.flag))
                    clock[core_id, work.flag] = clock.get((core_id, work.flag), 0) + 1

    def _set(self, core_id: CoreId, signal: CrossSignal, clock: Clock) -> None:
        key, way = (core_id, signal.flag), (signal.pipe, signal.mode)
        if self._ways.setdefault(key, way) != way:
            raise Doubt("a cross-core flag comes from two pipes, or in two modes", [core_id.block])
        self._sets[key] += 1
        for waiter in self._flags.parties(core_id, signal.mode)[1]:
            if self._sets[key] - clock.get((waiter, signal.flag), 0) > MOST_SETS:
                raise Doubt("a cross-core flag's counter may overflow", [core_id.block])
        self._flags.set(core_id, signal, clock | {(core_id, signal.pipe): self._copies})

    def _copy(self, core_id: CoreId, work: Transfer, index: int, store: Store | None, clock: Clock) -> None:
        self._copies += 1
        start, found = self._outline.addresses[index], {}
        use = _Use(start, end := start + work.extent_bytes, (core_id, work.pipe), self._copies, store)
        for page in range(start // PAGE_BYTES, (end - 1) // PAGE_BYTES + 1):
            reads, writes = self._pages[self._buffers[work.argument], page]
            for log in (reads, writes) if store else (writes,):
                for key, earlier in [item for item in log.items() if item[1].start < end and start < item[1].end]:
                    if clock.get(earlier.pipe, 0) < earlier.time:
                        raise Doubt("two copies may race in a workspace", [core_id.block, earlier.pipe[0].block])
                    if store:
                        earlier.store = None
                        if start <= earlier.start and earlier.end <= end:  # what follows this write follows that too
                            del log[key]
                    elif earlier.store:
                        found[earlier.store] = earlier.start - start
            (writes if store else reads)[start, end, use.pipe] = use
        if not store:
            self.deliveries[index] = tuple(sorted(found.items(), key=lambda item: item[1]))


def _latest(one: Clock, other: Clock) -> Clock:
    return one | {key: time for key, time in other.items() if time > one.get(key, 0)}
