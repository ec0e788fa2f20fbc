"""The cube core's instructions, in terms of matrices. Sizes are in elements.

In L1 a matrix is in NZ form: column groups of 32 bytes, each `pitch` rows long. A fractal is 16 rows of a group.
"""

import asc
from asc import GlobalTensor, LocalTensor

from ascmm.kernels.arguments import Args, ceil_div, padded
from ascmm.kernels.buffers import l1_scale
from ascmm.runtime.frontend import inlined

LARGEST_STRIDE = 65535  # copy strides are uint16, and PyAsc wraps a larger one without a word
BF16_ONE_AS_FP16 = 1.875  # both have the bits 0x3F80

# What PyAsc 1.1.1 cannot express: bf16, unit flags, and quantisation modes past F322F16, whose numbers it has wrong.
SET_UNIT_FLAG = "$0.unitFlag = $1"
SET_QUANT_MODE = "$0.quantPre = QuantMode_t::"
MMAD_BF16 = "AscendC::Mmad($0, $1.ReinterpretCast<bfloat16_t>(), $2.ReinterpretCast<bfloat16_t>(), $3)"
FILL_BF16_ONES = f"AscendC::InitConstValue($0, AscendC::InitConstValueParams<half>(1, $1, 0, (half){BF16_ONE_AS_FP16}))"
FIXPIPE_BF16 = (
    "{ AscendC::GlobalTensor<bfloat16_t> out; out.SetGlobalBuffer((__gm__ bfloat16_t*)$0.GetPhyAddr()); "
    "AscendC::Fixpipe(out, $1, $2); }"
)

# With unit flags, the cube and the fixpipe pass L0C to each other in small pieces, and need no events for it.
KEEP_UNITS, PASS_UNITS = 2, 3


@inlined
def copy_rows(l1: LocalTensor, pitch: int, gm: GlobalTensor, rows: int, columns: int, gm_pitch: int, c0: int) -> None:
    """Copy a row-major matrix from GM to L1."""
    if gm_pitch <= LARGEST_STRIDE:
        asc.data_copy(l1, gm, asc.Nd2NzParams(1, rows, columns, 0, gm_pitch, pitch, 1, 0))
    else:
        for row in range(rows):
            asc.data_copy(l1[row * c0], gm[row * gm_pitch], asc.Nd2NzParams(1, 1, columns, 0, columns, pitch, 1, 0))


@inlined
def copy_groups(l1: LocalTensor, pitch: int, gm: GlobalTensor, rows: int, groups: int, gm_pitch: int, c0: int) -> None:
    """Copy a matrix that is in NZ form already from GM to L1."""
    if gm_pitch - rows <= LARGEST_STRIDE:
        asc.data_copy(l1, gm, asc.DataCopyParams(groups, rows, gm_pitch - rows, pitch - rows))
    else:
        for group in range(groups):
            asc.data_copy(l1[group * pitch * c0], gm[group * gm_pitch * c0], asc.DataCopyParams(1, rows, 0, 0))


def copy_vector(l1: LocalTensor, gm: GlobalTensor, length: int) -> None:
    """Copy a vector from GM to L1. A plain copy would read past a ragged end."""
    asc.data_copy(l1, gm, asc.Nd2NzParams(1, 1, length, 0, length, 1, 1, 0))


def load_fractals(l0: LocalTensor, l1: LocalTensor, count: int, stride: int, *, transpose: bool = False) -> None:
    asc.load_data(l0, l1, asc.LoadData2DParams(0, count, stride, 0, 0, transpose, 0))


def load_squares(l0: LocalTensor, l1: LocalTensor, count: int, *, stride: int, step: int, apart: int) -> None:
    """Transpose squares of two fractals: 32 x 32 in int8, 16 x 16 in fp32.

    They start `stride` squares apart in L1, and `step` fractals apart in L0. The halves of each land `apart` fractals.
    """
    asc.load_data_with_transpose(l0, l1, asc.LoadData2dTransposeParams(0, count, stride, step - 1, apart - 1, 0))


@inlined
def mmad_params(args: Args, rows: int, columns: int, depth: int, overwrite: bool, last: bool) -> asc.MmadParams:
    # Whole fractals of rows, since a single row would switch the cube to another layout.
    params = asc.MmadParams(padded(rows), columns, depth, unit_flag=0, cmatrix_source=False, cmatrix_init_val=overwrite)
    if args.options.unit_flag:
        asc.inline(SET_UNIT_FLAG, (params, PASS_UNITS if last else KEEP_UNITS))
    return params


def mmad(args: Args, l0_c: LocalTensor, l0_a: LocalTensor, l0_b: LocalTensor, params: asc.MmadParams) -> None:
    if args.options.scheme.x == "bf16":
        asc.inline(MMAD_BF16, (l0_c, l0_a, l0_b, params))
    else:
        asc.mmad(l0_c, l0_a, l0_b, params)


@inlined
def wait_for_small_mmad(rows: int, columns: int) -> None:
    """An Mmad of fewer than ten fractals may not have written its sums when the next one reads them."""
    if ceil_div(rows, 16) * (columns // 16) < 10:
        asc.pipe_barrier(asc.PipeID.PIPE_M)


def fixpipe(args: Args, y: GlobalTensor, l0_c: LocalTensor, rows: int, columns: int, pitch: int) -> None:
    """Write a block of sums to GM, in the type of `y`."""
    params = asc.FixpipeParamsV220(columns, rows, padded(rows), pitch, unit_flag=PASS_UNITS * args.options.unit_flag)
    if args.options.fixpipe_scales:
        asc.inline(SET_QUANT_MODE + "VDEQF16", (params,))
        asc.fixpipe(y, l0_c, l1_scale(args), params)
    elif y.dtype == l0_c.dtype:
        asc.fixpipe(y, l0_c, params)
    elif args.options.out_dtype == "bf16":
        asc.inline(SET_QUANT_MODE + "F322BF16", (params,))
        asc.inline(FIXPIPE_BF16, (y, l0_c, params))
    else:
        asc.inline(SET_QUANT_MODE + "F322F16", (params,))
        asc.fixpipe(y, l0_c, params)
