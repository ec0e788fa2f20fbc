"""The rings in global memory through which a cube core and its two vector cores pass data, and their flags.

Each block has its own stages of a ring, and uses them in turn. They are rewritten so often that they stay in L2.
"""

from dataclasses import dataclass
from typing import Any

import asc
from asc import GlobalTensor, LocalTensor, PipeID, TPosition

from ascmm.hardware import SUB_BLOCKS
from ascmm.kernels.buffers import Tiling
from ascmm.kernels.cube import ceil_div, least
from ascmm.runtime.frontend import extension
from ascmm.search_spaces.pieces import UB_BYTES

RingTiling: Any = extension(
    Tiling, "RingTiling", "scale_type", "sum_stages", "sum_piece", "weight_stages", "weight_piece"
)
CUBE_AND_VECTORS = 2  # the mode of a cross-core flag: it comes from the cube core, or from both vector cores


@dataclass(frozen=True)
class Ring:
    """As a `Handover`, between cores. One flag counts the filled stages and one the empty, so their order is free.

    Both vector cores must make every call, even one that has no part of the data. A wait stops all issue on its core.
    """

    filled: int
    drained: int
    filler: PipeID

    def open(self) -> None:
        asc.cross_core_set_flag(self.drained, CUBE_AND_VECTORS, PipeID.PIPE_MTE2)

    def claim(self) -> None:
        asc.cross_core_wait_flag(self.drained, CUBE_AND_VECTORS, PipeID.PIPE_S)

    def publish(self) -> None:
        asc.cross_core_set_flag(self.filled, CUBE_AND_VECTORS, self.filler)

    def receive(self) -> None:
        asc.cross_core_wait_flag(self.filled, CUBE_AND_VECTORS, PipeID.PIPE_S)


SUM_RING = Ring(0, 1, PipeID.PIPE_FIX)  # tiles of int32 sums, from the cube core
WEIGHT_RING = Ring(2, 3, PipeID.PIPE_MTE3)  # panels of int8 weights, from the vector cores


def stage_of(ring: GlobalTensor, block: int, turn: int, stages: int, length: int) -> GlobalTensor:
    return ring[(block * stages + turn % stages) * length]


def vector_block() -> int:
    """The block to which this vector core belongs."""
    return asc.get_block_idx() // SUB_BLOCKS


@asc.jit
def own_half(lines: int) -> tuple[int, int]:
    """The first of these lines that falls to this vector core, and how many do."""
    half = ceil_div(lines, SUB_BLOCKS)
    first = half * (asc.get_block_idx() % SUB_BLOCKS)
    return first, least(half, lines - first)


def in_ub(dtype: asc.DataType, address: int) -> LocalTensor:
    return LocalTensor(dtype, TPosition.VECCALC, address, (UB_BYTES - address) // dtype.sizeof())


def load_rows(target: LocalTensor, source: GlobalTensor, rows: int, row_bytes: int, gap_bytes: int = 0) -> None:
    """Copy rows of any length to UB, where each starts on a data block."""
    sizes = asc.DataCopyExtParams(rows, row_bytes, gap_bytes, 0, 0)
    asc.data_copy_pad(target, source, sizes, asc.DataCopyPadExtParams(source.dtype, False, 0, 0, 0))
