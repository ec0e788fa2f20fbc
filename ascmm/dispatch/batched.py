"""`ascmm.bmm`: many separate products in one launch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascmm.dispatch import warm
from ascmm.dispatch.arguments import check_tensors
from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.linear import (
    FLOATS,
    PLAIN,
    TRACED,
    autocast_changes,
    graph_key,
    is_transformed,
    is_watched,
    needs_gradient,
)
from ascmm.dispatch.operands import Weight, weight_format
from ascmm.dispatch.routing import Conversion, Route, Tensors, route_for
from ascmm.errors import InputError
from ascmm.lookup.active import TableLike
from ascmm.lookup.table import Table
from ascmm.operations.matmul import MOST_ELEMENTS
from ascmm.records import Problem
from ascmm.runtime.layouts import FRACTAL_NZ, ROW_MAJOR_FORMATS
from ascmm.runtime.tensors import DTYPE_NAMES, span

LONGEST_PITCH = 65535  # a copy into L1 takes the distance between rows as uint16


def bmm(a: Tensor, b: Tensor, table: TableLike = None) -> Tensor:
    """`torch.bmm` of [B, M, K] and [B, K, N], run by the table's kernel where that is safe and known to be faster.

    Transposed and sliced views are read in place.
    """
    check_tensors({"a": a, "b": b}, {})
    compiling = torch.compiler.is_compiling()
    if reason := _why_not_ours(a, b, compiling):
        _check(a, b, same_type=reason != "autocast")
        if not compiling:
            count_fallback(reason)
        return torch.bmm(a, b)
    if compiling or is_watched(a, b) or needs_gradient(a, b):
        _check(a, b, same_type=True)
        return torch.ops.ascmm.bmm(a, b, graph_key(table))
    return torch.bmm(a, b) if (y := try_bmm(a, b, table)) is None else y


def try_bmm(a: Tensor, b: Tensor, table: TableLike = None) -> Tensor | None:
    """As `try_linear`."""
    tensors = {"x": a, "weight": b}
    if not (route := warm.recall(table, tensors, "bmm")):
        _check(a, b, same_type=True)
        route = warm.remember(table, tensors, "bmm", partial(_route, tensors))
    y = route.serve(tensors)
    return y if y is None or y.dim() == 3 else y.unsqueeze(0)


def _check(a: Tensor, b: Tensor, same_type: bool) -> None:
    if a.dim() != 3 or b.dim() != 3 or a.shape[0] != b.shape[0] or a.shape[2] != b.shape[1]:
        raise InputError(f"a is [B, M, K] and b [B, K, N], not {list(a.shape)} and {list(b.shape)}")
    if a.device != b.device:
        raise InputError(f"a is on {a.device} and b on {b.device}")
    if same_type and a.dtype is not b.dtype:
        raise InputError(f"a and b have the same type, not {a.dtype} and {b.dtype}")


def _why_not_ours(a: Tensor, b: Tensor, compiling: bool) -> str | None:
    """Why the call cannot become our op."""
    kinds = TRACED if compiling else PLAIN
    if type(a) not in kinds or type(b) not in kinds:
        return "tensor type"
    if torch._C._is_any_autocast_enabled() and any(autocast_changes(each.dtype, a.device.type) for each in (a, b)):
        return "autocast"
    return "transform" if not compiling and is_transformed() else None


def _route(tensors: Tensors, table: Table | None) -> Route:
    a, b = tensors.values()
    if a.dtype not in FLOATS or 0 in (a.numel(), b.numel()):
        return Route("empty" if a.dtype in FLOATS else "dtype or device")
    problem, conversions, arguments = problem_of(a, b), [], {}
    if problem.layout != "kn_nz" and weight_format(b) not in ROW_MAJOR_FORMATS:
        return Route("private format")
    for name, matrices in {"x": a}.items() if problem.layout == "kn_nz" else tensors.items():
        by_columns = _is_by_columns(matrices)
        stored = matrices.mT if by_columns else matrices
        if not (strides := _strides_in_place(stored)):
            conversions.append(
                Conversion(name, (lambda each: each.mT.contiguous().mT) if by_columns else Tensor.contiguous)
            )
        elif len(stored) > 1:
            arguments[f"{name}_batch_stride"], arguments[f"{name}_pitch"] = strides
    return route_for(table, problem, tensors, conversions, arguments)


def problem_of(a: Tensor, b: Tensor) -> Problem:
    batch, m, k = a.shape
    layout, x_layout = "nk" if _is_by_columns(b) else "kn", "km" if _is_by_columns(a) else "mk"
    if weight_format(b) == FRACTAL_NZ and Weight.of(b.mT).layout() == "kn_nz":
        layout = "kn_nz"
    return Problem(m, b.shape[2], k, DTYPE_NAMES[a.dtype], layout=layout, x_layout=x_layout, batch=batch)


def _is_by_columns(matrices: Tensor) -> bool:
    return matrices.stride(1) == 1 and matrices.stride(2) != 1 and 1 not in matrices.shape[1:]


def _strides_in_place(stored: Tensor) -> tuple[int, int] | None:
    """The batch stride and the lines' pitch, if a kernel can step through these matrices."""
    (batch, lines, length), (batch_stride, pitch, step) = stored.shape, stored.stride()
    pitch = pitch if lines > 1 else length
    # A batch of one is a plain matmul, whose lines have no gaps.
    pitch_fits = pitch == length or (batch > 1 and length < pitch <= LONGEST_PITCH)
    return (
        (batch_stride, pitch) if pitch_fits and (step == 1 or length == 1) and span(stored) <= MOST_ELEMENTS else None
    )


@torch.library.custom_op("ascmm::bmm", mutates_args=())
def _op(a: Tensor, b: Tensor, table: str = "") -> Tensor:
    y = try_bmm(a, b, table)
    return torch.bmm(a, b) if y is None else y.data  # autograd refuses in-place changes to a view that an op returns


@_op.register_fake
def _fake(a: Tensor, b: Tensor, table: str = "") -> Tensor:
    return a.new_empty(*a.shape[:2], b.shape[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b = inputs[:2]
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    return None if b is None else gradient @ b.mT, None if a is None else a.mT @ gradient, None


_op.register_autograd(_backward, setup_context=_save)
