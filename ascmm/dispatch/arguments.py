"""What our calls accept, read from the table of schemes. Each error names the argument."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ascmm.dispatch.operands import Options, PackedWeight, Tensors, is_like_torch, weight_shape
from ascmm.errors import InputError
from ascmm.runtime import layouts
from ascmm.runtime.layouts import DROPPED_BITS, SMALLEST_SCALE, to_packed_scale
from ascmm.runtime.tensors import is_capturing, torch_dtype
from ascmm.schemes import SCHEMES, Scheme

LOW_HALF = 2**32 - 1
VENDOR_BITS = 0x3FF << 37  # npu_trans_quant_param sets bit 46, and keeps an offset for int8 outputs in the 9 below
LARGEST_NUMBER = 2 * 10**8  # a larger integer may have the bits of a packed scale

_PLAIN = [scheme for scheme in SCHEMES if not scheme.is_fused]
SCHEMES_OF_OP = {
    "linear": [scheme for scheme in SCHEMES if not scheme.is_exact],
    "quant_linear": [scheme for scheme in _PLAIN if scheme.is_exact],
    "grouped_linear": [scheme for scheme in _PLAIN if scheme.expert_layouts or not scheme.widens],
    "grouped_swiglu": [scheme for scheme in SCHEMES if scheme.is_fused],
    "bmm": [scheme for scheme in SCHEMES if scheme.batch_layouts],
}
# By the op, the type of x, the weight's own type if it has one, and whether there is a scale.
_SCHEMES = {
    (op, torch_dtype(scheme.x), scheme.weight * scheme.widens, bool(scheme.scales)): scheme
    for op, schemes in SCHEMES_OF_OP.items()
    for scheme in schemes
}


def check(tensors: Tensors, options: Options) -> torch.dtype:
    """Refuse tensors that do not fit each other, which a device would not notice. Returns the result's type."""
    x, weight = tensors["x"], tensors["weight"]
    if options.op == "bmm":
        check_batches(x, weight, same_type=True)
        return x.dtype
    scheme, shape = _scheme(tensors, options), weight_shape(tensors, options)
    is_grouped = options.op.startswith("grouped")
    x_fits = x.dim() == 2 if is_grouped else x.dim() > 0
    if not x_fits or len(shape) != 2 + is_grouped or x.shape[-1] != shape[-1] or 0 in shape[:-2]:
        wanted = "[M, K] and weight [E, N, K]" if is_grouped else "[..., K] and weight [N, K]"
        raise InputError(f"x is {wanted}, not {list(x.shape)} and {list(shape)}")
    if options.packing:
        _check_blocks(weight, options)
    for name, tensor in tensors.items():
        check_beside(x, name, tensor, shape[:-1] if name in ("bias", "scale", "weight_sums") else None)
    if is_grouped and ((counts := tensors["counts"]).dtype is not torch.int64 or counts.shape != shape[:1]):
        raise InputError(f"counts is int64 of [{shape[0]}], one per expert, not {counts.dtype} of {list(counts.shape)}")
    # torch_npu's grouped op wants the bias of 16-bit experts in fp32, so servers pass it so.
    bias_dtypes = torch_dtype(scheme.bias), torch_dtype(scheme.sums if is_grouped else scheme.bias)
    if "bias" in tensors and tensors["bias"].dtype not in bias_dtypes:
        raise InputError(f"bias is {scheme.bias} with x of {scheme.x}, not {tensors['bias'].dtype}")
    _check_scales(x, tensors.get("scale"), tensors.get("token_scale"))
    if scheme.is_fused:
        _check_swiglu(tensors, shape[1], options.limit)
    return output_dtype(tensors, options)


def output_dtype(tensors: Tensors, options: Options) -> torch.dtype:
    if is_like_torch(options):  # as in torch, whatever the type
        return tensors["x"].dtype
    scheme = _scheme(tensors, options)
    allowed = [torch_dtype(name) for name in scheme.outputs]
    if options.out_dtype is not None and options.out_dtype not in allowed:
        given = f"x of {scheme.x} and {'a' if scheme.scales else 'no'} scale"
        raise InputError(f"with {given}, out_dtype is {' or '.join(map(str, allowed))}, not {options.out_dtype!r}")
    return options.out_dtype or allowed[0]


def _scheme(tensors: Tensors, options: Options) -> Scheme:
    dtype, weight_dtype, is_scaled = tensors["x"].dtype, layouts.weight_dtype_of(options.packing), "scale" in tensors
    if tensors["weight"].dtype is dtype:
        if (options.op, dtype, weight_dtype, is_scaled) in _SCHEMES:
            return _SCHEMES[options.op, dtype, weight_dtype, is_scaled]
        if other := _SCHEMES.get((options.op, dtype, weight_dtype, not is_scaled)):
            raise InputError(f"{other.name} {'needs a' if other.scales else 'takes no'} scale")
    names = ", ".join(dict.fromkeys(scheme.x for scheme in SCHEMES_OF_OP[options.op]))
    given = f"{dtype} and {weight_dtype or tensors['weight'].dtype}"
    raise InputError(f"in {options.op}, x and weight have the same type, one of {names}; not {given}")


def _check_blocks(blocks: Tensor, options: Options) -> None:
    """Anyone may call an op, and a kernel would read past any other tensor."""
    packing, shape = options.packing, options.packed_shape
    is_known = packing in layouts.LAYOUT_OF_PACKING and len(shape) > 1 and blocks.is_contiguous()
    if not is_known or blocks.shape != layouts.blocks_shape(shape, blocks.element_size(), packing):
        raise InputError(f"weight is the contiguous {packing} form of {list(shape)}, not {list(blocks.shape)}")


def _check_swiglu(tensors: Tensors, n: int, limit: float | None) -> None:
    if n % 2 or not n:
        raise InputError(f"weight is [E, 2I, K], with the gate's rows before those of up; {n} is not 2I")
    if "token_scale" not in tensors or "bias" in tensors:
        raise InputError("grouped_swiglu needs a token_scale, and takes no bias")
    if limit is not None and not limit > 0:
        raise InputError(f"limit is above 0, or None; not {limit}")


def check_batches(a: Tensor, b: Tensor, same_type: bool) -> None:
    if a.dim() != 3 or b.dim() != 3 or a.shape[0] != b.shape[0] or a.shape[2] != b.shape[1]:
        raise InputError(f"a is [B, M, K] and b [B, K, N], not {list(a.shape)} and {list(b.shape)}")
    if a.device != b.device:
        raise InputError(f"a is on {a.device} and b on {b.device}")
    if same_type and a.dtype is not b.dtype:
        raise InputError(f"a and b have the same type, not {a.dtype} and {b.dtype}")


def check_tensors(required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
    for name, value in (*required.items(), *optional.items()):
        if isinstance(value, Tensor):
            if value.is_nested or value.layout is not torch.strided:
                raise InputError(f"{name} is a dense tensor, not a nested or sparse one")
        elif (value is not None or name in required) and (name, type(value)) != ("weight", PackedWeight):
            raise InputError(f"{name} is a tensor, not {type(value).__name__}")


def check_beside(x: Tensor, name: str, tensor: Tensor, outputs: Sequence[int] | None = None) -> None:
    """Refuse a tensor that is on another device than x, or that has not one value for each of these outputs."""
    if tensor.device != x.device:
        raise InputError(f"x is on {x.device} and {name} on {tensor.device}")
    if outputs is not None and tensor.shape != outputs:
        raise InputError(f"{name} has one value per output, {list(outputs)}, not {list(tensor.shape)}")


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
    if scale.shape in ((), (1,)):
        return scale.reshape(()).expand(outputs)
    return scale[0] if scale.shape == (1, *outputs) else scale  # not [N, 1], which could be one for each row of x


def _check_scales(x: Tensor, scale: Tensor | None, token_scale: Tensor | None) -> None:
    if scale is not None and not (scale.is_floating_point() or scale.dtype is torch.int64):
        raise InputError(f"scale is floating-point or from ascmm.pack_scale, not {scale.dtype}")
    if token_scale is None:
        return
    if scale is None:
        raise InputError("token_scale needs a scale beside it")
    if not token_scale.is_floating_point():
        raise InputError(f"token_scale is floating-point, not {token_scale.dtype}")
    rows, shape = x.shape[:-1], token_scale.shape
    if shape != rows and shape != (*rows, 1) and shape != (rows.numel(),):
        raise InputError(f"token_scale has one value per row of x, {list(rows)}, not {list(shape)}")


def pack_scale(scale: Tensor) -> Tensor:
    """Scales as the device reads them: int64, with an fp32 rounded to 10 fraction bits in each low half."""
    if not isinstance(scale, Tensor) or scale.is_complex() or scale.dtype is torch.bool:
        raise InputError(f"pack_scale takes a tensor of real numbers, not {getattr(scale, 'dtype', type(scale))}")
    if torch.compiler.is_compiling() or scale.is_meta:
        return to_packed_scale(scale)
    if scale.dtype is torch.int64 and not is_capturing(scale.device) and _holds_packed(scale.cpu()):
        raise InputError("these int64 scales are packed already; if they are numbers, pass scale.float()")
    packed = to_packed_scale(scale)
    _seen_packed(packed).add(_identity(packed))
    return packed


def as_packed(scale: Tensor) -> Tensor:
    """Refuse an int64 scale that holds plain integers, which a device would read as zeros.

    Reading a device's values makes the host wait, so each tensor is read once. A capture cannot read at all. There,
    a tensor that has not been read gets a few ops that take its small integers as numbers.
    """
    if scale.is_meta or (not scale.is_cpu and _identity(scale) in _seen_packed(scale)):
        return scale
    if is_capturing(scale.device):
        return torch.where(scale.abs() <= LARGEST_NUMBER, scale.float().view(torch.int32).long(), scale)
    values = scale.cpu()
    if len(numbers := values[~_is_packed(values)]):
        hint = "for a number, pass scale.float()"
        raise InputError(f"an int64 scale holds packed scales, and {numbers[0].item()} is not one; {hint}")
    if not scale.is_cpu:
        _seen_packed(scale).add(_identity(scale))
    return scale


def _seen_packed(scale: Tensor) -> set[tuple[int, ...]]:
    return vars(scale.untyped_storage()).setdefault("ascmm_packed", set())


def _identity(scale: Tensor) -> tuple[int, ...]:
    """Which part of its storage a tensor is, and how often torch has seen that change."""
    return int(scale.storage_offset()), scale.numel(), 0 if scale.is_inference() else scale._version


def _holds_packed(scale: Tensor) -> bool:
    return bool((_is_packed(scale) & (scale != 0)).any())


def _is_packed(scale: Tensor) -> Tensor:
    """Which int64 values are packed scales: ours, torch_npu's, or an fp32's bits as checkpoints store them."""
    low = scale.int()
    size = low.view(torch.float32).abs()
    is_ordinary = (size >= SMALLEST_SCALE) & size.isfinite()
    is_special = (size == 0) | (~size.isfinite() & (scale % (1 << DROPPED_BITS) == 0))
    high = scale & ~LOW_HALF
    is_vendors = ((high & ~VENDOR_BITS) == 0) & (high > VENDOR_BITS // 2)
    return is_vendors | ((high == 0) & (is_ordinary | is_special)) | ((scale == low) & is_ordinary)
