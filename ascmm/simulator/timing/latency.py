"""The time of a launch: its busiest core is simulated, and the others take their share of L2 and HBM."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from ascmm import rates
from ascmm.architectures import MTE2, SCALAR
from ascmm.hardware import Chip, Profile
from ascmm.simulator.call import Call
from ascmm.simulator.timing import l2
from ascmm.simulator.timing.crowding import crowding
from ascmm.simulator.timing.pipeline import Cost, Pipeline
from ascmm.simulator.timing.trace import Stream, Trace
from ascmm.simulator.work import Move, Multiply, Overhead, Signal, Transfer, Work, transferred_bytes

TICKS_PER_CYCLE = 16


@dataclass(frozen=True)
class Activity:
    """All that a launch's time depends on, except the profile. Calibration times one under many profiles."""

    chip: Chip
    blocks: int
    stream: Stream  # of the busiest core
    phases: tuple[tuple[float, int], ...]  # shares of that core's work, with the number of cores then at work
    miss_share: float  # HBM traffic for each byte that a core reads
    crowding: float

    @classmethod
    def of(cls, call: Call, trace: Trace, *, warm: bool, between_bytes: float = 0) -> "Activity":
        """With `warm`, the same launch ran before, and since then `between_bytes` of other data."""
        counts: Counter[Work] = Counter()
        for stream, cores in Counter(trace.streams).items():
            counts.update({work: count * cores for work, count in stream.counts.items()})
        read = transferred_bytes(counts, MTE2)
        missed = l2.hbm_bytes(trace, counts, call.chip, between_bytes if warm else 2**40)
        weights = sorted(stream.weight for stream in trace.streams)
        steps = [(more - less) / weights[-1] for less, more in zip([0, *weights], weights, strict=False)]
        phases = tuple((share, len(steps) - index) for index, share in enumerate(steps) if share)
        busiest = max(trace.streams, key=lambda stream: stream.weight)
        return cls(call.chip, call.blocks, busiest, phases, max(0, missed) / max(read, 1), crowding(call))


class Timing:
    def __init__(self, activity: Activity, profile: Profile) -> None:
        self._activity, self._profile = activity, profile
        self._cost = cache(self._work_cost)
        self.pipes = tuple(activity.chip.cube.pipes)
        self._pipeline = Pipeline(self._cost, self.pipes, activity.chip.queue_depth)
        self._ticks_per_us = activity.chip.clock_mhz * TICKS_PER_CYCLE
        self.launch_us = rates.launch_us(profile, activity.blocks)
        self.latency_us = self.launch_us + self._pipeline.ticks(activity.stream) / self._ticks_per_us

    @property
    def busy_us(self) -> dict[str, float]:
        """How long each pipe of the busiest core works."""
        ticks = dict.fromkeys(self.pipes, 0)
        for work, count in self._activity.stream.counts.items():
            ticks[work.pipe] += self._cost(work).busy * count
            ticks[SCALAR] += self._cost(work).issue * count
        return {pipe: busy / self._ticks_per_us for pipe, busy in ticks.items()}

    def timeline(self) -> Iterator[tuple[Work, float, float]]:
        """Each instruction of the busiest core that takes time, with its start and duration in microseconds."""
        for work, start in self._pipeline.timeline(self._activity.stream):
            issue, busy, _ = self._cost(work)
            start, busy = (start - issue, issue) if isinstance(work, Overhead) else (start, busy)
            if busy:
                yield work, self.launch_us + start / self._ticks_per_us, busy / self._ticks_per_us

    def _work_cost(self, work: Work) -> Cost:
        activity, chip, profile = self._activity, self._activity.chip, self._profile
        issue, busy, latency = profile.issue_cycles, 0.0, 0.0
        match work:
            case Transfer(pipe, rows, row_bytes, pitch_bytes, converts):
                shape = rates.TransferShape(rows, row_bytes, pitch_bytes, converts)
                for share, cores in activity.phases:
                    if pipe == MTE2:
                        busy += share * rates.load_cycles(
                            chip, profile, shape, cores, activity.miss_share, activity.crowding
                        )
                    else:
                        busy += share * rates.store_cycles(chip, profile, shape, cores)
                latency = profile.memory_latency_cycles
            case Move(_, size_bytes, memory):
                busy, latency = (
                    rates.move_cycles(chip, profile, size_bytes, memory == "L0A"),
                    rates.MOVE_LATENCY_CYCLES,
                )
            case Multiply(_, rows, columns, depth, element_bytes):
                busy = rates.multiply_cycles(chip, profile, rows * columns * depth, element_bytes)
                latency = rates.MMAD_LATENCY_CYCLES
            case Signal():
                latency = profile.flag_cycles
            case Overhead(_, constant, static):
                issue = getattr(profile, constant) * (rates.STATIC_SCALAR_SHARE if static else 1)
        return Cost(*(round(cycles * TICKS_PER_CYCLE) for cycles in (issue, busy, latency)))
