"""Global memory as a kernel sees it, and the names of the places where tensors lie."""

from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
import numpy as np

from ascmm.dtypes import DTYPES
from ascmm.hardware import BLOCK_BYTES

NUMPY_DTYPES: dict[str, np.dtype] = {name: np.dtype(dtype.numpy) for name, dtype in DTYPES.items()}
FLOATS, INTEGERS = ("fp16", "fp32"), ("int16", "uint16", "int32", "uint32")  # that the 910B's vector unit computes in
MOVABLE = (*FLOATS, "bf16", *INTEGERS)  # for its instructions that compute nothing
BLOCK = np.dtype(f"V{BLOCK_BYTES}")  # numpy reorders data blocks faster as single elements


class Place(NamedTuple):
    """All that is known of a tensor before the kernel runs."""

    memory: str  # GM, which is global memory, or one of the core's own
    dtype: str
    argument: int = -1  # which of the kernel's pointers a tensor in GM derives from

    @property
    def element_bits(self) -> int:
        return DTYPES[self.dtype].bits

    @property
    def element_bytes(self) -> int:
        return NUMPY_DTYPES[self.dtype].itemsize


class Tile(NamedTuple):
    """A rectangle of the output that one store writes, in elements from the start of its buffer."""

    offset: int
    rows: int
    columns: int
    pitch: int


class Rows(NamedTuple):
    """`number` rows of `length` bytes that start `pitch` apart."""

    address: int
    number: int
    pitch: int
    length: int


class Buffer:
    """One allocation in global memory, over a contiguous array. If that is read-only, a store to it is a fault."""

    def __init__(self, array: np.ndarray, whole: "Buffer | None" = None, start: int = 0) -> None:
        self.data = array.reshape(-1).view(np.uint8)
        self.size_bytes, self.whole, self.start = self.data.size, whole, start
        self.read_only = not array.flags.writeable

    def starting_at(self, start: int) -> "Buffer":
        """What a pointer to this byte sees. Races through it are found on the whole allocation."""
        return Buffer(self.data[start:], self, start) if start else self

    def rows(self, address: int, count: int, pitch: int, length: int) -> np.ndarray:
        """`count` rows of `length` bytes that start `pitch` apart, as a writable view."""
        return np.ndarray((count, length), np.uint8, self.data, address, (pitch, 1))


class RepeatingBuffer(Buffer):
    """A large read-only input that repeats a short array, and so costs no memory."""

    def __init__(self, period: np.ndarray, size_bytes: int) -> None:
        super().__init__(np.tile(period, 2))
        self.period_bytes, self.size_bytes, self.read_only = period.nbytes, size_bytes, True

    def rows(self, address: int, count: int, pitch: int, length: int) -> np.ndarray:
        if length > self.period_bytes:
            return self.data[(address + pitch * np.arange(count)[:, None] + np.arange(length)) % self.period_bytes]
        windows: np.ndarray = np.ndarray((self.period_bytes, length), np.uint8, self.data, 0, (1, 1))
        return windows[(address + pitch * np.arange(count)) % self.period_bytes]
