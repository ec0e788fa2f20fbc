"""`ascmm.bmm`: many separate products in one launch."""

from typing import Any

import torch
from torch import Tensor

from ascmm.backends.matmul.storage import ROW_MAJOR_FORMATS
from ascmm.backends.tensors import DTYPE_NAMES, span
from ascmm.dispatch.active import TableLike, find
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
from ascmm.dispatch.operands import npu_format
from ascmm.dispatch.routing import run_kernel
from ascmm.errors import InputError
from ascmm.operations.matmul import MOST_ELEMENTS

LONGEST_PITCH = 65535  # a copy into L1 takes the distance between rows as uint16


def bmm(a: Tensor, b: Tensor, table: TableLike = None) -> Tensor:
    """`torch.bmm` of [B, M, K] and [B, K, N], run by the table's kernel where that is safe and known to be faster.

    Transposed and sliced views are read in place.
    """
    check_tensors({"a": a, "b": b}, {})
    compiling = torch.compiler.is_compiling()
    if reason := _why_not_ours(a, b, compiling):
        if not compiling:
            count_fallback(reason)
        return torch.bmm(a, b)
    if compiling or is_watched(a, b) or needs_gradient(a, b):
        return torch.ops.ascmm.bmm(a, b, graph_key(table))
    return _bmm(a, b, table)


def _why_not_ours(a: Tensor, b: Tensor, compiling: bool) -> str | None:
    """What no table can change. Raises where torch would refuse the arguments too."""
    if a.dim() != 3 or b.dim() != 3 or a.shape[0] != b.shape[0] or a.shape[2] != b.shape[1]:
        raise InputError(f"a is [B, M, K] and b [B, K, N], not {list(a.shape)} and {list(b.shape)}")
    if a.device != b.device:
        raise InputError(f"a is on {a.device} and b on {b.device}")
    if torch._C._is_any_autocast_enabled() and any(autocast_changes(each.dtype, a.device.type) for each in (a, b)):
        return "autocast"
    if a.dtype is not b.dtype:
        raise InputError(f"a and b have the same type, not {a.dtype} and {b.dtype}")
    kinds = TRACED if compiling else PLAIN
    if type(a) not in kinds or type(b) not in kinds:
        return "tensor type"
    if not compiling and is_transformed():
        return "transform"
    return "dtype or device" if a.dtype not in FLOATS else "empty" if 0 in (a.numel(), b.numel()) else None


def _bmm(a: Tensor, b: Tensor, table: TableLike) -> Tensor:
    if npu_format(b) not in ROW_MAJOR_FORMATS:
        count_fallback("private format")
        return torch.bmm(a, b)
    (x, *x_strides), (weight, *weight_strides) = _readable(a), _readable(b)
    names = "x_batch_stride", "x_pitch", "weight_batch_stride", "weight_pitch"
    arguments = dict(zip(names, x_strides + weight_strides, strict=True)) if len(a) > 1 else {}
    y = run_kernel(find(table), key_for(a, b), {"x": x, "weight": weight}, arguments)
    return torch.bmm(a, b) if y is None else y if len(a) > 1 else y.unsqueeze(0)


def key_for(a: Tensor, b: Tensor) -> tuple[Any, ...]:
    """The fields of the call's `Problem`."""
    (batch, m, k), dtype = a.shape, DTYPE_NAMES[a.dtype]
    layout, x_layout = "nk" if _is_by_columns(b) else "kn", "km" if _is_by_columns(a) else "mk"
    return m, b.shape[2], k, dtype, dtype, False, layout, x_layout, "", False, 1, batch


def _is_by_columns(matrices: Tensor) -> bool:
    return matrices.stride(1) == 1 and matrices.stride(2) != 1 and 1 not in matrices.shape[1:]


def _readable(matrices: Tensor) -> tuple[Tensor, int, int]:
    """The matrices, or a copy if a kernel cannot step through them; their batch stride; and their lines' pitch."""
    by_columns = _is_by_columns(matrices)
    stored = matrices.mT if by_columns else matrices
    (batch, lines, length), (batch_stride, pitch, step) = stored.shape, stored.stride()
    pitch = pitch if lines > 1 else length
    # A batch of one is a plain matmul, whose lines have no gaps.
    pitch_fits = pitch == length or (batch > 1 and length < pitch <= LONGEST_PITCH)
    if pitch_fits and (step == 1 or length == 1) and span(stored) <= MOST_ELEMENTS:
        return matrices, batch_stride, pitch
    return stored.contiguous().mT if by_columns else stored.contiguous(), lines * length, length


@torch.library.custom_op("ascmm::bmm", mutates_args=())
def _op(a: Tensor, b: Tensor, table: str = "") -> Tensor:
    if reason := _why_not_ours(a, b, compiling=False):
        count_fallback(reason)
        return torch.bmm(a, b)
    return _bmm(a, b, table).data  # autograd refuses in-place changes to an op's result if that is a view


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
