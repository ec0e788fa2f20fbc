"""Changes the values of a check's inputs where they would hide a fault."""

from collections.abc import Iterator

import numpy as np

from ascmm.operations.base import ROUNDING_ERRORS

MOSTLY = 0.75  # an array with one value in more of its elements than this can hide a fault
FEW_ROWS, LONG_ROW, END_ELEMENTS, PARTS = 64, 1024, 8, 8
ENDS = np.arange(-END_ELEMENTS, END_ELEMENTS)


def vary(array: np.ndarray, place: int) -> None:
    """Put random values in place of a warm-up's zeros, or of any value that fills most of the array."""
    values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
    common = float(np.median(values)) if values.size > 1 else 0.0  # a lone value varies only if it is 0
    where, generator = values == common, np.random.default_rng(place)
    if (count := where.sum()) <= MOSTLY * array.size:
        return
    if array.dtype.kind in "iu":
        array[where] = generator.integers(*(-8, 8) if array.dtype.kind == "i" else (0, 2), count)
    elif common:  # it may be a scale, so it keeps its size, and its sign unless it is the first input
        array[where] = common * generator.uniform(1, 2, count) * generator.choice([1, 1 if place else -1], count)
    else:
        array[where] = generator.normal(size=count)


def zero_ends(array: np.ndarray) -> Iterator[np.ndarray]:
    """The zeros that pad the array at either end of each axis, as views."""
    for axis in range(array.ndim):
        lines = np.moveaxis(array, axis, 0)
        if (used := np.flatnonzero((lines != 0).any(tuple(range(1, array.ndim))))).size:
            yield from (end for end in (lines[: used[0]], lines[used[-1] + 1 :]) if end.size)


def has_few_long_rows(array: np.ndarray) -> bool:
    """A sum along such a row can drop a few values, and be off by no more than rounding, unless those are large.

    With many rows the mean error shows it anyway.
    """
    length = array.shape[-1] if array.ndim else 1
    return array.dtype.name in ROUNDING_ERRORS and LONG_ROW <= length <= array.size <= FEW_ROWS * length


def parts_of_a_row(length: int) -> list[np.ndarray]:
    """Each place is in two parts: with its neighbours, and with the same place of every other block or tile."""
    places = np.arange(length)
    return [*np.array_split(places, PARTS), *(places[first::PARTS] for first in range(PARTS))]


def move_largest(array: np.ndarray, places: np.ndarray) -> None:
    """Put each row's largest values in these places. A sorted or padded row may have to be so, and is left alone."""
    for index in np.ndindex(array.shape[:-1]):
        values = (row := array[index]).astype(np.float32)
        if np.isfinite(values).all() and values[ENDS].all() and np.diff(values).min() < 0 < np.diff(values).max():
            largest, wanted = np.argpartition(np.abs(values), -places.size)[-places.size :], places % row.size
            come, go = np.setdiff1d(largest, wanted), np.setdiff1d(wanted, largest)
            row[come], row[go] = row[go], row[come]
