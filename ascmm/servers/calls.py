"""The matmul ops of torch and torch_npu, read as calls of ours.

Each reader takes its op's arguments. It gives the call, or the reason why none of our kernels can stand in for it.
torch does not pass an argument that has the op's default value, so any `others` ask for something that we lack.
A server holds a weight as [K, N], so each reader passes on a transposed view. Nothing is kept from call to call: our
kernels read the server's weights and scales where they lie, so nothing can go stale.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascmm.dispatch import arguments
from ascmm.dispatch.calls import BMM, LINEAR, Options, Tensors, present
from ascmm.errors import InputError
from ascmm.operations.reach import BIAS_CASTS, FLOAT_BIAS, UNSUPPORTED, Detour, transposition
from ascmm.problems import Problem
from ascmm.runtime.layouts import FRACTAL_NZ
from ascmm.runtime.operands import private_format

EXPERTS_APART = "a tensor for each expert"  # as under dynamic load balancing
OUTPUT_DTYPES = {3: torch.int32, 5: torch.float16, 15: torch.bfloat16}  # the ops take torch's number for a type
TOTALS, COUNTS = 0, 1  # what a group list holds
GROUPS_DIVIDE_M, ONE_OUTPUT = 0, (2, 3)  # a grouped matmul's `group_type`, and its `split_item`


class ServerCall(NamedTuple):
    tensors: Tensors
    options: Options
    as_result: Callable[[Any], Any] | None = None  # from our output to the op's
    detour: Detour | None = None

    def problem(self) -> Problem | None:
        """None for types and sizes that no problem has."""
        try:
            return arguments.check(self.tensors, self.options).problem()
        except InputError:
            return None


def matmul(x: Tensor, weight: Tensor) -> ServerCall | str:
    """Every unquantised layer ends here or in `addmm`, whichever class or compiler calls `F.linear` for it."""
    return ServerCall({"x": x, "weight": weight.t()}, LINEAR) if weight.dim() == 2 and x.dim() > 1 else UNSUPPORTED


def addmm(bias: Tensor, x: Tensor, weight: Tensor, **others: Any) -> ServerCall | str:
    if others or weight.dim() != 2:
        return UNSUPPORTED
    return ServerCall({"x": x, "weight": weight.t(), "bias": bias}, LINEAR)


def quant_matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | None = None,
    **others: Any,
) -> ServerCall | str:
    if others or weight.dim() != 2 or output_dtype not in OUTPUT_DTYPES:
        return UNSUPPORTED
    if bias is not None and bias.is_floating_point():
        return FLOAT_BIAS
    out_dtype = OUTPUT_DTYPES[output_dtype]
    used = None if out_dtype is torch.int32 else scale  # int32 sums are not scaled
    tensors = present(x=x, weight=weight.mT, bias=bias, scale=used, token_scale=pertoken_scale)
    return ServerCall(tensors, Options("quant_linear", out_dtype))


def grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    scale: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    group_list: Tensor | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = TOTALS,
    output_dtype: int | None = None,
    **others: Any,
) -> ServerCall | str:
    if len(weight) != 1:
        return EXPERTS_APART
    is_plain = group_type == GROUPS_DIVIDE_M and split_item in ONE_OUTPUT and group_list_type in (TOTALS, COUNTS)
    out_dtype = OUTPUT_DTYPES.get(output_dtype or -1)
    if others or not is_plain or group_list is None or len(x) != 1 or weight[0].dim() != 3:
        return UNSUPPORTED
    if out_dtype is None and (output_dtype is not None or not x[0].is_floating_point()):
        return UNSUPPORTED
    vectors = {"bias": bias, "scale": scale, "token_scale": per_token_scale}
    tensors = {"x": x[0], "weight": weight[0].mT, "counts": group_list}
    tensors |= {name: listed[0] for name, listed in vectors.items() if listed}
    call = ServerCall(tensors, Options("grouped_linear", out_dtype, group_list_type == TOTALS), lambda y: [y])
    if weight[0].dtype is torch.int32:
        is_timed_so = per_token_scale and group_list_type == COUNTS
        return _as_w4a8(call, tensors.pop("bias", None)) if is_timed_so else UNSUPPORTED
    return call._replace(detour=BIAS_CASTS) if bias and bias[0].dtype is torch.float32 else call


def w8a8_swiglu(
    x: Tensor, weight: Tensor, scale: Tensor, token_scale: Tensor, totals: Tensor,
    *, swiglu_limit: float = 0.0, **others: Any,
) -> ServerCall | str:  # fmt: skip
    """Nothing reads its third result."""
    call = UNSUPPORTED if others else _swiglu(x, weight, scale, token_scale, totals, True, swiglu_limit)
    return call if isinstance(call, str) else call._replace(as_result=lambda pair: (*pair, pair[1].new_empty(())))


def swiglu_v2(
    x: Tensor, weight: Sequence[Tensor], scale: Sequence[Tensor], token_scale: Tensor, group_list: Tensor,
    smooth_scale: Tensor | None = None, weight_assist_matrix: Sequence[Tensor] | None = None,
    bias: Tensor | None = None, dequant_mode: int = 0, dequant_dtype: int = 0, quant_mode: int = 0,
    quant_dtype: int = 0, transpose_weight: bool = False, group_list_type: int = TOTALS,
    tuning_config: Sequence[int] = (), swiglu_limit: float = 0.0,
) -> ServerCall | str:  # fmt: skip
    """The server calls it for W4A8. Our rival in W8A8 is another op, so we have no evidence against this one."""
    if len(weight) != 1:
        return EXPERTS_APART
    modes = dequant_mode, dequant_dtype, quant_mode, quant_dtype, transpose_weight, tuning_config
    if any(modes) or smooth_scale is not None or bias is not None or group_list_type not in (TOTALS, COUNTS):
        return UNSUPPORTED
    call = _swiglu(x, weight[0], scale[0], token_scale, group_list, group_list_type == TOTALS, swiglu_limit)
    return call if isinstance(call, str) else _as_w4a8(call, weight_assist_matrix[0] if weight_assist_matrix else None)


def _swiglu(
    x: Tensor, weight: Tensor, scale: Tensor, token_scale: Tensor, counts: Tensor, cumulative: bool, limit: float
) -> ServerCall | str:
    """Our kernels were timed against the server's op only for several experts in NZ."""
    if weight.dim() != 3 or len(weight) < 2 or not (cast := private_format(weight)) or cast.number != FRACTAL_NZ:
        return UNSUPPORTED
    tensors = {"x": x, "weight": weight.mT, "counts": counts, "scale": scale, "token_scale": token_scale}
    return ServerCall(tensors, Options("grouped_swiglu", cumulative=cumulative, limit=limit if limit > 0 else None))


def _as_w4a8(call: ServerCall, assist: Tensor | None) -> ServerCall | str:
    """The server's weight is pairs of int4, viewed as int32. Only its own method needs the assist matrix."""
    stored, scale = call.tensors["weight"].mT, call.tensors.get("scale")
    experts, k, words = stored.shape
    if assist is None or scale is None or experts < 2 or stored.dtype is not torch.int32 or not stored.is_contiguous():
        return UNSUPPORTED
    if scale.dim() == 3 and scale.shape[1] > 1:
        return "a scale for each group of K"
    tensors = call.tensors | {"weight": stored.view(torch.int8), "scale": scale.flatten(1), "assist": assist}
    options = call.options._replace(packing="int4_kn", packed_shape=(experts, 8 * words, k))
    return call._replace(tensors=tensors, options=options)


def bmm(a: Tensor, b: Tensor) -> ServerCall | str:
    return ServerCall({"x": a, "weight": b}, BMM)


def transpose_batchmatmul(
    x: Tensor,
    weight: Tensor,
    *,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    **others: Any,
) -> ServerCall | str:
    """Its result is [M, B, N], where ours is [B, M, N]."""
    if others or tuple(perm_y or ()) != (1, 0, 2) or x.dim() != 3 or weight.dim() != 3:
        return UNSUPPORTED
    batch, rows, _ = (x := x.permute(*perm_x1) if perm_x1 else x).shape
    weight = weight.permute(*perm_x2) if perm_x2 else weight
    copy = transposition(rows, batch * rows * weight.shape[2] * x.itemsize)
    return ServerCall({"x": x, "weight": weight}, BMM, lambda y: y.transpose(0, 1).contiguous(), copy)


Reader = Callable[..., ServerCall | str]

READERS: dict[str, dict[str, Reader]] = {  # by kind of matmul, and by op
    "linear": {"aten::matmul": matmul, "aten::mm": matmul, "aten::addmm": addmm},
    "W8A8": dict[str, Reader]({"npu::npu_quant_matmul": quant_matmul}),  # or mypy takes its type for all
    "experts": {
        "npu::npu_grouped_matmul": grouped_matmul,
        "_C_ascend::grouped_matmul_swiglu_quant_weight_nz": w8a8_swiglu,
        "_C_ascend::grouped_matmul_swiglu_quant_v2": swiglu_v2,
    },
    "batched": {"aten::bmm": bmm, "npu::npu_transpose_batchmatmul": transpose_batchmatmul},
}
