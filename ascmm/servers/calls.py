"""torch_npu's matmuls as calls of ours. Each takes its op's arguments, and gives None where none of our kernels ran.

The server holds a weight as [K, N], so each passes on a transposed view. An argument with the op's default value is
not passed at all, so any `others` ask for something that we do not have.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ascmm.dispatch.batched import problem_of, try_bmm
from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.grouped import try_grouped_linear
from ascmm.dispatch.quantised import try_quant_linear
from ascmm.hardware import SHIPPED_PROFILE, chip
from ascmm.lookup.table import Table
from ascmm.records import DTYPE_BYTES, Problem

OUTPUT_DTYPES = {3: torch.int32, 5: torch.float16, 15: torch.bfloat16}  # the ops take torch's number for a type
TOTALS, COUNTS = 0, 1  # what a group list holds
GROUPS_DIVIDE_M, ONE_OUTPUT = 0, (2, 3)  # a grouped matmul's `group_type`, and its `split_item`

_wide_scales = WeakTensorKeyDictionary()  # an fp32 copy of each of the server's own


def widen(scale: Tensor) -> None:
    """A scale that is widened again keeps its copy's address, which graphs hold."""
    if scale in _wide_scales:
        _wide_scales[scale].copy_(scale)
    else:
        _wide_scales[scale] = scale.detach().float()


@torch.inference_mode()
def widen_all_again() -> None:
    for scale in list(_wide_scales):
        widen(scale)


def quant_matmul(
    table: Table,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int = -1,
    **others: Any,
) -> Tensor | None:
    if others or weight.dim() != 2 or (out_dtype := OUTPUT_DTYPES.get(output_dtype)) is None:
        return _leave("unsupported call")
    if bias is not None and bias.is_floating_point():  # we would need a second kernel to add it
        return _leave("fused with a floating-point bias")
    wide = None if out_dtype is torch.int32 else _wide_scales.get(scale, scale)  # int32 sums are not scaled
    return try_quant_linear(x, weight.mT, wide, bias, table, pertoken_scale, out_dtype)


def grouped_matmul(
    table: Table,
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
) -> list[Tensor] | None:
    if len(weight) != 1:  # as under dynamic load balancing
        return _leave("a tensor for each expert")
    is_plain = group_type == GROUPS_DIVIDE_M and split_item in ONE_OUTPUT and group_list_type in (TOTALS, COUNTS)
    out_dtype = OUTPUT_DTYPES.get(output_dtype or -1)
    if others or not is_plain or group_list is None or len(x) != 1 or weight[0].dim() != 3:
        return _leave("unsupported call")
    if out_dtype is None and (output_dtype is not None or not x[0].is_floating_point()):
        return _leave("unsupported call")
    wide = _wide_scales.get(scale[0], scale[0]) if scale else None
    cumulative, token_scale = group_list_type == TOTALS, _only(per_token_scale)
    y = try_grouped_linear(x[0], weight[0].mT, group_list, _only(bias), table, cumulative, wide, token_scale, out_dtype)
    return None if y is None else [y]


def bmm(table: Table, a: Tensor, b: Tensor) -> Tensor | None:
    return try_bmm(a, b, table)


def transpose_batchmatmul(
    table: Table,
    x: Tensor,
    weight: Tensor,
    *,
    perm_x1: Sequence[int] = (0, 1, 2),
    perm_y: Sequence[int] = (),
    **others: Any,
) -> Tensor | None:
    """Its result is [M, B, N], where ours is [B, M, N]. The gain has to pay for the copy between them."""
    if others or tuple(perm_y) != (1, 0, 2) or x.dim() != 3 or weight.dim() != 3:
        return _leave("unsupported call")
    x = x.permute(*perm_x1)
    if x.numel() and x.shape[1] > 1 and _copy_eats_gain(table, problem_of(x, weight)):
        return _leave("fused with a transpose")
    y = try_bmm(x, weight, table)
    return None if y is None else y.transpose(0, 1).contiguous()


@lru_cache(1024)
def _copy_eats_gain(table: Table, problem: Problem) -> bool:
    moved_bytes = 2 * problem.batch * problem.m * problem.n * DTYPE_BYTES[problem.out_dtype]
    copy_us = SHIPPED_PROFILE.launch_us + moved_bytes / chip(table.soc).hbm_gb_s / 1000
    return 0 < table.choose(problem).gain_us <= copy_us


def _only(tensors: Sequence[Tensor] | None) -> Tensor | None:
    return tensors[0] if tensors else None


def _leave(reason: str) -> Any:
    count_fallback(reason)
