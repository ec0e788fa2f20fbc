"""One vLLM worker's start: hook its matmuls, check our kernels before the graphs' capture, and log what is served."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ascmm.dispatch import misses
from ascmm.dispatch.counting import stats
from ascmm.dispatch.operands import LINEAR
from ascmm.dispatch.ops import try_kernel
from ascmm.dispatch.warming import served_problems
from ascmm.lookup.active import local_soc, use
from ascmm.lookup.table import Table, load
from ascmm.servers import hooks

log = logging.getLogger("vllm.ascmm.worker")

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


def serve(worker: Any, path: str) -> None:
    """Raises, and leaves the server as it was, if the table cannot be read or a hook does not fit."""
    table = load(path, soc=local_soc())
    capture_graphs = worker.compile_or_warm_up_model
    with ExitStack() as undo:
        installed = {kind: undo.enter_context(hooks.serving(kind, table)) for kind in hooks.HOOKS}
        installed["linear"] = undo.enter_context(serving_linear(table))
        undo.pop_all()
    use(table)
    worker.ascmm_hooks = installed  # they last as long as the worker

    def compile_or_warm_up_model() -> Any:
        try:
            problems = served_problems(table, _captured_rows(worker.vllm_config), "npu", worker.get_model())
            installed["fused"] = hooks.counting(FUSED)  # only now has vllm-ascend loaded its own operators
        except Exception as error:
            log.warning("ascmm cannot compile ahead of the graphs: %s", error)
            return capture_graphs()
        result = capture_graphs()
        served = Counter(map(hooks.kind_of, problems & {winner.problem for winner in table.winners}))
        log.info("%s", _summary(table.path, served))
        # A hook costs host time on every eager call. One that only counts has now done its job.
        if not misses.is_logging():
            for kind in installed.keys() - served.keys():
                installed[kind].close()
        return result

    worker.compile_or_warm_up_model = compile_or_warm_up_model


def serving_linear(table: Table) -> ExitStack:
    """Send vLLM's unquantised layers to the table, until the result is closed."""
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm_ascend.ops.linear import unquantized_gemm

    def try_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        tensors = {"x": x, "weight": weight} if bias is None else {"x": x, "weight": weight, "bias": bias}
        return try_kernel(tensors, LINEAR, table)

    def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = try_linear(x, weight, bias)
        return unquantized_gemm(x, weight, bias) if y is None else y

    # The head goes through no op of its own.
    def head(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = None if torch.compiler.is_compiling() else try_linear(x, layer.weight, bias)
        return servers_head(method, layer, x, bias) if y is None else y

    # Nor do the few layers that vllm-ascend leaves to vLLM's own classes, such as DeepSeek's router.
    def linear(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dim() != 2:  # the op is traced as if x were a matrix
            return servers_linear(method, layer, x, bias)
        return torch.ops.vllm.unquantized_gemm(x, layer.weight, bias)

    servers_linear, servers_head = UnquantizedLinearMethod.apply, UnquantizedEmbeddingMethod.apply
    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(UnquantizedLinearMethod, "apply", linear))
        undo.enter_context(mock.patch.object(UnquantizedEmbeddingMethod, "apply", head))
        hooks.replace_kernel(undo, "vllm::unquantized_gemm", gemm)
        return undo.pop_all()


def _captured_rows(vllm_config: Any) -> list[int]:
    """The M of the matmuls in the graphs. Experts get a row for each token and each expert that it chose."""
    tokens = vllm_config.compilation_config.cudagraph_capture_sizes or []
    chosen = getattr(vllm_config.model_config.hf_text_config, "num_experts_per_tok", None) or 1
    return sorted({*tokens, *(size * chosen for size in tokens)})


def _summary(path: Path, served: Mapping[str, int]) -> str:
    counts = stats()
    return (
        f"ascmm serves {sum(served.values())} tuned shapes from {path} ({_listed(served)}). "
        f"So far {counts.exact + counts.nearest + counts.default} calls ran its kernels, and "
        f"{sum(counts.fallbacks.values())} stayed with the server ({_listed(counts.fallbacks)})."
    )


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items())) or "none"
