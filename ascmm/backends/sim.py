"""The `sim` back end: the embedded simulator. Every time that it gives is an estimate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from mmap import ACCESS_COPY, mmap
from typing import Any

import numpy as np

from ascmm import runtime, simulator
from ascmm.checks.reference import Arrays, Reference, Traced, reference_for
from ascmm.collector import collector_paused
from ascmm.hardware import SHIPPED_PROFILE, Profile, Target, chip, profile_for
from ascmm.problems import AnyProblem
from ascmm.records import Config, Measurement
from ascmm.runtime import Launch, Pointer, frontend
from ascmm.search_spaces import IllegalConfig, resolve
from ascmm.simulator import NUMPY_DTYPES, Activity, Buffer, Call, Fault, Tile, Timing
from ascmm.simulator.proof import Inconclusive


class SimBackend:
    def __init__(self, profile: Profile = SHIPPED_PROFILE) -> None:
        self._profile = profile
        # The fastest config of the latest problem is the one that will be checked, so its trace is kept.
        self._leaders: dict[tuple[AnyProblem, Target], tuple[Simulation, Measurement]] = {}

    def measure(self, problem: AnyProblem, target: Target, configs: Sequence[Config], **_: Any) -> list[Measurement]:
        return [_judged(partial(self._time, problem, target, config)) for config in configs]

    def check(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        return _judged(partial(self._check, problem, target, config))

    def hazards(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        return hazards(problem, target, config)

    def _time(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        _, measurement = timed = self._timed(problem, target, config)
        if (key := (problem, target)) not in self._leaders or measurement.samples_us < self._leaders[key][1].samples_us:
            self._leaders = {key: timed}
        return measurement

    def _check(self, problem: AnyProblem, target: Target, config: Config) -> Measurement:
        if not (timed := self._leaders.pop((problem, target), None)) or timed[0].config != config:
            timed = self._timed(problem, target, config)
        simulation, measurement = timed
        unchecked = simulation.execute(compares=True)
        return replace(measurement, checked=not unchecked, reason=unchecked)

    def _timed(self, problem: AnyProblem, target: Target, config: Config) -> tuple["Simulation", Measurement]:
        simulation = Simulation(problem, target, config)
        return simulation, simulation.measurement(profile_for(target.soc, self._profile))


def hazards(problem: AnyProblem, target: Target, config: Config) -> Measurement:
    """Whether a config is safe to launch. Its numbers and its time are left for the device."""
    return _judged(lambda: Measurement("ok", reason=Simulation(problem, target, config).execute(compares=False)))


def run_all(
    problem: AnyProblem,
    target: Target,
    config: Config,
    inputs: Mapping[str, np.ndarray | None],
    arguments: Mapping[str, float] | None = None,
) -> Arrays:
    """The outputs by name, for these inputs. `arguments` replace those of the launch by name."""
    launch = runtime.plan(problem, target, resolve(problem, target, config))
    launch = replace(launch, arguments={**launch.arguments, **(arguments or {})})
    arrays = {name: np.ascontiguousarray(array) for name, array in inputs.items() if array is not None}
    arrays |= _zeros(launch, problem)
    simulator.execute(make_call(launch, target, {name: Buffer(array) for name, array in arrays.items()}))
    outputs = reference_for(problem).outputs
    return {spec.name: arrays[spec.name].astype(NUMPY_DTYPES[spec.dtype], copy=False) for spec in outputs}


class Simulation:
    """One config, traced once. It can then be timed under any profile, and checked."""

    @collector_paused()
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
        arguments = enumerate(frontend.runtime_arguments(self._launch).values())
        self._tensors = {index: value.operand for index, value in arguments if isinstance(value, Pointer)}
        warm, sizes = target.cache == "warm", self._operand_bytes()
        self.activity = Activity(self._call, warm=warm, between_bytes=between_bytes, operand_bytes=sizes)

    def timing(self, profile: Profile) -> Timing:
        return Timing(self.activity, profile)

    def latency_us(self, profile: Profile) -> float:
        return self.timing(profile).latency_us

    def measurement(self, profile: Profile) -> Measurement:
        timing = self.timing(profile)
        shares = {pipe: busy_us / timing.latency_us for pipe, busy_us in timing.busy_us.items()}
        return Measurement("ok", timing.latency_us, samples_us=(timing.latency_us,), pipe_shares=shares)

    def execute(self, *, compares: bool) -> str:
        """Raise `Fault` on a hazard or a wrong output. If the check cannot finish, return why; as a rule, nothing."""
        try:
            for reference in (self._reference, *self._reference.others()):
                self._check(reference, compares)
        except Inconclusive as reason:
            too_many = f"{self.activity.counts.total():,} instructions are too many for the embedded simulator to run"
            return f"not checked for {'hazards or numbers' if compares else 'hazards'}: {reason}, and {too_many}"
        return ""

    def outputs(self, reference: Reference | None = None, stored: Callable[[int, Tile], None] | None = None) -> Arrays:
        """What a whole run makes of the test inputs."""
        reference, specs = reference or self._reference, self._launch.tensors(self.problem)
        written = {spec.name: reference.blank(spec) for spec in specs if spec.is_written}
        simulator.execute(self._with_inputs(reference, written), stored=stored)
        return written

    def _check(self, reference: Reference, compares: bool) -> None:
        written, stores = _zeros(self._launch, self.problem), list[tuple[int, Tile]]()
        launch = Traced(self._with_inputs(reference, written), self.activity.counts, self._tensors, written)
        if reference.prove(launch, compares):
            return
        outputs = self.outputs(reference, lambda *store: stores.append(store))
        for name, *_ in reference.outputs:
            reference.check_stores(launch, name, [tile for argument, tile in stores if self._tensors[argument] == name])
        if compares and (mismatch := reference.mismatch(outputs, self.config)):
            raise Fault(self._call.program.location, mismatch)

    def _with_inputs(self, reference: Reference, written: Arrays) -> Call:
        inputs = {spec.name: reference.buffer(spec.name) for spec in reference.inputs}
        launch = replace(self._launch, arguments={**self._launch.arguments, **reference.arguments})
        return make_call(launch, self.target, inputs | {name: Buffer(each) for name, each in written.items()})

    def _operand_bytes(self) -> dict[str, float] | None:
        if (touched := self._reference.touched_bytes()) is None and not self._launch.workspaces:
            return None
        sizes = {spec.name: spec.size_bytes for spec in self._launch.tensors(self.problem)} | (touched or {})
        return {self._call.program.names[index]: sizes[name] for index, name in self._tensors.items() if name in sizes}


def _judged(simulate: Callable[[], Measurement]) -> Measurement:
    try:
        return simulate()
    except IllegalConfig as error:
        return Measurement("illegal", reason=str(error))
    except Fault as fault:
        return Measurement("wrong", reason=str(fault))


def _zeros(launch: Launch, problem: AnyProblem) -> dict[str, np.ndarray]:
    """Mapped by hand: numpy asks for huge pages, and then the few tiles that a proof stores take gigabytes."""
    written = [spec for spec in launch.tensors(problem) if spec.is_written]
    pages = [(spec, mmap(-1, spec.size_bytes + 1, access=ACCESS_COPY)) for spec in written]
    return {spec.name: np.ndarray(spec.shape, NUMPY_DTYPES[spec.dtype], memory) for spec, memory in pages}


def make_call(launch: Launch, target: Target, buffers: Mapping[str, Buffer]) -> Call:
    def argument(value: Any) -> Any:
        if isinstance(value, Pointer):
            buffer = buffers.get(value.operand)
            return buffer and buffer.starting_at(value.offset_bytes)
        return value if isinstance(value, int | float | np.generic) else value.pack()

    lowered = frontend.lower(launch, target.soc)
    program = _program(lowered.ir, lowered.kernel_type, lowered.auto_sync)
    arguments = list(map(argument, frontend.runtime_arguments(launch).values()))
    return Call(program, arguments, launch.blocks, chip(target.soc))


_program = cache(simulator.Program)
