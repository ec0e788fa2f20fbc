"""The loads that the tile API emits for the Ascend 950's cube core."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ascmm.hardware import BLOCK_BYTES, FRACTAL_BYTES, FRACTAL_ROWS
from ascmm.hardware.architectures import MTE1, MTE2
from ascmm.simulator.faults import Fault
from ascmm.simulator.instructions.dataflow import UINT16, Nd2Nz
from ascmm.simulator.memory import NUMPY_DTYPES
from ascmm.simulator.reading.instruction import Arguments, Instruction, only, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.running.core import Core
from ascmm.simulator.work import Move


@dataclass(frozen=True)
class WideNd2Nz(Nd2Nz):
    needs = "32-bit row pitches"
    d_value: int = within(1, 2**21 - 1)
    src_d_value: int = within(1, 2**32 - 1)


@lowers("ascendc.data_copy_l2")
def _wide_nd2nz(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    if "nd2nz_params" not in op.text:
        return NotImplemented
    _, rows, columns, *_ = fields = operands[2]
    with lowering.only_if(f"{rows} != 0 != {columns}"):  # a tile that lies wholly outside its tensor
        return lowering.issue(op, WideNd2Nz, Arguments(operands[:2], fields))


@dataclass(frozen=True)
class FillL1(Instruction):
    """Sets runs of data blocks to one value, as past a ragged K."""

    ir_names = ("ascendc.fill",)
    routes: ClassVar = {("L1",)}
    repeat_times: int = within(1, 32767)
    block_num: int = within(1, 32767)
    dst_gap: int = within(0, 32767)
    value: float = within(-(2**31), 2**31)

    def describe(self) -> Move:
        return Move(MTE2, self.repeat_times * self.block_num * BLOCK_BYTES, "L1")

    def execute(self, core: Core, *addresses: int) -> None:
        data = core.write(self, addresses, (self.repeat_times, self.block_num), (self.block_num + self.dst_gap, 1))
        data.view(NUMPY_DTYPES[self.places[0].dtype])[...] = self.value


@dataclass(frozen=True)
class LoadMatrix(Instruction):
    """LoadData with LoadData2DParamsV2: a rectangle of fractals, from L1 to L0, in NZ order on both sides.

    The m fields count 16 rows, the k fields 32 bytes, and the strides fractals from one such column to the next.
    """

    ir_names = ("ascendc.load_data_l0_v2",)
    routes: ClassVar = {("L0A", "L1"), ("L0B", "L1")}
    needs = "two-dimensional loads"
    m_start: int = within(0, UINT16)
    k_start: int = within(0, UINT16)
    m_step: int = within(1, 255)
    k_step: int = within(1, 255)
    src_stride: int = within(0, UINT16)
    dst_stride: int = within(0, UINT16)
    if_transpose: int = within(0, 1)
    sid: int = only(0)

    def describe(self) -> Move:
        return Move(MTE1, self.m_step * self.k_step * FRACTAL_BYTES, self.places[0].memory)

    def execute(self, core: Core, *addresses: int) -> None:
        addresses = addresses[0], addresses[1] + (self.k_start * self.src_stride + self.m_start) * FRACTAL_BYTES
        counts = self.m_step * FRACTAL_ROWS, self.k_step
        data = core.read(self, 1, addresses, counts, (1, self.src_stride * FRACTAL_ROWS))
        if self.if_transpose:
            matrix = np.ascontiguousarray(data).reshape(len(data), -1).view(f"u{self.places[1].element_bytes}").T
            if len(matrix) % FRACTAL_ROWS or matrix[0].nbytes % BLOCK_BYTES:
                raise Fault(self.location, f"{self.title} transposes 8-bit and 32-bit types in pairs of fractals")
            data = np.ascontiguousarray(matrix).view(np.uint8).reshape(len(matrix), -1, BLOCK_BYTES)
        core.write(self, addresses, data.shape[:2], (1, self.dst_stride * FRACTAL_ROWS))[...] = data
