"""Cross-core flags: whose sets reach whom, and the turns that cores take while they wait for each other.

A set carries a stamp to those who wait for it: a clock when hazards are sought, and a tick when a kernel is timed.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from itertools import chain, count
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ascmm.simulator.call import CoreId
from ascmm.simulator.faults import Fault
from ascmm.simulator.work import ALL_CORES, ONE_VECTOR, VECTOR_PAIR, CrossAwait, CrossSignal

MOST_SETS = 15  # that a flag's counter holds
CLOCK_ROWS = 48  # more than a core has pipes and flags

Stamp = TypeVar("Stamp")
Stamps = deque[Any]


class CrossCoreFlags(Generic[Stamp]):
    """Each core has a counter for each flag, which rises once every core of a group has set that flag."""

    def __init__(self, core_ids: Sequence[CoreId], join: Callable[[Stamp, Stamp], Stamp]) -> None:
        self._core_ids, self._join = core_ids, join
        self.parties, self._queues = cache(self._parties), cache(self._queues_of)
        self.counters: dict[tuple[CoreId, int], deque[Stamp]] = defaultdict(deque)
        # Sets, by core, flag and mode, that the rest of their group has yet to match.
        self.unmatched: dict[tuple[CoreId, int, int], deque[Stamp]] = defaultdict(deque)

    def set(self, core_id: CoreId, signal: CrossSignal, stamp: Stamp) -> bool:
        """Returns whether it was the last of its group, so that counters have risen."""
        own, sets, counters = self._queues(core_id, signal)
        own.append(stamp)
        if is_last := all(sets):
            joined = reduce(self._join, [each.popleft() for each in sets])
            for counter in counters:
                counter.append(joined)
        return is_last

    def take(self, core_id: CoreId, flag: int) -> Stamp:
        return self.counters[core_id, flag].popleft()

    def run(self, cores: Mapping[CoreId, Iterator[CrossAwait]]) -> None:
        """Run cores to their end. Each yields what it waits for, and goes on once there is something to `take`."""
        waiting = {core_id: wait for core_id, core in cores.items() if (wait := next(core, None))}
        while waiting:
            ready = [core_id for core_id, wait in waiting.items() if self.counters[core_id, wait.flag]]
            if not ready:
                raise _deadlock(waiting)
            for core_id in ready:
                if wait := next(cores[core_id], None):
                    waiting[core_id] = wait
                else:
                    del waiting[core_id]

    def _queues_of(self, core_id: CoreId, signal: CrossSignal) -> tuple[Stamps, list[Stamps], list[Stamps]]:
        (setters, waiters), flag, mode = self.parties(core_id, signal.mode), signal.flag, signal.mode
        if not waiters:
            raise Fault(signal.location, f"mode {mode} needs both kinds of core: use kernel type MIX_AIC_1_2")
        if core_id not in setters:
            raise Fault(signal.location, f"mode {mode} is for vector cores, and this runs on {core_id}")
        sets = [self.unmatched[each, flag, mode] for each in setters]
        return sets[setters.index(core_id)], sets, [self.counters[each, flag] for each in waiters]

    def _parties(self, core_id: CoreId, mode: int) -> tuple[list[CoreId], list[CoreId]]:
        """The cores that must all set a flag along with this one, and those whose counters then rise."""
        if mode == ALL_CORES:
            alike = [other for other in self._core_ids if other.kind == core_id.kind]
            return alike, alike
        block = [other for other in self._core_ids if other.block == core_id.block]
        if len(block) == 1:
            return block, []
        if mode >= ONE_VECTOR:
            block = [other for other in block if other.kind == "cube" or other.sub_block == mode - ONE_VECTOR]
        if mode == VECTOR_PAIR:
            pair = [other for other in block if other.kind == "vector"]
            return pair, pair
        return [other for other in block if other.kind == core_id.kind], [o for o in block if o.kind != core_id.kind]


class ClockStamp(NamedTuple):
    """A clock has a column for each core, and a row for each pipe and flag that was in use when it was made.

    For a pipe it holds the time of the latest instruction that has finished, and for a flag the waits so far.
    """

    clock: np.ndarray
    signal: CrossSignal


class CoreClocks:
    """What each core has learnt from its waits. Raises `Fault` where flags are misused, whichever core comes first."""

    def __init__(self, core_ids: Sequence[CoreId]) -> None:
        self._core_ids, self._columns = core_ids, {core_id: column for column, core_id in enumerate(core_ids)}
        self._rows: dict[str | int, int] = defaultdict(count().__next__)
        self._raised = np.zeros((CLOCK_ROWS, len(core_ids)), np.int32)  # how often each counter has risen
        # Made on demand, since a kernel without such flags may have tens of thousands of blocks.
        self._clocks: dict[CoreId, np.ndarray] = defaultdict(partial(np.zeros_like, self._raised))
        self._flags, self._last_sets = CrossCoreFlags(core_ids, _joined), dict[tuple[CoreId, int], ClockStamp]()
        self._waiters = cache(lambda *key: np.array([self._columns[c] for c in self._flags.parties(*key)[1]], int))

    def run(self, cores: Mapping[CoreId, Iterator[CrossAwait]]) -> None:
        self._flags.run(cores)
        for _, signal in chain(*self._flags.counters.values(), *self._flags.unmatched.values()):
            if signal.mode < ONE_VECTOR:  # the tile API's compiler leaves those set, so the chip may not mind
                raise Fault(signal.location, f"cross-core flag {signal.flag} is left set for the next kernel")

    def heard(self, core_id: CoreId, other: CoreId, pipe: str) -> int:
        """The time up to which a core knows that a pipe of the other has finished."""
        return self._clocks[core_id].item(self._rows[pipe], self._columns[other])

    def all_heard(self, core_id: CoreId, pipes: Iterable[str]) -> np.ndarray:
        """The same with a row for each of these pipes, and a column for each core."""
        return self._clocks[core_id].take([self._rows[pipe] for pipe in pipes], 0)

    def set(self, core_id: CoreId, signal: CrossSignal, finished: Mapping[str, int]) -> None:
        """`finished` has the time up to which the set vouches for each of the core's own pipes."""
        flag, column, waiters = signal.flag, self._columns[core_id], self._waiters(core_id, signal.mode)
        row, pipe_rows = self._rows[flag], [self._rows[pipe] for pipe in finished]
        stamp = ClockStamp(clock := self._clocks[core_id][: len(self._rows)].copy(), signal)
        for pipe_row, time in zip(pipe_rows, finished.values(), strict=True):
            clock[pipe_row, column] = max(time, clock.item(pipe_row, column))
        previous, self._last_sets[core_id, flag] = self._last_sets.get((core_id, flag), stamp), stamp
        # However quick a waiter happened to be, only the waits that this core has heard of are sure.
        untaken = ((raised := self._raised[row]) - clock[row])[waiters].tolist()
        most = max(untaken, default=0) + len(self._flags.unmatched[core_id, flag, signal.mode])
        if most >= MOST_SETS:
            waiter = self._core_ids[waiters[np.argmax(untaken)]]
            reason = f"{core_id} may set cross-core flag {flag} more than {MOST_SETS} times before {waiter} waits"
            raise Fault(signal.location, f"counter overflow: {reason}")
        if most and signal.pipe != previous.signal.pipe and (previous.clock > clock[: len(previous.clock)]).any():
            reason = f"this set of cross-core flag {flag} may overtake the one on {previous.signal.pipe}"
            raise Fault(signal.location, f"race: {reason} at {previous.signal.location}")
        if self._flags.set(core_id, signal, stamp):
            raised[waiters] += 1

    def take(self, core_id: CoreId, flag: int) -> None:
        _learn(clock := self._clocks[core_id], self._flags.take(core_id, flag).clock)
        clock[self._rows[flag], self._columns[core_id]] += 1


def joins_all_cores(works: Iterable[object]) -> bool:
    return any(isinstance(work, CrossSignal) and work.mode == ALL_CORES for work in works)


def _joined(one: ClockStamp, other: ClockStamp) -> ClockStamp:
    shorter, longer = sorted((one.clock, other.clock), key=len)
    _learn(clock := longer.copy(), shorter)
    return ClockStamp(clock, one.signal)


def _learn(clock: np.ndarray, other: np.ndarray) -> None:
    np.maximum(rows := clock[: len(other)], other, out=rows)


def _deadlock(waiting: Mapping[CoreId, CrossAwait]) -> Fault:
    (core_id, wait), *rest = waiting.items()
    reason = f"deadlock: {core_id} waits for cross-core flag {wait.flag}, which nothing will set"
    elsewhere = {each.location: other for other, each in reversed(rest) if each.location != wait.location}
    return Fault(wait.location, "; ".join([reason, *(f"{other} waits at {at}" for at, other in elsewhere.items())]))
