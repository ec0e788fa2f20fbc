"""A caller's arrays, which are of numpy or torch."""

import sys
from typing import Any

import numpy as np


def is_array(value: Any) -> bool:
    """torch is not imported for a caller who has not imported it."""
    return isinstance(value, (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", ())))


def as_numpy(array: Any) -> np.ndarray:
    """Shares the memory of a contiguous array on the host."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(array.shape)
    from ascmm.runtime.tensors import to_numpy

    return to_numpy(array)
