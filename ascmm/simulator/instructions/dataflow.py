"""The cube core's loads, into L1 and from there: the range of each field, their effect and their work."""

import re
from typing import Any, ClassVar

import numpy as np

from ascmm.arithmetic import ceil_div
from ascmm.hardware import BLOCK_BYTES, FRACTAL_BYTES, FRACTAL_ROWS
from ascmm.hardware.architectures import MTE1, MTE2
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.instructions.copies import Copy
from ascmm.simulator.memory import BLOCK, NUMPY_DTYPES
from ascmm.simulator.reading.instruction import UINT16, UINT32, Arguments, Instruction, only, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.running.core import Core
from ascmm.simulator.work import Move, Transfer

# The `asc.inline` fragment with which kernels fill L0.
FILL = re.compile(r"AscendC::InitConstValue\(\$0, AscendC::InitConstValueParams<half>\(1, \$1, 0, \(half\)([\d.]+)\)\)")


class Nd2Nz(Instruction):
    ir_names = ("ascendc.data_copy_nd2nz",)
    routes: ClassVar = {("L1", "GM")}
    nd_num: int = only(1)
    n_value: int = within(1, 16384)
    d_value: int = within(1, UINT16)
    src_nd_matrix_stride: int = within(0, UINT16)
    src_d_value: int = within(1, UINT16)
    dst_nz_c0_stride: int = within(1, 16384)
    dst_nz_n_stride: int = within(1, 16384)
    dst_nz_matrix_stride: int = within(0, 16384)

    def describe(self) -> Transfer:
        size = self.places[1].element_bytes
        return self.transfer(MTE2, self.n_value, self.d_value * size, self.src_d_value * size, converts=True)

    def execute(self, core: Core, *addresses: int) -> None:
        rows = core.global_rows(self, addresses[1])
        groups = ceil_div(rows.shape[1], BLOCK_BYTES)
        target = core.write(self, addresses, (self.n_value, groups), (self.dst_nz_n_stride, self.dst_nz_c0_stride))
        if slack := groups * BLOCK_BYTES - rows.shape[1]:
            rows = np.hstack([rows, np.zeros((self.n_value, slack), np.uint8)])
        target.view(BLOCK)[..., 0] = rows.view(BLOCK)


class WideNd2Nz(Nd2Nz):
    """The 950's, which the tile API also emits for a tile that lies wholly outside its tensor."""

    ir_names = ("ascendc.data_copy_l2",)
    needs = "32-bit row pitches"
    d_value: int = within(1, 2**21 - 1)
    src_d_value: int = within(1, UINT32)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        if "nd2nz_params" not in op.text:
            return None
        _, rows, columns, *_ = fields = operands[2]
        return Arguments(operands[:2], fields, only_if=f"{rows} != 0 != {columns}")


class BiasCopy(Instruction):
    """DataCopy into the bias table, where fp16 is widened. The length counts 64 bytes, but on the 950 32."""

    ir_names = Copy.ir_names
    routes: ClassVar = {("BT", "L1")}
    block_count: int = only(1)
    block_len: int = within(1, UINT16)
    src_stride: int = within(0, UINT16)
    dst_stride: int = within(0, UINT16)

    def describe(self) -> Move:
        return Move(MTE1, self.block_len * 64, "BT")

    def execute(self, core: Core, *addresses: int) -> None:
        blocks = self.block_len * (1 if "bias in data blocks" in core.kind.features else 2)
        values = core.values(self, 1, addresses, blocks).astype(NUMPY_DTYPES[self.places[0].dtype])
        data = values.view(np.uint8).reshape(-1, BLOCK_BYTES)
        core.write(self, addresses, (len(data),), (1,))[...] = data


class LoadData(Instruction):
    ir_names = ("ascendc.load_data_l0",)
    routes: ClassVar = {("L0A", "L1"), ("L0B", "L1")}
    start_index: int = within(0, UINT16)
    repeat_times: int = within(1, 255)
    src_stride: int = within(0, UINT16)
    sid: int = only(0)
    dst_gap: int = within(0, UINT16)
    if_transpose: int = within(0, 1)
    addr_mode: int = only(0)

    def describe(self) -> Move:
        return Move(MTE1, self.repeat_times * FRACTAL_BYTES, self.places[0].memory)

    def execute(self, core: Core, *addresses: int) -> None:
        addresses = addresses[0], addresses[1] + self.start_index * FRACTAL_BYTES
        counts = self.repeat_times, FRACTAL_ROWS
        fractals = core.read(self, 1, addresses, counts, (self.src_stride * FRACTAL_ROWS, 1))
        if self.if_transpose:
            if self.places[1].element_bytes != 2:
                raise Fault(self.location, "LoadData transposes 16-bit types only")
            fractals = np.ascontiguousarray(fractals.view(np.uint16).transpose(0, 2, 1)).view(np.uint8)
        core.write(self, addresses, counts, ((1 + self.dst_gap) * FRACTAL_ROWS, 1))[...] = fractals


class LoadDataWithTranspose(Instruction):
    """Transposes squares of two fractals, which lie one above the other in int8, and side by side in fp32."""

    ir_names = ("ascendc.load_data_with_transpose",)
    routes: ClassVar = LoadData.routes
    start_index: int = within(0, UINT16)  # this and the stride count squares, and the gaps fractals
    repeat_times: int = within(1, 255)
    src_stride: int = within(0, UINT16)
    dst_gap: int = within(0, UINT16)
    dst_frac_gap: int = within(0, UINT16)
    addr_mode: int = only(0)

    def describe(self) -> Move:
        if self.places[1].element_bits not in (8, 32):
            raise Unsupported(f"{self.title} of {self.places[1].dtype} ({self.location})")
        return Move(MTE1, 2 * self.repeat_times * FRACTAL_BYTES, self.places[0].memory)

    def execute(self, core: Core, *addresses: int) -> None:
        repeats, step, apart = self.repeat_times, 1 + self.dst_gap, 1 + self.dst_frac_gap
        if apart % step == 0 and apart < repeats * step:
            raise Fault(self.location, f"the fractals that {self.title} writes overlap")
        addresses = addresses[0], addresses[1] + 2 * self.start_index * FRACTAL_BYTES
        counts = repeats, 2, FRACTAL_ROWS
        pairs = core.read(self, 1, addresses, counts, (2 * self.src_stride * FRACTAL_ROWS, FRACTAL_ROWS, 1))
        if self.places[1].element_bytes == 1:
            turned = pairs.reshape(repeats, 32, 32).transpose(0, 2, 1)
        else:  # from [half, row, column] to the other 8 rows' half, with rows and columns swapped
            turned = pairs.view(np.uint32).reshape(repeats, 2, 2, 8, 8).transpose(0, 2, 1, 4, 3)
        data = np.ascontiguousarray(turned).view(np.uint8).reshape(*counts, BLOCK_BYTES)
        core.write(self, addresses, counts, (step * FRACTAL_ROWS, apart * FRACTAL_ROWS, 1))[...] = data


class Fill(Instruction):
    """InitConstValue with an fp16 value, over whole fractals."""

    ir_names = (FILL,)
    routes: ClassVar = {("L0A",), ("L0B",)}
    needs = "fills of L0"
    value: float
    block_num: int = within(1, 32767)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        return Arguments(operands[:1], operands[1:], [float(FILL.findall(op.spelling)[0])])

    def describe(self) -> Move:
        return Move(MTE1, self.block_num * FRACTAL_BYTES, self.places[0].memory)

    def execute(self, core: Core, *addresses: int) -> None:
        core.write(self, addresses, (self.block_num * FRACTAL_ROWS,), (1,)).view(np.float16)[...] = self.value


class FillL1(Instruction):
    """Sets runs of data blocks to one value, as the tile API does past a ragged K."""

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
