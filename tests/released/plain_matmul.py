"""A kernel family from outside ascmm: a plain cube matmul that does one thing at a time.

ascmm-tune --shapes examples/shapes.yaml --plugin examples/plain_matmul.py --families plain
"""

from pathlib import Path

import asc
from asc.runtime.config import KernelType

import ascmm
from ascmm.hardware import chip


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def plain_matmul(
    x_pointer: asc.GlobalAddress, weight_pointer: asc.GlobalAddress, y_pointer: asc.GlobalAddress,
    m: int, n: int, k: int, tile_m: int, tile_n: int, tile_k: int,
):  # fmt: skip
    asc.init_soc_state()
    x, weight, y = asc.GlobalTensor(), asc.GlobalTensor(), asc.GlobalTensor()
    x.set_global_buffer(x_pointer)
    weight.set_global_buffer(weight_pointer)
    y.set_global_buffer(y_pointer)
    x_l1 = asc.LocalTensor(asc.float16, asc.TPosition.A1, 0, tile_m * tile_k)
    weight_l1 = asc.LocalTensor(asc.float16, asc.TPosition.B1, 2 * tile_m * tile_k, tile_n * tile_k)
    a = asc.LocalTensor(asc.float16, asc.TPosition.A2, 0, tile_m * tile_k)
    b = asc.LocalTensor(asc.float16, asc.TPosition.B2, 0, tile_n * tile_k)
    sums = asc.LocalTensor(asc.float32, asc.TPosition.CO1, 0, tile_m * tile_n)

    down, across = (m + tile_m - 1) // tile_m, n // tile_n
    for tile in range(asc.get_block_idx(), down * across, asc.get_block_num()):
        row, column = tile % down * tile_m, tile // down * tile_n
        rows = tile_m if row + tile_m < m else m - row
        for start in range(0, k, tile_k):
            asc.data_copy(x_l1, x[row * k + start], asc.Nd2NzParams(1, rows, tile_k, 0, k, tile_m, 1, 0))
            asc.data_copy(weight_l1, weight[column * k + start], asc.Nd2NzParams(1, tile_n, tile_k, 0, k, tile_n, 1, 0))
            asc.pipe_barrier(asc.PipeID.PIPE_ALL)
            for band in range(tile_m // 16):  # L0A wants its fractals row by row
                asc.load_data(
                    a[band * 16 * tile_k], x_l1[band * 256], asc.LoadData2DParams(0, tile_k // 16, tile_m // 16)
                )
            asc.load_data(b, weight_l1, asc.LoadData2DParams(0, tile_n * tile_k // 256, 1))
            asc.pipe_barrier(asc.PipeID.PIPE_ALL)
            first = start == 0
            asc.mmad(
                sums,
                a,
                b,
                asc.MmadParams(tile_m, tile_n, tile_k, unit_flag=0, cmatrix_source=False, cmatrix_init_val=first),
            )
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)
        asc.fixpipe(y[row * n + column], sums, asc.FixpipeParamsV220(tile_n, rows, tile_m, n, asc.QuantModes.F322F16))
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)


def unsupported(problem, target):
    if (problem.dtype, problem.out_dtype, problem.layout, problem.bias) != ("fp16", "fp16", "nk", False):
        return "plain takes fp16, an nk weight and no bias"
    return "plain takes K below 65,536" if problem.k > 65535 else None


def rules(problem, target, knobs):
    """Called with integers, and with numpy columns of them: hence `&` rather than `and`."""
    rows, columns, depth, facts = knobs["tile_m"], knobs["tile_n"], knobs["tile_k"], chip(target.soc)
    yield (rows % 16 == 0) & (columns % 16 == 0) & (depth % 16 == 0), "tiles are made of 16 x 16 fractals"
    yield (problem.n % columns == 0) & (problem.k % depth == 0), "tiles must divide N and K"
    yield 2 * rows * depth <= facts.l0a_bytes, "the x tile overflows L0A"
    yield 2 * columns * depth <= facts.l0b_bytes, "the weight tile overflows L0B"
    yield 4 * rows * columns <= facts.l0c_bytes, "the sums overflow L0C"


def plan(problem, target, config):
    pointers = {f"{operand}_pointer": ascmm.Pointer(operand, "fp16") for operand in ("x", "weight", "y")}
    sizes = {"m": problem.m, "n": problem.n, "k": problem.k}
    return ascmm.Launch(plain_matmul, target.cores, pointers | sizes | config.knobs)


PLAIN = ascmm.Family(
    name="plain",
    knobs={"tile_m": 16, "tile_n": 16, "tile_k": 16},
    space=lambda problem, target: dict.fromkeys(("tile_m", "tile_n", "tile_k"), (16, 32, 64, 128, 256)),
    complete=lambda problem, target, given: {"tile_m": 64, "tile_n": 16, "tile_k": 16, **given},
    rules=rules,
    unsupported=unsupported,
    plan=plan,
    sources=(Path(__file__),),
)
