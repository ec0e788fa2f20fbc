"""Where the cores of a launch start to read. Reads of one line at one time are served in turn."""

from collections import Counter
from contextlib import suppress
from math import gcd
from typing import NamedTuple

from ascmm.hardware.architectures import MTE2
from ascmm.hardware.rates import LINE_BYTES
from ascmm.simulator.call import Call, CoreId, Machine
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.work import Multiply, Transfer


class ReadPattern(NamedTuple):
    """How the cube cores read one operand, judged by the first copy that each makes of it."""

    readers: float = 1  # the cores that read one line together, on average
    start_bytes: int = LINE_BYTES  # the power of two, up to a line, on which all those copies start


def accesses(call: Call) -> dict[int, ReadPattern]:
    """By the operand's place among the kernel's arguments."""
    starts: dict[int, list[int]] = {}
    for block in range(call.blocks):
        probe = Probe(call, call.core_ids(block)[0])
        with suppress(ProbeDone):
            call.program.run(probe)
        for argument, address in probe.starts.items():
            starts.setdefault(argument, []).append(address)
    return {argument: ReadPattern(_readers(each), gcd(LINE_BYTES, *each)) for argument, each in starts.items()}


def _readers(addresses: list[int]) -> float:
    return sum(count**2 for count in Counter(each // LINE_BYTES for each in addresses).values()) / len(addresses)


class ProbeDone(Exception):
    """Stops a kernel once its first reads are known."""


class Probe(Machine):
    """Runs a kernel as far as its first multiplication."""

    def __init__(self, call: Call, core_id: CoreId) -> None:
        super().__init__(call, core_id)
        self.starts: dict[int, int] = {}

    def note(self, argument: int, address: int) -> None:
        self.starts.setdefault(argument, address)

    def run(self, instruction: Instruction, *addresses: int) -> None:
        work = instruction.work
        if isinstance(work, Transfer) and work.pipe == MTE2:
            self.note(work.argument, addresses[1])
        if isinstance(work, Multiply) and len(self.starts) > 1:  # a bias may be multiplied before any panel is read
            raise ProbeDone
