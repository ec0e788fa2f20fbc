"""The plug-in for vllm-ascend. vLLM calls `register` in each of its processes, and only workers go further."""

import os
from collections.abc import Iterator
from functools import partial, wraps
from importlib import import_module, metadata
from pkgutil import resolve_name
from typing import Any, NamedTuple

from ascmm.servers import attempt, log, why_fails

PACKAGES = "vllm", "vllm-ascend", "torch", "torch_npu"
# Every executor starts its workers through this class. vllm-ascend's own is too heavy to import in each process.
WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
WORKER = "vllm_ascend.worker.worker:NPUWorker"
WORKER_METHODS = "load_model", "get_model", "compile_or_warm_up_model", "execute_model", "shutdown"


class Server(NamedTuple):
    versions: dict[str, str | None]  # None for a package that is not installed
    hooks: dict[str, str]  # why each does not fit this server, or ""
    warnings: list[str]


def register() -> None:
    """Have each worker serve the table in ASCMM_DB, and log to ASCMM_MISSES what it lacks. One of them is enough."""
    path = os.environ.get("ASCMM_DB")
    if not path and not os.environ.get("ASCMM_MISSES"):
        return
    if os.environ.get("VLLM_BATCH_INVARIANT", "0").strip() not in ("", "0"):
        log.warning("ascmm is off: VLLM_BATCH_INVARIANT is set, and a tuned kernel's sums depend on the batch size")
    elif not _version("vllm-ascend"):
        log.warning("ascmm is off: vllm-ascend is not installed")
    else:
        attempt(partial(_watch_workers, path))


def describe_server() -> Server:
    """The server that is installed here, and which of our hooks fit it. It imports vllm-ascend, which takes a while."""
    versions = {package: _version(package) for package in PACKAGES}
    if not all(versions.values()):
        return Server(versions, {}, [f"{package} is not installed" for package in PACKAGES if not versions[package]])
    if reason := why_fails(partial(import_module, "torch_npu")):  # a second try would fail with another error
        return Server(versions, {}, [f"torch_npu does not load. Have you sourced CANN's set_env.sh? {reason}"])
    methods = [f"{WRAPPER}.init_device", *(f"{WORKER}.{name}" for name in WORKER_METHODS)]
    hooks = {name.partition(":")[2]: why_fails(partial(resolve_name, name)) for name in methods}

    from ascmm.runtime.fallback import server_ops
    from ascmm.servers.calls import READERS
    from ascmm.servers.hooks import why_unfit

    server_ops()
    hooks |= {op: why_unfit(op, read) for ops in READERS.values() for op, read in ops.items()}
    return Server(versions, hooks, list(_warnings()))


def _warnings() -> Iterator[str]:
    """What does not go together in this install, or would keep the plug-in from loading."""
    vllm, ascend = (metadata.version(package).split(".")[:2] for package in ("vllm", "vllm-ascend"))
    if vllm != ascend:
        yield f"vllm-ascend {'.'.join(ascend)} is made for the same release of vllm, not {'.'.join(vllm)}"
    for requirement in metadata.requires("vllm-ascend") or ():
        package, _, pinned = requirement.partition("+")[0].partition("==")  # a build's label does not count
        if package.replace("-", "_") in PACKAGES and metadata.version(package).partition("+")[0] != pinned:
            yield f"vllm-ascend asks for {requirement}, not {metadata.version(package)}"
    if not metadata.entry_points(group="vllm.general_plugins", name="ascmm"):
        yield "vLLM will not find the plug-in until ascmm is installed with pip"
    if "ascmm" not in os.environ.get("VLLM_PLUGINS", "ascmm").split(","):
        yield "VLLM_PLUGINS leaves out ascmm, so vLLM will not load the plug-in"


def _watch_workers(path: str | None) -> None:
    wrapper_class = resolve_name(WRAPPER)
    init_device = wrapper_class.init_device

    @wraps(init_device)
    def init_device_and_serve(wrapper: Any, *arguments: Any, **options: Any) -> Any:
        result = init_device(wrapper, *arguments, **options)
        attempt(partial(_serve, wrapper.worker, path))
        return result

    init_device_and_serve.serves_ascmm = True  # type: ignore[attr-defined]
    if not hasattr(init_device, "serves_ascmm"):  # vLLM may load a plug-in twice
        wrapper_class.init_device = init_device_and_serve


def _serve(worker: Any, path: str | None) -> None:
    from ascmm.servers.vllm_worker import Plugin

    worker.ascmm = Plugin(worker, path)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
