"""What our calls accept, read from the table of schemes. Each error names the argument."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ascmm.dispatch.calls import Options, Tensors, inputs_of
from ascmm.errors import InputError
from ascmm.operations.matmul import stored_shape
from ascmm.runtime import layouts
from ascmm.runtime.operands import MatmulInputs, PackedWeight
from ascmm.runtime.tensors import torch_dtype
from ascmm.schemes import SCHEMES, Scheme


def check(tensors: Tensors, options: Options) -> MatmulInputs:
    """Refuse tensors that do not fit each other, which a device would not notice."""
    x, op = tensors["x"], options.op
    if op == "bmm":
        check_batches(x, tensors["weight"], same_type=True)
    inputs = inputs_of(tensors, options)
    scheme, shape, is_grouped = _scheme(op, inputs), inputs.weight.shape, op.startswith("grouped")
    x_fits = x.dim() == 2 if is_grouped else x.dim() > 0
    if op != "bmm" and (not x_fits or len(shape) != 2 + is_grouped or x.shape[-1] != shape[-1] or 0 in shape[:-2]):
        wanted = "[M, K] and weight [E, N, K]" if is_grouped else "[..., K] and weight [N, K]"
        raise InputError(f"x is {wanted}, not {list(x.shape)} and {list(shape)}")
    if isinstance(inputs.weight, PackedWeight):
        _check_blocks(inputs.weight, scheme.weight)
    for name, tensor in tensors.items():
        check_beside(x, name, tensor, shape[:-1] if name in ("bias", "scale", "weight_sums") else None)
    if is_grouped and ((counts := tensors["counts"]).dtype is not torch.int64 or counts.shape != shape[:1]):
        raise InputError(f"counts is int64 of [{shape[0]}], one per expert, not {counts.dtype} of {list(counts.shape)}")
    if inputs.bias is not None:
        # torch_npu's grouped op wants the bias of 16-bit experts in fp32, so servers pass it so.
        if inputs.bias.dtype not in (torch_dtype(scheme.bias), torch_dtype(scheme.sums if is_grouped else scheme.bias)):
            raise InputError(f"bias is {scheme.bias} with x of {scheme.x}, not {inputs.bias.dtype}")
        if not scheme.takes_bias:
            raise InputError(f"{op} takes no bias")
    _check_scales(op, scheme, inputs)
    if scheme.epilogue.sides > 1 and (shape[1] % scheme.epilogue.sides or not shape[1]):
        raise InputError(f"weight is [E, 2I, K], with the gate's rows before those of up; {shape[1]} is not 2I")
    if not inputs.limit > 0:
        raise InputError(f"limit is above 0, or None; not {inputs.limit}")
    if options.out_dtype is not None and options.out_dtype not in (allowed := list(map(torch_dtype, scheme.outputs))):
        given = f"x of {scheme.x} and {'a' if scheme.scales else 'no'} scale"
        raise InputError(f"with {given}, out_dtype is {' or '.join(map(str, allowed))}, not {options.out_dtype!r}")
    return inputs


def _scheme(op: str, inputs: MatmulInputs) -> Scheme:
    if (scheme := inputs.scheme()) and op in scheme.calls:
        return scheme
    schemes, dtypes = [each for each in SCHEMES if op in each.calls], inputs.dtypes()
    for other in (each for each in schemes if (each.x, each.weight) == dtypes):
        raise InputError(f"{other.name} {'needs a' if other.scales else 'takes no'} scale")
    pairs = dict.fromkeys(f"{each.x} and {each.weight}" for each in schemes)
    raise InputError(f"in {op}, x and weight are {', or '.join(pairs)}; not {' and '.join(dtypes)}")


def _check_blocks(weight: PackedWeight, dtype: str) -> None:
    """Anyone may call an op, and a kernel would read past any other tensor."""
    blocks, packing, shape = weight.blocks, weight.packing, weight.shape
    is_known = packing in layouts.LAYOUT_OF_PACKING and blocks.dtype is torch_dtype(dtype) and blocks.is_contiguous()
    if not is_known or blocks.shape != stored_shape(shape, layouts.LAYOUT_OF_PACKING[packing], dtype):
        raise InputError(f"weight is the contiguous {packing} form of {list(shape)}, not {list(blocks.shape)}")


def _check_scales(op: str, scheme: Scheme, inputs: MatmulInputs) -> None:
    scale, token_scale, rows = inputs.scale, inputs.token_scale, inputs.x.shape[:-1]
    if scale is not None and not (scale.is_floating_point() or scale.dtype is torch.int64):
        raise InputError(f"scale is floating-point or from ascmm.pack_scale, not {scale.dtype}")
    if token_scale is None:
        if scheme.token_scale == "always":
            raise InputError(f"{op} needs a token_scale")
    elif scheme.token_scale == "never":
        raise InputError("token_scale needs a scale beside it, and an int8 x")
    elif not token_scale.is_floating_point():
        raise InputError(f"token_scale is floating-point, not {token_scale.dtype}")
    elif (shape := token_scale.shape) != rows and shape != (*rows, 1) and shape != (rows.numel(),):
        raise InputError(f"token_scale has one value per row of x, {list(rows)}, not {list(shape)}")


def check_batches(a: Tensor, b: Tensor, same_type: bool) -> None:
    if a.dim() != 3 or b.dim() != 3 or a.shape[0] != b.shape[0] or a.shape[2] != b.shape[1]:
        raise InputError(f"a is [B, M, K] and b [B, K, N], not {list(a.shape)} and {list(b.shape)}")
    if a.device != b.device:
        raise InputError(f"a is on {a.device} and b on {b.device}")
    if same_type and a.dtype is not b.dtype:
        raise InputError(f"a and b have the same type, not {a.dtype} and {b.dtype}")


def check_tensors(tensors: Mapping[str, Any]) -> None:
    for name, value in tensors.items():
        if isinstance(value, Tensor):
            if value.is_nested or value.layout is not torch.strided:
                raise InputError(f"{name} is a dense tensor, not a nested or sparse one")
        elif (name, type(value)) != ("weight", PackedWeight):
            raise InputError(f"{name} is a tensor, not {type(value).__name__}")


def check_beside(x: Tensor, name: str, tensor: Tensor, outputs: Sequence[int] | None = None) -> None:
    """Refuse a tensor that is on another device than x, or that has not one value for each of these outputs."""
    if tensor.device != x.device:
        raise InputError(f"x is on {x.device} and {name} on {tensor.device}")
    if outputs is not None and tensor.shape != outputs:
        raise InputError(f"{name} has one value per output, {list(outputs)}, not {list(tensor.shape)}")


def scale_per_output(scale: Tensor | float, x: Tensor, outputs: Sequence[int]) -> Tensor:
    """A caller's scale in the shape of the outputs, [N] or [E, N], if it can be read so."""
    if not isinstance(scale, Tensor):
        if isinstance(scale, bool) or not isinstance(scale, Real):
            raise InputError(f"scale is a number or a tensor, not {type(scale).__name__}")
        return torch.full(outputs, scale, dtype=torch.float32, device=x.device)
    if scale.requires_grad:
        scale = scale.detach()
    if scale.shape == outputs:
        return scale
    if scale.shape in ((), (1,)):
        return scale.reshape(()).expand(outputs)
    return scale[0] if scale.shape == (1, *outputs) else scale  # not [N, 1], which could be one for each row of x
