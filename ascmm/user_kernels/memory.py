"""A caller's arrays, of numpy or torch, as the memory that a kernel sees. Arrays that overlap share one region."""

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def is_array(value: Any) -> bool:
    """torch is not imported for a caller who has not imported it."""
    return isinstance(value, (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", ())))


def stride_bytes(array: Any) -> tuple[int, ...]:
    return array.strides if isinstance(array, np.ndarray) else tuple(step * array.itemsize for step in array.stride())


def span_bytes(array: Any) -> int:
    """From its first element to the end of its last, with all that lies between."""
    if array.flags.c_contiguous if isinstance(array, np.ndarray) else array.is_contiguous():  # as any empty array is
        return array.nbytes
    return array.itemsize + sum((size - 1) * step for size, step in zip(array.shape, stride_bytes(array), strict=True))


def address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def overlaps(arrays: Mapping[str, Any]) -> frozenset[tuple[str, str, int]]:
    """Each array that starts inside a region, with that region and the offset. A region has its first array's name."""
    found, region, base, end = [], "", 0, 0
    for start, name in sorted([(address(array), name) for name, array in arrays.items()]):
        if start < end:
            found.append((name, region, start - base))
        else:
            region, base = name, start
        if (stop := start + span_bytes(arrays[name])) > end:
            end = stop
    return frozenset(found)


def host_bytes(array: Any, size: int) -> np.ndarray:
    """The memory itself, from the first element of an array on the host."""
    return np.ctypeslib.as_array((ctypes.c_int8 * size).from_address(address(array)))


def as_numpy(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    from ascmm.runtime.tensors import to_numpy

    return to_numpy(array)


def without_values(array: Any) -> Any:
    """An array of the same shape, strides and type: zeros for numpy's, and a meta tensor for torch's."""
    if isinstance(array, np.ndarray):
        return np.ndarray(array.shape, array.dtype, np.zeros(span_bytes(array), np.uint8), 0, array.strides)
    return array.new_empty_strided(array.shape, array.stride(), device="meta")
