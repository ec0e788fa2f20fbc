"""What `quant_linear`, `grouped_linear` and `bmm` accept, above all as scales. Each error names the argument."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ascmm.errors import InputError
from ascmm.runtime.layouts import DROPPED_BITS, SMALLEST_SCALE, to_packed_scale

LOW_HALF = 2**32 - 1
VENDOR_BITS = 0x3FF << 37  # npu_trans_quant_param sets bit 46, and keeps an offset for int8 outputs in the 9 below


def check_tensors(required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
    for name, value in (*required.items(), *optional.items()):
        if not isinstance(value, Tensor):
            if value is not None or name in required:
                raise InputError(f"{name} is a tensor, not {type(value).__name__}")
        elif value.is_nested or value.layout is not torch.strided:
            raise InputError(f"{name} is a dense tensor, not a nested or sparse one")


def check_beside(x: Tensor, name: str, tensor: Tensor | None, outputs: Sequence[int] | None = None) -> None:
    """Refuse a tensor that is on another device than x, or that has not one value for each of these outputs."""
    if tensor is None:
        return
    if tensor.device != x.device:
        raise InputError(f"x is on {x.device} and {name} on {tensor.device}")
    if outputs is not None and tensor.shape != outputs:
        raise InputError(f"{name} has one value per output, {list(outputs)}, not {list(tensor.shape)}")


def output_dtype(x: Tensor, scale: Tensor | None, wanted: Any) -> torch.dtype:
    allowed: tuple[torch.dtype, ...]
    if x.dtype is not torch.int8:
        allowed, given = (x.dtype, torch.float32), f"x of {x.dtype}"
    elif scale is None:
        allowed, given = (torch.int32,), "no scale"
    else:
        allowed, given = (torch.float16, torch.bfloat16), "a scale"
    if wanted is not None and wanted not in allowed:
        raise InputError(f"with {given}, out_dtype is {' or '.join(dict.fromkeys(map(str, allowed)))}, not {wanted!r}")
    return wanted or allowed[0]


def scale_per_output(scale: Tensor | float, device: torch.device, outputs: Sequence[int]) -> Tensor:
    """A caller's scale in the shape of the outputs, [N] or [E, N], if it can be read so."""
    if not isinstance(scale, Tensor):
        if isinstance(scale, bool) or not isinstance(scale, Real):
            raise InputError(f"scale is a number or a tensor, not {type(scale).__name__}")
        return torch.full(outputs, scale, dtype=torch.float32, device=device)
    if scale.requires_grad:
        scale = scale.detach()
    if scale.shape == outputs:
        return scale
    if scale.dtype is torch.int64 and not scale.is_cpu and _can_read(scale):
        check_packed(scale.cpu())
    if scale.shape in ((), (1,)):
        return scale.reshape(()).expand(outputs)
    return scale[0] if scale.shape == (1, *outputs) else scale  # not [N, 1], which could be one for each row of x


def check_scales(x: Tensor, scale: Tensor | None, token_scale: Tensor | None, outputs: Sequence[int]) -> None:
    if scale is not None and not (scale.is_floating_point() or scale.dtype is torch.int64):
        raise InputError(f"scale is floating-point or from ascmm.pack_scale, not {scale.dtype}")
    check_beside(x, "scale", scale, outputs)
    if token_scale is None:
        return
    if scale is None:
        raise InputError("token_scale needs a scale beside it")
    if not token_scale.is_floating_point():
        raise InputError(f"token_scale is floating-point, not {token_scale.dtype}")
    rows, shape = x.shape[:-1], token_scale.shape
    if shape != rows and shape != (*rows, 1) and shape != (rows.numel(),):
        raise InputError(f"token_scale has one value per row of x, {list(rows)}, not {list(shape)}")
    check_beside(x, "token_scale", token_scale)


def one_per_row(token_scale: Tensor | None) -> Tensor | None:
    """A checked token scale as kernels read it: fp32 of [M]."""
    if token_scale is None or (token_scale.dim() == 1 and token_scale.dtype is torch.float32):
        return token_scale
    return token_scale.flatten().float()


def pack_scale(scale: Tensor) -> Tensor:
    """Scales as the device reads them: int64, with an fp32 rounded to 10 fraction bits in each low half."""
    if not isinstance(scale, Tensor) or scale.is_complex() or scale.dtype is torch.bool:
        raise InputError(f"pack_scale takes a tensor of real numbers, not {getattr(scale, 'dtype', type(scale))}")
    if scale.dtype is torch.int64 and _can_read(scale) and (_is_packed(scale) & (scale != 0)).any():
        raise InputError("these int64 scales are packed already; if they are numbers, pass scale.float()")
    return to_packed_scale(scale)


def check_packed(scale: Tensor | None) -> None:
    """Refuse an int64 scale on the CPU that holds plain integers. Called where it is used, so in graphs too."""
    if scale is not None and scale.dtype is torch.int64 and scale.is_cpu and not (packed := _is_packed(scale)).all():
        value = scale.flatten()[~packed.flatten()][0].item()
        raise InputError(
            f"an int64 scale holds packed scales, and {value} is not one; for a number, pass scale.float()"
        )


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
