"""`ascmm.quant_linear`: int8 inputs and weights (W8A8)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascmm.dispatch.active import TableLike, find, key_of
from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.linear import is_watched
from ascmm.dispatch.packing import PackedWeight, from_blocks
from ascmm.dispatch.routing import run_kernel
from ascmm.errors import InputError

DROPPED_BITS = 13  # the device reads only the high 19 bits of an fp32 scale
EXACT_DEPTH = 1024  # so many int8 products add up to at most 2^24, which fp32 holds exactly


def quant_linear(
    x: Tensor, weight: Tensor, scale: Tensor | float | None = None, bias: Tensor | None = None, table: TableLike = None
) -> Tensor:
    """`x @ weight.T + bias` of int8 operands, in int32; with `scale`, that times `scale[n]`, in fp16.

    `scale` is one number or N, or from `ascmm.pack_scale`, which saves converting it on every call. An int32
    `bias` is added before the scale, and a floating-point one after it.
    """
    if scale is not None:
        scale = _scale_per_output(scale, x.device, len(weight))
        if bias is not None and bias.is_floating_point() and bias.shape == scale.shape:
            return quant_linear(x, weight, scale, None, table).add_(bias)
    _check(x, weight, scale, bias, weight.shape)
    if torch.compiler.is_compiling() or is_watched(x, weight, scale, bias):
        return torch.ops.ascmm.quant_linear(x, weight, scale, bias, key_of(table))
    if not isinstance(weight, PackedWeight):
        return _quant_linear(x, weight, scale, bias, table, 0)
    if weight.is_whole:
        return _quant_linear(x, weight.blocks, scale, bias, table, weight.extent[0])
    return _quant_linear(x, weight.unpack(), scale, bias, table, 0)


def pack_scale(scale: Tensor) -> Tensor:
    """Scales as the device reads them: int64, with an fp32 rounded to 10 fraction bits in each low half."""
    bits = scale.detach().float().contiguous().view(torch.int32).long()
    return (bits + (1 << DROPPED_BITS - 1)) & (2**32 - (1 << DROPPED_BITS))


def _scale_per_output(scale: Tensor | float, device: torch.device, n: int) -> Tensor:
    if not isinstance(scale, Tensor):
        scale = torch.full([n], scale, dtype=torch.float32, device=device)
    elif scale.shape in ((), (1,), (1, n)):  # not [N, 1], which could be one for each row of x
        scale = scale.flatten().expand(n)
    return pack_scale(scale) if scale.is_floating_point() else scale


def _check(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> None:
    if x.dtype is not torch.int8 or weight.dtype is not torch.int8:
        raise InputError(f"quant_linear takes int8 x and weight, not {x.dtype} and {weight.dtype}")
    if len(shape) != 2 or x.dim() == 0 or x.shape[-1] != shape[1]:
        raise InputError(f"x is [..., K] and weight [N, K], not {list(x.shape)} and {list(shape)}")
    if bias is not None and bias.dtype is not torch.int32:
        raise InputError(f"bias is int32, or floating-point of [N] beside a scale, not {bias.dtype}")
    if scale is not None and scale.dtype is not torch.int64:
        raise InputError(f"scale is floating-point or from ascmm.pack_scale, not {scale.dtype}")
    for name, tensor in (("weight", weight), ("scale", scale), ("bias", bias)):
        if tensor is not None and tensor.device != x.device:
            raise InputError(f"x is on {x.device} and {name} on {tensor.device}")
        if tensor is not None and name != "weight" and tensor.shape != shape[:1]:
            raise InputError(f"{name} has one value per output, [{shape[0]}], not {list(tensor.shape)}")


def _quant_linear(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, table: TableLike, packed_n: int
) -> Tensor:
    if not x.numel() or not weight.numel():
        count_fallback("empty")
    elif (y := run_kernel(find(table), x, weight, bias, scale, packed_n)) is not None:
        return y
    return _with_torch(x, from_blocks(weight, packed_n, x.shape[-1]) if packed_n else weight, scale, bias)


def _with_torch(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """The same numbers on any device. Few have an integer matmul, so the sums are taken in exact pieces."""
    sums = x.new_zeros(*x.shape[:-1], len(weight), dtype=torch.int32)
    with torch.autocast(x.device.type if not x.is_meta else "cpu", enabled=False):
        for rows, columns in zip(x.split(EXACT_DEPTH, -1), weight.split(EXACT_DEPTH, -1), strict=True):
            sums += (rows.float() @ columns.float().t()).int()
    if bias is not None:
        sums += bias
    if scale is None:
        return sums
    return (sums * (scale >> DROPPED_BITS << DROPPED_BITS).int().view(torch.float32)).half()


@torch.library.custom_op("ascmm::quant_linear", mutates_args=())
def _op(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, table: str, *, packed_n: int = 0
) -> Tensor:
    _check(x, weight, scale, bias, (packed_n, x.shape[-1]) if packed_n else weight.shape)
    return _quant_linear(x, weight, scale, bias, table, packed_n)


@_op.register_fake
def _fake(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, table: str, *, packed_n: int = 0
) -> Tensor:
    dtype = torch.int32 if scale is None else torch.float16
    return x.new_empty(*x.shape[:-1], packed_n or weight.shape[0], dtype=dtype)
