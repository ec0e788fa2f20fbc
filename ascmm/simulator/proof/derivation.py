"""Follows each stored tile back to the steps that made it, and to the copies from GM that fed them.

Two tiles with one `Formula` are the same function of what those copies read. So a caller who knows what a tile should
read can run one tile for its numbers, and prove the others from their addresses. In a mixed kernel, the trail
goes on through a workspace to the steps of the core that filled it.
"""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np

from ascmm.hardware import BLOCK_BYTES
from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.memory import Buffer, Tile
from ascmm.simulator.proof.exchange import Store
from ascmm.simulator.proof.outline import IterateAll, Path, PlacedInstruction, TileTrace
from ascmm.simulator.proof.survey import HazardScan, Inconclusive, Walked
from ascmm.simulator.running.core import POISON, Core
from ascmm.simulator.running.hazards import Hazards, Span, view
from ascmm.simulator.work import Transfer

Needs = frozenset[tuple[str, bytes]]  # for some memories, a mask of the 32-byte blocks whose contents matter


class Access(NamedTuple):
    """Of one of the kernel's pointer arguments. The Matmul API does not show the shape of its transfers."""

    argument: int
    transfer: Transfer | None
    writes: bool


class Source(NamedTuple):
    """A store that a read of a workspace finds, so many bytes from its own start."""

    formula: "Formula"
    offset: int


@dataclass(frozen=True, eq=False)
class Formula:
    """The steps of one core that a tile's values depend on. The last one stores it."""

    steps: tuple[PlacedInstruction, ...]
    atomic_dtype: str | None
    kind: str  # of that core
    sources: tuple[tuple[int, tuple[Source, ...]], ...] = ()  # of each read of a workspace, by its place among `own`

    @cached_property
    def own(self) -> list[Access]:
        """One for each address in GM that the steps have."""
        found = []
        for step in self.steps:
            work = None if isinstance(step.instruction, IterateAll) else step.instruction.work
            for index, place in enumerate(step.instruction.places):
                if place.memory == "GM":
                    found.append(Access(place.argument, work if isinstance(work, Transfer) else None, index == 0))
        return found

    @cached_property
    def accesses(self) -> list[Access]:
        """As `own`, but in place of a read of a workspace stands what its sources read."""
        found, sources = [], dict(self.sources)
        for place, access in enumerate(self.own):
            found += (
                [a for each in sources[place] for a in each.formula.accesses[:-1]] if place in sources else [access]
            )
        return found


@dataclass(frozen=True, eq=False)
class Derivation:
    """One store."""

    block: int
    tile: Tile
    formula: Formula
    addresses: Sequence[int]  # of the formula's accesses


def derive(call: Call, blocks: Iterable[int], workspaces: Collection[int] = ()) -> Iterator[Derivation]:
    """How each tile of these blocks comes about, but for those in workspaces. Scans for hazards too."""
    survey = HazardScan(call, workspaces)
    slicer = _Slicer(survey)
    for walked in survey.walk(blocks):
        yield from (each for each in slicer.derivations(walked) if each.formula.own[-1].argument not in workspaces)


class Runner:
    """Computes and stores the tiles of formulas, each on a core that holds nothing but poison."""

    def __init__(self, call: Call) -> None:
        self._call, self.steps_run = call, 0
        self._stored = lru_cache(maxsize=16)(self._store)  # the pieces of one tile share their source

    def run(self, formula: Formula, addresses: Iterable[int]) -> list[Tile]:
        core_id = next(core_id for core_id in self._call.core_ids(0) if core_id.kind == formula.kind)
        core, global_addresses = Core(self._call, core_id, None), self._deliver(formula, iter(addresses))
        core.hazards, core.atomic_dtype = _Unwatched(core.kind), formula.atomic_dtype
        self.steps_run += len(formula.steps)
        with np.errstate(all="ignore"):
            for step in formula.steps:
                step.instruction.execute(core, *step.bind(global_addresses))
        return core.tiles

    def _deliver(self, formula: Formula, addresses: Iterator[int]) -> Iterator[int]:
        """The steps' addresses. Just before a read of a workspace, its sources are put at the start of that."""
        deliveries = dict(formula.sources)
        for place, access in enumerate(formula.own):
            if (sources := deliveries.get(place)) is None:
                yield next(addresses)
                continue
            start = max([0, *(-offset for _, offset in sources)])
            stored = [self._stored(each, tuple(islice(addresses, len(each.accesses) - 1))) for each, _ in sources]
            self._rows(access, start)[...] = POISON
            for (each, offset), rows in zip(sources, stored, strict=True):
                self._rows(each.own[-1], start + offset)[...] = rows
            yield start

    def _store(self, formula: Formula, addresses: tuple[int, ...]) -> np.ndarray:
        if formula.atomic_dtype:
            raise Inconclusive("it adds into a workspace")
        self.run(formula, [*addresses, 0])
        return self._rows(formula.own[-1], 0).copy()

    def _rows(self, access: Access, address: int) -> np.ndarray:
        buffer, transfer = self._call.arguments[access.argument], access.transfer
        assert isinstance(buffer, Buffer) and transfer
        return buffer.rows(address, transfer.rows, transfer.pitch_bytes, transfer.row_bytes)


class _Unwatched(Hazards):
    """A formula has no flags. The survey has looked for the races of its steps."""

    def access(self, pipe: str, span: Span, *, writes: bool, ordered: Container[str]) -> None:
        pass

    def use_units(self, pipe: str, fractals: Iterable[int], unit_flag: int, location: str) -> None:
        pass


@dataclass(frozen=True, eq=False)
class _Slice:
    """The steps of a path that matter, the positions of their GM addresses, and what they need from earlier paths."""

    steps: tuple[PlacedInstruction, ...]
    positions: list[int]
    needs: Needs


class _Read(NamedTuple):
    """Stands for the address of a read of a workspace, with the stores that it finds there."""

    address: int
    stores: list[Store]


class _Origin(NamedTuple):
    slices: tuple[_Slice, ...] = ()
    addresses: tuple[Any, ...] = ()  # each a number, or a `_Read`

    def then(self, piece: _Slice, stretch: TileTrace) -> "_Origin":
        if not piece.steps:
            return self
        return _Origin((*self.slices, piece), (*self.addresses, *map(stretch.addresses.__getitem__, piece.positions)))


class _Slicer:
    def __init__(self, survey: HazardScan) -> None:
        self._footprints = survey.footprints
        memories = (each for kind in survey.call.chip.design.core_kinds.values() for each in kind.memories.items())
        self._sizes = {name: each.size_bytes // BLOCK_BYTES for name, each in memories}
        self._slice = cache(self._cut)
        shared = cache(Formula)
        self._formula = cache(
            lambda slices, *rest: shared(tuple(step for each in slices for step in each.steps), *rest)
        )

    def derivations(self, walked: Walked) -> Iterator[Derivation]:
        for (core_id, index), reads in walked.deliveries.items():
            addresses: list[Any] = walked.stretches[core_id][index].addresses
            for position, stores in reads.items():
                addresses[position] = _Read(addresses[position], stores)
        known: dict[CoreId, dict[tuple[int, Needs], _Origin]] = {core_id: {} for core_id in walked.stretches}

        @cache
        def derivation(core_id: CoreId, index: int) -> Derivation:
            stretches = walked.stretches[core_id]
            stretch, atomic_dtype = stretches[index], walked.states[core_id][index].atomic_dtype
            assert stretch.tile
            own = self._slice(stretch.path, None)
            slices, addresses = self._origin(stretches, index, own.needs, known[core_id]).then(own, stretch)
            sources, addresses = _substitute(addresses, derivation) if walked.deliveries else ((), addresses)
            formula = self._formula(slices, atomic_dtype, core_id.kind, sources)
            return Derivation(walked.block, stretch.tile, formula, addresses)

        for core_id, stretches in walked.stretches.items():
            yield from (derivation(core_id, index) for index, stretch in enumerate(stretches) if stretch.tile)
        derivation.cache_clear()

    def _origin(
        self, stretches: list[TileTrace], index: int, needs: Needs, known: dict[tuple[int, Needs], _Origin]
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


def _substitute(
    addresses: Iterable[Any], derivation: Callable[[CoreId, int], Derivation]
) -> tuple[Any, tuple[int, ...]]:
    """A formula's `sources`, and the addresses of its `accesses`."""
    sources, outside = [], list[int]()
    for place, read in enumerate(addresses):
        if isinstance(read, _Read):
            found = [derivation(*store) for store in read.stores]
            sources.append((place, tuple(Source(each.formula, each.addresses[-1] - read.address) for each in found)))
            outside += [address for each in found for address in each.addresses[:-1]]
        else:
            outside.append(read)
    return tuple(sources), tuple(outside)
