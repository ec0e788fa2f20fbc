"""Proves the numbers of a large matmul: its tiles are sorted by pattern, and one of each is run.

A pattern is what a tile does and reads, in terms that do not change with its place in the output or its order of K.
Moving a tile's rows in x, y and the token scale, moving its columns in y, the weight, the bias and the scale, or
reordering K alike in x and the weight, turns a right tile into a right one and a wrong tile into a wrong one. So of the
tiles with one pattern, the numbers of one speak for all. A tile that reads another's rows, pairs two parts of K that
differ, or misses or repeats a part, has a pattern of its own. In a stack of products, a tile's place includes its
product. A tile is moved to the first product's top left corner before it runs, so that all share one reference.
"""

from bisect import bisect_left
from collections.abc import Hashable, Mapping
from functools import lru_cache
from math import prod
from typing import NamedTuple, NoReturn

import numpy as np

from ascmm.checks import POISON
from ascmm.checks.operands import Operands
from ascmm.checks.reference import Traced
from ascmm.hardware import BLOCK_BYTES
from ascmm.problems import DTYPE_BYTES
from ascmm.simulator import Fault, Tile
from ascmm.simulator.proof import Access, Formula, HazardScan, Inconclusive, Runner


class Storage(NamedTuple):
    """How a tensor lies in memory, seen from the output."""

    row_bytes: int = 0  # from what one row of y needs to what the next does
    column_bytes: float = 0
    product_bytes: int = 0  # what the next product of a stack adds, beyond its rows
    pitch_bytes: int = 0  # of x and the weight, as the matrices that they are stored as
    k_bytes: int = 0  # where those rows go down K, the bytes of K that each one holds
    column_group: int = 1  # the columns that lie together, where a tile must start at the first
    byte_values: int = 1  # 2 for int4, so that K counts in bytes of x


class Panel(NamedTuple):
    """A rectangle of x or the weight: where it starts among the tile's rows or columns, and its bytes of K."""

    position: int
    k_start: int
    k_end: int


class Prover:
    def __init__(self, operands: Operands, launch: Traced, scan: HazardScan, right: set[Hashable]) -> None:
        """`right` has the patterns and the sets of offsets that have passed, also at other M or routings."""
        self._operands, self._problem, self._scan, self._runner = operands, operands.problem, scan, Runner(launch.call)
        self._width = operands.problem.out_columns
        self._y = launch.written[operands.result_name].reshape(-1, self._width)
        storages = _storages(operands, self._y.itemsize)
        self._storages = {argument: storages[name] for argument, name in launch.tensors.items() if name in storages}
        self._right = right
        if any(launch.tensors[argument] != "counts" for argument in scan.outline.peeked):
            raise Inconclusive("its scalar unit reads operands")

    def prove(self, formulas: Mapping[Formula, np.ndarray], most_instructions: int) -> None:
        """Run one tile of each pattern. Raises `Fault`, or `Inconclusive`."""
        for formula, table in formulas.items():
            places = self._places(formula, table)
            steps = np.array([self._storages[access.argument][:3] for access in formula.accesses]).T
            for row, offsets in enumerate(table[:, 1:] - (places @ steps).astype(np.int64)):
                if (key := (formula, offsets.tobytes())) in self._right:
                    continue
                if (pattern := self._pattern_of(formula, offsets.tolist()) or key) not in self._right:
                    self._check(formula, table[row].tolist(), _moved(table[row, 1:], places[row], steps))
                self._right.update([key, pattern])
                if self._runner.steps_run > most_instructions:
                    raise Inconclusive("its tiles are too unlike each other")

    def _places(self, formula: Formula, table: np.ndarray) -> np.ndarray:
        """The top row, the left column and the product of each of a formula's tiles."""
        offsets, rows, _, _ = formula.tile(list(table.T))
        top, left = np.divmod(offsets, self._width)
        if ((numbers := self._operands.products_at(top)) != self._operands.products_at(top + rows - 1)).any():
            raise Inconclusive("a tile spans two products")
        for argument in {access.argument for access in formula.accesses}:
            if not (each := self._storages.get(argument)):
                raise Inconclusive("a tile is made from an output")
            if (left % each.column_group).any() or (left * each.column_bytes % 1).any():
                raise Inconclusive("a tile starts within a column group, or a byte")
        return np.column_stack([top, left, numbers])

    def _check(self, formula: Formula, store: list[int], moved: list[int]) -> None:
        """`store` has the block, and then the addresses that it really uses."""
        tile, corner = formula.tile(store), formula.tile(moved)
        self._y[self._place(corner)] = POISON
        try:  # of a region of the Matmul API, only some tiles are computed
            computed = self._runner.run(formula, moved)
        except Fault:  # it reads an earlier product, and the first has none
            self._confirm(tile, store[0])
        for each in sorted(computed):
            if self._operands.wrong(self._y[(place := self._place(each))], self._operands.corner(*place)).any():
                self._confirm(each._replace(offset=each.offset + tile.offset - corner.offset), store[0])

    def _confirm(self, tile: Tile, block: int) -> NoReturn:
        """A formula can show that a tile is right, but not that it is wrong. That takes a real run, up to its store."""
        place, location = self._place(tile), self._scan.call.program.location
        self._y[place] = POISON

        def stored(argument: int, each: Tile) -> None:
            if each == tile and argument in self._storages:
                mismatch = self._operands.mismatch(self._y[place], *(np.r_[side] for side in place))
                raise Fault(location, mismatch) if mismatch else Inconclusive("a formula misses a step")

        self._scan.run_blocks([block], {tile}, stored)
        raise Inconclusive("a real run stores other tiles")

    def _place(self, tile: Tile) -> tuple[slice, slice]:
        top, left = divmod(tile.offset, self._width)
        return slice(top, top + tile.rows), slice(left, left + tile.columns)

    def _pattern_of(self, formula: Formula, offsets: list[int]) -> Hashable:
        """The offsets are from where the tile's own data starts in each tensor. None if its order of K is unknown."""
        reads = list(map(self._locate, formula.accesses, offsets))
        if None in reads:
            return None
        spans = tuple([read[1:] for read in reads if isinstance(read, Panel)])
        positions = tuple([read.position if isinstance(read, Panel) else read for read in reads])
        return formula, positions, _renumber_k(spans, self._problem.k * self._problem.element_bytes)

    def _locate(self, access: Access, offset: int) -> Panel | int | None:
        """For a vector or y, the offset. None for a read of x or the weight that is no rectangle."""
        storage, transfer = self._storages[access.argument], access.transfer
        if not storage.pitch_bytes:
            return offset
        if not transfer or (transfer.rows > 1 and transfer.pitch_bytes != storage.pitch_bytes):
            return None
        down, across = divmod(offset, storage.pitch_bytes)
        if storage.k_bytes and storage.row_bytes and across + transfer.row_bytes > storage.pitch_bytes:
            # A panel of a transposed x, which starts above the piece that a vector core stores.
            down, across = down + 1, across - storage.pitch_bytes
        if (end := across + transfer.row_bytes) > storage.pitch_bytes:
            return None
        if (group := storage.column_group) > 1:
            k_start, k_end = (edge * storage.byte_values // group for edge in (across, end))
            return None if (across | end) % BLOCK_BYTES else Panel(down, k_start, k_end)
        if storage.k_bytes:
            return Panel(across, down * storage.k_bytes, (down + transfer.rows) * storage.k_bytes)
        return Panel(down, across * storage.byte_values, end * storage.byte_values)


def _moved(addresses: np.ndarray, place: np.ndarray, steps: np.ndarray) -> list[int]:
    """A tile's addresses, once it has moved to the first product and as far up and left as they allow."""
    addresses = addresses - place[2] * steps[2]
    for most, step, unit in zip(place, steps, (1, 2 * BLOCK_BYTES), strict=False):  # column groups stay whole
        room = (addresses[step > 0] // step[step > 0]).clip(0, most).min()
        addresses -= step * (room if room == most else room - room % unit)
    return addresses.astype(np.int64).tolist()


def _storages(operands: Operands, out_size: int) -> dict[str, Storage]:
    problem, shape = operands.problem, operands.specs["weight"].shape
    size, in_groups = problem.element_bytes, problem.layout in ("nz", "kn_nz")
    byte_values = operands.weights_per_element
    k_bytes, group = problem.k * size, BLOCK_BYTES * byte_values // size
    pitch_bytes = prod(shape[-1 - in_groups :]) * size
    weights = {
        "nk": Storage(column_bytes=pitch_bytes, byte_values=byte_values),
        "kn": Storage(column_bytes=size / byte_values, k_bytes=size),
        "nz": Storage(column_bytes=BLOCK_BYTES, k_bytes=BLOCK_BYTES),
        "kn_nz": Storage(column_bytes=pitch_bytes // group, column_group=group, byte_values=byte_values),
    }
    x = {
        "mk": Storage(row_bytes=k_bytes, pitch_bytes=k_bytes),
        "km": Storage(size, 0, problem.m * (k_bytes - size), pitch_bytes=problem.m * size, k_bytes=size),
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
        operands.result_name: Storage(row_bytes=problem.out_columns * out_size, column_bytes=out_size),
    }


@lru_cache(maxsize=1024)
def _renumber_k(spans: tuple[tuple[int, int], ...], k_bytes: int) -> Hashable:
    """Cut K at every panel's edges, and number the pieces in the order of their first use."""
    edges = sorted({0, k_bytes}.union(*spans))
    numbers: dict[int, int] = {}

    def piece(index: int) -> Hashable:
        start, end = edges[index], edges[index + 1]
        return numbers.setdefault(start, len(numbers)), end - start, 0 <= start < k_bytes

    return tuple(tuple(map(piece, range(bisect_left(edges, start), bisect_left(edges, end)))) for start, end in spans)
