"""`ascmm.quant_linear`: int8 inputs and weights (W8A8)."""

from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from ascmm.dispatch.active import TableLike
from ascmm.dispatch.blocks import check_blocks, from_blocks
from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.linear import graph_key, is_watched, run_linear
from ascmm.dispatch.packing import PackedWeight
from ascmm.errors import InputError

DROPPED_BITS = 13  # the device reads only the high 19 bits of an fp32 scale
LOW_HALF = 2**32 - 1
VENDOR_BITS = 0x3FF << 37  # npu_trans_quant_param sets bit 46, and keeps an offset for int8 outputs in the 9 below
SMALLEST_SCALE = 2.0**-100  # a smaller one makes any sum 0 in fp16, and has the bits of an integer below 2 * 10^8
EXACT_DEPTH = 1024  # so many int8 products add up to at most 2^24, which fp32 holds exactly


def quant_linear(
    x: Tensor, weight: Tensor, scale: Tensor | float | None = None, bias: Tensor | None = None, table: TableLike = None
) -> Tensor:
    """`x @ weight.T + bias` of int8 operands, in int32; with `scale`, that times `scale[n]`, in fp16.

    `scale` is one number or N, or from `ascmm.pack_scale`, which saves converting it on every call. An int32
    `bias` is added before the scale, and a floating-point one after it.
    """
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor))):
        raise InputError(f"x, weight and bias are tensors, not {[type(each).__name__ for each in (x, weight, bias)]}")
    if scale is not None:
        scale = _scale_per_output(scale, x.device, len(weight) if weight.dim() else 1)
        if bias is not None and bias.is_floating_point() and bias.shape == scale.shape:
            return quant_linear(x, weight, scale, None, table).add_(bias)
    _check(x, weight, scale, bias, weight.shape)
    if torch.compiler.is_compiling() or is_watched(x, weight, scale, bias) or isinstance(x, PackedWeight):
        return torch.ops.ascmm.quant_linear(x, weight, scale, bias, graph_key(table))
    if not isinstance(weight, PackedWeight):
        return _quant_linear(x, weight, scale, bias, table, 0)
    if weight.is_whole:
        return _quant_linear(x, weight.blocks, scale, bias, table, weight.extent[0])
    return _quant_linear(x, weight.unpack(), scale, bias, table, 0)


def pack_scale(scale: Tensor) -> Tensor:
    """Scales as the device reads them: int64, with an fp32 rounded to 10 fraction bits in each low half."""
    if not isinstance(scale, Tensor) or scale.is_complex() or scale.dtype is torch.bool:
        raise InputError(f"pack_scale takes a tensor of real numbers, not {getattr(scale, 'dtype', type(scale))}")
    if scale.dtype is torch.int64 and _can_read(scale) and (_is_packed(scale) & (scale != 0)).any():
        raise InputError("these int64 scales are packed already; if they are numbers, pass scale.float()")
    values = scale.detach().float()
    bits = values.masked_fill(values.abs() < SMALLEST_SCALE, 0).contiguous().view(torch.int32).long()
    return (bits + (1 << DROPPED_BITS - 1)) & (2**32 - (1 << DROPPED_BITS))


def _can_read(scale: Tensor) -> bool:
    """Reading a device's values makes the host wait. That is worth it for a lone number, the likeliest mistake."""
    return not torch.compiler.is_compiling() and not scale.is_meta and (scale.is_cpu or scale.dim() == 0)


def _is_packed(scale: Tensor) -> Tensor:
    """Which int64 values are packed scales: ours, torch_npu's, or an fp32's bits as checkpoints store them."""
    low = scale.int()
    size = low.view(torch.float32).abs()
    is_ordinary = (size >= SMALLEST_SCALE) & size.isfinite()
    is_special = (size == 0) | (~size.isfinite() & (scale % (1 << DROPPED_BITS) == 0))
    high = scale & ~LOW_HALF
    is_vendors = ((high & ~VENDOR_BITS) == 0) & (high > VENDOR_BITS // 2)
    return is_vendors | ((high == 0) & (is_ordinary | is_special)) | ((scale == low) & is_ordinary)


def _check_packed(scale: Tensor) -> None:
    if not (packed := _is_packed(scale)).all():
        value = scale.flatten()[~packed.flatten()][0].item()
        raise InputError(
            f"an int64 scale holds packed scales, and {value} is not one; for a number, pass scale.float()"
        )


def _scale_per_output(scale: Tensor | float, device: torch.device, n: int) -> Tensor:
    if isinstance(scale, bool) or not isinstance(scale, (Tensor, Real)):
        raise InputError(f"scale is a number or a tensor, not {type(scale).__name__}")
    if isinstance(scale, Tensor) and scale.dtype is torch.int64 and not scale.is_cpu and _can_read(scale):
        _check_packed(scale.cpu())  # those on the CPU are checked where they are used, in graphs too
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
    if scale is not None and scale.is_cpu:
        _check_packed(scale)
    if not x.numel() or not weight.numel():
        count_fallback("empty")
    elif (y := run_linear(table, x, weight, bias, scale, packed_n)) is not None:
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
    if packed_n:
        check_blocks(weight, packed_n, x)
    _check(x, weight, scale, bias, (packed_n, x.shape[-1]) if packed_n else weight.shape)
    return _quant_linear(x, weight, scale, bias, table, packed_n)


@_op.register_fake
def _fake(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, table: str, *, packed_n: int = 0
) -> Tensor:
    dtype = torch.int32 if scale is None else torch.float16
    return x.new_empty(*x.shape[:-1], packed_n or weight.shape[0], dtype=dtype)
