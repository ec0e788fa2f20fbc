"""How data reaches a vector core and leaves it: through rings in global memory, and a piece at a time through UB.

Each block has its own stages of a ring, and uses them in turn. They are rewritten so often that they stay in L2.
"""

from collections.abc import Callable
from dataclasses import dataclass

import asc
from asc import GlobalTensor, HardEvent, LocalTensor, PipeID, TPosition

from ascmm.hardware import BLOCK_BYTES, SUB_BLOCKS
from ascmm.kernels.arguments import ceil_div, least
from ascmm.kernels.buffers import BufferFlags
from ascmm.search_spaces.mixed import UB_BYTES

CUBE_AND_VECTORS = 2  # the mode of a cross-core flag: it comes from the cube core, or from both vector cores
ALL_ALIKE = 0  # in this mode it comes from all launched cores of one kind


@dataclass(frozen=True)
class RingFlags:
    """As `BufferFlags`, between cores. One flag counts the full stages and one the empty, so no stage needs an id.

    Both vector cores must make every call, even one that has no part of the data. A wait stops all issue on its core.
    """

    full: int
    empty: int
    filled_by: PipeID

    def set_empty(self) -> None:
        asc.cross_core_set_flag(self.empty, CUBE_AND_VECTORS, PipeID.PIPE_MTE2)

    def wait_empty(self) -> None:
        asc.cross_core_wait_flag(self.empty, CUBE_AND_VECTORS, PipeID.PIPE_S)

    def set_full(self) -> None:
        asc.cross_core_set_flag(self.full, CUBE_AND_VECTORS, self.filled_by)

    def wait_full(self) -> None:
        asc.cross_core_wait_flag(self.full, CUBE_AND_VECTORS, PipeID.PIPE_S)


SUM_RING = RingFlags(0, 1, PipeID.PIPE_FIX)  # tiles of sums, from the cube core
WEIGHT_RING = RingFlags(2, 3, PipeID.PIPE_MTE3)  # panels of int8 weights, from the vector cores
BARRIER_FLAG = 4
UB_INPUTS = BufferFlags(HardEvent.MTE2_V, HardEvent.V_MTE2)
UB_RESULTS = BufferFlags(HardEvent.V_MTE3, HardEvent.MTE3_V)
Step = Callable[[], None]


def wait_for_all_vector_cores(pipe: PipeID) -> None:
    """Until those of every block have come here, and have finished their copies on `pipe`.

    `runtime.binaries` launches a kernel with such a barrier in batch mode: it starts only once all its cores are free,
    so no other stream deadlocks it.
    """
    asc.cross_core_set_flag(BARRIER_FLAG, ALL_ALIKE, pipe)
    asc.cross_core_wait_flag(BARRIER_FLAG, ALL_ALIKE, PipeID.PIPE_S)


def vector_block() -> int:
    """The block to which this vector core belongs."""
    return asc.get_block_idx() // SUB_BLOCKS


def own_share(lines: int, blocks: int = 1) -> tuple[int, int]:
    """Where the vector cores of so many blocks share these lines: this core's first, and their number, if positive."""
    share = ceil_div(lines, SUB_BLOCKS * blocks)
    first = share * (asc.get_block_idx() % (SUB_BLOCKS * blocks))
    return first, least(share, lines - first)


def in_ub(dtype: asc.DataType, address: int) -> LocalTensor:
    return LocalTensor(dtype, TPosition.VECCALC, address, (UB_BYTES - address) // dtype.sizeof())


def through_ub(buffer: int, load: Step, compute: Step, make_results: Step, store: Step) -> None:
    """The steps of one piece, each once its buffer is ready. Only the last two may touch the results."""
    UB_INPUTS.wait_empty(buffer)
    load()
    UB_INPUTS.set_full(buffer)

    UB_INPUTS.wait_full(buffer)
    compute()
    UB_RESULTS.wait_empty(buffer)
    make_results()
    UB_INPUTS.set_empty(buffer)
    UB_RESULTS.set_full(buffer)

    UB_RESULTS.wait_full(buffer)
    store()
    UB_RESULTS.set_empty(buffer)


def load_rows(ub: LocalTensor, gm: GlobalTensor, rows: int, row_bytes: int, gap: int = 0, ub_gap: int = 0) -> None:
    """Copy rows of any length to UB, where each starts on a data block. A gap is in bytes, but in UB in blocks."""
    sizes = asc.DataCopyExtParams(rows, row_bytes, gap, ub_gap, 0)
    asc.data_copy_pad(ub, gm, sizes, asc.DataCopyPadExtParams(gm.dtype, False, 0, 0, 0))


def store_rows(gm: GlobalTensor, gm_pitch: int, ub: LocalTensor, ub_pitch: int, rows: int, columns: int) -> None:
    """Copy a matrix from UB, where each row starts on a data block. Sizes are in elements."""
    size = ub.dtype.sizeof()
    gaps = (ub_pitch - columns) * size // BLOCK_BYTES, (gm_pitch - columns) * size
    asc.data_copy_pad(gm, ub, asc.DataCopyExtParams(rows, columns * size, *gaps, 0))
