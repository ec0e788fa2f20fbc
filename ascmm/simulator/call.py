"""One launch of a kernel, and what every way of running it has in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ascmm.hardware import Chip
from ascmm.simulator.memory import Buffer

if TYPE_CHECKING:
    from ascmm.simulator.matmul_api import MatmulState
    from ascmm.simulator.program import Program


@dataclass(frozen=True)
class Call:
    """`arguments` follows `program.signature`: integers, buffers (None, for timing alone) and struct bytes."""

    program: Program
    arguments: Sequence[int | Buffer | bytes | None]
    blocks: int
    chip: Chip


class Tile(NamedTuple):
    """A rectangle that one store wrote, in elements from the start of its buffer."""

    offset: int
    rows: int
    columns: int
    pitch: int


class Machine:
    """What a translated kernel runs on."""

    matmul: MatmulState  # set when the kernel registers one

    def __init__(self, call: Call, block: int) -> None:
        self.call, self.block = call, block
