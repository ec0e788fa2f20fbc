"""A small tunable kernel, as text, so that each test can change it."""

import importlib.util

import numpy as np

RELU = """
import asc
import numpy as np
from asc.runtime.config import KernelType

import ascmm

FLOOR = 0.0

@ascmm.tunable(
    space={"tile": [256, 1024, 4096], "blocks": [2, 8]},
    key=["n"],
    outputs=["y"],
    reference=lambda x: np.maximum(x, 0),
    legal=lambda n, tile: n % tile == 0,
)
@asc.jit(kernel_type=KernelType.AIV_ONLY, insert_sync=False)
def relu(x: asc.GlobalAddress, y: asc.GlobalAddress, n: int, tile: int):
    asc.init_soc_state()
    source, result = asc.GlobalTensor(), asc.GlobalTensor()
    source.set_global_buffer(x)
    result.set_global_buffer(y)
    values = asc.LocalTensor(x.dtype, asc.TPosition.VECCALC, 0, tile)
    for start in range(asc.get_block_idx() * tile, n, asc.get_block_num() * tile):
        asc.data_copy(values, source[start], count=tile)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)  # loaded
        asc.maxs(values, values, FLOOR, count=tile)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)
        asc.data_copy(result[start], values, count=tile)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)
"""
N = 32768
SIM = {"backend": "sim", "jobs": 1}


def edited(*changes):
    """`changes` are an old text, its new one, and so on."""
    text = RELU
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def define(folder, *changes):
    """The kernel, from a file that no worker can import."""
    path = folder / f"kernel_{len(list(folder.glob('*.py')))}.py"
    path.write_text(edited(*changes))
    spec = importlib.util.spec_from_file_location("not_importable", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.relu


def arguments(n=N, dtype=np.float32):
    return np.random.default_rng(n).normal(size=n).astype(dtype), np.full(n, 7, dtype), n
