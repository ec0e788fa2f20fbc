"""Proves from addresses alone that a kernel writes its whole output, and nothing else."""

from collections.abc import Sequence

import numpy as np

from ascmm.simulator.faults import Fault
from ascmm.simulator.memory import Tile


def check_coverage(location: str, tiles: Sequence[Tile] | np.ndarray, m: int, n: int, *, accumulates: bool) -> None:
    """Every element of y[m, n] is written once or, where the kernel adds parts up, equally often."""
    offsets, rows, columns, pitches = np.array(tiles, np.int64).reshape(-1, 4).T
    top, left = np.divmod(offsets, n)
    bottom, right = top + rows, left + columns
    if (astray := (top < 0) | (bottom > m) | (right > n) | ((pitches != n) & (rows > 1))).any():
        first = astray.argmax()
        raise Fault(location, f"the store at y[{top[first]}, {left[first]}] leaves the {m} x {n} output")

    # Count the writes on the grid that the tiles' edges span.
    row_edges, column_edges = np.unique(np.r_[0, top, bottom, m]), np.unique(np.r_[0, left, right, n])
    corners = np.zeros((len(row_edges), len(column_edges)), np.int64)
    for row, column, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(corners, (row_edges.searchsorted(row), column_edges.searchsorted(column)), sign)
    writes = corners.cumsum(0).cumsum(1)[:-1, :-1]
    expected = max(1, writes.max()) if accumulates else 1
    if (writes != expected).any():
        row, column = np.argwhere(writes != expected)[0]
        element = f"y[{row_edges[row]}, {column_edges[column]}]"
        raise Fault(location, f"{element} is written {writes[row, column]} times, not {expected}")
