"""Follows the data that cores pass in workspaces: flags put the copies in order, and addresses say which ones meet.

It knows less than a real run: a flag vouches only for the pipe that sets it, and a copy counts as touching every byte
from its first to its last. So what it clears is safe, and what it doubts takes a real run.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import count

import numpy as np

from ascmm.hardware.architectures import FIXPIPE, MTE2, MTE3
from ascmm.simulator.call import Call, CoreId
from ascmm.simulator.faults import Fault
from ascmm.simulator.flags import CoreClocks
from ascmm.simulator.proof.outline import Course, Inconclusive, Outline, Path
from ascmm.simulator.work import CrossAwait, CrossSignal, Transfer

PIPES = (MTE2, MTE3, FIXPIPE)  # that copy from or to GM
BUFFER_BYTES = 2**48  # the buffers are laid this far apart, so that one number names a byte of any
# The figures of a copy: its core's number, its place in the outline's addresses, how many flags its core has passed,
# its place in `PIPES`, whether it writes, its pointer, and the bytes from its first to its last.
CORE, INDEX, FLAGS, PIPE, WRITES, ARGUMENT, EXTENT = range(7)

Flags = tuple[CrossSignal | CrossAwait, ...]


@dataclass
class Doubt(Exception):
    """These blocks may have a fault."""

    reason: str
    blocks: list[int]


class Exchange:
    """Raises `Doubt`, or `Fault` for a flag without its partner.

    Each read of a workspace is paired with each store that it finds intact. `reads` and `stores` have their places in
    the outline's addresses, in the order of the reads.
    """

    def __init__(self, call: Call, outline: Outline, workspaces: Collection[int], staged: Collection[int]) -> None:
        shared, self._blocks = frozenset({*workspaces, *staged}), [core_id.block for core_id in outline.cores]
        flags, tables, events = {}, [], {course: _events(course, shared) for course in outline.courses}
        for number, (core_id, (course, first)) in enumerate(outline.cores.items()):
            flags[core_id], table = events[course]
            tables.append(np.add(table, [number, first, 0, 0, 0, 0, 0]))
        copies = np.concatenate(tables).T
        self._order, is_staged = _Order(flags), np.isin(copies[ARGUMENT], list(staged))
        self._check_staged(copies[:, is_staged])
        copies = self._order.sort(copies[:, ~is_staged])
        buffers = np.array([call.arguments.index(each) if each else 0 for each in call.arguments])
        self._follow(copies, outline.addresses[copies[INDEX]] + buffers[copies[ARGUMENT]] * BUFFER_BYTES)

    def _check_staged(self, copies: np.ndarray) -> None:
        """The last write of each pipe must have finished before the first read of each, whatever their addresses."""
        ends = copies[:, copies[WRITES] == 1][:, ::-1], copies[:, copies[WRITES] == 0]
        last, first = (each[:, np.unique(each[CORE] * len(PIPES) + each[PIPE], return_index=True)[1]] for each in ends)
        if not self._order.precedes(last[:, None], first[:, :, None]).all():
            raise Doubt("a tensor may be read before all of it is written", self._blocks)

    def _follow(self, copies: np.ndarray, starts: np.ndarray) -> None:
        """Cut memory into cells at the edges of all writes. A copy must lie between a cell's writes next to it."""
        ends, writes = starts + copies[EXTENT], copies[WRITES] == 1
        edges = np.unique(np.r_[starts[writes], ends[writes]])
        users, cells = spread(edges.searchsorted(starts, "right"), edges.searchsorted(ends) + 1)
        users, cells = users[order := cells.argsort(kind="stable")], cells[order]
        written, at = np.flatnonzero(writes[users]), np.arange(len(users))
        pairs = []
        for neighbour in (written.searchsorted(at) - 1, written.searchsorted(at, "right")):
            write = np.r_[written, -1][neighbour]
            meets = (write >= 0) & (cells[write] == cells)
            pairs.append((users[meets], users[write[meets]]))
        (later, previous), (earlier, following) = pairs
        first, second = copies[:WRITES, np.r_[previous, earlier]], copies[:WRITES, np.r_[later, following]]
        if not (is_ordered := self._order.precedes(first, second)).all():
            blocks = [self._blocks[each[CORE, is_ordered.argmin()]] for each in (first, second)]
            raise Doubt("two copies may race in a workspace", blocks)

        overwritten = np.full(len(starts), len(starts))
        np.minimum.at(overwritten, earlier, following)
        is_found = ~writes[later] & (later < overwritten[previous])
        found = np.unique(copies[INDEX, later[is_found]] * len(starts) + previous[is_found])
        self.reads, self.stores = found // max(len(starts), 1), copies[INDEX, found % max(len(starts), 1)]


class _Order:
    """What the flags tell each core of the others' copies.

    Blocks with the same flags are alike, so two of each sort are played: one for a core's own, and one for the others.
    """

    def __init__(self, flags: Mapping[CoreId, Flags]) -> None:
        blocks, sorts = defaultdict[int, list[CoreId]](list), defaultdict[tuple[Flags, ...], list[list[CoreId]]](list)
        for core_id in flags:
            blocks[core_id.block].append(core_id)
        for cores in blocks.values():
            sorts[tuple(map(flags.__getitem__, cores))].append(cores)
        played = [core_id for alike in sorts.values() for cores in alike[:2] for core_id in cores]
        self._clocks, self._ticks = CoreClocks(played), count(1)
        logs: dict[CoreId, list[tuple[int, np.ndarray]]] = {core_id: [] for core_id in played}
        self._clocks.run({core_id: self._play(core_id, flags[core_id], log) for core_id, log in logs.items()})

        # For each played core and number of flags passed: when that was, and what it had heard of each pipe and core.
        self._times, self._heard = map(np.array, zip(*(entry for log in logs.values() for entry in log), strict=True))
        stand_ins = {
            core_id: (played.index(own), played.index(other))
            for alike in sorts.values()
            for cores in alike
            for core_id, own, other in zip(cores, alike[0], alike[:2][-1], strict=True)
        }
        self._own, self._other = np.array([stand_ins[core_id] for core_id in flags]).T
        self._firsts = np.cumsum([0, *map(len, logs.values())])[self._own]
        self._blocks = np.array([core_id.block for core_id in flags])

    def sort(self, copies: np.ndarray) -> np.ndarray:
        """Into an order in which they could happen."""
        return copies[:, self._times[self._firsts[copies[CORE]] + copies[FLAGS]].argsort(kind="stable")]

    def precedes(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Whether each of the first copies has certainly finished before its second one starts."""
        is_own = self._blocks[first[CORE]] == self._blocks[second[CORE]]
        stand_in = np.where(is_own, self._own[first[CORE]], self._other[first[CORE]])
        return self._heard[self._firsts[second[CORE]] + second[FLAGS], first[PIPE], stand_in] > first[FLAGS]

    def _play(self, core_id: CoreId, flags: Flags, log: list[tuple[int, np.ndarray]]) -> Iterator[CrossAwait]:
        log.append((0, heard := self._clocks.all_heard(core_id, PIPES)))
        for passed, flag in enumerate(flags, 1):
            if isinstance(flag, CrossAwait):
                yield flag
                self._clocks.take(core_id, flag.flag)
                heard = self._clocks.all_heard(core_id, PIPES)
            else:
                try:
                    self._clocks.set(core_id, flag, {flag.pipe: passed})
                except Fault as fault:
                    raise Doubt(str(fault), [core_id.block]) from fault
            log.append((next(self._ticks), heard))


def spread(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All numbers of these ranges, one after another. Before them comes, for each, the range that it belongs to."""
    ranges = np.repeat(np.arange(len(starts)), ends - starts)
    return ranges, np.arange(len(ranges)) + (ends - np.cumsum(ends - starts))[ranges]


def _events(course: Course, shared: Collection[int]) -> tuple[Flags, np.ndarray]:
    """A core's flags, and a row for each of its copies through the `shared` pointers."""
    by_path = {path: _path_events(path, shared) for path in set(course.paths)}
    flags, tables = zip(*map(by_path.__getitem__, course.paths), strict=True)
    table, lengths = np.concatenate(tables), list(map(len, tables))
    table[:, INDEX] += np.repeat(course.starts[:-1], lengths)
    table[:, FLAGS] += np.repeat(np.cumsum([0, *map(len, flags[:-1])]), lengths)
    return tuple(flag for each in flags for flag in each), table


def _path_events(path: Path, shared: Collection[int]) -> tuple[Flags, np.ndarray]:
    flags, rows, index = list[CrossSignal | CrossAwait](), [], 0
    for step in (step for segment in path.segments for step in segment.outer_steps):
        if isinstance(work := step.instruction.work, CrossSignal | CrossAwait):
            flags.append(work)
        elif any(place.argument in shared for place in step.global_places):
            if not isinstance(work, Transfer):
                raise Inconclusive("the Matmul API uses a workspace")
            rows.append((0, index, len(flags), PIPES.index(work.pipe), step.stores, work.argument, work.extent_bytes))
        index += len(step.global_places)
    return tuple(flags), np.array(rows, np.int64).reshape(-1, EXTENT + 1)
