"""A device whose times come from the cost model, and which can crash, hang, lie, drift and add noise."""

import os
import signal
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ascmm.autotune.workers.pool import PROBE
from ascmm.backends import DeviceFault
from ascmm.errors import BackendError, CannotRun
from ascmm.records import VENDOR, Measurement
from ascmm.search_spaces import estimate_us, family


def matches(config, pattern):
    return pattern is not None and pattern.items() <= config.items()


@dataclass
class Fake:
    """Each fault strikes the configs that hold all items of its pattern."""

    segfault: dict | None = None
    fault: dict | None = None
    hang: dict | None = None
    lie: dict | None = None  # ten times as fast, and wrong
    unfinished: dict | None = None  # its check is cut short
    unknown: dict | None = None  # the simulator cannot run it, so it is checked by its numbers alone
    poison: dict | None = None  # runs well, and makes the process fault at its next call
    host_failure: dict | None = None  # raises `host_error`, or kills the worker if that is a signal
    host_error: BaseException | int = signal.SIGKILL
    broken_devices: tuple = ()
    locked_devices: tuple = ()
    missing_backend: str = ""
    times_us: list = field(default_factory=list)  # (pattern, time), before the cost model
    slowdown: float = 1.0
    vendor_us: float = 1e6
    noise: float = 0.0
    drift: float = 0.0  # each sample is slower than the last by this part
    delay_s: float = 0.0
    journal: Path | None = None  # gets a line for each config that is run
    seed: int = 0

    def open(self, name, soc, *, device=0, profile=None):
        if device in self.locked_devices:
            raise BackendError(f"another tuner holds device {device}")
        return FakeBackend(self, device)

    def runs(self):
        """The lines of the journal, each as (pid, back end, problem, config, samples)."""
        lines = self.journal.read_text().splitlines() if self.journal.exists() else []
        return [tuple(line.split("|")) for line in lines]

    def hangs(self):
        """How many processes have hung. Each leaves a mark beside the journal."""
        return len(list(self.journal.parent.glob("hung-*")))

    def true_us(self, problem, target, config):
        for pattern, time_us in self.times_us:
            if matches(config, pattern):
                return time_us * self.slowdown
        if config == VENDOR:
            return self.vendor_us * self.slowdown
        schedule = family(config.family).schedule(problem, target, config.knobs)
        quirk = 1 + zlib.crc32(str(config).encode()) % 1000 / 5000
        return estimate_us(problem, target, schedule) * quirk * self.slowdown


class FakeBackend:
    def __init__(self, fake, device):
        self.fake, self.poisoned = fake, device in fake.broken_devices
        self.random = np.random.default_rng(fake.seed)
        self.clock = 1.0

    def measure(self, problem, target, configs, *, samples=20, leader_us=None, known=None):
        if target.backend == self.fake.missing_backend:
            raise CannotRun("it cannot time this kernel")
        if self.poisoned:
            raise DeviceFault("crashed", "the device is in a bad state")
        times_us = np.array([self.run(problem, target, config, samples) for config in configs])
        if target.backend != "npu":
            return [Measurement("ok", float(time_us)) for time_us in times_us]
        clocks = self.clock * (1 + self.fake.drift) ** np.arange(samples * len(configs))
        self.clock = clocks[-1]
        noise = self.random.lognormal(0, self.fake.noise, len(clocks))
        columns = (times_us * (clocks * noise).reshape(samples, -1)).T.tolist()
        return [
            self.judged(config, float(np.median(column)), tuple(column))
            for config, column in zip(configs, columns, strict=True)
        ]

    def measure_together(self, requests):
        return [self.measure(**request._asdict()) for request in requests]

    def hazards(self, problem, target, config):
        return Measurement("ok")

    def check(self, problem, target, config):
        (timing,) = self.measure(problem, target, [config], samples=1)
        return self.judged(config, timing.latency_us, timing.samples_us)

    def judged(self, config, latency_us, samples_us):
        if matches(config, self.fake.lie):
            return Measurement("wrong", reason="the output differs from the reference", checked=True)
        unfinished, unknown = matches(config, self.fake.unfinished), matches(config, self.fake.unknown)
        reason = "not checked on 3 cores" if unfinished else "not checked for hazards" * unknown
        return Measurement("ok", latency_us, reason, samples_us, checked=not unfinished)

    def run(self, problem, target, config, samples):
        fake = self.fake
        if fake.journal:
            with fake.journal.open("a") as journal:
                journal.write(f"{os.getpid()}|{target.backend}|{problem}|{config}|{samples}\n")
        if matches(config, fake.segfault):
            os.kill(os.getpid(), signal.SIGSEGV)
        if matches(config, fake.host_failure) and problem != PROBE:
            if isinstance(fake.host_error, int):
                os.kill(os.getpid(), fake.host_error)
            raise fake.host_error
        if matches(config, fake.fault):
            raise DeviceFault("crashed", "the cube core raised an exception")
        if matches(config, fake.hang):
            fake.journal.with_name(f"hung-{os.getpid()}").touch()
            time.sleep(600)
        time.sleep(fake.delay_s)
        self.poisoned |= matches(config, fake.poison)
        return fake.true_us(problem, target, config) / (10 if matches(config, fake.lie) else 1)


class InlineWorker:
    """A `LocalWorker` with no process, for the tests that are not about processes."""

    def __init__(self, host, device, stop):
        self.host, self.device, self.backend = host, device, None

    def start(self):
        self.backend = self.host.open_backend(self.host.backend, device=self.device)

    def call(self, backend, method, *arguments, **options):
        if not self.backend:
            self.start()
        try:
            return getattr(self.backend, method)(*arguments, **options)
        except DeviceFault as fault:
            self.start()
            return fault
        except CannotRun as error:
            return DeviceFault("not run", str(error))

    def close(self):
        self.backend = None


def install(fake, assign=setattr, *, processes):
    """Make every back end of this process's tuner the fake."""
    from ascmm.autotune import workers
    from ascmm.hardware import DEFAULT_SOC, chip

    def choose(name, soc):
        facts = chip(soc or DEFAULT_SOC)
        return "sim" if name == "auto" else name, facts.soc, facts.cores

    assign(workers.host, "choose_backend", choose)
    assign(workers.host, "open_backend", fake.open)
    if not processes:
        assign(workers, "LocalWorker", InlineWorker)
    return fake
