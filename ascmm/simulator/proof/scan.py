"""Looks for hazards on every core, at the price of running only what has not been seen before.

Within a core, a segment is run once for each state in which the core enters it. Addresses in GM play no part in that,
so only their bounds are checked, for every copy. Between cores, an `Exchange` follows the data.
"""

from collections.abc import Callable, Collection, Container, Iterable
from functools import partial, reduce
from itertools import repeat
from typing import Any

import numpy as np

from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.flags import joins_all_cores
from ascmm.simulator.instructions.across_lanes import Gather
from ascmm.simulator.memory import Tile
from ascmm.simulator.proof.exchange import Doubt, Exchange
from ascmm.simulator.proof.outline import CoreStep, Course, Inconclusive, IterateAll, Outline, Path, Segment
from ascmm.simulator.running.blocks import execute
from ascmm.simulator.running.core import Core
from ascmm.simulator.running.hazards import Hazards
from ascmm.simulator.work import Multiply, Transfer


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
        self._segments = {segment for path in self.outline.starts for segment in path.segments}
        self._users = frozenset().union(*(segment.users for segment in self._segments))
        self._known = self.outline.memo.known
        starts = {kind: self._state_of(core) for kind, core in self._cores.items()}
        with np.errstate(all="ignore"):
            self._check_copies()
            try:
                self.exchange = Exchange(call, self.outline, workspaces, staged)
                for course, (core_id, *_) in self.outline.courses.items():
                    self._scan(core_id, course, starts[core_id.kind])
            except Doubt as doubt:
                self.run_blocks(doubt.blocks, ())
                raise Inconclusive(doubt.reason) from doubt

    def tiles(self, arguments: Container[int]) -> np.ndarray:
        """All that the cores store through these pointers, with the fields of a `Tile` in each row."""
        found = [np.empty((0, len(Tile._fields)), np.int64)]
        for path, starts in self.outline.starts.items():
            if path.store and path.store.global_places[0].argument in arguments:
                addresses = self.outline.addresses[np.add(starts, path.address_count - len(path.store.global_places))]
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
            table = self.outline.addresses[np.add.outer(starts, np.arange(path.address_count))]
            for extremes in (iter(table.min(0).tolist()), iter(table.max(0).tolist())):
                for step in (step for segment in path.segments for step in segment.outer_steps):
                    if not step.global_places:
                        continue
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

    def _scan(self, core_id: CoreId, course: Course, state: Hazards) -> None:
        try:
            for path in course.paths:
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
