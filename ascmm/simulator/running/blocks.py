"""Runs the cores of a launch together, and finds the faults that lie between them.

Cores take turns in one fixed order, but no verdict depends on it: each flag carries a clock, which says what has
certainly finished, and an access to global memory is judged by that alone.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ascmm.hardware.architectures import SCALAR
from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.faults import Fault
from ascmm.simulator.flags import MOST_SETS, CrossCoreFlags
from ascmm.simulator.memory import Buffer, Tile
from ascmm.simulator.running.core import Core
from ascmm.simulator.running.global_memory import AccessLog, GmAccess, Rows
from ascmm.simulator.work import CrossAwait, CrossSignal

VERBS = {"read": ("reads", "reading"), "write": ("writes", "writing"), "add": ("adds to", "adding to")}

# For a core and a pipe, the time of the latest instruction that has finished. For a core and a flag, its waits so far.
Clock = Counter[tuple[CoreId, str | int]]


class Stamp(NamedTuple):
    clock: Clock
    signal: CrossSignal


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
    core_ids = [
        core_id for block in (range(call.blocks) if blocks is None else blocks) for core_id in call.core_ids(block)
    ]
    with np.errstate(all="ignore"):  # the padding of a ragged tile is poison, and is multiplied like the rest
        _Execution(call, core_ids).run(Core(call, core_id, wanted, stored) for core_id in core_ids)


class _Execution:
    def __init__(self, call: Call, core_ids: list[CoreId]) -> None:
        self._call = call
        self._flags = CrossCoreFlags[Stamp](core_ids, lambda one, other: Stamp(one.clock | other.clock, one.signal))
        self._clocks: dict[CoreId, Clock] = defaultdict(Counter)  # what each core has learnt from its waits
        self._last_sets: dict[tuple[CoreId, int], Stamp] = {}
        self._histories: dict[Buffer, AccessLog] = {}

    def run(self, cores: Iterable[Core]) -> None:
        self._flags.run({core.core_id: self._run_core(core) for core in cores})
        for _, (_, signal) in self._flags.left_set():
            raise Fault(signal.location, f"cross-core flag {signal.flag} is left set for the next kernel")

    def _run_core(self, core: Core) -> Iterator[CrossAwait]:
        core.watch = partial(self._access, core)
        for instruction in self._call.program.start(core):
            match work := instruction.work:
                case CrossSignal():
                    core.require(instruction)
                    self._set(core, work)
                case CrossAwait():
                    yield work
                    self._take(core, work.flag)
        core.finish()

    def _set(self, core: Core, signal: CrossSignal) -> None:
        core_id, flag = core.core_id, signal.flag
        finished = core.hazards.clock(signal.pipe) | {SCALAR: core.hazards.clock(SCALAR)[SCALAR]}
        own = {(core_id, pipe): time for pipe, time in finished.items()}
        stamp = Stamp(self._clocks[core_id] | Clock(own), signal)
        previous, self._last_sets[core_id, flag] = self._last_sets.get((core_id, flag), stamp), stamp
        for waiter in self._flags.parties(core_id, signal.mode)[1]:
            # However quick the waiter happened to be, only the waits that this core has heard of are sure.
            unsure_waits = self._clocks[waiter][waiter, flag] - stamp.clock[waiter, flag]
            untaken = len(self._flags.counters[waiter, flag]) + len(self._flags.unmatched[core_id, flag, signal.mode])
            if untaken + unsure_waits >= MOST_SETS:
                reason = f"{core_id} may set cross-core flag {flag} more than {MOST_SETS} times before {waiter} waits"
                raise Fault(signal.location, f"counter overflow: {reason}")
            if untaken + unsure_waits and not previous.clock <= stamp.clock:
                reason = f"this set of cross-core flag {flag} may overtake the one on {previous.signal.pipe}"
                raise Fault(signal.location, f"race: {reason} at {previous.signal.location}")
        self._flags.set(core_id, signal, stamp)

    def _take(self, core: Core, flag: int) -> None:
        clock = self._clocks[core.core_id]
        clock |= self._flags.take(core.core_id, flag).clock
        clock[core.core_id, flag] += 1
        # What comes back of its own pipes has finished. Only a flag from the scalar unit vouches for that one's writes.
        core.hazards.learn(SCALAR, {pipe: clock[core.core_id, pipe] * (pipe != SCALAR) for pipe in core.kind.pipes})

    def _access(self, core: Core, buffer: Buffer, rows: Rows, use: str, location: str, new: np.ndarray | None) -> None:
        if hasattr(core, "matmul"):  # the Matmul API orders its own copies, out of sight
            return
        if buffer not in self._histories:
            self._histories[buffer] = AccessLog(buffer.size_bytes)
        pipe, time = core.hazards.latest
        history, overwritten = self._histories[buffer], None
        # Vector kernels often let the pieces of two cores overlap. Where both store the same bytes, either may be last.
        if new is not None and self._call.program.kernel_type == "vector":
            overwritten = history.writers(rows, buffer.rows(*rows) != new)
        for earlier in history.add(rows, GmAccess(core.core_id, pipe, use, time, location)):
            if earlier.core_id == core.core_id:
                in_order = earlier.pipe == SCALAR and (earlier.use == "read" or pipe == SCALAR)
                ordered = in_order or core.hazards.has_waited(pipe, earlier.pipe, earlier.time)
            elif earlier.use == "write" and overwritten is not None and earlier not in overwritten:
                continue
            else:
                ordered = earlier.time <= self._clocks[core.core_id][earlier.core_id, earlier.pipe]
            if not ordered:
                name = self._call.program.names[self._call.arguments.index(buffer)]
                raise Fault(
                    location,
                    f"race in {name}: {pipe} of {core.core_id} {VERBS[use][0]} what {earlier.pipe} "
                    f"of {earlier.core_id} may still be {VERBS[earlier.use][1]} at {earlier.location}",
                )
