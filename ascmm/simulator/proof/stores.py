"""The stores of a launch, which of them feed which through a workspace, and how to run one by itself."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ascmm.simulator.call import Call
from ascmm.simulator.memory import Buffer, Tile
from ascmm.simulator.proof.derivation import Access, Formula, derive
from ascmm.simulator.proof.exchange import spread
from ascmm.simulator.proof.scan import HazardScan
from ascmm.simulator.running.core import POISON, Core
from ascmm.simulator.running.hazards import Hazards, Span


class Feed(NamedTuple):
    """A read of a workspace, and a store that it finds there. Each field is a number, or a column of them."""

    reader: Any  # the store that needs it
    access: Any  # the read's place among the accesses of that one's formula
    source: Any
    skip_bytes: Any  # from the start of the source to that of the read
    extent_bytes: Any  # of the read


class Stores:
    """Every store of a launch. They are numbered so that those of one formula are together."""

    def __init__(self, scan: HazardScan) -> None:
        derived = derive(scan.outline, scan.call.chip.soc)
        self.blocks = [block for table in derived.values() for block in table[:, 0].tolist()]
        indices = {formula: table[:, 1:] for formula, table in derived.items()}
        self.formulas = [formula for formula, table in indices.items() for _ in table]
        self.tables = {formula: scan.outline.addresses[table] for formula, table in indices.items()}  # a row for each
        self._firsts = dict(zip(indices, accumulate(map(len, indices.values()), initial=0), strict=False))
        self.feeds = self._feeds(scan, indices)  # by reader

    def numbers(self, formula: Formula) -> slice:
        return slice(self._firsts[formula], self._firsts[formula] + len(self.tables[formula]))

    def addresses(self, store: int) -> np.ndarray:
        """Of its formula's accesses."""
        return self.tables[self.formulas[store]][store - self._firsts[self.formulas[store]]]

    def feeds_of(self, store: int) -> list[Feed]:
        start, end = self.feeds.reader.searchsorted([store, store + 1])
        return list(map(Feed, *(column[start:end].tolist() for column in self.feeds))) if start < end else []

    def _feeds(self, scan: HazardScan, indices: dict[Formula, np.ndarray]) -> Feed:
        parts, exchange, addresses = [np.empty((4, 0), int)], scan.exchange, scan.outline.addresses
        for formula, table in indices.items():
            reads = enumerate(formula.accesses[:-1])
            if found := [(at, work.extent_bytes) for at, (to, work) in reads if work and to in scan.workspaces]:
                (accesses, extents), readers = np.array(found).T, self._firsts[formula] + np.arange(len(table))[:, None]
                parts.append(np.reshape(np.broadcast_arrays(readers, accesses, extents, table[:, accesses]), (4, -1)))
        index = (every := np.hstack(parts))[-1]
        which, pairs = spread(exchange.reads.searchsorted(index), exchange.reads.searchsorted(index, "right"))
        (reader, access, extent_bytes, index), stored = every[:, which], exchange.stores[pairs]
        order = (targets := np.concatenate([index[:0], *(table[:, -1] for table in indices.values())])).argsort()
        source = order[targets[order].searchsorted(stored)]
        return Feed(reader, access, source, addresses[index] - addresses[stored], extent_bytes)


class Runner:
    """Computes and stores the tiles of formulas, each on a core that holds nothing but poison."""

    def __init__(self, call: Call, workspaces: Container[int] = ()) -> None:
        self._call, self._workspaces, self.steps_run = call, workspaces, 0
        self._cores = {core_id.kind: Core(call, core_id, None) for core_id in call.core_ids(0)}

    def run(self, formula: Formula, addresses: list[int], fed: Iterable[tuple[Feed, Formula, Any]] = ()) -> list[Tile]:
        """`fed` has the bytes of each source, with its formula. Reads of a workspace find nothing else."""
        core, tiles, sources = self._cores[formula.kind], list[Tile](), defaultdict(list)
        for feed, source, data in fed:
            sources[feed.access].append((source.accesses[-1], addresses[feed.access] - feed.skip_bytes, data))
        for memory in core.memories.values():
            memory.fill(POISON)
        core.hazards, core.stored = _Unwatched(core.kind, atomic_dtype=""), lambda _, tile: tiles.append(tile)
        self.steps_run += len(formula.steps)
        global_addresses = self._deliver(formula, addresses, sources)
        with np.errstate(all="ignore"):
            for step in formula.steps:
                step.instruction.execute(core, *step.bind(global_addresses))
        return tiles

    def rows(self, access: Access, address: int) -> np.ndarray:
        """The bytes that a copy reads or writes."""
        buffer, transfer = self._call.arguments[access.argument], access.transfer
        assert isinstance(buffer, Buffer) and transfer
        return buffer.rows(address, transfer.rows, transfer.pitch_bytes, transfer.row_bytes)

    def _deliver(self, formula: Formula, addresses: list[int], sources: dict[int, list[Any]]) -> Iterator[int]:
        """Sources are put in place just before their read, since a ring's stage holds one after another."""
        for index, (access, address) in enumerate(zip(formula.accesses, addresses, strict=True)):
            if access.argument in self._workspaces:
                self.rows(access, address)[...] = POISON
            for store, start, data in sources.get(index, ()):
                self.rows(store, start)[...] = data
            yield address


class _Unwatched(Hazards):
    """A formula has no flags. The scan has looked for the races of its steps."""

    def access(self, pipe: str, span: Span, writes: bool, ordered: Container[str]) -> None:
        pass

    def use_units(self, pipe: str, fractals: int, unit_flag: int, location: str) -> None:
        pass
