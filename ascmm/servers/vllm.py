"""The plug-in for vllm-ascend. vLLM calls `register` in each of its processes, and only workers go further.

Nothing here may stop a server: whatever goes wrong is one line in its log.
"""

import logging
import os
from collections.abc import Callable
from functools import wraps
from importlib import metadata
from typing import Any

log = logging.getLogger("vllm.ascmm")  # under vLLM's own logger, which has its format and level

KNOWN_RELEASE = "0.23"  # of both vllm and vllm-ascend


def register() -> None:
    """Have each worker serve the table in ASCMM_DB, once it has its device."""
    if not (path := os.environ.get("ASCMM_DB")):
        return
    if reason := _why_not():
        log.warning("ascmm is off: %s", reason)
    else:
        _or_log(_watch_workers, path)


def _why_not() -> str | None:
    if os.environ.get("VLLM_BATCH_INVARIANT", "0").strip() not in ("", "0"):
        return "VLLM_BATCH_INVARIANT is set, and a tuned kernel's sums depend on the batch size"
    for package in ("vllm-ascend", "vllm"):
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            return f"{package} is not installed"
        if not version.startswith(f"{KNOWN_RELEASE}."):
            return f"it knows {package} {KNOWN_RELEASE}, and this is {version}"
    return None


def _watch_workers(path: str) -> None:
    # Every executor starts its workers through this class. vllm-ascend's own is too heavy to import everywhere.
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device = WorkerWrapperBase.init_device

    @wraps(init_device)
    def init_device_and_serve(wrapper: Any) -> None:
        init_device(wrapper)
        _or_log(_serve, wrapper.worker, path)

    init_device_and_serve.serves_ascmm = True  # type: ignore[attr-defined]
    if not hasattr(init_device, "serves_ascmm"):  # vLLM may load a plug-in twice
        WorkerWrapperBase.init_device = init_device_and_serve


def _serve(worker: Any, path: str) -> None:
    from ascmm.servers.vllm_worker import serve

    serve(worker, path)


def _or_log(step: Callable[..., None], *arguments: Any) -> None:
    try:
        step(*arguments)
    except Exception as error:
        log.warning("ascmm is off: %s", " ".join(str(error).split()) or type(error).__name__)
