"""Global memory as a kernel sees it, and the names of the places where tensors lie."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

NUMPY_DTYPES: dict[str, np.dtype] = {
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp32": np.dtype(np.float32),
    "int8": np.dtype(np.int8),
    "int32": np.dtype(np.int32),
    "uint64": np.dtype(np.uint64),
}


class Place(NamedTuple):
    """All that is known of a tensor before the kernel runs."""

    memory: str  # GM, L1, L0A, L0B, L0C or BT
    dtype: str
    argument: int = -1  # which of the kernel's pointers a tensor in GM derives from

    @property
    def element_bytes(self) -> int:
        return NUMPY_DTYPES[self.dtype].itemsize


class Buffer:
    """One allocation in global memory, over a contiguous array."""

    def __init__(self, array: np.ndarray) -> None:
        self.data = array.reshape(-1).view(np.uint8)
        self.size_bytes = self.data.size

    def rows(self, address: int, count: int, pitch: int, length: int) -> np.ndarray:
        """`count` runs of `length` bytes that start `pitch` apart, as a writable view."""
        return np.ndarray((count, length), np.uint8, self.data, address, (pitch, 1))


class RepeatingBuffer(Buffer):
    """A large read-only input that repeats a short array, and so costs no memory."""

    def __init__(self, period: np.ndarray, size_bytes: int) -> None:
        super().__init__(np.tile(period, 2))
        self.period_bytes, self.size_bytes = period.nbytes, size_bytes

    def rows(self, address: int, count: int, pitch: int, length: int) -> np.ndarray:
        if length > self.period_bytes:
            half = length // 2
            return np.hstack(
                [self.rows(address, count, pitch, half), self.rows(address + half, count, pitch, length - half)]
            )
        windows: np.ndarray = np.ndarray((self.period_bytes, length), np.uint8, self.data, 0, (1, 1))
        return windows[(address + pitch * np.arange(count)) % self.period_bytes]
