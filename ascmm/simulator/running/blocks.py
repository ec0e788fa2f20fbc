"""Runs the cores of a launch together, and finds the faults that lie between them.

Cores take turns in one fixed order, but no verdict depends on it: each flag carries a clock, which says what has
certainly finished, and an access to global memory is judged by that alone.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache, partial

import numpy as np

from ascmm.hardware.architectures import SCALAR
from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.faults import Fault
from ascmm.simulator.flags import CoreClocks
from ascmm.simulator.memory import Buffer, Tile
from ascmm.simulator.running.core import Core
from ascmm.simulator.running.global_memory import AccessLog, GmAccess, Rows
from ascmm.simulator.running.hazards import Span
from ascmm.simulator.work import CrossAwait, CrossSignal

VERBS = {"read": ("reads", "reading"), "write": ("writes", "writing"), "add": ("adds to", "adding to")}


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
        _Execution(call, core_ids).run(partial(Core, call, wanted=wanted, stored=stored))


class _Execution:
    def __init__(self, call: Call, core_ids: list[CoreId]) -> None:
        self._call, self._core_ids = call, core_ids
        self._flags = CoreClocks(core_ids)
        self._histories: dict[Buffer, AccessLog] = {}
        # By core and memory, where cores write each other's: the latest access of each span by each pipe.
        self._on_chip: dict[tuple[CoreId, str], dict[tuple[Span, CoreId, str, str], GmAccess]] = defaultdict(dict)

    def run(self, make_core: Callable[[CoreId], Core]) -> None:
        make_core = cache(make_core) if self._call.program.writes_other_cores else make_core
        self._flags.run({core_id: self._run_core(core_id, make_core) for core_id in self._core_ids})

    def _run_core(self, core_id: CoreId, make_core: Callable[[CoreId], Core]) -> Iterator[CrossAwait]:
        core = make_core(core_id)
        core.watch = partial(self._access, core)
        if self._call.program.writes_other_cores:
            core.watch_chip = partial(self._access_on_chip, core)
            core.vector_cores = list(map(make_core, self._call.core_ids(core_id.block)[1:]))
        for instruction in self._call.program.start(core):
            match work := instruction.work:
                case CrossSignal():
                    core.require(instruction)
                    instruction.check(core.kind)
                    finished = core.hazards.clock(work.pipe) | {SCALAR: core.hazards.clock(SCALAR)[SCALAR]}
                    self._flags.set(core_id, work, finished)
                case CrossAwait():
                    yield work
                    # What comes back of its own pipes has finished. Only a flag from the scalar unit vouches for that.
                    clock, pipes = self._flags.take(core_id, work.flag), core.kind.pipes.keys() - {SCALAR}
                    core.hazards.learn(SCALAR, {pipe: clock.get((core_id, pipe), 0) for pipe in pipes})
        core.hazards.finish(self._call.program.location)

    def _has_heard(self, core: Core, of: GmAccess) -> bool:
        return of.time <= self._flags.clocks[core.core_id].get((of.core_id, of.pipe), 0)

    def _access(self, core: Core, buffer: Buffer, rows: Rows, use: str, location: str, new: np.ndarray | None) -> None:
        uses_api = hasattr(core, "matmul")
        if uses_api and core.core_id.kind == "cube":  # the Matmul API orders its own copies, out of sight
            return
        if buffer not in self._histories:
            self._histories[buffer] = AccessLog(buffer.size_bytes)
        pipe, time = core.hazards.latest
        history, overwritten = self._histories[buffer], None
        # Vector kernels often let the pieces of two cores overlap. Where both store the same bytes, either may be last.
        if new is not None and (uses_api or self._call.program.kernel_type == "vector"):
            overwritten = history.writers(rows, buffer.rows(*rows) != new)
        access = GmAccess(core.core_id, pipe, use, time, location)
        for earlier in history.add(rows, access):
            if earlier.core_id == core.core_id:
                in_order = earlier.pipe == SCALAR and (earlier.use == "read" or pipe == SCALAR)
                ordered = in_order or core.hazards.has_waited(pipe, earlier.pipe, earlier.time)
            elif earlier.use == "write" and overwritten is not None and earlier not in overwritten:
                continue
            else:
                ordered = self._has_heard(core, earlier)
            if not ordered:
                raise _race(self._call.program.names[self._call.arguments.index(buffer)], access, earlier)

    def _access_on_chip(self, core: Core, owner: CoreId, span: Span, writes: bool, location: str) -> None:
        (pipe, time), log = core.hazards.latest, self._on_chip[owner, span.memory]
        access = GmAccess(core.core_id, pipe, "write" if writes else "read", time, location)
        for (its_span, other, _, use), earlier in log.items():
            meets = other != core.core_id and (writes or use == "write") and span.blocks & its_span.blocks
            if meets and not self._has_heard(core, earlier):
                raise _race(f"{span.memory} of {owner}", access, earlier)
        log[span, core.core_id, pipe, access.use] = access


def _race(memory: str, access: GmAccess, earlier: GmAccess) -> Fault:
    return Fault(
        access.location,
        f"race in {memory}: {access.pipe} of {access.core_id} {VERBS[access.use][0]} what {earlier.pipe} "
        f"of {earlier.core_id} may still be {VERBS[earlier.use][1]} at {earlier.location}",
    )
