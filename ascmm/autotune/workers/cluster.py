"""Workers on a Ray cluster that is already running. Each actor holds one disposable worker on its node."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray

from ascmm.autotune.workers.host import Host, WorkerOptions
from ascmm.autotune.workers.pool import DevicePool
from ascmm.autotune.workers.process import POLL_S, Halted, LocalWorker, StopSignal
from ascmm.errors import AscmmError, BackendError, InputError
from ascmm.hardware import BACKEND_TRAITS, DEVICE, EMBEDDED
from ascmm.search_spaces import load_plugins, loaded_plugins

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 10
DESCRIBE_TIMEOUT_S = 120  # an actor whose resource another job holds never answers
# CANN does not support profiling under the ASCEND_RT_VISIBLE_DEVICES that Ray would set.
ACTOR_ENVIRONMENT = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1"}}


class WorkerActor(LocalWorker):
    def __init__(self) -> None:
        """Nothing yet, since Ray would report an error here as the loss of the actor."""

    def describe(self, options: WorkerOptions, plugins: list[Path | bytes]) -> tuple[str, Host]:
        os.environ.pop("ASCEND_RT_VISIBLE_DEVICES", None)  # Ray's ids are the physical ones
        npus = ray.get_runtime_context().get_accelerator_ids().get("NPU")
        try:
            load_plugins(plugins)
            host = Host.here(options)
        except AscmmError as error:
            raise type(error)(f"{socket.gethostname()}: {error}") from error
        super().__init__(host, int(npus[0]) if npus else 0, StopSignal())
        return f"{socket.gethostname()} " + (f"device {npus[0]}" if npus else f"pid {os.getpid()}"), host


class RemoteWorker:
    """A `LocalWorker` behind an actor. The loss of its node is a `BackendError`, never a config's fault."""

    def __init__(self, actor: Any, stop: StopSignal) -> None:
        self._actor, self._stop = actor, stop

    def start(self) -> None:
        self._await(self._actor.start.remote())

    def call(self, backend: str, method: str, *arguments: Any, **options: Any) -> Any:
        return self._await(self._actor.call.remote(backend, method, *arguments, **options))

    def close(self) -> None:
        ray.kill(self._actor)

    def _await(self, pending: Any) -> Any:
        while not self._stop.is_set:
            if ray.wait([pending], timeout=POLL_S)[0]:
                return _fetch(pending)
        raise Halted


@contextmanager
def cluster_pool(address: str, options: WorkerOptions) -> Iterator[DevicePool]:
    """One worker per `NPU` resource, or per CPU for a simulator, on the nodes that are alike."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints the cluster's events
        if not ray.is_initialized():
            _join(address)
            stack.callback(ray.shutdown)
        resources = ray.cluster_resources()
        if options.backend == "auto":
            options = replace(options, backend=DEVICE if resources.get("NPU") else EMBEDDED)
            log.info("Using the %s back end: the cluster has %d NPUs.", options.backend, resources.get("NPU", 0))
        if (traits := BACKEND_TRAITS.get(options.backend)) and not traits.simulated:
            count, needs = int(resources.get("NPU", 0)), {"num_cpus": 0, "resources": {"NPU": 1}}
        else:
            count, needs = min(int(resources.get("CPU", 0)), options.jobs or sys.maxsize), {"num_cpus": 1}
        actor_class = ray.remote(WorkerActor).options(runtime_env=ACTOR_ENVIRONMENT, **needs)
        actors = [actor_class.remote() for _ in range(count)]
        for actor in actors:
            stack.callback(ray.kill, actor)
        host, members = _commonest_host(actors, options)
        stop = StopSignal()
        yield DevicePool(host, {name: RemoteWorker(actor, stop) for name, actor in members.items()}, stop, [])


def _join(address: str) -> None:
    """Ray would start a cluster for some addresses, and retry a dead one for many minutes."""
    try:
        if address != "auto":
            parts = urlsplit(address if "://" in address else f"//{address}")
            if not parts.hostname or not parts.port:
                raise ValueError("it lacks a host or a port")
            socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_S).close()
        ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
    except ValueError as error:
        raise InputError(f"--ray takes HOST:PORT of a running cluster, or auto; not {address!r}: {error}") from error
    except (OSError, ray.exceptions.RayError) as error:
        raise BackendError(f"cannot join a Ray cluster at {address}: {error}") from error


def _commonest_host(actors: list[Any], options: WorkerOptions) -> tuple[Host, dict[str, Any]]:
    """The commonest kind of host, and its actors. Times of different chips or toolchains never mix."""
    pending = [actor.describe.remote(options, loaded_plugins()) for actor in actors]
    ready, _ = ray.wait(pending, num_returns=len(pending), timeout=DESCRIBE_TIMEOUT_S)
    found, errors = [], []
    for actor, each in zip(actors, pending, strict=True):
        try:
            if each not in ready:
                raise BackendError("its resource is in use")
            found.append((actor, *_fetch(each)))
        except AscmmError as error:
            errors.append(error)
            ray.kill(actor)
    if not (hosts := [host for _, _, host in found]):
        raise errors[0] if errors else BackendError("the Ray cluster has no resource for this back end")
    chosen = max(hosts, key=hosts.count)
    for reason in errors:
        log.warning("Leaving out a Ray worker: %s", reason)
    for actor, name, host in found:
        if host != chosen:
            log.warning("Leaving out %s: its chip, toolchain or kernels differ from the others'", name)
            ray.kill(actor)
    return chosen, {name: actor for actor, name, host in found if host == chosen}


def _fetch(pending: Any) -> Any:
    try:
        return ray.get(pending)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), AscmmError):
            raise cause from None  # without the traceback in which Ray wraps it
        raise BackendError(f"Ray lost the worker: {str(error).strip().splitlines()[-1]}") from error
