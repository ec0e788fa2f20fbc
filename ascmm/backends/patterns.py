"""What a tile of a matmul reads, in terms that do not change with its place in the output or its order of K.

Moving a tile's rows in both x and y, moving its columns in y, the weight, the bias and the scale, or reordering K
alike in x and the weight, turns a right tile into a right one and a wrong tile into a wrong one. So of the tiles with
one pattern, the numbers of one speak for all. A tile that reads another's rows, pairs two parts of K that differ, or
misses or repeats a part, has a pattern of its own.
"""

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from operator import add, sub
from typing import NamedTuple

from ascmm.arithmetic import round_up
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS
from ascmm.records import DTYPE_BYTES, Problem
from ascmm.simulator import Tile
from ascmm.simulator.proof import Access, Derivation, Recipe


class Storage(NamedTuple):
    """How a tensor lies in memory, seen from the output."""

    row_bytes: int = 0  # from what one row of y needs to what the next does
    column_bytes: int = 0
    pitch_bytes: int = 0  # of x and the weight, as the matrices that they are stored as
    k_bytes: int = 0  # where those rows go down K, the bytes of K that each one holds


class Part(NamedTuple):
    """One store to a tile. Its addresses count from where the tile's own data starts in each tensor."""

    recipe: Recipe
    offsets: tuple[int, ...]


class Panel(NamedTuple):
    """A rectangle of x or the weight: where it starts among the tile's rows or columns, and its bytes of K."""

    position: int
    k_start: int
    k_end: int


class Patterns:
    def __init__(self, problem: Problem, out_dtype: str, operands: Mapping[int, str]) -> None:
        """`operands` names the tensor behind each of the kernel's pointer arguments."""
        self._problem, self._operands = problem, operands
        storages = _storages(problem, out_dtype)
        self._storages = {argument: storages[name] for argument, name in operands.items()}
        self._part = cache(Part)  # most tiles share one, which saves memory
        self._arguments = cache(lambda recipe: [access.argument for access in recipe.accesses])
        self.follows = cache(self._follows)
        self.of = cache(self._pattern)

    def part(self, derivation: Derivation) -> Part:
        tile, recipe, addresses = derivation
        return self._part(recipe, tuple(map(sub, addresses, self._origins(tile, recipe))))

    def addresses(self, tile: Tile, part: Part) -> list[int]:
        return list(map(add, part.offsets, self._origins(tile, part.recipe)))

    def _origins(self, tile: Tile, recipe: Recipe) -> list[int]:
        top, left = divmod(tile.offset, self._problem.n)
        origins = {
            argument: top * storage.row_bytes + left * storage.column_bytes
            for argument, storage in self._storages.items()
        }
        return list(map(origins.__getitem__, self._arguments(recipe)))

    def _follows(self, recipe: Recipe) -> bool:
        """Whether it reads only inputs. What is read back from the output depends on the other tiles."""
        return all(access.writes or self._operands[access.argument] != "y" for access in recipe.accesses)

    def _pattern(self, rows: int, columns: int, parts: tuple[Part, ...]) -> Hashable:
        reads = [
            self._locate(access, offset, rows, columns)
            for part in parts
            for access, offset in zip(part.recipe.accesses, part.offsets, strict=True)
        ]
        if "irregular" in reads:  # its order of K is unknown, so only the same offsets are sure to be alike
            return parts
        recipes = tuple(part.recipe for part in parts)
        return recipes, _renumber_k(reads, self._problem.k * self._problem.element_bytes)

    def _locate(self, access: Access, offset: int, rows: int, columns: int) -> Hashable:
        """A `Panel`; for a vector or y, the offset; "foreign" for what has nothing of this tile; or "irregular"."""
        storage, transfer = self._storages[access.argument], access.transfer
        if not storage.pitch_bytes:
            return offset
        down, across = divmod(offset, storage.pitch_bytes)
        if not transfer or across + transfer.row_bytes > storage.pitch_bytes:
            return "irregular"
        if transfer.rows > 1 and transfer.pitch_bytes != storage.pitch_bytes:
            return "irregular"
        # The padding of a ragged tile holds panels of earlier tiles, and it does not matter which.
        if storage.k_bytes:
            own = across < columns * storage.column_bytes
            panel = Panel(across, down * storage.k_bytes, (down + transfer.rows) * storage.k_bytes)
        else:
            own = -transfer.rows < down < (rows if storage.row_bytes else columns)
            panel = Panel(down, across, across + transfer.row_bytes)
        return panel if own else "foreign"


def _storages(problem: Problem, out_dtype: str) -> dict[str, Storage]:
    size, out_size = problem.element_bytes, DTYPE_BYTES[out_dtype]
    k_bytes, nz_pitch_bytes = problem.k * size, round_up(problem.n, FRACTAL_ROWS) * BLOCK_BYTES
    weights = {
        "nk": Storage(column_bytes=k_bytes, pitch_bytes=k_bytes),
        "kn": Storage(column_bytes=size, pitch_bytes=problem.n * size, k_bytes=size),
        "nz": Storage(column_bytes=BLOCK_BYTES, pitch_bytes=nz_pitch_bytes, k_bytes=BLOCK_BYTES),
    }
    return {
        "x": Storage(row_bytes=k_bytes, pitch_bytes=k_bytes),
        "weight": weights[problem.layout],
        "bias": Storage(column_bytes=DTYPE_BYTES[problem.bias_dtype]),
        "scale": Storage(column_bytes=DTYPE_BYTES["uint64"]),
        "y": Storage(row_bytes=problem.n * out_size, column_bytes=out_size),
    }


def _renumber_k(reads: Sequence[Hashable], k_bytes: int) -> Hashable:
    """Cut K at every panel's edges, and number the pieces in the order of their first use."""
    panels = [read for read in reads if isinstance(read, Panel)]
    edges = sorted({0, k_bytes, *(panel.k_start for panel in panels), *(panel.k_end for panel in panels)})
    numbers: dict[int, int] = {}

    def piece(index: int) -> Hashable:
        start, end = edges[index], edges[index + 1]
        return numbers.setdefault(start, len(numbers)), end - start, 0 <= start < k_bytes

    def pieces(panel: Panel) -> Hashable:
        indices = range(bisect_left(edges, panel.k_start), bisect_left(edges, panel.k_end))
        return panel.position, tuple(map(piece, indices))

    return tuple(pieces(read) if isinstance(read, Panel) else read for read in reads)
