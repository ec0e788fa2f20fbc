"""The quantised, grouped and batched calls against double precision, by our kernels and by the fallback."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import ascmm
from tests.dispatch.calls import VARIANTS, Call, counts_for
from tests.dispatch.samples import winner

EACH_VARIANT = pytest.mark.parametrize("variant", VARIANTS)


@pytest.fixture(scope="module")
def device_table(table_of):
    """CPU tensors fall back beside it."""
    return table_of(winner((1, 16, 16), backend="npu"))


@EACH_VARIANT
@settings(max_examples=8)
@given(sizes=st.tuples(st.integers(1, 20), st.integers(1, 40), st.integers(1, 70)))
def test_the_fallback_is_right_at_any_size(device_table, variant, sizes):
    ascmm.reset_stats()
    call = Call.of(variant, sizes)
    call.assert_right(call(device_table))
    assert sum(ascmm.stats().fallbacks.values()) == 1


@EACH_VARIANT
def test_a_call_is_recorded_and_logged_as_its_problem(tmp_path, device_table, variant):
    call = Call.of(variant)
    with ascmm.record(tmp_path / "calls.csv") as counts:
        call(device_table)
    assert counts == {call.problem: 1}


@pytest.mark.parametrize("variant", ["w8a8 dynamic", "w4a8", "grouped w8a8", "batched"])
def test_it_compiles_to_one_op(device_table, variant):
    call = Call.of(variant)
    compiled = torch.compile(call.function, fullgraph=True, backend="aot_eager")
    call.assert_right(compiled(**call.arguments, table=device_table))
    assert sum(ascmm.stats().fallbacks.values()) == 1


@pytest.mark.parametrize(
    "scale_as", [torch.Tensor.bfloat16, torch.Tensor.half, ascmm.pack_scale, lambda s: ascmm.pack_scale(s) | 1 << 46]
)
@pytest.mark.parametrize("variant", ["w8a8 static", "w8a8 dynamic", "w4a8", "grouped w8a8"])
def test_a_scale_is_of_any_float_type_or_packed(empty_table, variant, scale_as):
    call = Call.of(variant)
    assert torch.equal(call(empty_table, scale=scale_as(call.arguments["scale"])), call(empty_table))


@pytest.mark.parametrize("counts", [[0, 9, 0], [2, 0, 3], [0, 0, 0]])
@pytest.mark.parametrize("variant", ["grouped", "grouped w8a8"])
def test_counts_may_be_totals_and_leave_rows_over(empty_table, device_table, variant, counts):
    call = Call.of(variant, counts=torch.tensor(counts))
    for table in (empty_table, device_table):
        call.assert_right(call(table))
        call.assert_right(call(table, counts=call.arguments["counts"].cumsum(0), cumulative=True))


def test_experts_take_a_bias_in_fp32_as_servers_pass_it(empty_table, device_table):
    call = Call.of("grouped")
    for table in (empty_table, device_table):
        call.assert_right(call(table, bias=call.arguments["bias"].float()))


def test_one_expert_is_a_plain_matmul(empty_table):
    call = Call(ascmm.Problem(9, 40, 70, "bf16", bias=True))
    x, weight, bias = call.arguments.values()
    call.assert_right(ascmm.grouped_linear(x, weight[None], counts_for(9, 1), bias[None], empty_table))
    assert ascmm.stats().last.problem == call.problem


VIEWS = {
    "contiguous": lambda each: each,
    "by columns": lambda each: each.mT.contiguous().mT,
    "heads inside": lambda each: each.transpose(0, 1).contiguous().transpose(0, 1),
    "sliced": lambda each: torch.cat([each, each], -1)[..., 3 : 3 + each.shape[-1]],
    "stepped": lambda each: each.repeat_interleave(2, -1)[..., ::2],
    "shared": lambda each: each[:1].expand(each.shape),
}


@settings(max_examples=12)
@given(views=st.tuples(*[st.sampled_from(list(VIEWS))] * 2), batch=st.sampled_from([3, 1]), m=st.sampled_from([5, 1]))
def test_bmm_takes_any_view(empty_table, views, batch, m):
    torch.manual_seed(0)
    a, b = VIEWS[views[0]](torch.randn(batch, m, 24).half()), VIEWS[views[1]](torch.randn(batch, 24, 20).half())
    torch.testing.assert_close(ascmm.bmm(a, b, empty_table), (a.double() @ b.double()).half())


def test_a_warm_call_notices_what_has_changed_around_it(empty_table):
    x, weight = torch.randn(4, 32), torch.nn.Parameter(torch.randn(16, 32))

    def call():
        with torch.no_grad():
            ascmm.linear(x, weight, table=empty_table)
        return ascmm.linear(x, weight, table=empty_table)

    assert call().requires_grad
    weight.requires_grad_(False)
    assert not call().requires_grad
    with torch.autocast("cpu"):
        assert call().dtype is torch.bfloat16
    with FlopCounterMode(display=False, custom_mapping={torch.ops.ascmm.linear: lambda *_, **__: 1}) as counter:
        call()
    assert counter.get_total_flops() == 2
    with forward_ad.dual_level():
        y = ascmm.linear(forward_ad.make_dual(x, x), weight, table=empty_table)
        torch.testing.assert_close(*forward_ad.unpack_dual(y))
    weight.data = weight.data.t().contiguous().t()
    torch.testing.assert_close(call(), x @ weight.T)
    weight.requires_grad_()
    assert call().requires_grad


def test_bmm_has_gradients(device_table):
    a, b = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 4, 5, requires_grad=True)
    ours, torchs = (torch.autograd.grad(y.square().sum(), (a, b)) for y in (ascmm.bmm(a, b, device_table), a @ b))
    torch.testing.assert_close(ours, torchs)


@pytest.mark.parametrize(
    ("variant", "name", "spoil", "cause"),
    [
        ("w8a8 dynamic", "token_scale", lambda each: each[1:], "token_scale has one value per row"),
        ("w8a8 dynamic", "token_scale", torch.Tensor.int, "token_scale is floating-point"),
        ("w8a8 dynamic", "token_scale", lambda each: each.to("meta"), "token_scale on meta"),
        ("w8a8 dynamic", "scale", lambda each: None, "token_scale needs a scale"),
        ("w8a8 dynamic", "scale", lambda each: each[1:], "scale has one value per output"),
        ("w8a8 dynamic", "out_dtype", lambda each: torch.float32, "out_dtype is torch.float16 or"),
        ("w8a8 dynamic", "out_dtype", lambda each: "bf16", "out_dtype is torch.float16 or"),
        ("w4a8", "scale", lambda each: None, "W4A8 needs a scale"),
        ("grouped", "counts", torch.Tensor.int, r"counts is int64 of \[3\]"),
        ("grouped", "counts", lambda each: each[1:], r"counts is int64 of \[3\]"),
        ("grouped", "counts", torch.Tensor.tolist, "counts is a tensor"),
        ("grouped", "counts", lambda each: each.to("meta"), "counts on meta"),
        ("grouped", "weight", lambda each: each.mT, r"weight \[E, N, K\]"),
        ("grouped", "weight", torch.Tensor.half, "x and weight are .*; not bf16 and fp16"),
        ("grouped", "bias", lambda each: each[0], "bias has one value per output"),
        ("grouped w8a8", "scale", lambda each: each[0], "scale has one value per output"),
        ("batched", "b", lambda each: each[1:], r"b \[B, K, N\]"),
        ("batched", "b", torch.Tensor.float, "a and b have the same type"),
        ("batched", "b", lambda each: each.to("meta"), "b on meta"),
    ],
)
def test_an_error_names_the_argument_even_after_a_good_call(device_table, variant, name, spoil, cause):
    call = Call.of(variant)
    call(device_table)
    with pytest.raises(ascmm.InputError, match=cause):
        call(device_table, **{name: spoil(call.arguments[name])})


@pytest.mark.parametrize(
    ("pack", "cause"),
    [
        (lambda weight: ascmm.pack_int4(weight * 8), "from -8 to 7, not 8"),
        (lambda weight: ascmm.pack_int4(weight * -9), "from -8 to 7, not -9"),
        (lambda weight: ascmm.pack_int4(weight.half()), "weight of int8"),
        (lambda weight: ascmm.pack_int4(weight, "nz"), "layout is nk, kn or kn_nz"),
        (lambda weight: ascmm.pack(weight, "kn"), "layout is nz or kn_nz"),
        (lambda weight: ascmm.pack(weight.float(), "kn_nz"), "weight of fp16, bf16, int8"),
    ],
)
def test_what_cannot_be_packed_is_refused(pack, cause):
    with pytest.raises(ascmm.InputError, match=cause):
        pack(torch.ones(4, 4, dtype=torch.int8))


def test_even_int4_values_are_the_low_halves_of_bytes():
    weight = torch.tensor([[1, -2, 7], [-8, 3, 0]], dtype=torch.int8)
    assert ascmm.pack_int4(weight).blocks.view(torch.uint8).tolist() == [[0xE1, 0x07], [0x38, 0x00]]
    assert ascmm.pack_int4(weight, "kn").blocks.view(torch.uint8).tolist() == [[0x81], [0x3E], [0x07]]
