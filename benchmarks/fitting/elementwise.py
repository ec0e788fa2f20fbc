"""A plain vector kernel, which stands in for CANN's elementwise operators when the simulator is scored."""

from dataclasses import dataclass

import asc
from asc import HardEvent, PipeID
from asc.runtime.config import KernelType

from ascmm.dtypes import DTYPES
from ascmm.runtime import Launch, Pointer, frontend

TO_BF16 = "AscendC::Cast($0.ReinterpretCast<bfloat16_t>(), $1, AscendC::RoundMode::CAST_RINT, $2)"
FROM_BF16 = "AscendC::Cast($0, $1.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE, $2)"
WITH_TENSOR = {"Add": asc.add, "Sub": asc.sub, "Mul": asc.mul}
WITH_SCALAR = {"Add": asc.adds, "Sub": asc.adds, "Mul": asc.muls}
OPERATORS = ("Cast", "Relu", "SwiGlu", *WITH_TENSOR)


@dataclass(frozen=True)
class Operator:
    """Its methods run while PyAsc compiles the kernel, and so choose the instructions."""

    name: str
    inputs: tuple[str, ...]  # the dtype of each, of which there are one or two
    output: str
    piece: int  # the elements of one turn
    stages: int = 2

    def launch(self, count: int, blocks: int) -> Launch:
        """`count` is a multiple of 32."""
        dtypes = {"a": self.inputs[0], "b": self.inputs[-1], "y": self.output}
        pointers = {name: Pointer(name, _declared(dtype)) for name, dtype in dtypes.items()}
        return Launch(elementwise, blocks, {**pointers, "count": count, "operator": self})

    def open(self, pointer):
        tensor = asc.GlobalTensor()
        tensor.set_global_buffer(pointer)
        return tensor

    def load(self, a, b, start, size, stage):
        for index, (source, dtype) in enumerate(zip((a, b), self.inputs, strict=False)):
            asc.data_copy(self._buffer(dtype, 3 * stage + index), source[start], count=size)

    def store(self, y, start, size, stage):
        asc.data_copy(y[start], self._buffer(self.output, 3 * stage + 2), count=size)

    def compute(self, size, stage):
        sources = [self._buffer(dtype, 3 * stage + index) for index, dtype in enumerate(self.inputs)]
        target = self._buffer(self.output, 3 * stage + 2)
        if self.name == "Cast":
            _cast(target, self.output, sources[0], self.inputs[0], size)
            return
        # There is no bf16 arithmetic, so that goes through fp32, in three more buffers.
        wide = [self._buffer("fp32", 3 * self.stages + index) for index in range(3 * ("bf16" in self.inputs))]
        for index, dtype in enumerate(self.inputs):
            if dtype == "bf16":
                _cast(wide[index], "fp32", sources[index], dtype, size)
                sources[index] = wide[index]
        if wide:
            asc.pipe_barrier(PipeID.PIPE_V)
        self._apply(wide[2] if self.output == "bf16" else target, sources, size)
        if self.output == "bf16":
            asc.pipe_barrier(PipeID.PIPE_V)
            _cast(target, "bf16", wide[2], "fp32", size)
        if wide:
            asc.pipe_barrier(PipeID.PIPE_V)

    def _apply(self, target, sources, size):
        if self.name == "Relu":
            asc.relu(target, *sources, count=size)
        elif self.name == "SwiGlu":
            gate, up = sources
            steps = (asc.muls, gate, -1.0), (asc.exp, target), (asc.adds, target, 1.0), (asc.div, gate, target)
            for instruction, *operands in steps:
                instruction(target, *operands, count=size)
                asc.pipe_barrier(PipeID.PIPE_V)
            asc.mul(target, target, up, count=size)
        elif len(sources) == 2:
            WITH_TENSOR[self.name](target, *sources, count=size)
        else:
            WITH_SCALAR[self.name](target, *sources, 2, count=size)

    def _buffer(self, dtype, slot):
        slot_bytes = self.piece * element_bytes(*self.inputs, self.output)
        return asc.LocalTensor(
            frontend.ASC_DTYPES[_declared(dtype)], asc.TPosition.VECCALC, slot * slot_bytes, self.piece
        )


@asc.jit(kernel_type=KernelType.AIV_ONLY, insert_sync=False, auto_sync=False)
def elementwise(
    a: asc.GlobalAddress, b: asc.GlobalAddress, y: asc.GlobalAddress, count: int, operator: asc.ConstExpr[Operator]
):
    asc.init_soc_state()
    a_gm, b_gm, y_gm = operator.open(a), operator.open(b), operator.open(y)
    share = (count // 32 + asc.get_block_num() - 1) // asc.get_block_num() * 32
    first = asc.get_block_idx() * share
    own = share if first + share < count else count - first
    for stage in range(operator.stages):
        asc.set_flag(HardEvent.V_MTE2, stage)
        asc.set_flag(HardEvent.MTE3_V, stage)
    piece, most = operator.piece, 64 * operator.piece
    for batch in range(0, own, most):  # so that the timing can look whole batches up
        left = most if batch + most < own else own - batch
        for offset in range(0, left, piece):
            turn = offset // piece % operator.stages
            # PyAsc crashes on a store whose count is itself the result of a conditional.
            size = (offset + piece if offset + piece < left else left) - offset
            asc.wait_flag(HardEvent.V_MTE2, turn)
            operator.load(a_gm, b_gm, first + batch + offset, size, turn)
            asc.set_flag(HardEvent.MTE2_V, turn)
            asc.wait_flag(HardEvent.MTE2_V, turn)
            asc.wait_flag(HardEvent.MTE3_V, turn)
            operator.compute(size, turn)
            asc.set_flag(HardEvent.V_MTE2, turn)
            asc.set_flag(HardEvent.V_MTE3, turn)
            asc.wait_flag(HardEvent.V_MTE3, turn)
            operator.store(y_gm, first + batch + offset, size, turn)
            asc.set_flag(HardEvent.MTE3_V, turn)
    for last in range(operator.stages):
        asc.wait_flag(HardEvent.V_MTE2, last)
        asc.wait_flag(HardEvent.MTE3_V, last)
    asc.pipe_barrier(PipeID.PIPE_ALL)


def element_bytes(*dtypes: str) -> int:
    """Of the widest type that these need in UB."""
    return max(DTYPES["fp32" if dtype == "bf16" else dtype].bits for dtype in dtypes) // 8


def _declared(dtype):
    return "fp16" if dtype == "bf16" else dtype


def _cast(target, target_dtype, source, source_dtype, size):
    if "bf16" in (target_dtype, source_dtype):
        asc.inline(TO_BF16 if target_dtype == "bf16" else FROM_BF16, [target, source, size])
    else:
        exact = (source_dtype, target_dtype) in {("fp16", "fp32"), ("int32", "int64"), ("int64", "int32")}
        asc.cast(target, source, asc.RoundMode.CAST_NONE if exact else asc.RoundMode.CAST_RINT, count=size)
