"""The quantised and grouped products without our kernels: by the vendor's op on an NPU, and else by torch."""

import torch
from torch import Tensor
from torch.nn import functional

from ascmm.experts import MOST_GROUPS
from ascmm.operations.matmul import VENDOR_LONGEST_AXIS
from ascmm.runtime import vendor
from ascmm.runtime.layouts import scale_as

EXACT_DEPTH = 1024  # so many int8 products add up to at most 2^24, which fp32 holds exactly


def linear(
    x: Tensor,
    weight: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    token_scale: Tensor | None = None,
) -> Tensor:
    """Of x [M, K] and a plain weight [N, K]."""
    if _vendor_takes(x, weight, out_dtype):
        return vendor.product(x, weight, out_dtype, bias, scale, token_scale)
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        if x.dtype is not torch.int8:
            return functional.linear(*(None if each is None else each.to(out_dtype) for each in (x, weight, bias)))  # type: ignore[arg-type]
        sums = _integer_sums(x, weight)
    if bias is not None:
        sums += bias
    if scale is None:
        return sums
    if out_dtype is torch.float16 and token_scale is None:
        scale = scale_as(scale, torch.int64)  # as a kernel's fixpipe rounds it
    y = sums * scale_as(scale, torch.float32)
    return (y if token_scale is None else y.mul_(token_scale[:, None])).to(out_dtype)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    out_dtype: torch.dtype,
    counts: Tensor,
    cumulative: bool,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    token_scale: Tensor | None = None,
) -> Tensor:
    """Of x [M, K] and plain weights [E, N, K]."""
    if len(weight) <= MOST_GROUPS and _vendor_takes(x, weight, out_dtype):
        return vendor.product(x, weight, out_dtype, bias, scale, token_scale, counts, cumulative)

    def product(expert: int, rows: slice) -> Tensor:
        parts = _part(bias, expert), _part(scale, expert), _part(token_scale, rows)
        return linear(x[rows], weight[expert], out_dtype, *parts)

    m = len(x)
    y = x.new_zeros(m, weight.shape[1], dtype=out_dtype)
    ends = (counts if cumulative else counts.clamp(0, m).cumsum(0)).clamp(0, m)
    starts = functional.pad(ends[:-1], (1, 0))
    if x.is_cpu:
        for expert, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            if start < end:
                y[start:end] = product(expert, slice(start, end))
    elif not x.is_meta:  # the host must not read a device's counts, so each expert takes all rows and keeps its own
        row = torch.arange(m, device=x.device)[:, None]
        for expert in range(len(weight)):
            y = torch.where((starts[expert] <= row) & (row < ends[expert]), product(expert, slice(None)), y)
    return y


def _part(tensor: Tensor | None, index: int | slice) -> Tensor | None:
    return None if tensor is None else tensor[index]


def _vendor_takes(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> bool:
    fits = 0 not in (x.numel(), weight.numel()) and max(weight.shape) <= VENDOR_LONGEST_AXIS
    return x.device.type == "npu" and fits and x.dtype in (torch.int8, out_dtype)


def _integer_sums(x: Tensor, weight: Tensor) -> Tensor:
    # torch's integer matmul misreads some strides of a single row or column, and few devices have it at all.
    if x.is_cpu and min(weight.shape) > 1:
        rows = x.contiguous().view(-1).view(x.shape)
        return torch._int_mm(rows, weight.t() if weight.t().is_contiguous() else weight.contiguous().t())
    sums = x.new_zeros(len(x), len(weight), dtype=torch.int32)
    for rows, columns in zip(x.split(EXACT_DEPTH, -1), weight.split(EXACT_DEPTH, -1), strict=True):
        sums += (rows.float() @ columns.float().t()).int()
    return sums
