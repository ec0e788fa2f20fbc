"""Proves the numbers of a large matmul: its tiles are sorted by pattern, and one of each is run.

A pattern is what a tile does and reads, in terms that do not change with its place in the output or its order of K.
Moving a tile's rows in x, y and the token scale, moving its columns in y, the weight, the bias and the scale, or
reordering K alike in x and the weight, turns a right tile into a right one and a wrong tile into a wrong one. So of the
tiles with one pattern, the numbers of one speak for all. A tile that reads another's rows, pairs two parts of K that
differ, or misses or repeats a part, has a pattern of its own. In a stack of products, a tile's place includes its
product. A tile is moved to the first product's top left corner before it runs, so that all share one reference.

A tile may be made from what other cores stored in a workspace. Its pattern then includes theirs. But where such a store
holds plain sums over a part of K, that is proved by itself, and the tile only needs to read its own rows of them.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ascmm.checks import POISON
from ascmm.checks.operands import Operands, Part
from ascmm.checks.placement import Placement
from ascmm.checks.reference import Traced
from ascmm.checks.storage import Panel
from ascmm.simulator import NUMPY_DTYPES, Fault, Tile
from ascmm.simulator.proof import HazardScan, Inconclusive, Runner, Stores

MOST_SOURCES_KEPT = 1024

Spans = tuple[tuple[int, int], ...]  # of K, in bytes


class Sums(NamedTuple):
    """What a store of plain sums holds, seen from its place."""

    tile: Tile  # at offset 0
    first_column: int  # with SwiGLU, the up columns lie half of N further on
    part: Part


@dataclass
class Proven:
    """What proofs with the same inputs share. Stores of one kind are one function of their places."""

    passed: dict[Hashable, bool] = field(default_factory=dict)  # by pattern: whether its numbers were as expected
    kinds: dict[Hashable, int] = field(default_factory=dict)
    sums: dict[int, Sums] = field(default_factory=dict)  # by kind. Only these kinds are negative


class Prover:
    def __init__(self, operands: Operands, launch: Traced, scan: HazardScan, stores: Stores, known: Proven) -> None:
        if any(launch.tensors[argument] != "counts" for argument in scan.outline.peeked):
            raise Inconclusive("its scalar unit reads operands")
        self._operands, self._problem, self._scan, self._stores = operands, operands.problem, scan, stores
        self._y = launch.written[operands.result_name].reshape(-1, self._problem.out_columns)
        self._results, self._known = launch.pointers(operands.result_name), known
        self._placement = Placement(operands, launch, scan, stores, self._y.itemsize)
        self._runner, self._sum_type = Runner(launch.call, scan.workspaces), NUMPY_DTYPES[self._problem.sum_dtype]
        self._kinds = np.zeros(len(stores.formulas), np.int64)  # of each store
        self._sources: dict[Hashable, np.ndarray] = {}  # their bytes, by kind and place

    def prove(self, most_instructions: int) -> None:
        """Run one tile of each pattern. Raises `Fault`, or `Inconclusive`."""
        kinds, formulas, offsets = self._known.kinds, self._stores.formulas, self._placement.offsets
        for level, feeds in reversed(self._placement.levels):
            sources = self._kinds[feeds.source]
            links, found = np.column_stack([sources, self._placement.links(feeds, sources < 0)]), []
            for store, start, end in np.vstack([level, feeds.reader.searchsorted([level, level + 1])]).T.tolist():
                if (key := (formulas[store], offsets[store], links[start:end].tobytes())) not in kinds:
                    kinds[key] = self._judge(store, key)
                    if self._runner.steps_run > most_instructions:
                        raise Inconclusive("its tiles are too unlike each other")
                found.append(kinds[key])
            self._kinds[level] = found

    def _judge(self, store: int, offsets: Hashable) -> int:
        """The kind of a store whose offsets are new. It is run if its pattern is new too.

        A new kind takes its number from the size of `kinds`, which then grows.
        """
        known, reads, pattern = self._known, list(self._reads(store)), offsets
        spans = tuple([read[1:] for _, read in reads if isinstance(read, Panel)])
        if may_reorder := all(read is not None for _, read in reads):
            positions = tuple([read.position if isinstance(read, Panel) else read for _, read in reads])
            pattern = positions, _renumber_k(spans, self._problem.k * self._problem.element_bytes)
        if self._stores.formulas[store].output in self._results:
            known.passed[pattern] = known.passed.get(pattern) or self._check(store)
        elif may_reorder and (sums := self._as_sums(store, reads, spans)):
            if pattern not in known.passed:
                known.passed[pattern] = self._holds(store, sums)
            if known.passed[pattern]:
                known.sums[kind := known.kinds.setdefault(sums, -1 - len(known.kinds))] = sums
                return kind
        return len(known.kinds)

    def _reads(self, store: int) -> Iterator[tuple[str, Any]]:
        """All that a store and its sources do, each item with its tensor. None where K cannot be reordered."""
        feeds, places = self._stores.feeds_of(store), self._placement.places
        yield "", (self._stores.formulas[store], len(feeds))
        yield from self._placement.reads(store)
        for _, access, source, skip_bytes, _ in feeds:
            yield "", (access, skip_bytes, *(places[source] - places[store]).tolist())
            yield from self._reads(source) if self._kinds[source] >= 0 else [("", None)]

    def _as_sums(self, store: int, reads: list[tuple[str, Any]], spans: Spans) -> Sums | None:
        """What it holds if it is the plain product of the panels that it reads."""
        formula, size = self._stores.formulas[store], self._problem.element_bytes
        positions = [read.position for name, read in reads if name == "weight"]
        if not positions or formula.steps[-1].global_places[0].dtype != self._problem.sum_dtype:
            return None
        depth = np.zeros(self._problem.k, bool)
        for start, end in set(spans):
            depth[max(start, 0) // size : max(end, 0) // size] = True
        part = Part(depth.tobytes(), has_bias=any(name == "bias" for name, _ in reads))
        return Sums(formula.tile([0]), self._placement.storages["weight"].column_at(min(positions)), part)

    def _holds(self, store: int, sums: Sums) -> bool:
        try:
            found = self._stored(store, shift := self._shift(store)).view(self._sum_type)
        except Fault:
            return False
        errors = np.abs(found - self._expected(sums, self._placement.places[store] - shift))
        return bool((errors <= self._operands.sum_error(sums.part.depth.count(True))).all())

    def _expected(self, sums: Sums, place: np.ndarray) -> np.ndarray:
        top, left, (_, rows, columns, _) = place[0], place[1] + sums.first_column, sums.tile
        return self._operands.corner(slice(top, top + rows), slice(left, left + columns), sums.part)

    def _check(self, store: int) -> bool:
        formula, shift = self._stores.formulas[store], self._shift(store)
        tile, corner = (formula.tile(self._placement.moved(store, each)) for each in (0 * shift, shift))
        self._y[self._slices(corner)] = POISON
        try:  # of a region of the Matmul API, only some tiles are computed
            computed = self._run(store, shift)
        except Fault:  # it reads an earlier product, and the first has none
            self._confirm(tile, store)
        for each in sorted(computed):
            if self._operands.wrong(self._y[(place := self._slices(each))], self._operands.corner(*place)).any():
                self._confirm(each._replace(offset=each.offset + tile.offset - corner.offset), store)
        return True

    def _confirm(self, tile: Tile, store: int) -> NoReturn:
        """A formula can show that a tile is right, but not that it is wrong. That takes a real run, up to its store."""
        place, location = self._slices(tile), self._scan.call.program.location
        self._y[place] = POISON

        def stored(argument: int, each: Tile) -> None:
            if each == tile and argument in self._results:
                mismatch = self._operands.mismatch(self._y[place], *(np.r_[side] for side in place))
                raise Fault(location, mismatch) if mismatch else Inconclusive("a formula misses a step")

        self._scan.run_blocks([self._stores.blocks[store]], {tile}, stored)
        raise Inconclusive("a real run stores other tiles")

    def _slices(self, tile: Tile) -> tuple[slice, slice]:
        top, left = divmod(tile.offset, self._problem.out_columns)
        return slice(top, top + tile.rows), slice(left, left + tile.columns)

    def _shift(self, store: int) -> np.ndarray:
        tree = [store]
        for each in tree:
            if self._kinds[each] >= 0:  # sums come from the reference, and not from their own sources
                tree += [feed.source for feed in self._stores.feeds_of(each)]
        return self._placement.shift(tree)

    def _run(self, store: int, shift: np.ndarray) -> list[Tile]:
        formulas, feeds = self._stores.formulas, self._stores.feeds_of(store)
        fed = [(feed, formulas[feed.source], self._source(feed.source, shift)) for feed in feeds]
        return self._runner.run(formulas[store], self._placement.moved(store, shift), fed)

    def _source(self, store: int, shift: np.ndarray) -> np.ndarray:
        """Pieces share a tile of sums, and tiles a widened weight."""
        kind, place = self._kinds[store], self._placement.places[store] - shift
        if (key := (kind, *place)) not in self._sources:
            if (sums := self._known.sums.get(kind)) and not place[2]:  # the reference has the first product's
                data = self._expected(sums, place).astype(self._sum_type).view(np.uint8)
            else:
                data = self._stored(store, shift)
            if len(self._sources) == MOST_SOURCES_KEPT:
                self._sources.clear()
            self._sources[key] = data
        return self._sources[key]

    def _stored(self, store: int, shift: np.ndarray) -> np.ndarray:
        """The bytes that it puts into its workspace."""
        self._run(store, shift)
        return self._runner.rows(self._stores.formulas[store].accesses[-1], self._stores.addresses(store)[-1]).copy()


@lru_cache(maxsize=1024)
def _renumber_k(spans: Spans, k_bytes: int) -> Hashable:
    """Cut K at every panel's edges, and number the pieces in the order of their first use."""
    edges = sorted({0, k_bytes}.union(*spans))
    numbers: dict[int, int] = {}

    def piece(index: int) -> Hashable:
        start, end = edges[index], edges[index + 1]
        return numbers.setdefault(start, len(numbers)), end - start, 0 <= start < k_bytes

    return tuple(tuple(map(piece, range(bisect_left(edges, start), bisect_left(edges, end)))) for start, end in spans)
