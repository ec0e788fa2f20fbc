"""The `sim` back end: the embedded simulator. Every time that it gives is an estimate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ascmm import runtime, simulator
from ascmm.checks.reference import Arrays, Reference, Traced, reference_for
from ascmm.hardware import SHIPPED_PROFILE, Profile, Target, chip, profile_for
from ascmm.records import AnyProblem, Config, Measurement, as_matmul
from ascmm.runtime import Launch, Pointer, frontend
from ascmm.search_spaces import IllegalConfig, resolve
from ascmm.search_spaces.cost import accumulation_us
from ascmm.simulator import NUMPY_DTYPES, Activity, Buffer, Call, Fault, Timing


class SimBackend:
    def __init__(self, profile: Profile = SHIPPED_PROFILE) -> None:
        self._profile = profile

    def measure(self, problem: AnyProblem, target: Target, configs: Sequence[Config], **_: Any) -> list[Measurement]:
        return [_simulate(problem, target, config, self._profile) for config in configs]

    def check(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        return _simulate(problem, target, config, self._profile, executes=True, compares=True)


def hazards(problem: AnyProblem, target: Target, config: Config) -> Measurement:
    """Whether a config is safe to launch. Its numbers are left for the device to prove."""
    return _simulate(problem, target, config, SHIPPED_PROFILE, executes=True)


def run(
    problem: AnyProblem,
    target: Target,
    config: Config,
    inputs: Mapping[str, np.ndarray | None],
    arguments: Mapping[str, int] | None = None,
) -> np.ndarray:
    """The first output, for these inputs. `arguments` replace those of the launch by name."""
    launch = runtime.plan(problem, target, resolve(problem, target, config))
    launch = replace(launch, arguments={**launch.arguments, **(arguments or {})})
    arrays = {name: np.ascontiguousarray(array) for name, array in inputs.items() if array is not None}
    arrays |= _zeros(launch, problem)
    simulator.execute(make_call(launch, target, {name: Buffer(array) for name, array in arrays.items()}))
    output = reference_for(problem).outputs[0]
    return arrays[output.name].astype(NUMPY_DTYPES[output.dtype], copy=False)


class Simulation:
    """One config, traced once. It can then be timed under any profile, and checked."""

    def __init__(
        self,
        problem: AnyProblem,
        target: Target,
        config: Mapping[str, object],
        between_bytes: float = 0,
        reference: Reference | None = None,
    ) -> None:
        """`reference` gives the inputs, if they are not the problem's usual ones."""
        self.problem, self.target, self._reference = problem, target, reference or reference_for(problem)
        self.config = resolve(problem, replace(target, backend="sim"), config)
        self._launch = runtime.plan(problem, target, self.config)
        indices = (spec.name for spec in self._launch.tensors(problem) if spec.role == "index")
        self._call = make_call(self._launch, target, {name: self._reference.buffer(name) for name in indices})
        self._trace = simulator.record_trace(self._call)
        arguments = enumerate(frontend.runtime_arguments(self._launch).values())
        self._tensors = {index: value.operand for index, value in arguments if isinstance(value, Pointer)}
        self.activity = Activity.of(
            self._call,
            self._trace,
            warm=target.cache == "warm",
            between_bytes=between_bytes,
            operand_bytes=self._operand_bytes(),
        )

    def timing(self, profile: Profile) -> Timing:
        """Of the kernel alone."""
        return Timing(self.activity, profile)

    def latency_us(self, profile: Profile) -> float:
        return self.timing(profile).latency_us + self._accumulation_us(profile)

    def measurement(self, profile: Profile) -> Measurement:
        timing = self.timing(profile)
        latency_us = timing.latency_us + self._accumulation_us(profile)
        shares = {pipe: busy_us / latency_us for pipe, busy_us in timing.busy_us.items()}
        return Measurement("ok", latency_us, samples_us=(latency_us,), pipe_shares=shares)

    def execute(self, *, compares: bool) -> str:
        """Raise `Fault` on a hazard or a wrong output. Returns what was too much work to check; as a rule, nothing."""
        others = (Simulation(self.problem, self.target, self.config, 0, each) for each in self._reference.others())
        return next(filter(None, [each._execute(compares) for each in (self, *others)]), "")

    def _execute(self, compares: bool) -> str:
        reference, written = self._reference, _zeros(self._launch, self.problem)
        traced = Traced(self._with_inputs(written), self._trace, self._tensors, written, self._launch.accumulates)
        if (unchecked := reference.prove(traced, compares)) is not None:
            return unchecked
        outputs = self.outputs()
        reference.check_stores(traced)
        if compares and (mismatch := reference.mismatch(outputs, self.config)):
            raise Fault(self._call.program.location, mismatch)
        return ""

    def outputs(self) -> Arrays:
        """What a whole run makes of the test inputs, before any cast of a split sum."""
        blank, specs = self._reference.blank, self._launch.tensors(self.problem)
        written = {spec.name: blank(spec, self._launch.accumulates) for spec in specs if spec.is_written}
        simulator.execute(self._with_inputs(written))
        return written

    def _with_inputs(self, written: Arrays) -> Call:
        inputs = {spec.name: self._reference.buffer(spec.name) for spec in self._reference.inputs}
        return make_call(self._launch, self.target, inputs | {name: Buffer(each) for name, each in written.items()})

    def _operand_bytes(self) -> dict[str, float] | None:
        if (touched := self._reference.touched_bytes()) is None:
            return None
        sizes = {spec.name: spec.size_bytes for spec in self._launch.tensors(self.problem)} | touched
        return {self._call.program.names[index]: sizes[name] for index, name in self._tensors.items() if name in sizes}

    def _accumulation_us(self, profile: Profile) -> float:
        return accumulation_us(as_matmul(self.problem), self.target, profile) if self._launch.accumulates else 0


def _simulate(
    problem: AnyProblem,
    target: Target,
    config: Config,
    profile: Profile,
    executes: bool = False,
    compares: bool = False,
) -> Measurement:
    try:
        simulation = Simulation(problem, target, config)
        unchecked = simulation.execute(compares=compares) if executes else ""
    except IllegalConfig as error:
        return Measurement("illegal", reason=str(error))
    except Fault as fault:
        return Measurement("wrong", reason=str(fault))
    measurement = simulation.measurement(profile_for(target.soc, profile))
    return replace(measurement, checked=compares and not unchecked, reason=unchecked)


def _zeros(launch: Launch, problem: AnyProblem) -> dict[str, np.ndarray]:
    written = (spec for spec in launch.tensors(problem) if spec.is_written)
    return {spec.name: np.zeros(spec.shape, NUMPY_DTYPES[spec.dtype]) for spec in written}


def make_call(launch: Launch, target: Target, buffers: Mapping[str, Buffer]) -> Call:
    def argument(value: Any) -> Any:
        if isinstance(value, Pointer):
            buffer = buffers.get(value.operand)
            return buffer and buffer.starting_at(value.offset_bytes)
        return value if isinstance(value, int | float) else value.pack()

    lowered = frontend.lower(launch, target.soc)
    program = _program(lowered.ir, lowered.kernel_type, lowered.auto_sync)
    return Call(
        program, list(map(argument, frontend.runtime_arguments(launch).values())), launch.blocks, chip(target.soc)
    )


_program = cache(simulator.Program)
