"""Instructions as the timing model sees them: sizes without addresses.

They compare by identity, which keeps hashing a long stream cheap. Whoever creates them must therefore reuse them.
"""

from dataclasses import dataclass
from functools import cached_property

# The cycles of one repeat, for each class of vector operation. "unary" has at most one source tensor, as casts,
# broadcasts and arithmetic with a scalar do; "exp" also stands for logarithms and square roots.
REPEAT_CYCLES = {"unary": 1, "binary": 1, "exp": 2, "divide": 4, "reduce": 7, "gather": 8, "library": 2}


@dataclass(frozen=True, eq=False)
class Work:
    pipe: str

    @property
    def weight(self) -> float:
        """Roughly its cycles: enough to find the core with the most to do."""
        return 1


@dataclass(frozen=True, eq=False)
class Transfer(Work):
    """Between global memory and the core: `rows` of `row_bytes` each, `pitch_bytes` apart."""

    rows: int
    row_bytes: int
    pitch_bytes: int
    converts: bool = False  # row-major on one side, NZ on the other
    argument: int = -1  # which of the kernel's pointers it follows

    @property
    def size_bytes(self) -> int:
        return self.rows * self.row_bytes

    @cached_property
    def extent_bytes(self) -> int:
        """From its first byte in global memory to the end of its last."""
        return (self.rows - 1) * self.pitch_bytes + self.row_bytes

    @property
    def weight(self) -> float:
        return self.size_bytes / 100


@dataclass(frozen=True, eq=False)
class Move(Work):
    """From L1 to `memory`."""

    size_bytes: int
    memory: str


@dataclass(frozen=True, eq=False)
class Multiply(Work):
    """The cube's work on whole fractals."""

    rows: int
    columns: int
    depth: int
    element_bytes: int

    @property
    def product_bytes(self) -> int:
        return self.rows * self.columns * self.depth * self.element_bytes

    @property
    def weight(self) -> float:
        return self.product_bytes / 8192


@dataclass(frozen=True, eq=False)
class Compute(Work):
    """The vector unit's work. A repeat covers eight data blocks of the widest operand."""

    operation: str  # a key of `REPEAT_CYCLES`
    repeats: int
    ragged: bool = False  # a count that does not fill its last repeat
    bank_conflict: bool = False  # its two sources meet in UB's bank groups, and are read one after the other

    @property
    def weight(self) -> float:
        return self.repeats * REPEAT_CYCLES[self.operation]


@dataclass(frozen=True, eq=False)
class ScalarAccess(Work):
    """The scalar unit reads or writes one value in `memory`, and issues nothing meanwhile."""

    memory: str


@dataclass(frozen=True, eq=False)
class Signal(Work):
    """Raises `flag` once the pipe has finished its earlier work."""

    flag: str


@dataclass(frozen=True, eq=False)
class Await(Work):
    """Holds the pipe until the last signal of `flag`."""

    flag: str


# The modes of a cross-core flag: among all cores of one kind, between the two vector cores of a block, or from the cube
# core to both of those and back. The 950's mode 4 joins the cube core with one vector core; here, 4 is for the first
# of them and 5 for the second, whose flags are numbered from 16 on both sides.
ALL_CORES, VECTOR_PAIR, CUBE_AND_VECTORS, ONE_VECTOR = 0, 1, 2, 4
FLAGS_PER_VECTOR = 16


@dataclass(frozen=True, eq=False)
class CrossSignal(Work):
    """Sets a cross-core flag once the pipe has finished its earlier work."""

    flag: int
    mode: int
    location: str


@dataclass(frozen=True, eq=False)
class CrossAwait(Work):
    """Holds the scalar unit until its core's counter of `flag` is above zero, and lowers that."""

    flag: int
    location: str


@dataclass(frozen=True, eq=False)
class Barrier(Work):
    """Holds the pipe until its own earlier work has finished; on the scalar pipe, until that of all pipes has."""


@dataclass(frozen=True, eq=False)
class Overhead(Work):
    """Scalar code inside the Matmul API, which costs the cycles of the profile's constant of this name."""

    constant: str
    static: bool = False
