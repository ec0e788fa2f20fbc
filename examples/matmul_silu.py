"""`y = silu(x @ weight.T)` in one mixed kernel, tuned with `@ascmm.tunable`. Run it to tune, call and check it.

A block is a cube core and two vector cores. The cube core puts each tile of sums into a ring in global memory. Each
vector core takes half of its rows, applies the activation and stores them, while the cube works on the next tile.
"""

import tempfile
from pathlib import Path

import asc
import numpy as np
from asc import HardEvent, PipeID, TPosition
from asc.runtime.config import KernelType

import ascmm

CORES = 20
RING_VALUES = CORES * 2 * 128 * 256  # room for two of the largest tiles on every core
FULL, FREE = 0, 2  # the first ids of the cross-core flags; each stage of the ring has its own
L0 = 3  # pyasc-dev takes the M_MTE1 ids below this


def reference(x, weight):
    sums = x.astype(np.float64) @ weight.astype(np.float64).T
    return sums / (1 + np.exp(-sums))


def tensor(pointer):
    result = asc.GlobalTensor()
    result.set_global_buffer(pointer)
    return result


@asc.jit
def multiply(x, weight, ring, m, n, k, tile_m, tile_n, tile_k, stages):
    """The cube core. Panels alternate between two stages of L1 and L0, so that loads run ahead."""
    sums = asc.LocalTensor(asc.float32, TPosition.CO1, 0, tile_m * tile_n)
    block, blocks, down = asc.get_block_idx(), asc.get_block_num(), (m + tile_m - 1) // tile_m
    tiles, chunks = down * (n // tile_n), k // tile_k
    for side in range(2):
        asc.set_flag(HardEvent.MTE1_MTE2, side)
        asc.set_flag(HardEvent.M_MTE1, L0 + side)
    asc.set_flag(HardEvent.FIX_M, 0)
    for tile in range(block, tiles, blocks):
        turn, row, column = tile // blocks, tile % down * tile_m, tile // down * tile_n
        rows = tile_m if row + tile_m < m else m - row
        asc.wait_flag(HardEvent.FIX_M, 0)
        for chunk in range(chunks):
            stage, start = (turn * chunks + chunk) % 2, chunk * tile_k
            x_l1 = asc.LocalTensor(asc.float16, TPosition.A1, stage * 131072, tile_m * tile_k)
            weight_l1 = asc.LocalTensor(asc.float16, TPosition.B1, stage * 131072 + 65536, tile_n * tile_k)
            a = asc.LocalTensor(asc.float16, TPosition.A2, stage * 32768, tile_m * tile_k)
            b = asc.LocalTensor(asc.float16, TPosition.B2, stage * 32768, tile_n * tile_k)

            asc.wait_flag(HardEvent.MTE1_MTE2, stage)
            asc.data_copy(x_l1, x[row * k + start], asc.Nd2NzParams(1, rows, tile_k, 0, k, tile_m, 1, 0))
            asc.data_copy(weight_l1, weight[column * k + start], asc.Nd2NzParams(1, tile_n, tile_k, 0, k, tile_n, 1, 0))
            asc.set_flag(HardEvent.MTE2_MTE1, stage)

            asc.wait_flag(HardEvent.MTE2_MTE1, stage)
            asc.wait_flag(HardEvent.M_MTE1, L0 + stage)
            for band in range(tile_m // 16):  # L0A wants its fractals row by row
                fractals = asc.LoadData2DParams(0, tile_k // 16, tile_m // 16)
                asc.load_data(a[band * 16 * tile_k], x_l1[band * 256], fractals)
            asc.load_data(b, weight_l1, asc.LoadData2DParams(0, tile_n * tile_k // 256, 1))
            asc.set_flag(HardEvent.MTE1_MTE2, stage)
            asc.set_flag(HardEvent.MTE1_M, stage)

            asc.wait_flag(HardEvent.MTE1_M, stage)
            first = chunk == 0
            product = asc.MmadParams(tile_m, tile_n, tile_k, unit_flag=0, cmatrix_source=False, cmatrix_init_val=first)
            asc.mmad(sums, a, b, product)
            asc.set_flag(HardEvent.M_MTE1, L0 + stage)
        asc.set_flag(HardEvent.M_FIX, 0)

        asc.wait_flag(HardEvent.M_FIX, 0)
        if turn >= stages:
            asc.cross_core_wait_flag(FREE + turn % stages, 2, PipeID.PIPE_S)
        slot = ring[(block * stages + turn % stages) * tile_m * tile_n]
        asc.fixpipe(slot, sums, asc.FixpipeParamsV220(tile_n, rows, tile_m, tile_n, asc.QuantModes.NoQuant))
        asc.cross_core_set_flag(FULL + turn % stages, 2, PipeID.PIPE_FIX)
        asc.set_flag(HardEvent.FIX_M, 0)
    for last in range(2):
        asc.wait_flag(HardEvent.MTE1_MTE2, last)
        asc.wait_flag(HardEvent.M_MTE1, L0 + last)
    asc.wait_flag(HardEvent.FIX_M, 0)


@asc.jit
def activate(ring, y, m, n, tile_m, tile_n, stages):
    """A vector core. Even with no rows of a ragged tile, it must wait for the tile and free it."""
    half = tile_m // 2
    sums = asc.LocalTensor(asc.float32, TPosition.VECCALC, 0, half * tile_n)
    scratch = asc.LocalTensor(asc.float32, TPosition.VECCALC, 65536, half * tile_n)
    result = asc.LocalTensor(asc.float16, TPosition.VECCALC, 131072, half * tile_n)
    block, skipped = asc.get_block_idx() // 2, asc.get_block_idx() % 2 * half
    blocks, down = asc.get_block_num(), (m + tile_m - 1) // tile_m
    tiles = down * (n // tile_n)
    asc.set_flag(HardEvent.V_MTE2, 0)
    asc.set_flag(HardEvent.MTE3_V, 0)
    for tile in range(block, tiles, blocks):
        stage, row, column = tile // blocks % stages, tile % down * tile_m + skipped, tile // down * tile_n
        rows = half if row + half < m else m - row
        count = rows * tile_n
        asc.cross_core_wait_flag(FULL + stage, 2, PipeID.PIPE_S)
        if rows > 0:
            asc.wait_flag(HardEvent.V_MTE2, 0)
            asc.data_copy(sums, ring[((block * stages + stage) * tile_m + skipped) * tile_n], count=count)
            asc.set_flag(HardEvent.MTE2_V, 0)
        if tile + stages * blocks < tiles:
            asc.cross_core_set_flag(FREE + stage, 2, PipeID.PIPE_MTE2)
        if rows > 0:
            asc.wait_flag(HardEvent.MTE2_V, 0)
            asc.muls(scratch, sums, -1.0, count=count)
            asc.pipe_barrier(PipeID.PIPE_V)
            asc.exp(scratch, scratch, count=count)
            asc.pipe_barrier(PipeID.PIPE_V)
            asc.adds(scratch, scratch, 1.0, count=count)
            asc.pipe_barrier(PipeID.PIPE_V)
            asc.div(sums, sums, scratch, count=count)
            asc.pipe_barrier(PipeID.PIPE_V)
            asc.wait_flag(HardEvent.MTE3_V, 0)
            asc.cast(result, sums, asc.RoundMode.CAST_RINT, count=count)
            asc.set_flag(HardEvent.V_MTE2, 0)
            asc.set_flag(HardEvent.V_MTE3, 0)

            asc.wait_flag(HardEvent.V_MTE3, 0)
            asc.data_copy(y[row * n + column], result, asc.DataCopyParams(rows, tile_n // 16, 0, (n - tile_n) // 16))
            asc.set_flag(HardEvent.MTE3_V, 0)
    asc.wait_flag(HardEvent.V_MTE2, 0)
    asc.wait_flag(HardEvent.MTE3_V, 0)


@ascmm.tunable(
    space={"tile_m": [64, 128], "tile_n": [64, 128, 256], "tile_k": [64, 128], "stages": [1, 2]},
    key=["m", "n", "k"],
    outputs=["y"],
    reference=reference,
    legal=lambda n, k, tile_n, tile_k: n % tile_n == 0 and k % tile_k == 0 and k < 65536 and tile_n * tile_k <= 16384,
    blocks=lambda m, n, tile_m, tile_n: min(CORES, -(-m // tile_m) * (n // tile_n)),
)
@asc.jit(kernel_type=KernelType.MIX_AIC_1_2, insert_sync=False, auto_sync=False)
def matmul_silu(
    x: asc.GlobalAddress, weight: asc.GlobalAddress, ring: asc.GlobalAddress, y: asc.GlobalAddress,
    m: int, n: int, k: int, tile_m: int, tile_n: int, tile_k: int, stages: int,
):  # fmt: skip
    asc.init_soc_state()
    if asc.ascend_is_aic():
        multiply(tensor(x), tensor(weight), tensor(ring), m, n, k, tile_m, tile_n, tile_k, stages)
    else:
        activate(tensor(ring), tensor(y), m, n, tile_m, tile_n, stages)
    asc.pipe_barrier(PipeID.PIPE_ALL)


def arguments(m, n, k):
    generator = np.random.default_rng(0)
    x, weight = (generator.normal(0, k**-0.25, (rows, k)).astype(np.float16) for rows in (m, n))
    return x, weight, np.zeros(RING_VALUES, np.float32), np.zeros((m, n), np.float16), m, n, k


def main():
    x, weight, ring, y, m, n, k = arguments(1000, 2048, 256)
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "tuned.db")
        winner = matmul_silu.tune(x, weight, ring, y, m, n, k, db=db, backend="sim", trials=12)
        matmul_silu(x, weight, ring, y, m, n, k, table=db)
    np.testing.assert_allclose(y, reference(x, weight), rtol=2e-3, atol=1e-4)
    print(f"{m}x{n}x{k}: {winner.config}, {winner.latency_us:.1f} us simulated; the result is right")


if __name__ == "__main__":
    main()
