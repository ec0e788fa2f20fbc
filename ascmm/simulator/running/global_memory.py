"""Who has touched each byte of global memory: for finding races, and for showing that an output is written once."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

from ascmm.hardware import BLOCK_BYTES
from ascmm.simulator.call import CoreId
from ascmm.simulator.faults import Fault
from ascmm.simulator.memory import Tile


class Rows(NamedTuple):
    """`number` rows of `length` bytes that start `pitch` apart."""

    address: int
    number: int
    pitch: int
    length: int


class GmAccess(NamedTuple):
    core_id: CoreId
    pipe: str
    use: str  # "read", "write" or "add"
    time: int  # as its core's `Hazards` counts
    location: str


class AccessLog:
    """Each unit of the buffer has a state: its last write, and each pipe's latest reads and atomic adds since then."""

    def __init__(self, size_bytes: int) -> None:
        self._unit_bytes = BLOCK_BYTES  # shrinks as soon as an access splits a unit
        self._units = np.zeros(size_bytes // BLOCK_BYTES + 1, np.int32)
        self._states: list[tuple[GmAccess, ...]] = [()]
        self._early_reads: list[tuple[Rows, GmAccess]] | None = []  # most buffers are only ever read

    def add(self, rows: Rows, access: GmAccess) -> Iterator[GmAccess]:
        """Note an access, and yield the earlier ones that it must not overtake."""
        if self._early_reads is not None:
            if access.use == "read":
                self._early_reads.append((rows, access))
                return
            reads, self._early_reads = self._early_reads, None
            for read in reads:
                self._mark(*read)
        for state in self._mark(rows, access):
            yield from (earlier for earlier in state if earlier.use != access.use or access.use == "write")

    def writers(self, rows: Rows, where: np.ndarray) -> set[GmAccess]:
        """The last writes of those bytes of the rows that `where` marks."""
        units = self._view(rows)
        numbers = np.unique(units[where.reshape(*units.shape, -1).any(axis=-1)])
        return {access for number in numbers for access in self._states[number] if access.use == "write"}

    def _mark(self, rows: Rows, access: GmAccess) -> list[tuple[GmAccess, ...]]:
        """Move the units on to new states, and return their old ones."""
        units = self._view(rows)
        numbers = np.unique(units)
        states = [self._states[number] for number in numbers]
        if access.use == "write":
            units[...] = len(self._states)
            self._states.append((access,))
        else:
            units[...] = len(self._states) + numbers.searchsorted(units)
            self._states += [(*(each for each in state if each[:3] != access[:3]), access) for state in states]
        return states

    def _view(self, rows: Rows) -> np.ndarray:
        pitch = rows.pitch * (rows.number > 1)
        unit = gcd(self._unit_bytes, rows.address, pitch, rows.length)
        if unit < self._unit_bytes:
            self._units, self._unit_bytes = self._units.repeat(self._unit_bytes // unit), unit
        size = self._units.itemsize
        shape, strides = (rows.number, rows.length // unit), (pitch // unit * size, size)
        return np.ndarray(shape, self._units.dtype, self._units, rows.address // unit * size, strides)


def check_coverage(location: str, tiles: Sequence[Tile] | np.ndarray, m: int, n: int, *, name: str = "y") -> None:
    """Every element of an [m, n] tensor is written once."""
    offsets, rows, columns, pitches = np.array(tiles, np.int64).reshape(-1, 4).T
    top, left = np.divmod(offsets, n)
    bottom, right = top + rows, left + columns
    if (astray := (top < 0) | (bottom > m) | (right > n) | ((pitches != n) & (rows > 1))).any():
        first = astray.argmax()
        raise Fault(location, f"the store at {name}[{top[first]}, {left[first]}] leaves the {m} x {n} output")

    # Count the writes on the grid that the tiles' edges span.
    row_edges, column_edges = np.unique(np.r_[0, top, bottom, m]), np.unique(np.r_[0, left, right, n])
    corners = np.zeros((len(row_edges), len(column_edges)), np.int64)
    for row, column, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(corners, (row_edges.searchsorted(row), column_edges.searchsorted(column)), sign)
    writes = corners.cumsum(0).cumsum(1)[:-1, :-1]
    if (writes != 1).any():
        row, column = np.argwhere(writes != 1)[0]
        element = f"{name}[{row_edges[row]}, {column_edges[column]}]"
        raise Fault(location, f"{element} is written {writes[row, column]} times, not 1")
