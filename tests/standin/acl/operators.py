"""CANN's aclnn operators, computed by torch's CPU kernels on the device's memory.

A parameter is a tensor unless its annotation says how to read it. One named `_...` is not read. A tensor in FRACTAL_NZ
is really stored so, and an operator sees a plain copy of it.
"""

import ctypes
import inspect
from ctypes import c_int32, c_uint64
from functools import partial

import torch
from torch.nn import functional as F

from ascmm.hardware import chip
from tests.standin import device as board
from tests.standin import experts, rules

ND, FRACTAL_NZ = 2, 29
DTYPES = {
    0: torch.float32,
    1: torch.float16,
    2: torch.int8,
    3: torch.int32,
    4: torch.uint8,
    6: torch.int16,
    9: torch.int64,
    10: torch.int64,  # uint64, which only packed scales have
    11: torch.float64,
    12: torch.bool,
    27: torch.bfloat16,
}


class Descriptor(ctypes.Structure):
    _fields_ = [(name, c_uint64) for name in ("data", "dtype", "format", "offset", "axes", "stored_axes")] + [
        (name, c_uint64 * 8) for name in ("shape", "strides", "stored")
    ]

    def memory(self):
        """All of the storage, in its stored shape."""
        dtype, stored = DTYPES[self.dtype], torch.Size(self.stored[: self.stored_axes])
        if self.format == FRACTAL_NZ and dtype is torch.int32:  # int4, which was cast as int8 and is viewed as int32
            stored = torch.Size([*stored[:-1], 8])
        if not stored.numel():
            return torch.empty(stored, dtype=dtype)
        memory = (ctypes.c_uint8 * (stored.numel() * dtype.itemsize)).from_address(self.data)
        return torch.frombuffer(memory, dtype=dtype).view(stored)

    def outline(self):
        """The shape, strides and type alone, which can be read before the task runs."""
        shape, strides = self.shape[: self.axes], self.strides[: self.axes]
        return torch.empty_strided(shape, strides, dtype=DTYPES[self.dtype], device="meta")

    def view(self):
        shape, strides, memory = self.shape[: self.axes], self.strides[: self.axes], self.memory()
        if self.format != FRACTAL_NZ:
            return memory.as_strided(shape, strides, self.offset)
        padded = unblocked(memory)
        return (padded.mT if strides[-2] < strides[-1] else padded)[..., : shape[-2], : shape[-1]]


def unblocked(blocks):
    """The padded matrix that FRACTAL_NZ stores as [..., columns / c0, rows / 16, 16, c0]."""
    return blocks.movedim(-4, -2).flatten(-4, -3).flatten(-2)


def bind(name, words):
    """The task that runs an operator on these words of its call, and the words that are left."""
    parameters = inspect.signature(operator := globals()[name]).parameters.values()
    readers = [int if each.name[0] == "_" else operator.__annotations__.get(each.name, tensor) for each in parameters]
    arguments = [read(word) for read, word in zip(readers, words, strict=False)]
    described = {each.name: getattr(value, "__self__", None) for each, value in zip(parameters, arguments, strict=True)}
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        _check(name, described)
    return partial(run, name, operator, arguments), words[len(readers) :]


def _check(name, described):
    """Raise `rules.Refused` where CANN would refuse the call."""
    shapes = {key: each.outline() for key, each in described.items() if each}
    if "weight" not in shapes:
        return rules.check_matmul(shapes["b"], is_nz=True) if name.endswith("WeightNz") else None
    x, weight, is_nz = shapes["x"], shapes["weight"], described["weight"].format == FRACTAL_NZ
    if "Swiglu" in name:
        return rules.check_swiglu(x, weight, is_nz, *map(shapes.get, ("scale", "token_scale", "assist")))
    if "Grouped" in name:
        if weight.dtype is torch.int32:
            rules.check_w4a8_experts(weight, *map(shapes.get, ("scale", "bias", "token_scale")))
        return rules.check_grouped_matmul(x, weight, is_nz)
    if weight.dtype is not torch.int8:
        return rules.check_w4a8_matmul(x, weight, *map(shapes.get, ("scale", "token_scale", "y_offset")))
    return rules.check_quant_matmul(x, weight, is_nz)


def run(name, operator, arguments):
    output = operator(*(each() if callable(each) else each for each in arguments))
    if output is None:
        board.run_operator(name.removeprefix("aclnn"))
        board.thread.queued = False
    else:  # only the matmuls return their output
        board.run_vendor_matmul(output.view(torch.uint8).numpy().reshape(-1))


def descriptor(address):
    return Descriptor.from_buffer_copy(Descriptor.from_address(address))


def tensor(address):
    """A function, since the memory is read only when the task runs."""
    return descriptor(address).view if address else None


def integers(address):
    return list((ctypes.c_int64 * c_uint64.from_address(address).value).from_address(address + 8)) if address else []


def tensors(address):
    """The stand-in takes only lists of one tensor, or none."""
    [only] = integers(address) or [0]
    return tensor(only)


def several(address):
    views = list(map(tensor, integers(address)))
    return lambda: [view() for view in views]


def scalar(address):
    bits, dtype = integers(address)
    return torch.frombuffer(bytearray(ctypes.c_int64(bits)), dtype=DTYPES[dtype])[0].item()


def flag(word):
    return bool(word & 0xFF)


def describe_format_cast(source, wanted, _dtype, shape_pointer, axes, chosen):
    source, wanted = descriptor(source), c_int32(wanted).value
    shape = source.shape[: source.axes]
    if wanted == FRACTAL_NZ:
        c0 = 32 // DTYPES[source.dtype].itemsize
        shape[-2:] = -(-shape[-1] // c0), -(-shape[-2] // 16), 16, c0
    allocate = ctypes.CFUNCTYPE(c_uint64, c_uint64)(("malloc", ctypes.CDLL(None)))  # the caller frees it
    c_uint64.from_address(shape_pointer).value = address = allocate(8 * len(shape))
    (c_uint64 * len(shape)).from_address(address)[:] = shape
    c_uint64.from_address(axes).value, c_int32.from_address(chosen).value = len(shape), wanted


def aclnnNpuFormatCast(source, target: descriptor):
    if target.format != FRACTAL_NZ:
        target.view().copy_(source)
        return
    *_, column_blocks, row_blocks, _, c0 = (memory := target.memory()).shape
    padded = F.pad(source, (0, column_blocks * c0 - source.shape[-1], 0, row_blocks * 16 - source.shape[-2]))
    memory.copy_(padded.unflatten(-1, (-1, c0)).unflatten(-3, (-1, 16)).movedim(-2, -4))


def aclnnInplaceCopy(target, source):
    target.copy_(source.clone())


def aclnnCast(source, _dtype, out):
    out.copy_(source)


def aclnnInplaceZero(target):
    target.zero_()


def aclnnInplaceOne(target):
    target.fill_(1)


def aclnnInplaceFillScalar(target, value: scalar):
    target.fill_(value)


def aclnnAdd(a, b, alpha: scalar, out):
    out.copy_(a + alpha * b)


def aclnnInplaceAdd(a, b, alpha: scalar):
    aclnnAdd(a, b, alpha, a)


def aclnnAdds(a, b: scalar, alpha: scalar, out):
    aclnnAdd(a, b, alpha, out)


def aclnnMul(a, b, out):
    out.copy_(a * b)


def aclnnMuls(a, b: scalar, out):
    aclnnMul(a, b, out)


def aclnnInplaceMul(a, b):
    aclnnMul(a, b, a)


def aclnnSub(a, b, alpha: scalar, out):
    aclnnAdd(a, b, -alpha, out)


def aclnnSubs(a, b: scalar, alpha: scalar, out):
    aclnnSub(a, b, alpha, out)


def aclnnInplaceAdds(a, b: scalar, alpha: scalar):
    aclnnAdd(a, b, alpha, a)


def aclnnInplaceMuls(a, b: scalar):
    aclnnMul(a, b, a)


def aclnnDiv(a, b, out):
    out.copy_(a / b)


def aclnnDivs(a, b: scalar, out):
    aclnnDiv(a, b, out)


def aclnnSilu(x, out):
    out.copy_(F.silu(x))


def aclnnRound(x, out):
    out.copy_(x.round())


def aclnnAmax(x, axes: integers, keep: flag, out):
    out.copy_(x.amax(axes, keep))


def aclnnMin(x, out):
    out.copy_(x.min())


def aclnnArange(start: scalar, end: scalar, step: scalar, out):
    out.copy_(torch.arange(start, end, step))


def aclnnIndexSelect(x, axis: int, indices, out):
    out.copy_(x.index_select(axis, indices))


def aclnnConstantPadNd(x, padding: integers, value: scalar, out):
    out.copy_(F.pad(x, padding, value=value))


def aclnnTransQuantParamV2(scale, _offset, out):
    out.copy_(scale.view(torch.int32).long() >> 13 << 13 | 1 << 46)


def aclnnAbs(x, out):
    out.copy_(x.abs())


def aclnnLeTensor(a, b, out):
    out.copy_(a <= b)


def aclnnLeScalar(a, b: scalar, out):
    aclnnLeTensor(a, b, out)


def aclnnLtScalar(a, b: scalar, out):
    out.copy_(a < b)


def aclnnInplaceMaskedFillScalar(x, mask, value: scalar):
    x.masked_fill_(mask, value)


def aclnnEqTensor(a, b, out):
    out.copy_(a == b)


def aclnnSWhere(condition, a, b, out):
    out.copy_(torch.where(condition, a, b))


def aclnnAll(x, _axes, _keep, out):
    out.copy_(x.all())


def aclnnMax(x, out):
    out.copy_(x.max())


def aclnnNanToNum(x, out):
    """Its three floats are not among the words. The product gives only zeros."""
    out.copy_(x.nan_to_num(0, 0, 0))


def aclnnNorm(x, order: scalar, axes: integers, keep: flag, out):
    out.copy_(x.norm(order, axes, keep))


def aclnnLinalgVectorNorm(x, order: scalar, axes: integers, keep: flag, _dtype, out):
    aclnnNorm(x, order, axes, keep, out)


def aclnnClamp(x, least: scalar, most: scalar, out):
    out.copy_(x.clamp(least, most))


def aclnnBitwiseAndScalar(a, b: scalar, out):
    out.copy_(a & b)


def aclnnLeftShift(a, b, out):
    out.copy_(a << b)


def aclnnLeftShifts(a, b: scalar, out):
    aclnnLeftShift(a, b, out)


def aclnnRightShift(a, b, out):
    out.copy_(a >> b)


def aclnnStack(parts: several, axis: int, out):
    out.copy_(torch.stack(parts, c_int32(axis).value))


def aclnnCat(parts: several, axis: int, out):
    out.copy_(torch.cat(parts, c_int32(axis).value))


def aclnnInplaceAddmm(sums, a, b, beta: scalar, alpha: scalar, _math):
    """No layer calls it, so no fault strikes."""
    sums.addmm_(a, b, beta=beta, alpha=alpha)


def aclnnReciprocal(x, out):
    out.copy_(1 / x)


def aclnnRepeat(x, repeats: integers, out):
    out.copy_(x.repeat(repeats))


def aclnnCumsum(x, axis: int, _dtype, out):
    out.copy_(x.cumsum(c_int32(axis).value))


def aclnnReduceSum(x, axes: integers, keep: flag, _dtype, out):
    if x.nbytes < chip(board.options.soc).l2_mib << 20:
        out.copy_(x.sum(axes, keep))
    else:  # only a cache flush reads this much, and it has no use for the result
        board.in_l2.clear()


def aclnnSwiGlu(x, axis: int, out):
    gate, up = x.float().chunk(2, c_int32(axis).value)
    out.copy_(F.silu(gate) * up)


def aclnnAscendQuantV3(x, scale, offset, _square_root, _rounding, _dtype, _axis, out):
    out.copy_((x.float() * scale + (0 if offset is None else offset)).round().clamp(-128, 127))


def aclnnDynamicQuantV2(x, _smoothing, _groups, _dtype, out, scale, _offset):
    scale.copy_(x.float().abs().amax(-1) / 127)
    out.copy_((x / scale[..., None]).nan_to_num().round())


def aclnnMatmul(a, b, out, _math):
    return out.copy_(a.float() @ b.float())


aclnnMm = aclnnMatmul
aclnnMatmulWeightNz = aclnnMatmul
aclnnBatchMatMul = aclnnMatmul
aclnnBatchMatMulWeightNz = aclnnMatmul


def aclnnAddmm(bias, a, b, beta: scalar, alpha: scalar, out, _math):
    return out.copy_(beta * bias.float() + alpha * a.float() @ b.float())


aclnnAddmmWeightNz = aclnnAddmm


def aclnnTransposeBatchMatMul(
    a, b, _bias, _scale, a_axes: integers, b_axes: integers, out_axes: integers, _math, _split, out
):
    return out.copy_((a.permute(a_axes).float() @ b.permute(b_axes).float()).permute(out_axes))


def aclnnQuantMatmulV5(
    x, weight, token_scale, scale, _y_scale, _x_offset, _offset, y_offset, bias, _turn_x, _turn_weight, _group, out
):
    return out.copy_(_product(x, weight, bias, None if out.dtype is torch.int32 else scale, token_scale))


aclnnQuantMatmulWeightNz = aclnnQuantMatmulV5


def aclnnGroupedMatmulV4(
    x: tensors, weight: tensors, bias: tensors, scale: tensors, _offset, _antiquant_scale, _antiquant_offset,
    token_scale: tensors, groups, _activation_input, _activation_scale, _activation_offset, _split, _group_type,
    are_counts: flag, _activation, out: tensors, _activation_out, _scale_out,
):  # fmt: skip
    return _grouped(x, weight, bias, scale, token_scale, groups, are_counts, out)


def aclnnGroupedMatmulV5(
    x: tensors, weight: tensors, bias: tensors, scale: tensors, _offset, _antiquant_scale, _antiquant_offset,
    token_scale: tensors, groups, _activation_input, _activation_scale, _activation_offset, _split, _group_type,
    are_counts: flag, _activation, _tuning, out: tensors, _activation_out, _scale_out,
):  # fmt: skip
    return _grouped(x, weight, bias, scale, token_scale, groups, are_counts, out)


def aclnnGroupedMatmulWeightNz(
    x: tensors, weight: tensors, bias: tensors, scale: tensors, _offset, _antiquant_scale, _antiquant_offset,
    token_scale: tensors, groups, _activation_input, _activation_scale, _activation_offset, _split, _group_type,
    are_counts: flag, _activation, _tuning, _group_size, out: tensors, _activation_out, _scale_out,
):  # fmt: skip
    return _grouped(x, weight, bias, scale, token_scale, groups, are_counts, out)


def aclnnGroupedMatmulSwigluQuantWeightNZ(
    x, weight, _bias, _offset, scale, token_scale, totals, out, out_scale, _out_offset
):
    """CANN's own, without a limit. vllm-ascend's ops of these two names have one, which is not among the words."""
    return _swiglu(x, weight, scale, token_scale, totals, None, out, out_scale)


def aclnnGroupedMatmulSwigluQuantWeightNzV2(
    x, weight: tensors, scale: tensors, assist: tensors, _bias, token_scale, _smooth_scale, groups, _dequant_mode,
    _dequant_dtype, _quant_mode, are_counts: flag, _tuning, out, out_scale,
):  # fmt: skip
    return _swiglu(x, weight, scale, token_scale, groups.cumsum(0) if are_counts else groups, assist, out, out_scale)


def _swiglu(x, weight, scale, token_scale, totals, assist, out, out_scale):
    y, y_scale = experts.swiglu_quant(experts.dequantised(x, weight, scale, token_scale, totals, assist))
    out_scale.copy_(y_scale)
    return out.copy_(y)


def _grouped(x, weight, bias, scale, token_scale, groups, are_counts, out):
    if weight.dtype is torch.int32:
        assert are_counts, "W4A8 experts take no running totals"
        return out.copy_(experts.dequantised(x, weight, scale, token_scale, groups.cumsum(0), bias))
    ends = (groups.cumsum(0) if are_counts else groups).tolist()
    for expert, rows in enumerate(map(slice, [0, *ends], ends)):
        picked = [
            None if each is None else each[at] for each, at in ((bias, expert), (scale, expert), (token_scale, rows))
        ]
        out[rows] = _product(x[rows], weight[expert], *picked)
    return out


def _product(x, weight, bias, scale, token_scale):
    """An int32 bias is added before the scales, and any other after them."""
    y = x.double() @ weight.double()
    if bias is not None and bias.dtype is torch.int32:
        y, bias = y + bias, None
    if scale is not None:
        y *= (scale >> 13 << 13).int().view(torch.float32) if scale.dtype is torch.int64 else scale
    if token_scale is not None:
        y *= token_scale[..., None]
    return y if bias is None else y + bias
