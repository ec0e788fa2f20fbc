"""The time of a launch: its busiest block is simulated, and the others take their share of L2 and HBM."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from ascmm.collector import collector_paused
from ascmm.hardware import Profile, rates
from ascmm.hardware.architectures import MTE2, SCALAR
from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.flags import joins_all_cores
from ascmm.simulator.memory import Buffer
from ascmm.simulator.timing.pipeline import BlockTimeline, CorePipes, Cost, cut_at_flags
from ascmm.simulator.timing.trace import Stream, trace
from ascmm.simulator.timing.traffic import ReadPattern, hbm_bytes, operand_traffic, read_patterns, transferred_bytes
from ascmm.simulator.work import Compute, CrossSignal, Move, Multiply, Overhead, ScalarAccess, Signal, Transfer, Work

TICKS_PER_CYCLE = 16

Sizes = Mapping[str, float] | None


class Traffic(NamedTuple):
    """Of all cores of one kind."""

    phases: tuple[tuple[float, int], ...]  # shares of the busiest one's work, with the number of cores then at work
    read_bytes: int
    missed_bytes: float  # that HBM moves for those reads


class Activity:
    """All that a launch's time depends on, except the profile. Calibration times one under many profiles."""

    @collector_paused()
    def __init__(
        self, call: Call, *, warm: bool, between_bytes: float = 0, operand_bytes: Sizes = None, bypass_l2: bool = False
    ) -> None:
        """With `warm`, the same launch ran before, and since then `between_bytes` of other data.

        Any kernel but a plain matmul on cube cores needs `operand_bytes`: for each pointer, by its name in the kernel,
        the distinct bytes that the launch touches. The default is the size of its buffer, if the call has one.
        """
        self.chip, self.blocks, self.auto_sync = call.chip, call.blocks, call.program.auto_sync
        kinds, blocks, tiles = dict[str, list[Stream]](), dict[int, dict[CoreId, Stream]](), []
        for core_id, stream, its_tiles in trace(call):
            kinds.setdefault(core_id.kind, []).append(stream)
            blocks.setdefault(core_id.block, {})[core_id] = stream
            tiles.append(its_tiles)
        self.counts_by_kind = counts = {kind: Stream(parts=tuple(streams)).counts for kind, streams in kinds.items()}
        self.counts = sum(counts.values(), Counter[Work]())  # of all cores

        between_bytes, peeks = between_bytes if warm else 2**40, any(isinstance(w, ScalarAccess) for w in self.counts)
        if list(kinds) == ["cube"] and operand_bytes is None and not peeks:
            missed, self.written_back_bytes = {"cube": hbm_bytes(tiles, self.counts, call.chip, between_bytes)}, 0.0
        else:
            sizes = {at: float(each.size_bytes) for at, each in enumerate(call.arguments) if isinstance(each, Buffer)}
            sizes |= {call.program.names.index(name): size for name, size in (operand_bytes or {}).items()}
            missed, self.written_back_bytes = operand_traffic(counts, sizes, call.chip, between_bytes, bypass_l2)
        self.traffic = {
            kind: Traffic(_phases(streams), transferred_bytes(counts[kind], MTE2), missed[kind])
            for kind, streams in kinds.items()
        }
        self.read_patterns = read_patterns(call) if "cube" in kinds else {}
        moved_bytes = sum(work.size_bytes * count for work, count in self.counts.items() if isinstance(work, Move))
        self.refill_share = moved_bytes and self.traffic["cube"].read_bytes / moved_bytes  # into L1, for each byte out

        weights = {number: sum(stream.weight for stream in block.values()) for number, block in blocks.items()}
        self.streams = blocks[max(weights, key=weights.__getitem__)]  # of the busiest block
        self.mean_share = sum(weights.values()) / len(weights) / (max(weights.values()) or 1)  # of its work
        timed = dict(self.streams)
        if joins_all_cores(self.counts):
            for block in {tuple(each.values()): each for each in (*blocks.values(), self.streams)}.values():
                timed |= block  # of blocks that do the same, one stands for all
        self.pieces = cut_at_flags(timed)  # of that block, and of all that it waits for


def _phases(streams: Sequence[Stream]) -> tuple[tuple[float, int], ...]:
    weights = sorted(stream.weight for stream in streams)
    steps = [more - less for less, more in zip([0, *weights], weights, strict=False)]
    return tuple((step / weights[-1], len(steps) - index) for index, step in enumerate(steps) if step)


class Timing:
    @collector_paused()
    def __init__(self, activity: Activity, profile: Profile) -> None:
        self._activity, self._profile = activity, profile
        self._ticks_per_us = activity.chip.clock_mhz * TICKS_PER_CYCLE
        self._missed_bytes = sum(traffic.missed_bytes for traffic in activity.traffic.values())
        self._hbm_bytes = self._missed_bytes + activity.written_back_bytes * profile.write_back_cost
        self._pipelines = {kind: self._pipeline(kind) for kind in activity.traffic}
        self._schedule = BlockTimeline(activity.pieces, self._pipelines)
        self.core_ids = list(activity.streams)  # the cores of the busiest block
        self.launch_us = rates.launch_us(profile, activity.blocks, mixed=len(activity.traffic) > 1)
        self.latency_us = self.launch_us + max(self._schedule.ticks, self._hbm_ticks()) / self._ticks_per_us

    def pipes_of(self, core_id: CoreId) -> tuple[str, ...]:
        return tuple(self._activity.chip.design.core_kinds[core_id.kind].pipes)

    @property
    def busy_us(self) -> dict[str, float]:
        """How long each pipe of the busiest block works. Of two vector cores, the busier one counts.

        In a mixed kernel, the vector core's "mte2" and "scalar" are called "v.mte2" and "v.scalar".
        """
        busy_us: dict[str, float] = {}
        first = self.core_ids[0]
        for core_id in self.core_ids:
            for pipe, ticks in self._busy_ticks(core_id).items():
                name = f"v.{pipe}" if core_id.kind != first.kind and pipe in self.pipes_of(first) else pipe
                busy_us[name] = max(busy_us.get(name, 0), ticks / self._ticks_per_us)
        return busy_us

    @property
    def mean_busy_us(self) -> dict[str, float]:
        """The same on average over the blocks, as CANN's profiler gives it."""
        return {pipe: busy_us * self._activity.mean_share for pipe, busy_us in self.busy_us.items()}

    def timeline(self, core_id: CoreId | None = None) -> Iterator[tuple[Work, float, float]]:
        """Each instruction of one of `core_ids` that takes time, with its start and duration in microseconds."""
        core_id = core_id or self.core_ids[0]
        for work, start, ticks in self._schedule.spans(core_id):
            if ticks and work.pipe in self.pipes_of(core_id):
                yield work, self.launch_us + start / self._ticks_per_us, ticks / self._ticks_per_us

    def _busy_ticks(self, core_id: CoreId) -> dict[str, int]:
        ticks = dict.fromkeys(self.pipes_of(core_id), 0)
        for work, count in self._activity.streams[core_id].counts.items():
            issue, busy, _ = self._pipelines[core_id.kind].cost(work)
            ticks[SCALAR] += issue * count
            if work.pipe in ticks:
                ticks[work.pipe] += busy * count
        return ticks

    def _pipeline(self, kind: str) -> CorePipes:
        """A kernel may name the pipes of the other kind of core, as a TPipe does. They hold nothing up."""
        chip, works = self._activity.chip, self._activity.counts_by_kind[kind]
        pipes = dict.fromkeys([*chip.design.core_kinds[kind].pipes, *(work.pipe for work in works)])
        return CorePipes(cache(partial(self._cost, kind)), tuple(pipes), chip.queue_depth)

    def _hbm_ticks(self) -> float:
        """A lower bound, since each load is timed as if its kind of core had HBM to itself."""
        if list(self._activity.traffic) == ["cube"] and not self._activity.written_back_bytes:
            return 0
        return TICKS_PER_CYCLE * self._hbm_bytes / rates.hbm_bytes_per_cycle(self._activity.chip, self._profile)

    def _miss_share(self, kind: str) -> float:
        """HBM traffic for each byte that such a core reads. The reads that miss also pay for what they evict."""
        _, read_bytes, missed_bytes = self._activity.traffic[kind]
        return missed_bytes and missed_bytes / max(read_bytes, 1) * (self._hbm_bytes / self._missed_bytes)

    def _cost(self, kind: str, work: Work) -> Cost:
        chip, profile = self._activity.chip, self._profile
        issue, busy, latency = profile.issue_cycles, 0.0, 0.0
        match work:
            case Transfer():
                busy, latency = self._transfer_cycles(kind, work)
            case Move(_, size_bytes, memory):
                busy = rates.move_cycles(chip, profile, size_bytes, memory == "L0A", self._activity.refill_share)
                latency = rates.MOVE_LATENCY_CYCLES
            case Multiply(_, rows, columns, depth, element_bytes):
                busy = rates.multiply_cycles(chip, profile, rows * columns * depth, element_bytes)
                latency = rates.MMAD_LATENCY_CYCLES
            case Compute(repeats=repeats, ragged=ragged, bank_conflict=bank_conflict):
                busy = max(rates.LEAST_VECTOR_CYCLES, work.weight, 2 * repeats * bank_conflict)
                latency = profile.vector_latency_cycles + rates.RAGGED_COUNT_CYCLES * ragged
                if self._activity.auto_sync:  # as if the compiler put a barrier after each
                    busy, latency = busy + latency, 0
            case ScalarAccess(memory=memory):
                issue = profile.scalar_read_cycles if memory == "GM" else rates.SCALAR_UB_CYCLES
            case Signal():
                latency = profile.flag_cycles
            case CrossSignal():
                latency = profile.cross_core_cycles
            case Overhead(_, constant, static):
                issue = getattr(profile, constant) * (rates.STATIC_SCALAR_SHARE if static else 1)
        return Cost(*(round(cycles * TICKS_PER_CYCLE) for cycles in (issue, busy, latency)))

    def _transfer_cycles(self, kind: str, work: Transfer) -> tuple[float, float]:
        """How long it occupies its pipe, and how much later its data arrives."""
        chip, profile, miss_share = self._activity.chip, self._profile, self._miss_share(kind)
        patterns = self._activity.read_patterns if kind == "cube" else {}
        readers, start_bytes = patterns.get(work.argument, ReadPattern())
        shape = rates.TransferShape(work.rows, work.row_bytes, work.pitch_bytes, work.converts, start_bytes)
        latency = profile.memory_latency_cycles if kind == "cube" else profile.ub_latency_cycles
        cycles: Callable[..., float] = rates.store_cycles if kind == "cube" else rates.ub_store_cycles
        if work.pipe == MTE2 and kind == "cube":
            cycles = partial(rates.load_cycles, miss_share=miss_share, readers=readers)
        elif work.pipe == MTE2:
            cycles = partial(rates.ub_load_cycles, miss_share=miss_share)
            latency += profile.ub_miss_cycles * min(miss_share, 1)
        phases = self._activity.traffic[kind].phases
        return sum(share * cycles(chip, profile, shape, cores) for share, cores in phases), latency
