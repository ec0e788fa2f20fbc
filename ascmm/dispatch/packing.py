"""`ascmm.pack`, `pack_int4` and `pack_scale`: weights and scales in the forms that a device reads."""

from math import prod

import torch
from torch import Tensor

from ascmm.errors import InputError
from ascmm.problems import Problem
from ascmm.runtime.layouts import SMALLEST_SCALE, to_packed_scale
from ascmm.runtime.operands import Weight, as_stored
from ascmm.runtime.tensors import DTYPE_NAMES, is_capturing, torch_dtype
from ascmm.schemes import DROPPED_BITS, SCHEMES, Scheme

LOW_HALF = 2**32 - 1
VENDOR_BITS = 0x3FF << 37  # npu_trans_quant_param sets bit 46, and keeps an offset for int8 outputs in the 9 below
LARGEST_NUMBER = 2 * 10**8  # a larger integer may have the bits of a packed scale


def pack(weight: Tensor, layout: str = "nz") -> Weight:
    """A copy of an [N, K] weight in the layout `nz` or `kn_nz`. A stack of experts, [E, N, K], takes `kn_nz`.

    On an NPU it is a tensor in torch_npu's FRACTAL_NZ format, if the vendor's op reads that.
    """
    if layout not in ("nz", "kn_nz"):
        raise InputError(f"layout is nz or kn_nz, not {layout!r}")
    return _pack(f"pack to {layout}", weight, layout, [scheme for scheme in SCHEMES if not scheme.widens])


def pack_int4(weight: Tensor, layout: str = "nk") -> Weight:
    """A copy of an int8 [N, K] or [E, N, K] weight of -8 to 7, with two values to a byte.

    They pair along K (`nk`) or along N (`kn`). `kn_nz` is FRACTAL_NZ of the latter, as vllm-ascend stores experts.
    """
    if layout not in ("nk", "kn", "kn_nz"):
        raise InputError(f"layout is nk, kn or kn_nz, not {layout!r}")
    return _pack("pack_int4", weight, layout, [scheme for scheme in SCHEMES if scheme.weight == "int4"])


def _pack(function: str, weight: Tensor, layout: str, schemes: list[Scheme]) -> Weight:
    """For the first of these schemes that has the weight's type."""
    by_dtype = {torch_dtype(scheme.weight): scheme for scheme in reversed(schemes) if layout in scheme.layouts}
    shapes = {2: "[N, K]"} if layout == "nz" else {2: "[N, K]", 3: "[E, N, K]"}
    wanted = f"{function} takes an {' or '.join(shapes.values())} weight"
    if not isinstance(weight, Tensor) or weight.is_nested or weight.layout is not torch.strided:
        raise InputError(f"{wanted} as a dense torch tensor")
    if weight.dim() not in shapes or weight.dtype not in by_dtype or not weight.numel():
        names = ", ".join(DTYPE_NAMES[dtype] for dtype in reversed(by_dtype))
        raise InputError(f"{wanted} of {names}, not {list(weight.shape)} of {weight.dtype}")
    scheme, (*stack, n, k) = by_dtype[weight.dtype], weight.shape
    types = {"dtype": scheme.x, "weight_dtype": scheme.weight, "token_scale": scheme.token_scale != "never"}
    return as_stored(weight, Problem(1, n, k, layout=layout, groups=prod(stack), **types))  # type: ignore[arg-type]


def pack_scale(scale: Tensor) -> Tensor:
    """Scales as the device reads them: int64, with an fp32 rounded to 10 fraction bits in each low half."""
    if not isinstance(scale, Tensor) or scale.is_complex() or scale.dtype is torch.bool:
        raise InputError(f"pack_scale takes a tensor of real numbers, not {getattr(scale, 'dtype', type(scale))}")
    if torch.compiler.is_compiling() or scale.is_meta:
        return to_packed_scale(scale)
    if (
        scale.dtype is torch.int64
        and not is_capturing(scale.device)
        and (values := scale.cpu())[_is_packed(values)].any()
    ):
        raise InputError("these int64 scales are packed already; if they are numbers, pass scale.float()")
    return _noted(to_packed_scale(scale))


def vetted(scale: Tensor) -> Tensor:
    """Refuse an int64 scale that holds plain integers, which a device would read as zeros.

    Reading a device's values makes the host wait, so each tensor is read once. A capture cannot read at all. There,
    a tensor that has not been read gets a few ops that take its small integers as numbers.
    """
    if scale.dtype is not torch.int64 or scale.is_meta or _identity(scale) in _seen_packed(scale):
        return scale
    if is_capturing(scale.device):
        return torch.where(scale.abs() <= LARGEST_NUMBER, scale.float().view(torch.int32).long(), scale)
    values = scale.cpu()
    if len(numbers := values[~_is_packed(values)]):
        hint = "for a number, pass scale.float()"
        raise InputError(f"an int64 scale holds packed scales, and {numbers[0].item()} is not one; {hint}")
    return _noted(scale)


def _noted(scale: Tensor) -> Tensor:
    if not scale.is_cpu:  # numpy can write to a CPU's tensor unseen, and reading it again costs no wait
        _seen_packed(scale).add(_identity(scale))
    return scale


def _seen_packed(scale: Tensor) -> set[tuple[int, ...]]:
    return vars(scale.untyped_storage()).setdefault("ascmm_packed", set())


def _identity(scale: Tensor) -> tuple[int, ...]:
    """Which part of its storage a tensor is, and how often torch has seen that change."""
    return int(scale.storage_offset()), scale.numel(), 0 if scale.is_inference() else scale._version


def _is_packed(scale: Tensor) -> Tensor:
    """Which int64 values are packed scales: ours, torch_npu's, or an fp32's bits as checkpoints store them."""
    low = scale.int()
    size = low.view(torch.float32).abs()
    is_ordinary = (size >= SMALLEST_SCALE) & size.isfinite()
    is_special = (size == 0) | (~size.isfinite() & (scale % (1 << DROPPED_BITS) == 0))
    high = scale & ~LOW_HALF
    is_vendors = ((high & ~VENDOR_BITS) == 0) & (high > VENDOR_BITS // 2)
    return is_vendors | ((high == 0) & (is_ordinary | is_special)) | ((scale == low) & is_ordinary)
