"""Tunes y = x @ weight.T in fp16, over three kernels that all take a TCubeTiling.

    python examples/tuned_linear.py

Two use CANN's Matmul API, with its NORM or its MDL schedule. The third, `direct`, moves its tiles by hand. `derive`
builds the tiling from the knobs, and names the kernel to launch.
"""

import tempfile
from itertools import product
from pathlib import Path

import asc
import numpy as np
from asc import HardEvent, TPosition
from asc.runtime.config import KernelType

import ascmm
from ascmm.hardware import chip

CHIP = chip("Ascend910B3")
BASES = [(64, 64, 128), (64, 128, 128), (128, 128, 64), (128, 256, 64)]
# A region is the output that a core takes at a time, counted in base blocks along each side.
CONFIGS = [
    {"schedule": schedule, "base_m": base_m, "base_n": base_n, "base_k": base_k, "region": region}
    for schedule, (base_m, base_n, base_k), region in product(["norm", "mdl", "direct"], BASES, [1, 2])
    if schedule != "direct" or region == 1
]


def in_gm(pointer):
    tensor = asc.GlobalTensor()
    tensor.set_global_buffer(pointer)
    return tensor


def new_matmul(schedule):
    def operand(dtype, transposed=False):
        return asc.adv.MatmulType(TPosition.GM, asc.CubeFormat.ND, dtype, transposed)

    # PyAsc's own `get_mdl_config` gives NORM.
    config = asc.adv.MatmulConfig(do_norm=schedule == "norm", do_multi_data_load=schedule == "mdl")
    half = asc.float16
    return asc.adv.Matmul(operand(half), operand(half, True), operand(half), operand(asc.float32), matmul_config=config)


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def direct(x: asc.GlobalAddress, weight: asc.GlobalAddress, y: asc.GlobalAddress, tiling: asc.adv.TCubeTiling):
    asc.init_soc_state()
    m, n, k = tiling.m, tiling.n, tiling.k_a
    rows, columns, depth = tiling.base_m, tiling.base_n, tiling.base_k
    gm_a, gm_b, gm_c = in_gm(x), in_gm(weight), in_gm(y)
    l1_a = asc.LocalTensor(asc.float16, TPosition.A1, 0, rows * depth)
    l1_b = asc.LocalTensor(asc.float16, TPosition.B1, 2 * rows * depth, columns * depth)
    l0_a = asc.LocalTensor(asc.float16, TPosition.A2, 0, rows * depth)
    l0_b = asc.LocalTensor(asc.float16, TPosition.B2, 0, columns * depth)
    l0_c = asc.LocalTensor(asc.float32, TPosition.CO1, 0, rows * columns)

    # L1, L0 and L0C start empty. The id is 3 because pyasc-dev keeps M_MTE1's 0 to 2 for itself.
    asc.set_flag(HardEvent.MTE1_MTE2, 0)
    asc.set_flag(HardEvent.M_MTE1, 3)
    asc.set_flag(HardEvent.FIX_M, 0)
    for tile in range(asc.get_block_idx(), m // rows * (n // columns), asc.get_block_num()):
        row, column = tile % (m // rows) * rows, tile // (m // rows) * columns
        asc.wait_flag(HardEvent.FIX_M, 0)
        for start in range(0, k, depth):
            asc.wait_flag(HardEvent.MTE1_MTE2, 0)
            asc.data_copy(l1_a, gm_a[row * k + start], asc.Nd2NzParams(1, rows, depth, 0, k, rows, 1, 0))
            asc.data_copy(l1_b, gm_b[column * k + start], asc.Nd2NzParams(1, columns, depth, 0, k, columns, 1, 0))
            asc.set_flag(HardEvent.MTE2_MTE1, 0)

            asc.wait_flag(HardEvent.MTE2_MTE1, 0)
            asc.wait_flag(HardEvent.M_MTE1, 3)
            for band in range(rows // 16):  # L0A wants its fractals row by row
                asc.load_data(
                    l0_a[band * 16 * depth], l1_a[band * 256], asc.LoadData2DParams(0, depth // 16, rows // 16)
                )
            asc.load_data(l0_b, l1_b, asc.LoadData2DParams(0, columns * depth // 256, 1))
            asc.set_flag(HardEvent.MTE1_MTE2, 0)
            asc.set_flag(HardEvent.MTE1_M, 0)

            asc.wait_flag(HardEvent.MTE1_M, 0)
            sizes = asc.MmadParams(rows, columns, depth, unit_flag=0, cmatrix_source=False, cmatrix_init_val=start == 0)
            asc.mmad(l0_c, l0_a, l0_b, sizes)
            asc.set_flag(HardEvent.M_MTE1, 3)
        asc.set_flag(HardEvent.M_FIX, 0)
        asc.wait_flag(HardEvent.M_FIX, 0)
        asc.fixpipe(gm_c[row * n + column], l0_c, asc.FixpipeParamsV220(columns, rows, rows, n, asc.QuantModes.F322F16))
        asc.set_flag(HardEvent.FIX_M, 0)
    asc.wait_flag(HardEvent.MTE1_MTE2, 0)
    asc.wait_flag(HardEvent.M_MTE1, 3)
    asc.wait_flag(HardEvent.FIX_M, 0)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)


def legal(x, weight, base_m, base_n, base_k, region):
    """These kernels have no code for a ragged edge."""
    (m, k), n = x.shape, weight.shape[0]
    return m % (region * base_m) == n % (region * base_n) == k % base_k == 0 and k < 65536


def derive(x, weight, schedule, base_m, base_n, base_k, region):
    (m, k), n = x.shape, weight.shape[0]
    blocks = min(CHIP.cores, m * n // (region * base_m * region * base_n))
    steps = 2 if schedule == "mdl" else 1  # base blocks along K in one copy
    tiling = asc.adv.TCubeTiling(
        used_core_num=blocks, m=m, n=n, k_a=k, k_b=k,
        single_core_m=region * base_m, single_core_n=region * base_n, single_core_k=k,
        base_m=base_m, base_n=base_n, base_k=base_k,
        step_m=1, step_n=1, step_k_a=steps, step_k_b=steps, depth_a1=2 * steps, depth_b1=2 * steps,
        db_l0a=2, db_l0b=2, db_l0c=1,
        share_l1_size=CHIP.l1_bytes, share_l0c_size=CHIP.l0c_bytes,
    )  # fmt: skip
    return {"tiling": tiling, "blocks": blocks} | ({"kernel": direct} if schedule == "direct" else {})


def reference(x, weight):
    return x.astype(np.float32) @ weight.astype(np.float32).T


@ascmm.tunable(configs=CONFIGS, derive=derive, legal=legal, key=["x", "weight"], outputs=["y"], reference=reference)
@asc.jit(kernel_type=KernelType.AIC_ONLY, matmul_cube_only=True, insert_sync=False)
def linear(
    x: asc.GlobalAddress, weight: asc.GlobalAddress, y: asc.GlobalAddress,
    tiling: asc.adv.TCubeTiling, schedule: asc.ConstExpr[str],
):  # fmt: skip
    gm_a, gm_b, gm_c = in_gm(x), in_gm(weight), in_gm(y)
    pipe, matmul = asc.TPipe(), new_matmul(schedule)
    asc.adv.register_matmul(pipe, y, matmul, tiling)  # a cube-only kernel never touches the workspace
    n, k, rows, columns = tiling.n, tiling.k_a, tiling.single_core_m, tiling.single_core_n
    down = tiling.m // rows
    for region in range(asc.get_block_idx(), down * (n // columns), asc.get_block_num()):
        row, column = region % down * rows, region // down * columns
        matmul.set_tensor_a(gm_a[row * k], False)
        matmul.set_tensor_b(gm_b[column * k], True)
        matmul.iterate_all(gm_c[row * n + column])
    matmul.end()


def arguments(m, n, k):
    x, weight = (np.random.default_rng(rows).normal(size=(rows, k)).astype(np.float16) for rows in (m, n))
    return x, weight, np.empty((m, n), np.float16)


def main():
    x, weight, y = arguments(256, 1024, 512)
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "tuned.db")
        winner = linear.tune(x, weight, y, db=db, backend="sim", trials=len(CONFIGS))
        linear(x, weight, y, table=db)
    np.testing.assert_allclose(y, reference(x, weight), rtol=2e-3, atol=1e-2)
    print(f"{linear.knobs(winner.config)}, {winner.latency_us:.1f} us simulated; the result is right")


if __name__ == "__main__":
    main()
