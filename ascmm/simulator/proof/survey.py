"""Looks for hazards on every tile of every block, at the price of running only what has not been seen before.

A path is run once for each state in which a core enters it. The state is the paths just before, the flags that are
raised and the modes. Addresses in GM play no part in hazards, so only their bounds are checked, for every copy.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ascmm.simulator.call import Call
from ascmm.simulator.faults import Fault
from ascmm.simulator.instructions.dataflow import Mmad
from ascmm.simulator.matmul_api import model
from ascmm.simulator.proof.outline import IterateAll, Path, Step, Stretch, outline
from ascmm.simulator.running.blocks import execute
from ascmm.simulator.running.core import Core
from ascmm.simulator.running.hazards import Hazards, Span

HISTORY = 2  # with two buffers for the sums, a tile can race with the one before the last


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


def find_hazards(call: Call, blocks: Iterable[int]) -> None:
    """Raise `Fault` for anything but wrong numbers that running these blocks would find."""
    for _ in Survey(call).walk(blocks):
        pass


class Survey:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.footprints: dict[Step, Footprint] = {}
        core = Core(call, call.seats(0)[0], ())
        self._start = State((), core.hazards, core.atomic_dtype, core.row_major)
        self._states: dict[Hashable, State] = {}
        self._extremes: dict[Path, np.ndarray] = {}  # the least and the greatest of each GM address

    def walk(self, blocks: Iterable[int]) -> Iterator[tuple[int, list[tuple[Stretch, State]]]]:
        """Each block's stretches, with the state after each. Raises `Fault`, for bounds only at the end."""
        for block, stretches in outline(self.call, blocks):
            state, walked = self._start, []
            for stretch in stretches:
                if stretch.path not in state.successors:
                    try:
                        state.successors[stretch.path] = self._run(state, stretch)
                    except Fault as fault:  # states are merged, so only a real run of the block can confirm it
                        execute(self.call, [block], ())
                        raise Inconclusive(str(fault)) from fault
                state = state.successors[stretch.path]
                walked.append((stretch, state))
            self._note_extremes(stretches)
            yield block, walked
        self._check_bounds()

    def _run(self, state: State, stretch: Stretch) -> State:
        core = Core(self.call, self.call.seats(0)[0], ())
        core.hazards, core.atomic_dtype, core.row_major = deepcopy(state.hazards), state.atomic_dtype, state.row_major
        global_addresses = iter(stretch.addresses)
        with np.errstate(all="ignore"):
            for step in stretch.path.steps:
                self._run_step(core, step, step.bind(global_addresses))
        if stretch.tile is None:
            core.finish()
        history, modes = (*state.history, stretch.path)[-HISTORY:], (core.atomic_dtype, core.row_major)
        return self._states.setdefault((history, core.hazards.raised, modes), State(history, core.hazards, *modes))

    def _run_step(self, core: Core, step: Step, addresses: Sequence[int]) -> None:
        instruction = step.instruction
        if isinstance(instruction, IterateAll):
            model.compute(core, instruction.region(addresses))
        else:
            core.run(instruction, *addresses)
        if step not in self.footprints:
            accesses = core.hazards.accesses if addresses and not isinstance(instruction, IterateAll) else []
            adds = isinstance(instruction, Mmad) and instruction.accumulates
            reads = [span for span, writes in accesses if adds or not writes]
            self.footprints[step] = Footprint(reads, [span for span, writes in accesses if writes])

    def _note_extremes(self, stretches: list[Stretch]) -> None:
        runs: dict[Path, list[list[int]]] = {}
        for stretch in stretches:
            runs.setdefault(stretch.path, []).append(stretch.addresses)
        for path, addresses in runs.items():
            table = np.array([*addresses, *self._extremes.get(path, ())], np.int64)
            self._extremes[path] = np.array([table.min(0), table.max(0)])

    def _check_bounds(self) -> None:
        core = Core(self.call, self.call.seats(0)[0], ())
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
