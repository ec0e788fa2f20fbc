"""Small kernels whose cores wait for each other, and a way to call them."""

import asc
import numpy as np
from asc import HardEvent, PipeID, TPosition
from asc.runtime.config import KernelType

from ascmm import simulator
from ascmm.hardware import chip
from ascmm.runtime import Launch, Pointer, frontend

SOC = "Ascend910B3"
MIXED = {"kernel_type": KernelType.MIX_AIC_1_2, "insert_sync": False, "auto_sync": False}
VECTOR = MIXED | {"kernel_type": KernelType.MIX_AIV_1_0}
FULL, FREE = 0, 4
NAMES = {np.dtype(np.float16): "fp16", np.dtype(np.float32): "fp32", np.dtype(np.int32): "int32"}


def call(kernel, blocks, edit=str, **arguments):
    """Arrays become pointers to themselves. `edit` may change the compiled IR."""
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    pointers = {name: Pointer(name, NAMES[array.dtype]) for name, array in arrays.items()}
    launch = Launch(kernel, blocks, arguments | pointers)
    lowered = frontend.lower(launch, SOC)
    program = simulator.Program(edit(lowered.ir), lowered.kernel_type, lowered.auto_sync)
    values = frontend.runtime_arguments(launch) | {name: simulator.Buffer(array) for name, array in arrays.items()}
    return simulator.Call(program, list(values.values()), blocks, chip(SOC))


def tensor(pointer):
    result = asc.GlobalTensor()
    result.set_global_buffer(pointer)
    return result


def hand_over(event):
    asc.set_flag(event, 0)
    asc.wait_flag(event, 0)


@asc.jit(**MIXED)
def squares(
    x: asc.GlobalAddress, ring: asc.GlobalAddress, y: asc.GlobalAddress, counts: asc.GlobalAddress,
    stride: int, stages: int, ring_stride: int, extra_work: int,
):  # fmt: skip
    """y = relu(2 x @ x.T) for 16 x 16 matrices. Block b takes `counts[b]` of them, from number `b * stride` on."""
    asc.init_soc_state()
    counts_gm = tensor(counts)
    if asc.ascend_is_aic():
        block = asc.get_block_idx()
        count = counts_gm.get_value(block)
        multiply(tensor(x + block * stride * 256), tensor(ring + block * ring_stride), count, stages)
    else:
        owner = asc.get_block_idx() // 2
        half = asc.get_sub_block_idx().cast(asc.int32) * 128
        sums, out = tensor(ring + (owner * ring_stride + half)), tensor(y + (owner * stride * 256 + half))
        activate(sums, out, counts_gm.get_value(owner), stages, extra_work)
    asc.pipe_barrier(PipeID.PIPE_ALL)


@asc.jit
def multiply(x, ring, count, stages):
    panel = asc.LocalTensor(asc.float16, TPosition.A1, 0, 256)
    a, b = asc.LocalTensor(asc.float16, TPosition.A2, 0, 256), asc.LocalTensor(asc.float16, TPosition.B2, 0, 256)
    sums = asc.LocalTensor(asc.float32, TPosition.CO1, 0, 256)
    for turn in range(count):
        asc.data_copy(panel, x[turn * 256], asc.Nd2NzParams(1, 16, 16, 0, 16, 16, 1, 0))
        hand_over(HardEvent.MTE2_MTE1)
        asc.load_data(a, panel, asc.LoadData2DParams(0, 1, 1))
        asc.load_data(b, panel, asc.LoadData2DParams(0, 1, 1))
        hand_over(HardEvent.MTE1_M)
        asc.mmad(sums, a, b, asc.MmadParams(16, 16, 16, unit_flag=0, cmatrix_source=False, cmatrix_init_val=True))
        hand_over(HardEvent.M_FIX)
        if turn >= stages:
            asc.cross_core_wait_flag(FREE + turn % stages, 2, PipeID.PIPE_S)
        asc.fixpipe(ring[turn % stages * 256], sums, asc.FixpipeParamsV220(16, 16, 16, 16, asc.QuantModes.NoQuant))
        asc.cross_core_set_flag(FULL + turn % stages, 2, PipeID.PIPE_FIX)
        hand_over(HardEvent.FIX_MTE2)


@asc.jit
def activate(ring, y, count, stages, extra_work):
    values = asc.LocalTensor(asc.float32, TPosition.VECCALC, 0, 128)
    scratch = asc.LocalTensor(asc.float32, TPosition.VECCALC, 512, 32768)
    for turn in range(count):
        asc.cross_core_wait_flag(FULL + turn % stages, 2, PipeID.PIPE_S)
        asc.data_copy(values, ring[turn % stages * 256], count=128)
        if turn + stages < count:
            asc.cross_core_set_flag(FREE + turn % stages, 2, PipeID.PIPE_MTE2)
        hand_over(HardEvent.MTE2_V)
        if extra_work > 0:
            asc.duplicate(scratch, 0.0, count=extra_work)
        asc.muls(values, values, 2.0, count=128)
        asc.pipe_barrier(PipeID.PIPE_V)
        asc.relu(values, values, count=128)
        hand_over(HardEvent.V_MTE3)
        asc.data_copy(y[turn * 256], values, count=128)
        hand_over(HardEvent.MTE3_MTE2)


@asc.jit
def swap(x, shared, y, partner, mode: asc.ConstExpr[int], work):
    """Each vector core puts its 64 values of x in `shared`, and takes those of its partner to y."""
    own = asc.get_block_idx() * 64
    mine = asc.LocalTensor(asc.float32, TPosition.VECCALC, 0, 64)
    theirs = asc.LocalTensor(asc.float32, TPosition.VECCALC, 256, 64)
    x_gm, shared_gm, y_gm = tensor(x), tensor(shared), tensor(y)
    for _ in range(work if own == 0 else 1):
        asc.data_copy(mine, x_gm[own], count=64)
        asc.pipe_barrier(PipeID.PIPE_ALL)
    asc.data_copy(shared_gm[own], mine, count=64)
    asc.cross_core_set_flag(0, mode, PipeID.PIPE_MTE3)
    asc.cross_core_wait_flag(0, mode, PipeID.PIPE_S)
    for _ in range(work if partner == 0 else 1):
        asc.data_copy(theirs, shared_gm[partner * 64], count=64)
        asc.pipe_barrier(PipeID.PIPE_ALL)
    asc.data_copy(y_gm[own], theirs, count=64)


@asc.jit(**MIXED)
def swap_in_blocks(x: asc.GlobalAddress, shared: asc.GlobalAddress, y: asc.GlobalAddress, bits: int):
    asc.init_soc_state()
    if asc.ascend_is_aiv():
        swap(x, shared, y, asc.get_block_idx() ^ bits, 1, bits)
    asc.pipe_barrier(PipeID.PIPE_ALL)


@asc.jit(**VECTOR)
def reverse(x: asc.GlobalAddress, shared: asc.GlobalAddress, y: asc.GlobalAddress, work: int):
    asc.init_soc_state()
    swap(x, shared, y, asc.get_block_num() - 1 - asc.get_block_idx(), 0, work)
    asc.pipe_barrier(PipeID.PIPE_ALL)


@asc.jit(**MIXED)
def stream_of_sets(count: int):
    if asc.ascend_is_aic():
        for _ in range(count):
            asc.cross_core_set_flag(3, 2, PipeID.PIPE_FIX)
    else:
        for _ in range(count):
            asc.cross_core_wait_flag(3, 2, PipeID.PIPE_S)


@asc.jit(**VECTOR)
def round_trip(x: asc.GlobalAddress, y: asc.GlobalAddress, stride: int, offset: int, waits: int, adds: int):
    """Stores 8 values of x at `stride` times its index in y, and loads 8 from `offset` further on."""
    asc.init_soc_state()
    values, x_gm, y_gm = asc.LocalTensor(asc.float32, TPosition.VECCALC, 0, 16), tensor(x), tensor(y)
    asc.data_copy(values, x_gm, count=8)
    hand_over(HardEvent.MTE2_MTE3)
    if adds > 0:
        asc.set_atomic_add(asc.float32)
    asc.data_copy(y_gm[asc.get_block_idx() * stride], values, count=8)
    asc.set_atomic_none()
    if waits > 0:
        hand_over(HardEvent.MTE3_MTE2)
    asc.data_copy(values[8], y_gm[asc.get_block_idx() * stride + offset], count=8)
    asc.pipe_barrier(PipeID.PIPE_ALL)


@asc.jit(**MIXED)
def two_pipes(y: asc.GlobalAddress, waits: int):
    """The vector cores set one flag from MTE3, after a store, and then from their idle V pipe."""
    asc.init_soc_state()
    values, y_gm = asc.LocalTensor(asc.float32, TPosition.VECCALC, 0, 8), tensor(y)
    if asc.ascend_is_aic():
        asc.cross_core_wait_flag(0, 2, PipeID.PIPE_S)
        asc.cross_core_wait_flag(0, 2, PipeID.PIPE_S)
    else:
        asc.data_copy(y_gm[asc.get_block_idx() * 8], values, count=8)
        asc.cross_core_set_flag(0, 2, PipeID.PIPE_MTE3)
        if waits > 0:
            hand_over(HardEvent.MTE3_V)
        asc.cross_core_set_flag(0, 2, PipeID.PIPE_V)
    asc.pipe_barrier(PipeID.PIPE_ALL)


@asc.jit(**VECTOR)
def add_first(y: asc.GlobalAddress, gap: int, count: int):
    """Doubles y in place, and adds the first value of the result to all of it, through the scalar unit."""
    values, y_gm = asc.LocalTensor(asc.float32, TPosition.VECCALC, 0, 40000), tensor(y)
    asc.data_copy(values, y_gm, count=count)
    asc.data_copy(values[count + gap], y_gm, count=count)
    hand_over(HardEvent.MTE2_V)
    asc.add(values, values, values[count + gap], count=count)
    hand_over(HardEvent.V_S)
    asc.adds(values, values, values.get_value(0), count=count)
    hand_over(HardEvent.V_MTE3)
    asc.data_copy(y_gm, values, count=count)
    asc.pipe_barrier(PipeID.PIPE_ALL)
