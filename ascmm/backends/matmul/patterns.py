"""A shortcut for checking a large plain matmul: sort its tiles by pattern, and run one of each.

A pattern is what a tile does and reads, in terms that do not change with its place in the output or its order of K.
Moving a tile's rows in both x and y, moving its columns in y, the weight, the bias and the scale, or reordering K
alike in x and the weight, turns a right tile into a right one and a wrong tile into a wrong one. So of the tiles with
one pattern, the numbers of one speak for all. A tile that reads another's rows, pairs two parts of K that differ, or
misses or repeats a part, has a pattern of its own.
"""

from bisect import bisect_left
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cache
from operator import sub
from typing import NamedTuple

import numpy as np

from ascmm.arithmetic import round_up
from ascmm.backends.matmul.operands import Operands
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS
from ascmm.records import DTYPE_BYTES, Problem
from ascmm.simulator import Call, Fault, Tile, execute
from ascmm.simulator.proof import Access, Derivation, Formula, Inconclusive, derive

LAYOUTS = {"nk", "kn", "nz"}
OPERANDS = {"x", "weight", "bias", "scale", "y"}


class Storage(NamedTuple):
    """How a tensor lies in memory, seen from the output."""

    row_bytes: int = 0  # from what one row of y needs to what the next does
    column_bytes: int = 0
    pitch_bytes: int = 0  # of x and the weight, as the matrices that they are stored as
    k_bytes: int = 0  # where those rows go down K, the bytes of K that each one holds


class Part(NamedTuple):
    """One store to a tile. Its addresses count from where the tile's own data starts in each tensor."""

    formula: Formula
    offsets: tuple[int, ...]


class Panel(NamedTuple):
    """A rectangle of x or the weight: where it starts among the tile's rows or columns, and its bytes of K."""

    position: int
    k_start: int
    k_end: int


def applies(problem: Problem, operands: Mapping[int, str]) -> bool:
    """Whether this is one plain matmul, and the kernel has no tensors but its operands."""
    sizes = problem.m, problem.n, problem.k
    plain = Problem(*sizes, problem.dtype, problem.out_dtype, problem.bias, problem.layout)
    return problem == plain and problem.layout in LAYOUTS and OPERANDS.issuperset(operands.values())


class Prover:
    def __init__(self, problem: Problem, call: Call, operands: Mapping[int, str], y: np.ndarray, parts: int) -> None:
        """`operands` names the tensor behind each pointer argument. `parts` stores add up to each element of `y`."""
        self._problem, self._call, self._operands, self._y, self._parts = problem, call, operands, y, parts
        storages = _storages(problem, y.itemsize)
        self._storages = {argument: storages[name] for argument, name in operands.items()}
        self._part = cache(Part)  # most tiles share one, which saves memory
        self._arguments = cache(self._arguments_of)
        self._pattern = cache(self._pattern_of)

    def prove(self, blocks: range, most_instructions: int) -> None:
        """Run one tile of each pattern in these blocks. Raises `Fault`, or `Inconclusive`."""
        waiting: dict[Tile, dict[Derivation, Part]] = {}  # tiles that lack some of their parts of K
        right: set[Hashable] = set()
        for derivation in derive(self._call, blocks):
            tile = derivation.tile
            waiting.setdefault(tile, {})[derivation] = self._relative(derivation)
            if len(waiting[tile]) < self._parts:
                continue
            parts = waiting.pop(tile)
            if (pattern := self._pattern(tile.rows, tile.columns, tuple(parts.values()))) not in right:
                most_instructions -= sum(len(each.formula.steps) for each in parts)
                if most_instructions < 0:
                    raise Inconclusive("its tiles are too unlike each other")
                self._check(parts)
                right.add(pattern)
        if waiting and len(blocks) == self._call.blocks:
            raise Inconclusive("it adds up tiles of different sizes")

    def _check(self, derivations: Collection[Derivation]) -> None:
        """A formula can only clear a tile. To call one wrong takes a real run of the blocks that store it."""
        for tile in {tile for each in derivations for tile in each.formula.run(self._call, each.addresses)}:
            top, left = divmod(tile.offset, self._problem.n)
            lines = np.arange(top, top + tile.rows), np.arange(left, left + tile.columns)
            operands, place = Operands(self._problem), np.ix_(*lines)
            if operands.mismatch(self._y[place], *lines):
                self._y[place] = 0
                execute(self._call, {each.block for each in derivations}, {tile})
                if mismatch := operands.mismatch(self._y[place], *lines):
                    raise Fault(self._call.program.location, mismatch)
                raise Inconclusive("a formula misses a step")

    def _relative(self, derivation: Derivation) -> Part:
        top, left = divmod(derivation.tile.offset, self._problem.n)
        origins = {
            argument: top * storage.row_bytes + left * storage.column_bytes
            for argument, storage in self._storages.items()
        }
        starts = map(origins.__getitem__, self._arguments(derivation.formula))
        return self._part(derivation.formula, tuple(map(sub, derivation.addresses, starts)))

    def _arguments_of(self, formula: Formula) -> list[int]:
        if any(access.writes != (self._operands[access.argument] == "y") for access in formula.accesses):
            raise Inconclusive("its tiles depend on each other through global memory")
        return [access.argument for access in formula.accesses]

    def _pattern_of(self, rows: int, columns: int, parts: tuple[Part, ...]) -> Hashable:
        reads = [
            self._locate(access, offset, rows, columns)
            for part in parts
            for access, offset in zip(part.formula.accesses, part.offsets, strict=True)
        ]
        if "irregular" in reads:  # its order of K is unknown, so only the same offsets are sure to be alike
            return parts
        formulas = tuple(part.formula for part in parts)
        return formulas, _renumber_k(reads, self._problem.k * self._problem.element_bytes)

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


def _storages(problem: Problem, out_size: int) -> dict[str, Storage]:
    size = problem.element_bytes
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
