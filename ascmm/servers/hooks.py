"""Where vllm-ascend's matmuls are caught.

A hook replaces the NPU kernel of a torch op, and falls back to the kernel that it replaced. The op itself stays, so
traced graphs, fusion passes and vLLM's compile cache are the same with and without it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.linear import try_linear
from ascmm.errors import InputError
from ascmm.lookup.table import Table
from ascmm.records import Problem
from ascmm.servers import calls

NPU = "PrivateUse1"
KINDS = ("linear", "W8A8", "experts", "batched")
# Matmuls that the server does in one kernel with an activation, a collective, attention's inputs or a dequantisation.
FUSED = (
    "_C_ascend::batch_matmul_transpose",
    "_C_ascend::dispatch_ffn_combine",
    "_C_ascend::dispatch_gmm_combine_decode",
    "_C_ascend::grouped_matmul_swiglu_quant_v2",
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz",
    "_C_ascend::grouped_matmul_swiglu_quant_weight_nz_tensor_list",
    "_C_ascend::matmul_allreduce_add_rmsnorm",
    "_C_ascend::mla_preprocess",
    "npu::npu_mm_all_reduce_base",
    "npu::npu_mm_reduce_scatter_base",
    "npu::npu_weight_quant_batchmatmul",
)


def kind_of(problem: Problem) -> str:
    if problem.groups > 1:
        return "experts"
    if problem.batch > 1:
        return "batched"
    return "W8A8" if problem.dtype == "int8" else "linear"


def serving(kind: str, table: Table) -> ExitStack:
    """Send the server's matmuls of this kind to the table, until the result is closed."""
    with ExitStack() as undo:
        if kind == "linear":
            _serve_linear(undo, table)
        elif kind == "W8A8":
            _try_first(undo, "npu::npu_quant_matmul", partial(calls.quant_matmul, table))
            _widen_scales(undo, "AscendW8A8DynamicLinearMethod", "weight_scale")
        elif kind == "experts":
            _try_first(undo, "npu::npu_grouped_matmul", partial(calls.grouped_matmul, table))
            _widen_scales(undo, "AscendW8A8DynamicFusedMoEMethod", "w2_weight_scale")
        else:
            _try_first(undo, "aten::bmm", partial(calls.bmm, table))
            _try_first(undo, "npu::npu_transpose_batchmatmul", partial(calls.transpose_batchmatmul, table))
        return undo.pop_all()


def counting_fused() -> ExitStack:
    """Count the calls of the fused ops that this server has, until the result is closed."""
    with ExitStack() as undo:
        for op in FUSED:
            namespace, name = op.split("::")
            if hasattr(getattr(torch.ops, namespace), name):
                _try_first(undo, op, partial(_count, f"fused in {name}"))
        return undo.pop_all()


def _count(reason: str, *_: Any, **__: Any) -> None:
    count_fallback(reason)


def _serve_linear(undo: ExitStack, table: Table) -> None:
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm_ascend.ops.linear import unquantized_gemm

    def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = try_linear(x, weight, bias, table)
        return unquantized_gemm(x, weight, bias) if y is None else y

    # The head goes through no op of its own.
    def head(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = None if torch.compiler.is_compiling() else try_linear(x, layer.weight, bias, table)
        return servers_head(method, layer, x, bias) if y is None else y

    # Nor do the few layers that vllm-ascend leaves to vLLM's own classes, such as DeepSeek's router.
    def linear(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dim() != 2:  # the op is traced as if x were a matrix
            return servers_linear(method, layer, x, bias)
        return torch.ops.vllm.unquantized_gemm(x, layer.weight, bias)

    servers_linear = UnquantizedLinearMethod.apply
    undo.enter_context(mock.patch.object(UnquantizedLinearMethod, "apply", linear))
    servers_head = UnquantizedEmbeddingMethod.apply
    undo.enter_context(mock.patch.object(UnquantizedEmbeddingMethod, "apply", head))
    _replace_kernel(undo, "vllm::unquantized_gemm", gemm)


def _try_first(undo: ExitStack, op: str, ours: Callable[..., Any]) -> None:
    """`ours` takes the op's arguments, and gives None where the op's own kernel is to run."""
    theirs = torch.library.get_kernel(op, NPU).call_boxed

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        try:
            result = ours(*arguments, **options)
        except InputError:  # the op takes more types and shapes than we do, and has its own errors for the rest
            count_fallback("unsupported call")
            result = None
        return theirs(keys, *arguments, **options) if result is None else result

    _replace_kernel(undo, op, kernel, with_keyset=True)


def _replace_kernel(undo: ExitStack, op: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
    namespace, name = op.split("::")
    library = undo.enter_context(torch.library._scoped_library(namespace, "IMPL"))
    library.impl(name, kernel, NPU, with_keyset=with_keyset, allow_override=True)


def _widen_scales(undo: ExitStack, scheme: str, scale: str) -> None:
    """Our kernels read fp32 scales. Convert this one whenever the server prepares its layer, not on every call."""
    from vllm_ascend.quantization.methods import w8a8_dynamic

    prepare = getattr(w8a8_dynamic, scheme).process_weights_after_loading

    def prepare_and_widen(method: Any, layer: Any) -> None:
        prepare(method, layer)
        if hasattr(layer, scale):
            calls.widen(getattr(layer, scale))

    undo.enter_context(
        mock.patch.object(getattr(w8a8_dynamic, scheme), "process_weights_after_loading", prepare_and_widen)
    )
