"""`ascmm.linear`, and the torch op behind it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ascmm.dispatch import warm
from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.operands import NO_BLOCKS, Blocks, Weight, linear_route
from ascmm.dispatch.packing import Loan, PackedWeight
from ascmm.lookup.active import TableLike, find, key_of
from ascmm.runtime.layouts import from_blocks, to_blocks

FLOATS = {torch.float16, torch.bfloat16, torch.float32}
PLAIN = {Tensor, torch.nn.Parameter, Loan, type(None)}
TRACED = PLAIN | {FakeTensor}  # `torch.export` runs the model on fake tensors


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, table: TableLike = None) -> Tensor:
    """`torch.nn.functional.linear`, run by the table's kernel where that is safe and known to be faster.

    `weight` may come from `ascmm.pack`. Without `table`, it is the one of `ascmm.use` or ASCMM_DB.
    `ascmm.stats()` says where the calls went.
    """
    tensors = {"x": x, "weight": weight} if bias is None else {"x": x, "weight": weight, "bias": bias}
    is_unseen = not (is_dynamo_compiling() or _is_torch_function_mode_enabled() or forward_ad._current_level >= 0)
    if not (route := is_unseen and warm.recall(table, tensors, "linear")):
        compiling = torch.compiler.is_compiling()
        if reason := _why_not_ours(x, weight, bias, compiling):
            if not compiling and not is_redirected():  # a redirected call comes back here, and is counted then
                count_fallback(reason)
            return functional.linear(x, weight, bias)
        if compiling or is_watched(x, weight, bias) or needs_gradient(x, weight, bias):
            return torch.ops.ascmm.linear(x, weight, bias, graph_key(table))
        # Going through the op would cost more host time than all the rest of the call.
        route = warm.remember(table, tensors, "linear", partial(linear_route, Weight.of(weight), tensors, x.dtype))
    y = route.serve(tensors)
    return functional.linear(x, weight, bias) if y is None else with_rows_of(x, y)


def try_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, table: TableLike = None, blocks: Blocks = NO_BLOCKS
) -> Tensor | None:
    """`linear` for a torch op's kernel, which has its own fallback: None where none of our kernels ran."""
    tensors = {"x": x, "weight": weight} if bias is None else {"x": x, "weight": weight, "bias": bias}
    if not (route := warm.recall(table, tensors, options := ("linear", blocks))):
        # Anyone may call an op, and an exported graph may be given other inputs than it was traced with.
        held = Weight.of_op(weight, blocks, x)
        if reason := _why_unfit(x, weight, bias, held.shape):
            count_fallback(reason)
            return None
        route = warm.remember(table, tensors, options, partial(linear_route, held, tensors, x.dtype))
    y = route.serve(tensors)
    return None if y is None else with_rows_of(x, y)


def with_rows_of(x: Tensor, y: Tensor) -> Tensor:
    """y [M, N] as [..., N], for x [..., K]."""
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def graph_key(table: TableLike) -> str:
    """How an op names its table. A graph that holds it may be saved, and run from another folder."""
    return _key_of_file(str(table)) if isinstance(table, (str, Path)) else key_of(table)


@torch.compiler.assume_constant_result
def _key_of_file(path: str) -> str:
    return key_of(path and (find(path) or path))


class Redirecting(torch.overrides.TorchFunctionMode):
    """A mode that sends the calls of `F.linear` to `linear`."""


def is_redirected() -> bool:
    return any(isinstance(mode, Redirecting) for mode in torch.overrides._get_current_function_mode_stack())


def is_watched(*tensors: Tensor | None) -> bool:
    """Whether a mode, such as a tracer or `ascmm.record`, has to see the call as an op."""
    return torch.overrides.has_torch_function(tensors) or torch._C._len_torch_dispatch_stack() > 0


def _why_not_ours(x: Tensor, weight: Tensor, bias: Tensor | None, compiling: bool) -> str | None:
    """What no table can change. Arguments that torch refuses end here too, and get torch's own error."""
    kinds = TRACED if compiling else PLAIN
    plain_weight = type(weight) in kinds or (type(weight) is PackedWeight and weight.is_whole)
    plain = plain_weight and type(x) in kinds and type(bias) in kinds and x is not None and weight is not None
    if not plain or x.is_nested or x.layout is not torch.strided or weight.layout is not torch.strided:
        return "tensor type"
    if not compiling and is_transformed():
        return "transform"
    return _why_unfit(x, weight, bias, weight.shape)


def _why_unfit(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Sequence[int]) -> str | None:
    """Why no kernel takes these with a weight of this shape. The device would not notice."""
    dtype, device = x.dtype, x.device
    if dtype not in FLOATS or weight.dtype is not dtype or weight.device != device:
        return "dtype or device"
    if len(shape) != 2 or x.dim() == 0 or x.shape[-1] != shape[1]:
        return "unsupported shape"
    wanted = shape[:1], dtype, device, torch.strided
    if bias is not None and (bias.shape, bias.dtype, bias.device, bias.layout) != wanted:
        return "unsupported bias"
    if x.numel() == 0 or shape[0] == 0:
        return "empty"
    if torch._C._is_any_autocast_enabled() and autocast_changes(dtype, device.type):
        return "autocast"
    return None


def autocast_changes(dtype: torch.dtype, device_type: str) -> bool:
    on = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return on and torch.get_autocast_dtype(device_type) is not dtype


def is_transformed() -> bool:
    """Under torch.func, forward-mode gradients or jit.trace, for which the op has no rules."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch._C._is_tracing()


def needs_gradient(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )


@torch.library.custom_op("ascmm::linear", mutates_args=())
def _op(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, table: str = "", *, packed_n: int = 0, packing: str = "nz"
) -> Tensor:
    if (y := try_linear(x, weight, bias, table, (packed_n, packing))) is None:
        y = functional.linear(x, Weight.of_op(weight, (packed_n, packing), x).plain(), bias)
    # Autograd refuses in-place changes to an op's result if that is a view; `data` is not one.
    return y.contiguous().data


@_op.register_fake
def _fake(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, table: str = "", *, packed_n: int = 0, packing: str = "nz"
) -> Tensor:
    return x.new_empty(*x.shape[:-1], packed_n or weight.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Tensor) -> None:
    x, weight, bias = inputs[:3]
    ctx.packed_n, ctx.packing, ctx.k = keyword_only_inputs["packed_n"], keyword_only_inputs["packing"], x.shape[-1]
    ctx.bias_requires_grad = bias is not None and bias.requires_grad
    # Each is needed for the other's gradient only.
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    rows = gradient.reshape(-1, gradient.shape[-1])
    weight_gradient = None if x is None else rows.t() @ x.reshape(-1, ctx.k)
    if ctx.packed_n:
        weight = None if weight is None else from_blocks(weight, ctx.packed_n, ctx.k, ctx.packing)
        weight_gradient = None if weight_gradient is None else to_blocks(weight_gradient, ctx.packing)
    return (
        None if weight is None else gradient @ weight,
        weight_gradient,
        rows.sum(0) if ctx.bias_requires_grad else None,
        None,
    )


_op.register_autograd(_backward, setup_context=_save)
