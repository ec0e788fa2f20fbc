"""Checks a matmul. A small one is run whole. Of a large one, the tiles are sorted by pattern, and one of each is run.

A pattern is what a tile does and reads, in terms that do not change with its place in the output or its order of K.
Moving a tile's rows in x, y and the token scale, moving its columns in y, the weight, the bias and the scale, or
reordering K alike in x and the weight, turns a right tile into a right one and a wrong tile into a wrong one. So of the
tiles with one pattern, the numbers of one speak for all. A tile that reads another's rows, pairs two parts of K that
differ, or misses or repeats a part, has a pattern of its own. In a stack of products, a tile's place includes its
product. A tile is moved to the first product's top left corner before it runs, so that all share one reference.

With SwiGLU all this holds for the activations, and `quantised_rows` checks the step from those to the outputs.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import inf, prod
from typing import NamedTuple, NoReturn

import numpy as np

from ascmm.checks import POISON, quantised_rows
from ascmm.checks.operands import Operands, pieces
from ascmm.checks.reference import Arrays, Reference, Traced
from ascmm.dtypes import DTYPES
from ascmm.experts import Counts, edge_counts, skewed_counts
from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import MTE2
from ascmm.problems import CUBE_VARIANTS, DTYPE_BYTES, Problem
from ascmm.records import Config
from ascmm.simulator import Buffer, Fault, Tile, check_coverage, collector_paused
from ascmm.simulator.proof import Access, Formula, HazardScan, Inconclusive, Runner, derive
from ascmm.simulator.work import Transfer

# A problem up to these sizes is run whole. A larger one is proved, and run whole only if the proof cannot decide.
WHOLE_RUN_BYTES = 2**22
WHOLE_RUN_INSTRUCTIONS = 20_000
# Past these the check gives up, and says so. Each is about a minute of work.
MOST_COPIES_FOLLOWED = 20_000_000
MOST_INSTRUCTIONS_RUN = 2_000_000
STORE_COPIES = 10  # following a store costs as much as following so many loads


class MatmulReference(Reference):
    problem: Problem

    def __init__(self, problem: Problem, counts: Counts = (), limit: float = inf) -> None:
        """`counts` replace the routing with which a grouped matmul is timed."""
        super().__init__(problem)
        self._operands = Operands(problem, counts, limit)
        self.arguments = {"limit": limit} if limit < inf else {}

    def others(self) -> list[Reference]:
        """With SwiGLU they have a limit, of about the size of a typical gate of the test inputs."""
        m, groups, is_fused = self.problem.m, self.problem.groups, self.problem.scheme.is_fused
        limit = 2.0 ** (DTYPES[self.problem.weight_dtype].bits - 6) if is_fused else inf
        if groups == 1:
            return [MatmulReference(self.problem, limit=limit)] if is_fused else []
        unpadded = [skewed_counts(m, groups)] if self.problem.live_rows < m else []  # a server may fill every row
        return [MatmulReference(self.problem, counts, limit) for counts in (*unpadded, *edge_counts(m, groups))]

    def array(self, name: str) -> np.ndarray:
        return self._operands.array(name)

    def buffer(self, name: str) -> Buffer:
        return self._operands.buffer(name)

    def touched_bytes(self) -> dict[str, float] | None:
        if self.problem.variants <= CUBE_VARIANTS and not self.problem.is_stack:
            return None
        specs, share = self._operands.specs, len(self._operands.products) / len(self._operands.sizes)
        shares = dict.fromkeys(("weight", "bias", "scale"), share)
        shares |= dict.fromkeys(("x", "token_scale", "y"), self.problem.live_rows / self.problem.m)
        return {name: specs[name].size_bytes * shares[name] for name in shares if name in specs}

    def mismatch(self, outputs: Arrays, config: Config) -> str | None:
        if not self.problem.scheme.is_fused:
            return self._operands.whole_mismatch(outputs["y"].reshape(-1, self.problem.n))
        for rows in pieces(sum(self._operands.sizes)):
            parts = [self._operands.expected(rows, columns) for columns in pieces(self.problem.out_columns)]
            if reason := quantised_rows.mismatch(outputs, rows, np.hstack(parts)):
                return reason
        return None

    def prove(self, launch: Traced, compares: bool) -> bool:
        counts = launch.counts
        is_small = self.problem.least_traffic_bytes <= WHOLE_RUN_BYTES and counts.total() <= WHOLE_RUN_INSTRUCTIONS
        if is_small and not self.problem.scheme.is_fused:  # a few rows would say little about how a maximum is found
            return False
        copies = sum(counts[w] * (1 if w.pipe == MTE2 else STORE_COPIES) for w in counts if isinstance(w, Transfer))
        try:
            if copies > MOST_COPIES_FOLLOWED:
                raise Inconclusive("it has too many copies to follow")
            self._prove(launch, compares)
        except Inconclusive:
            if counts.total() > MOST_INSTRUCTIONS_RUN:
                raise
            return False
        return True

    @collector_paused()
    def _prove(self, launch: Traced, compares: bool) -> None:
        result, outputs = self._operands.result_name, [spec.name for spec in self.outputs]
        if result not in launch.written:
            raise Inconclusive(f"it has no workspace called {result}")
        rings, staged = launch.written.keys() - {result, *outputs}, {result} - {*outputs}
        scan = HazardScan(launch.call, launch.pointers(*rings), launch.pointers(*staged))
        if scan.stored_through - launch.pointers(*launch.written):
            raise Inconclusive("it writes to an input")
        for name in dict.fromkeys((result, *outputs)):
            self.check_stores(launch, name, scan.tiles(launch.pointers(name)))
        if compares:
            formulas = derive(scan)
            later = [each for each in formulas if launch.tensors[each.steps[-1].global_places[0].argument] != result]
            if later:
                quantised_rows.prove(launch, {each: formulas.pop(each) for each in later})
            Prover(self._operands, launch, scan).prove(formulas, MOST_INSTRUCTIONS_RUN)

    def check_stores(self, launch: Traced, name: str, tiles: Sequence[Tile] | np.ndarray) -> None:
        location, rows = launch.call.program.location, sum(self._operands.sizes)
        shape = (1, rows) if name == "y_scale" else (rows, self.problem.out_columns)
        check_coverage(location, tiles, *shape, name=name)


class Storage(NamedTuple):
    """How a tensor lies in memory, seen from the output."""

    row_bytes: int = 0  # from what one row of y needs to what the next does
    column_bytes: float = 0
    product_bytes: int = 0  # what the next product of a stack adds, beyond its rows
    pitch_bytes: int = 0  # of x and the weight, as the matrices that they are stored as
    k_bytes: int = 0  # where those rows go down K, the bytes of K that each one holds
    column_group: int = 1  # the columns that lie together, where a tile must start at the first
    byte_values: int = 1  # 2 for int4, so that K counts in bytes of x


class TileStore(NamedTuple):
    """The store of a tile."""

    formula: Formula
    offsets: tuple[int, ...]  # its addresses, from where the tile's own data starts in each tensor
    block: int
    addresses: list[int]  # where it really reads and writes
    product: int


class Panel(NamedTuple):
    """A rectangle of x or the weight: where it starts among the tile's rows or columns, and its bytes of K."""

    position: int
    k_start: int
    k_end: int


class Prover:
    def __init__(self, operands: Operands, launch: Traced, scan: HazardScan) -> None:
        self._operands, self._problem, self._scan, self._runner = operands, operands.problem, scan, Runner(launch.call)
        self._width = operands.problem.out_columns
        self._y = launch.written[operands.result_name].reshape(-1, self._width)
        storages = _storages(operands, self._y.itemsize)
        self._storages = {argument: storages[name] for argument, name in launch.tensors.items() if name in storages}
        self._tops = np.array([each.top for each in operands.products])
        # What is known from other M and routings: the patterns and the sets of offsets that are right.
        self._right: set[Hashable] = scan.outline.memo.known.setdefault(
            (operands.layer, *launch.tensors.items()), set()
        )
        if any(launch.tensors[argument] != "counts" for argument in scan.outline.peeked):
            raise Inconclusive("its scalar unit reads operands")

    def prove(self, formulas: Mapping[Formula, np.ndarray], most_instructions: int) -> None:
        """Run one tile of each pattern. Raises `Fault`, or `Inconclusive`."""
        stores = (store for formula, table in formulas.items() for store in self._distinct_stores(formula, table))
        for tile, store in sorted({store.formula.tile(store.addresses): store for store in stores}.items()):
            if (offsets := (store.formula, store.offsets)) in self._right:
                continue
            if (pattern := self._pattern_of(*offsets)) not in self._right:
                self._check(tile, store)
            self._right.update([offsets, pattern])
            if self._runner.steps_run > most_instructions:
                raise Inconclusive("its tiles are too unlike each other")

    def _distinct_stores(self, formula: Formula, table: np.ndarray) -> Iterator[TileStore]:
        """The first store with each set of offsets."""
        offsets, rows, _, _ = formula.tile(list(table.T))
        top, left = np.divmod(offsets, self._width)
        index = self._tops.searchsorted(top, "right") - 1
        if (index != self._tops.searchsorted(top + rows - 1, "right") - 1).any():
            raise Inconclusive("a tile spans two products")
        number, origins = np.array([each.number for each in self._operands.products])[index], {}
        for argument in {access.argument for access in formula.accesses}:
            if not (each := self._storages.get(argument)):
                raise Inconclusive("a tile is made from an output")
            if (left % each.column_group).any() or (left * each.column_bytes % 1).any():
                raise Inconclusive("a tile starts within a column group, or a byte")
            origins[argument] = top * each.row_bytes + left * each.column_bytes + number * each.product_bytes
        relative = table[:, 1:] - np.array([origins[access.argument] for access in formula.accesses], np.int64).T
        firsts = dict[Hashable, int]()
        for row, its_offsets in enumerate(relative):
            if firsts.setdefault(its_offsets.tobytes(), row) == row:
                block, *addresses = table[row].tolist()
                yield TileStore(formula, tuple(its_offsets.tolist()), block, addresses, int(number[row]))

    def _check(self, tile: Tile, store: TileStore) -> None:
        moved = self._moved(store)
        corner = store.formula.tile(moved)
        self._y[self._place(corner)] = POISON
        try:  # of a region of the Matmul API, only some tiles are computed
            computed = self._runner.run(store.formula, moved)
        except Fault:  # it reads an earlier product, and the first has none
            self._confirm(tile, store)
        for each in sorted(computed):
            if self._operands.wrong(self._y[(place := self._place(each))], self._operands.corner(*place)).any():
                self._confirm(each._replace(offset=each.offset + tile.offset - corner.offset), store)

    def _moved(self, store: TileStore) -> list[int]:
        """Its addresses, once the tile has moved to the first product and as far up and left as it can."""
        storages = [self._storages[access.argument] for access in store.formula.accesses]
        row_bytes, column_bytes, product_bytes = np.array([each[:3] for each in storages]).T
        addresses = np.array(store.addresses) - store.product * product_bytes
        top, left = divmod(store.formula.tile(store.addresses).offset, self._width)
        for most, steps, unit in ((top, row_bytes, 1), (left, column_bytes, BLOCK_BYTES * 2)):
            room = int((addresses[steps > 0] // steps[steps > 0]).clip(0, most).min())
            addresses -= steps * (room if room == most else room - room % unit)  # column groups stay whole
        return addresses.astype(np.int64).tolist()

    def _confirm(self, tile: Tile, store: TileStore) -> NoReturn:
        """A formula can show that a tile is right, but not that it is wrong. That takes a real run, up to its store."""
        self._y[self._place(tile)] = POISON

        def stored(argument: int, each: Tile) -> None:
            if each == tile and argument in self._storages:
                place, location = self._place(tile), self._scan.call.program.location
                mismatch = self._operands.mismatch(self._y[place], *(np.r_[side] for side in place))
                raise Fault(location, mismatch) if mismatch else Inconclusive("a formula misses a step")

        self._scan.run_blocks([store.block], {tile}, stored)
        raise Inconclusive("a real run stores other tiles")

    def _place(self, tile: Tile) -> tuple[slice, slice]:
        top, left = divmod(tile.offset, self._width)
        return slice(top, top + tile.rows), slice(left, left + tile.columns)

    def _pattern_of(self, formula: Formula, offsets: tuple[int, ...]) -> Hashable:
        reads = [self._locate(*pair) for pair in zip(formula.accesses, offsets, strict=True)]
        if None in reads:  # its order of K is unknown, so only the same offsets are sure to be alike
            return formula, offsets
        return formula, _renumber_k(reads, self._problem.k * self._problem.element_bytes)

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
