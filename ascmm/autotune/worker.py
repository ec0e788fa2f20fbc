"""A disposable process that holds a back end, so that a crash or a hang costs only that process.

It is a plain subprocess: `multiprocessing` would run the caller's script again in each worker.
"""

import fcntl
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from ascmm.backends import DeviceFault
from ascmm.backends.base import Backend
from ascmm.errors import AscmmError, BackendError, CannotRun
from ascmm.records import Config, Problem, Status, Target
from ascmm.search_spaces import load_plugin, plugin_paths

START_TIMEOUT_S = 300  # torch_npu and a device take a while to come up
EXIT_TIMEOUT_S = 5
POLL_S = 0.1
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from ascmm.autotune.worker import serve; serve(int(sys.argv[1]))"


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


@dataclass(frozen=True)
class Fault:
    """A call that gave no result. `config` is the culprit, if the back end could tell."""

    status: Status
    reason: str
    config: Config | None = None


@dataclass(frozen=True)
class Recipe:
    """How a process comes by its back end. `open` takes the back end's name and a `device` keyword."""

    backend: str
    open: Callable[..., Backend]
    timeout_s: float
    plugins: list[Path] = field(default_factory=plugin_paths)


class Worker:
    """Passes calls to a back end in another process, which it replaces after each fault."""

    def __init__(self, recipe: Recipe, device: int, stop: StopSignal) -> None:
        self._recipe, self._device, self._stop = recipe, device, stop
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,  # its lifeline
                stdout=2,  # what a compiler prints must not get into the results
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        if fault := self._exchange((self._recipe, self._device), START_TIMEOUT_S):
            self.close(patience_s=0)
            raise BackendError(f"cannot open the {self._recipe.backend} back end: {fault.reason}")

    def call(self, method: str, problem: Problem, target: Target, subject: Any, **options: Any) -> Any:
        """What the back end's method returns, or a `Fault`."""
        if self._process is None:
            self.start()
        return self._exchange((method, problem, target, subject, options), self._recipe.timeout_s)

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
        if isinstance(reply, Exception) or (isinstance(reply, Fault) and reply.status != "not run"):
            self.close(patience_s=0)
        if isinstance(reply, Exception):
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
                return Fault("timeout", f"no answer within {timeout_s:g} s")
            try:
                if self._connection.poll(POLL_S):
                    return self._connection.recv()
            except (EOFError, OSError):  # it is dying
                time.sleep(POLL_S)
        return Fault("crashed", f"the worker died: {signal.strsignal(-code) if code < 0 else f'exit {code}'}")


def serve(descriptor: int) -> None:
    """The worker's side."""
    _die_with_driver()
    connection = Connection(descriptor)

    @cache
    def backend(name: str) -> Backend:
        for path in recipe.plugins:
            load_plugin(path)
        opened = recipe.open(name, device=device)
        threadpool_limits(1)  # the other cores belong to the other workers
        return opened

    def prepare() -> None:
        backend(recipe.backend)

    def perform(method: str, problem: Problem, target: Target, subject: Any, options: dict[str, Any]) -> Any:
        return getattr(backend(target.backend), method)(problem, target, subject, **options)

    with suppress(EOFError, ConnectionError):
        recipe, device = connection.recv()
        connection.send(_outcome(prepare, passing=AscmmError))
        while True:
            connection.send(_outcome(perform, *connection.recv(), passing=BackendError))


def _outcome(action: Callable[..., Any], *arguments: Any, passing: type[Exception]) -> Any:
    try:
        return action(*arguments)
    except DeviceFault as fault:
        return Fault(fault.status, str(fault), fault.config)
    except CannotRun as error:
        return Fault("not run", str(error))
    except passing as error:
        return error
    except Exception as error:
        return Fault("crashed", f"{type(error).__name__}: {error}")


def _die_with_driver() -> None:
    """Have Linux kill this process group when the driver's end of stdin closes, even if we hang in C."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
