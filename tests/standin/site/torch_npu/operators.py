"""torch_npu's own matmuls. They take only the types that its manual lists for the 910B."""

import torch
from torch import bfloat16, float16, float32, int8, int32, int64

from tests.standin import device as board
from tests.standin import experts, rules
from torch_npu.tensors import is_nz, on_device, on_host

# The output's type, the scale's, and the token scale's.
QUANT_TYPES = {
    *((float16, scale, None) for scale in (int64, float32)),
    *((bfloat16, scale, token) for scale in (float32, bfloat16) for token in (float32, None)),
    *((int32, scale, None) for scale in (float32, bfloat16)),
    (float16, float32, float32),
}
GROUPED_TYPES = {
    *(
        (output, scale, token)
        for output, scale in [(bfloat16, bfloat16), (float16, float32)]
        for token in (float32, None)
    ),
    (int32, None, None),
}
GROUPED_BIAS = {int8: int32, float16: float16, bfloat16: float32, float32: float32}


def npu_quant_matmul(x1, x2, scale, *, offset=None, pertoken_scale=None, bias=None, output_dtype=None):
    if x2.dtype is int32:
        rules.check_w4a8_matmul(x1, x2, scale, pertoken_scale, offset)
        raise NotImplementedError("the stand-in checks a W4A8 call, but does not compute it")
    rules.check_quant_matmul(x1, x2, is_nz(x2))
    assert (x1.dtype, x2.dtype) == (int8, int8) and scale.shape in ((1,), x2.shape[1:])
    assert (output_dtype, scale.dtype, _dtype(pertoken_scale)) in QUANT_TYPES and _dtype(bias) in (int32, None)
    inputs = x1, x2, bias, None if output_dtype is int32 else scale, pertoken_scale
    return _as_task(_product(*(None if each is None else on_host(each) for each in inputs)).to(output_dtype))


def npu_grouped_matmul(
    x, weight, *, group_list, split_item, group_type, output_dtype,
    bias=(None,), scale=(None,), per_token_scale=(None,), group_list_type=0,
):  # fmt: skip
    """Only as MoE layers call it: one x, one stack of weights and one output."""
    rules.check_grouped_matmul(x[0], weight[0], is_nz(weight[0]))
    x, weight, bias, scale, token = (
        None if one is None else on_host(one) for [one] in (x, weight, bias, scale, per_token_scale)
    )
    assert split_item in (2, 3) and group_type == 0 and group_list.dtype is int64
    if weight.dtype is int32:
        rules.check_w4a8_experts(weight, scale, bias, token)
        assert group_list_type == 1 and scale.dim() == 3 and output_dtype in (float16, bfloat16)
        y = experts.dequantised(x, weight, scale, token, on_host(group_list).cumsum(0), bias, float16)
        return [_as_task(y.to(output_dtype))]
    assert x.dtype is weight.dtype
    assert _dtype(bias) in (GROUPED_BIAS[x.dtype], None)
    assert (output_dtype, _dtype(scale), _dtype(token)) in (
        GROUPED_TYPES if x.dtype is int8 else [(x.dtype, None, None)]
    )
    ends = (on_host(group_list).cumsum(0) if group_list_type else on_host(group_list)).tolist()
    y = torch.zeros(len(x), weight.shape[2], dtype=output_dtype)
    for expert, rows in enumerate(map(slice, [0, *ends], ends)):
        parts = (x, rows), (weight, expert), (bias, expert), (scale, expert), (token, rows)
        y[rows] = _product(*(None if each is None else each[index] for each, index in parts))
    return [_as_task(y)]


def npu_grouped_matmul_swiglu_quant(x, weight, group_list, weight_scale, x_scale):
    return (*_swiglu(x, weight, weight_scale, x_scale, on_host(group_list)), None)


def npu_grouped_matmul_swiglu_quant_v2(
    x, weight, weight_scale, x_scale, group_list, *, weight_assist_matrix=(None,), group_list_type=0
):
    totals = on_host(group_list).cumsum(0) if group_list_type else on_host(group_list)
    return _swiglu(x, *weight, *weight_scale, x_scale, totals, *weight_assist_matrix)


def _swiglu(x, weight, scale, token_scale, totals, assist=None):
    rules.check_swiglu(x, weight, is_nz(weight), scale, token_scale, assist)
    inputs = (None if each is None else on_host(each) for each in (x, weight, scale, token_scale, totals, assist))
    y, y_scale = experts.swiglu_quant(experts.dequantised(*inputs, float16))
    return _as_task(y), on_device(y_scale)


def _product(x, weight, bias, scale, token_scale):
    y = x.double() @ weight.double() + (0 if bias is None else bias)
    if scale is not None:
        y *= scale.int().view(float32) if scale.dtype is int64 else scale
    return y if token_scale is None else y * token_scale[:, None]


def _as_task(y):
    board.run_vendor_matmul(y.view(torch.uint8).numpy().reshape(-1))
    return on_device(y)


def _dtype(tensor):
    return getattr(tensor, "dtype", None)
