"""A caller's arrays, of numpy or torch, as the memory that a kernel sees. Arrays that overlap share one region."""

import ctypes
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ascmm.dtypes import DTYPES
from ascmm.errors import InputError
from ascmm.runtime import Pointer

# numpy and torch agree on these names, but for torch's prefix.
_DTYPE_NAMES = {dtype.numpy: name for name, dtype in DTYPES.items() if dtype.bits >= 8}


def is_array(value: Any) -> bool:
    """torch is not imported for a caller who has not imported it."""
    return isinstance(value, (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", ())))


def dtype_name(array: Any) -> str | None:
    """None for a type that no kernel takes."""
    return _DTYPE_NAMES.get(str(array.dtype).removeprefix("torch."))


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


def pointer_to(name: str, array: Any) -> Pointer:
    if not (dtype := dtype_name(array)):
        raise InputError(f"{name} is {array.dtype}; a kernel takes {', '.join(_DTYPE_NAMES)}")
    if min(stride_bytes(array), default=0) < 0:
        raise InputError(f"{name} has a negative stride; pass a copy")
    return Pointer(name, dtype, native=True)


def pointers_and_regions(arrays: Mapping[str, Any]) -> tuple[dict[str, Pointer], dict[str, int]]:
    """Each array's pointer into its region, and the size of each region in bytes."""
    pointers = {name: pointer_to(name, array) for name, array in arrays.items()}
    sizes = {name: span_bytes(array) for name, array in arrays.items()}
    for name, region, offset in overlaps(arrays):
        pointers[name] = replace(pointers[name], operand=region, offset_bytes=offset)
        sizes[region] = max(sizes[region], offset + sizes.pop(name))
    return pointers, sizes


def host_bytes(array: Any, size: int) -> np.ndarray:
    """The memory itself, from the first element of an array on the host."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address(array)))


def as_numpy(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    from ascmm.runtime.tensors import to_numpy

    return to_numpy(array)


class _WithoutValues(np.ndarray):
    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("it can use an array's shape, strides and dtype, but not its values; pass those as numbers")

    __array_ufunc__ = __getitem__ = __iter__ = __bool__ = __int__ = __float__ = __index__ = item = tolist = _refuse


def without_values(array: Any) -> Any:
    """An array of the same shape, strides and type, which raises if its values are read."""
    if isinstance(array, np.ndarray):
        return _WithoutValues(array.shape, array.dtype, np.zeros(span_bytes(array), np.uint8), 0, array.strides)
    return array.new_empty_strided(array.shape, array.stride(), device="meta")
