"""The `camodel` back end: CANN's cycle-level simulator, which PyAsc calls `Backend.Model`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ascmm import runtime
from ascmm.backends import screening
from ascmm.backends.base import DeviceFault, blaming
from ascmm.checks.reference import reference_for
from ascmm.errors import BackendError
from ascmm.hardware import Target, chip
from ascmm.kernels.empty import EMPTY
from ascmm.problems import AnyProblem
from ascmm.records import Config, Measurement
from ascmm.runtime import binaries
from ascmm.search_spaces import resolve
from ascmm.simulator import NUMPY_DTYPES

KERNEL_TIMEOUT_S = 1800  # the model runs a few thousand cycles a second


class CamodelBackend:
    def __init__(self, soc: str) -> None:
        try:
            with blaming(None), binaries.ModelMemory() as memory:
                binaries.start(soc, model=True)
                empty_kernel = binaries.bind(EMPTY, soc, memory.place)
                self._idle_ticks = min(binaries.model_ticks(empty_kernel, {}, KERNEL_TIMEOUT_S) for _ in range(2))
        except (DeviceFault, binaries.CompileError) as error:
            raise BackendError(f"CANN's simulator cannot run an empty kernel: {error}") from error

    def measure(self, problem: AnyProblem, target: Target, configs: Sequence[Config], **_: Any) -> list[Measurement]:
        """The model has no noise, so one run gives both the time and the numbers."""
        return [self.check(problem, target, config) for config in configs]

    def check(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        return screening.judged(config, partial(self._run, problem, target, config))

    def _run(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        with binaries.ModelMemory() as memory:
            launch = runtime.plan(problem, target, resolve(problem, target, config))
            enqueue = binaries.bind(launch, target.soc, memory.place)
            if (screened := screening.screen(problem, target, config)).status != "ok":
                return screened

            reference, specs = reference_for(problem), launch.tensors(problem)
            addresses = {each.name: memory.place(reference.array(each.name).tobytes()) for each in reference.inputs}
            written = {spec.name: reference.blank(spec) for spec in specs if spec.is_written}
            for _ in range(1 if target.cache == "cold" else 2):  # a first run leaves the inputs in L2
                addresses |= {name: memory.place(array.tobytes()) for name, array in written.items()}
                ticks = binaries.model_ticks(enqueue, addresses, KERNEL_TIMEOUT_S)
            for name, array in written.items():
                memory.read(addresses[name], array)
        outputs = {spec.name: written[spec.name].astype(NUMPY_DTYPES[spec.dtype]) for spec in reference.outputs}
        if mismatch := reference.mismatch(outputs, config):
            return Measurement("wrong", reason=mismatch)
        if ticks <= self._idle_ticks:
            raise BackendError("the clock of CANN's simulator gave a kernel no more time than an empty one")
        latency_us = (ticks - self._idle_ticks) / chip(target.soc).clock_mhz
        return replace(screened, latency_us=latency_us, samples_us=(latency_us,))
