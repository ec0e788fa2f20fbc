"""Hooks on torch_npu's matmuls, for any server.

A hook replaces the NPU kernel of a torch op, and falls back to the kernel that it replaced. The op itself stays, so
traced graphs, fusion passes and compile caches are the same with and without it. Our kernels read the server's
weights and scales where they lie: nothing is copied, so nothing can go stale.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.first_use import this_thread
from ascmm.dispatch.operands import BMM, Options, present, problem_of
from ascmm.dispatch.ops import try_kernel
from ascmm.errors import InputError
from ascmm.hardware import SHIPPED_PROFILE, chip
from ascmm.lookup.table import Table
from ascmm.records import DTYPE_BYTES, Problem

NPU = "PrivateUse1"
OUTPUT_DTYPES = {3: torch.int32, 5: torch.float16, 15: torch.bfloat16}  # the ops take torch's number for a type
TOTALS, COUNTS = 0, 1  # what a group list holds
GROUPS_DIVIDE_M, ONE_OUTPUT = 0, (2, 3)  # a grouped matmul's `group_type`, and its `split_item`


def kind_of(problem: Problem) -> str:
    """Each kind of matmul has its own hooks."""
    if problem.is_stack:
        return "experts" if problem.groups > 1 else "batched"
    return "W8A8" if problem.scheme.is_exact else "linear"


def serving(kind: str, table: Table) -> ExitStack:
    """Send torch_npu's matmuls of this kind to the table, until the result is closed."""
    with ExitStack() as undo:
        for op, ours in HOOKS[kind].items():
            _try_first(undo, op, partial(ours, table))
        return undo.pop_all()


def counting(fused_ops: Iterable[str]) -> ExitStack:
    """Count the calls of those of these ops that exist, until the result is closed."""
    with ExitStack() as undo:
        for op in fused_ops:
            namespace, name = op.split("::")
            if hasattr(getattr(torch.ops, namespace), name):
                _try_first(undo, op, partial(_leave, f"fused in {name}"))
        return undo.pop_all()


def _try_first(undo: ExitStack, op: str, ours: Callable[..., Any]) -> None:
    """`ours` takes the op's arguments, and gives None where the op's own kernel is to run."""
    theirs = torch.library.get_kernel(op, NPU).call_boxed

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        try:
            result = None if this_thread.is_checking else ours(*arguments, **options)
        except InputError:  # the op takes more types and shapes than we do, and has its own errors for the rest
            count_fallback("unsupported call")
            result = None
        return theirs(keys, *arguments, **options) if result is None else result

    replace_kernel(undo, op, kernel, with_keyset=True)


def replace_kernel(undo: ExitStack, op: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
    namespace, name = op.split("::")
    library = undo.enter_context(torch.library._scoped_library(namespace, "IMPL"))
    library.impl(name, kernel, NPU, with_keyset=with_keyset, allow_override=True)


# Each of these takes its op's arguments, and gives None where none of our kernels ran. A server holds a weight as
# [K, N], so each passes on a transposed view. An argument with the op's default value is not passed at all, so any
# `others` ask for something that we do not have.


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
    used = None if out_dtype is torch.int32 else scale  # int32 sums are not scaled
    tensors = present(x=x, weight=weight.mT, bias=bias, scale=used, token_scale=pertoken_scale)
    return try_kernel(tensors, Options("quant_linear", out_dtype), table)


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
    vectors = {"bias": bias, "scale": scale, "token_scale": per_token_scale}
    tensors = {"x": x[0], "weight": weight[0].mT, "counts": group_list}
    tensors |= {name: listed[0] for name, listed in vectors.items() if listed}
    y = try_kernel(tensors, Options("grouped_linear", out_dtype, group_list_type == TOTALS), table)
    return None if y is None else [y]


def bmm(table: Table, a: Tensor, b: Tensor) -> Tensor | None:
    return try_kernel({"x": a, "weight": b}, BMM, table)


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
    if x.numel() and x.shape[1] > 1 and _copy_eats_gain(table, problem_of({"x": x, "weight": weight}, BMM)):
        return _leave("fused with a transpose")
    y = bmm(table, x, weight)
    return None if y is None else y.transpose(0, 1).contiguous()


@lru_cache(1024)
def _copy_eats_gain(table: Table, problem: Problem) -> bool:
    moved_bytes = 2 * problem.batch * problem.m * problem.n * DTYPE_BYTES[problem.out_dtype]
    copy_us = SHIPPED_PROFILE.launch_us + moved_bytes / chip(table.soc).hbm_gb_s / 1000
    return 0 < table.choose(problem).gain_us <= copy_us


def _leave(reason: str, /, *_: Any, **__: Any) -> Any:
    count_fallback(reason)


HOOKS: dict[str, dict[str, Callable[..., Any]]] = {
    "W8A8": {"npu::npu_quant_matmul": quant_matmul},
    "experts": {"npu::npu_grouped_matmul": grouped_matmul},
    "batched": {"aten::bmm": bmm, "npu::npu_transpose_batchmatmul": transpose_batchmatmul},
}
