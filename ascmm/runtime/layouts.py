"""How weights and scales lie in memory for a kernel, and the way there and back in torch.

A weight is [N, K], or [E, N, K] for a stack of experts. Its packed form is called its blocks, and a packing is one of:

    nz          [ceil(K / C0), N rounded up to 16, C0], where C0 is 32 bytes of elements: FRACTAL_NZ of [N, K]
    kn_nz       the same of [K, N]
    int4_nk     [N, ceil(K / 2)] bytes, with the even value of a pair in the low half
    int4_kn     the same of [K, N]
    int4_kn_nz  FRACTAL_NZ of those bytes. An int4_kn tensor that torch_npu has cast to NZ lies so too

Padding is zeros.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ascmm.errors import InputError
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS
from ascmm.problems import Problem
from ascmm.schemes import DROPPED_BITS

LAYOUT_OF_PACKING = {"nz": "nz", "kn_nz": "kn_nz", "int4_nk": "nk", "int4_kn": "kn", "int4_kn_nz": "kn_nz"}
INT4 = {"int4_nk", "int4_kn", "int4_kn_nz"}
TRANSPOSED = {"kn_nz", "int4_kn", "int4_kn_nz"}
BLOCKED = {"nz", "kn_nz", "int4_kn_nz"}

ND, FRACTAL_NZ = 2, 29  # torch_npu's numbers for these formats
ROW_MAJOR_FORMATS = {0, 1, 2, 30}  # its NCHW, NHWC, ND and NCDHW; the others only look contiguous

SMALLEST_SCALE = 2.0**-100  # a smaller one makes any sum 0 in fp16, and has the bits of an integer below 2 * 10^8


def packing_of(problem: Problem) -> str:
    """A weight that is a plain tensor has none."""
    packing = f"{problem.weight_dtype}_{problem.layout}"
    return packing if packing in INT4 else problem.layout if problem.layout in BLOCKED else ""


def to_blocks(weight: Tensor, packing: str = "nz") -> Tensor:
    lines = weight.mT if packing in TRANSPOSED else weight
    lines = _to_nibbles(lines) if packing in INT4 else lines
    if packing not in BLOCKED:
        return lines
    c0 = BLOCK_BYTES // weight.element_size()
    padding = 0, -lines.shape[-1] % c0, 0, -lines.shape[-2] % FRACTAL_ROWS
    padded = pad(lines, padding) if any(padding) else lines
    return padded.unflatten(-1, (-1, c0)).transpose(-3, -2).clone(memory_format=torch.contiguous_format)


def from_blocks(blocks: Tensor, n: int, k: int, packing: str = "nz") -> Tensor:
    lines = blocks.transpose(-3, -2).flatten(-2) if packing in BLOCKED else blocks
    if packing in INT4:
        lines = torch.stack([lines << 4 >> 4, lines >> 4], -1).flatten(-2)  # a right shift extends the sign
    padded = lines.mT if packing in TRANSPOSED else lines
    return padded[..., :n, :k].clone(memory_format=torch.contiguous_format)


def _to_nibbles(lines: Tensor) -> Tensor:
    if not lines.is_meta and not (-8 <= (least := int(lines.min())) <= (most := int(lines.max())) <= 7):
        raise InputError(f"an int4 weight has values from -8 to 7, not {least if least < -8 else most}")
    even = pad(lines, (0, lines.shape[-1] % 2))
    return ((even[..., ::2] & 15) + even[..., 1::2] * 16).contiguous()


def to_packed_scale(scale: Tensor) -> Tensor:
    """int64, with an fp32 rounded to 10 fraction bits in each low half."""
    values = scale.detach().float()
    bits = values.masked_fill(values.abs() < SMALLEST_SCALE, 0).contiguous().view(torch.int32).long()
    return (bits + (1 << DROPPED_BITS - 1)) & (2**32 - (1 << DROPPED_BITS))


def scale_as(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous scales of this type, where int64 means packed. Those that are so already cost no work."""
    if scale.dtype is dtype:
        return scale.contiguous()
    if dtype is torch.int64:
        return to_packed_scale(scale)
    if scale.dtype is torch.int64:
        scale = (scale & -(1 << DROPPED_BITS)).int().view(torch.float32)
    return scale.to(dtype).contiguous()
