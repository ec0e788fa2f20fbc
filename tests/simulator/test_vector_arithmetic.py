"""What the vector unit computes, against the manual's definitions written as plain loops."""

import asc
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.simulator.vector_kernels import (
    after,
    barrier,
    fault,
    in_gm,
    in_ub,
    run,
    vector_kernel,
)

X, Y = 4096, 8192  # where `after` puts its arrays
RANDOM = np.random.default_rng(0)


@vector_kernel
def strided_subtraction(
    image: asc.GlobalAddress, mask: int, low: int, high: int, repeats: int,
    dst_blk: int, a_blk: int, b_blk: int, dst_rep: int, a_rep: int, b_rep: int, by_bits: asc.ConstExpr[bool],
):  # fmt: skip
    memory, ub, third = in_gm(image), in_ub(image.dtype), 8192 // image.dtype.sizeof()
    asc.data_copy(ub, memory, count=3 * third)
    barrier()
    strides = asc.BinaryRepeatParams(dst_blk, a_blk, b_blk, dst_rep, a_rep, b_rep)
    if by_bits:
        asc.sub(ub, ub[third], ub[2 * third], mask=[low, high], repeat_times=repeats, repeat_params=strides)
    else:
        asc.sub(ub, ub[third], ub[2 * third], mask=mask, repeat_times=repeats, repeat_params=strides)
    barrier()
    asc.data_copy(memory, ub, count=3 * third)
    barrier()


@given(
    dtype=st.sampled_from([np.int16, np.float32]),
    by_bits=st.booleans(),
    mask=st.integers(0, 128),
    bits=st.binary(min_size=16, max_size=16),
    repeats=st.integers(0, 6),
    block_strides=st.tuples(st.integers(1, 4), st.integers(0, 4), st.integers(0, 4)),
    repeat_strides=st.tuples(*[st.integers(0, 40)] * 3),
)
def test_masks_repeats_and_strides_match_a_plain_loop(
    dtype, by_bits, mask, bits, repeats, block_strides, repeat_strides
):
    per_block = 32 // dtype().itemsize
    image = np.random.default_rng(1).integers(-1000, 1000, (3, 256 * per_block)).astype(dtype)
    mask, expected = min(mask, 8 * per_block), image.copy()
    for repeat in range(repeats):
        for lane in range(8 * per_block):
            if bits[lane // 8] >> lane % 8 & 1 if by_bits else lane < mask:
                to, a, b = (
                    (repeat * repeat_stride + lane // per_block * block_stride) * per_block + lane % per_block
                    for block_stride, repeat_stride in zip(block_strides, repeat_strides, strict=True)
                )
                expected[0, to] = image[1, a] - image[2, b]
    names = ("dst_blk", "a_blk", "b_blk", "dst_rep", "a_rep", "b_rep")
    strides = dict(zip(names, block_strides + repeat_strides, strict=True))
    low, high = np.frombuffer(bits, np.uint64)
    run(strided_subtraction, image=image, mask=mask, low=low, high=high, repeats=repeats, by_bits=by_bits, **strides)
    np.testing.assert_array_equal(image, expected)


@pytest.mark.parametrize(
    ("name", "takes", "dtype", "formula"),
    [
        ("add", "xy", "float16", lambda x, y: x + y),
        ("mul", "xy", "int32", lambda x, y: x * y),
        ("div", "xy", "float32", lambda x, y: x / y),
        ("max", "xy", "int16", max),
        ("min", "xy", "float32", min),
        ("bitwise_and", "xy", "int16", lambda x, y: x & y),
        ("bitwise_or", "xy", "int16", lambda x, y: x | y),
        ("add_relu", "xy", "float32", lambda x, y: max(x + y, 0)),
        ("sub_relu", "xy", "float32", lambda x, y: max(x - y, 0)),
        ("mul_add_dst", "xy", "float32", lambda x, y: x * y + 5),
        ("fused_mul_add", "xy", "float32", lambda x, y: x * 5 + y),
        ("fused_mul_add_relu", "xy", "float32", lambda x, y: max(x * 5 + y, 0)),
        ("adds", "x3", "int16", lambda x, y: x + 3),
        ("muls", "x3", "float16", lambda x, y: x * 3),
        ("maxs", "x3", "int32", lambda x, y: max(x, 3)),
        ("mins", "x3", "float32", lambda x, y: min(x, 3)),
        ("leaky_relu", "x3", "float32", lambda x, y: x if x > 0 else 3 * x),
        ("shift_left", "x3", "int32", lambda x, y: x * 8),
        ("shift_right", "x3", "int16", lambda x, y: x // 8),
        ("axpy", "x3", "float32", lambda x, y: 3 * x + 5),
        ("abs", "x", "float16", lambda x, y: abs(x)),
        ("relu", "x", "int32", lambda x, y: max(x, 0)),
        ("bitwise_not", "x", "int16", lambda x, y: -x - 1),
        ("exp", "x", "float32", lambda x, y: np.e**x),
        ("ln", "y", "float32", lambda x, y: np.log2(y) / np.log2(np.e)),
        ("sqrt", "y", "float32", lambda x, y: y**0.5),
        ("rsqrt", "y", "float32", lambda x, y: y**-0.5),
        ("reciprocal", "y", "float32", lambda x, y: 1 / y),
    ],
)
def test_each_operation_on_a_ragged_count(name, takes, dtype, formula):
    def body(count, *_):
        kind = getattr(asc, dtype)
        operands = {"x": in_ub(kind, X), "y": in_ub(kind, Y), "3": 3}
        asc.duplicate(in_ub(kind), 5, count=160)
        asc.pipe_barrier(asc.PipeID.PIPE_V)
        getattr(asc, name)(in_ub(kind), *(operands[each] for each in takes), count=count)

    x, y = RANDOM.integers(-20, 20, 150).astype(dtype), RANDOM.integers(1, 20, 150).astype(dtype)
    expected = [formula(*pair) for pair in zip(x.tolist(), y.tolist(), strict=True)] + [5] * 10
    np.testing.assert_allclose(after(body, x, y, a=150).view(dtype)[:160], expected, rtol=1e-5)


def square_into(target, source, count):
    asc.mul(in_ub(asc.float32, target), in_ub(asc.float32, source), in_ub(asc.float32, source), count=count)


def test_a_source_coincides_with_the_destination_or_is_apart_from_it():
    x = np.arange(256, dtype=np.float32)
    np.testing.assert_array_equal(after(square_into, x, a=X, b=X, c=200)[X:].view(np.float32)[:200], x[:200] ** 2)
    with fault("partly covers its destination"):
        after(square_into, x, a=X + 32, b=X, c=200)
    with fault("reads what an earlier one writes"):
        after(square_into, x, a=X + 256, b=X, c=200)


def test_only_the_second_source_may_accumulate_over_repeats():
    def total(second):
        def body(*_):
            sums, rows = in_ub(asc.float32), in_ub(asc.float32, X)
            sources, strides = ((rows, sums), (8, 0)) if second else ((sums, rows), (0, 8))
            asc.add(sums, *sources, mask=64, repeat_times=4, repeat_params=asc.BinaryRepeatParams(1, 1, 1, 0, *strides))

        return after(body, x).view(np.float32)[:64]

    x = RANDOM.integers(0, 100, (4, 64)).astype(np.float32)
    np.testing.assert_array_equal(total(second=True), x.sum(axis=0))
    with fault("reads what an earlier one writes"):
        total(second=False)


def test_dependent_operations_need_a_barrier_even_in_place():
    with fault("race in UB"):
        after(lambda *_: (square_into(X, X, 64), square_into(X, X, 64)))


def cast(values, source, target, mode):
    def body(count, *_):
        asc.cast(in_ub(getattr(asc, target)), in_ub(getattr(asc, source), X), asc.RoundMode[f"CAST_{mode}"], count)

    return after(body, np.array(values, source), a=len(values)).view(target)[: len(values)].tolist()


@pytest.mark.parametrize(
    ("mode", "whole", "halves"),
    [
        ("RINT", [2, 4, -2, 1, -2], [2048, 2052, -2048, 2050]),
        ("FLOOR", [2, 3, -3, 1, -2], [2048, 2050, -2050, 2050]),
        ("CEIL", [3, 4, -2, 2, -1], [2050, 2052, -2048, 2052]),
        ("ROUND", [3, 4, -3, 1, -2], [2050, 2052, -2050, 2050]),
        ("TRUNC", [2, 3, -2, 1, -1], [2048, 2050, -2048, 2050]),
        ("ODD", None, [2050, 2050, -2050, 2050]),
    ],
)
def test_rounding(mode, whole, halves):
    assert cast([2049, 2051, -2049, 2050.5], "float32", "float16", mode) == halves  # fp16 has only even numbers here
    for target in ("int32", "float32") if whole else ():
        assert cast([2.5, 3.5, -2.5, 1.25, -1.75], "float32", target, mode) == whole


def test_casts_to_integers_saturate():
    assert cast([300, -300, np.inf, np.nan, 126.5], "float16", "int8", "NONE") == [127, -128, 127, 0, 126]
    assert cast([1e19, -1e19], "float32", "int64", "RINT") == [2**63 - 1, -(2**63)]
    assert cast([70000, -5], "int32", "int16", "NONE") == [32767, -5]


def inline_cast(text, target, source):
    return lambda count, *_: asc.inline(f"AscendC::Cast({text}, $2)", [in_ub(target), in_ub(source, X), count])


TO_BF16 = "$0.ReinterpretCast<bfloat16_t>(), $1, AscendC::RoundMode::CAST_"
FROM_INT4 = inline_cast("$0, $1.ReinterpretCast<AscendC::int4b_t>(), AscendC::RoundMode::CAST_NONE", asc.half, asc.int8)
TO_INT4 = inline_cast("$0.ReinterpretCast<AscendC::int4b_t>(), $1, AscendC::RoundMode::CAST_RINT", asc.int8, asc.half)


def test_the_inline_casts_of_bf16_and_int4():
    x = np.array([257, 259, -1.5], np.float32)
    image = after(inline_cast(TO_BF16 + "RINT", asc.half, asc.float32), x, a=3)
    assert image.view(ml_dtypes.bfloat16)[:4].tolist() == [256, 260, -1.5, 0]
    assert after(FROM_INT4, np.array([0x81, 0x7F], np.uint8), a=4).view(np.float16)[:5].tolist() == [1, -8, -1, 7, 0]
    assert after(TO_INT4, np.array([1, -20, -1, 9], np.float16), a=4)[:3].tolist() == [0x81, 0x7F, 0]


def test_a_cast_counts_the_lanes_of_the_wider_type():
    def body(*_):
        strides = asc.UnaryRepeatParams(1, 1, 8, 4)
        asc.cast(in_ub(asc.float32), in_ub(asc.half, X), asc.RoundMode.CAST_NONE, 60, 2, strides)

    x = np.arange(1, 129, dtype=np.float16).reshape(2, 64)
    np.testing.assert_array_equal(after(body, x).view(np.float32)[:128].reshape(2, 64), x * (np.arange(64) < 60))


def add_as(name):
    """PyAsc refuses some types itself, so this writes the type into the IR."""
    after(lambda *_: asc.add(*[in_ub(asc.int16)] * 3, count=32), edit=lambda text: text.replace("xi16>", f"x{name}>"))


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda: cast([1], "int32", "int8", "NONE"), "no cast from int32 to int8"),
        (lambda: cast([1], "int8", "float32", "NONE"), "no cast from int8 to fp32"),
        (lambda: cast([1], "float32", "int32", "NONE"), "not CAST_NONE"),
        (lambda: cast([1], "float16", "float32", "RINT"), "not CAST_RINT"),
        (lambda: after(inline_cast(TO_BF16 + "NONE", asc.half, asc.float32), a=8), "fp32 to bf16 takes"),
        (lambda: after(inline_cast(TO_BF16 + "RINT", asc.half, asc.half), a=8), "no cast from fp16 to bf16"),
        (lambda: after(FROM_INT4, a=3), "must be even"),
        (lambda: add_as("i8"), "no add of int8"),
        (lambda: add_as("bf16"), "no add of bf16"),
        (lambda: after(lambda *_: asc.cast(in_ub(asc.float32), in_ub(asc.half), asc.RoundMode(0), 8)), "overlap"),
        (lambda: after(square_into, a=16, b=X, c=8), "not a multiple of 32"),
        (lambda: after(square_into, a=192 * 1024 - 32, b=X, c=9), "overflow"),
    ],
)
def test_what_the_chip_lacks_is_a_fault(attempt, reason):
    with fault(reason):
        attempt()


def relu_rows(mask, repeats, stride):
    strides = asc.UnaryRepeatParams(1, 1, 8, stride)
    asc.relu(in_ub(asc.float32, 65536), in_ub(asc.float32), mask=mask, repeat_times=repeats, repeat_params=strides)


def test_a_value_that_a_uint8_field_would_wrap_is_a_fault():
    after(relu_rows, a=64, b=255, c=8)
    after(relu_rows, a=64, b=2, c=255)
    for values, reason in (((64, 256, 8), "times is 256"), ((64, 2, 256), "stride is 256"), ((65, 1, 8), "64 lanes")):
        with fault(reason):
            after(relu_rows, **dict(zip("abc", values, strict=True)))


def test_a_scale_for_each_row_by_broadcast():
    def body(*_):
        spread = in_ub(asc.float32, 12288)
        asc.brcb(spread, in_ub(asc.float32, Y), 2, asc.BrcbRepeatParams(1, 8))
        asc.pipe_barrier(asc.PipeID.PIPE_V)
        asc.mul(in_ub(asc.float32), in_ub(asc.float32, X), spread, 64, 16, asc.BinaryRepeatParams(1, 1, 0, 8, 8, 1))

    x, scale = RANDOM.random((16, 64), np.float32), RANDOM.random((16, 1), np.float32)
    np.testing.assert_array_equal(after(body, x, scale)[:4096].view(np.float32).reshape(16, 64), x * scale)


def gather(count, base, target):
    asc.gather(in_ub(asc.int16, target), in_ub(asc.int16, X), in_ub(asc.uint32, Y), base, count)


def test_gather_takes_offsets_in_bytes():
    def by_repeats(*_):
        asc.gather(in_ub(asc.int16), in_ub(asc.int16, X), in_ub(asc.uint32, Y), 0, 20, 2, 2)

    x, picks = np.arange(1000, dtype=np.int16), RANDOM.integers(0, 900, 256).astype(np.uint32)
    assert after(gather, x, 2 * picks, a=150, b=6).view(np.int16)[:151].tolist() == [*(picks[:150] + 3), 0]
    assert after(by_repeats, x, 2 * picks).view(np.int16)[:52].tolist() == [*picks[:20], *[0] * 12, *picks[128:148]]
    for values, reason in (({"b": 1}, "in bytes"), ({"b": 200_000}, "overflow"), ({"c": X}, "over its source")):
        with fault(reason):
            after(gather, x, 2 * picks, a=150, **values)


def test_transpose_and_copy():
    def body(*_):
        asc.transpose(in_ub(asc.int16, X), in_ub(asc.int16, X))
        asc.pipe_barrier(asc.PipeID.PIPE_V)
        asc.copy(in_ub(asc.int16), in_ub(asc.int16, X), 64, 2, asc.CopyRepeatParams(1, 2, 4, 8))

    x = np.arange(256, dtype=np.int16).reshape(16, 16)
    np.testing.assert_array_equal(after(body, x).view(np.int16)[:128].reshape(8, 16), x.T[::2])


def test_reductions():
    def results(reduction, *arguments, **options):
        def body(*_):
            scratch = [in_ub(asc.float32, Y)] * ("count" in options)
            reduction(in_ub(asc.float32), in_ub(asc.float32, X), *scratch, *arguments, **options)

        return after(body, x)[:X].view(np.float32)

    x = -RANDOM.permutation(192).reshape(3, 64).astype(np.float32) - 1
    part = x[:, :20]
    assert results(asc.whole_reduce_sum, 20, 3, 2, 1, 8)[:6].tolist() == [v for s in part.sum(1) for v in (s, 0)]
    pairs = results(asc.whole_reduce_max, 20, 3, 1, 1, 8)[:6]
    assert (pairs[::2] == part.max(1)).all() and (pairs[1::2].view(np.uint32) == part.argmax(1)).all()
    assert (results(asc.whole_reduce_min, 20, 3, 1, 1, 8, asc.ReduceOrder.ORDER_ONLY_VALUE)[:3] == part.min(1)).all()
    by_block = [[row[:8].max(), row[8:16].max(), row[16:].max(), 0, 0, 0, 0, 0] for row in part]
    assert results(asc.block_reduce_max, 3, 20, 1, 1, 8)[:24].reshape(3, 8).tolist() == by_block
    assert (results(asc.pair_reduce_sum, 3, 64, 1, 1, 8)[:96] == x.reshape(96, 2).sum(1)).all()
    assert results(asc.reduce_sum, count=150)[0] == x.flat[:150].sum()
    assert results(asc.reduce_max, count=150, cal_index=False)[0] == x.flat[:150].max()


def test_a_sum_rounds_as_a_tree_does():
    x = np.array([2048, 0, 1, 1], np.float16)  # one by one, fp16 loses each 1
    image = after(lambda *_: asc.whole_reduce_sum(in_ub(asc.half), in_ub(asc.half, X), 4, 1, 1, 1, 8), x)
    assert image.view(np.float16)[0] == 2050
