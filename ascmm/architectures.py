"""What each generation of chips is made of: its kinds of core, with their pipes, memories and ordering rules."""

from collections.abc import Mapping
from dataclasses import dataclass

KIB = 1024
FRACTAL_ROWS = 16  # a fractal is 16 rows of one 32-byte data block each
BLOCK_BYTES = 32
FRACTAL_BYTES = FRACTAL_ROWS * BLOCK_BYTES
SUM_FRACTAL_BYTES = 1024  # 16 x 16 sums in L0C

# A pipe runs its own queue of instructions. MTE2 loads from global memory, MTE1 from L1, and the fixpipe stores.
MTE2, MTE1, CUBE, FIXPIPE, SCALAR = "mte2", "mte1", "cube", "fixpipe", "scalar"
VECTOR, MTE3 = "vector", "mte3"  # a vector core computes in UB, which MTE2 fills and MTE3 stores
SUB_BLOCKS = 2  # the vector cores beside each cube core


@dataclass(frozen=True)
class Memory:
    size_bytes: int
    alignment_bytes: int  # of an operand's address
    positions: tuple[str, ...]  # what the IR calls it: the TPositions that lie in it


@dataclass(frozen=True)
class CoreKind:
    pipes: Mapping[str, str]  # each with its name in the IR
    memories: Mapping[str, Memory]
    small_mmad_fractals: int = 0  # an Mmad with fewer output fractals needs a barrier before the next one


@dataclass(frozen=True)
class Architecture:
    core_kinds: Mapping[str, CoreKind]
    simulated: bool  # the embedded simulator models it
    needs_pyasc_dev: bool  # PyAsc's release does not know it


def _cube_core(*, l0c_kib: int, bias_table_kib: int, small_mmad_fractals: int) -> CoreKind:
    pipes = {MTE2: "mte2", MTE1: "mte1", CUBE: "m", FIXPIPE: "fix", SCALAR: "s"}
    memories = {
        "L1": Memory(512 * KIB, BLOCK_BYTES, ("a1", "b1", "c1")),
        "L0A": Memory(64 * KIB, FRACTAL_BYTES, ("a2",)),
        "L0B": Memory(64 * KIB, FRACTAL_BYTES, ("b2",)),
        "L0C": Memory(l0c_kib * KIB, SUM_FRACTAL_BYTES, ("co1",)),
        "BT": Memory(bias_table_kib * KIB, 64, ("c2",)),
    }
    return CoreKind(pipes, memories, small_mmad_fractals)


def _vector_core(*, ub_kib: int) -> CoreKind:
    pipes = {MTE2: "mte2", VECTOR: "v", MTE3: "mte3", SCALAR: "s"}
    return CoreKind(pipes, {"UB": Memory(ub_kib * KIB, BLOCK_BYTES, ("vecin", "vecout", "veccalc"))})


ARCHITECTURES = {
    "c220": Architecture(  # Ascend 910B and 910_93
        {"cube": _cube_core(l0c_kib=128, bias_table_kib=1, small_mmad_fractals=10), "vector": _vector_core(ub_kib=192)},
        simulated=True,
        needs_pyasc_dev=False,
    ),
    "c310": Architecture(  # Ascend 950
        {"cube": _cube_core(l0c_kib=256, bias_table_kib=4, small_mmad_fractals=0), "vector": _vector_core(ub_kib=248)},
        simulated=False,
        needs_pyasc_dev=True,
    ),
}
CORE_KINDS = [kind for architecture in ARCHITECTURES.values() for kind in architecture.core_kinds.values()]
