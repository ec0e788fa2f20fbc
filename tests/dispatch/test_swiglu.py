"""`grouped_swiglu`, int4 in NZ and fp32 output: what sets them apart from the other variants."""

from dataclasses import replace

import pytest
import torch

import ascmm
from tests.dispatch.calls import VARIANTS, Call


@pytest.mark.parametrize("variant", ["swiglu w8a8", "swiglu w4a8"])
@pytest.mark.parametrize("has_table", [True, False])
def test_a_limit_running_totals_and_a_row_of_zeros(variant, has_table, empty_table):
    call = Call(VARIANTS[variant], counts=torch.tensor([4, 0, 3]))
    call.plain["x"][2] = 0

    y, y_scale = call(empty_table if has_table else None, counts=torch.tensor([4, 4, 7]), cumulative=True, limit=2)

    call.assert_right((y, y_scale), limit=2)
    assert not y[2].any() and y_scale[2] == 0 and ascmm.stats().default == has_table


def test_a_compiled_call_keeps_its_limit(empty_table):
    call = Call.of("swiglu w4a8")
    compiled = torch.compile(lambda: call(empty_table, limit=1.5), fullgraph=True, backend="aot_eager")
    call.assert_right(compiled(), limit=1.5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"weight": torch.ones(3, 41, 70, dtype=torch.int8), "scale": 1.0}, r"weight is \[E, 2I, K\]"),
        ({"weight": torch.ones(40, 70, dtype=torch.int8)}, "weight"),
        ({"x": torch.ones(9, 70)}, "x and weight"),
        ({"scale": None}, "needs a scale"),
        ({"scale": torch.ones(3, 20)}, "scale has one value per output"),
        ({"token_scale": None}, "needs a token_scale"),
        ({"token_scale": torch.ones(8)}, "token_scale has one value"),
        ({"counts": torch.ones(3)}, "counts is int64"),
        *(({"limit": limit}, "limit is") for limit in (0, -1.0, float("nan"), "7", True)),
    ],
)
def test_a_bad_argument_is_named(changes, cause, empty_table):
    with pytest.raises(ascmm.InputError, match=cause):
        Call.of("swiglu w8a8")(empty_table, **changes)


@pytest.mark.parametrize("layout", ["nk", "kn", "kn_nz"])
def test_int4_experts_unpack_to_what_was_packed(layout):
    weight = torch.randint(-8, 8, (3, 67, 19), dtype=torch.int8)
    assert torch.equal(ascmm.pack_int4(weight, layout).unpack(), weight)


def test_a_single_int4_weight_in_nz_is_unpacked_in_strips(empty_table, monkeypatch):
    monkeypatch.setattr("ascmm.runtime.operands.PIECE_ELEMENTS", 100)
    call = Call(replace(VARIANTS["w4a8"], n=150, layout="kn_nz"))
    for table in None, empty_table:
        call.assert_right(call(table))
    assert ascmm.stats().last.problem == call.problem


@pytest.mark.parametrize("has_table", [True, False])
def test_fp32_output_is_not_rounded_and_has_a_gradient(has_table, empty_table):
    x, weight = torch.tensor([[256.0, 1.0]]).bfloat16().requires_grad_(), torch.ones(3, 2).bfloat16()

    y = ascmm.linear(x, weight, table=empty_table if has_table else None, out_dtype=torch.float32)
    y.sum().backward()

    assert y.tolist() == [[257.0] * 3] and x.grad.tolist() == [[3.0, 3.0]]
    with pytest.raises(ascmm.InputError, match="out_dtype is"):
        ascmm.linear(x, weight, out_dtype=torch.float16)


def test_both_are_recorded(tmp_path):
    calls = Call.of("swiglu w4a8"), Call.of("fp32 output")
    with ascmm.record(path := tmp_path / "shapes.csv"):
        for call in calls:
            call(None)
    assert {each.problem for each in ascmm.read_shapes(path)} == {call.problem for call in calls}
