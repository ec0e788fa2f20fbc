"""The `camodel` back end: CANN's cycle-level simulator, which PyAsc calls `Backend.Model`."""

from collections.abc import Sequence

import numpy as np

from ascmm import kernels
from ascmm.backends import checks
from ascmm.backends.faults import DeviceFault, blaming
from ascmm.backends.operands import Operands
from ascmm.errors import BackendError
from ascmm.hardware import SHIPPED_PROFILE, chip
from ascmm.kernels import runtime
from ascmm.kernels.empty import EMPTY
from ascmm.records import Config, Measurement, Problem, Target
from ascmm.search_spaces import resolve
from ascmm.search_spaces.cost import accumulation_us
from ascmm.simulator import NUMPY_DTYPES

KERNEL_TIMEOUT_S = 1800  # the model runs a few thousand cycles a second


class CamodelBackend:
    def __init__(self, soc: str) -> None:
        try:
            with blaming(None), runtime.ModelMemory() as memory:
                runtime.start(soc, model=True)
                empty_kernel = runtime.bind(EMPTY, soc, memory.place)
                self._idle_ticks = min(runtime.model_ticks(empty_kernel, (), KERNEL_TIMEOUT_S) for _ in range(2))
        except (DeviceFault, runtime.CompileError) as error:
            raise BackendError(f"CANN's simulator cannot run an empty kernel: {error}") from error

    def measure(
        self,
        problem: Problem,
        target: Target,
        configs: Sequence[Config],
        *,
        samples: int = 20,
        leader_us: float | None = None,
    ) -> list[Measurement]:
        """The model has no noise, so one run gives both the time and the numbers."""
        return [self.check(problem, target, config) for config in configs]

    def check(self, problem: Problem, target: Target, config: Config) -> Measurement:
        try:
            with blaming(config):
                return self._run(problem, target, config)
        except checks.Rejected as rejection:
            return rejection.measurement

    def _run(self, problem: Problem, target: Target, config: Config) -> Measurement:
        with runtime.ModelMemory() as memory:
            with checks.compiling():
                launch = kernels.plan(problem, target, resolve(problem, target, config))
                enqueue = runtime.bind(launch, target.soc, memory.place)
            unchecked = checks.require_safe(problem, target, config)

            operands = Operands(problem)
            addresses = {name: memory.place(operands.array(name).tobytes()) for name in operands.shapes}
            y = np.zeros((problem.m, problem.n), NUMPY_DTYPES[launch.output_dtype(problem)])
            y.view(np.uint8).fill(0 if launch.accumulates else checks.POISON)
            for _ in range(1 if target.cache == "cold" else 2):  # a first run leaves the inputs in L2
                addresses["y"] = memory.place(y.tobytes())
                ticks = runtime.model_ticks(
                    enqueue, tuple(addresses.get(name, 0) for name in runtime.OPERANDS), KERNEL_TIMEOUT_S
                )
            memory.read(addresses["y"], y)
        checks.require_right(problem, y.astype(NUMPY_DTYPES[problem.out_dtype]))
        if ticks <= self._idle_ticks:
            raise BackendError("the clock of CANN's simulator gave a matmul no more time than an empty kernel")
        # Here the host clears and casts a split sum, so an estimate stands in for those two kernels.
        extra_us = launch.accumulates * accumulation_us(problem, target, SHIPPED_PROFILE)
        latency_us = (ticks - self._idle_ticks) / chip(target.soc).clock_mhz + extra_us
        return Measurement("ok", latency_us, unchecked, samples_us=(latency_us,), checked=True)
