"""`ascmm.quant_linear`: an int8 x, and int8 (W8A8) or int4 (W4A8) weights."""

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
from ascmm.dispatch.linear import graph_key, is_watched, with_rows_of
from ascmm.dispatch.operands import NO_BLOCKS, Blocks, Weight, linear_route, present
from ascmm.dispatch.packing import PackedWeight
from ascmm.errors import InputError
from ascmm.lookup.active import TableLike
from ascmm.runtime import fallback
from ascmm.runtime.layouts import INT4


def quant_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | float | None = None,
    bias: Tensor | None = None,
    table: TableLike = None,
    *,
    token_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias` of int8 operands, in int32; with `scale`, that times `scale[n] * token_scale[m]`.

    `weight` may come from `ascmm.pack` or `ascmm.pack_int4`. `scale` is one number or N, floating-point or packed
    into int64; the result is then fp16, or bf16 if `out_dtype` says so. An int32 `bias` is added before the scales,
    and a floating-point one after them.
    """
    check_tensors({"x": x, "weight": weight}, {"bias": bias, "token_scale": token_scale})
    if scale is not None:
        scale = scale_per_output(scale, x.device, weight.shape[:1])
        if bias is not None and bias.is_floating_point():
            check_beside(x, "bias", bias, weight.shape[:1])
            return quant_linear(x, weight, scale, None, table, token_scale=token_scale, out_dtype=out_dtype).add_(bias)
    if torch.compiler.is_compiling() or is_watched(x, weight, scale, bias, token_scale) or isinstance(x, PackedWeight):
        _check(x, Weight(weight, weight.shape), scale, bias, token_scale, out_dtype)
        key = graph_key(table)
        return torch.ops.ascmm.quant_linear(x, weight, scale, bias, key, token_scale=token_scale, out_dtype=out_dtype)
    return _quant_linear(x, weight, scale, bias, table, token_scale, out_dtype, NO_BLOCKS)


def _check(
    x: Tensor, weight: Weight, scale: Tensor | None, bias: Tensor | None, token_scale: Tensor | None, out_dtype: Any
) -> torch.dtype:
    """Returns the type of the result."""
    stored, shape, packing = weight
    if x.dtype is not torch.int8 or stored.dtype is not torch.int8:
        raise InputError(f"quant_linear takes int8 x and weight, not {x.dtype} and {stored.dtype}")
    if len(shape) != 2 or x.dim() == 0 or x.shape[-1] != shape[1]:
        raise InputError(f"x is [..., K] and weight [N, K], not {list(x.shape)} and {list(shape)}")
    if bias is not None and bias.dtype is not torch.int32:
        raise InputError(f"bias is int32, or floating-point of [N] beside a scale, not {bias.dtype}")
    if scale is None and packing in INT4:
        raise InputError("a weight from pack_int4 needs a scale")
    check_beside(x, "weight", stored)
    check_beside(x, "bias", bias, shape[:1])
    check_scales(x, scale, token_scale, shape[:1])
    return output_dtype(x, scale, out_dtype)


def try_quant_linear(
    x: Tensor, weight: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, table: TableLike = None,
    token_scale: Tensor | None = None, out_dtype: torch.dtype | None = None, blocks: Blocks = NO_BLOCKS,
) -> Tensor | None:  # fmt: skip
    """As `try_linear`. The scale is [N], and the bias int32."""
    tensors = present(x=x, weight=weight, bias=bias, scale=scale, token_scale=token_scale)
    if not (route := warm.recall(table, tensors, options := ("quant_linear", out_dtype, blocks))):
        held = Weight.of_op(weight, blocks, x)
        out_dtype = _check(x, held, scale, bias, token_scale, out_dtype)
        route = warm.remember(table, tensors, options, partial(linear_route, held, tensors, out_dtype))
    check_packed(scale)
    y = route.serve(tensors)
    return None if y is None else with_rows_of(x, y)


def _quant_linear(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, table: TableLike,
    token_scale: Tensor | None, out_dtype: torch.dtype | None, blocks: Blocks,
) -> Tensor:  # fmt: skip
    if (y := try_quant_linear(x, weight, scale, bias, table, token_scale, out_dtype, blocks)) is not None:
        return y
    rows, plain = x if x.dim() == 2 else torch.atleast_2d(x).flatten(0, -2), Weight.of_op(weight, blocks, x).plain()
    inputs = fallback.MatmulInputs(rows, plain, bias, scale, one_per_row(token_scale))
    y = fallback.product(inputs, output_dtype(x, scale, out_dtype))
    return with_rows_of(x, y)


# Not `custom_op`, which takes no tensor by keyword. New arguments go last, so that saved graphs keep working.
torch.library.define(
    "ascmm::quant_linear",
    "(Tensor x, Tensor weight, Tensor? scale, Tensor? bias, str table, *, SymInt packed_n=0, str packing='nz',"
    " Tensor? token_scale=None, ScalarType? out_dtype=None) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order],
)


@torch.library.impl("ascmm::quant_linear", "default")
def _op(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, table: str,
    packed_n: int = 0, packing: str = "nz", token_scale: Tensor | None = None, out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    return _quant_linear(x, weight, scale, bias, table, token_scale, out_dtype, (packed_n, packing)).data


@torch.library.register_fake("ascmm::quant_linear")
def _fake(
    x: Tensor, weight: Tensor, scale: Tensor | None, *_: Any, packed_n: int = 0, out_dtype: Any = None, **__: Any
) -> Tensor:
    return x.new_empty(*x.shape[:-1], packed_n or weight.shape[0], dtype=output_dtype(x, scale, out_dtype))
