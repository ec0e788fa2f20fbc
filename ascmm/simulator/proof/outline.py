"""Lists the instructions of every core without running them.

The kernel is gone through twice. One pass lists the steps, less their addresses in global memory (GM). Loops that do
the same on other data are then equal, and are listed once. The other pass computes nothing but those addresses.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from ascmm.simulator.call import Call, CoreId, Machine
from ascmm.simulator.matmul_api import model
from ascmm.simulator.matmul_api.model import Operand, Region, RegionShape
from ascmm.simulator.memory import Place, Tile
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.reading.lowering import Issue
from ascmm.simulator.running.core import Core
from ascmm.simulator.running.hazards import Span
from ascmm.simulator.timing.trace import Recorder, Stream

MOST_REMEMBERED = 40_000  # segments, states and the like, which take some kilobytes each


class Inconclusive(Exception):
    """The shortcut cannot check this kernel, so only a whole run can. Takes the reason."""


class IterateAll(RegionShape):
    """A region of the Matmul API, as an instruction."""

    work, crosses_cores = None, False  # the API does not show its copies

    def stored_tile(self, address: int) -> Tile:
        tiling = dict(self.tiling)
        return Tile(address // self.places[0].element_bytes, tiling["singleCoreM"], tiling["singleCoreN"], tiling["N"])

    def execute(self, core: Core, *addresses: int) -> None:
        """The blocks of a region differ only in the model's own offsets, so the last of each size stands for all."""
        region = self.at(addresses)
        tiles = (region.tile(*block) for block in sorted(region.tile_indices()))
        core.wanted = set({(tile.rows, tile.columns): tile for tile in tiles}.values())
        model.compute(core, region)


@dataclass(eq=False)
class CoreStep:
    """An instruction with its addresses on the chip. None stands for one in GM."""

    instruction: Instruction | IterateAll
    addresses: tuple[int | None, ...]
    accesses: Sequence[tuple[Span, bool, Container[str]]] = ()  # on the chip, once the scan has run it

    @cached_property
    def global_places(self) -> list[Place]:
        return [place for place in self.instruction.places if place.memory == "GM"]

    @cached_property
    def stores(self) -> bool:
        return self.addresses[:1] == (None,)

    def bind(self, global_addresses: Iterator[int]) -> Sequence[Any]:
        if not self.global_places:
            return self.addresses
        return [next(global_addresses) if address is None else address for address in self.addresses]


@dataclass(frozen=True, eq=False)
class Segment:
    """Some dozen steps, such as those for one chunk of K. Only the last may store. Equal segments are one object."""

    steps: tuple[CoreStep, ...]

    @cached_property
    def outer_steps(self) -> list[CoreStep]:
        """Those that reach GM or another core."""
        return [step for step in self.steps if step.global_places or step.instruction.crosses_cores]

    @cached_property
    def address_count(self) -> int:
        return sum(len(step.global_places) for step in self.outer_steps)

    @cached_property
    def users(self) -> set[tuple[str, str, bool]]:
        """Each memory and pipe that its steps bring together, and whether they may write there."""
        instructions = [step.instruction for step in self.steps]
        operands = ((each.work, *operand) for each in instructions for operand in enumerate(each.places))
        return {(at.memory, work.pipe, not index or at.memory == "UB") for work, index, at in operands if work}


@dataclass(frozen=True, eq=False)
class Path:
    """The segments after one store, up to and including the next. Equal paths are one object."""

    segments: tuple[Segment, ...]
    store: CoreStep | None  # None for the path that ends a core

    @cached_property
    def address_count(self) -> int:
        return sum(segment.address_count for segment in self.segments)


@dataclass(frozen=True, eq=False)
class Course:
    """All paths of a core. Equal courses are one object."""

    kind: str  # of that core
    paths: tuple[Path, ...]

    @cached_property
    def starts(self) -> list[int]:
        """Where the addresses of each path start among the core's."""
        return list(accumulate((path.address_count for path in self.paths), initial=0))


class Memo:
    """What the proofs of one kernel on one chip share. The M of a layer, or its routings, take much the same steps."""

    def __init__(self) -> None:
        self.once: Any = cache(lambda function, *arguments: function(*arguments))
        self.step: Callable[..., Any] = cache(lambda make, fields, addresses: CoreStep(make(*fields), addresses))
        self.known: dict[Hashable, Any] = {}  # streams, states, and where a segment leads from each

    @staticmethod
    def of(call: Call) -> "Memo":
        memo = _memo(call.program, call.chip.soc)
        if len(memo.known) + memo.once.cache_info().currsize > MOST_REMEMBERED:
            _memo.cache_clear()
        return _memo(call.program, call.chip.soc)


_memo = lru_cache(maxsize=4)(lambda program, soc: Memo())


class Outline:
    """`cores` has the course of each core, and the index at which its part of `addresses` starts."""

    def __init__(self, call: Call) -> None:
        self.cores: dict[CoreId, tuple[Course, int]] = {}
        self.courses: dict[Course, list[CoreId]] = defaultdict(list)
        self.starts: dict[Path, list[int]] = defaultdict(list)  # of each run of a path, on any core
        self.peeked: set[int] = set()  # the pointers through which the scalar unit reads
        self.memo, addresses = Memo.of(call), array("q")
        course_of = cache(lambda kind, stream: Course(kind, tuple(self._paths(stream))))
        for core_id in call.core_ids(*range(call.blocks)):
            call.program.run(lister := _StepLister(call, core_id, self))
            course, first = self.cores[core_id] = course_of(core_id.kind, lister.shared(lister.close())), len(addresses)
            self.courses[course].append(core_id)
            for path, start in zip(course.paths, course.starts, strict=False):
                self.starts[path].append(first + start)
            call.program.run(_AddressLister(call, core_id, addresses))
        self.addresses = np.frombuffer(addresses, np.int64)

    def _paths(self, stream: Stream) -> Iterator[Path]:
        segments, start = tuple([self.memo.once(_segment, leaf) for leaf in stream.leaves]), 0
        for end, segment in enumerate(segments, 1):
            if (last := segment.steps[-1]).stores:
                yield self.memo.once(Path, segments[start:end], last)
                start = end
        yield self.memo.once(Path, segments[start:], None)


def _segment(leaf: Any) -> Segment:
    return Segment(leaf.works)


class _StepLister(Recorder):
    """Records steps in place of work, and so shares what repeats as a trace does."""

    def __init__(self, call: Call, core_id: CoreId, outline: Outline) -> None:
        super().__init__(call, core_id, outline.memo.known)
        self.peeked, self._step = outline.peeked, outline.memo.step

    def code(self, issue: Issue) -> str:
        if issue.memories == ("GM",) and not issue.stores:  # taking the value checks its address
            return f"recorder.peeked.add({issue.instruction}.places[0].argument)"
        addresses = ("None" if at == "GM" else each for each, at in zip_longest(issue.addresses, issue.memories))
        return f"recorder.step({issue.make}, ({issue.fields}), ({''.join(f'{each}, ' for each in addresses)}))"

    def step(self, make: Callable[..., Any], fields: Sequence[Any], addresses: Sequence[int | None]) -> None:
        self.add(step := self._step(make, fields, addresses))
        if step.stores:
            self.flush()

    def run(self, instruction: Instruction, *addresses: int) -> None:
        self.step(replace, (instruction,), ())

    def iterate_all(self, region: Region) -> None:
        if region.only:
            raise Inconclusive("it takes the Matmul API's tiles one by one")
        if operands := _operands(region):
            self.step(IterateAll, region.without_addresses(), (None,) * len(operands))


class _AddressLister(Machine):
    def __init__(self, call: Call, core_id: CoreId, addresses: "array[int]") -> None:
        super().__init__(call, core_id)
        self.addresses = addresses

    def code(self, issue: Issue) -> str:
        is_copy = issue.stores or "GM" in issue.memories[1:]
        return f"machine.addresses.append({issue.addresses[issue.memories.index('GM')]})" if is_copy else ""

    def iterate_all(self, region: Region) -> None:
        self.addresses.extend(each.address for each in _operands(region))


def _operands(region: Region) -> list[Operand]:
    """The output first. An empty region has none."""
    return [region.output, *region.matmul.operands.values()] if any(region.tile_indices()) else []
