"""Runs the cores of a launch together, and finds the faults that lie between them.

Cores take turns in one fixed order, but no verdict depends on it: each flag carries a clock, which says what has
certainly finished, and an access to global memory is judged by that alone.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache, partial
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import SCALAR
from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.flags import CoreClocks
from ascmm.simulator.memory import Buffer, Rows, Tile
from ascmm.simulator.running.core import Core
from ascmm.simulator.running.hazards import Span
from ascmm.simulator.work import CrossAwait, CrossSignal

VERBS = {"read": ("reads", "reading"), "write": ("writes", "writing"), "add": ("adds to", "adding to")}
CACHE_LINE_BYTES = 64  # of the scalar unit, which writes back whole lines (CANN's manual, GlobalTensor::SetValue)


class Touch(NamedTuple):
    """An access to memory that other cores can reach too."""

    core_id: CoreId
    pipe: str
    use: str  # a key of `VERBS`
    time: int  # as its core's `Hazards` counts
    location: str
    cached: bool = False  # by `get_value` or `set_value`


def execute(
    call: Call,
    blocks: Iterable[int] | None = None,
    wanted: Container[Tile] | None = None,
    stored: Callable[[int, Tile], None] | None = None,
) -> None:
    """Run all blocks of a call, or some. Raises `Fault`. `stored` is told the pointer and the tile of each store.

    With `wanted`, the Matmul API computes those tiles alone. If that is empty, no kernel computes or stores anything,
    which makes a quick search for faults.
    """
    core_ids = call.core_ids(*(range(call.blocks) if blocks is None else blocks))
    with np.errstate(all="ignore"):  # the padding of a ragged tile is poison, and is multiplied like the rest
        Execution(call, core_ids, partial(Core, call, wanted=wanted, stored=stored)).run()


class Execution:
    def __init__(self, call: Call, core_ids: list[CoreId], make_core: Callable[..., Core]) -> None:
        self._call, self._core_ids, self._flags = call, core_ids, CoreClocks(core_ids)
        self.core = cache(make_core) if call.program.writes_other_cores else make_core  # or else it is freed at its end
        self._logs = cache(AccessLog)
        # By core and memory, where cores write each other's: the latest access of each span by each pipe.
        self._on_chip: dict[tuple[CoreId, str], dict[tuple[Span, CoreId, str, str], Touch]] = defaultdict(dict)

    def run(self) -> None:
        self._flags.run({core_id: self._run_core(core_id) for core_id in self._core_ids})

    def _run_core(self, core_id: CoreId) -> Iterator[CrossAwait]:
        core = self.core(core_id)
        core.execution = self
        for instruction in self._call.program.start(core):
            match work := instruction.work:
                case CrossSignal():
                    core.require(instruction)
                    instruction.check(core.kind)
                    finished = core.hazards.clock(work.pipe) | {SCALAR: core.hazards.clock(SCALAR)[SCALAR]}
                    self._flags.set(core_id, work, finished)
                case CrossAwait():
                    yield work
                    self._flags.take(core_id, work.flag)
                    # What comes back of its own pipes has finished. Only a flag from the scalar unit vouches for that.
                    pipes = core.kind.pipes.keys() - {SCALAR}
                    core.hazards.learn(SCALAR, {pipe: self._flags.heard(core_id, core_id, pipe) for pipe in pipes})
        core.hazards.finish(self._call.program.location)

    def access(self, core: Core, buffer: Buffer, rows: Rows, use: str, location: str, new: Any, cached: bool) -> None:
        """To global memory. A vector core's copy says what its `new` bytes are."""
        uses_api, overwritten = hasattr(core, "matmul"), None
        if uses_api and core.core_id.kind == "cube":  # the Matmul API orders its own copies, out of sight
            return
        if cached and use == "write":
            start = rows.address - rows.address % CACHE_LINE_BYTES
            rows = Rows(start, 1, 0, min(CACHE_LINE_BYTES, buffer.size_bytes - start))
        # Vector kernels often let the pieces of two cores overlap. Where both store the same bytes, either may be last.
        if new is not None and (uses_api or self._call.program.kernel_type == "vector"):
            overwritten = self._logs(buffer).writers(rows, buffer.rows(*rows) != new)
        pipe, time = core.hazards.latest
        for earlier in self._logs(buffer).add(rows, touch := Touch(core.core_id, pipe, use, time, location, cached)):
            if is_own := earlier.core_id == core.core_id:
                in_order = earlier.pipe == SCALAR and (earlier.use == "read" or pipe == SCALAR)
                ordered = in_order or core.hazards.has_waited(pipe, earlier.pipe, earlier.time)
            else:
                is_same = overwritten is not None and earlier.use == "write" and earlier not in overwritten
                ordered = (is_same and not earlier.cached) or self._has_heard(core, earlier)
            if not ordered:
                raise _race(self._call.program.names[self._call.arguments.index(buffer)], touch, earlier)
            # No flag makes a cache forget a line, or write it back.
            if earlier.use != "read" and (cached or earlier.cached) and not (is_own and cached == earlier.cached):
                what = f"data that pass through the scalar unit's cache from {earlier.location}, and may be stale"
                raise Unsupported(f"{what} ({location})")

    def access_on_chip(self, core: Core, owner: CoreId, span: Span, writes: bool, location: str) -> None:
        (pipe, time), log = core.hazards.latest, self._on_chip[owner, span.memory]
        touch = Touch(core.core_id, pipe, "write" if writes else "read", time, location)
        for (its_span, other, _, use), earlier in log.items():
            meets = other != core.core_id and (writes or use == "write") and span.blocks & its_span.blocks
            if meets and not self._has_heard(core, earlier):
                raise _race(f"{span.memory} of {owner}", touch, earlier)
        log[span, core.core_id, pipe, touch.use] = touch

    def _has_heard(self, core: Core, of: Touch) -> bool:
        return of.time <= self._flags.heard(core.core_id, of.core_id, of.pipe)


def _race(memory: str, touch: Touch, earlier: Touch) -> Fault:
    by_line = any(each.cached and each.use == "write" for each in (touch, earlier))
    return Fault(
        touch.location,
        f"race in {memory}: {touch.pipe} of {touch.core_id} {VERBS[touch.use][0]} what {earlier.pipe} "
        f"of {earlier.core_id} may still be {VERBS[earlier.use][1]} at {earlier.location}"
        + f"; set_value writes a whole line of {CACHE_LINE_BYTES} bytes"
        * by_line,
    )


class AccessLog:
    """Each unit of the buffer has a state: its last write, and each pipe's latest reads and atomic adds since then."""

    def __init__(self, buffer: Buffer) -> None:
        self._unit_bytes = BLOCK_BYTES  # shrinks as soon as an access splits a unit
        self._units = np.zeros(buffer.size_bytes // BLOCK_BYTES + 1, np.int32)
        self._states: list[tuple[Touch, ...]] = [()]
        self._early_reads: list[tuple[Rows, Touch]] | None = []  # most buffers are only ever read

    def add(self, rows: Rows, access: Touch) -> Iterator[Touch]:
        """Note an access, and yield the earlier ones that it must not overtake."""
        if self._early_reads is not None:
            if access.use == "read":
                self._early_reads.append((rows, access))
                return
            reads, self._early_reads = self._early_reads, None
            for read in reads:
                self._mark(*read)
        for state in self._mark(rows, access):
            yield from (earlier for earlier in state if earlier.use != access.use or access.use == "write")

    def writers(self, rows: Rows, where: np.ndarray) -> set[Touch]:
        """The last writes of those bytes of the rows that `where` marks."""
        units = self._view(rows)
        numbers = np.unique(units[where.reshape(*units.shape, -1).any(axis=-1)])
        return {access for number in numbers for access in self._states[number] if access.use == "write"}

    def _mark(self, rows: Rows, access: Touch) -> list[tuple[Touch, ...]]:
        """Move the units on to new states, and return their old ones."""
        units = self._view(rows)
        numbers = np.unique(units)
        states = [self._states[number] for number in numbers]
        if access.use == "write":
            units[...] = len(self._states)
            self._states.append((access,))
        else:
            units[...] = len(self._states) + numbers.searchsorted(units)
            self._states += [(*(each for each in state if each[:3] != access[:3]), access) for state in states]
        return states

    def _view(self, rows: Rows) -> np.ndarray:
        pitch = rows.pitch * (rows.number > 1)
        unit = gcd(self._unit_bytes, rows.address, pitch, rows.length)
        if unit < self._unit_bytes:
            self._units, self._unit_bytes = self._units.repeat(self._unit_bytes // unit), unit
        size = self._units.itemsize
        shape, strides = (rows.number, rows.length // unit), (pitch // unit * size, size)
        return np.ndarray(shape, self._units.dtype, self._units, rows.address // unit * size, strides)
