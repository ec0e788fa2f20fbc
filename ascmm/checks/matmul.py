"""Chooses how to check a matmul, by its size."""

from collections.abc import Sequence

import numpy as np

from ascmm.checks.operands import Operands
from ascmm.checks.patterns import Prover
from ascmm.checks.reference import Arrays, Reference, Traced
from ascmm.experts import Counts, edge_counts
from ascmm.hardware.architectures import MTE2
from ascmm.records import CUBE_VARIANTS, Config, Problem
from ascmm.simulator import Buffer, Tile, check_coverage
from ascmm.simulator.proof import HazardScan, Inconclusive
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

    def __init__(self, problem: Problem, counts: Counts = ()) -> None:
        """`counts` replace the routing with which a grouped matmul is timed."""
        super().__init__(problem)
        self._operands = Operands(problem, counts)

    def others(self) -> list[Reference]:
        m, groups = self.problem.m, self.problem.groups
        return [MatmulReference(self.problem, counts) for counts in edge_counts(m, groups)] if groups > 1 else []

    def array(self, name: str) -> np.ndarray:
        return self._operands.array(name)

    def buffer(self, name: str) -> Buffer:
        return self._operands.buffer(name)

    def touched_bytes(self) -> dict[str, float] | None:
        if self.problem.variants <= CUBE_VARIANTS and not self.problem.is_stack:
            return None
        specs, share = self._operands.specs, len(self._operands.products) / len(self._operands.sizes)
        return {name: specs[name].size_bytes * share for name in ("weight", "bias", "scale") if name in specs}

    def mismatch(self, outputs: Arrays, config: Config) -> str | None:
        return self._operands.whole_mismatch(outputs["y"].reshape(-1, self.problem.n))

    def prove(self, launch: Traced, compares: bool) -> bool:
        counts = launch.counts
        if self.problem.least_traffic_bytes <= WHOLE_RUN_BYTES and counts.total() <= WHOLE_RUN_INSTRUCTIONS:
            return False
        copies = sum(counts[w] * (1 if w.pipe == MTE2 else STORE_COPIES) for w in counts if isinstance(w, Transfer))
        try:
            if copies > MOST_COPIES_FOLLOWED:
                raise Inconclusive("it has too many copies to follow")
            scan = HazardScan(launch.call, launch.pointers(*launch.written.keys() - {"y"}))
            if scan.stored_through - launch.pointers(*launch.written):
                raise Inconclusive("it writes to an input")
            self.check_stores(launch, tiles := scan.tiles(launch.pointers("y")))
            if compares:
                Prover(self._operands, launch, scan).prove(tiles, MOST_INSTRUCTIONS_RUN)
        except Inconclusive:
            if counts.total() > MOST_INSTRUCTIONS_RUN:
                raise
            return False
        return True

    def check_stores(self, launch: Traced, tiles: Sequence[Tile] | np.ndarray) -> None:
        location, rows = launch.call.program.location, sum(self._operands.sizes)
        check_coverage(location, tiles, rows, self.problem.n, accumulates=launch.accumulates)
