import pytest
import torch

import ascmm
import ascmm.dispatch.ops  # registers the ops
from tests.dispatch.samples import winner


def operands(k=70):
    torch.manual_seed(0)
    x, weight = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((2, 3, k), (40, k)))
    return x, weight, torch.randn(40) / 1000, torch.randint(-9999, 9999, (40,), dtype=torch.int32)


@pytest.fixture(params=["kernel", "torch"])
def runner(request, empty_table, table_of):
    ascmm.use(empty_table if request.param == "kernel" else table_of(winner((1, 16, 16), backend="npu")))
    yield
    assert bool(ascmm.stats().fallbacks) == (request.param == "torch")


@pytest.mark.parametrize("store", [torch.clone, ascmm.pack, lambda weight: weight.t().contiguous().t()])
def test_int32_is_exact_and_fp16_is_scaled(runner, store):
    x, weight, scale, bias = operands()
    sums = x.long() @ weight.long().T
    torch.testing.assert_close(ascmm.quant_linear(x, store(weight)), sums.int())
    torch.testing.assert_close(ascmm.quant_linear(x, store(weight), bias=bias), (sums + bias).int())
    scaled = ascmm.quant_linear(x, store(weight), scale, bias)
    torch.testing.assert_close(scaled, ((sums + bias) * scale).half(), rtol=1.5e-3, atol=1e-4)
    assert torch.equal(ascmm.quant_linear(x, store(weight), ascmm.pack_scale(scale), bias), scaled)


@pytest.mark.parametrize("scale", [2**-9, torch.tensor(2**-9), torch.full([1], 2**-9), torch.full([1, 40], 2**-9)])
def test_a_scale_broadcasts_and_a_float_bias_follows_it(runner, scale):
    x, weight, *_ = operands()
    bias = torch.randn(40)
    expected = (x.long() @ weight.long().T) * 2**-9 + bias
    torch.testing.assert_close(ascmm.quant_linear(x, weight, scale, bias), expected.half(), rtol=2e-3, atol=1e-2)


def test_the_op_itself_checks_its_operands(empty_table):
    x, weight, scale, _ = operands()
    with pytest.raises(ascmm.InputError, match="scale has one value per output"):
        torch.ops.ascmm.quant_linear(x, weight, None, empty_table.key, ascmm.pack_scale(scale[:8]))


def test_sums_past_the_precision_of_fp32_stay_exact(runner):
    x = torch.full((1, 3001), 127, dtype=torch.int8)
    assert ascmm.quant_linear(x, x).item() == 3001 * 127 * 127


def test_empty_inputs(empty_table):
    x, weight, scale, bias = operands()
    assert ascmm.quant_linear(x[:0], weight, scale, table=empty_table).shape == (0, 3, 40)
    assert torch.equal(ascmm.quant_linear(x[0, 0, :0], weight[:, :0], bias=bias, table=empty_table), bias)


def test_it_is_an_op_that_compiles(empty_table):
    ascmm.use(empty_table)
    x, weight, scale, bias = operands()
    compiled = torch.compile(ascmm.quant_linear, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, ascmm.pack(weight), scale, bias), ascmm.quant_linear(x, weight, scale, bias))
    torch.library.opcheck(torch.ops.ascmm.quant_linear, (x, weight, bias))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x, w, s, b: (x.half(), w), "x and weight are int8 and int8, or int8 and int4; not fp16"),
        (lambda x, w, s, b: (x, w.t()), r"\[70, 40\]"),
        (lambda x, w, s, b: (x, w, b), "scale is floating-point"),
        (lambda x, w, s, b: (x, w, s[:, None]), "scale has one value per output"),
        (lambda x, w, s, b: (x, w, None, s), "bias is int32"),
        (lambda x, w, s, b: (x, w.to("meta")), "weight on meta"),
    ],
)
def test_bad_operands_are_named(spoil, cause):
    with pytest.raises(ascmm.InputError, match=cause):
        ascmm.quant_linear(*spoil(*operands()))
