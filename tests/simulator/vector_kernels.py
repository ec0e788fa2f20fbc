"""Runs small vector kernels on arrays, from PyAsc's real IR."""

from functools import cache

import asc
import numpy as np
import pytest
from asc.runtime.config import KernelType

from ascmm import simulator
from ascmm.hardware import chip
from ascmm.runtime import Launch, Pointer, frontend
from ascmm.simulator import NUMPY_DTYPES
from ascmm.simulator.timing.trace import trace

SOC = "Ascend910B3"
SOURCE_LINE = r"(\w*vector_\w+|test_library)\.py:\d+"
IMAGE_BYTES = 16384

_program = cache(simulator.Program)
vector_kernel = asc.jit(kernel_type=KernelType.AIV_ONLY, insert_sync=False, auto_sync=False)


def fault(reason):
    return pytest.raises(simulator.Fault, match=f"^{SOURCE_LINE}.*{reason}")


def call(kernel, blocks=1, edit=str, **arguments):
    """Arrays become pointers to themselves. `edit` may change the IR."""
    names = {dtype: name for name, dtype in NUMPY_DTYPES.items()}
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    launch = Launch(kernel, blocks, arguments | {name: Pointer(name, names[x.dtype]) for name, x in arrays.items()})
    lowered = frontend.lower(launch, SOC)
    program = _program(edit(lowered.ir), lowered.kernel_type, lowered.auto_sync)
    values = [
        simulator.Buffer(arrays[name]) if name in arrays else value.pack() if hasattr(value, "pack") else value
        for name, value in frontend.runtime_arguments(launch).items()
    ]
    return simulator.Call(program, values, blocks, chip(SOC))


def run(kernel, **arguments):
    simulator.execute(call(kernel, **arguments))


def works(kernel, **arguments):
    """What the timing model sees of the first core, with how often."""
    return next(trace(call(kernel, **arguments)))[1].counts


def in_gm(pointer):
    tensor = asc.GlobalTensor()
    tensor.set_global_buffer(pointer)
    return tensor


def in_ub(dtype, address=0):
    return asc.LocalTensor(dtype, asc.TPosition.VECCALC, address, 64)


def barrier():
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)


@vector_kernel
def on_image(image: asc.GlobalAddress, a: int, b: int, c: int, body: asc.ConstExpr):
    memory, ub = in_gm(image), in_ub(asc.uint8)
    asc.data_copy(ub, memory, count=IMAGE_BYTES)
    barrier()
    body(a, b, c)
    barrier()
    asc.data_copy(memory, ub, count=IMAGE_BYTES)
    barrier()


def after(body, *arrays, a=0, b=0, c=0, edit=str):
    """The start of UB after `body(a, b, c)`, which finds the arrays 4,096 bytes apart from byte 4,096 on."""
    image = np.zeros(IMAGE_BYTES, np.uint8)
    for index, array in enumerate(arrays, start=1):
        image[4096 * index :][: array.nbytes] = array.reshape(-1).view(np.uint8)
    run(on_image, image=image, a=a, b=b, c=c, body=body, edit=edit)
    return image
