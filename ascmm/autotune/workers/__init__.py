"""Where trials run: a pool of devices, each behind a disposable worker process, on this host or on a Ray cluster."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec

from ascmm.autotune.workers.host import Host, WorkerOptions
from ascmm.autotune.workers.pool import DevicePool
from ascmm.autotune.workers.process import LocalWorker, StopSignal
from ascmm.errors import BackendError
from ascmm.hardware import EMBEDDED

MOST_DEFAULT_JOBS = 8  # one driver cannot keep more simulators busy


def open_pool(options: WorkerOptions) -> AbstractContextManager[DevicePool]:
    """The pool that the options ask for. None of its devices is started yet."""
    if options.ray is None:
        return nullcontext(_local_pool(Host.here(options), options))
    if not find_spec("ray"):
        raise BackendError("a cluster needs Ray: pip install 'ascmm[ray]'")
    from ascmm.autotune.workers.cluster import cluster_pool

    return cluster_pool(options.ray, options)


def _local_pool(host: Host, options: WorkerOptions) -> DevicePool:
    stop, jobs = StopSignal(), options.jobs or min(len(os.sched_getaffinity(0)), MOST_DEFAULT_JOBS)
    if host.traits.simulated:
        return DevicePool(host, {f"worker {index}": LocalWorker(host, 0, stop) for index in range(jobs)}, stop, [])
    devices = {f"device {number}": LocalWorker(host, number, stop) for number in options.devices or [0]}
    return DevicePool(host, devices, stop, [LocalWorker(replace(host, backend=EMBEDDED), 0, stop) for _ in range(jobs)])
