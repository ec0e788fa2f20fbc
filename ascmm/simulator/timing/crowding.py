"""How much the cores get in each other's way: reads of one address at one time are served in turn."""

from collections import Counter
from collections.abc import Hashable
from contextlib import suppress

from ascmm.search_spaces.arithmetic import ceil_div
from ascmm.simulator.call import Call, Machine
from ascmm.simulator.dataflow import Mmad
from ascmm.simulator.instruction import Instruction
from ascmm.simulator.matmul_api import Region
from ascmm.simulator.work import MTE2, Transfer


def crowding(call: Call) -> float:
    """The share of the cores' first reads that another core makes at the same address, and so at the same time."""
    readers: Counter[tuple[Hashable, int]] = Counter()
    for block in range(call.blocks):
        with suppress(_Enough):
            call.program.run(_Probe(call, block, readers))
    total = sum(size * count for (_, size), count in readers.items())
    return 1 - sum(size for _, size in readers) / total if total else 0


class _Enough(Exception):
    pass


class _Probe(Machine):
    """Runs a kernel as far as its first copy from each of two operands."""

    def __init__(self, call: Call, block: int, readers: Counter[tuple[Hashable, int]]) -> None:
        super().__init__(call, block)
        self._readers, self._operands = readers, set[int]()

    def run(self, instruction: Instruction, *addresses: int) -> None:
        work = instruction.work
        if isinstance(work, Transfer) and work.pipe == MTE2:
            operand = instruction.places[1].argument
            if operand not in self._operands:
                self._operands.add(operand)
                self._readers[(operand, addresses[1]), work.size_bytes] += 1
        if len(self._operands) == 2 or isinstance(instruction, Mmad):
            raise _Enough

    def iterate_all(self, region: Region) -> None:
        template, tiling = region.matmul.template, region.matmul.tiling
        panels = ceil_div(tiling["singleCoreK"], tiling["baseK"] * max(tiling["stepKa"], tiling["stepKb"]))
        start = self.block % panels if template.mdl and template.k_reorder else 0
        for name, edge in (("x", "baseM"), ("weight", "baseN")):
            self._readers[(region.matmul.operands.get(name), start), tiling[edge]] += 1
        raise _Enough
