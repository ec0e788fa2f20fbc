"""Copies, scalars and queues on a vector core, and the mistakes that PyAsc compiles without a word."""

import re
from pathlib import Path

import asc
import numpy as np
import pytest
from asc.language.core.struct import Field, Struct, StructField
from asc.runtime.config import KernelType
from hypothesis import given
from hypothesis import strategies as st

from ascmm.simulator import Buffer, Fault, RepeatingBuffer, Unsupported, execute
from ascmm.simulator.proof import HazardScan
from ascmm.simulator.work import Compute, Transfer
from tests.simulator.vector_kernels import (
    SOURCE_LINE,
    after,
    barrier,
    call,
    fault,
    in_gm,
    in_ub,
    run,
    vector_kernel,
    works,
)


@vector_kernel
def load_rows(x: asc.GlobalAddress, image: asc.GlobalAddress, rows: int, length: int, gap: int, skip: int, left: int):
    ub = in_ub(asc.int16)
    asc.duplicate(ub, 0, count=1024)
    barrier()
    padding = asc.DataCopyPadExtParams(asc.int16, True, left, 0, 7)
    asc.data_copy_pad(ub, in_gm(x)[1], asc.DataCopyExtParams(rows, 2 * length, 2 * gap, skip, 0), padding)
    barrier()
    asc.data_copy(in_gm(image), ub, count=1024)
    barrier()


@vector_kernel
def store_rows(x: asc.GlobalAddress, y: asc.GlobalAddress, rows: int, length: int, gap: int, skip: int, adds: int):
    ub = in_ub(asc.int16)
    asc.data_copy(ub, in_gm(x), count=1024)
    barrier()
    if adds != 0:
        asc.set_atomic_add(asc.int16)
    asc.data_copy_pad(in_gm(y)[1], ub, asc.DataCopyExtParams(rows, 2 * length, skip, 2 * gap, 0))
    asc.set_atomic_none()
    barrier()


@given(st.integers(0, 5), st.integers(1, 70), st.integers(0, 9), st.integers(0, 2), st.integers(0, 3), st.booleans())
def test_padded_copies_match_a_plain_loop(rows, length, gap, skip, left, adds):
    x, image, y = np.arange(100, 1124, dtype=np.int16), np.empty(1024, np.int16), np.ones(1024, np.int16)
    expected_image, expected_y = np.zeros_like(image), y.copy()
    for row in range(rows):
        in_x, width = slice(1 + row * (length + gap), 1 + row * (length + gap) + length), -(-(left + length) // 16) * 16
        start = row * (width + 16 * skip)
        expected_image[start : start + width] = 7 if left else -1  # all bits set is the poison
        expected_image[start + left :][:length] = x[in_x]
        expected_y[in_x] = x[row * (-(-length // 16) + skip) * 16 :][:length] + adds
    run(load_rows, x=x, image=image, rows=rows, length=length, gap=gap, skip=skip, left=left)
    run(store_rows, x=x, y=y, rows=rows, length=length, gap=gap, skip=skip, adds=int(adds))
    np.testing.assert_array_equal(image, expected_image)
    np.testing.assert_array_equal(y, expected_y)


@vector_kernel
def with_pointers(x: asc.GlobalAddress, y: asc.GlobalAddress, n: int, wide: int, f: float, body: asc.ConstExpr):
    body(x, y, n, wide, f)
    barrier()


def result(body, x=None, n=0, wide=0, f=0.0, dtype=np.float32):
    y = np.zeros(32, dtype)
    run(with_pointers, x=y.copy() if x is None else x, y=y, n=n, wide=np.int64(wide), f=f, body=body)
    return y.tolist()


def copy(x, y, n, *_):
    asc.data_copy(in_ub(x.dtype), in_gm(x), count=n)
    barrier()
    asc.data_copy(in_ub(x.dtype, 1024), in_ub(x.dtype), count=n)
    barrier()
    asc.data_copy(in_gm(y), in_ub(x.dtype, 1024), count=n)


def test_a_plain_copy_rounds_down_to_data_blocks_and_stays_within_its_tensor():
    x = np.arange(1, 21, dtype=np.float32)
    assert result(copy, x, n=20)[:20] == [*range(1, 17), 0, 0, 0, 0]
    with fault("overflow: bytes 0 to 96 of x, which has 80"):
        result(copy, x, n=24)


def test_scalars_are_computed_as_c_does():
    def integers(x, y, n, wide, f):
        big = in_gm(x).get_value(1) + wide
        for index, value in enumerate((big // n, big % n, -big // n, -big % n, big.ceildiv(n), f.cast(asc.int32))):
            in_gm(y).set_value(index, value)

    def floats(x, y, n, wide, f):
        in_ub(asc.float32).set_value(9, f / 3.0 + n)
        in_gm(y).set_value(0, in_ub(asc.float32).get_value(9))
        in_gm(y).set_value(1, f.cast(asc.float16))

    big = 2**60 + 2
    expected = [big // 7, big % 7, -(big // 7), -(big % 7), big // 7 + 1, -2]
    assert result(integers, np.array([0, 2]), n=7, wide=2**60, f=-2.75, dtype=np.int64)[:6] == expected
    assert result(floats, n=2, f=0.1)[:2] == [np.float32(0.1) / np.float32(3) + np.float32(2), np.float16(0.1)]


@vector_kernel
def mark(y: asc.GlobalAddress, step: int):
    in_gm(y).set_value(asc.get_block_idx() * step, 1)
    in_gm(y).set_value(asc.get_block_idx() * step + 1, in_gm(y).get_value(asc.get_block_idx() * step) + 1)


def test_two_cores_may_not_set_values_in_one_cache_line():
    run(mark, blocks=2, y=(y := np.zeros(20, np.int32)), step=16)
    assert y.tolist() == [1, 2, *[0] * 14, 1, 2, 0, 0]
    with fault("race in y: .* a whole line of 64 bytes"):
        run(mark, blocks=2, y=y, step=8)


def store_then_get(x, y, n, wide, f):
    asc.data_copy(in_gm(y), in_ub(asc.float32), count=8)
    barrier()
    in_ub(asc.float32).set_value(0, in_gm(y).get_value(n))


def set_then_load(x, y, n, wide, f):
    in_gm(y).set_value(2 * n, f)
    barrier()
    asc.data_copy(in_ub(asc.float32), in_gm(y), count=8)
    barrier()


@pytest.mark.parametrize("body", [store_then_get, set_then_load])
def test_data_that_pass_between_a_copy_and_the_scalar_cache_are_not_vouched_for(body):
    result(body, n=8)
    with pytest.raises(Unsupported, match=rf"scalar unit's cache from {SOURCE_LINE}"):
        result(body, n=1)


class Sizes(Struct):
    small = Field(dtype=asc.int8, default=0)
    large = Field(dtype=asc.int64, default=0)


class Settings(Struct):
    scale = Field(dtype=asc.float32)
    sizes = StructField(Sizes)


@vector_kernel
def from_struct(y: asc.GlobalAddress, settings: Settings):
    in_gm(y).set_value(settings.sizes.large + settings.sizes.small, settings.scale)


def test_a_struct_argument_is_laid_out_as_c_does():
    y = np.zeros(4, np.float32)
    run(from_struct, y=y, settings=Settings(scale=1.5, sizes=Sizes(small=-2, large=5)))
    assert y.tolist() == [0, 0, 0, 1.5]


@vector_kernel
def walk_groups(counts: asc.GlobalAddress, weight: asc.GlobalAddress, groups: int):
    for group in range(groups):
        count, tensor = in_gm(counts).get_value(group).cast(asc.int32), in_gm(weight)
        for _ in range(count):
            asc.data_copy(in_ub(asc.float32), tensor[8], count=8)
            barrier()


def test_timing_follows_counts_in_gm():
    seen = works(walk_groups, counts=np.array([3, 0, 1, 2]), weight=np.zeros(16, np.float32), groups=4)
    assert sum(count for work, count in seen.items() if isinstance(work, Transfer)) == 6
    with fault("overflow: bytes 32 to 40 of counts"):
        works(walk_groups, counts=np.array([3, 0, 1, 2]), weight=np.zeros(16, np.float32), groups=5)


def read_far(index):
    """Element 2^32 + 1 of a tensor that repeats 0 to 6, through `index(pointer, n, wide)`."""

    def body(x, y, n, wide, f):
        in_gm(y).set_value(0, index(x, n, wide).get_value(1))

    y = np.zeros(1, np.int8)
    launch = call(with_pointers, x=y, y=y, n=2**16, wide=np.int64(2**32), f=0.0, body=body)
    launch.arguments[:2] = RepeatingBuffer(np.arange(7, dtype=np.int8), 2**33), Buffer(y)
    execute(launch)
    return y[0]


def test_an_offset_keeps_64_bits_only_as_an_int64_index():
    assert read_far(lambda x, n, wide: in_gm(x)[wide]) == (2**32 + 1) % 7
    assert read_far(lambda x, n, wide: in_gm(x)[n.cast(asc.int64) * n]) == (2**32 + 1) % 7
    for index, reason in (
        (lambda x, n, wide: in_gm(x + wide), "cut to 32 bits"),
        (lambda x, n, wide: in_gm(x)[n + wide], "cut to 32 bits"),
        (lambda x, n, wide: in_gm(x)[n * n], "int32 arithmetic overflows"),
        (lambda x, n, wide: in_gm(x + n * n), "int32 arithmetic overflows"),
        (lambda x, n, wide: in_gm(x)[(n * n).cast(asc.int64)], "int32 arithmetic overflows"),
    ):
        with fault(reason):
            read_far(index)


@vector_kernel
def count_up(n: int):
    reached = n * 0
    while reached < n:
        reached = reached + 2
        barrier()


@vector_kernel
def poll(x: asc.GlobalAddress):
    flag = in_gm(x)
    while flag.get_value(0) == 0:
        barrier()


@vector_kernel
def count_down(n: int):
    for _ in range(n, 0, -1):
        barrier()


def test_a_loop_that_counts_down_is_a_fault():
    with fault("only loops that count up"):
        run(count_down, n=4)


def test_while_loops():
    line = next(number for number, text in enumerate(Path(__file__).read_text().splitlines(), 1) if "while re" in text)
    with pytest.raises(Fault, match=rf"^test_vector_programs\.py:{line}: .*from before the loop"):
        run(count_up, n=4)
    with pytest.raises(Unsupported, match=rf"`while` loop \({SOURCE_LINE}"):
        run(poll, x=np.ones(1, np.int32))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x, y, n, wide, f: in_gm(y).set_value(0, n * f), r"cuts the float 0\.5"),
        (lambda x, y, n, wide, f: in_gm(y).set_value(0, 1.0 / n), "integer division"),
        (lambda x, y, n, wide, f: in_gm(y).set_value(0, n << -n), "shifts by -4 bits"),
    ],
)
def test_silent_miscompiles(body, reason):
    with fault(reason):
        result(body, n=4, f=0.5)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (lambda *_: asc.scatter(*[in_ub(asc.uint32)] * 3, 0, 8), "run scatter in `body"),
        (lambda *_: asc.exp(*[in_ub(asc.half)] * 2, 8, 1, asc.UnaryRepeatParams(), is_set_mask=False), "is_set_mask"),
        (lambda *_: asc.reduce_max(*[in_ub(asc.half)] * 3, count=8, cal_index=True), "run reduce_max in"),
        (lambda *_: asc.inline("AscendC::Erf($0, $0)", [in_ub(asc.half)]), "AscendC::Erf"),
        (lambda *_: asc.duplicate(asc.LocalTensor(asc.half, asc.TPosition.A1, 0, 16), 0, 8), "duplicate between L1"),
        (lambda *_: asc.TQue(asc.TPosition.A1, 1).alloc_tensor(asc.half).set_value(0, 1), r"run `body\(a, b, c\)`"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name_and_line(body, name):
    with pytest.raises(Unsupported, match=rf"{name}.*\(\w+\.py:\d+"):
        after(body)


@vector_kernel
def double_through_queues(x: asc.GlobalAddress, y: asc.GlobalAddress, pieces: int, buffers: int):
    pipe, factor = asc.TPipe(), asc.TBuf(asc.TPosition.VECCALC)
    inputs, outputs = asc.TQue(asc.TPosition.VECIN, 1), asc.TQue(asc.TPosition.VECOUT, 1)
    pipe.init_buffer(que=inputs, num=buffers, len=256)
    pipe.init_buffer(factor, 250)
    pipe.init_buffer(que=outputs, num=buffers, len=256)
    two = factor.get(asc.float32)
    asc.duplicate(two, 2, count=64)
    asc.pipe_barrier(asc.PipeID.PIPE_V)
    for piece in range(pieces):
        loaded = inputs.alloc_tensor(asc.float32)
        asc.data_copy(loaded, in_gm(x)[64 * piece], count=64)
        inputs.enque(loaded)
        source, product = inputs.deque(asc.float32), outputs.alloc_tensor(asc.float32)
        asc.mul(product, source, two, count=64)
        outputs.enque(product)
        inputs.free_tensor(source)
        stored = outputs.deque(asc.float32)
        asc.data_copy(in_gm(y)[64 * piece], stored, count=64)
        outputs.free_tensor(stored)


@asc.jit(kernel_type=KernelType.AIV_ONLY)
def double_automatically(x: asc.GlobalAddress, y: asc.GlobalAddress, pieces: int, buffers: int):
    for piece in range(pieces):
        source, product = asc.LocalTensorAuto(asc.float32, 64), asc.LocalTensorAuto(asc.float32, 64)
        asc.data_copy(source, in_gm(x)[64 * piece], count=64)
        asc.muls(product, source, 2.0, count=64)
        asc.data_copy(in_gm(y)[64 * piece], product, count=64)


@pytest.mark.parametrize(
    ("kernel", "buffers"), [(double_through_queues, 1), (double_through_queues, 2), (double_automatically, 1)]
)
def test_queues_order_the_pipes(kernel, buffers):
    x, y = np.arange(320, dtype=np.float32), np.zeros(320, np.float32)
    run(kernel, x=x, y=y, pieces=5, buffers=buffers)
    np.testing.assert_array_equal(y, 2 * x)
    seen = works(kernel, x=x, y=y, pieces=5, buffers=buffers)
    assert sum(count for work, count in seen.items() if isinstance(work, Transfer)) == 10
    assert sum(count for work, count in seen.items() if isinstance(work, Compute)) >= 5


@pytest.mark.parametrize(
    ("deleted", "buffers", "reason"),
    [
        ("enque_tensor", 2, "finds the queue empty"),
        ("free_tensor", 2, "deadlock: alloc_tensor"),
        ("init_queue", 2, "no init_buffer"),
        ("pipe_barrier pipe_v", 2, "race in UB"),
        ("nothing", 400, "overflow: the buffers take 205056 bytes"),
    ],
)
def test_a_misused_queue(deleted, buffers, reason):
    x = np.zeros(320, np.float32)
    with fault(reason):
        without = lambda text: re.sub(f".*{deleted}.*", "", text)  # noqa: E731
        run(double_through_queues, edit=without, x=x, y=x.copy(), pieces=5, buffers=buffers)


@vector_kernel
def overlapping_pieces(x: asc.GlobalAddress, y: asc.GlobalAddress, step: int):
    asc.data_copy(in_ub(asc.float32), in_gm(x)[asc.get_block_idx() * step], count=16)
    barrier()
    asc.data_copy(in_gm(y)[asc.get_block_idx() * 12], in_ub(asc.float32), count=16)
    barrier()


def test_two_cores_may_store_over_each_other_only_with_the_same_bytes():
    x, y = np.arange(1, 30, dtype=np.float32), np.zeros(28, np.float32)
    run(overlapping_pieces, blocks=2, x=x, y=y, step=12)
    np.testing.assert_array_equal(y, x[:28])
    with fault("race in y"):
        run(overlapping_pieces, blocks=2, x=x, y=y, step=13)


@vector_kernel
def two_loads(x: asc.GlobalAddress, second_id: int, answers: int):
    for turn in range(2):
        asc.data_copy(in_ub(asc.float32, turn * 256), in_gm(x), count=64)
        asc.set_flag(asc.HardEvent.MTE2_V, turn * second_id)
        asc.wait_flag(asc.HardEvent.MTE2_V, turn * second_id)
        if answers == 1:
            asc.set_flag(asc.HardEvent.V_MTE2, 0)
            asc.wait_flag(asc.HardEvent.V_MTE2, 0)
    barrier()


@pytest.mark.parametrize("search", [execute, lambda launch: HazardScan(launch, ())], ids=["run", "proof"])
def test_a_flag_is_set_again_only_once_its_wait_is_over(search):
    x = np.zeros(64, np.float32)
    search(call(two_loads, x=x, second_id=1, answers=0))
    search(call(two_loads, x=x, second_id=0, answers=1))
    with fault("flag MTE2_V 0 may be set again before vector has waited for it"):
        search(call(two_loads, x=x, second_id=0, answers=0))


@pytest.mark.parametrize("length", [0, -8, 12])
def test_a_local_tensor_is_whole_data_blocks(length):
    def body(a, *_):
        asc.duplicate(asc.LocalTensor(asc.float32, asc.TPosition.VECCALC, 0, a), 1, 8)

    with fault(f"a local tensor has {4 * length} bytes"):
        after(body, a=length)
