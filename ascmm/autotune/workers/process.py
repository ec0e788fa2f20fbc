"""A disposable process that holds a back end, so that a crash or a hang costs only that process.

It is a plain subprocess: `multiprocessing` would run the caller's script again in each worker.
"""

import fcntl
import gc
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection, Pipe
from typing import Any

from threadpoolctl import threadpool_limits

from ascmm.autotune.workers.host import Host
from ascmm.backends import Backend, DeviceFault
from ascmm.backends.host import python_command
from ascmm.errors import AscmmError, BackendError, CannotRun
from ascmm.search_spaces import load_plugins

START_TIMEOUT_S = 300  # torch_npu and a device take a while to come up
EXIT_TIMEOUT_S = 5
POLL_S = 0.1
GC_THRESHOLD = 20_000  # new objects between collections; a trace makes many, and keeps nearly all


class Halted(Exception):
    """The run is ending, and the call in flight was dropped."""


@dataclass
class StopSignal:
    """Tells every waiting call that the run is over: once set, or at a time on the monotonic clock."""

    at: float = math.inf

    def set(self) -> None:
        self.at = -math.inf

    @property
    def is_set(self) -> bool:
        return time.monotonic() > self.at


class LocalWorker:
    """Passes calls to a back end in another process, which it replaces after each fault."""

    def __init__(self, host: Host, device: int, stop: StopSignal) -> None:
        self._host, self._device, self._stop = host, device, stop
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                python_command(f"from {__name__} import serve; serve({theirs.fileno()})"),
                stdin=subprocess.PIPE,  # it dies when this closes
                stdout=2,  # what a compiler prints must not get into the results
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        if fault := self._exchange((self._host, self._device), START_TIMEOUT_S):
            self.close(patience_s=0)
            raise BackendError(f"cannot open the {self._host.backend} back end: {fault.reason}")

    def call(self, backend: str, method: str, *arguments: Any, **options: Any) -> Any:
        """What the back end's method returns, or a `DeviceFault`."""
        if self._stop.is_set:
            raise Halted
        if self._process is None:
            self.start()
        return self._exchange((backend, method, arguments, options), self._host.timeout_s)

    def close(self, patience_s: float = EXIT_TIMEOUT_S) -> None:
        """End the process and its children. An idle one gets the time to clean up."""
        if process := self._process:
            self._process = None
            self._connection.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience_s)
            with process, suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _exchange(self, request: Any, timeout_s: float) -> Any:
        reply = self._await_reply(request, timeout_s)
        if isinstance(reply, Exception) and getattr(reply, "status", "") != "not run":
            self.close(patience_s=0)
        if isinstance(reply, Halted | AscmmError):
            raise reply
        return reply

    def _await_reply(self, request: Any, timeout_s: float) -> Any:
        assert self._process
        deadline = time.monotonic() + timeout_s
        with suppress(OSError):
            self._connection.send(request)
        while (code := self._process.poll()) is None:
            if self._stop.is_set:
                return Halted()
            if time.monotonic() > deadline:
                return DeviceFault("timeout", f"no answer within {timeout_s:g} s")
            try:
                if self._connection.poll(POLL_S):
                    return self._connection.recv()
            except (EOFError, OSError):  # it is dying
                time.sleep(POLL_S)
        return DeviceFault("crashed", f"the worker died: {signal.strsignal(-code) if code < 0 else f'exit {code}'}")


def serve(descriptor: int) -> None:
    """The worker's side."""
    _die_with_driver()
    connection = Connection(descriptor)

    @cache
    def backend(name: str) -> Backend:
        load_plugins(host.plugins)
        opened = host.open_backend(name, device=device)
        threadpool_limits(1)  # the other cores belong to the other workers
        gc.freeze()  # or every collection goes through all that the imports have made
        gc.set_threshold(GC_THRESHOLD)
        return opened

    def prepare() -> None:
        backend(host.backend)

    def perform(name: str, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return getattr(backend(name), method)(*arguments, **options)

    with suppress(EOFError, ConnectionError):
        host, device = connection.recv()
        connection.send(_outcome(prepare, passing=AscmmError))
        while True:
            connection.send(_outcome(perform, *connection.recv(), passing=BackendError))


def _outcome(action: Callable[..., Any], *arguments: Any, passing: type[Exception]) -> Any:
    try:
        return action(*arguments)
    except DeviceFault as fault:
        return fault
    except CannotRun as error:
        return DeviceFault("not run", str(error))
    except passing as error:
        return error
    except Exception as error:
        return DeviceFault("crashed", f"{type(error).__name__}: {error}")


def _die_with_driver() -> None:
    """Have Linux kill this process group when the driver's end of stdin closes, even if we hang in C."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
