"""The operations that say where a tensor lies, and how it is read."""

from typing import Any

from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import CORE_KINDS
from ascmm.simulator.faults import Fault
from ascmm.simulator.memory import Place
from ascmm.simulator.reading.ir import IrOp, element_type
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.reading.scalars import int32
from ascmm.simulator.reading.statements import Tensor

MEMORIES = {at: name for kind in CORE_KINDS for name, memory in kind.memories.items() for at in memory.positions}
L2_HINTS = {
    f"$0.SetL2CacheHint{accesses}(AscendC::CacheMode::CACHE_MODE_{mode})": bypasses
    for accesses in ("", "<AscendC::CacheRwMode::RW>")
    for mode, bypasses in (("DISABLE", "1"), ("NORMAL", "0"))
}


@lowers("ascendc.local_tensor_v2")
def _local_tensor(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    """CANN's debug build refuses a length that is not whole data blocks, at least one, within the memory."""
    place, (address, length) = Place(MEMORIES[op.words[0]], element_type(op)), map(lowering.whole, operands)
    most_bytes = max(kind.memories[place.memory].size_bytes for kind in CORE_KINDS if place.memory in kind.memories)
    size = lowering.compute(f"{length} * {place.element_bits} // 8")
    reason = f"a local tensor has {{}} bytes; CANN takes multiples of {BLOCK_BYTES}, from that up to {most_bytes}"
    legal = f"0 < {size} <= {most_bytes} and {size} % {BLOCK_BYTES} == 0"
    return Tensor(place, lowering.check(op, address, legal, reason, size))


@lowers("ascendc.local_tensor_v3")
def _placed_tensor(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    return Tensor(Place(MEMORIES[op.words[0]], element_type(op)), op.words[1])


@lowers("ascendc.global_tensor.set_global_buffer", updates=True)
def _set_global_buffer(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    return operands[1]


@lowers("ascendc.local_tensor.reinterpret_cast", "ascendc.reinterpret_cast")
def _reinterpret(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    return operands[0].as_type(element_type(op))


@lowers("ascendc.local_tensor.subindex", "ascendc.global_tensor.subindex", "emitasc.ptr_offset")
def _offset(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    tensor, offset = operands
    if op.name == "ascendc.global_tensor.subindex" and "i32" in op.words:
        offset = int32(lowering, op, offset)
    return element(lowering, tensor, offset)


def element(lowering: Lowering, tensor: Tensor, index: str) -> Tensor:
    """The tensor that starts `index` elements on."""
    return tensor._replace(address=lowering.compute(f"{tensor.address} + {index} * {tensor.place.element_bytes}"))


@lowers("arith.select")
def _choose(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    condition, first, second = operands
    if not isinstance(first, Tensor) or first.place != second.place:
        return NotImplemented
    parts = (lowering.compute(f"{a} if {condition} else {b}") for a, b in zip(first[1:], second[1:], strict=True))
    return Tensor(first.place, *parts)


@lowers(*L2_HINTS, updates=True)
def _hint(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    return operands[0]._replace(bypasses_l2=L2_HINTS[op.spelling])


@lowers("ascendc.global_tensor.set_l2_cache_hint")
def _inverted_hint(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    inline = next(iter(L2_HINTS))
    raise Fault(op.location, f"PyAsc swaps the modes of set_l2_cache_hint; write asc.inline({inline!r}, [tensor])")
