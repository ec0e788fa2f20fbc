"""The product of each row of a matrix, on the vector cores, in fp16, fp32, int16 and int32.

Run it to tune, call and check the kernel.
"""

import tempfile
from pathlib import Path

import asc
import numpy as np
from asc import HardEvent, PipeID
from asc.runtime.config import KernelType

import ascmm
from ascmm.hardware import chip

DTYPES = "float16", "float32", "int16", "int32"
BLOCK_BYTES, REPEAT_BYTES = 32, 256  # the vector unit works on eight data blocks at a time
MOST_ROWS = 64  # of a piece

# What lies in UB: three short vectors, a partial product of one repeat for each row, then the stages.
OFFSETS, FACTORS, PRODUCTS, PARTIALS = (index * 4 * MOST_ROWS for index in range(4))
STAGES = PARTIALS + MOST_ROWS * REPEAT_BYTES


def in_ub(dtype, address, count):
    return asc.LocalTensor(dtype, asc.TPosition.VECCALC, address, count)


def hand_over(event, stage=0):
    """The event's second pipe waits for all that its first has been given.

    A flag is one bit, and the loads run ahead of the arithmetic, so each stage needs a flag of its own.
    """
    asc.set_flag(event, stage)
    asc.wait_flag(event, stage)


def legal(piece_rows, piece_bytes, stages):
    return STAGES + stages * piece_rows * piece_bytes <= 184 * 1024


def reference(x):
    """Integers wrap around, as they do on the chip."""
    return x.prod(axis=1, dtype=np.float64 if x.dtype.kind == "f" else x.dtype).astype(x.dtype)


SPACE = {
    "blocks": [40, 32, 24, 16, 8],
    "piece_rows": [4, 8, 16, 32, MOST_ROWS],
    "piece_bytes": [256, 512, 1024, 2048, 4096],  # a repeat stride, in data blocks, must fit a uint8
    "stages": [1, 2, 3],
}


@ascmm.tunable(space=SPACE, key=["rows", "columns"], outputs=["y"], reference=reference, legal=legal)
@asc.jit(kernel_type=KernelType.AIV_ONLY, insert_sync=False, auto_sync=False)
def row_product(
    x: asc.GlobalAddress, y: asc.GlobalAddress, rows: int, columns: int, piece_rows: int, piece_bytes: int, stages: int
):
    """A core takes `piece_rows` rows at a time, and streams them through UB `piece_bytes` of each at a time."""
    asc.init_soc_state()
    x_gm, y_gm = asc.GlobalTensor(), asc.GlobalTensor()
    x_gm.set_global_buffer(x)
    y_gm.set_global_buffer(y)
    size = x.dtype.sizeof()
    lanes, piece_columns, piece_blocks = REPEAT_BYTES // size, piece_bytes // size, piece_bytes // BLOCK_BYTES
    offsets = in_ub(asc.uint32, OFFSETS, MOST_ROWS)
    factors, products = in_ub(x.dtype, FACTORS, MOST_ROWS), in_ub(x.dtype, PRODUCTS, MOST_ROWS)
    partials = in_ub(x.dtype, PARTIALS, MOST_ROWS * lanes)

    for row in range(piece_rows):
        offsets.set_value(row, row * REPEAT_BYTES)
    hand_over(HardEvent.S_V)
    for stage in range(stages):
        asc.set_flag(HardEvent.V_MTE2, stage)
    asc.set_flag(HardEvent.MTE3_V, 0)

    pieces_across, turn = columns.ceildiv(piece_columns), rows * 0
    for top in range(asc.get_block_idx() * piece_rows, rows, asc.get_block_num() * piece_rows):
        height = piece_rows if top + piece_rows < rows else rows - top
        asc.duplicate(partials, 1, count=height * lanes)
        for piece in range(pieces_across):
            left, stage = piece * piece_columns, (turn + piece) % stages
            width = piece_columns if left + piece_columns < columns else columns - left
            values = in_ub(x.dtype, STAGES + stage * piece_rows * piece_bytes, piece_rows * piece_columns)
            gap_blocks = piece_blocks - (width * size).ceildiv(BLOCK_BYTES)
            asc.wait_flag(HardEvent.V_MTE2, stage)
            asc.data_copy_pad(
                values,
                x_gm[top.cast(asc.int64) * columns + left],
                asc.DataCopyExtParams(height, width * size, (columns - width) * size, gap_blocks, 0),
                asc.DataCopyPadExtParams(x.dtype, False, 0, 0, 0),
            )
            hand_over(HardEvent.MTE2_V, stage)
            for start in range(0, width, lanes):  # the mask keeps a ragged row's slack out of its product
                mask = width - start if start + lanes > width else lanes
                asc.pipe_barrier(PipeID.PIPE_V)
                strides = asc.BinaryRepeatParams(1, 1, 1, 8, 8, piece_blocks)
                asc.mul(partials, partials, values[start], mask=mask, repeat_times=height, repeat_params=strides)
            asc.set_flag(HardEvent.V_MTE2, stage)
        turn = turn + pieces_across

        # Fold each row's eight data blocks into one. No instruction multiplies within that, so gather it lane by lane.
        for fold in range(1, 4):
            half = lanes >> fold
            asc.pipe_barrier(PipeID.PIPE_V)
            strides = asc.BinaryRepeatParams(1, 1, 1, 8, 8, 8)
            asc.mul(partials, partials, partials[half], mask=half, repeat_times=height, repeat_params=strides)
        asc.wait_flag(HardEvent.MTE3_V, 0)
        asc.duplicate(products, 1, count=height)
        for lane in range(BLOCK_BYTES // size):
            asc.pipe_barrier(PipeID.PIPE_V)
            asc.gather(factors, partials, offsets, lane * size, height)
            asc.pipe_barrier(PipeID.PIPE_V)
            asc.mul(products, products, factors, count=height)
        hand_over(HardEvent.V_MTE3)
        asc.data_copy_pad(y_gm[top], products, asc.DataCopyExtParams(1, height * size, 0, 0, 0))
        asc.set_flag(HardEvent.MTE3_V, 0)

    for stage in range(stages):
        asc.wait_flag(HardEvent.V_MTE2, stage)
    asc.wait_flag(HardEvent.MTE3_V, 0)
    asc.pipe_barrier(PipeID.PIPE_ALL)


def arguments(rows, columns, dtype):
    """Factors whose product is exact in any order: odd integers, or signs with a few twos and halves."""
    random, shape = np.random.default_rng(0), (rows, columns)
    if np.dtype(dtype).kind == "i":
        x = 2 * random.integers(-5, 5, shape) + 1
    else:
        x = random.choice([-1, 1], shape) * random.choice([0.5, 2], shape) ** (random.random(shape) < 6 / columns)
    return x.astype(dtype), np.zeros(rows, dtype), rows, columns


def tune_and_check(rows, columns, dtype, db, trials):
    x, y, *sizes = arguments(rows, columns, dtype)
    winner = row_product.tune(x, y, *sizes, db=db, backend="sim", trials=trials)
    row_product(x, y, *sizes, table=db)
    np.testing.assert_array_equal(y, reference(x))
    roofline_us = (x.nbytes + y.nbytes) / (1000 * chip(winner.target.soc).hbm_gb_s)
    speed = f"{winner.latency_us:.1f} us simulated, {roofline_us / winner.latency_us:.0%} of the memory roofline"
    print(f"{rows}x{columns} {dtype}: {winner.config}, {speed}; the result is right")


def main():
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "tuned.db")
        tune_and_check(4096, 4096, "float32", db, trials=16)
        for dtype in DTYPES:
            tune_and_check(333, 1101, dtype, db, trials=4)


if __name__ == "__main__":
    main()
