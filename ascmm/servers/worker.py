"""One worker's start: hook its matmuls, compile before its graphs are captured, and say what is served."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ascmm.dispatch import misses
from ascmm.dispatch.counting import stats
from ascmm.dispatch.routing import is_served, warm_up
from ascmm.lookup.active import local_soc, use
from ascmm.lookup.table import Table, load
from ascmm.records import Problem
from ascmm.servers import calls, hooks

log = logging.getLogger("vllm.ascmm.worker")

WEIGHT_UPDATES = ("update_weights", "finish_weight_update", "reload_weights", "wake_up")  # methods of a worker


def serve(worker: Any, path: str) -> None:
    """Raises, and leaves the server as it was, if the table cannot be read or a hook does not fit."""
    table = load(path, soc=local_soc())
    capture_graphs = worker.compile_or_warm_up_model
    with ExitStack() as undo:
        installed = {kind: undo.enter_context(hooks.serving(kind, table)) for kind in hooks.KINDS}
        undo.pop_all()
    use(table)
    worker.ascmm_hooks = installed  # they last as long as the worker

    def compile_or_warm_up_model() -> Any:
        served: Counter[str] = Counter()
        try:
            warm_up(table, m=_captured_rows(worker.vllm_config))
            served = _served_shapes(table)
            installed["fused"] = hooks.counting_fused()  # only now has vllm-ascend loaded its own operators
        except Exception as error:
            log.warning("ascmm cannot compile ahead of the graphs: %s", error)
            return capture_graphs()
        result = capture_graphs()
        log.info("%s", _summary(table.path, served))
        # A hook costs host time on every eager call. One that only counts has now done its job.
        if not misses.is_logging():
            for kind in installed.keys() - served.keys():
                installed[kind].close()
        return result

    worker.compile_or_warm_up_model = compile_or_warm_up_model
    for name in WEIGHT_UPDATES:
        if update := getattr(worker, name, None):
            setattr(worker, name, partial(_update_scales_too, update))


def _update_scales_too(update: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    result = update(*arguments, **options)
    calls.widen_all_again()
    return result


def _captured_rows(vllm_config: Any) -> list[int]:
    """The M of the matmuls in the graphs. Experts get a row for each token and each expert that it chose."""
    tokens = vllm_config.compilation_config.cudagraph_capture_sizes or []
    chosen = getattr(vllm_config.model_config.hf_text_config, "num_experts_per_tok", None) or 1
    return sorted({*tokens, *(size * chosen for size in tokens)})


def _served_shapes(table: Table) -> Counter[str]:
    """How many tuned shapes of each kind run one of our kernels on this device."""
    problems = {each.problem for each in table.winners if isinstance(each.problem, Problem)}
    return Counter(map(hooks.kind_of, filter(partial(is_served, table, torch.empty(0, device="npu").device), problems)))


def _summary(path: Path, served: Mapping[str, int]) -> str:
    counts = stats()
    return (
        f"ascmm serves {sum(served.values())} tuned shapes from {path} ({_listed(served)}). "
        f"So far {counts.exact + counts.nearest + counts.default} calls ran its kernels, and "
        f"{sum(counts.fallbacks.values())} stayed with the server ({_listed(counts.fallbacks)})."
    )


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items())) or "none"
