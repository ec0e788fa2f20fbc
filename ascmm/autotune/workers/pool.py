"""The devices of one run, and the threads that keep them busy."""

import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import TypeVar

from ascmm.autotune.workers.device import Device
from ascmm.autotune.workers.host import Host
from ascmm.autotune.workers.process import StopSignal
from ascmm.errors import BackendError

log = logging.getLogger(__name__)
T = TypeVar("T")


class DevicePool:
    def __init__(self, host: Host, devices: Sequence[Device], stop: StopSignal) -> None:
        self.host, self.devices, self.stop = host, devices, stop
        self._idle: queue.SimpleQueue[Device | BackendError] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(len(devices))

    def devices_for(self, tasks: int) -> list[Device]:
        """No more simulators than tasks; but all NPUs, since one may be taken or broken."""
        return list(self.devices[:tasks] if self.host.traits.simulated or not tasks else self.devices)

    @contextmanager
    def started(self, tasks: int) -> Iterator[None]:
        """Start the devices for so many tasks, and end every one of them with the `with` block."""
        self._working = self.devices_for(tasks)
        try:
            list(self._threads.map(self._start, list(self._working)))
            yield
        finally:
            self.halt()
            with ThreadPoolExecutor() as closers:
                list(closers.map(lambda device: device.worker.close(), self.devices))

    def halt(self) -> None:
        """Drop the calls in flight, and wait for the tasks that made them."""
        self.stop.set()
        self._idle.put(BackendError("the run has ended"))
        self._threads.shutdown(cancel_futures=True)

    def run(self, tasks: Sequence[Callable[[Device], T]]) -> Iterator[T]:
        """Start the tasks in order, and yield their results as they end. A task whose device is lost starts
        again on another."""
        for future in as_completed([self._threads.submit(self._run_on_idle_device, task) for task in tasks]):
            yield future.result()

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
