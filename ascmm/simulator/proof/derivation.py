"""Follows each stored tile back to the steps that made it, and to the copies from GM that fed them.

Two tiles with one `Formula` are the same function of what those copies read. So a caller who knows what a tile should
read can run one tile for its numbers, and prove the others from their addresses.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ascmm.hardware import BLOCK_BYTES
from ascmm.simulator.call import Call
from ascmm.simulator.memory import Tile
from ascmm.simulator.proof.outline import IterateAll, Path, Step, Stretch
from ascmm.simulator.proof.survey import State, Survey
from ascmm.simulator.running.core import Core
from ascmm.simulator.running.hazards import Hazards, Span, view
from ascmm.simulator.work import Transfer

Needs = frozenset[tuple[str, bytes]]  # for some memories, a mask of the 32-byte blocks whose contents matter


class Access(NamedTuple):
    """Of one of the kernel's pointer arguments. The Matmul API does not show the shape of its transfers."""

    argument: int
    transfer: Transfer | None
    writes: bool


@dataclass(frozen=True, eq=False)
class Formula:
    """The steps that a tile's values depend on. The last one stores it."""

    steps: tuple[Step, ...]
    atomic_dtype: str | None

    @cached_property
    def accesses(self) -> list[Access]:
        """One for each address in GM."""
        found = []
        for step in self.steps:
            work = None if isinstance(step.instruction, IterateAll) else step.instruction.work
            for index, place in enumerate(step.instruction.places):
                if place.memory == "GM":
                    found.append(Access(place.argument, work if isinstance(work, Transfer) else None, index == 0))
        return found

    def run(self, call: Call, addresses: Iterable[int]) -> list[Tile]:
        """Compute and store the tile, on a core that holds nothing but poison. Returns what was stored."""
        core, global_addresses = Core(call, call.seats(0)[0], None), iter(addresses)
        core.hazards, core.atomic_dtype = _Unwatched(core.kind), self.atomic_dtype
        with np.errstate(all="ignore"):
            for step in self.steps:
                step.instruction.execute(core, *step.bind(global_addresses))
        return core.tiles


@dataclass(frozen=True, eq=False)
class Derivation:
    """One store."""

    block: int
    tile: Tile
    formula: Formula
    addresses: Sequence[int]  # of the formula's accesses


def derive(call: Call, blocks: Iterable[int]) -> Iterator[Derivation]:
    """How each tile of these blocks comes about. Looks for hazards on the way, as a `Survey` does."""
    survey = Survey(call)
    slicer = _Slicer(survey)
    for block, walked in survey.walk(blocks):
        yield from slicer.derivations(block, walked)


class _Unwatched(Hazards):
    """A formula has no flags. The survey has looked for the races of its steps."""

    def access(self, pipe: str, span: Span, *, writes: bool, ordered: Container[str]) -> None:
        pass

    def use_units(self, pipe: str, fractals: Iterable[int], unit_flag: int, location: str) -> None:
        pass


@dataclass(frozen=True, eq=False)
class _Slice:
    """The steps of a path that matter, the positions of their GM addresses, and what they need from earlier paths."""

    steps: tuple[Step, ...]
    positions: list[int]
    needs: Needs


class _Origin(NamedTuple):
    slices: tuple[_Slice, ...] = ()
    addresses: tuple[int, ...] = ()

    def then(self, piece: _Slice, stretch: Stretch) -> "_Origin":
        if not piece.steps:
            return self
        return _Origin((*self.slices, piece), (*self.addresses, *map(stretch.addresses.__getitem__, piece.positions)))


class _Slicer:
    def __init__(self, survey: Survey) -> None:
        self._footprints = survey.footprints
        self._sizes = {name: each.size_bytes // BLOCK_BYTES for name, each in survey.call.chip.cube.memories.items()}
        self._slice = cache(self._cut)
        shared = cache(Formula)
        self._formula = cache(
            lambda slices, atomic_dtype: shared(tuple(step for each in slices for step in each.steps), atomic_dtype)
        )

    def derivations(self, block: int, walked: Sequence[tuple[Stretch, State]]) -> Iterator[Derivation]:
        stretches = [stretch for stretch, _ in walked]
        known: dict[tuple[int, Needs], _Origin] = {}
        for index, (stretch, state) in enumerate(walked):
            if stretch.tile:
                own = self._slice(stretch.path, None)
                slices, addresses = self._origin(stretches, index, own.needs, known).then(own, stretch)
                yield Derivation(block, stretch.tile, self._formula(slices, state.atomic_dtype), addresses)

    def _origin(
        self, stretches: list[Stretch], index: int, needs: Needs, known: dict[tuple[int, Needs], _Origin]
    ) -> _Origin:
        """The earlier steps that left what the stretch at `index` needs: a prefetched panel, or one that is kept."""
        trail = []
        while index and needs and (index, needs) not in known:
            piece = self._slice(stretches[index - 1].path, needs)
            trail.append((index, needs, piece))
            index, needs = index - 1, piece.needs
        origin = known.get((index, needs), _Origin())
        for index, needs, piece in reversed(trail):
            origin = known[index, needs] = origin.then(piece, stretches[index - 1])
        return origin

    def _cut(self, path: Path, needs: Needs | None) -> _Slice:
        """Go through a path backwards, and keep each step that writes what is needed; for None, by its own store."""
        live = {memory: np.zeros(size, bool) for memory, size in self._sizes.items()}
        live |= {memory: np.frombuffer(mask, bool).copy() for memory, mask in needs or ()}
        store = len(path.steps) - 1 if needs is None else None
        kept = []
        for index in reversed(range(len(path.steps))):
            reads, writes = self._footprints[path.steps[index]]
            written = [view(live[span.memory], span) for span in writes]
            if index == store or any(blocks.any() for blocks in written):
                kept.append(index)
                for blocks in written:
                    blocks[...] = False
                for span in reads:
                    view(live[span.memory], span)[...] = True
        kept.reverse()
        starts = [0, *accumulate(len(step.global_places) for step in path.steps)]
        return _Slice(
            tuple(path.steps[index] for index in kept),
            [position for index in kept for position in range(starts[index], starts[index + 1])],
            frozenset((memory, mask.tobytes()) for memory, mask in live.items() if mask.any()),
        )
