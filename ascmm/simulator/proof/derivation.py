"""Follows each stored tile back to the steps that made it, and to the copies from GM that fed them.

Two tiles with one `Formula` are the same function of what those copies read. So a caller who knows what a tile should
read can run one tile for its numbers, and prove the others from their addresses. The trail goes on through a
workspace, to the steps of the core that filled it. Whatever a formula leaves out is poison when it runs, which can
make a right tile fail, but never a wrong one pass.
"""

from array import array
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, reduce
from itertools import accumulate, islice
from operator import or_
from typing import NamedTuple

import numpy as np

from ascmm.hardware import BLOCK_BYTES, chip
from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.memory import Buffer, Tile
from ascmm.simulator.proof.outline import CoreStep, Path, Segment
from ascmm.simulator.proof.scan import HazardScan
from ascmm.simulator.running.core import POISON, Core
from ascmm.simulator.running.hazards import Hazards, Span
from ascmm.simulator.work import Transfer


class Access(NamedTuple):
    """Of one of the kernel's pointer arguments. The Matmul API does not show the shape of its transfers."""

    argument: int
    transfer: Transfer | None
    writes: bool


@dataclass(frozen=True, eq=False)
class Formula:
    """The steps of one core that a tile's values depend on. The last one stores it."""

    steps: tuple[CoreStep, ...]
    kind: str  # of that core
    workspaces: Container[int]
    # For each read of a workspace: the formula of each store that it finds, and how many bytes on that starts.
    sources: tuple[tuple[tuple["Formula", int], ...], ...]

    @cached_property
    def own(self) -> list[Access]:
        """One for each address in GM that the steps have."""
        return [
            Access(place.argument, work if isinstance(work, Transfer) else None, step.stores and index == 0)
            for step in self.steps
            for index, place in enumerate(step.global_places)
            for work in [step.instruction.work]
        ]

    @cached_property
    def accesses(self) -> list[Access]:
        """All outside the workspaces: those of the sources, and then its own."""
        inherited = [access for read in self.sources for source, _ in read for access in source.accesses]
        return inherited + [access for access in self.own if access.argument not in self.workspaces]

    @property
    def output(self) -> int:
        """The pointer argument that it stores through."""
        return self.steps[-1].global_places[0].argument

    def tile(self, addresses: Sequence[int]) -> Tile:
        return self.steps[-1].instruction.stored_tile(addresses[-len(self.steps[-1].global_places)])


def derive(scan: HazardScan) -> dict[Formula, np.ndarray]:
    """Every store outside the workspaces, by formula. A row has the block, then the addresses of the `accesses`."""
    tracer, found = _Tracer(scan), defaultdict[Formula, "array[int]"](lambda: array("q"))
    for core_id, paths in scan.outline.cores.items():
        for number, (path, _) in enumerate(paths):
            if path.store and path.store.global_places[0].argument not in scan.workspaces:
                formula, addresses = tracer.derive(core_id, number)
                found[formula].extend([core_id.block, *addresses])
    return {formula: np.asarray(rows).reshape(-1, 1 + len(formula.accesses)) for formula, rows in found.items()}


class Runner:
    """Computes and stores the tiles of formulas, each on a core that holds nothing but poison."""

    def __init__(self, call: Call) -> None:
        self._call, self.steps_run = call, 0
        self._idle: dict[str, list[Core]] = defaultdict(list)  # by kind; a source runs while its reader waits
        self._stored = lru_cache(maxsize=1024)(self._store)  # pieces share a tile, and tiles a widened weight

    def run(self, formula: Formula, addresses: Iterable[int]) -> list[Tile]:
        core_id = next(core_id for core_id in self._call.core_ids(0) if core_id.kind == formula.kind)
        core = idle.pop() if (idle := self._idle[formula.kind]) else Core(self._call, core_id, None)
        for memory in core.memories.values():
            memory.fill(POISON)
        tiles, global_addresses = list[Tile](), self._deliver(formula, iter(addresses))
        core.hazards, core.stored = _Unwatched(core.kind, atomic_dtype=""), lambda _, tile: tiles.append(tile)
        self.steps_run += len(formula.steps)
        with np.errstate(all="ignore"):
            for step in formula.steps:
                step.instruction.execute(core, *step.bind(global_addresses))
        idle.append(core)
        return tiles

    def _deliver(self, formula: Formula, addresses: Iterator[int]) -> Iterator[int]:
        """The steps' addresses. Just before a read of a workspace, its sources are put at the start of that."""
        reads = [
            [(source, offset, tuple(islice(addresses, len(source.accesses)))) for source, offset in read]
            for read in formula.sources
        ]
        for access in formula.own:
            if access.argument not in formula.workspaces:
                yield next(addresses)
                continue
            stores = [(each, at, self._stored(each, its)) for each, at, its in ([] if access.writes else reads.pop(0))]
            start = max([0, *(-offset for _, offset, _ in stores)])
            self._rows(access, start)[...] = POISON
            for source, offset, rows in stores:
                self._rows(source.own[-1], start + offset)[...] = rows
            yield start

    def _store(self, formula: Formula, addresses: tuple[int, ...]) -> np.ndarray:
        self.run(formula, addresses)
        return self._rows(formula.own[-1], 0).copy()

    def _rows(self, access: Access, address: int) -> np.ndarray:
        buffer, transfer = self._call.arguments[access.argument], access.transfer
        assert isinstance(buffer, Buffer) and transfer
        return buffer.rows(address, transfer.rows, transfer.pitch_bytes, transfer.row_bytes)


class _Unwatched(Hazards):
    """A formula has no flags. The scan has looked for the races of its steps."""

    def access(self, pipe: str, span: Span, writes: bool, ordered: Container[str]) -> None:
        pass

    def use_units(self, pipe: str, fractals: int, unit_flag: int, location: str) -> None:
        pass


@dataclass(frozen=True, eq=False)
class _Needs:
    """What the later steps of a formula ask of the earlier ones. Each mask has a bit for every on-chip data block."""

    live: int = 0  # they read these
    dead: int = 0  # they write these before they read them
    barred: int = 0  # a step that was left out wrote these, so no earlier one may seem to


@dataclass(frozen=True, eq=False)
class _Slice:
    """The steps of a segment or a path that a formula keeps, and where their GM addresses are among all of its own."""

    steps: tuple[CoreStep, ...]
    positions: list[int]  # outside the workspaces
    reads: list[int]  # of a workspace
    needs: _Needs


_Origin = tuple[tuple[_Slice, int], ...]  # slices, each with the index at which the addresses of its path start


class _Tracer:
    def __init__(self, scan: HazardScan) -> None:
        self._scan, self._workspaces, self._source = scan, frozenset(scan.workspaces), cache(self.derive)
        self._slicer: _Slicer = scan.outline.memo.once(_Slicer, scan.call.chip.soc, self._workspaces)
        self._origins: dict[tuple[CoreId, int, _Needs], _Origin] = {}

    def derive(self, core_id: CoreId, number: int) -> tuple[Formula, list[int]]:
        """Of the store that ends a core's path with this number, and the addresses of its `accesses`."""
        scan, slices, sources, inherited, own = self._scan, [], [], [], []
        (path, start), addresses = scan.outline.cores[core_id][number], scan.outline.addresses
        last = self._slicer.path(path, None)
        for piece, first in (*self._origin(core_id, number, last.needs), (last, start)):
            slices.append(piece)
            own += [addresses[first + position] for position in piece.positions]
            for position in piece.reads:
                read = []
                for store, offset in scan.exchange.deliveries[first + position]:
                    source, its_addresses = self._source(*store)
                    read.append((source, offset))
                    inherited += its_addresses
                sources.append(tuple(read))
        return self._slicer.formula(tuple(slices), core_id.kind, self._workspaces, tuple(sources)), inherited + own

    def _origin(self, core_id: CoreId, number: int, needs: _Needs) -> _Origin:
        """The steps of earlier paths that left what this one needs: a prefetched panel, or one that is kept."""
        trail, paths = [], self._scan.outline.cores[core_id]
        while number and needs.live and (core_id, number, needs) not in self._origins:
            trail.append((number, needs, piece := self._slicer.path(paths[number - 1][0], needs)))
            number, needs = number - 1, piece.needs
        origin = self._origins.get((core_id, number, needs), ()) if needs.live else ()
        for number, needs, piece in reversed(trail):
            origin = (*origin, (piece, paths[number - 1][1])) if piece.steps else origin
            self._origins[core_id, number, needs] = origin
        return origin


class _Slicer:
    """Picks the steps that a formula keeps. That does not depend on the launch."""

    def __init__(self, soc: str, workspaces: Container[int]) -> None:
        self._workspaces = workspaces
        memories = [each for kind in chip(soc).design.core_kinds.values() for each in kind.memories.items()]
        bits = accumulate((memory.size_bytes // BLOCK_BYTES for _, memory in memories), initial=0)
        self._first_bits = dict(zip((name for name, _ in memories), bits, strict=False))
        self._needs, self._masks, self._written = cache(_Needs), cache(self._masks_of), cache(self._written_by)
        self.path, self._segment_slice = cache(self._slice_path), cache(self._slice_segment)
        shared = cache(Formula)
        self.formula = cache(lambda slices, *rest: shared(tuple(s for each in slices for s in each.steps), *rest))

    def _slice_path(self, path: Path, later: _Needs | None) -> _Slice:
        """With no `later` steps, it is the tile's own path, and its store is what is needed."""
        if later and not (written := self._written(path)) & later.live:
            return _Slice((), [], [], self._needs(later.live, later.dead, later.barred | written & later.dead))
        parts, needs, end = list[tuple[_Slice, int]](), later or self._needs(0, 0, 0), path.address_count
        for segment in reversed(path.segments):
            part = self._segment_slice(segment, needs, later is None)
            needs, end = part.needs, end - segment.address_count
            parts.insert(0, (part, end))
            if later and not needs.live:
                break
        steps = tuple(step for part, _ in parts for step in part.steps)
        positions = [start + position for part, start in parts for position in part.positions]
        return _Slice(steps, positions, [start + read for part, start in parts for read in part.reads], needs)

    def _slice_segment(self, segment: Segment, needs: _Needs, own_path: bool) -> _Slice:
        """Go backwards, and keep each step that writes what is needed.

        The padding of a ragged tile holds leftovers of earlier tiles, which would make each such tile unlike all
        others. They are left out: what an earlier path wrote is a leftover if this tile overwrites part of it unread.
        """
        live, dead, barred = needs.live, needs.dead, needs.barred
        steps, positions, workspace_reads = list[CoreStep](), list[int](), list[int]()
        end = segment.address_count
        for step in reversed(segment.steps):
            if not step.accesses and not step.global_places:
                continue
            (reads, writes), end = self._masks(step), end - len(step.global_places)
            needed = writes & live and not writes & barred and (own_path or not writes & dead)
            if needed or (own_path and step.stores):
                live, dead = live & ~writes | reads, (dead | writes) & ~reads
                steps.append(step)
                for position, place in reversed(list(enumerate(step.global_places, end))):
                    if place.argument not in self._workspaces:
                        positions.append(position)
                    elif not step.stores:
                        workspace_reads.append(position)
            elif writes:
                live, barred = live & ~writes, barred | writes & (live | dead)
        return _Slice(tuple(steps[::-1]), positions[::-1], workspace_reads[::-1], self._needs(live, dead, barred))

    def _written_by(self, part: Path | Segment) -> int:
        if isinstance(part, Path):
            return reduce(or_, map(self._written, part.segments), 0)
        return reduce(or_, [self._masks(step)[1] for step in part.steps])

    def _masks_of(self, step: CoreStep) -> tuple[int, int]:
        """The data blocks that a step reads, and those that it writes."""
        masks = [0, 0]
        for span, writes, _ in step.accesses:
            masks[writes] |= span.blocks << self._first_bits[span.memory]
        return masks[0] | masks[1] * getattr(step.instruction, "reads_destination", False), masks[1]
