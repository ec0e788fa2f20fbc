"""Checks a matmul. A small one is run whole. Of a large one, the hazards are scanned and `patterns` runs a few tiles.

With SwiGLU those are tiles of the activations, and `quantised_rows` checks the step from there to the outputs.
"""

from collections.abc import Sequence
from math import inf

import numpy as np

from ascmm.checks import quantised_rows
from ascmm.checks.operands import Operands, pieces
from ascmm.checks.patterns import Proven, Prover
from ascmm.checks.reference import Arrays, Reference, Traced
from ascmm.collector import collector_paused
from ascmm.dtypes import DTYPES
from ascmm.experts import Counts, edge_counts, skewed_counts
from ascmm.hardware.architectures import MTE2
from ascmm.problems import CUBE_VARIANTS, Problem
from ascmm.records import Config
from ascmm.simulator import Buffer, Fault, Tile
from ascmm.simulator.proof import HazardScan, Inconclusive, Stores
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
        m, groups, has_limit = self.problem.m, self.problem.groups, self.problem.scheme.epilogue.has_limit
        limit = 2.0 ** (DTYPES[self.problem.weight_dtype].bits - 6) if has_limit else inf
        if groups == 1:
            return [MatmulReference(self.problem, limit=limit)] if has_limit else []
        unpadded = [skewed_counts(m, groups)] if self.problem.live_rows < m else []  # a server may fill every row
        return [MatmulReference(self.problem, counts, limit) for counts in (*unpadded, *edge_counts(m, groups))]

    def array(self, name: str) -> np.ndarray:
        return self._operands.array(name)

    def buffer(self, name: str) -> Buffer:
        return self._operands.buffer(name)

    def touched_bytes(self) -> dict[str, float] | None:
        if self.problem.variants <= CUBE_VARIANTS and not self.problem.is_stack:
            return None
        specs, share = self._operands.specs, np.count_nonzero(self._operands.sizes) / len(self._operands.sizes)
        shares = dict.fromkeys(("weight", "bias", "scale"), share)
        shares |= dict.fromkeys(("x", "token_scale", "y"), self.problem.live_rows / self.problem.m)
        return {name: specs[name].size_bytes * shares[name] for name in shares if name in specs}

    def mismatch(self, outputs: Arrays, config: Config) -> str | None:
        operands, columns = self._operands, pieces(self.problem.out_columns)
        y = outputs["y"].reshape(-1, self.problem.out_columns)
        for rows in pieces(sum(operands.sizes)):
            if self.problem.scheme.is_fused:
                activations = np.hstack([operands.expected(rows, each) for each in columns])
                reasons = [quantised_rows.mismatch(outputs, rows, activations)]
            else:
                reasons = [operands.mismatch(y[np.ix_(rows, each)], rows, each) for each in columns]
            for reason in filter(None, reasons):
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
            stores, layer = Stores(scan), (self._operands.layer, *launch.tensors.items())
            proven = scan.outline.memo.known.setdefault(layer, Proven())
            for formula, table in stores.tables.items():
                if launch.tensors[formula.output] not in {result, *rings}:
                    quantised_rows.prove(launch, formula, table, proven.passed)
            Prover(self._operands, launch, scan, stores, proven).prove(MOST_INSTRUCTIONS_RUN)

    def check_stores(self, launch: Traced, name: str, tiles: Sequence[Tile] | np.ndarray) -> None:
        location, rows = launch.call.program.location, sum(self._operands.sizes)
        shape = (1, rows) if name == "y_scale" else (rows, self.problem.out_columns)
        check_coverage(location, tiles, *shape, name=name)


def check_coverage(location: str, tiles: Sequence[Tile] | np.ndarray, m: int, n: int, *, name: str = "y") -> None:
    """Every element of an [m, n] tensor is written once."""
    offsets, rows, columns, pitches = np.array(tiles, np.int64).reshape(-1, 4).T
    top, left = np.divmod(offsets, n)
    bottom, right = top + rows, left + columns
    if (astray := (top < 0) | (bottom > m) | (right > n) | ((pitches != n) & (rows > 1))).any():
        first = astray.argmax()
        raise Fault(location, f"the store at {name}[{top[first]}, {left[first]}] leaves the {m} x {n} output")

    # Count the writes on the grid that the tiles' edges span.
    row_edges, column_edges = np.unique(np.r_[0, top, bottom, m]), np.unique(np.r_[0, left, right, n])
    corners = np.zeros((len(row_edges), len(column_edges)), np.int64)
    for row, column, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(corners, (row_edges.searchsorted(row), column_edges.searchsorted(column)), sign)
    writes = corners.cumsum(0).cumsum(1)[:-1, :-1]
    if (writes != 1).any():
        row, column = np.argwhere(writes != 1)[0]
        element = f"{name}[{row_edges[row]}, {column_edges[column]}]"
        raise Fault(location, f"{element} is written {writes[row, column]} times, not 1")
