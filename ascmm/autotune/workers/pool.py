"""The devices of one run, each of which outlives its faults, and the threads that keep them busy."""

import logging
import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

from ascmm.autotune.workers.host import Host
from ascmm.autotune.workers.process import StopSignal
from ascmm.backends import DeviceFault, Request
from ascmm.errors import BackendError
from ascmm.hardware import EMBEDDED, Target
from ascmm.problems import AnyProblem, Problem
from ascmm.records import Config, Measurement
from ascmm.search_spaces import default_configs, families, family

log = logging.getLogger(__name__)

PROBE = Problem(64, 128, 128)
PROBE_TRIES = 3
# What Python, torch and the compiler say when memory or a disk fails them, and a worker that was ended from outside.
HOST_FAILURE = re.compile(
    r"MemoryError|bad_alloc|allocate memory|out of memory|failed to map segment|\[Errno \d+\]|No space left"
    r"|quota exceeded|File too large|the worker died: (Killed|Terminated|Hangup|Interrupt|exit|.*limit exceeded)"
)

T = TypeVar("T")
Task = TypeVar("Task")


def _blame(measurement: Measurement) -> Measurement:
    """A crash that the host caused says nothing of the config."""
    if measurement.status == "crashed" and HOST_FAILURE.search(measurement.reason):
        return replace(measurement, status="not run")
    return measurement


class Worker(Protocol):
    """`LocalWorker` on this host, `RemoteWorker` on another."""

    def start(self) -> None: ...
    def call(self, backend: str, method: str, *arguments: Any, **options: Any) -> Any: ...
    def close(self) -> None: ...


class Device:
    """A `Backend` whose crashes and hangs are measurements. A broken device raises `BackendError`."""

    def __init__(self, name: str, worker: Worker) -> None:
        self.name, self.worker = name, worker

    def measure(
        self, problem: AnyProblem, target: Target, configs: Sequence[Config], **options: Any
    ) -> list[Measurement]:
        measure: Callable[..., Any] = partial(self._call, "measure", problem, target, **options)
        if not isinstance(reply := measure(list(configs)), DeviceFault):
            return list(map(_blame, reply))
        suspect = configs[0] if len(configs) == 1 else reply.config
        return [_alone(partial(measure, [each]), reply if each == suspect else None) for each in configs]

    def measure_together(self, requests: Sequence[Request]) -> list[list[Measurement]]:
        """After a fault, each shape goes alone, to find the config that is to blame."""
        if len(requests) > 1:
            reply = self.worker.call(requests[0].target.backend, "measure_together", requests)
            if not isinstance(reply, DeviceFault):
                return [list(map(_blame, each)) for each in reply]
        return [self.measure(**request._asdict()) for request in requests]

    def check(self, problem: AnyProblem, target: Target, config: Config, method: str = "check") -> Measurement:
        return _alone(partial(self._call, method, problem, target, config))

    def _call(self, method: str, problem: AnyProblem, target: Target, subject: Any, **options: Any) -> Any:
        reply = self.worker.call(target.backend, method, problem, target, subject, **options)
        if isinstance(reply, DeviceFault) and reply.status != "not run":
            self._prove_sound(target)
        return reply

    def _prove_sound(self, target: Target) -> None:
        """A fault is held against a config only if the device can still run and check a plain one."""
        probes = default_configs(PROBE, target, families())
        for config in (probes * PROBE_TRIES)[:PROBE_TRIES]:
            reply = self.worker.call(target.backend, "check", PROBE, target, config)
            if not isinstance(reply, DeviceFault):
                return
        if probes:
            raise BackendError(f"{self.name} fails again and again, even on a small kernel: {reply.reason}")


def _alone(trial: Callable[[], Any], fault: DeviceFault | None = None) -> Measurement:
    """The result of one config's trial. `fault` is how that has already ended once."""
    reply = fault or trial()
    # An earlier kernel or an outside kill may have ended the worker, so a crash counts only if it recurs.
    # A hang takes too long to repeat.
    if isinstance(reply, DeviceFault) and reply.status == "crashed":
        reply = trial()
    if isinstance(reply, DeviceFault):
        reply = Measurement(reply.status, reason=reply.reason)
    return _blame(reply[0] if isinstance(reply, list) else reply)


class Screeners:
    """Simulators on the host's other cores, which look for hazards in configs that wait for a device."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers, self._own, unused = workers, threading.local(), iter(workers)
        # A thread, and so its worker, starts only when the others are busy.
        self.threads = ThreadPoolExecutor(
            len(workers) or 1, initializer=lambda: setattr(self._own, "worker", next(unused))
        )

    def begin(self, request: Request) -> dict[Config, Future[Measurement | None]]:
        new = (each for each in request.configs if each not in request.known and not family(each.family).needs_device)
        return {each: self.threads.submit(self._hazards, request, each) for each in new if self.workers}

    def _hazards(self, request: Request, config: Config) -> Measurement | None:
        """None after any fault. The device's own worker then looks, and the usual rules say whose fault it is."""
        try:
            reply = self._own.worker.call(EMBEDDED, "hazards", request.problem, request.target, config)
        except BackendError:
            return None
        return None if isinstance(reply, DeviceFault) else reply


class DevicePool:
    def __init__(
        self, host: Host, workers: Mapping[str, Worker], stop: StopSignal, screeners: Sequence[Worker]
    ) -> None:
        self.host, self.stop, self.screeners = host, stop, Screeners(screeners)
        self.devices = [Device(name, worker) for name, worker in workers.items()]
        self._idle: queue.SimpleQueue[Device | BackendError] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(len(workers))

    def devices_for(self, tasks: int) -> list[Device]:
        """No more simulators than tasks; but all NPUs, since one may be taken or broken."""
        return self.devices[: tasks if self.host.traits.simulated or not tasks else None]

    @contextmanager
    def started(self, tasks: int) -> Iterator[None]:
        """Start the devices for so many tasks, and end every one of them with the `with` block."""
        self._working = self.devices_for(tasks)
        try:
            list(self._threads.map(self._start, list(self._working)))
            yield
        finally:
            self.halt()
            workers = [*(device.worker for device in self.devices), *self.screeners.workers]
            with ThreadPoolExecutor() as closers:
                list(closers.map(lambda worker: worker.close(), workers))

    def halt(self) -> None:
        """Drop the calls in flight, and wait for the tasks that made them."""
        self.stop.set()
        self._idle.put(BackendError("the run has ended"))
        self._threads.shutdown(cancel_futures=True)
        self.screeners.threads.shutdown(cancel_futures=True)

    def run(self, work: Callable[[Task, Device], T], tasks: Iterable[Task]) -> Iterator[tuple[Task, T]]:
        """Start the tasks in order, and yield each as it ends. One whose device is lost starts again on another."""
        futures = {self._threads.submit(self._run_on_idle_device, partial(work, task)): task for task in tasks}
        for future in as_completed(futures):
            yield futures[future], future.result()

    def _start(self, device: Device) -> None:
        try:
            device.worker.start()
        except BackendError as error:
            self._give_up(device, error)
        else:
            self._idle.put(device)

    def _run_on_idle_device(self, task: Callable[[Device], T]) -> T:
        while isinstance(device := self._idle.get(), Device):
            try:
                result = task(device)
            except BackendError as error:
                self._give_up(device, error)
            else:
                self._idle.put(device)
                return result
        self._idle.put(device)  # for the next thread that waits
        raise device

    def _give_up(self, device: Device, error: BackendError) -> None:
        self._working.remove(device)
        if self._working:
            log.warning("Giving up %s: %s", device.name, error)
            return
        self._idle.put(error)
        raise error
