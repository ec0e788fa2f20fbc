"""One launch of a kernel, and what every way of running it has in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ascmm.hardware import Chip
from ascmm.simulator.memory import Buffer
from ascmm.simulator.reading.program import Program


@dataclass(frozen=True)
class Call:
    """`arguments` follows `program.signature`: integers, buffers (None, for timing alone) and struct bytes."""

    program: Program
    arguments: Sequence[int | Buffer | bytes | None]
    blocks: int
    chip: Chip


class Machine:
    """One core that runs one block of a launch. Each subclass takes something else from its instructions."""

    matmul: Any  # the state of the Matmul API's model, once the kernel has registered an object

    def __init__(self, call: Call, block: int) -> None:
        self.call, self.block = call, block
        self.kind = call.chip.cube
