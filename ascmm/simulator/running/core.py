"""One core, which runs instructions for their numbers and hazards, on byte buffers with the device's layouts."""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import numpy as np

from ascmm.hardware import BLOCK_BYTES
from ascmm.simulator.call import Call, CoreId, Machine
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.memory import NUMPY_DTYPES, Place, Rows, Tile
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.reading.lowering import Issue
from ascmm.simulator.running.hazards import Hazards, Span, strided_span

POISON = 0xFF  # a NaN in every floating-point type

Axes = tuple[int, ...]  # a count or a stride for each axis of an array of data blocks
Pipes = Container[str]


class Core(Machine):
    def __init__(self, call: Call, core_id: CoreId, wanted: Container[Tile] | None, stored: Any = None) -> None:
        """The last two are as for `blocks.execute`."""
        super().__init__(call, core_id)
        self.memories = {name: np.full(each.size_bytes, POISON, np.uint8) for name, each in self.kind.memories.items()}
        self._views: dict[Hashable, tuple[Span, np.ndarray]] = {}
        self._approved: set[Instruction] = set()
        # Vector kernels, as PyAsc's tutorials write them, rely on atomic stores being off.
        self.hazards = Hazards(self.kind, call.program.auto_sync, "" if call.program.kernel_type == "vector" else None)
        self.execution: Any = None  # a `blocks.Execution`, unless this core runs alone
        self.spoilt: list[tuple[int, Fault]] = []
        self.atomic_fold: np.ufunc = np.add
        self.wanted = wanted
        self.computes = wanted is None or bool(wanted)
        self.stored: Callable[[int, Tile], None] = stored or (lambda argument, tile: None)

    def code(self, issue: Issue) -> str:
        if issue.crosses_cores:  # the caller runs the cores in turn
            return f"yield {issue.instruction}"
        return f"machine.run({', '.join([issue.instruction, *issue.addresses])})"

    def run(self, instruction: Instruction, *addresses: int) -> None:
        if instruction.needs and instruction.needs not in self.kind.features:
            raise Fault(instruction.location, f"{self.call.chip.soc} has no {instruction.needs}")
        if not addresses:
            instruction.execute(self)
            return
        if instruction not in self._approved:
            self.require(instruction)
            instruction.check(self.kind)
            self._approved.add(instruction)
        self.hazards.begin(instruction.work.pipe, instruction.location)
        earlier, self.spoilt = self.spoilt, []
        instruction.execute(self, *addresses)
        for blocks, fault in earlier:
            self._follow(blocks, fault)
        if self.execution and self.call.program.writes_other_cores:
            for span, writes, _ in self.hazards.accesses:
                self.execution.access_on_chip(self, self.core_id, span, writes, instruction.location)

    def spoil(self, blocks: int, fault: Fault) -> None:
        """These data blocks of UB, one bit each, hold results that are left to chance. It is a fault to read them."""
        if blocks:
            self.spoilt.append((blocks, fault))

    def _follow(self, blocks: int, fault: Fault) -> None:
        if any(not writes and blocks & span.blocks for span, writes, _ in self.hazards.accesses):
            raise fault
        for span, _, _ in self.hazards.accesses:
            blocks &= ~span.blocks
        self.spoil(blocks, fault)

    def require(self, instruction: Instruction) -> None:
        """Raise unless this kind of core has the instruction's pipe and memories."""
        memories = {place.memory for place in instruction.places[instruction.writes_other_cores :]} - {"GM"}
        for missing in ({instruction.work.pipe} - self.kind.pipes.keys()) or (memories - self.memories.keys()):
            what = f"{instruction.title} runs on {self.core_id}, which has no {missing}"
            if self.call.program.kernel_type == "mixed" and instruction.places:  # CANN leaves most of those out
                raise Unsupported(f"code outside ascend_is_aic and ascend_is_aiv: {what} ({instruction.location})")
            raise Fault(instruction.location, f"{what}: check the kernel's type, and its ascend_is_aic")

    def read(
        self, by: Instruction, operand: int, addresses: Sequence[int], counts: Axes, strides: Axes, ordered: Pipes = ()
    ) -> np.ndarray:
        """A strided array of on-chip data blocks; its last axis is their 32 bytes."""
        layout = by.places[operand].memory, addresses[operand], counts, strides
        span, view = self._views.get(layout) or self._new_view(by, *layout)
        self.hazards.access(by.work.pipe, span, False, ordered)
        return view

    def write(self, by: Instruction, addresses: Sequence[int], counts: Axes, strides: Axes, ordered: Pipes = ()) -> Any:
        """As `read`, for the destination."""
        layout = by.places[0].memory, addresses[0], counts, strides
        span, view = self._views.get(layout) or self._new_view(by, *layout)
        self.hazards.access(by.work.pipe, span, True, ordered)
        return view

    def write_other(self, sub_block: int, by: Instruction, addresses: Sequence[int], *axes: Axes) -> np.ndarray:
        """As `write`, in the memory of one of the block's vector cores."""
        if not self.execution or not self.call.program.writes_other_cores:
            raise Unsupported(f"a copy to a vector core from a core that runs alone ({by.location})")
        other = self.execution.core(self.call.core_ids(self.core_id.block)[1 + sub_block])
        span, view = other._new_view(by, by.places[0].memory, addresses[0], *axes)
        self.execution.access_on_chip(self, other.core_id, span, True, by.location)
        return view

    def values(self, by: Instruction, operand: int, addresses: Sequence[int], count: int) -> np.ndarray:
        """Consecutive data blocks, as a flat array of the operand's type."""
        data = self.read(by, operand, addresses, (count,), (1,))
        return data.reshape(-1).view(NUMPY_DTYPES[by.places[operand].dtype])

    def global_rows(self, by: Any, address: int) -> np.ndarray:
        """What a copy from GM reads."""
        return self.rows(by.location, by.places[1], Rows(address, by.work.rows, by.work.pitch_bytes, by.work.row_bytes))

    def rows(
        self, location: str, place: Place, rows: Rows, use: str = "read", new: Any = None, *, cached: bool = False
    ) -> np.ndarray:
        """Rows of bytes in global memory, to "read", "write" or "add" to."""
        buffer = self.call.buffer(location, place, rows.address, (rows.number - 1) * rows.pitch + rows.length)
        if buffer.read_only and use != "read":
            raise Fault(location, f"the kernel writes to {self.call.program.names[place.argument]}, which is an input")
        if self.execution and not buffer.read_only:
            in_whole = Rows(buffer.start + rows.address, *rows[1:])
            self.execution.access(self, buffer.whole or buffer, in_whole, use, location, new, cached)
        return buffer.rows(*rows)

    def store(self, location: str, place: Place, address: int, pitch: int, values: np.ndarray) -> None:
        if (atomic_dtype := self.hazards.atomic_dtype) is None:
            raise Fault(location, "the core may still be in atomic mode: start with asc.init_soc_state()")
        if atomic_dtype not in ("", place.dtype):
            raise Fault(location, f"a store of {place.dtype} is added atomically as {atomic_dtype}")
        size, (rows, columns) = place.element_bytes, values.shape
        use = "add" if atomic_dtype else "write"
        copied = use == "write" and self.core_id.kind == "vector"
        dtype = NUMPY_DTYPES[place.dtype]
        new = np.ascontiguousarray(values, dtype).view(np.uint8) if copied and self.computes else None
        target = self.rows(location, place, Rows(address, rows, pitch * size, columns * size), use, new).view(dtype)
        if self.computes:
            target[...] = self.atomic_fold(target, values) if atomic_dtype else values
        self.stored(place.argument, Tile(address // size, rows, columns, pitch))

    def _new_view(self, by: Instruction, memory: str, address: int, counts: Axes, strides: Axes) -> tuple[Span, Any]:
        data, pitches = self.memories[memory], [stride * BLOCK_BYTES for stride in strides]
        if address % (alignment := self.kind.memories[memory].alignment_bytes):
            raise Fault(by.location, f"address {address} in {memory} is not a multiple of {alignment}")
        end = address + BLOCK_BYTES + sum((count - 1) * pitch for count, pitch in zip(counts, pitches, strict=True))
        if address < 0 or end > data.size:
            raise Fault(by.location, f"overflow: bytes {address} to {end} of {memory}, which has {data.size}")
        start = address // BLOCK_BYTES
        view: np.ndarray = np.ndarray((*counts, BLOCK_BYTES), np.uint8, data, start * BLOCK_BYTES, (*pitches, 1))
        self._views[memory, address, counts, strides] = found = strided_span(memory, start, counts, strides), view
        return found
