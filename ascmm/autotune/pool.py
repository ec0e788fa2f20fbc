"""The devices of one run, and the threads that keep them busy."""

import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from ascmm.autotune.device import Device
from ascmm.autotune.worker import StopSignal
from ascmm.errors import BackendError

log = logging.getLogger(__name__)
T = TypeVar("T")


class DevicePool:
    """Starts the devices, and ends every one of them with the `with` block."""

    def __init__(self, devices: Sequence[Device], stop: StopSignal) -> None:
        self._devices, self._stop = devices, stop
        self._working = list(devices)
        self._idle: queue.SimpleQueue[Device | BackendError] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(max(1, len(devices)))

    def __enter__(self) -> "DevicePool":
        try:
            list(self._threads.map(self._start, self._devices))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.halt()
        with ThreadPoolExecutor() as closers:
            list(closers.map(lambda device: device.channel.close(), self._devices))

    def halt(self) -> None:
        """Drop the calls in flight, and wait for the tasks that made them."""
        self._stop.set()
        self._idle.put(BackendError("the run has ended"))
        self._threads.shutdown(cancel_futures=True)

    def run(self, tasks: Sequence[Callable[[Device], T]]) -> Iterator[T]:
        """Start the tasks in order, and yield their results as they end. A task whose device is lost starts
        again on another."""
        for future in as_completed([self._threads.submit(self._run_on_idle_device, task) for task in tasks]):
            yield future.result()

    def _start(self, device: Device) -> None:
        try:
            device.channel.start()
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
