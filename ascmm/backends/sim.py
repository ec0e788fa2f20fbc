"""The `sim` back end: the embedded simulator. Every time that it gives is an estimate."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from ascmm import kernels, simulator
from ascmm.backends import patterns
from ascmm.backends.operands import Operands
from ascmm.hardware import SHIPPED_PROFILE, Profile, chip
from ascmm.kernels import Launch, Pointer, frontend
from ascmm.records import Config, Measurement, Problem, Target
from ascmm.search_spaces import IllegalConfig, resolve
from ascmm.search_spaces.cost import accumulation_us
from ascmm.simulator import NUMPY_DTYPES, Activity, Buffer, Call, Fault, Timing, Unsupported, proof
from ascmm.simulator.work import Transfer, Work

# A problem up to these sizes is run whole. So is a larger one, unless `patterns` can prove it with less work.
WHOLE_RUN_BYTES = 2**22
WHOLE_RUN_INSTRUCTIONS = 20_000
# Each of these is 10 to 20 s of work, well within a trial's timeout. What lies beyond is reported as not checked.
MOST_COPIES_FOLLOWED = 4_000_000
MOST_INSTRUCTIONS_RUN = 500_000


class SimBackend:
    def __init__(self, profile: Profile = SHIPPED_PROFILE) -> None:
        self._profile = profile

    def measure(
        self,
        problem: Problem,
        target: Target,
        configs: Sequence[Config],
        *,
        samples: int = 20,
        leader_us: float | None = None,
    ) -> list[Measurement]:
        return [_verdict(problem, target, config, self._profile) for config in configs]

    def check(self, problem: Problem, target: Target, config: Config) -> Measurement:
        return _verdict(problem, target, config, self._profile, executes=True, compares=True)


def hazards(problem: Problem, target: Target, config: Config) -> Measurement:
    """Whether a config is safe to launch. Its numbers are left for the device to prove."""
    return _verdict(problem, target, config, SHIPPED_PROFILE, executes=True)


def run(problem: Problem, target: Target, config: Config, operands: Mapping[str, np.ndarray | None]) -> np.ndarray:
    """The output for these inputs: x, the weight in the problem's layout, and any bias and scale."""
    launch = kernels.plan(problem, target, resolve(problem, target, config))
    y = np.zeros((problem.m, problem.n), NUMPY_DTYPES[launch.output_dtype(problem)])
    buffers = {name: Buffer(np.ascontiguousarray(array)) for name, array in operands.items() if array is not None}
    simulator.execute(_call(launch, target, buffers | {"y": Buffer(y)}))
    return y.astype(NUMPY_DTYPES[problem.out_dtype], copy=False)


class Simulation:
    """One config, traced once. It can then be timed under any profile, and checked."""

    def __init__(
        self, problem: Problem, target: Target, config: Mapping[str, object], between_bytes: float = 0
    ) -> None:
        self.problem, self.target = problem, target
        self.config = resolve(problem, replace(target, backend="sim"), config)
        self._launch = kernels.plan(problem, target, self.config)
        self._call = _call(self._launch, target, {})
        self._trace = simulator.record_trace(self._call)
        self._activity = Activity.of(self._call, self._trace, warm=target.cache == "warm", between_bytes=between_bytes)

    def timing(self, profile: Profile) -> Timing:
        """Of the kernel alone."""
        return Timing(self._activity, profile)

    def latency_us(self, profile: Profile) -> float:
        return self.timing(profile).latency_us + self._accumulation_us(profile)

    def measurement(self, profile: Profile) -> Measurement:
        timing = self.timing(profile)
        latency_us = timing.latency_us + self._accumulation_us(profile)
        shares = {pipe: busy_us / latency_us for pipe, busy_us in timing.busy_us.items()}
        return Measurement("ok", latency_us, samples_us=(latency_us,), pipe_shares=shares)

    def execute(self, *, compares: bool) -> str:
        """Raise `Fault` on a hazard, on output that is not written exactly once, or on a wrong number.

        Returns what was too much work to check; as a rule, nothing.
        """
        counts = sum((stream.counts for stream in self._trace.streams), Counter[Work]())
        if self.problem.least_traffic_bytes > WHOLE_RUN_BYTES or counts.total() > WHOLE_RUN_INSTRUCTIONS:
            self._check_coverage()
            copies = sum(count for work, count in counts.items() if isinstance(work, Transfer))
            blocks = min(self._call.blocks, self._call.blocks * MOST_COPIES_FOLLOWED // copies)
            proven = self._prove(range(blocks), compares)
            if proven and blocks == self._call.blocks:
                return ""
            if counts.total() > MOST_INSTRUCTIONS_RUN:
                return (
                    f"not checked for {'hazards or numbers' if compares else 'hazards'} on "
                    f"{self._call.blocks - blocks * proven} of {self._call.blocks} cores: "
                    f"{counts.total():,} instructions are too many for the embedded simulator"
                )
        y = self.output()
        self._check_coverage()
        if compares and (mismatch := Operands(self.problem).whole_mismatch(y)):
            raise Fault(self._call.program.location, mismatch)
        return ""

    def output(self) -> np.ndarray:
        """What a whole run makes of the seeded inputs, before any cast of a split sum."""
        call, y = self._with_operands()
        simulator.execute(call)
        return y

    def _prove(self, blocks: range, compares: bool) -> bool:
        """Whether the shortcut clears these blocks."""
        call, y = self._with_operands()
        arguments = enumerate(frontend.runtime_arguments(self._launch).values())
        operands = {index: value.operand for index, value in arguments if isinstance(value, Pointer)}
        if not patterns.applies(self.problem, operands):
            return False
        with suppress(proof.Inconclusive):
            if compares:
                stores_each = sum(tile.rows * tile.columns for tile in self._trace.all_tiles) // y.size
                patterns.Prover(self.problem, call, operands, y, stores_each).prove(blocks, MOST_INSTRUCTIONS_RUN)
            else:
                proof.find_hazards(call, blocks)
            return True
        return False

    def _with_operands(self) -> tuple[Call, np.ndarray]:
        problem, operands = self.problem, Operands(self.problem)
        y = np.zeros((problem.m, problem.n), NUMPY_DTYPES[self._launch.output_dtype(problem)])
        buffers = {name: operands.buffer(name) for name in operands.shapes}
        return _call(self._launch, self.target, buffers | {"y": Buffer(y)}), y

    def _check_coverage(self) -> None:
        location, tiles = self._call.program.location, self._trace.all_tiles
        simulator.check_coverage(location, tiles, self.problem.m, self.problem.n, accumulates=self._launch.accumulates)

    def _accumulation_us(self, profile: Profile) -> float:
        return accumulation_us(self.problem, self.target, profile) if self._launch.accumulates else 0


def _verdict(
    problem: Problem, target: Target, config: Config, profile: Profile, executes: bool = False, compares: bool = False
) -> Measurement:
    try:
        simulation = Simulation(problem, target, config)
        unchecked = simulation.execute(compares=compares) if executes else ""
    except IllegalConfig as error:
        return Measurement("illegal", reason=str(error))
    except Fault as fault:
        return Measurement("wrong", reason=str(fault))
    return replace(simulation.measurement(profile), checked=compares and not unchecked, reason=unchecked)


def _call(launch: Launch, target: Target, buffers: Mapping[str, Buffer]) -> Call:
    def argument(value: object) -> int | Buffer | bytes | None:
        if isinstance(value, Pointer):
            return buffers.get(value.operand)
        return value if isinstance(value, int) else value.pack()  # type: ignore[attr-defined]

    if not chip(target.soc).design.simulated:
        raise Unsupported(f"kernels for {target.soc}")
    program = _program(frontend.lower(launch, target.soc).ir)
    return Call(
        program, list(map(argument, frontend.runtime_arguments(launch).values())), launch.blocks, chip(target.soc)
    )


_program = cache(simulator.Program)
