"""A matmul in PyAsc's tile API for the Ascend 950PR, as a kernel family. It needs pyasc-dev.

ascmm-tune --plugin examples/tile_matmul.py --families tile,vendor --shapes shapes.yaml
"""

from pathlib import Path

from asc.experimental import asctile
from asc.experimental.asctile import ConstExpr, GlobalAddress, TensorLocation

from ascmm import Family, Launch, Pointer, Schedule
from ascmm.hardware import chip
from ascmm.search_spaces.arithmetic import ceil_div, least, most, round_up, where

DEPTHS = (16, 32, 64, 128, 256, 512)


# A loop that is unrolled twice gets two buffers, so that one fills while the other is read.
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
        row, column = tile % down * single_core_m, tile // down * single_core_n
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
        asctile.copy_out(sums.to(asctile.float16), y, [row, column])


def unsupported(problem, target):
    if (problem.dtype, problem.out_dtype) != ("fp16", "fp16") or problem.bias or problem.layout == "nz":
        return "tile takes fp16, a plain weight and no bias"
    return "tile needs K to be a multiple of 16" if problem.k % 16 else None


def space(problem, target):
    def edges(extent):
        return sorted({min(edge, round_up(extent, 16)) for edge in (32, 64, 128, 256)})

    return {
        "single_core_m": edges(problem.m),
        "single_core_n": edges(problem.n),
        "step_ka": DEPTHS,
        "step_kb": DEPTHS,
        "base_k": DEPTHS[:4],
    }


def complete(problem, target, given):
    knobs = {
        "single_core_m": min(128, round_up(problem.m, 16)),
        "single_core_n": min(128, round_up(problem.n, 16)),
        **given,
    }
    # Each depth defaults to the deepest usual one that divides the depth around it.
    finest = most(16, given.get("base_k", 0), given.get("step_ka", 0))
    knobs.setdefault("step_kb", most(finest, deepest_dividing(problem.k, 256)))
    knobs.setdefault("step_ka", deepest_dividing(knobs["step_kb"], 128))
    knobs.setdefault("base_k", deepest_dividing(knobs["step_ka"], 64))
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
    # The tile API clips a ragged M or N, but promises nothing of what it reads past K.
    nested = (problem.k % step_kb == 0) & (step_kb % step_ka == 0) & (step_ka % base_k == 0)
    yield nested, "each of base_k, step_ka, step_kb and K must divide the next"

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
    )


def plan(problem, target, config):
    pointers = {f"{operand}_pointer": Pointer(operand, "fp16") for operand in ("x", "weight", "y")}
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
