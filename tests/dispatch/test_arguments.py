"""No argument is taken for another."""

import numpy as np
import pytest
import torch

import ascmm
from ascmm.runtime.layouts import to_blocks

X, WEIGHT = torch.ones(2, 32, dtype=torch.int8), torch.ones(16, 32, dtype=torch.int8)


def fp32_bits(value):
    return torch.full([16], value).view(torch.int32).long()


@pytest.mark.parametrize("value", [1, 2, -1, -8192, 8192, 65536, 2**24, 2**31 - 1, 2**32, 2**62])
@pytest.mark.parametrize("shape", [(), (1,), (16,)])
def test_an_integer_tensor_is_no_packed_scale(empty_table, value, shape):
    with pytest.raises(ascmm.InputError, match=f"{value} is not one"):
        ascmm.quant_linear(X, WEIGHT, torch.full(shape, value), table=empty_table)


def test_the_op_refuses_one_integer_among_packed_scales(empty_table):
    scale = ascmm.pack_scale(torch.ones(16))
    scale[5] = 3
    with pytest.raises(ascmm.InputError, match="3 is not one"):
        torch.ops.ascmm.quant_linear(X, WEIGHT, None, empty_table.key, scale)


@pytest.mark.parametrize(
    ("scale", "number"),
    [
        (2, 2),
        (np.int64(2), 2),
        (torch.tensor(0), 0),
        (1e-40, 0),
        (ascmm.pack_scale(torch.tensor(2)), 2),
        (ascmm.pack_scale(torch.tensor(-0.5)), -0.5),
        (fp32_bits(0.5) | 1 << 46, 0.5),  # from npu_trans_quant_param
        (fp32_bits(0.0) | 1 << 46, 0),
        (fp32_bits(0.5) | 1 << 46 | 3 << 37, 0.5),
        (fp32_bits(-0.50001), -0.5),  # as checkpoints hold it: not rounded, and with the sign extended
    ],
)
def test_numbers_and_packed_scales_are_accepted(empty_table, scale, number):
    assert ascmm.quant_linear(X, WEIGHT, scale, table=empty_table).unique().tolist() == [32 * number]


def nz(n):
    return {"packing": "nz", "packed_shape": [n, 32]}


BLOCKS = to_blocks(WEIGHT.float())
MISTAKES = {
    "a flag as scale": lambda table: ascmm.quant_linear(X, WEIGHT, True),
    "a table as scale": lambda table: ascmm.quant_linear(X, WEIGHT, table),
    "a table as bias": lambda table: ascmm.quant_linear(X, WEIGHT, 1.0, table),
    "a scale packed twice": lambda table: ascmm.pack_scale(ascmm.pack_scale(torch.ones(4))),
    "a complex scale": lambda table: ascmm.pack_scale(torch.ones(4) * 1j),
    "an array to pack": lambda table: ascmm.pack(np.ones((4, 4))),
    "a number as table": lambda table: ascmm.linear(X.float(), WEIGHT.float(), table=5),
    "table and model swapped": lambda table: ascmm.patch(table, torch.nn.Linear(2, 2)),
    "a path as model": lambda table: ascmm.patch("model.pt", table),
    "a flag as m": lambda table: table.lookup(True, 16, 16),
    "a flag as cores": lambda table: table.lookup(1, 16, 16, True),
    "a layout as bias": lambda table: table.lookup(1, 16, 16, 20, "fp16", "nz"),
    "text as a flag": lambda table: ascmm.load(table.path, allow_stale="false"),
    "a flag as the table's cores": lambda table: ascmm.load(table.path, cores=True),
    "a plain weight as blocks": lambda table: torch.ops.ascmm.linear(X.float(), WEIGHT.float(), **nz(16)),
    "more rows than blocks": lambda table: torch.ops.ascmm.linear(X.float(), BLOCKS, **nz(17)),
    "int8 as blocks": lambda table: torch.ops.ascmm.quant_linear(X, WEIGHT, **nz(16)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_refused(empty_table, mistake):
    ascmm.use(empty_table)
    with pytest.raises(ascmm.InputError):
        MISTAKES[mistake](empty_table)


def test_an_earlier_lookup_does_not_answer_for_other_types(empty_table):
    empty_table.lookup(1, 16, 16)
    with pytest.raises(TypeError):
        empty_table.lookup(1.0, 16, 16)
    with pytest.raises(ascmm.InputError):
        empty_table.lookup(True, 16, 16)


def test_a_gradient_flows_past_a_packed_weight(empty_table):
    x = X.float().requires_grad_()
    ascmm.linear(x, ascmm.pack(WEIGHT.float()), table=empty_table).sum().backward()
    assert torch.equal(x.grad, 16 * X.float()) and ascmm.stats().last.problem.layout == "nz"
