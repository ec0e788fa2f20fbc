"""The `sim` back end: the embedded simulator. Every time that it gives is an estimate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from ascmm import kernels, simulator
from ascmm.arithmetic import ceil_div
from ascmm.backends.operands import Operands
from ascmm.hardware import SHIPPED_PROFILE, Profile, chip
from ascmm.kernels import Launch, Pointer, frontend
from ascmm.records import Config, Measurement, Problem, Target
from ascmm.search_spaces import IllegalConfig, resolve
from ascmm.search_spaces.cost import accumulation_us
from ascmm.simulator import NUMPY_DTYPES, Activity, Buffer, Call, Fault, Tile, Timing, Unsupported

# A problem up to these sizes is run whole. Of a larger one, a tile of each size is.
WHOLE_RUN_BYTES = 2**22
WHOLE_RUN_INSTRUCTIONS = 20_000
LONG_RUN_TILES = 5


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

    def execute(self, *, compares: bool) -> None:
        """Raise `Fault` on a hazard, on output that is not written exactly once, or on a wrong number."""
        problem, location = self.problem, self._call.program.location
        operands = Operands(problem)
        y = np.zeros((problem.m, problem.n), NUMPY_DTYPES[self._launch.output_dtype(problem)])
        buffers = {name: operands.buffer(name) for name in operands.shapes}
        call = _call(self._launch, self.target, buffers | {"y": Buffer(y)})
        instructions = sum(stream.counts.total() for stream in self._trace.streams)
        if problem.least_traffic_bytes <= WHOLE_RUN_BYTES and instructions <= WHOLE_RUN_INSTRUCTIONS:
            simulator.execute(call)
            tiles = {Tile(0, problem.m, problem.n, problem.n)}
        else:
            tiles = self._execute_sample(call)
        accumulates = self._launch.accumulates
        simulator.check_coverage(location, self._trace.all_tiles, problem.m, problem.n, accumulates=accumulates)
        for tile in sorted(tiles) if compares else ():
            top, left = divmod(tile.offset, problem.n)
            rows, columns = np.arange(top, top + tile.rows), np.arange(left, left + tile.columns)
            if mismatch := operands.mismatch(y[np.ix_(rows, columns)], rows, columns):
                raise Fault(location, mismatch)

    def _accumulation_us(self, profile: Profile) -> float:
        return accumulation_us(self.problem, self.target, profile) if self._launch.accumulates else 0

    def _execute_sample(self, call: Call) -> set[Tile]:
        """Run the last tile of each size. With more blocks than cores, each is reached after at most one other."""
        stores = len(self._trace.all_tiles)
        if stores > 2 * call.blocks:  # a buffer that is misused in its second turn takes a longer run to show
            simulator.execute(replace(call, blocks=max(call.blocks, ceil_div(stores, LONG_RUN_TILES))), [0], ())
        call = replace(call, blocks=max(call.blocks, ceil_div(stores, 2)))
        trace = simulator.record_trace(call) if call.blocks > self._call.blocks else self._trace
        wanted = set({(tile.rows, tile.columns): tile for tile in sorted(trace.all_tiles)}.values())
        blocks = [block for block, tiles in enumerate(trace.tiles) if not wanted.isdisjoint(tiles)]
        simulator.execute(call, blocks, wanted)
        return wanted


def _verdict(
    problem: Problem, target: Target, config: Config, profile: Profile, executes: bool = False, compares: bool = False
) -> Measurement:
    try:
        simulation = Simulation(problem, target, config)
        if executes:
            simulation.execute(compares=compares)
    except IllegalConfig as error:
        return Measurement("illegal", reason=str(error))
    except Fault as fault:
        return Measurement("wrong", reason=str(fault))
    return replace(simulation.measurement(profile), checked=compares)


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
