"""A back end that outlives its faults, and blames each on the config that caused it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from ascmm.autotune.space import default_configs
from ascmm.autotune.worker import Fault
from ascmm.errors import BackendError
from ascmm.records import Config, Measurement, Problem, Target
from ascmm.search_spaces import families

PROBE = Problem(64, 128, 128)
PROBE_TRIES = 3
# What Python, torch and the compiler say when memory or a disk fails them, and a worker that was ended from outside.
HOST_FAILURE = re.compile(
    r"MemoryError|bad_alloc|allocate memory|out of memory|failed to map segment|\[Errno \d+\]|No space left"
    r"|quota exceeded|File too large|the worker died: (Killed|Terminated|Hangup|Interrupt|exit|.*limit exceeded)"
)


def blame(measurement: Measurement) -> Measurement:
    """A crash that the host caused says nothing of the config."""
    if measurement.status == "crashed" and HOST_FAILURE.search(measurement.reason):
        return replace(measurement, status="not run")
    return measurement


class Channel(Protocol):
    """The way to a worker: `Worker` on this host, `RemoteWorker` on another."""

    def start(self) -> None: ...
    def call(self, method: str, problem: Problem, target: Target, subject: Any, **options: Any) -> Any: ...
    def close(self) -> None: ...


class Device:
    """A `Backend` whose crashes and hangs are measurements. A broken device raises `BackendError`."""

    def __init__(self, name: str, channel: Channel) -> None:
        self.name, self.channel = name, channel

    def measure(self, problem: Problem, target: Target, configs: Sequence[Config], **options: Any) -> list[Measurement]:
        def alone(config: Config) -> Measurement | Fault:
            reply = self._call("measure", problem, target, [config], **options)
            return reply if isinstance(reply, Fault) else reply[0]

        reply = self._call("measure", problem, target, list(configs), **options)
        if not isinstance(reply, Fault):
            return list(map(blame, reply))
        suspect = configs[0] if len(configs) == 1 else reply.config
        return [_confirmed(reply if each == suspect else alone(each), alone, each) for each in configs]

    def check(self, problem: Problem, target: Target, config: Config) -> Measurement:
        def alone(config: Config) -> Measurement | Fault:
            return self._call("check", problem, target, config)

        return _confirmed(alone(config), alone, config)

    def _call(self, method: str, problem: Problem, target: Target, subject: Any, **options: Any) -> Any:
        reply = self.channel.call(method, problem, target, subject, **options)
        if isinstance(reply, Fault) and reply.status != "not run":
            self._prove_sound(target)
        return reply

    def _prove_sound(self, target: Target) -> None:
        """A fault is held against a config only if the device can still run and check a plain one."""
        probes = default_configs(PROBE, target, [*families(), "vendor"])
        for config in (probes * PROBE_TRIES)[:PROBE_TRIES]:
            reply = self.channel.call("check", PROBE, target, config)
            if not isinstance(reply, Fault):
                return
        if probes:
            raise BackendError(f"{self.name} fails again and again, even on a small kernel: {reply.reason}")


def _confirmed(
    reply: Measurement | Fault, again: Callable[[Config], Measurement | Fault], config: Config
) -> Measurement:
    # An earlier kernel or an outside kill may have ended the worker, so a crash counts only if it recurs.
    # A hang is too dear to repeat.
    if isinstance(reply, Fault) and reply.status == "crashed":
        reply = again(config)
    return blame(Measurement(reply.status, reason=reply.reason) if isinstance(reply, Fault) else reply)
