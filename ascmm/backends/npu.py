"""The `npu` back end: checks and times configs on one device."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_npu
from filelock import BaseFileLock, FileLock, Timeout

from ascmm import runtime
from ascmm.backends import profiler, screening
from ascmm.backends.base import DeviceFault, Request, blaming
from ascmm.backends.profiler import Task
from ascmm.checks import comparison
from ascmm.checks.reference import Reference, reference_for
from ascmm.errors import BackendError
from ascmm.hardware import Target, chip
from ascmm.kernels.empty import EMPTY
from ascmm.operations.matmul import vendor_error
from ascmm.problems import AnyProblem, Problem, as_matmul
from ascmm.records import VENDOR, Config, Measurement
from ascmm.runtime import binaries, launcher
from ascmm.runtime.fallback import server_ops
from ascmm.runtime.launcher import Run
from ascmm.runtime.tensors import to_numpy, to_torch
from ascmm.search_spaces import resolve

KERNEL_TIMEOUT_S = 30
LOCK_PATIENCE_S = 2  # for a worker that has just been killed
WARM_UPS = 3
# A config this many times slower than the leader gets few samples. Its first time comes from stream events, which
# also count the host's delays, so the limit has room for those.
HOPELESS, HOST_DELAY_US, FEW_SAMPLES = 3, 500, 3

Tensors = dict[str, torch.Tensor]


class Turn(NamedTuple):
    """One sample of a profile."""

    config: Config
    run: Run
    inputs: Tensors
    cold: bool


class NpuBackend:
    def __init__(self, soc: str, device: int) -> None:
        if not 0 <= device < (count := torch_npu.npu.device_count()):
            raise BackendError(f"there is no NPU {device}: this host shows {count}, numbered from 0")
        self._lock = _lock(device)
        self._index, self._device = device, torch.device("npu", device)
        self._problem: AnyProblem | None = None
        self._inputs: Tensors = {}
        self._checks: list[Callable[[Config, Run], str | None]] = []  # one for each routing of the inputs
        server_ops()  # before CANN runs its first operator, and looks where further ones lie
        try:
            with blaming(None):
                torch_npu.npu.set_device(device)
                self._l2_filler = torch.empty((2 * chip(soc).l2_mib << 20) // 4, device=self._device)
                self._empty_kernel = launcher.bind(EMPTY, soc, device)
                self._mark()
                self._wait()
                # Last, since torch_npu opens the device on its first use, and then sets a timeout of its own.
                with suppress(AttributeError, RuntimeError):  # older releases let a hang run for nine minutes
                    torch_npu.npu.set_op_timeout_ms(KERNEL_TIMEOUT_S * 1000)
        except (DeviceFault, binaries.CompileError) as error:
            raise BackendError(f"NPU {device} cannot run an empty kernel: {error}") from error

    def measure(
        self, problem: AnyProblem, target: Target, configs: Sequence[Config], **options: Any
    ) -> list[Measurement]:
        return self.measure_together([Request(problem, target, configs, **options)])[0]

    def measure_together(self, requests: Sequence[Request]) -> list[list[Measurement]]:
        """As `measure` for each, in one profile. The inputs of all are on the device at once."""
        prepared = [self._prepare(request) for request in requests]
        order = [turn for _, turns in prepared for turn in turns]
        with blaming(None):
            tasks = profiler.record(partial(self._take_turns, order)) if order else []
        samples = iter(profiler.split_samples(tasks, EMPTY.kernel.__name__, len(order)))
        replies = []
        for (problem, target, configs, *_), (results, turns) in zip(requests, prepared, strict=True):
            timed = [(turn.config, next(samples)) for turn in turns]
            for config in dict.fromkeys(turn.config for turn in turns):
                own = [tasks for owner, tasks in timed if owner == config]
                results[config] = _with_times(results[config], config, _kernel_name(problem, target, config), own)
            replies.append([results[config] for config in configs])
        return replies

    def check(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        return self.measure(problem, target, [config])[0]

    def check_in_graph(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        """Whether a captured graph replays this launch, which is how a server runs it."""

        def replay(tensors: Tensors, arguments: Any) -> None:
            graph, blank = torch_npu.npu.NPUGraph(), tensors["y"].clone()
            with torch_npu.npu.graph(graph):
                runs[config](tensors, arguments)
            tensors["y"].copy_(blank)  # the launch may have run at once, and be missing from the graph
            graph.replay()
            torch_npu.npu.synchronize()

        runs: dict[Config, Run] = {}
        result = screening.judged(config, partial(self._admit, Request(problem, target, [config]), config, runs))
        with blaming(config):
            mismatch = result.status == "ok" and self._checks[0](config, replay)
        return Measurement("wrong", reason=mismatch) if mismatch else result

    def _prepare(self, request: Request) -> tuple[dict[Config, Measurement], list[Turn]]:
        """Each config's result, less its times, and the samples to take of those that passed."""
        problem, target, configs, samples, leader_us, _ = request
        runs: dict[Config, Run] = {}
        results = {
            each: screening.judged(each, partial(self._admit, request, each, runs)) for each in dict.fromkeys(configs)
        }
        if runs:
            self._load(problem, to_check=False)
        counts = {}
        for config, run in runs.items():
            with blaming(config):
                rough_us = min(self._rough_time_us(run) for _ in range(WARM_UPS))
            is_hopeless = leader_us is not None and rough_us > HOPELESS * leader_us + HOST_DELAY_US
            counts[config] = FEW_SAMPLES if is_hopeless else samples
        # In rounds, so that a drifting clock or a noisy neighbour weighs on all alike.
        order = (config for sample in range(samples) for config in runs if sample < counts[config])
        return results, [Turn(config, runs[config], self._inputs, target.cache == "cold") for config in order]

    def _admit(self, request: Request, config: Config, runs: dict[Config, Run]) -> Measurement:
        """Compile a config, and add it to `runs` if it is safe and right."""
        problem, target, result = request.problem, request.target, request.known.get(config)
        run = launcher.prepare(problem, target, resolve(problem, target, config), self._index)
        if not result or not result.checked:
            if (result := screening.screen(problem, target, config, result)).status != "ok":
                return result
            self._load(problem, to_check=True)
            for check in self._checks:
                if mismatch := check(config, run):
                    self._problem = None  # it may have written over its inputs, which the next config would pay for
                    return Measurement("wrong", reason=mismatch)
        runs[config] = run
        return result

    def _load(self, problem: AnyProblem, *, to_check: bool) -> None:
        if problem != self._problem or (to_check and not self._checks):
            reference = reference_for(problem)
            self._problem, self._inputs, self._checks = None, {}, []
            with blaming(None):
                self._inputs = {each.name: self._upload(reference.array(each.name)) for each in reference.inputs}
                if to_check:
                    self._checks = [self._prepare_check(each) for each in (reference, *reference.others())]
            self._problem = problem

    def _prepare_check(self, reference: Reference) -> Callable[[Config, Run], str | None]:
        """A matmul's reference is computed on the device, before any kernel could have damaged its inputs."""
        problem, indices = reference.problem, (spec.name for spec in reference.inputs if spec.role == "index")
        inputs = self._inputs | {name: self._upload(reference.array(name)) for name in indices}
        compare = comparison.prepare(problem, inputs, **reference.arguments) if isinstance(problem, Problem) else None

        def mismatch(config: Config, run: Run) -> str | None:
            tensors = inputs | {spec.name: self._upload(reference.blank(spec)) for spec in reference.outputs}
            run(tensors, reference.arguments)
            self._wait()
            if compare:
                return compare(tensors, vendor_error(as_matmul(problem)) if config == VENDOR else 0)
            return reference.mismatch({spec.name: to_numpy(tensors[spec.name]) for spec in reference.outputs}, config)

        return mismatch

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return to_torch(array).to(self._device)

    def _rough_time_us(self, run: Run) -> float:
        start, end = (torch_npu.npu.Event(enable_timing=True) for _ in range(2))
        start.record()
        run(dict(self._inputs))
        end.record()
        self._wait()
        return start.elapsed_time(end) * 1000

    def _take_turns(self, order: list[Turn]) -> None:
        for config, run, inputs, cold in order:
            with blaming(config):
                if cold:
                    self._l2_filler.sum()  # reading twice the size of L2 evicts the operands
                else:
                    run(dict(inputs))  # another shape may have evicted them
                self._mark()
                run(dict(inputs))
                self._mark()
                self._wait()

    def _mark(self) -> None:
        self._empty_kernel(launcher.current_stream(self._index), {})

    def _wait(self) -> None:
        binaries.wait(launcher.current_stream(self._index), KERNEL_TIMEOUT_S)


def _with_times(screened: Measurement, config: Config, kernel: str, samples: list[list[Task]]) -> Measurement:
    """A sample's time is that of all its tasks, and its pipes are those of the one that used the cube most."""
    names, *others = {tuple(task.name for task in tasks) for tasks in samples}
    if others or not names or (kernel and names.count(kernel) != 1):
        raise BackendError(f"the profile has lost rows of {config}")
    times_us = tuple(sum(task.duration_us for task in tasks) for tasks in samples)
    each = [max((task.pipe_shares for task in tasks), key=lambda pipes: pipes.get("cube", 0)) for tasks in samples]
    shares = {pipe: median(pipes.get(pipe, 0) for pipes in each) for pipe in each[0]}
    return replace(screened, latency_us=median(times_us), samples_us=times_us, pipe_shares=shares)


def _kernel_name(problem: AnyProblem, target: Target, config: Config) -> str:
    """Empty for the vendor's op, whose kernels go by many names."""
    launch = runtime.plan(problem, target, resolve(problem, target, config))
    return launch.kernel.__name__ if isinstance(launch, runtime.Launch) else ""


def _lock(device: int) -> BaseFileLock:
    """Two tuners on one device would spoil each other's times. The lock goes with the process."""
    if visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES"):
        device = int(visible.split(",")[device])
    path = Path(os.environ.get("ASCMM_LOCK_DIR", "/tmp"), f"ascmm-npu{device}.lock")
    lock = FileLock(path, mode=0o666, thread_local=False)
    try:
        lock.acquire(LOCK_PATIENCE_S)
    except Timeout:
        raise BackendError(f"NPU {device} is in use by another tuner, which holds {path}") from None
    except OSError as error:
        raise BackendError(f"cannot lock NPU {device}: {error}; set ASCMM_LOCK_DIR") from error
    return lock
