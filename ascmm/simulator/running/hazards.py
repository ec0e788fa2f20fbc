"""Finds races, deadlocks and stray flags, with one vector clock for each pipe.

The simulator runs instructions in program order, so a missing flag leaves the numbers right. Only this notices.
"""

from collections.abc import Container, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ascmm.hardware.architectures import CUBE, SCALAR, VECTOR, CoreKind
from ascmm.simulator.faults import Fault


class Flag(NamedTuple):
    event: str
    identifier: int

    def __str__(self) -> str:
        return f"{self.event.upper()} {self.identifier}"


@dataclass(frozen=True, eq=False)
class Span:
    """Data blocks of 32 bytes in one on-chip memory."""

    memory: str
    blocks: int  # one bit for each block of that memory


class Hazards:
    """All of a core's state that can make a later instruction a fault."""

    def __init__(self, kind: CoreKind, auto_sync: bool = False, atomic_dtype: str | None = None) -> None:
        """With `auto_sync`, the compiler orders a vector core's V pipe against itself, and all against its scalar."""
        self._automatic = auto_sync and VECTOR in kind.pipes
        self.atomic_dtype = atomic_dtype  # "" if stores overwrite, and None until the kernel has made sure
        self.row_major = False
        self._locations = [""]  # of each instruction so far; an index into this is a point in time
        self._last = dict.fromkeys(kind.pipes, 0)  # the time of each pipe's latest instruction
        # `_finished[a][b]` is the latest instruction of pipe b that pipe a has waited for.
        self._finished = {pipe: self._last.copy() for pipe in kind.pipes}
        self._raised: dict[Flag, tuple[dict[str, int], str]] = {}
        self._taken: dict[Flag, tuple[str, int]] = {}  # the pipe and the time of each flag's latest wait
        self._full_units, self._filled_at = 0, ""  # a bit for each fractal of L0C that waits for the fixpipe
        self._locked: dict[int, tuple[str, str]] = {}  # each lock that is held: the pipe, and its line
        self._unlocked: dict[int, tuple[str, dict[str, int]]] = {}  # the pipe that held each last, and its clock then
        # By memory, pipe and whether it wrote: the time and the data blocks of each distinct access, oldest first.
        self._touched: dict[str, dict[tuple[str, bool], dict[Hashable, tuple[int, int]]]] = {}
        self.accesses: list[tuple[Span, bool, Container[str]]] = []  # of the latest instruction

    @property
    def latest(self) -> tuple[str, int]:
        """The pipe and the time of the latest instruction."""
        return max(self._last.items(), key=lambda entry: entry[1])

    def begin(self, pipe: str, location: str) -> None:
        self._last[pipe] = len(self._locations)
        self._locations.append(location)
        self.accesses = []

    def access(self, pipe: str, span: Span, writes: bool, ordered: Container[str]) -> None:
        """Note an access by the pipe's latest instruction. It cannot overtake those of the `ordered` pipes."""
        self.accesses.append((span, writes, ordered))
        touched, now, blocks = self._touched.setdefault(span.memory, {}), self._last[pipe], span.blocks
        for (other, wrote), earlier in touched.items():
            # The scalar unit has what it reads before it issues anything more.
            if (writes or wrote) and other not in ordered and (other != SCALAR or (wrote and pipe != SCALAR)):
                for time, its_blocks in reversed(earlier.values()):
                    if time <= self._finished[pipe][other]:
                        break
                    if blocks & its_blocks and not self.has_waited(pipe, other, time):
                        raise Fault(
                            self._locations[now],
                            f"race in {span.memory}: {pipe} {'writes' if writes else 'reads'} what {other} "
                            f"may still be {'writing' if wrote else 'reading'} at {self._locations[time]}",
                        )
        own = touched.setdefault((pipe, writes), {})
        own.pop(span, None)
        own[span] = now, blocks

    def set_flag(self, pipe: str, flag: Flag, location: str, *, by_library: bool = False) -> None:
        """A flag is one bit, so its previous wait must be over. CANN's own queues do not keep to that rule."""
        if flag in self._raised:
            raise Fault(location, f"flag {flag} is set while it is still raised from {self._raised[flag][1]}")
        waiter, time = self._taken.pop(flag, (SCALAR, 0))
        if waiter != SCALAR and time > self._finished[pipe][waiter] and not by_library:
            reason = f"flag {flag} may be set again before {waiter} has waited for it at {self._locations[time]}"
            raise Fault(location, f"{reason}: give each buffer its own id, or let {pipe} wait for {waiter}")
        self._raised[flag] = self.clock(pipe), location

    def wait_flag(self, pipe: str, flag: Flag, location: str) -> None:
        if flag not in self._raised:
            raise Fault(location, f"deadlock: {pipe} waits for flag {flag}, which nothing has set")
        self.learn(pipe, self._raised.pop(flag)[0])
        self.begin(pipe, location)
        self._taken[flag] = pipe, self._last[pipe]

    def lock(self, pipe: str, lock: int, location: str) -> None:
        if lock in self._locked:
            raise Fault(location, f"deadlock: {pipe} waits for lock {lock}, still held from {self._locked[lock][1]}")
        self._locked[lock] = pipe, location
        last_pipe, clock = self._unlocked.get(lock, (pipe, {}))
        if last_pipe != pipe:  # a lock does not order a pipe against itself
            self.learn(pipe, clock)

    def unlock(self, pipe: str, lock: int, location: str) -> None:
        if self._locked.pop(lock, ("", ""))[0] != pipe:
            raise Fault(location, f"{pipe} releases lock {lock}, which it does not hold")
        self._unlocked[lock] = pipe, self.clock(pipe)

    def clock(self, pipe: str) -> dict[str, int]:
        """The latest instruction of each pipe that has finished once this pipe has finished all that it was given."""
        return self._finished[pipe] | {pipe: self._last[pipe]}

    def learn(self, pipe: str, clock: Mapping[str, int]) -> None:
        """The pipe has waited for these instructions. The scalar unit waits on behalf of all, since it issues."""
        for waiter in self._finished if pipe == SCALAR else (pipe,):
            known = self._finished[waiter]
            self._finished[waiter] = known | {other: time for other, time in clock.items() if time > known[other]}

    def has_waited(self, pipe: str, other: str, time: int) -> bool:
        return time <= self._finished[pipe][other] or self._synchronises(pipe, other, time)

    def _synchronises(self, pipe: str, other: str, time: int) -> bool:
        """Add the barrier or the flag that `auto_sync` puts between these pipes, if there is one."""
        if added := self._automatic and (pipe == other == VECTOR or SCALAR in (pipe, other)):
            self.learn(pipe, {other: time})
        return added

    def use_units(self, pipe: str, fractals: int, unit_flag: int, location: str) -> None:
        """The cube waits for empty fractals and the fixpipe for full ones. A flag of 3 passes them on."""
        if unit_flag == 1:
            raise Fault(location, "a unit flag is 0, 2 or 3; PyAsc 1.1.1 turns the last two into 1")
        if unready := fractals & (self._full_units if pipe == CUBE else ~self._full_units):
            first = (unready & -unready).bit_length() - 1
            raise Fault(location, f"deadlock: {pipe} waits for the unit flag of L0C fractal {first}")
        if unit_flag == 3:
            self._full_units ^= fractals
            self._filled_at = location if pipe == CUBE else self._filled_at

    def barrier(self, pipes: Sequence[str]) -> None:
        latest = {pipe: self._last[pipe] for pipe in pipes}
        for pipe in pipes:
            self._finished[pipe] = self._finished[pipe] | latest

    def finish(self, kernel_location: str) -> None:
        for flag, (_, location) in self._raised.items():
            raise Fault(location, f"flag {flag} is left raised for the next kernel")
        for lock, (_, location) in self._locked.items():
            raise Fault(location, f"lock {lock} is left held for the next kernel")
        if self._full_units:
            raise Fault(self._filled_at, "a unit flag is left raised for the next kernel")
        logs = (log for touched in self._touched.values() for log in touched.items())
        accesses = ((time, pipe) for (pipe, _), earlier in logs for time, _ in earlier.values() if pipe != SCALAR)
        for time, pipe in sorted(accesses, reverse=True):
            if not self.has_waited(SCALAR, pipe, time):
                raise Fault(
                    self._locations[time], "the kernel may end before this does: end it with a PIPE_ALL barrier"
                )
        if self.atomic_dtype or self.row_major:
            mode = "atomic stores" if self.atomic_dtype else "the cube's layout transform"
            raise Fault(kernel_location, f"the kernel leaves {mode} switched on")

    def fork(self) -> "Hazards":
        """A copy that goes its own way from here. The two share `_locations`, which only ever grows."""
        twin = copy(self)
        vars(twin).update({name: dict(value) for name, value in vars(self).items() if isinstance(value, dict)})
        twin._touched = {at: {by: dict(log) for by, log in logs.items()} for at, logs in self._touched.items()}
        return twin

    def summarise(self, users: Container[tuple[str, str, bool]]) -> Hashable:
        """All that decides which hazards later instructions meet, free of any times.

        What matters of an access is only which pipes, raised flags and locks do not yet know that it has finished.
        Accesses that are alike in that are merged here, which also keeps their logs short. `users` has each memory
        and pipe that the kernel brings together, and whether that writes. An access is forgotten once all pipes that
        could race with it know of it. Only a pipe's latest is kept, since the kernel must not end before that.
        """
        flags, locks = sorted(self._raised), sorted((lock, pipe) for lock, (pipe, _) in self._unlocked.items())
        clocks = [*self._finished.values(), *(self._raised[flag][0] for flag in flags)]
        clocks += [self._unlocked[lock][1] for lock, _ in locks]
        known = {pipe: [clock[pipe] for clock in clocks] for pipe in self._finished}

        def unaware(pipe: str, time: int) -> bytes:
            return bytes(map(time.__gt__, known[pipe]))

        facts: list[Hashable] = [(*flags, *locks, self._full_units, self.atomic_dtype, self.row_major)]
        facts += self._locked.items()
        facts += [(flag, unaware(*wait)) for flag, wait in self._taken.items()]
        for memory, touched in self._touched.items():
            for (pipe, wrote), earlier in touched.items():
                rivals = [p for p in known if (memory, p, True) in users or (wrote and (memory, p, False) in users)]
                forgotten = min([self._finished[rival][pipe] for rival in rivals], default=self._last[pipe])
                merged, since = dict[Hashable, tuple[int, int]](), 0
                for time, blocks in reversed(earlier.values()):
                    if time <= forgotten:
                        merged = merged or {unaware(pipe, time): (time, 0)}
                        break
                    if since != (since := since | blocks):
                        merged[unaware(pipe, time)] = time, since
                touched[pipe, wrote] = dict(reversed(merged.items()))
                facts += [(memory, pipe, wrote, who, blocks) for who, (_, blocks) in merged.items()]
        return frozenset(facts)


@lru_cache(maxsize=2**14)  # a kernel uses the same few buffers again and again
def strided_span(memory: str, start: int, counts: tuple[int, ...], strides: tuple[int, ...]) -> Span:
    blocks = 1
    for count, stride in zip(counts, strides, strict=True):
        copies = 1
        while copies < count:  # doubling, but for the last round
            more = min(copies, count - copies)
            blocks, copies = blocks | blocks << more * stride, copies + more
    return Span(memory, blocks << start if all(counts) else 0)
