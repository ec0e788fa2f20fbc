"""`get_value` and `set_value`: the scalar unit reads or writes one element, in GM or in UB."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import SCALAR
from ascmm.simulator.call import Machine
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.memory import NUMPY_DTYPES, Buffer, Place, Tile
from ascmm.simulator.reading.instruction import Arguments, Instruction
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.reading.parameters import scalar
from ascmm.simulator.reading.tensors import element
from ascmm.simulator.running.core import Core
from ascmm.simulator.timing.crowding import Probe, ProbeDone
from ascmm.simulator.work import ScalarAccess


@dataclass(frozen=True)
class GetValue(Instruction):
    """The access, for its hazards and its time. `_peek` gives the value, only where the kernel needs it."""

    routes: ClassVar = {("GM",), ("UB",)}

    def describe(self) -> ScalarAccess:
        return ScalarAccess(SCALAR, self.places[0].memory)

    def execute(self, core: Core, *addresses: int) -> None:
        (place,), (address,) = self.places, addresses
        if place.memory == "GM":
            core.rows(self.location, place, address, 1, 0, place.element_bytes)
        else:
            core.read(self, 0, [address - address % BLOCK_BYTES], (1,), (1,))


@dataclass(frozen=True)
class SetValue(GetValue):
    def stored_tile(self, address: int) -> Tile:
        return Tile(address // self.places[0].element_bytes, 1, 1, 1)

    def execute(self, core: Core, *addresses: int) -> None:
        (place,), (address, value) = self.places, addresses
        if place.memory == "GM":
            data = core.rows(self.location, place, address, 1, 0, place.element_bytes, "write")[0]
        else:
            skipped = address % BLOCK_BYTES
            data = core.write(self, [address - skipped], (1,), (1,))[0, skipped : skipped + place.element_bytes]
        if core.computes or place.memory == "UB":
            data.view(NUMPY_DTYPES[place.dtype])[...] = np.array(value).astype(NUMPY_DTYPES[place.dtype])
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
        if not 0 <= address <= buffer.size_bytes - dtype.itemsize:
            name, end = machine.call.program.names[place.argument], address + dtype.itemsize
            raise Fault(location, f"overflow: bytes {address} to {end} of {name}, which has {buffer.size_bytes}")
        return buffer.rows(address, 1, 0, dtype.itemsize).view(dtype)[0, 0]
    if isinstance(machine, Probe):
        raise ProbeDone
    raise Unsupported(f"a timing of a kernel whose loops or sizes depend on this value in {place.memory} ({location})")
