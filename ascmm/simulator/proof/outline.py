"""Lists a block's instructions without running them, cut after each store.

Addresses in global memory are kept apart from the rest, so that two tiles that do the same on other data share a
`Path`. A loop that stays on the chip is listed once, which keeps the cost near the number of copies from GM.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from ascmm.simulator.call import Call, CoreId, Machine
from ascmm.simulator.matmul_api import calls, model
from ascmm.simulator.matmul_api.model import MatmulState, Operand, Region, Template
from ascmm.simulator.memory import Place, Tile
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.running.core import Core


@dataclass(frozen=True)
class IterateAll:
    """A region of the Matmul API, less its addresses: those of the output, and then of the `operands`."""

    location: str
    places: tuple[Place, ...]
    operands: tuple[str, ...]
    template: Template
    tiling: tuple[tuple[str, int], ...]
    static: bool

    def region(self, addresses: Sequence[int]) -> Region:
        output, *operands = map(Operand, self.places, addresses)
        named = dict(zip(self.operands, operands, strict=True))
        return Region(self.location, MatmulState(self.template, dict(self.tiling), self.static, named), output)

    def execute(self, core: Core, *addresses: int) -> None:
        """The blocks of a region differ only in the model's own offsets, so the last of each size stands for all."""
        region = self.region(addresses)
        tiles = (region.tile(*block) for block in sorted(region.tile_indices()))
        core.wanted = set({(tile.rows, tile.columns): tile for tile in tiles}.values())
        model.compute(core, region)


@dataclass(frozen=True, eq=False)
class PlacedInstruction:
    """An instruction with its addresses on the chip. None stands for one in GM."""

    instruction: Instruction | IterateAll
    addresses: tuple[int | None, ...]

    @cached_property
    def global_places(self) -> list[Place]:
        return [place for place in self.instruction.places if place.memory == "GM"]

    def bind(self, global_addresses: Iterator[int]) -> list[int]:
        return [next(global_addresses) if address is None else address for address in self.addresses]


@dataclass(frozen=True, eq=False)
class Path:
    """The steps from one store up to and including the next, or to the kernel's end."""

    steps: tuple[PlacedInstruction, ...]


class TileTrace(NamedTuple):
    """One run of a path, with the GM addresses of its steps in order. The last of a block stores no tile."""

    path: Path
    addresses: list[int]
    tile: Tile | None


def outline(call: Call, blocks: Iterable[int]) -> Iterator[tuple[int, dict[CoreId, list[TileTrace]]]]:
    """Each of these blocks, with the stretches of each of its cores."""
    paths = _Paths()
    for block in blocks:
        outliners = [_Outliner(call, core_id, paths) for core_id in call.core_ids(block)]
        for outliner in outliners:
            call.program.outline(outliner)
            outliner.cut(None)
        yield block, {outliner.core_id: outliner.stretches for outliner in outliners}


class _Paths:
    """Makes equal paths, and equal steps, one object. An entry is a path, or a step's maker, fields and addresses."""

    def __init__(self) -> None:
        self.loops: dict[Hashable, tuple[Any, Path]] = {}
        self.of = cache(self._path)
        self._step = cache(lambda make, fields, addresses: PlacedInstruction(make(*fields), addresses))

    def _path(self, entries: tuple[Any, ...]) -> Path:
        steps: list[PlacedInstruction] = []
        for entry in entries:
            steps += entry.steps if isinstance(entry, Path) else [self._step(*entry)]
        return Path(tuple(steps))


class _Outliner(Machine):
    """The translated kernel appends to `entries` and `addresses` itself, since that is where the time goes."""

    def __init__(self, call: Call, core_id: CoreId, paths: _Paths) -> None:
        super().__init__(call, core_id)
        self.stretches: list[TileTrace] = []
        self.entries: list[Any] = []
        self.addresses: list[int] = []
        self._paths = paths

    def section(self, body: Callable[..., Any], *arguments: Hashable) -> Any:
        """`body(self, *arguments)`, which stays on the chip and depends on nothing else, run once."""
        known = self._paths.loops.get(key := (body, arguments))
        if known is None:
            outer, self.entries = self.entries, []
            known = self._paths.loops[key] = body(self, *arguments), self._paths.of(tuple(self.entries))
            self.entries = outer
        self.entries.append(known[1])
        return known[0]

    def store(self, instruction: Instruction, address: int) -> None:
        self.cut(instruction.stored_tile(address))

    def iterate_all(self, region: Region) -> None:
        matmul, tiling = region.matmul, region.matmul.tiling
        places, addresses = zip(region.output, *matmul.operands.values(), strict=True)
        state = tuple(matmul.operands), matmul.template, tuple(tiling.items()), matmul.static
        self.entries.append((IterateAll, (region.location, places, *state), (None,) * len(places)))
        self.addresses += addresses
        rows, columns = tiling["singleCoreM"], tiling["singleCoreN"]
        if rows > 0 and columns > 0:
            self.cut(region.tile(0, 0)._replace(rows=rows, columns=columns))

    def cut(self, tile: Tile | None) -> None:
        self.stretches.append(TileTrace(self._paths.of(tuple(self.entries)), self.addresses, tile))
        self.entries, self.addresses = [], []


calls.EXPANSIONS[_Outliner] = _Outliner.iterate_all
