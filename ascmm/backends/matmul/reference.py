"""Chooses how to check a matmul, by its size."""

from collections import Counter
from contextlib import suppress

import numpy as np

from ascmm.backends.matmul import patterns, projections
from ascmm.backends.matmul.operands import Operands
from ascmm.backends.reference import Arrays, Reference, Traced
from ascmm.records import Config
from ascmm.simulator import Buffer, check_coverage, proof
from ascmm.simulator.work import Transfer, Work

# A problem up to these sizes is run whole. So is a larger one, unless `patterns` can prove it with less work.
WHOLE_RUN_BYTES = 2**22
WHOLE_RUN_INSTRUCTIONS = 20_000
# Each of these is 10 to 20 s of work, well within a trial's timeout. What lies beyond is reported as not checked.
MOST_COPIES_FOLLOWED = 4_000_000
MOST_INSTRUCTIONS_RUN = 500_000

EDGE = 32  # rows or columns at each end of the output, where ragged tiles are, that a sample always holds
LINES = 512  # about this many rows and columns of a device's output are compared with the reference one by one


class MatmulReference(Reference):
    def array(self, name: str) -> np.ndarray:
        return Operands(self.problem).array(name)

    def buffer(self, name: str) -> Buffer:
        return Operands(self.problem).buffer(name)

    def mismatch(self, outputs: Arrays, config: Config, *, quick: bool = False) -> str | None:
        """The quick way compares a sample element by element, and all of the output in sums."""
        operands, y = Operands(self.problem), outputs["y"]
        if not quick or max(y.shape) <= LINES:
            return operands.whole_mismatch(y)
        rows, columns = map(_spread, y.shape)
        return operands.mismatch(y[np.ix_(rows, columns)], rows, columns) or projections.mismatch(self.problem, y)

    def prove(self, launch: Traced, compares: bool) -> str | None:
        counts = sum((stream.counts for stream in launch.trace.streams), Counter[Work]())
        if self.problem.least_traffic_bytes <= WHOLE_RUN_BYTES and counts.total() <= WHOLE_RUN_INSTRUCTIONS:
            return None
        self.check_stores(launch)
        copies, cores = sum(count for work, count in counts.items() if isinstance(work, Transfer)), launch.call.blocks
        blocks = min(cores, cores * MOST_COPIES_FOLLOWED // copies)
        cleared = blocks if self._clears(launch, range(blocks), compares) else 0
        if cleared == cores:
            return ""
        if counts.total() <= MOST_INSTRUCTIONS_RUN:
            return None
        return (
            f"not checked for {'hazards or numbers' if compares else 'hazards'} on {cores - cleared} of {cores} cores: "
            f"{counts.total():,} instructions are too many for the embedded simulator"
        )

    def check_stores(self, launch: Traced) -> None:
        location, tiles = launch.call.program.location, launch.trace.all_tiles
        check_coverage(location, tiles, self.problem.m, self.problem.n, accumulates=launch.accumulates)

    def _clears(self, launch: Traced, blocks: range, compares: bool) -> bool:
        if not patterns.applies(self.problem, launch.tensors):
            return False
        with suppress(proof.Inconclusive):
            if compares:
                y = launch.written["y"]
                stores_each = sum(tile.rows * tile.columns for tile in launch.trace.all_tiles) // y.size
                prover = patterns.Prover(self.problem, launch.call, launch.tensors, y, stores_each)
                prover.prove(blocks, MOST_INSTRUCTIONS_RUN)
            else:
                proof.find_hazards(launch.call, blocks)
            return True
        return False


def _spread(extent: int) -> np.ndarray:
    """Both ends, and the rest at an odd stride, which meets every place within a tile."""
    if extent <= LINES:
        return np.arange(extent)
    return np.unique(np.r_[:EDGE, : extent : extent // LINES | 1, extent - EDGE : extent])
