"""`ascmm.grouped_linear`: the experts of a mixture-of-experts layer, in one launch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascmm.dispatch import warm
from ascmm.dispatch.arguments import (
    check_beside,
    check_packed,
    check_scales,
    check_tensors,
    one_per_row,
    output_dtype,
    scale_per_output,
)
from ascmm.dispatch.linear import graph_key, is_watched, needs_gradient
from ascmm.dispatch.operands import NO_BLOCKS, Blocks, Weight, linear_route, present
from ascmm.dispatch.packing import PackedWeight
from ascmm.errors import InputError
from ascmm.lookup.active import TableLike
from ascmm.runtime import fallback
from ascmm.runtime.tensors import MATMUL_DTYPES


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    counts: Tensor,
    bias: Tensor | None = None,
    table: TableLike = None,
    *,
    cumulative: bool = False,
    scale: Tensor | float | None = None,
    token_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """x [M, K] times weight [E, N, K]: the first `counts[0]` rows by expert 0, the next `counts[1]` by expert 1, ...

    `counts` is int64 [E] on x's device, or with `cumulative` their running totals. The result's rows past their sum
    are unspecified. `bias` and `scale` are [E, N]; for int8, they and the rest are as in `quant_linear`.
    """
    check_tensors({"x": x, "weight": weight, "counts": counts}, {"bias": bias, "token_scale": token_scale})
    if not isinstance(cumulative, int) or cumulative not in (0, 1):
        raise InputError(f"cumulative is True or False, not {cumulative!r}")
    if scale is not None:
        scale = scale_per_output(scale, x.device, weight.shape[:2])
    inputs = counts, bias, scale, token_scale
    is_traced = torch.compiler.is_compiling() or is_watched(x, weight, *inputs) or needs_gradient(x, weight, bias)
    if is_traced or isinstance(x, PackedWeight):
        _check(x, Weight(weight, weight.shape), *inputs, out_dtype)
        return torch.ops.ascmm.grouped_linear(x, weight, *inputs, graph_key(table), bool(cumulative), out_dtype)
    return _grouped_linear(x, weight, *inputs, table, cumulative, out_dtype, NO_BLOCKS)


def _check(
    x: Tensor,
    weight: Weight,
    counts: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    token_scale: Tensor | None,
    out_dtype: Any,
) -> torch.dtype:
    """Returns the type of the result."""
    stored, shape, _ = weight
    if x.dtype not in MATMUL_DTYPES or stored.dtype is not x.dtype:
        dtypes = ", ".join(MATMUL_DTYPES.values())
        raise InputError(f"x and weight have the same type, one of {dtypes}; not {x.dtype} and {stored.dtype}")
    if x.dim() != 2 or len(shape) != 3 or x.shape[1] != shape[2] or shape[0] == 0:
        raise InputError(f"x is [M, K] and weight [E, N, K], not {list(x.shape)} and {list(shape)}")
    if counts.dtype is not torch.int64 or counts.shape != shape[:1]:
        raise InputError(f"counts is int64 of [{shape[0]}], one per expert, not {counts.dtype} of {list(counts.shape)}")
    is_int8 = x.dtype is torch.int8
    if bias is not None and bias.dtype is not (wanted := torch.int32 if is_int8 else x.dtype):
        raise InputError(f"with x of {x.dtype}, bias is {wanted}, not {bias.dtype}")
    if scale is not None and not is_int8:
        raise InputError(f"scale goes with an int8 x, not {x.dtype}")
    check_beside(x, "weight", stored)
    check_beside(x, "counts", counts)
    check_beside(x, "bias", bias, shape[:2])
    check_scales(x, scale, token_scale, shape[:2])
    return output_dtype(x, scale, out_dtype)


def try_grouped_linear(
    x: Tensor, weight: Tensor, counts: Tensor, bias: Tensor | None = None, table: TableLike = None,
    cumulative: bool = False, scale: Tensor | None = None, token_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None, blocks: Blocks = NO_BLOCKS,
) -> Tensor | None:  # fmt: skip
    """As `try_linear`. The scale is [E, N]."""
    tensors = present(x=x, weight=weight, counts=counts, bias=bias, scale=scale, token_scale=token_scale)
    if not (route := warm.recall(table, tensors, options := ("grouped_linear", cumulative, out_dtype, blocks))):
        held = Weight.of_op(weight, blocks, x)
        out_dtype = _check(x, held, counts, bias, scale, token_scale, out_dtype)
        # One expert is a plain matmul, which may as well compute the unspecified rows.
        arguments = {"cumulative": int(cumulative)} if len(counts) > 1 else {}
        route = warm.remember(
            table, tensors, options, partial(linear_route, held, tensors, out_dtype, arguments=arguments)
        )
    check_packed(scale)
    return route.serve(tensors)


def _grouped_linear(
    x: Tensor, weight: Tensor, counts: Tensor, bias: Tensor | None, scale: Tensor | None, token_scale: Tensor | None,
    table: TableLike, cumulative: bool, out_dtype: torch.dtype | None, blocks: Blocks,
) -> Tensor:  # fmt: skip
    y = try_grouped_linear(x, weight, counts, bias, table, cumulative, scale, token_scale, out_dtype, blocks)
    if y is not None:
        return y
    plain, out_dtype = Weight.of_op(weight, blocks, x).plain(), output_dtype(x, scale, out_dtype)
    inputs = fallback.MatmulInputs(x, plain, bias, scale, one_per_row(token_scale), counts, cumulative)
    return fallback.product(inputs, out_dtype)


@torch.library.custom_op("ascmm::grouped_linear", mutates_args=())
def _op(
    x: Tensor,
    weight: Tensor,
    counts: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    token_scale: Tensor | None,
    table: str,
    cumulative: bool,
    out_dtype: torch.dtype | None,
    *,
    packed_n: int = 0,
    packing: str = "nz",
) -> Tensor:
    blocks = packed_n, packing
    return _grouped_linear(x, weight, counts, bias, scale, token_scale, table, cumulative, out_dtype, blocks)


@_op.register_fake
def _fake(x: Tensor, weight: Tensor, *others: Any, packed_n: int = 0, packing: str = "nz") -> Tensor:
    _counts, _bias, scale, *_, out_dtype = others
    return x.new_empty(x.shape[0], packed_n or weight.shape[1], dtype=output_dtype(x, scale, out_dtype))
