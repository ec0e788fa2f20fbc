"""Picks the cores of a launch that are timed, and sums up what the others do to L2 and HBM meanwhile."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ascmm.hardware import Chip
from ascmm.hardware.architectures import MTE2
from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.memory import Buffer
from ascmm.simulator.timing import l2
from ascmm.simulator.timing.block import Piece, cut_at_flags
from ascmm.simulator.timing.crowding import ReadPattern, accesses
from ascmm.simulator.timing.trace import Stream, Trace
from ascmm.simulator.work import ALL_CORES, CrossSignal, Move, ScalarAccess, Work, transferred_bytes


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
        counts = {kind: _counts(streams) for kind, streams in kinds.items()}
        works = [work for each in counts.values() for work in each]

        between_bytes = between_bytes if warm else 2**40
        if list(kinds) == ["cube"] and operand_bytes is None and not any(isinstance(w, ScalarAccess) for w in works):
            missed, written_back = {"cube": max(0, l2.hbm_bytes(trace, counts["cube"], call.chip, between_bytes))}, 0.0
        else:
            sizes = _sizes(call, operand_bytes or {})
            missed, written_back = l2.operand_traffic(counts, sizes, call.chip, between_bytes)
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
        return cls(
            call.chip,
            call.blocks,
            busiest,
            pieces,
            traffic,
            written_back,
            reads,
            refills,
            mean_share,
            call.program.auto_sync,
        )


def _counts(streams: Sequence[Stream]) -> Counter[Work]:
    counts: Counter[Work] = Counter()
    for stream, cores in Counter(streams).items():
        counts.update({work: count * cores for work, count in stream.counts.items()})
    return counts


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
