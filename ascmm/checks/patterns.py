"""A shortcut for checking a large matmul: sort its tiles by pattern, and run one of each.

A pattern is what a tile does and reads, in terms that do not change with its place in the output or its order of K.
Moving a tile's rows in x, y and the token scale, moving its columns in y, the weight, the bias and the scale, or
reordering K alike in x and the weight, turns a right tile into a right one and a wrong tile into a wrong one. So of the
tiles with one pattern, the numbers of one speak for all. A tile that reads another's rows, pairs two parts of K that
differ, or misses or repeats a part, has a pattern of its own. In a stack of products, a tile's place includes its
product.
"""

from bisect import bisect_left
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cache
from math import prod
from operator import sub
from typing import NamedTuple

import numpy as np

from ascmm.arithmetic import ceil_div
from ascmm.checks.operands import Operands
from ascmm.hardware import BLOCK_BYTES
from ascmm.records import DTYPE_BYTES
from ascmm.simulator import Call, Fault, Tile, execute
from ascmm.simulator.proof import Access, Derivation, Formula, Inconclusive, Runner, derive

OPERANDS = {"x", "weight", "bias", "scale", "token_scale", "counts", "y"}


class Storage(NamedTuple):
    """How a tensor lies in memory, seen from the output."""

    row_bytes: int = 0  # from what one row of y needs to what the next does
    column_bytes: float = 0
    pitch_bytes: int = 0  # of x and the weight, as the matrices that they are stored as
    k_bytes: int = 0  # where those rows go down K, the bytes of K that each one holds
    product_bytes: int = 0  # what the next product of a stack adds, beyond its rows
    column_group: int = 1  # the columns that lie together, where a tile must start at the first
    byte_values: int = 1  # 2 for int4, so that K counts in bytes of x


class Part(NamedTuple):
    """One store to a tile. Its addresses count from where the tile's own data starts in each tensor."""

    formula: Formula
    offsets: tuple[int, ...]


class Panel(NamedTuple):
    """A rectangle of x or the weight: where it starts among the tile's rows or columns, and its bytes of K."""

    position: int
    k_start: int
    k_end: int


def applies(call: Call, tensors: Mapping[int, str]) -> bool:
    """Whether it is a mixed kernel, or a cube kernel that has no workspace."""
    return call.program.kernel_type == "mixed" or (call.program.kernel_type == "cube" and not workspaces(tensors))


def workspaces(tensors: Mapping[int, str]) -> set[int]:
    return {argument for argument, name in tensors.items() if name not in OPERANDS}


class Prover:
    def __init__(self, operands: Operands, call: Call, tensors: Mapping[int, str], y: np.ndarray, parts: int) -> None:
        """`tensors` names the one behind each pointer argument. `parts` stores add up to each element of `y`."""
        self._operands, self._call, self._tensors, self._y, self._parts = operands, call, tensors, y, parts
        self._problem, storages = operands.problem, _storages(operands, y.itemsize)
        self._storages = {argument: storages[name] for argument, name in tensors.items() if name in storages}
        self._runner = Runner(call)
        self._part = cache(Part)  # most tiles share one, which saves memory
        self._arguments = cache(self._arguments_of)
        self._pattern = cache(self._pattern_of)

    def prove(self, blocks: range, most_instructions: int) -> None:
        """Run one tile of each pattern in these blocks. Raises `Fault`, or `Inconclusive`."""
        waiting: dict[Tile, dict[Derivation, Part]] = {}  # tiles that lack some of their parts of K
        right: set[Hashable] = set()
        for derivation in derive(self._call, blocks, workspaces(self._tensors)):
            tile = derivation.tile
            waiting.setdefault(tile, {})[derivation] = self._relative(derivation)
            if len(waiting[tile]) < self._parts:
                continue
            parts = waiting.pop(tile)
            if (pattern := self._pattern(tile.rows, tile.columns, tuple(parts.values()))) not in right:
                if self._runner.steps_run + sum(len(each.formula.steps) for each in parts) > most_instructions:
                    raise Inconclusive("its tiles are too unlike each other")
                self._check(parts)
                right.add(pattern)
        if waiting and len(blocks) == self._call.blocks:
            raise Inconclusive("it adds up tiles of different sizes")

    def _check(self, derivations: Collection[Derivation]) -> None:
        """A formula can only clear a tile. To call one wrong takes a real run of the blocks that store it."""
        for tile in {tile for each in derivations for tile in self._runner.run(each.formula, each.addresses)}:
            top, left = divmod(tile.offset, self._problem.n)
            lines = np.arange(top, top + tile.rows), np.arange(left, left + tile.columns)
            operands, place = self._operands, np.ix_(*lines)
            if operands.mismatch(self._y[place], *lines):
                self._y[place] = 0
                execute(self._call, {each.block for each in derivations}, {tile})
                if mismatch := operands.mismatch(self._y[place], *lines):
                    raise Fault(self._call.program.location, mismatch)
                raise Inconclusive("a formula misses a step")

    def _relative(self, derivation: Derivation) -> Part:
        top, left = divmod(derivation.tile.offset, self._problem.n)
        product = self._operands.product_at(top)
        if top + derivation.tile.rows > product.top + product.rows:
            raise Inconclusive("a tile spans two products")
        if any(left % storage.column_group or left * storage.column_bytes % 1 for storage in self._storages.values()):
            raise Inconclusive("a tile starts within a column group, or a byte")
        origins = {
            argument: int(top * each.row_bytes + left * each.column_bytes + product.number * each.product_bytes)
            for argument, each in self._storages.items()
        }
        starts = map(origins.__getitem__, self._arguments(derivation.formula))
        return self._part(derivation.formula, tuple(map(sub, derivation.addresses, starts)))

    def _arguments_of(self, formula: Formula) -> list[int]:
        if any(access.writes != (self._tensors[access.argument] == "y") for access in formula.accesses):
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
        wraps = transfer and across + transfer.row_bytes > storage.pitch_bytes
        if wraps and storage.k_bytes and across >= rows * storage.row_bytes > 0:
            # A panel of a transposed x, which starts above the piece that a vector core stores.
            down, across = down + 1, across - storage.pitch_bytes
        if not transfer or across + transfer.row_bytes > storage.pitch_bytes:
            return "irregular"
        if transfer.rows > 1 and transfer.pitch_bytes != storage.pitch_bytes:
            return "irregular"
        # The padding of a ragged tile holds panels of earlier tiles, and it does not matter which.
        if storage.column_group > 1:
            own = -transfer.rows < down < ceil_div(columns, storage.column_group)
            if (across | transfer.row_bytes) % BLOCK_BYTES:
                return "irregular"
            panel = Panel(down, across // storage.column_group, (across + transfer.row_bytes) // storage.column_group)
        elif storage.k_bytes:
            own = across < (rows * storage.row_bytes + columns * storage.column_bytes)
            panel = Panel(across, down * storage.k_bytes, (down + transfer.rows) * storage.k_bytes)
        else:
            own = -transfer.rows < down < (rows if storage.row_bytes else columns)
            panel = Panel(down, across * storage.byte_values, (across + transfer.row_bytes) * storage.byte_values)
        return panel if own else "foreign"


def _storages(operands: Operands, out_size: int) -> dict[str, Storage]:
    problem, shape = operands.problem, operands.specs["weight"].shape
    size, in_groups = problem.element_bytes, problem.layout in ("nz", "kn_nz")
    k_bytes, group = problem.k * size, BLOCK_BYTES // size
    pitch_bytes = prod(shape[-1 - in_groups :]) * size
    byte_values = 2 if problem.weight_dtype == "int4" else 1
    weights = {
        "nk": Storage(column_bytes=pitch_bytes, byte_values=byte_values),
        "kn": Storage(column_bytes=size / byte_values, k_bytes=size),
        "nz": Storage(column_bytes=BLOCK_BYTES, k_bytes=BLOCK_BYTES),
        "kn_nz": Storage(column_bytes=pitch_bytes // group, column_group=group),
    }
    x = {
        "mk": Storage(row_bytes=k_bytes, pitch_bytes=k_bytes),
        "km": Storage(size, 0, problem.m * size, size, product_bytes=problem.m * (k_bytes - size)),
    }
    bias_bytes, scale_bytes = DTYPE_BYTES[problem.bias_dtype], DTYPE_BYTES[problem.scale_dtype]
    weight_bytes = shape[-2 - in_groups] * pitch_bytes
    return {
        "x": x["mk" if problem.m == 1 else problem.x_layout],  # a single row lies the same way in both
        "weight": weights[problem.layout]._replace(pitch_bytes=pitch_bytes, product_bytes=weight_bytes),
        "bias": Storage(column_bytes=bias_bytes, product_bytes=problem.n * bias_bytes),
        "scale": Storage(column_bytes=scale_bytes, product_bytes=problem.n * scale_bytes),
        "token_scale": Storage(row_bytes=DTYPE_BYTES["fp32"]),
        "counts": Storage(),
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
