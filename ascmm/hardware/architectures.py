"""What each generation of chips is made of: its kinds of core, with their pipes, memories and ordering rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ascmm.arithmetic import ceil_div, round_up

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
    l0a_by_columns: bool = False  # L0A holds its fractals as L0B does, and not row by row
    features: tuple[str, ...] = ()  # what some instructions need, and not every architecture has


@dataclass(frozen=True)
class Architecture:
    core_kinds: Mapping[str, CoreKind]
    profile: str  # its file of fitted timing constants, in `data/`
    needs_pyasc_dev: bool = False  # PyAsc's release does not know it
    caveat: str = ""  # what to know of its simulated times


def _cube_core(*, l0c_kib: int, bias_table_kib: int, **traits: Any) -> CoreKind:
    pipes = {MTE2: "mte2", MTE1: "mte1", CUBE: "m", FIXPIPE: "fix", SCALAR: "s"}
    memories = {
        "L1": Memory(512 * KIB, BLOCK_BYTES, ("a1", "b1", "c1")),
        "L0A": Memory(64 * KIB, FRACTAL_BYTES, ("a2",)),
        "L0B": Memory(64 * KIB, FRACTAL_BYTES, ("b2",)),
        "L0C": Memory(l0c_kib * KIB, SUM_FRACTAL_BYTES, ("co1",)),
        "BT": Memory(bias_table_kib * KIB, 64, ("c2",)),
    }
    return CoreKind(pipes, memories, **traits)


def _vector_core(*, ub_kib: int, **traits: Any) -> CoreKind:
    pipes = {MTE2: "mte2", VECTOR: "v", MTE3: "mte3", SCALAR: "s"}
    return CoreKind(pipes, {"UB": Memory(ub_kib * KIB, BLOCK_BYTES, ("vecin", "vecout", "veccalc"))}, **traits)


FEATURES_OF_950 = ("buffer locks", "flags of mode 4")  # on both kinds of core
ARCHITECTURES = {
    "c220": Architecture(  # Ascend 910B and 910_93
        {
            "cube": _cube_core(l0c_kib=128, bias_table_kib=1, small_mmad_fractals=10, features=("fills of L0",)),
            "vector": _vector_core(ub_kib=192),
        },
        profile="profile.json",
        caveat="Trust a difference of over 20% between tilings, and none under 5%.",
    ),
    "c310": Architecture(  # Ascend 950
        {
            "cube": _cube_core(
                l0c_kib=256,
                bias_table_kib=4,
                l0a_by_columns=True,
                features=(*FEATURES_OF_950, "32-bit row pitches", "two-dimensional loads", "bias in data blocks"),
            ),
            "vector": _vector_core(ub_kib=248, features=(*FEATURES_OF_950, "counts without masks", "more types")),
        },
        profile="profile_950.json",
        needs_pyasc_dev=True,
        caveat="The 950's few published times fix its rates and launch cost, but cannot validate a ranking of tilings.",
    ),
}
CORE_KINDS = [kind for architecture in ARCHITECTURES.values() for kind in architecture.core_kinds.values()]


def even_edge(extent: int, parts: int) -> int:
    """The edge, in whole fractals, that cuts `extent` into at most `parts` nearly equal pieces."""
    return round_up(ceil_div(extent, parts), FRACTAL_ROWS)
