"""A matmul in PyAsc's tile API for the Ascend 950PR, as a kernel family. It needs pyasc-dev.

ascmm-tune --shapes shapes.yaml --backend sim --soc Ascend950PR_9599 --plugin examples/tile_matmul.py
"""

from pathlib import Path

from asc.experimental import asctile
from asc.experimental.asctile import ConstExpr, GlobalAddress, TensorLocation

from ascmm import Family, Launch, Pointer, Schedule
from ascmm.hardware import chip
from ascmm.search_spaces.arithmetic import ceil_div, least, most, round_up, where

BAND = 4  # cores finish so many rows of tiles before the next, so that what they read stays in L2
EDGES = (32, 64, 128, 256)
DEPTHS = (16, 32, 64, 128, 256, 512)


# A loop that is unrolled twice gets two buffers, so that one fills while the other is read.
# Copies clip a ragged M or N. The compiler fills L1 past a ragged K with zeros, though the API's interpreter does not.
@asctile.jit(reuse_alloc=2)
def tile_matmul(
    x_pointer: GlobalAddress,
    weight_pointer: GlobalAddress,
    y_pointer: GlobalAddress,
    m: int,
    n: int,
    k: int,
    single_core_m: ConstExpr,  # the output tile that a core sums in L0C
    single_core_n: ConstExpr,
    step_ka: ConstExpr,  # the depth of one copy of x into L1, in elements
    step_kb: ConstExpr,  # the same for the weight
    base_k: ConstExpr,  # the depth of one multiplication
    layout: ConstExpr,
):
    x = asctile.global_tensor(x_pointer, [m, k])
    weight = asctile.global_tensor(weight_pointer, [k, n] if layout == "kn" else [n, k])
    y = asctile.global_tensor(y_pointer, [m, n])
    down, across = (m + single_core_m - 1) // single_core_m, (n + single_core_n - 1) // single_core_n

    for tile in asctile.range(asctile.block_idx(), down * across, asctile.block_num()):
        top, place = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = min(BAND, down - top)
        row, column = (top + place % height) * single_core_m, place // height * single_core_n
        sums = asctile.zeros_acc([single_core_m, single_core_n], dtype=asctile.float32)
        for outer in asctile.range(0, k, step_kb, unroll_factor=2):
            if layout == "kn":
                panel = asctile.copy_in(weight, [outer, column], [step_kb, single_core_n], TensorLocation.L1)
            else:
                panel = asctile.copy_in(weight, [column, outer], [single_core_n, step_kb], TensorLocation.L1)
            for middle in asctile.range(0, step_kb, step_ka, unroll_factor=2):
                rows = asctile.copy_in(x, [row, outer + middle], [single_core_m, step_ka], TensorLocation.L1)
                for inner in asctile.range(0, step_ka, base_k, unroll_factor=2):
                    a = asctile.copy(rows, [0, inner], [single_core_m, base_k], TensorLocation.L0A)
                    at = middle + inner
                    if layout == "kn":
                        b = asctile.copy(panel, [at, 0], [base_k, single_core_n], TensorLocation.L0B)
                    else:
                        b = asctile.copy(panel, [0, at], [single_core_n, base_k], TensorLocation.L0B).T
                    asctile.matmul_acc(sums, a, b)
        asctile.copy_out(sums.to(y_pointer.dtype), y, [row, column])


def unsupported(problem, target):
    if problem.dtype == "int8" or problem.bias or problem.layout == "nz":
        return "tile takes fp16, bf16 or fp32, a plain weight and no bias"
    if problem.dtype == "fp32" and max(problem.k, problem.n if problem.layout == "kn" else 0) > 65535:
        return "the tile API misplaces rows of over 65,535 fp32 values"
    return None


def space(problem, target):
    def up_to(extent, sizes):
        return sorted({min(size, round_up(extent, 16)) for size in sizes})

    depths = [depth for depth in DEPTHS if depth < 2 * max(problem.k, 16)]
    return {
        "single_core_m": up_to(problem.m, EDGES),
        "single_core_n": up_to(problem.n, EDGES),
        "step_ka": depths,
        "step_kb": depths,
        "base_k": depths[:4],
    }


def complete(problem, target, given):
    knobs = {
        "single_core_m": min(128, round_up(problem.m, 16)),
        "single_core_n": min(128, round_up(problem.n, 16)),
        **given,
    }
    # Each depth defaults to the deepest usual one, in bytes, that divides the depth around it.
    size, finest = problem.element_bytes, most(16, given.get("base_k", 0), given.get("step_ka", 0))
    depth = round_up(problem.k, 64) if problem.k % 16 else problem.k
    knobs.setdefault("step_kb", most(finest, deepest_dividing(depth, 512 // size)))
    knobs.setdefault("step_ka", most(given.get("base_k", 0), deepest_dividing(knobs["step_kb"], 256 // size)))
    knobs.setdefault("base_k", deepest_dividing(knobs["step_ka"], 128 // size))
    return knobs


def deepest_dividing(depth, limit):
    deepest = 16
    for candidate in DEPTHS:
        deepest = where((depth % candidate == 0) & (candidate <= limit), candidate, deepest)
    return deepest


def rules(problem, target, knobs):
    facts, rows, columns = chip(target.soc), knobs["single_core_m"], knobs["single_core_n"]
    step_ka, step_kb, base_k = knobs["step_ka"], knobs["step_kb"], knobs["base_k"]
    yield (rows % 16 == 0) & (columns % 16 == 0) & (base_k % 16 == 0), "tile sizes must be multiples of 16"
    yield (step_kb % step_ka == 0) & (step_ka % base_k == 0), "each of base_k, step_ka and step_kb must divide the next"

    size = problem.element_bytes
    yield 2 * rows * base_k * size <= facts.l0a_bytes, "the x blocks overflow L0A"
    yield 2 * columns * base_k * size <= facts.l0b_bytes, "the weight blocks overflow L0B"
    yield rows * columns * 4 <= facts.l0c_bytes, "the output tile overflows L0C"
    x_panels = where(step_ka < step_kb, 4, 2)
    l1_bytes = (x_panels * rows * step_ka + 2 * columns * step_kb) * size
    yield l1_bytes <= facts.l1_bytes, "the panels overflow L1"


def blocks(problem, target, knobs):
    tiles = ceil_div(problem.m, knobs["single_core_m"]) * ceil_div(problem.n, knobs["single_core_n"])
    return least(target.cores, tiles)


def schedule(problem, target, knobs):
    return Schedule(
        tile_m=knobs["single_core_m"],
        tile_n=knobs["single_core_n"],
        tile_k=knobs["step_ka"],
        base_k=knobs["base_k"],
        blocks=blocks(problem, target, knobs),
        l1_stages=2,
        l0_stages=2,
        band_tiles=BAND,
    )


def plan(problem, target, config):
    dtypes = {"x": problem.dtype, "weight": problem.dtype, "y": problem.out_dtype}
    pointers = {f"{operand}_pointer": Pointer(operand, dtype, native=True) for operand, dtype in dtypes.items()}
    sizes = {"m": problem.m, "n": problem.n, "k": problem.k}
    arguments = {**pointers, **sizes, **config.knobs, "layout": problem.layout}
    return Launch(tile_matmul, blocks(problem, target, config), arguments)


TILE = Family(
    name="tile",
    knobs=dict.fromkeys(("single_core_m", "single_core_n", "step_ka", "step_kb", "base_k"), 16),
    space=space,
    complete=complete,
    rules=rules,
    plan=plan,
    sources=(Path(__file__),),
    unsupported=unsupported,
    schedule=schedule,
    architectures=("c310",),
)
