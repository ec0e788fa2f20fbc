"""Cross-core flags: whose sets reach whom, and the turns that cores take while they wait for each other.

A set carries a stamp to those who wait for it: a clock when hazards are sought, and a tick when a kernel is timed.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from ascmm.simulator.call import CoreId
from ascmm.simulator.faults import Fault
from ascmm.simulator.work import ALL_CORES, ONE_VECTOR, VECTOR_PAIR, CrossAwait, CrossSignal

MOST_SETS = 15  # that a flag's counter holds

Stamp = TypeVar("Stamp")


class CrossCoreFlags(Generic[Stamp]):
    """Each core has a counter for each flag, which rises once every core of a group has set that flag."""

    def __init__(self, core_ids: Sequence[CoreId], join: Callable[[Stamp, Stamp], Stamp]) -> None:
        self._core_ids, self._join = core_ids, join
        self.parties = cache(self._parties)
        self.counters: dict[tuple[CoreId, int], deque[Stamp]] = defaultdict(deque)
        # Sets, by core, flag and mode, that the rest of their group has yet to match.
        self.unmatched: dict[tuple[CoreId, int, int], deque[Stamp]] = defaultdict(deque)

    def set(self, core_id: CoreId, signal: CrossSignal, stamp: Stamp) -> None:
        setters, waiters = self.parties(core_id, signal.mode)
        if not waiters:
            raise Fault(signal.location, f"mode {signal.mode} needs both kinds of core: use kernel type MIX_AIC_1_2")
        if core_id not in setters:
            raise Fault(signal.location, f"mode {signal.mode} is for vector cores, and this runs on {core_id}")
        self.unmatched[core_id, signal.flag, signal.mode].append(stamp)
        sets = [self.unmatched[setter, signal.flag, signal.mode] for setter in setters]
        if all(sets):
            joined = reduce(self._join, [each.popleft() for each in sets])
            for waiter in waiters:
                self.counters[waiter, signal.flag].append(joined)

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


# For a core and a pipe, the time of the latest instruction that has finished. For a core and a flag, its waits so far.
Clock = dict[tuple[CoreId, str | int], int]


class ClockStamp(NamedTuple):
    clock: Clock
    signal: CrossSignal


class CoreClocks:
    """What each core has learnt from its waits. Raises `Fault` where flags are misused, whichever core comes first."""

    def __init__(self, core_ids: Sequence[CoreId]) -> None:
        self.clocks: dict[CoreId, Clock] = defaultdict(dict)
        self._flags = CrossCoreFlags[ClockStamp](core_ids, lambda a, b: ClockStamp(_latest(a.clock, b.clock), a.signal))
        self._last_sets: dict[tuple[CoreId, int], ClockStamp] = {}

    def run(self, cores: Mapping[CoreId, Iterator[CrossAwait]]) -> None:
        self._flags.run(cores)
        for _, signal in chain(*self._flags.counters.values(), *self._flags.unmatched.values()):
            if signal.mode < ONE_VECTOR:  # the tile API's compiler leaves those set, so the chip may not mind
                raise Fault(signal.location, f"cross-core flag {signal.flag} is left set for the next kernel")

    def set(self, core_id: CoreId, signal: CrossSignal, finished: Mapping[str, int]) -> None:
        """`finished` has the time up to which the set vouches for each of the core's own pipes."""
        flags, flag = self._flags, signal.flag
        clock = _latest(self.clocks[core_id], {(core_id, pipe): time for pipe, time in finished.items()})
        stamp = ClockStamp(clock, signal)
        previous, self._last_sets[core_id, flag] = self._last_sets.get((core_id, flag), stamp), stamp
        for waiter in flags.parties(core_id, signal.mode)[1]:
            # However quick the waiter happened to be, only the waits that this core has heard of are sure.
            unsure_waits = self.clocks[waiter].get((waiter, flag), 0) - clock.get((waiter, flag), 0)
            untaken = len(flags.counters[waiter, flag]) + len(flags.unmatched[core_id, flag, signal.mode])
            if untaken + unsure_waits >= MOST_SETS:
                reason = f"{core_id} may set cross-core flag {flag} more than {MOST_SETS} times before {waiter} waits"
                raise Fault(signal.location, f"counter overflow: {reason}")
            may_overtake = untaken + unsure_waits and signal.pipe != previous.signal.pipe
            if may_overtake and _latest(clock, previous.clock) != clock:
                reason = f"this set of cross-core flag {flag} may overtake the one on {previous.signal.pipe}"
                raise Fault(signal.location, f"race: {reason} at {previous.signal.location}")
        flags.set(core_id, signal, stamp)

    def take(self, core_id: CoreId, flag: int) -> Clock:
        self.clocks[core_id] = clock = _latest(self.clocks[core_id], self._flags.take(core_id, flag).clock)
        clock[core_id, flag] = clock.get((core_id, flag), 0) + 1
        return clock


def joins_all_cores(works: Iterable[object]) -> bool:
    return any(isinstance(work, CrossSignal) and work.mode == ALL_CORES for work in works)


def _latest(one: Clock, other: Clock) -> Clock:
    return one | {key: time for key, time in other.items() if time > one.get(key, 0)}


def _deadlock(waiting: Mapping[CoreId, CrossAwait]) -> Fault:
    (core_id, wait), *rest = waiting.items()
    reason = f"deadlock: {core_id} waits for cross-core flag {wait.flag}, which nothing will set"
    elsewhere = {each.location: other for other, each in reversed(rest) if each.location != wait.location}
    return Fault(wait.location, "; ".join([reason, *(f"{other} waits at {at}" for at, other in elsewhere.items())]))
