"""Finds races, deadlocks and stray flags, with one vector clock for each pipe.

The simulator runs instructions in program order, so a missing flag leaves the numbers right. Only this notices.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import CUBE, SCALAR, VECTOR, CoreKind
from ascmm.simulator.faults import Fault


class Flag(NamedTuple):
    event: str
    identifier: int

    def __str__(self) -> str:
        return f"{self.event.upper()} {self.identifier}"


class Span(NamedTuple):
    """Data blocks of 32 bytes in one on-chip memory, laid out as a strided array."""

    memory: str
    start: int
    counts: Sequence[int]
    strides: Sequence[int]


class Hazards:
    def __init__(self, kind: CoreKind, auto_sync: bool = False) -> None:
        """With `auto_sync`, the compiler orders a vector core's V pipe against itself, and all against its scalar."""
        self._automatic = auto_sync and VECTOR in kind.pipes
        self._memories = kind.memories
        self._locations = [""]  # of each instruction so far; an index into this is a point in time
        self._last = dict.fromkeys(kind.pipes, 0)  # the time of each pipe's latest instruction
        # `_finished[a][b]` is the latest instruction of pipe b that pipe a has waited for.
        self._finished = {pipe: self._last.copy() for pipe in kind.pipes}
        self._raised: dict[Flag, tuple[dict[str, int], str]] = {}
        self._full_units: dict[int, str] = {}  # fractals of L0C that wait for the fixpipe, each with its line
        self._locked: dict[int, tuple[str, str]] = {}  # each lock that is held: the pipe, and its line
        self._unlocked: dict[int, tuple[str, dict[str, int]]] = {}  # the pipe that held each last, and its clock then
        self._touched: dict[str, dict[tuple[str, bool], np.ndarray]] = {memory: {} for memory in kind.memories}
        self.accesses: list[tuple[Span, bool]] = []  # of the latest instruction, and whether each one writes

    @property
    def raised(self) -> frozenset[Flag | int]:
        """The flags and the unit flags that wait to be taken, and the locks that are held."""
        return frozenset([*self._raised, *self._full_units, *(Flag("lock", lock) for lock in self._locked)])

    @property
    def latest(self) -> tuple[str, int]:
        """The pipe and the time of the latest instruction."""
        return max(self._last.items(), key=lambda entry: entry[1])

    def begin(self, pipe: str, location: str) -> None:
        self._last[pipe] = len(self._locations)
        self._locations.append(location)
        self.accesses = []

    def access(self, pipe: str, span: Span, *, writes: bool, ordered: Container[str]) -> None:
        """Note an access by the pipe's latest instruction. It cannot overtake those of the `ordered` pipes."""
        self.accesses.append((span, writes))
        touched, now = self._touched[span.memory], self._last[pipe]
        for (other, wrote), times in touched.items():
            # The scalar unit has what it reads before it issues anything more.
            if (writes or wrote) and other not in ordered and (other != SCALAR or (wrote and pipe != SCALAR)):
                latest = int(view(times, span).max())
                if not self.has_waited(pipe, other, latest):
                    raise Fault(
                        self._locations[now],
                        f"race in {span.memory}: {pipe} {'writes' if writes else 'reads'} what {other} "
                        f"may still be {'writing' if wrote else 'reading'} at {self._locations[latest]}",
                    )
        if (pipe, writes) not in touched:
            touched[pipe, writes] = np.zeros(self._memories[span.memory].size_bytes // BLOCK_BYTES, np.int32)
        view(touched[pipe, writes], span)[...] = now

    def repeat(self, pipe: str, location: str, reads: Iterable[Span], writes: Iterable[Span]) -> None:
        """Note an instruction whose accesses are known already."""
        self.begin(pipe, location)
        for span in reads:
            self.access(pipe, span, writes=False, ordered=())
        for span in writes:
            self.access(pipe, span, writes=True, ordered=())

    def set_flag(self, pipe: str, flag: Flag, location: str) -> None:
        if flag in self._raised:
            raise Fault(location, f"flag {flag} is set while it is still raised from {self._raised[flag][1]}")
        self._raised[flag] = self.clock(pipe), location

    def wait_flag(self, pipe: str, flag: Flag, location: str) -> None:
        if flag not in self._raised:
            raise Fault(location, f"deadlock: {pipe} waits for flag {flag}, which nothing has set")
        clock, _ = self._raised.pop(flag)
        self.learn(pipe, clock)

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
            self._finished[waiter] = {other: max(time, clock[other]) for other, time in self._finished[waiter].items()}

    def has_waited(self, pipe: str, other: str, time: int) -> bool:
        return time <= self._finished[pipe][other] or self._synchronises(pipe, other, time)

    def _synchronises(self, pipe: str, other: str, time: int) -> bool:
        """Add the barrier or the flag that `auto_sync` puts between these pipes, if there is one."""
        if added := self._automatic and (pipe == other == VECTOR or SCALAR in (pipe, other)):
            self.learn(pipe, dict.fromkeys(self._last, 0) | {other: time})
        return added

    def use_units(self, pipe: str, fractals: Iterable[int], unit_flag: int, location: str) -> None:
        """The cube waits for empty fractals and the fixpipe for full ones. A flag of 3 passes them on."""
        if unit_flag == 1:
            raise Fault(location, "a unit flag is 0, 2 or 3; PyAsc 1.1.1 turns the last two into 1")
        for fractal in fractals:
            if (fractal in self._full_units) == (pipe == CUBE):
                raise Fault(location, f"deadlock: {pipe} waits for the unit flag of L0C fractal {fractal}")
            if unit_flag == 3 and not self._full_units.pop(fractal, None):
                self._full_units[fractal] = location

    def barrier(self, pipes: Sequence[str]) -> None:
        for pipe in pipes:
            for other in pipes:
                self._finished[pipe][other] = self._last[other]

    def finish(self) -> None:
        for flag, (_, location) in self._raised.items():
            raise Fault(location, f"flag {flag} is left raised for the next kernel")
        for lock, (_, location) in self._locked.items():
            raise Fault(location, f"lock {lock} is left held for the next kernel")
        for location in self._full_units.values():
            raise Fault(location, "a unit flag is left raised for the next kernel")
        for pipe, last in self._last.items():
            if pipe != SCALAR and not self.has_waited(SCALAR, pipe, last):
                raise Fault(
                    self._locations[last], "the kernel may end before this does: end it with a PIPE_ALL barrier"
                )


def view(times: np.ndarray, span: Span) -> np.ndarray:
    """A span's part of an array that has one element for each data block of its memory."""
    size = times.itemsize
    return np.ndarray(span.counts, times.dtype, times, span.start * size, [stride * size for stride in span.strides])
