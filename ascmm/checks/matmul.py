"""Chooses how to check a matmul, by its size."""

from collections import Counter
from contextlib import suppress

import numpy as np

from ascmm.checks import patterns
from ascmm.checks.operands import Operands, pieces
from ascmm.checks.reference import Arrays, Reference, Traced
from ascmm.experts import Counts, edge_counts
from ascmm.hardware.architectures import MTE3
from ascmm.records import CUBE_VARIANTS, Config, Problem
from ascmm.simulator import Buffer, Fault, Tile, check_coverage, execute, proof
from ascmm.simulator.work import ALL_CORES, CrossSignal, Transfer, Work

# A problem up to these sizes is run whole. So is a larger one, unless `patterns` can prove it with less work.
WHOLE_RUN_BYTES = 2**22
WHOLE_RUN_INSTRUCTIONS = 20_000
# Each of these is 10 to 20 s of work, well within a trial's timeout. What lies beyond is reported as not checked.
MOST_COPIES_FOLLOWED = 4_000_000
MOST_INSTRUCTIONS_RUN = 500_000
PIECE_COPIES = 10  # following what a vector core stores costs as much as so many copies
FEW_EXPERTS = 16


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

    def prove(self, launch: Traced, compares: bool) -> str | None:
        counts = sum((stream.counts for stream in launch.trace.streams), Counter[Work]())
        if self.problem.least_traffic_bytes <= WHOLE_RUN_BYTES and counts.total() <= WHOLE_RUN_INSTRUCTIONS:
            return None
        self.check_stores(launch)
        transfers, cores = [work for work in counts if isinstance(work, Transfer)], launch.call.blocks
        copies = sum(counts[work] * (PIECE_COPIES if work.pipe == MTE3 else 1) for work in transfers)
        blocks = min(cores, cores * MOST_COPIES_FOLLOWED // copies)
        # Many experts make each tile unlike the last, and leave the proof nothing to save.
        alike = self.problem.groups == 1 or len(self._operands.products) <= FEW_EXPERTS
        cleared = blocks if alike and self._clears(launch, range(blocks), compares) else 0
        if cleared == cores:
            return ""
        if counts.total() <= MOST_INSTRUCTIONS_RUN:
            return None
        together = launch.accumulates or any(isinstance(w, CrossSignal) and w.mode == ALL_CORES for w in counts)
        if not cleared and not together:
            cleared = cores * MOST_INSTRUCTIONS_RUN // counts.total()
            self._run_some(launch, range(cleared), compares)
        return (
            f"not checked for {'hazards or numbers' if compares else 'hazards'} on {cores - cleared} of {cores} cores: "
            f"{counts.total():,} instructions are too many for the embedded simulator"
        )

    def check_stores(self, launch: Traced) -> None:
        location, rows = launch.call.program.location, sum(self._operands.sizes)
        check_coverage(location, _stores(launch), rows, self.problem.n, accumulates=launch.accumulates)

    def _clears(self, launch: Traced, blocks: range, compares: bool) -> bool:
        if not patterns.applies(launch.call, launch.tensors):
            return False
        with suppress(proof.Inconclusive):
            if compares:
                y = launch.written["y"].reshape(-1, self.problem.n)[: sum(self._operands.sizes)]
                stores_each = sum(tile.rows * tile.columns for tile in _stores(launch)) // y.size
                prover = patterns.Prover(self._operands, launch.call, launch.tensors, y, stores_each)
                prover.prove(blocks, MOST_INSTRUCTIONS_RUN)
            else:
                proof.find_hazards(launch.call, blocks, patterns.workspaces(launch.tensors))
            return True
        return False

    def _run_some(self, launch: Traced, blocks: range, compares: bool) -> None:
        """Run these blocks, and compare what they store."""
        execute(launch.call, blocks, None if compares else ())
        strips: dict[range, list[int]] = {}  # rows by their columns, so that a strip of the weight is made once
        for offset, rows, columns, _ in _stores(launch, blocks) if compares else ():
            top, left = divmod(offset, self.problem.n)
            strips.setdefault(range(left, left + columns), []).extend(range(top, top + rows))
        y = launch.written["y"].reshape(-1, self.problem.n)
        for strip, lines in strips.items():
            for part in pieces(len(lines)):
                place = np.sort(lines)[part], np.array(strip)
                if mismatch := self._operands.mismatch(y[np.ix_(*place)], *place):
                    raise Fault(launch.call.program.location, mismatch)


def _stores(launch: Traced, blocks: range | None = None) -> list[Tile]:
    """Those that go to y."""
    arguments = [argument for argument, name in launch.tensors.items() if name == "y"]
    return [tile for argument in arguments for tile in launch.trace.tiles_of(argument, blocks)]
