"""The time of a launch: its busiest block is simulated, and the others take their share of L2 and HBM."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from ascmm.hardware import Chip, Profile, rates
from ascmm.hardware.architectures import MTE2, SCALAR
from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.memory import Buffer
from ascmm.simulator.timing.pipeline import BlockTimeline, CorePipes, Cost, Piece, cut_at_flags
from ascmm.simulator.timing.trace import Stream, Trace
from ascmm.simulator.timing.traffic import ReadPattern, accesses, hbm_bytes, operand_traffic
from ascmm.simulator.work import (
    ALL_CORES,
    Compute,
    CrossSignal,
    Move,
    Multiply,
    Overhead,
    ScalarAccess,
    Signal,
    Transfer,
    Work,
    transferred_bytes,
)


class Traffic(NamedTuple):
    """Of all cores of one kind."""

    phases: tuple[tuple[float, int], ...]  # shares of the busiest one's work, with the number of cores then at work
    read_bytes: int
    missed_bytes: float  # that HBM moves for those reads


@dataclass(frozen=True)
class Activity:
    """All that a launch's time depends on, except the profile. Calibration times one under many profiles."""

    chip: Chip
    blocks: int
    streams: Mapping[CoreId, Stream]  # of the busiest block
    pieces: Mapping[CoreId, list[Piece]]  # of that block, and of all that it waits for
    traffic: Mapping[str, Traffic]  # by kind of core
    written_back_bytes: float
    accesses: Mapping[int, ReadPattern]  # of the cube cores, by argument
    refill_share: float  # the bytes that come into L1, for each that leaves it
    mean_share: float  # the average block's work, of the busiest one's
    auto_sync: bool

    @classmethod
    def of(
        cls,
        call: Call,
        trace: Trace,
        *,
        warm: bool,
        between_bytes: float = 0,
        operand_bytes: Mapping[str, float] | None = None,
    ) -> "Activity":
        """With `warm`, the same launch ran before, and since then `between_bytes` of other data.

        Any kernel but a plain matmul on cube cores needs `operand_bytes`: for each pointer, by its name in the kernel,
        the distinct bytes that the launch touches. The default is the size of its buffer, if the call has one.
        """
        kinds, blocks = dict[str, list[Stream]](), dict[int, dict[CoreId, Stream]]()
        for core_id, stream in zip(trace.core_ids, trace.streams, strict=True):
            kinds.setdefault(core_id.kind, []).append(stream)
            blocks.setdefault(core_id.block, {})[core_id] = stream
        counts = {kind: Stream(parts=tuple(streams)).counts for kind, streams in kinds.items()}
        works = [work for each in counts.values() for work in each]

        between_bytes = between_bytes if warm else 2**40
        if list(kinds) == ["cube"] and operand_bytes is None and not any(isinstance(w, ScalarAccess) for w in works):
            missed, written_back = {"cube": max(0, hbm_bytes(trace, counts["cube"], call.chip, between_bytes))}, 0.0
        else:
            sizes = _sizes(call, operand_bytes or {})
            missed, written_back = operand_traffic(counts, sizes, call.chip, between_bytes)
        traffic = {
            kind: Traffic(_phases(streams), transferred_bytes(counts[kind], MTE2), missed[kind])
            for kind, streams in kinds.items()
        }

        busiest = max(blocks.values(), key=lambda block: sum(stream.weight for stream in block.values()))
        timed = dict(busiest)
        if any(isinstance(work, CrossSignal) and work.mode == ALL_CORES for work in works):
            for block in ({tuple(each.values()): each for each in (*blocks.values(), busiest)}).values():
                timed |= block  # of blocks that do the same, one stands for all
        reads = accesses(call) if "cube" in kinds else {}
        weights = [sum(stream.weight for stream in block.values()) for block in blocks.values()]
        mean_share = sum(weights) / len(weights) / (max(weights) or 1)
        pieces, refills = cut_at_flags(timed), _refill_share(counts.get("cube", Counter()))
        chip, auto_sync = call.chip, call.program.auto_sync
        return cls(chip, call.blocks, busiest, pieces, traffic, written_back, reads, refills, mean_share, auto_sync)


def _refill_share(counts: Counter[Work]) -> float:
    moved_bytes = sum(work.size_bytes * count for work, count in counts.items() if isinstance(work, Move))
    return moved_bytes and transferred_bytes(counts, MTE2) / moved_bytes


def _phases(streams: Sequence[Stream]) -> tuple[tuple[float, int], ...]:
    weights = sorted(stream.weight for stream in streams)
    steps = [more - less for less, more in zip([0, *weights], weights, strict=False)]
    return tuple((step / weights[-1], len(steps) - index) for index, step in enumerate(steps) if step)


def _sizes(call: Call, operand_bytes: Mapping[str, float]) -> dict[int, float]:
    buffers = {index: each.size_bytes for index, each in enumerate(call.arguments) if isinstance(each, Buffer)}
    return buffers | {call.program.names.index(name): size for name, size in operand_bytes.items()}


TICKS_PER_CYCLE = 16


class Timing:
    def __init__(self, activity: Activity, profile: Profile) -> None:
        self._activity, self._profile = activity, profile
        self._ticks_per_us = activity.chip.clock_mhz * TICKS_PER_CYCLE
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
        for work, start, ticks in self._spans(core_id):
            if ticks and work.pipe in self.pipes_of(core_id):
                yield work, self.launch_us + start / self._ticks_per_us, ticks / self._ticks_per_us

    def _spans(self, core_id: CoreId) -> Iterator[tuple[Work, int, int]]:
        yield from self._schedule.waits(core_id)
        for work, start in self._schedule.timeline(core_id):
            issue, busy, _ = self._pipelines[core_id.kind].cost(work)
            yield (work, start - issue, issue) if isinstance(work, Overhead | ScalarAccess) else (work, start, busy)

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
        chip = self._activity.chip
        pipes = dict.fromkeys(chip.design.core_kinds[kind].pipes)
        for piece in {
            piece for core_id, pieces in self._activity.pieces.items() if core_id.kind == kind for piece in pieces
        }:
            pipes |= dict.fromkeys(work.pipe for work in (piece.counts if isinstance(piece, Stream) else [piece]))
        return CorePipes(cache(partial(self._cost, kind)), tuple(pipes), chip.queue_depth)

    def _hbm_bytes(self) -> float:
        missed_bytes = sum(traffic.missed_bytes for traffic in self._activity.traffic.values())
        return missed_bytes + self._activity.written_back_bytes * self._profile.write_back_cost

    def _hbm_ticks(self) -> float:
        """A lower bound, since each load is timed as if its kind of core had HBM to itself."""
        if list(self._activity.traffic) == ["cube"] and not self._activity.written_back_bytes:
            return 0
        return TICKS_PER_CYCLE * self._hbm_bytes() / rates.hbm_bytes_per_cycle(self._activity.chip, self._profile)

    def _miss_share(self, kind: str) -> float:
        """HBM traffic for each byte that such a core reads. The reads that miss also pay for what they evict."""
        _, read_bytes, missed_bytes = self._activity.traffic[kind]
        all_missed_bytes = sum(traffic.missed_bytes for traffic in self._activity.traffic.values())
        return missed_bytes and missed_bytes / max(read_bytes, 1) * (self._hbm_bytes() / all_missed_bytes)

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
        readers, start_bytes = (
            self._activity.accesses.get(work.argument, ReadPattern()) if kind == "cube" else ReadPattern()
        )
        shape = rates.TransferShape(work.rows, work.row_bytes, work.pitch_bytes, work.converts, start_bytes)
        latency = profile.memory_latency_cycles if kind == "cube" else profile.ub_latency_cycles
        match kind, work.pipe == MTE2:
            case "cube", True:
                cycles = partial(rates.load_cycles, miss_share=miss_share, readers=readers)
            case "cube", False:
                cycles = partial(rates.store_cycles)
            case _, True:
                cycles = partial(rates.ub_load_cycles, miss_share=miss_share)
                latency += profile.ub_miss_cycles * min(miss_share, 1)
            case _:
                cycles = partial(rates.ub_store_cycles)
        phases = self._activity.traffic[kind].phases
        return sum(share * cycles(chip, profile, shape, cores) for share, cores in phases), latency
