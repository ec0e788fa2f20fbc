"""The cube core's instructions, in terms of matrices. Sizes are in elements.

In L1 a matrix is in NZ form: column groups of 32 bytes, each `pitch` rows long. A fractal is 16 rows of a group.
"""

from dataclasses import dataclass

import asc
from asc import ConstExpr, GlobalTensor, LocalTensor

from ascmm.hardware import BLOCK_BYTES, FRACTAL_BYTES
from ascmm.records import DTYPE_BYTES
from ascmm.runtime.frontend import ASC_DTYPES

LARGEST_STRIDE = 65535  # copy strides are uint16, and PyAsc wraps a larger one without a word

# What PyAsc 1.1.1 cannot express: bf16, unit flags, and quantisation modes past F322F16, whose numbers it has wrong.
SET_UNIT_FLAG = "$0.unitFlag = $1"
SET_QUANT_MODE = "$0.quantPre = QuantMode_t::"
MMAD_BF16 = "AscendC::Mmad($0, $1.ReinterpretCast<bfloat16_t>(), $2.ReinterpretCast<bfloat16_t>(), $3)"
FILL_BF16_ONES = "AscendC::InitConstValue($0, AscendC::InitConstValueParams<half>(1, $1, 0, (half)1.875))"
FIXPIPE_BF16 = (
    "{ AscendC::GlobalTensor<bfloat16_t> out; out.SetGlobalBuffer((__gm__ bfloat16_t*)$0.GetPhyAddr()); "
    "AscendC::Fixpipe(out, $1, $2); }"
)

# With unit flags, the cube and the fixpipe pass L0C to each other in small pieces, and need no events for it.
KEEP_UNITS, PASS_UNITS = 2, 3


@dataclass(frozen=True)
class Form:
    """All that is fixed when a kernel is compiled. One binary serves every shape and tiling of a form."""

    dtype: str
    out_dtype: str
    layout: str
    bias: bool
    atomic: bool = False
    unit_flag: bool = False
    x_layout: str = "mk"
    deep_x: bool = False  # a panel of x spans several of the weight, and the tiling has `x_tile_k`

    @property
    def element(self) -> asc.DataType:
        return ASC_DTYPES[self.dtype]

    @property
    def sum(self) -> asc.DataType:
        return asc.int32 if self.dtype == "int8" else asc.float32

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def group(self) -> int:
        """The columns of one column group."""
        return BLOCK_BYTES // self.element_bytes

    @property
    def fractal(self) -> int:
        return FRACTAL_BYTES // self.element_bytes

    @property
    def weight_along_k(self) -> bool:
        """Whether the weight's rows run along K, as the cube wants them."""
        return self.layout in ("nk", "nz")

    @property
    def bias_in_table(self) -> bool:
        return self.bias and self.dtype != "bf16"

    @property
    def sums_start_empty(self) -> bool:
        return self.bias_in_table or not self.bias

    @property
    def sums_need_events(self) -> bool:
        return not self.unit_flag

    @property
    def scaled(self) -> bool:
        return self.dtype == "int8" and self.out_dtype == "fp16"


def global_tensor(pointer: asc.GlobalAddress) -> GlobalTensor:
    tensor = GlobalTensor()
    tensor.set_global_buffer(pointer)
    return tensor


def ceil_div(value: int, divisor: int) -> int:
    """For positive values only: a kernel's `//` truncates, as C's does."""
    return (value + divisor - 1) // divisor


def padded(size: int) -> int:
    return ceil_div(size, 16) * 16


@asc.jit
def least(first: int, second: int) -> int:
    return first if first < second else second


@asc.jit
def copy_rows(
    l1: LocalTensor, pitch: int, source: GlobalTensor, rows: int, columns: int, source_pitch: int, form: ConstExpr
) -> None:
    """Copy a row-major matrix from GM to L1."""
    if source_pitch <= LARGEST_STRIDE:
        asc.data_copy(l1, source, asc.Nd2NzParams(1, rows, columns, 0, source_pitch, pitch, 1, 0))
    else:
        for row in range(rows):
            one_row = asc.Nd2NzParams(1, 1, columns, 0, columns, pitch, 1, 0)
            asc.data_copy(l1[row * form.group], source[row * source_pitch], one_row)


@asc.jit
def copy_groups(
    l1: LocalTensor, pitch: int, source: GlobalTensor, rows: int, groups: int, source_pitch: int, form: ConstExpr
) -> None:
    """Copy a matrix that is in NZ form already from GM to L1."""
    if source_pitch - rows <= LARGEST_STRIDE:
        asc.data_copy(l1, source, asc.DataCopyParams(groups, rows, source_pitch - rows, pitch - rows))
    else:
        for group in range(groups):
            one_group = asc.DataCopyParams(1, rows, 0, 0)
            asc.data_copy(l1[group * pitch * form.group], source[group * source_pitch * form.group], one_group)


def copy_vector(l1: LocalTensor, source: GlobalTensor, length: int) -> None:
    """Copy a vector from GM to L1. A plain copy would read past a ragged end."""
    asc.data_copy(l1, source, asc.Nd2NzParams(1, 1, length, 0, length, 1, 1, 0))


def load_fractals(l0: LocalTensor, l1: LocalTensor, count: int, stride: int, transpose: bool = False) -> None:
    asc.load_data(l0, l1, asc.LoadData2DParams(0, count, stride, 0, 0, transpose, 0))


def load_squares(l0: LocalTensor, l1: LocalTensor, count: int, stride: int, step: int, apart: int) -> None:
    """Transpose squares of two fractals: 32 x 32 in int8, 16 x 16 in fp32.

    They start `stride` squares apart in L1, and `step` fractals apart in L0. The halves of each land `apart` fractals.
    """
    asc.load_data_with_transpose(l0, l1, asc.LoadData2dTransposeParams(0, count, stride, step - 1, apart - 1, 0))


def mmad_params(rows: int, columns: int, depth: int, overwrite: bool, unit_flag: int, form: Form) -> asc.MmadParams:
    # Whole fractals of rows, since a single row would switch the cube to another layout.
    params = asc.MmadParams(padded(rows), columns, depth, unit_flag=0, cmatrix_source=False, cmatrix_init_val=overwrite)
    if form.unit_flag:
        asc.inline(SET_UNIT_FLAG, (params, unit_flag))
    return params


def mmad(sums: LocalTensor, a: LocalTensor, b: LocalTensor, params: asc.MmadParams, form: Form) -> None:
    if form.dtype == "bf16":
        asc.inline(MMAD_BF16, (sums, a, b, params))
    else:
        asc.mmad(sums, a, b, params)


@asc.jit
def settle(rows: int, columns: int) -> None:
    """A small Mmad may not have written its sums when the next one reads them."""
    if ceil_div(rows, 16) * (columns // 16) < 10:
        asc.pipe_barrier(asc.PipeID.PIPE_M)


def fixpipe(
    y: GlobalTensor, sums: LocalTensor, scale: LocalTensor, rows: int, columns: int, y_pitch: int, form: Form
) -> None:
    """Write a block of sums to GM in the output's type."""
    params = asc.FixpipeParamsV220(columns, rows, padded(rows), y_pitch, unit_flag=PASS_UNITS * form.unit_flag)
    if mode := "VDEQF16" if form.scaled else {"fp16": "F322F16", "bf16": "F322BF16"}.get(form.out_dtype):
        asc.inline(SET_QUANT_MODE + mode, (params,))
    if form.scaled:
        asc.fixpipe(y, sums, scale, params)
    elif form.out_dtype == "bf16":
        asc.inline(FIXPIPE_BF16, (y, sums, params))
    else:
        asc.fixpipe(y, sums, params)
