"""Follows each stored tile back to the steps that made it, and to the copies from GM that fed them.

Two tiles with one `Formula` are the same function of what those copies read. So a caller who knows what a tile should
read can run one tile for its numbers, and prove the others from their addresses. Whatever a formula leaves out is
poison when it runs, which can make a right tile fail, but never a wrong one pass.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import accumulate
from operator import or_
from typing import NamedTuple

import numpy as np

from ascmm.hardware import BLOCK_BYTES, chip
from ascmm.simulator.memory import Tile
from ascmm.simulator.proof.outline import CoreStep, Course, Outline, Path, Segment
from ascmm.simulator.work import Transfer


class Access(NamedTuple):
    """Of one of the kernel's pointer arguments. The Matmul API does not show the shape of its transfers."""

    argument: int
    transfer: Transfer | None


@dataclass(frozen=True, eq=False)
class Formula:
    """The steps of one core that a tile's values depend on. The last one stores it."""

    steps: tuple[CoreStep, ...]
    kind: str  # of that core

    @cached_property
    def accesses(self) -> list[Access]:
        """One for each address in GM that the steps have."""
        places = ((place, step.instruction.work) for step in self.steps for place in step.global_places)
        return [Access(place.argument, work if isinstance(work, Transfer) else None) for place, work in places]

    @property
    def output(self) -> int:
        """The pointer argument that it stores through."""
        return self.steps[-1].global_places[0].argument

    def tile(self, addresses: Sequence[int]) -> Tile:
        return self.steps[-1].instruction.stored_tile(addresses[-len(self.steps[-1].global_places)])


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
    positions: list[int]
    needs: _Needs


_Origin = tuple[tuple[_Slice, ...], tuple[int, ...]]  # slices, and where the addresses of their paths start


def derive(outline: Outline, soc: str) -> dict[Formula, np.ndarray]:
    """Every store, by formula. A row has the block, and then where the outline has the addresses of the `accesses`."""
    slicer: _Slicer = outline.memo.once(_Slicer, soc)
    found = defaultdict[tuple[str, tuple[_Slice, ...]], list[tuple[int, ...]]](list)
    for course, core_ids in outline.courses.items():
        cores = [(core_id.block, outline.cores[core_id][1]) for core_id in core_ids]
        for slices, starts in _origins(slicer, course):
            found[course.kind, slices] += [core + starts for core in cores]
    tables = defaultdict(list)
    for (kind, slices), rows in found.items():
        formula, (columns, positions) = slicer.formula(kind, slices)
        table = np.array(rows)
        blocks, firsts, path_starts = table[:, :1], table[:, 1:2], table[:, 2:]
        tables[formula].append(np.hstack([blocks, firsts + path_starts[:, columns] + positions]))
    return {formula: np.vstack(parts) for formula, parts in tables.items()}


def _origins(slicer: "_Slicer", course: Course) -> Iterator[_Origin]:
    """Of each store. Earlier paths may have left what it needs: a prefetched panel, or one that is kept."""
    earlier: dict[tuple[int, _Needs | None], _Origin] = {}
    for number, path in enumerate(course.paths[:-1]):
        piece = slicer.path(path, None)
        trail: list[tuple[int, _Needs | None, _Slice]] = [(number + 1, None, piece)]
        while number and piece.needs.live and (number, piece.needs) not in earlier:
            trail.append((number, piece.needs, piece := slicer.path(course.paths[number - 1], piece.needs)))
            number -= 1
        slices, starts = earlier.get((number, piece.needs), ((), ()))
        for number, needs, piece in reversed(trail):
            if piece.steps:
                slices, starts = (*slices, piece), (*starts, course.starts[number - 1])
            earlier[number, needs] = slices, starts
        yield slices, starts


class _Slicer:
    """Picks the steps that a formula keeps. That does not depend on the launch."""

    def __init__(self, soc: str) -> None:
        memories = [each for kind in chip(soc).design.core_kinds.values() for each in kind.memories.items()]
        bits = accumulate((memory.size_bytes // BLOCK_BYTES for _, memory in memories), initial=0)
        self._first_bits = dict(zip((name for name, _ in memories), bits, strict=False))
        self._needs, self._masks, self._written = cache(_Needs), cache(self._masks_of), cache(self._written_by)
        self.path, self._segment_slice = cache(self._slice_path), cache(self._slice_segment)
        self.formula, self._shared = cache(self._formula), cache(Formula)

    def _formula(self, kind: str, slices: tuple[_Slice, ...]) -> tuple[Formula, np.ndarray]:
        """With, for each of its accesses, the slice that it is in and its place in that one's path."""
        columns = [(column, position) for column, piece in enumerate(slices) for position in piece.positions]
        return self._shared(tuple(step for piece in slices for step in piece.steps), kind), np.array(columns).T

    def _slice_path(self, path: Path, later: _Needs | None) -> _Slice:
        """With no `later` steps, it is the tile's own path, and its store is what is needed."""
        if later and not (written := self._written(path)) & later.live:
            return _Slice((), [], self._needs(later.live, later.dead, later.barred | written & later.dead))
        parts, needs, end = list[tuple[_Slice, int]](), later or self._needs(0, 0, 0), path.address_count
        for segment in reversed(path.segments):
            part = self._segment_slice(segment, needs, later is None)
            needs, end = part.needs, end - segment.address_count
            parts.insert(0, (part, end))
            if later and not needs.live:
                break
        steps = tuple(step for part, _ in parts for step in part.steps)
        positions = [start + position for part, start in parts for position in part.positions]
        return _Slice(steps, positions, needs)

    def _slice_segment(self, segment: Segment, needs: _Needs, own_path: bool) -> _Slice:
        """Go backwards, and keep each step that writes what is needed.

        The padding of a ragged tile holds leftovers of earlier tiles, which would make each such tile unlike all
        others. They are left out: what an earlier path wrote is a leftover if this tile overwrites part of it unread.
        """
        live, dead, barred = needs.live, needs.dead, needs.barred
        steps, positions, end = list[CoreStep](), list[int](), segment.address_count
        for step in reversed(segment.steps):
            if not step.accesses and not step.global_places:
                continue
            (reads, writes), end = self._masks(step), end - len(step.global_places)
            needed = writes & live and not writes & barred and (own_path or not writes & dead)
            if needed or (own_path and step.stores):
                live, dead = _without(live, writes) | reads, _without(dead | writes, reads)
                steps.append(step)
                positions += reversed(range(end, end + len(step.global_places)))
            elif writes:
                live, barred = _without(live, writes), barred | writes & (live | dead)
        return _Slice(tuple(steps[::-1]), positions[::-1], self._needs(live, dead, barred))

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


def _without(mask: int, bits: int) -> int:
    return mask ^ mask & bits  # much faster than `& ~bits`, for which Python negates both numbers
