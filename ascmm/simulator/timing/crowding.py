"""How much the cores get in each other's way: reads of one address at one time are served in turn."""

from collections import Counter
from collections.abc import Hashable
from contextlib import suppress

from ascmm.architectures import MTE2
from ascmm.simulator.call import Call, Machine, Seat
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.work import Multiply, Transfer


def crowding(call: Call) -> float:
    """The share of the cores' first reads that another core makes at the same address, and so at the same time."""
    readers: Counter[tuple[Hashable, int]] = Counter()
    for block in range(call.blocks):
        with suppress(ProbeDone):
            call.program.run(Probe(call, call.seats(block)[0], readers))
    total = sum(size * count for (_, size), count in readers.items())
    return 1 - sum(size for _, size in readers) / total if total else 0


class ProbeDone(Exception):
    """Stops a kernel once its first reads are known."""


class Probe(Machine):
    """Runs a kernel as far as its first copy from each of two operands."""

    def __init__(self, call: Call, seat: Seat, readers: Counter[tuple[Hashable, int]]) -> None:
        super().__init__(call, seat)
        self.readers, self._operands = readers, set[int]()

    def run(self, instruction: Instruction, *addresses: int) -> None:
        work = instruction.work
        if isinstance(work, Transfer) and work.pipe == MTE2:
            operand = instruction.places[1].argument
            if operand not in self._operands:
                self._operands.add(operand)
                self.readers[(operand, addresses[1]), work.size_bytes] += 1
        if len(self._operands) == 2 or isinstance(work, Multiply):
            raise ProbeDone
