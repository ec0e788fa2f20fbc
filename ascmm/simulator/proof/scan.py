"""Looks for hazards on every core, at the price of running only what has not been seen before.

Within a core, a segment is run once for each state in which the core enters it. Addresses in GM play no part in that,
so only their bounds are checked, for every copy. Between cores, the copies in workspaces are followed by address.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import repeat
from typing import Any

import numpy as np

from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.flags import CoreClocks, joins_all_cores
from ascmm.simulator.instructions.across_lanes import Gather
from ascmm.simulator.memory import Tile
from ascmm.simulator.proof.outline import CoreStep, Inconclusive, IterateAll, Outline, Path, Segment
from ascmm.simulator.running.blocks import execute
from ascmm.simulator.running.core import Core
from ascmm.simulator.running.hazards import Hazards
from ascmm.simulator.work import CrossAwait, CrossSignal, Multiply, Transfer, Work

PAGE_BYTES = 2**18  # copies are filed by page, so that each is compared only with those nearby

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
    """Follows the data that cores pass in workspaces. Raises `Doubt`, or `Fault` for a flag without its partner.

    It knows less than a real run: a flag vouches only for the pipe that sets it, and a copy counts as touching every
    byte from its first to its last. So what it clears is safe, and what it doubts takes a real run.
    """

    def __init__(self, call: Call, outline: Outline, workspaces: Collection[int], staged: Collection[int]) -> None:
        # By the index of a read's address: the stores that it finds intact, and how many bytes on each one starts.
        self.deliveries: dict[int, tuple[tuple[Store, int], ...]] = {}
        self._buffers = {argument: call.arguments[argument] for argument in (*workspaces, *staged)}
        self._staged, self._staged_writes, self._staged_is_read = staged, dict[tuple[CoreId, str], int](), False
        self._outline, self._time = outline, 0
        self._events = cache(self._events_of)
        self._flags = CoreClocks(list(outline.cores))
        self._pages: dict[Hashable, tuple[dict[Hashable, _Use], ...]] = defaultdict(lambda: ({}, {}))  # reads, writes
        self._flags.run({core_id: self._follow(core_id) for core_id in outline.cores})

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
        for number, (path, start) in enumerate(self._outline.cores[core_id]):
            for work, position, writes in self._events(path):
                self._time += 1
                if isinstance(work, Transfer) and work.argument in self._staged:
                    self._staged_copy(core_id, work, writes)
                elif isinstance(work, Transfer):
                    self._copy(core_id, work, start + position, (core_id, number) if writes else None)
                elif isinstance(work, CrossSignal):
                    try:
                        self._flags.set(core_id, work, {work.pipe: self._time})
                    except Fault as fault:
                        raise Doubt(str(fault), [core_id.block]) from fault
                elif isinstance(work, CrossAwait):
                    yield work
                    self._flags.take(core_id, work.flag)

    def _staged_copy(self, core_id: CoreId, work: Transfer, writes: bool) -> None:
        """Every write must have finished before any read, whatever their addresses."""
        if writes:
            self._staged_writes[core_id, work.pipe] = self._time
        self._staged_is_read |= not writes
        is_unheard = (self._flags.heard(core_id, *pipe) < time for pipe, time in self._staged_writes.items())
        if self._staged_is_read and any(is_unheard):
            blocks = [each.block for each in self._outline.cores]
            raise Doubt("a tensor may be read before all of it is written", blocks)

    def _copy(self, core_id: CoreId, work: Transfer, index: int, store: Store | None) -> None:
        start, found = self._outline.addresses[index], {}
        use = _Use(start, end := start + work.extent_bytes, (core_id, work.pipe), self._time, store)
        for page in range(start // PAGE_BYTES, (end - 1) // PAGE_BYTES + 1):
            reads, writes = self._pages[self._buffers[work.argument], page]
            for log in (reads, writes) if store else (writes,):
                for key, earlier in [item for item in log.items() if item[1].start < end and start < item[1].end]:
                    if self._flags.heard(core_id, *earlier.pipe) < earlier.time:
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


class HazardScan:
    """Raises `Fault` for anything but wrong numbers that a whole run would find, or else `Inconclusive`."""

    def __init__(self, call: Call, workspaces: Collection[int], staged: Collection[int] = ()) -> None:
        """`workspaces` are the pointer arguments through which cores pass data.

        A `staged` one is written whole before any of it is read. It counts as an output of the kernel's first part, so
        the caller must see that its stores do not overlap, and as an input of the second.
        """
        self.call, self.workspaces, self._shared = call, workspaces, {*workspaces, *staged}
        self.stored_through: set[int] = set()  # pointer arguments
        self._cores = {core_id.kind: Core(call, core_id, ()) for core_id in call.core_ids(0)}
        try:
            self.outline = Outline(call)
        except Unsupported as error:
            raise Inconclusive("its addresses depend on what it computes") from error
        self._addresses = np.frombuffer(self.outline.addresses, np.int64)
        self._segments = {segment for path in self.outline.starts for segment in path.segments}
        self._users = frozenset().union(*(segment.users for segment in self._segments))
        self._known = self.outline.memo.known
        starts = {kind: self._state_of(core) for kind, core in self._cores.items()}
        with np.errstate(all="ignore"):
            self._check_copies()
            try:
                self.exchange = Exchange(call, self.outline, workspaces, staged)
                for core_id in self.outline.cores:
                    self._scan(core_id, starts[core_id.kind])
            except Doubt as doubt:
                self.run_blocks(doubt.blocks, ())
                raise Inconclusive(doubt.reason) from doubt

    def tiles(self, arguments: Container[int]) -> np.ndarray:
        """All that the cores store through these pointers, with the fields of a `Tile` in each row."""
        found = [np.empty((0, len(Tile._fields)), np.int64)]
        for path, starts in self.outline.starts.items():
            if path.store and path.store.global_places[0].argument in arguments:
                addresses = self._addresses[np.add(starts, path.address_count - len(path.store.global_places))]
                found.append(np.column_stack(np.broadcast_arrays(*path.store.instruction.stored_tile(addresses))))
        return np.vstack(found)

    def run_blocks(
        self, blocks: Iterable[int], wanted: Container[Tile], stored: Callable[[int, Tile], None] | None = None
    ) -> None:
        """The shortcut knows less than a real run, so only that can show a fault. Takes what `execute` does."""
        together = joins_all_cores(step.instruction.work for segment in self._segments for step in segment.steps)
        execute(self.call, None if together else sorted(set(blocks)), wanted, stored)

    def _check_copies(self) -> None:
        core, used = Core(self.call, self.call.core_ids(0)[0], ()), {False: set[object](), True: set[object]()}
        core.hazards.atomic_dtype = ""
        for path, starts in self.outline.starts.items():
            self.stored_through.update([path.store.global_places[0].argument] if path.store else ())
            table = self._addresses[np.add.outer(starts, np.arange(path.address_count))]
            for extremes in (iter(table.min(0).tolist()), iter(table.max(0).tolist())):
                for step in (step for segment in path.segments for step in segment.global_steps):
                    instruction, place = step.instruction, step.global_places[0]
                    if isinstance(instruction, IterateAll):
                        addresses = step.bind(extremes)
                        for each, address in zip(instruction.places, addresses, strict=True):
                            self.call.buffer(instruction.location, each, address, 1)
                        instruction.execute(core, *addresses)
                    elif isinstance(work := instruction.work, Transfer):
                        buffer = self.call.buffer(instruction.location, place, next(extremes), work.extent_bytes)
                        if buffer.whole:
                            raise Inconclusive("a pointer starts within its tensor")
                        if place.argument not in self._shared:
                            used[step.stores].add(buffer)
                    else:
                        raise Inconclusive("more than copies touch global memory")
        if used[False] & used[True] or self.outline.peeked & self.stored_through:
            raise Inconclusive("its cores pass data other than by copies in a workspace")

    def _scan(self, core_id: CoreId, state: Hazards) -> None:
        try:
            for path, _ in self.outline.cores[core_id]:
                state = self._after(self._cores[core_id.kind], state, path)
            state.fork().finish(self.call.program.location)
        except Fault as fault:
            raise Doubt(str(fault), [core_id.block]) from fault

    def _after(self, core: Core, state: Hazards, part: Path | Segment) -> Hazards:
        if (key := (state, part)) not in self._known:
            if isinstance(part, Path):
                self._known[key] = reduce(partial(self._after, core), part.segments, state)
            else:
                core.hazards = state.fork()
                for step in part.steps:
                    self._run(core, step)
                self._known[key] = self._state_of(core)
        return self._known[key]

    def _run(self, core: Core, step: CoreStep) -> None:
        instruction: Any = step.instruction
        if step.accesses and not step.stores and not isinstance(instruction.work, Multiply):
            core.hazards.begin(instruction.work.pipe, instruction.location)  # most steps: only their order is new
            for access in step.accesses:
                core.hazards.access(instruction.work.pipe, *access)
        elif isinstance(instruction, Gather):
            raise Inconclusive("what a gather reads depends on data")
        elif step.stores and core.hazards.atomic_dtype:
            raise Inconclusive("it stores atomically")
        elif isinstance(instruction, IterateAll):
            if core.hazards.atomic_dtype is None:
                raise Inconclusive("it may store atomically")
        elif instruction.crosses_cores:  # the exchange follows those
            core.require(instruction)
        else:
            core.run(instruction, *step.bind(repeat(0)))
            if core.spoilt:
                raise Inconclusive("it leaves results to chance, and may read them")
            step.accesses = core.hazards.accesses if step.addresses else ()

    def _state_of(self, core: Core) -> Hazards:
        """Equal states are one object."""
        key = core.core_id.kind, self._users, core.hazards.summarise(self._users)
        return self._known.setdefault(key, core.hazards)
