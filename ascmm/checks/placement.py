"""Gives each store of a matmul a place in the output, and says what it reads as seen from there.

A place is a top row, a left column and a product of the stack. A store to a workspace takes its reader's.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ascmm.checks.operands import Operands
from ascmm.checks.reference import Traced
from ascmm.checks.storage import Panel, Storage, storages
from ascmm.hardware import BLOCK_BYTES
from ascmm.simulator.proof import Feed, Formula, HazardScan, Inconclusive, Stores


class Steps(NamedTuple):
    """For each access of a formula."""

    of_place: np.ndarray  # the bytes by which it moves with each number of a place
    matters: np.ndarray  # its address; in a workspace only its feeds do


class Placement:
    def __init__(self, operands: Operands, launch: Traced, scan: HazardScan, stores: Stores, out_size: int) -> None:
        self._stores, self._tensors, self._workspaces = stores, launch.tensors, scan.workspaces
        self.storages = storages(operands, out_size) | {launch.tensors[each]: Storage() for each in scan.workspaces}
        self.places, self._steps = np.zeros((len(stores.formulas), 3), np.int64), dict[Formula, Steps]()
        copies = [formula.accesses[-1].transfer for formula in stores.tables]
        shapes = np.array([(each.rows, each.pitch_bytes) if each else (0, 1) for each in copies]).reshape(-1, 2)
        self._rows, self._pitches = shapes.repeat(list(map(len, stores.tables.values())), 0).T

        # The result's tiles, then their sources, and so on. Each level comes with its feeds.
        self.levels = list(self._place_sources(self._place_result(operands)))
        self.offsets = [b""] * len(self.places)  # of each store's addresses, from where the data of its place start
        for formula in dict.fromkeys(stores.formulas[store] for level, _ in self.levels for store in level.tolist()):
            numbers = stores.numbers(formula)
            self._steps[formula] = self._steps_of(formula, self.places[numbers, 1])
            table = np.ascontiguousarray(self._offsets(formula, stores.tables[formula], self.places[numbers]))
            self.offsets[numbers] = table.view(f"V{table.strides[0]}").ravel().tolist()

    def links(self, feeds: Feed, holds_sums: np.ndarray) -> np.ndarray:
        """For each feed, how its source lies from its reader. Of plain sums, only the rows that are read count."""
        pitches, end_bytes = self._pitches[feeds.source], feeds.skip_bytes + feeds.extent_bytes
        is_inside = (feeds.skip_bytes >= 0) & (end_bytes <= self._rows[feeds.source] * pitches)
        down = feeds.skip_bytes // pitches * (is_inside & holds_sums)
        top, left, product = (self.places[feeds.source] - self.places[feeds.reader]).T
        return np.column_stack([feeds.access, feeds.skip_bytes - down * pitches, top + down, left, product])

    def reads(self, store: int) -> Iterator[tuple[str, Panel | int | None]]:
        """Each of its accesses: the tensor, and what `Storage.locate` makes of it."""
        formula = self._stores.formulas[store]
        offsets = self._offsets(formula, self._stores.addresses(store), self.places[store])
        for (argument, transfer), offset in zip(formula.accesses, offsets.tolist(), strict=True):
            yield (name := self._tensors[argument]), self.storages[name].locate(transfer, offset)

    def shift(self, stores: Sequence[int]) -> np.ndarray:
        """How far these can move together: the first to the first product, and all as far up and left as they go."""
        shift = self.places[stores[0]].copy()
        steps = np.hstack([self._steps[self._stores.formulas[each]].of_place for each in stores])
        addresses = np.concatenate(list(map(self._stores.addresses, stores))) - shift[2] * steps[2]
        for axis, unit in enumerate((1, 2 * BLOCK_BYTES)):  # column groups stay whole
            moving = steps[axis] > 0
            room = (addresses[moving] // steps[axis, moving]).clip(0).min(initial=shift[axis])
            shift[axis] = room if room == shift[axis] else room - room % unit
        return shift

    def moved(self, store: int, shift: np.ndarray) -> list[int]:
        """Its addresses after a shift."""
        steps = self._steps[self._stores.formulas[store]].of_place
        return (self._stores.addresses(store) - shift @ steps).astype(np.int64).tolist()

    def _place_result(self, operands: Operands) -> np.ndarray:
        is_result = np.zeros(len(self.places), bool)
        for formula, table in self._stores.tables.items():
            if self._tensors[formula.output] == operands.result_name:
                offsets, rows, _, _ = formula.tile(list(table.T))
                top, left = np.divmod(offsets, operands.problem.out_columns)
                if ((products := operands.products_at(top)) != operands.products_at(top + rows - 1)).any():
                    raise Inconclusive("a tile spans two products")
                numbers = self._stores.numbers(formula)
                self.places[numbers], is_result[numbers] = np.column_stack([top, left, products]), True
        return np.flatnonzero(is_result)

    def _place_sources(self, level: np.ndarray) -> Iterator[tuple[np.ndarray, Feed]]:
        while len(level):
            is_read = np.isin(self._stores.feeds.reader, level)
            yield level, (feeds := Feed(*(column[is_read] for column in self._stores.feeds)))
            places = self.places[feeds.reader]
            places[:, 0] -= feeds.skip_bytes.clip(0) // self._pitches[feeds.source]
            self.places[feeds.source], level = places, np.unique(feeds.source)

    def _steps_of(self, formula: Formula, lefts: np.ndarray) -> Steps:
        names = [self._tensors[argument] for argument, _ in formula.accesses]
        for name in set(names):
            if not (each := self.storages.get(name)):
                raise Inconclusive("a tile is made from an output")
            if (lefts % each.column_group).any() or (lefts * each.column_bytes % 1).any():
                raise Inconclusive("a tile starts within a column group, or a byte")
        matters = [argument not in self._workspaces for argument, _ in formula.accesses]
        return Steps(np.array([self.storages[name][:3] for name in names]).T, np.array(matters))

    def _offsets(self, formula: Formula, addresses: np.ndarray, places: np.ndarray) -> np.ndarray:
        return addresses * self._steps[formula].matters - (places @ self._steps[formula].of_place).astype(np.int64)
