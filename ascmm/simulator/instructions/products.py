"""Mmad and Fixpipe: the cube core multiplies into L0C, and stores from there."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ascmm.arithmetic import ceil_div, round_up
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS
from ascmm.hardware.architectures import CUBE, FIXPIPE, SUM_FRACTAL_BYTES
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.memory import BLOCK, NUMPY_DTYPES, Place, Tile
from ascmm.simulator.reading.instruction import UINT16, UINT32, Arguments, Instruction, Tensor, only, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.running.core import Core
from ascmm.simulator.work import Await, Move, Multiply, Signal, Work

QUANT_MODES = {"NoQuant": 0, "F322F16": 1, "VDEQF16": 10, "F322BF16": 16}  # CANN's numbers, not PyAsc's
CONVERSIONS = {"fp32": {"fp32": 0, "fp16": 1, "bf16": 16}, "int32": {"int32": 0, "fp16": 10}}  # from, to, and the mode

# With unit flags, a store follows the last Mmad piece by piece, and the next tile's first Mmad follows the store.
# So the store may start when the last Mmad starts, and the cube waits for the store only after that first Mmad.
UNITS_FILLING, UNITS_FILLED = Signal(CUBE, "units full"), Await(FIXPIPE, "units full")
UNITS_DRAINING, UNITS_DRAINED = Signal(FIXPIPE, "units empty"), Await(CUBE, "units empty")

# The `asc.inline` fragments with which kernels say what PyAsc cannot.
MMAD_BF16 = "AscendC::Mmad($0, $1.ReinterpretCast<bfloat16_t>(), $2.ReinterpretCast<bfloat16_t>(), $3)"
FIXPIPE_BF16 = (
    "{ AscendC::GlobalTensor<bfloat16_t> out; out.SetGlobalBuffer((__gm__ bfloat16_t*)$0.GetPhyAddr()); "
    "AscendC::Fixpipe(out, $1, $2); }"
)
SET_QUANT_MODE = {f"$0.quantPre = QuantMode_t::{name}": mode for name, mode in QUANT_MODES.items()}
SET_UNIT_FLAG = "$0.unitFlag = $1"


class Mmad(Instruction):
    ir_names = ("ascendc.mmad", "ascendc.mmad_with_bias", MMAD_BF16)
    routes: ClassVar = {("L0C", "L0A", "L0B"), ("L0C", "L0A", "L0B", "BT")}
    m: int = within(1, 4095)
    n: int = within(1, 4095)
    k: int = within(1, 4095)
    unit_flag: int = within(0, 3)
    cmatrix_source: int = within(0, 1)
    cmatrix_init_val: int = within(0, 1)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        sums, *inputs, parameters = operands
        if op.spelling == MMAD_BF16:
            inputs = [tensor.as_type("bf16") for tensor in inputs]
        source = cls.position("cmatrix_source")
        if len(inputs) == 3:  # a bias, which CANN adds whatever that field says
            parameters = ["1" if index == source else each for index, each in enumerate(parameters)]
        elif op.name == "ascendc.mmad" and parameters[source : source + 1] not in ([], ["0"]):
            inputs.append(Tensor(Place("BT", sums.place.dtype), "0"))  # the start of the bias table
        return Arguments([sums, *inputs], parameters)

    @property
    def has_bias(self) -> bool:
        return len(self.places) == 4 and bool(self.cmatrix_source)

    def describe(self) -> Multiply:
        if self.m == 1:
            raise Unsupported(f"an Mmad of one row, for which the cube reads A as a flat vector ({self.location})")
        size = self.places[1].element_bytes
        return Multiply(CUBE, round_up(self.m, 16), round_up(self.n, 16), round_up(self.k, BLOCK_BYTES // size), size)

    @property
    def reads_destination(self) -> bool:
        """Whether it adds to what L0C holds, and does not start from zero or the bias."""
        return not self.cmatrix_init_val and not self.has_bias

    @cached_property
    def works(self) -> tuple[Work, ...]:
        first = self.unit_flag > 0 and not self.reads_destination
        return *[UNITS_FILLING] * (self.unit_flag == 3), self.work, *[UNITS_DRAINED] * first

    def execute(self, core: Core, *addresses: int) -> None:
        down, across = ceil_div(self.m, 16), ceil_div(self.n, 16)
        groups = ceil_div(self.k * self.places[1].element_bytes, BLOCK_BYTES)
        # Each operand as [rows of fractals, rows in a fractal, data blocks along K].
        a_strides = (16, 1, down * 16) if core.kind.l0a_by_columns else (groups * 16, 1, 16)
        a = core.read(self, 1, addresses, (down, 16, groups), a_strides)
        b = core.read(self, 2, addresses, (across, 16, groups), (16, 1, across * 16))
        bias = core.values(self, 3, addresses, across * 2) if self.has_bias else None
        data = core.write(self, addresses, (across * down * 32,), (1,), {FIXPIPE} if self.unit_flag else ())
        if (self.m // 16) * (self.n // 16) >= core.kind.small_mmad_fractals:  # it finishes before the next one starts
            core.hazards.barrier([CUBE])
        if self.unit_flag:
            fractals = (1 << across * down) - 1 << addresses[0] // SUM_FRACTAL_BYTES
            core.hazards.use_units(CUBE, fractals, self.unit_flag, self.location)
        if not core.computes:
            return
        product = exact_product(self._matrix(1, a), self._matrix(2, b))
        sums = data.reshape(across, down * 16, -1).view(product.dtype)
        product = product.view("V64").T.copy().view(product.dtype).reshape(sums.shape)  # by fractals, as in L0C
        start = 0 if self.cmatrix_init_val else sums if bias is None else bias.reshape(across, 1, 16)
        np.add(product, start, out=sums, casting="unsafe")

    def _matrix(self, operand: int, blocks: np.ndarray) -> np.ndarray:
        values = blocks.view(BLOCK).copy().view(NUMPY_DTYPES[self.places[operand].dtype])
        return values.reshape(16 * len(blocks), -1)[:, : self.k]


class Fixpipe(Instruction):
    """L0C to row-major GM, with the scale in L1 as a third tensor."""

    ir_names: ClassVar[tuple[str, ...]] = ("ascendc.fixpipe", "ascendc.fixpipe_with_workspace", FIXPIPE_BF16)
    routes: ClassVar = {("GM", "L0C"), ("GM", "L0C", "L1")}
    n_size: int = within(1, 4095)
    m_size: int = within(1, 8192)
    src_stride: int = within(0, UINT16)
    dst_stride: int = within(1, UINT32)
    relu_en: int = within(0, 1)
    quant_pre: int = within(0, 31)
    deq_scalar: int = only(0)
    nd_num: int = only(1)
    src_nd_stride: int = within(0, UINT16)
    dst_nd_stride: int = within(0, UINT16)
    unit_flag: int = within(0, 3)
    is_channel_split: int = only(0)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        if op.spelling == FIXPIPE_BF16:
            out, sums, parameters = operands
            return Arguments([out.as_type("bf16"), sums], parameters)
        row_major = operands[-1] == ["1"] and "fixpipe_params_c310" not in op.text
        return Arguments(operands[:-2], operands[-2], only_if=_has_elements(op, operands)) if row_major else None

    def stored_tile(self, address: int) -> Tile:
        return Tile(address // self.places[0].element_bytes, self.m_size, self.n_size, self.dst_stride)

    def describe(self) -> Work:
        size = self.places[0].element_bytes
        return self.transfer(FIXPIPE, self.m_size, self.n_size * size, self.dst_stride * size, converts=True)

    @cached_property
    def works(self) -> tuple[Work, ...]:
        return (UNITS_FILLED, self.work, UNITS_DRAINING) if self.unit_flag else (self.work,)

    def execute(self, core: Core, *addresses: int) -> None:
        out, sums = self.places[:2]
        scaled = self.quant_pre == QUANT_MODES["VDEQF16"]
        if self.quant_pre not in QUANT_MODES.values():
            raise Unsupported(f"Fixpipe's mode {self.quant_pre} ({self.location})")
        if CONVERSIONS.get(sums.dtype, {}).get(out.dtype) != self.quant_pre or scaled != (len(self.places) == 3):
            raise Fault(self.location, f"Fixpipe's mode {self.quant_pre} does not turn {sums.dtype} into {out.dtype}")
        groups = ceil_div(self.n_size, 16)
        ordered = {CUBE} if self.unit_flag else set()
        data = core.read(self, 1, addresses, (self.m_size, groups, 2), (2, self.src_stride * 2, 1), ordered)
        column = (1 << ceil_div(self.m_size, 16)) - 1  # a bit for each of its fractals
        for group in range(groups) if self.unit_flag else ():
            first = addresses[1] // SUM_FRACTAL_BYTES + group * self.src_stride // 16
            core.hazards.use_units(FIXPIPE, column << first, self.unit_flag, self.location)
        values = data.view(BLOCK).copy().reshape(self.m_size, -1).view(NUMPY_DTYPES[sums.dtype])[:, : self.n_size]
        if self.relu_en:
            values = np.maximum(values, 0)
        if scaled:
            values = dequantise(values, core.values(self, 2, addresses, ceil_div(self.n_size, 4))[: self.n_size])
        self.deliver(core, addresses, values)

    def deliver(self, core: Core, addresses: tuple[int, ...], values: np.ndarray) -> None:
        core.store(self.location, self.places[0], addresses[0], self.dst_stride, values)


class FixpipeOnChip(Fixpipe):
    """The 950's Fixpipe into L1, or into the UB of one vector core, or half into each."""

    ir_names = ("ascendc.fixpipe",)
    routes: ClassVar = {("UB", "L0C"), ("L1", "L0C")}
    writes_other_cores = True
    split: int = within(0, 2)  # not at all, by rows or by columns
    sub_block: int = within(0, 1)
    row_major: int = within(0, 1)  # or else NZ

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        if "fixpipe_params_c310" not in op.text:
            return None
        target, sums, parameters, (layout, *_) = operands
        return Arguments([target, sums], [*parameters, layout], only_if=_has_elements(op, operands))

    def describe(self) -> Move:
        return Move(FIXPIPE, self.m_size * self.n_size * self.places[0].element_bytes, self.places[0].memory)

    def deliver(self, core: Core, addresses: tuple[int, ...], values: np.ndarray) -> None:
        place = self.places[0]
        pitch, skew = divmod(self.dst_stride * place.element_bytes, BLOCK_BYTES)
        parts = np.array_split(values, 2, axis=self.split - 1) if self.split else [values]
        if skew or parts[0].shape != parts[-1].shape or parts[0].shape[1] % FRACTAL_ROWS:
            raise Unsupported(f"a Fixpipe to {place.memory} that splits a data block ({self.location})")
        for sub_block, part in enumerate(parts, start=0 if self.split else self.sub_block):
            data = np.ascontiguousarray(part, NUMPY_DTYPES[place.dtype]).view(np.uint8)
            width = FRACTAL_ROWS * place.element_bytes // BLOCK_BYTES
            counts = (len(data), 1, data.shape[1] // BLOCK_BYTES) if self.row_major else (len(data), -1, width)
            data = data.reshape(*counts, BLOCK_BYTES)
            layout = addresses, data.shape[:3], (pitch, 0, 1) if self.row_major else (width, pitch, 1)
            target = core.write(self, *layout) if place.memory == "L1" else core.write_other(sub_block, self, *layout)
            target[...] = data


def _has_elements(op: IrOp, operands: list[Any]) -> str:
    """The tile API stores an empty rectangle for a tile that lies wholly outside its tensor."""
    return "{} != 0 != {}".format(*operands[2]) if "direction" in op.text else ""


@lowers(SET_UNIT_FLAG, *SET_QUANT_MODE)
def _set_field(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    if op.spelling in SET_QUANT_MODE:
        operands[0][Fixpipe.position("quant_pre")] = str(SET_QUANT_MODE[op.spelling])
    elif "mmad_params" in op.text:
        operands[0][Mmad.position("unit_flag")] = operands[1]
    else:
        raise op.unsupported()


def exact_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b.T` in the cube's accumulator type. Floats use BLAS, and fp32 holds 1,024 products of int8 exactly."""
    if a.dtype != np.int8:
        return a.astype(np.float32) @ b.astype(np.float32).T
    sums = np.zeros((len(a), len(b)), np.int32)
    for k in range(0, a.shape[1], 1024):
        sums += (a[:, k : k + 1024].astype(np.float32) @ b[:, k : k + 1024].astype(np.float32).T).astype(np.int32)
    return sums


def dequantise(sums: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Each scale is an fp32 in the low half of a uint64, and the fixpipe ignores its last 13 bits."""
    return sums.astype(np.float32) * (scale.astype(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
