"""Looks for hazards on every tile of every block, at the price of running only what has not been seen before.

A path is run once for each state in which a core enters it. The state is the paths just before, the flags that are
raised and the modes. Addresses in GM play no part in hazards, so only their bounds are checked, for every copy.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple, NoReturn

import numpy as np

from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.faults import Fault
from ascmm.simulator.instructions.dataflow import Mmad
from ascmm.simulator.matmul_api import model
from ascmm.simulator.proof.exchange import Doubt, Exchange, Store, events_of
from ascmm.simulator.proof.outline import IterateAll, Path, PlacedInstruction, TileTrace, outline
from ascmm.simulator.running.blocks import execute
from ascmm.simulator.running.core import Core
from ascmm.simulator.running.hazards import Hazards, Span
from ascmm.simulator.work import Move

# With two buffers for the sums, a tile can race with the one before the last. A vector core's pieces often have three.
HISTORY = {"cube": 2, "vector": 3}


class Inconclusive(Exception):
    """The shortcut cannot check this kernel, so only a whole run can."""


class Footprint(NamedTuple):
    """What a step touches on the chip."""

    reads: list[Span]
    writes: list[Span]


@dataclass(eq=False)
class State:
    """A core between two stretches."""

    history: tuple[Path, ...]
    hazards: Hazards
    atomic_dtype: str | None
    row_major: bool
    successors: dict[Path, "State"] = field(default_factory=dict)


class Walked(NamedTuple):
    """A block."""

    block: int
    stretches: dict[CoreId, list[TileTrace]]
    states: dict[CoreId, list[State]]  # after each stretch
    deliveries: Mapping[Store, Mapping[int, list[Store]]]  # as `Exchange` has them


def find_hazards(call: Call, blocks: Iterable[int], workspaces: Collection[int] = ()) -> None:
    """Raise `Fault` for anything but wrong numbers that running these blocks would find.

    `workspaces` are the pointer arguments through which cores pass data.
    """
    for _ in HazardScan(call, workspaces).walk(blocks):
        pass


class HazardScan:
    def __init__(self, call: Call, workspaces: Collection[int]) -> None:
        self.call, self._workspaces = call, workspaces
        self.footprints: dict[PlacedInstruction, Footprint] = {}
        self._events = cache(partial(events_of, workspaces=workspaces))
        cores = {core_id.kind: Core(call, core_id, ()) for core_id in call.core_ids(0)}
        self._starts = {
            kind: State((), core.hazards, core.atomic_dtype, core.row_major) for kind, core in cores.items()
        }
        self._states: dict[Hashable, State] = {}
        self._extremes: dict[Path, np.ndarray] = {}  # the least and the greatest of each GM address
        self._extents: list[tuple[int, int, int, int]] = []  # of each block's part of each workspace, and that block

    def walk(self, blocks: Iterable[int]) -> Iterator[Walked]:
        """Raises `Fault`, for bounds only at the end."""
        for block, stretches in outline(self.call, blocks):
            try:
                states = {core_id: list(self._states_of(core_id, each)) for core_id, each in stretches.items()}
                exchange = Exchange(stretches, self._events)
            except (Fault, Doubt) as suspicion:
                self._confirm([block], str(suspicion))
            self._extents += [(*extent, block) for extent in exchange.extents()]
            self._note_extremes([stretch for each in stretches.values() for stretch in each])
            yield Walked(block, stretches, states, exchange.deliveries)
        self._check_bounds()
        if self.call.program.kernel_type == "mixed" and self._read_and_stored().difference(self._workspaces):
            raise Inconclusive("its cores pass data outside their workspaces")
        for (argument, _, end, block), (other, start, _, next_block) in pairwise(sorted(self._extents)):
            if argument == other and start < end:
                self._confirm([block, next_block], "two blocks may share a part of a workspace")

    def _read_and_stored(self) -> set[int]:
        operands = [step.instruction.places for step in self.footprints if step.global_places]
        read = {place.argument for _, *sources in operands for place in sources if place.memory == "GM"}
        return read.intersection(target.argument for target, *_ in operands if target.memory == "GM")

    def _confirm(self, blocks: list[int], suspicion: str) -> NoReturn:
        """States are merged, and flags are followed in part, so only a real run can show a fault."""
        execute(self.call, blocks, ())
        raise Inconclusive(suspicion)

    def _states_of(self, core_id: CoreId, stretches: list[TileTrace]) -> Iterator[State]:
        state = self._starts[core_id.kind]
        for stretch in stretches:
            if stretch.path not in state.successors:
                state.successors[stretch.path] = self._run(core_id, state, stretch)
            yield (state := state.successors[stretch.path])

    def _run(self, core_id: CoreId, state: State, stretch: TileTrace) -> State:
        core = Core(self.call, core_id, ())
        core.hazards, core.atomic_dtype, core.row_major = deepcopy(state.hazards), state.atomic_dtype, state.row_major
        global_addresses = iter(stretch.addresses)
        with np.errstate(all="ignore"):
            for step in stretch.path.steps:
                self._run_step(core, step, step.bind(global_addresses))
        if stretch.tile is None:
            core.finish()
        history, modes = (*state.history, stretch.path)[-HISTORY[core_id.kind] :], (core.atomic_dtype, core.row_major)
        return self._states.setdefault((history, core.hazards.raised, modes), State(history, core.hazards, *modes))

    def _run_step(self, core: Core, step: PlacedInstruction, addresses: Sequence[int]) -> None:
        instruction = step.instruction
        if isinstance(instruction, IterateAll):
            model.compute(core, instruction.region(addresses))
        elif instruction.crosses_cores:  # the exchange follows those
            core.require(instruction)
        elif isinstance(instruction.work, Move) and step in self.footprints:  # most steps: only their order is new
            core.hazards.repeat(instruction.work.pipe, instruction.location, *self.footprints[step])
        else:
            core.run(instruction, *addresses)
        if step not in self.footprints:
            accesses = core.hazards.accesses if addresses and not isinstance(instruction, IterateAll) else []
            adds = isinstance(instruction, Mmad) and instruction.accumulates
            reads = [span for span, writes in accesses if adds or not writes]
            self.footprints[step] = Footprint(reads, [span for span, writes in accesses if writes])

    def _note_extremes(self, stretches: list[TileTrace]) -> None:
        runs: dict[Path, list[list[int]]] = {}
        for stretch in stretches:
            runs.setdefault(stretch.path, []).append(stretch.addresses)
        for path, addresses in runs.items():
            table = np.array([*addresses, *self._extremes.get(path, ())], np.int64)
            self._extremes[path] = np.array([table.min(0), table.max(0)])

    def _check_bounds(self) -> None:
        core = Core(self.call, self.call.core_ids(0)[0], ())
        core.atomic_dtype = ""
        for path, extremes in self._extremes.items():
            for global_addresses in map(iter, extremes.tolist()):
                for step in (step for step in path.steps if step.global_places):
                    addresses = step.bind(global_addresses)
                    if isinstance(step.instruction, IterateAll):
                        with np.errstate(all="ignore"):
                            step.instruction.execute(core, *addresses)
                    else:
                        core.global_rows(step.instruction, step.addresses.index(None), addresses)
