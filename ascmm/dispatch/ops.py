"""`linear` and the other matmul calls, and the torch ops behind them. All share one skeleton."""

from functools import partial
from inspect import signature
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ascmm.dispatch import arguments
from ascmm.dispatch.calls import BMM, EPILOGUE_OF_OP, LINEAR, Options, Tensors, inputs_of, present
from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.packing import vetted
from ascmm.dispatch.routing import recall, remember
from ascmm.errors import InputError
from ascmm.lookup.active import TableLike, find, key_of
from ascmm.problems import Problem
from ascmm.runtime import fallback
from ascmm.runtime.fallback import Result
from ascmm.runtime.operands import PackedWeight, Weight
from ascmm.runtime.tensors import torch_dtype
from ascmm.schemes import SCHEMES

FLOATS = {torch_dtype(scheme.x) for scheme in SCHEMES if "linear" in scheme.calls}
PLAIN = {Tensor, torch.nn.Parameter}
TRACED = PLAIN | {FakeTensor}  # `torch.export` runs the model on fake tensors
LARGEST_LIMIT = torch.finfo(torch.float32).max


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    table: TableLike = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.linear`, run by the table's kernel where that is known to be right and faster.

    `weight` may come from `ascmm.pack`. Without `table`, it is the one of `ascmm.use` or ASCMM_DB. With `out_dtype`
    `torch.float32`, the sums of 16-bit inputs are not rounded. `ascmm.stats()` says where the calls went.
    """
    tensors = {"x": x, "weight": weight} if bias is None else {"x": x, "weight": weight, "bias": bias}
    if out_dtype is None or out_dtype is getattr(x, "dtype", None):
        return _call(tensors, LINEAR, table)
    arguments.check_tensors(tensors)
    return _call(tensors, Options("linear", out_dtype), table)


def quant_linear(
    x: Tensor,
    weight: Weight,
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
    tensors = _gathered({"x": x, "weight": weight}, bias, scale, token_scale)
    options = Options("quant_linear", out_dtype)
    if scale is None or bias is None or not bias.is_floating_point() or x.is_floating_point():
        return _call(tensors, options, table)
    arguments.check_beside(x, "bias", tensors.pop("bias"), weight.shape[:1])
    return _call(tensors, options, table).add_(bias)


def grouped_linear(
    x: Tensor,
    weight: Weight,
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
    tensors = _gathered({"x": x, "weight": weight, "counts": counts}, bias, scale, token_scale)
    return _call(tensors, Options("grouped_linear", out_dtype, _as_flag(cumulative)), table)


def grouped_swiglu(
    x: Tensor,
    weight: Weight,
    counts: Tensor,
    scale: Tensor | float,
    token_scale: Tensor,
    *,
    cumulative: bool = False,
    limit: float | None = None,
    table: TableLike = None,
) -> tuple[Tensor, Tensor]:
    """`silu(gate) * up` of the halves of `grouped_linear`, in W8A8 or W4A8, with a weight of [E, 2I, K].

    Returns int8 [M, I] and each row's fp32 scale, `max|row| / 127`. `limit` caps the gate, and clamps up to plus or
    minus it.
    """
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Real)):
        raise InputError(f"limit is a number or None, not {limit!r}")
    limit = None if limit is None or limit > LARGEST_LIMIT else float(limit)
    tensors = _gathered({"x": x, "weight": weight, "counts": counts}, None, scale, token_scale)
    return _call(tensors, Options("grouped_swiglu", None, _as_flag(cumulative), limit=limit), table)


def bmm(a: Tensor, b: Tensor, table: TableLike = None) -> Tensor:
    """`torch.bmm` of [B, M, K] and [B, K, N], run by the table's kernel where that is known to be right and faster.

    Transposed and sliced views are read in place.
    """
    arguments.check_tensors({"a": a, "b": b})
    return _call({"x": a, "weight": b}, BMM, table)


def _as_flag(cumulative: bool) -> bool:
    if not isinstance(cumulative, int) or cumulative not in (0, 1):
        raise InputError(f"cumulative is True or False, not {cumulative!r}")
    return bool(cumulative)


def _gathered(tensors: dict[str, Any], bias: Tensor | None, scale: Any, token_scale: Tensor | None) -> dict[str, Any]:
    if bias is not None:
        tensors["bias"] = bias
    if token_scale is not None:
        tensors["token_scale"] = token_scale
    arguments.check_tensors(tensors)
    if scale is not None:
        tensors["scale"] = arguments.scale_per_output(scale, tensors["x"], tensors["weight"].shape[:-1])
    return tensors


def _call(tensors: dict[str, Any], options: Options, table: TableLike) -> Any:
    """It becomes a torch op only where something has to see one: that costs more host time than all the rest."""
    if type(weight := tensors["weight"]) is PackedWeight:
        tensors |= present(weight=weight.blocks, weight_sums=weight.sums)
        options = Options(*options[:3], weight.packing, weight.shape, options.limit)
    is_seen = is_dynamo_compiling() or _is_torch_function_mode_enabled() or forward_ad._current_level >= 0
    if is_seen or not (route := recall(table, tensors, options, False)):
        compiling = torch.compiler.is_compiling()
        if options.is_like_torch() and (reason := _why_not_ours(tensors, options, compiling)):
            if not compiling and not is_redirected():  # a redirected call comes back here, and is counted then
                count_fallback(reason)
            return _fall_back(tensors, options)
        arguments.check(tensors, options)
        if compiling or is_watched(tensors) or needs_gradient(*tensors.values()):
            return _as_op(tensors, options, table)
        route = remember(table, tensors, options, False)
    if "scale" in tensors:
        tensors["scale"] = vetted(tensors["scale"])
    y = route.serve(tensors)
    return _fall_back(tensors, options, route.problem) if y is None else y


def try_kernel(tensors: Tensors, options: Options, table: TableLike) -> Any:
    """For the body of a torch op, which has its own fallback: its result, or None where none of our kernels ran."""
    if not (route := recall(table, tensors, options, True)):
        # Anyone may call an op, and an exported graph may be given other inputs than it was traced with.
        if options.is_like_torch() and (reason := _why_unfit(tensors, options)):
            count_fallback(reason)
            return None
        arguments.check(tensors, options)
        route = remember(table, tensors, options, True)
    return route.serve(tensors)


def _fall_back(tensors: Tensors, options: Options, problem: Problem | None = None) -> Result:
    if not options.is_like_torch():
        return fallback.run(inputs_of(tensors, options), problem)
    if options.op == "bmm":
        return torch.bmm(tensors["x"], tensors["weight"])
    weight = _unpacked(tensors["weight"], options) if options.packing else tensors["weight"]
    return functional.linear(tensors["x"], weight, tensors.get("bias"))


def _unpacked(blocks: Tensor, options: Options) -> Tensor:
    return PackedWeight(blocks, options.packing, options.packed_shape).unpack()


def _why_not_ours(tensors: Tensors, options: Options, compiling: bool) -> str | None:
    """What no table can change. Arguments that torch refuses end here too, and get torch's own error."""
    kinds = TRACED if compiling else PLAIN
    if any(type(each) not in kinds or each.is_nested or each.layout is not torch.strided for each in tensors.values()):
        return "tensor type"
    # The op has no rules for torch.func, forward-mode gradients or jit.trace.
    if not compiling and (
        torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch._C._is_tracing()
    ):
        return "transform"
    return _why_unfit(tensors, options)


def _why_unfit(tensors: Tensors, options: Options) -> str | None:
    x, weight, bias = tensors["x"], tensors["weight"], tensors.get("bias")
    is_cast = torch._C._is_any_autocast_enabled() and (_autocast_changes(x) or _autocast_changes(weight))
    if options.op == "bmm":
        arguments.check_batches(x, weight, same_type=not is_cast)
    if is_cast:
        return "autocast"
    if x.dtype not in FLOATS or weight.dtype is not x.dtype or weight.device != x.device:
        return "dtype or device"
    shape = options.packed_shape or weight.shape
    if options.op == "linear" and (len(shape) != 2 or x.dim() == 0 or x.shape[-1] != shape[1]):
        return "unsupported shape"
    if bias is not None and (bias.shape, bias.dtype, bias.device) != (shape[:1], x.dtype, x.device):
        return "unsupported bias"
    return "empty" if x.numel() == 0 or weight.numel() == 0 else None


def _autocast_changes(tensor: Tensor) -> bool:
    on = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    return on and torch.get_autocast_dtype(tensor.device.type) is not tensor.dtype


def is_watched(tensors: Tensors) -> bool:
    """Whether a mode, such as a tracer or `ascmm.record`, has to see the call as an op."""
    return torch.overrides.has_torch_function(tuple(tensors.values())) or torch._C._len_torch_dispatch_stack() > 0


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


class Redirecting(torch.overrides.TorchFunctionMode):
    """A mode that sends the calls of `F.linear` to `linear`."""


def is_redirected() -> bool:
    return any(isinstance(mode, Redirecting) for mode in torch.overrides._get_current_function_mode_stack())


def _as_op(tensors: Tensors, options: Options, table: TableLike) -> Result:
    key = _key_of_file(str(table)) if isinstance(table, (str, Path)) else key_of(table)
    return getattr(torch.ops.ascmm, options.op)(
        tensors["x"], tensors["weight"], tensors.get("bias"), key,
        tensors.get("scale"), tensors.get("token_scale"), tensors.get("counts"),
        options.out_dtype, options.cumulative, options.packing, list(options.packed_shape) or None,
        options.limit, tensors.get("weight_sums"),
    )  # fmt: skip


@torch.compiler.assume_constant_result
def _key_of_file(path: str) -> str:
    """How an op names a table's file. A graph that holds it may be saved, and run from another folder."""
    return key_of(path and (find(path) or path))


def op_arguments(
    op: str, x: Tensor, weight: Tensor, bias: Tensor | None = None, table: str = "",
    scale: Tensor | None = None, token_scale: Tensor | None = None, counts: Tensor | None = None,
    out_dtype: torch.dtype | None = None, cumulative: bool = False,
    packing: str = "", packed_shape: list[int] | None = None,
    limit: float | None = None, weight_sums: Tensor | None = None,
) -> tuple[Tensors, Options, str]:  # fmt: skip
    """After the op's name, this is the signature of every op."""
    tensors = present(x=x, weight=weight, counts=counts, bias=bias, scale=scale, token_scale=token_scale)
    options = Options(op, out_dtype, cumulative, packing, tuple(packed_shape or ()), limit)
    return tensors | present(weight_sums=weight_sums), options, table


def _define(op: str) -> torch.library.CustomOpDef:
    plain, epilogue = Options(op), EPILOGUE_OF_OP[op]

    def body(x: Tensor, weight: Tensor, bias: Tensor | None = None, table: str = "", *others: Any) -> Result:
        tensors = {"x": x, "weight": weight} if bias is None else {"x": x, "weight": weight, "bias": bias}
        options = plain
        if others:  # torch leaves out trailing defaults, which spares a plain call a tenth of its host time
            tensors, options, _ = op_arguments(op, x, weight, bias, table, *others)
            if "scale" in tensors:
                tensors["scale"] = vetted(tensors["scale"])
        y = try_kernel(tensors, options, table)
        y = _fall_back(tensors, options) if y is None else y
        # Autograd refuses in-place changes to an op's result if that is a view; `data` is not one.
        return y.contiguous().data if isinstance(y, Tensor) else y

    def fake(*values: Any, **named: Any) -> Result:
        tensors, options, _ = op_arguments(op, *values, **named)
        x, inputs = tensors["x"], inputs_of(tensors, options)
        dtype = options.out_dtype or (torch_dtype(scheme.outputs[0]) if (scheme := inputs.scheme()) else x.dtype)
        y = x.new_empty(*x.shape[:-1], inputs.weight.shape[-2] // epilogue.sides, dtype=dtype)
        return (y, x.new_empty(x.shape[:-1], dtype=torch.float32)) if epilogue.quantises else y

    # torch infers the op's schema from this.
    returned = tuple[Tensor, Tensor] if epilogue.quantises else Tensor
    body.__signature__ = signature(partial(op_arguments, op)).replace(return_annotation=returned)  # type: ignore[attr-defined]
    defined = torch.library.custom_op(f"ascmm::{op}", body, mutates_args=())
    defined.register_fake(fake)
    return defined


def _save(op: str, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, ctx.options, _ = op_arguments(op, *inputs)
    x, weight = tensors["x"], tensors["weight"]
    ctx.dtype, ctx.bias_requires_grad = x.dtype, "bias" in tensors and tensors["bias"].requires_grad
    # Each is needed for the other's gradient only. A packed weight has none.
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), gradient, others = ctx.saved_tensors, gradient.to(ctx.dtype), [None] * 10
    if ctx.options.op == "bmm":
        return None if weight is None else gradient @ weight.mT, None if x is None else x.mT @ gradient, None, *others
    rows = gradient.reshape(-1, gradient.shape[-1])
    return (
        None if weight is None else gradient @ (_unpacked(weight, ctx.options) if ctx.options.packing else weight),
        None if x is None else rows.t() @ x.reshape(-1, x.shape[-1]),
        rows.sum(0) if ctx.bias_requires_grad else None,
        *others,
    )


OPS = {op: _define(op) for op in EPILOGUE_OF_OP}
for _op in "linear", "bmm":
    OPS[_op].register_autograd(_backward, setup_context=partial(_save, _op))
