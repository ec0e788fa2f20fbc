"""Copies that leave the data as they lie, to and from GM, and the scalar unit's `get_value` and `set_value`."""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from ascmm.arithmetic import ceil_div
from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import MTE2, MTE3, SCALAR, VECTOR
from ascmm.simulator.call import Machine
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.instructions.lanes import REPEAT_BLOCKS
from ascmm.simulator.memory import NUMPY_DTYPES, Buffer, Place, Rows, Tile
from ascmm.simulator.reading.instruction import UINT16, UINT32, Arguments, Instruction, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.reading.scalars import scalar
from ascmm.simulator.reading.tensors import element
from ascmm.simulator.running.core import POISON, Core
from ascmm.simulator.timing.traffic import Probe, ProbeDone
from ascmm.simulator.work import Compute, ScalarAccess, Work


class Copy(Instruction):
    """DataCopy. A stride is the gap between two rows; it and the length are in data blocks."""

    ir_names: ClassVar[tuple[str, ...]] = ("ascendc.data_copy_l0", "ascendc.data_copy_l2")
    routes: ClassVar = {("UB", "GM"), ("GM", "UB"), ("UB", "UB")}
    block_count: int = within(0, 4095)
    block_len: int = within(0, UINT16)
    src_stride: int = within(0, UINT16)
    dst_stride: int = within(0, UINT16)

    title = "DataCopy"
    unit_bytes = BLOCK_BYTES  # of the length, and of a gap in GM

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        target, source, size, *more = operands
        if more:
            return None
        if isinstance(size, str):  # a count of elements, which is rounded down to whole data blocks
            size = ["1", f"{size} * {target.place.element_bytes} // {BLOCK_BYTES}", "0", "0"]
        return Arguments([target, source], size) if len(size) == 4 else None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._stores = self.places[0].memory == "GM"
        self._global = self.places[0 if self._stores else 1]
        self.row_bytes = self.block_len * self.unit_bytes
        self.row_blocks = ceil_div(self.row_bytes, BLOCK_BYTES)  # that a row takes up on the chip
        self._pitch_bytes = self.row_bytes + (self.dst_stride if self._stores else self.src_stride) * self.unit_bytes

    def _blocks(self, gap: int) -> tuple[tuple[int, int], tuple[int, int]]:
        return (self.block_count, self.row_blocks), (self.row_blocks + gap, 1)

    def describe(self) -> Work:
        if not self.block_count * self.block_len:
            return Work(SCALAR)
        if self._global.memory == "UB":
            return Compute(VECTOR, "unary", self.block_count * ceil_div(self.block_len, REPEAT_BLOCKS))
        return self.transfer(MTE3 if self._stores else MTE2, self.block_count, self.row_bytes, self._pitch_bytes)

    def stored_tile(self, address: int) -> Tile:
        size = self._global.element_bytes
        return Tile(address // size, self.block_count, self.row_bytes // size, self._pitch_bytes // size)

    def execute(self, core: Core, *addresses: int) -> None:
        if not self.block_count * self.block_len:
            return
        if self._global.memory == "UB":
            source = core.read(self, 1, addresses, *self._blocks(self.src_stride))
            core.write(self, addresses, *self._blocks(self.dst_stride))[...] = source
        elif self._stores:
            blocks, place = core.read(self, 1, addresses, *self._blocks(self.src_stride)), self._global
            values = blocks.reshape(self.block_count, -1)[:, : self.row_bytes].view(NUMPY_DTYPES[place.dtype])
            core.store(self.location, place, addresses[0], self._pitch_bytes // place.element_bytes, values)
        else:
            rows = self.padded(core.global_rows(self, addresses[1]), *addresses[2:])
            target = core.write(self, addresses, *self._blocks(self.dst_stride))
            target[...] = rows.reshape(target.shape)

    def padded(self, rows: np.ndarray, *scalars: Any) -> np.ndarray:
        return rows


class CopyToL1(Copy):
    ir_names = Copy.ir_names
    routes: ClassVar = {("L1", "GM")}
    block_count: int = within(1, 4095)
    block_len: int = within(1, UINT16)


class PaddedCopy(Copy):
    """DataCopyPad. The length and a gap in GM are in bytes, but a gap in UB is in data blocks."""

    ir_names = tuple(f"ascendc.data_copy_pad_{level}_ext" for level in ("l0", "l2"))
    routes: ClassVar = {("UB", "GM"), ("GM", "UB")}
    block_len: int = within(0, 2**21 - 1)
    src_stride: int = within(0, UINT32)
    dst_stride: int = within(0, UINT32)
    is_pad: int = within(0, 1)
    left_padding: int = within(0, BLOCK_BYTES)
    right_padding: int = within(0, BLOCK_BYTES)

    title = "DataCopyPad"
    unit_bytes = 1
    pads_with_bits = False

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        target, source, size, *padding = operands
        *switches, value = padding[0] if padding else ["0"] * 4
        if len(size) < 4 or len(switches) != 3:
            return None
        return Arguments([target, source], [*size[:4], *switches], scalars=[value])

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self._global.element_bytes
        if self.block_len % size:
            raise Fault(self.location, f"DataCopyPad's length is in bytes, and {self.block_len} splits an element")
        if max(self.left_padding, self.right_padding) * size > BLOCK_BYTES:
            raise Fault(self.location, f"DataCopyPad pads by at most {BLOCK_BYTES} bytes on each side")
        if self._stores and self.block_count > 1 and self._pitch_bytes % size:
            raise Unsupported(f"a store whose rows do not start on an element ({self.location})")
        self.row_blocks = ceil_div(self.row_bytes + (self.left_padding + self.right_padding) * size, BLOCK_BYTES)

    def padded(self, rows: np.ndarray, *scalars: Any) -> np.ndarray:
        """The slack up to a whole data block is poison, unless the kernel asks for padding."""
        result = np.full((self.block_count, self.row_blocks * BLOCK_BYTES), POISON, np.uint8)
        if self.is_pad and (self.left_padding or self.right_padding):
            dtype = f"u{self._global.element_bytes}" if self.pads_with_bits else NUMPY_DTYPES[self._global.dtype]
            result.view(dtype)[...] = np.array(scalars[0]).astype(dtype)
        left = self.left_padding * self._global.element_bytes
        result[:, left : left + self.row_bytes] = rows
        return result


class ShortPaddedCopy(PaddedCopy):
    """With DataCopyParams in place of DataCopyExtParams: the fields have 16 bits, and the padding is given as bits."""

    ir_names = ("ascendc.data_copy_pad_l0", "ascendc.data_copy_pad_l2")
    block_len: int = within(0, UINT16)
    src_stride: int = within(0, UINT16)
    dst_stride: int = within(0, UINT16)
    pads_with_bits = True


class GetValue(Instruction):
    """The access, for its hazards and its time. `_peek` gives the value, only where the kernel needs it."""

    routes: ClassVar = {("GM",), ("UB",)}

    def describe(self) -> ScalarAccess:
        return ScalarAccess(SCALAR, self.places[0].memory)

    def execute(self, core: Core, *addresses: int) -> None:
        self.element(core, addresses[0], "read")

    def element(self, core: Core, address: int, use: str) -> np.ndarray:
        (place,), skipped = self.places, address % BLOCK_BYTES
        if place.memory == "GM":
            return core.rows(self.location, place, Rows(address, 1, 0, place.element_bytes), use, cached=True)[0]
        block = [address - skipped], (1,), (1,)
        data = core.read(self, 0, *block) if use == "read" else core.write(self, *block)
        return data[0, skipped : skipped + place.element_bytes]


class SetValue(GetValue):
    def stored_tile(self, address: int) -> Tile:
        return Tile(address // self.places[0].element_bytes, 1, 1, 1)

    def execute(self, core: Core, *addresses: int) -> None:
        (place,), (address, value) = self.places, addresses
        data, dtype = self.element(core, address, "write"), NUMPY_DTYPES[place.dtype]
        if core.computes or place.memory == "UB":
            data.view(dtype)[...] = np.array(value).astype(dtype)
        if place.memory == "GM":
            core.stored(place.argument, self.stored_tile(address))


@lowers("ascendc.global_tensor.get_value", "ascendc.local_tensor.get_value")
def _get_value(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    tensor = element(lowering, operands[0], lowering.whole(operands[1]))
    lowering.issue(op, GetValue, Arguments([tensor]))
    peek = lowering.name_of(partial(_peek, op.location, tensor.place))
    return lowering.assign(scalar(tensor.place.dtype, f"{peek}(machine, {tensor.address})"))


@lowers("ascendc.global_tensor.set_value", "ascendc.local_tensor.set_value")
def _set_value(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    tensor, index, value = operands
    lowering.issue(op, SetValue, Arguments([element(lowering, tensor, lowering.whole(index))], scalars=[value]))


def _peek(location: str, place: Place, machine: Machine, address: int) -> Any:
    dtype, buffer = NUMPY_DTYPES[place.dtype], machine.call.arguments[place.argument]
    if place.memory == "UB" and isinstance(machine, Core):
        return machine.memories["UB"][address : address + dtype.itemsize].view(dtype)[0]
    if place.memory == "GM" and isinstance(buffer, Buffer):
        machine.call.buffer(location, place, address, dtype.itemsize)
        return buffer.rows(address, 1, 0, dtype.itemsize).view(dtype)[0, 0]
    if isinstance(machine, Probe):
        raise ProbeDone
    raise Unsupported(f"a timing of a kernel whose loops or sizes depend on this value in {place.memory} ({location})")
