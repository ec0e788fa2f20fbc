"""CANN's library as `asc` calls it: whole-array calls, the TPipe, and the Matmul API from vector cores."""

import re

import asc
import numpy as np
import pytest
import torch

from ascmm.runner.launches import Launches, LaunchFailed
from ascmm.simulator import Unsupported
from tests.simulator.vector_kernels import SOC, after, barrier, fault, in_gm, in_ub, run, vector_kernel

X, Y = 4096, 8192  # where `after` puts its arrays
VALUES = np.linspace(-2, 2, 64, dtype=np.float32)


@pytest.mark.parametrize("name", ["erf", "tanh", "sin", "atan", "floor", "frac", "round"])
def test_maths(name):
    image = after(lambda *_: getattr(asc.adv, name)(in_ub(asc.float32), in_ub(asc.float32, X), count=61), VALUES)
    expected = getattr(torch, name)(torch.from_numpy(VALUES)) * (torch.arange(64) < 61)
    np.testing.assert_allclose(image.view(np.float32)[:64], expected, atol=1e-6)


def test_a_power_of_integers_may_be_negative():
    operands = np.int32([2, 2, -1, -1, 1, 0, 3, -3]), np.int32([5, -1, -3, -2, -9, 0, 2, 3])
    image = after(lambda *_: asc.adv.power(*(in_ub(asc.int32, at) for at in (0, X, Y)), count=8), *operands)
    assert image.view(np.int32)[:8].tolist() == [32, 0, -1, 1, 1, 1, 9, -27]


def test_what_the_manual_forbids_does_not_pass():
    with pytest.raises(Unsupported, match="frac in place"):
        after(lambda *_: asc.adv.frac(in_ub(asc.float32, 32), in_ub(asc.float32), count=16))
    with fault("no tanh of int32"):
        after(lambda *_: asc.adv.tanh(in_ub(asc.int32), in_ub(asc.int32, X), count=8))
    with fault("compare takes a multiple of 256 bytes, not 288"):
        after(lambda *_: asc.compare(in_ub(asc.uint8), *[in_ub(asc.float32, X)] * 2, asc.CMPMODE.GT, count=72))
    with fault("quant takes a multiple of 32 bytes, not 40"):
        after(lambda *_: asc.adv.quant(in_ub(asc.int8), in_ub(asc.half, X), 2.0, 1.0, 20))


def test_a_struct_with_more_fields_than_are_known_is_no_fault():
    def body(*_):
        asc.brcb(in_ub(asc.float32), in_ub(asc.float32, X), 1, asc.BrcbRepeatParams(1, 8))

    with pytest.raises(Unsupported, match="brcb"):
        after(body, edit=lambda ir: re.sub(r"(brcb_repeat_params\()(%\w+)", r"\1\2, \2", ir))


def test_quant_scales_shifts_rounds_to_even_and_saturates():
    x = np.array([0.75, 1.25, -100, 100] * 8, np.float16)
    image = after(lambda *_: asc.adv.quant(in_ub(asc.int8), in_ub(asc.half, X), 2.0, 1.0, 32), x)
    assert image.view(np.int8)[:4].tolist() == [2, 4, -128, 127]


def test_softmax_also_gives_each_rows_sum_and_maximum():
    def body(*_):
        x = in_ub(asc.float32, X)
        x.set_shape_info(asc.ShapeInfo(asc.array(asc.int32, (4, 16))))
        asc.adv.softmax(x, in_ub(asc.float32), in_ub(asc.float32, 256), x, asc.adv.SoftmaxTiling())

    image, rows = after(body, VALUES).view(np.float32), torch.from_numpy(VALUES).reshape(4, 16)
    np.testing.assert_allclose(image[X // 4 :][:64], rows.softmax(1).ravel(), rtol=1e-5)
    np.testing.assert_allclose(image[:32], (rows - rows[:, -1:]).exp().sum(1).repeat_interleave(8), rtol=1e-5)
    np.testing.assert_array_equal(image[64:96], rows[:, -1].repeat_interleave(8))


def test_compare_packs_bits_from_the_low_end_and_select_reads_them():
    def body(*_):
        x, y, bits = in_ub(asc.float32, X), in_ub(asc.float32, Y), in_ub(asc.uint8, 1024)
        asc.compare(bits, x, y, asc.CMPMODE.GT, count=64)
        barrier()
        asc.select(in_ub(asc.float32), bits, x, y, asc.SelMode.VSEL_TENSOR_TENSOR_MODE, count=64)

    other = np.r_[np.float32([-3, 0, -3]), np.zeros(61, np.float32)]
    image = after(body, VALUES, other)
    assert image[1024:1032].tolist() == [0b101, 0, 0, 0, 255, 255, 255, 255]
    np.testing.assert_array_equal(image.view(np.float32)[:64], np.maximum(VALUES, other))


def test_channels_move_to_the_last_axis():
    def body(*_):
        sizes = asc.TransposeParamsExt(2, 2, 4, 4, asc.TransposeType.TRANSPOSE_NCHW2NHWC)
        asc.transpose(in_ub(asc.float32), in_ub(asc.float32, X), in_ub(asc.uint8, Y), sizes)

    expected = VALUES.reshape(2, 2, 4, 4).transpose(0, 2, 3, 1).ravel()
    np.testing.assert_array_equal(after(body, VALUES).view(np.float32)[:64], expected)


@vector_kernel
def shifted_square(x: asc.GlobalAddress, stored: int):
    """The source's second data block is the destination's first, so the second result is left to chance."""
    asc.data_copy(in_ub(asc.float32), in_gm(x), count=16)
    barrier()
    asc.mul(in_ub(asc.float32, 32), in_ub(asc.float32), in_ub(asc.float32), count=16)
    barrier()
    asc.data_copy(in_gm(x), in_ub(asc.float32, 32), count=stored)
    barrier()


def test_an_overlap_is_a_fault_only_once_what_it_spoils_is_used():
    run(shifted_square, x=(x := VALUES.copy()), stored=8)
    np.testing.assert_array_equal(x[:8], VALUES[:8] ** 2)
    with fault("overlap: a source of mul"):
        run(shifted_square, x=x, stored=16)


@vector_kernel
def hinted(x: asc.GlobalAddress, mode: asc.ConstExpr):
    tensor = in_gm(x)
    tensor.set_l2_cache_hint(mode)
    asc.data_copy(in_ub(asc.float32), tensor, count=8)
    asc.inline("$0.SetL2CacheHint<AscendC::CacheRwMode::RW>(AscendC::CacheMode::CACHE_MODE_DISABLE)", [tensor])
    barrier()


def test_a_hint_for_l2_gains_nothing_since_the_chip_ignores_it():
    (launches := Launches()).run(hinted, SOC, 40, VALUES, asc.CacheMode.CACHE_MODE_DISABLE)
    launches.run(hinted, SOC, 40, VALUES, asc.CacheMode.CACHE_MODE_NORMAL)
    assert list(launches.outcomes.values()) == [2]


@vector_kernel
def in_two_phases(x: asc.GlobalAddress, y: asc.GlobalAddress, destroys: asc.ConstExpr):
    pipe, queue = asc.TPipe(), asc.TQue(asc.TPosition.VECCALC, 1)
    for phase in range(2):
        if destroys:
            pipe.destroy()
            pipe.init()
        pipe.init_buffer(que=queue, num=1, len=128 * 1024)
        tensor = queue.alloc_tensor(asc.float32)
        asc.data_copy(tensor, in_gm(x)[32 * phase], count=32)
        queue.enque(tensor)
        asc.data_copy(in_gm(y)[32 * phase], queue.deque(asc.float32), count=32)
        queue.free_tensor(tensor)


def test_a_destroyed_pipe_hands_out_its_memory_again_and_a_veccalc_queue_orders_the_copies():
    run(in_two_phases, x=VALUES, y=(y := np.zeros_like(VALUES)), destroys=True)
    np.testing.assert_array_equal(y, VALUES)
    with fault("overflow: the buffers take"):
        run(in_two_phases, x=VALUES, y=y, destroys=False)


def matmul_on(pipe, workspace, tiling, position):
    kinds = [(asc.TPosition.GM, asc.half, True), (asc.TPosition.GM, asc.half, True), (position, asc.float32, False)]
    matmul = asc.adv.Matmul(*(asc.adv.MatmulType(at, asc.CubeFormat.ND, *rest) for at, *rest in kinds))
    asc.adv.register_matmul(pipe, workspace, matmul, tiling)
    return matmul


@asc.jit
def relu_product(
    x: asc.GlobalAddress,
    w: asc.GlobalAddress,
    y: asc.GlobalAddress,
    tiling: asc.adv.TCubeTiling,
    workspace: asc.GlobalAddress,
    stride: int,
):
    pipe, queue = asc.TPipe(), asc.TQue(asc.TPosition.VECOUT, 1)
    pipe.init_buffer(que=queue, num=1, len=16 * 16 * 4)
    matmul = matmul_on(pipe, workspace, tiling, asc.TPosition.VECCALC)
    matmul.set_tensor_a(in_gm(x)[asc.get_block_idx() * 32 * tiling.k_a], False)
    matmul.set_tensor_b(in_gm(w), True)
    with matmul.iterate() as count:
        tile = queue.alloc_tensor(asc.float32)
        matmul.get_tensor_c(tile, en_sequential_write=True)
        asc.relu(tile, tile, count=256)
        queue.enque(tile)
        start = (asc.get_block_idx() * stride + count % 2 * 16) * tiling.n + count // 2 * 16
        asc.data_copy(in_gm(y)[start], queue.deque(asc.float32), asc.DataCopyParams(16, 2, 0, tiling.n // 8 - 2))
        queue.free_tensor(tile)
    matmul.end()


def tiling_of(m, n, k):
    sizes = {"m": m, "n": n, "k_a": k, "k_b": k, "single_core_m": 32, "single_core_n": n, "single_core_k": k}
    return asc.adv.TCubeTiling(**sizes, base_m=16, base_n=16, base_k=64, depth_a1=1, depth_b1=1, step_m=1, step_n=1)


def integers(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float16)


def test_vector_cores_iterate_over_a_product_and_wait_for_their_cube_core():
    launches, workspace = Launches(), np.zeros(32, np.uint8)
    for k in (64, 1024):
        x, w, y = integers(128, k), integers(48, k), np.zeros((128, 48), np.float32)
        launches.run(relu_product, SOC, 2, x, w, y, tiling_of(128, 48, k), workspace, 32)
        np.testing.assert_array_equal(y, np.maximum(x.astype(np.float32) @ w.T, 0))
    shallow, deep = (float(outcome.split()[0]) for *_, outcome in launches.outcomes)
    assert deep > 1.5 * shallow
    with pytest.raises(LaunchFailed, match="race in y: mte3 of vector core 1"):
        launches.run(relu_product, SOC, 2, x, w, y, tiling_of(128, 48, k), workspace, 16)


@asc.jit(matmul_cube_only=True)
def corner(
    x: asc.GlobalAddress,
    w: asc.GlobalAddress,
    y: asc.GlobalAddress,
    tiling: asc.adv.TCubeTiling,
    workspace: asc.GlobalAddress,
    whole: asc.ConstExpr,
    x_transposed: asc.ConstExpr,
):
    matmul = matmul_on(asc.TPipe(), workspace, tiling, asc.TPosition.GM)
    matmul.set_org_shape(whole[0], whole[1], whole[2], whole[3], whole[4])
    matmul.set_tensor_a(in_gm(x), x_transposed)
    matmul.set_tensor_b(in_gm(w), True)
    matmul.iterate_all(in_gm(y))
    matmul.end()


@pytest.mark.parametrize(
    ("w_pitch", "y_pitch", "x_transposed"), [(None, None, False), (96, None, True), (96, 40, False)]
)
def test_each_form_of_set_org_shape_gives_the_pitches(w_pitch, y_pitch, x_transposed):
    x, w, y = integers(48, 80), integers(32, w_pitch or 80), np.zeros((32, y_pitch or 32), np.float32)
    stored = np.ascontiguousarray(x.T) if x_transposed else x
    arguments = tiling_of(32, 16, 64), np.zeros(32, np.uint8), (48, 32, 80, w_pitch, y_pitch), x_transposed
    Launches().run(corner, SOC, 1, stored, w, y, *arguments)
    np.testing.assert_array_equal(y[:, :16], x[:32, :64].astype(np.float32) @ w[:16, :64].T)
    assert not y[:, 16:].any()
