"""From a call's tensors to a kernel's: the problem that they make, and how each is read where it lies."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf, prod
from typing import NamedTuple

import torch
from torch import Tensor

from ascmm.errors import InputError
from ascmm.operations.matmul import MOST_ELEMENTS, vendor_takes
from ascmm.problems import Problem
from ascmm.runtime import layouts
from ascmm.runtime.fallback import MatmulInputs, assist_matrix, cast_to_nz, row_major
from ascmm.runtime.tensors import DTYPE_NAMES, MATMUL_DTYPES, SCALE_DTYPES, npu_format, span, torch_dtype
from ascmm.schemes import SCHEMES

LONGEST_PITCH = 65535  # a copy into L1 takes the distance between rows as uint16

Tensors = dict[str, Tensor]  # a call's tensors, by their names in a kernel. An absent one has no entry


class Options(NamedTuple):
    """All of a call but its tensors and its table."""

    op: str
    out_dtype: torch.dtype | None = None
    cumulative: bool = False
    packing: str = ""  # if set, the weight is the blocks of a `PackedWeight`
    packed_shape: tuple[int, ...] = ()
    limit: float | None = None  # of SwiGLU


LINEAR, BMM = Options("linear"), Options("bmm")


def is_like_torch(options: Options) -> bool:
    """Whether the call leaves to torch's own function whatever our kernels do not take."""
    return options.op in ("linear", "bmm") and options.out_dtype is None


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A weight in a layout for which torch has no tensor. Only ascmm's calls take it."""

    blocks: Tensor
    packing: str
    shape: tuple[int, ...]
    sums: Tensor | None = None  # along K, for the vendor's ops of W4A8 experts

    @staticmethod
    def of(weight: Tensor, packing: str) -> "PackedWeight":
        return PackedWeight(layouts.to_blocks(weight.detach(), packing), packing, tuple(weight.shape))

    def to(self, device: torch.device | str) -> "PackedWeight":
        sums = None if self.sums is None else self.sums.to(torch.device(device))
        return replace(self, blocks=self.blocks.to(torch.device(device)), sums=sums)

    def unpack(self) -> Tensor:
        """A plain copy."""
        return layouts.from_blocks(row_major(self.blocks), self.shape[-2], self.shape[-1], self.packing)


def pack(weight: Tensor, layout: str = "nz") -> Tensor | PackedWeight:
    """A copy of an [N, K] weight in the layout `nz` or `kn_nz`. A stack of experts, [E, N, K], takes `kn_nz`.

    On an NPU it is a tensor in torch_npu's FRACTAL_NZ format, if the vendor's op reads that.
    """
    if layout == "nz":
        _check_weight("pack", weight, "[N, K]", (2,), list(MATMUL_DTYPES))
    elif layout == "kn_nz":
        dtypes = list(dict.fromkeys(torch_dtype(scheme.x) for scheme in SCHEMES if layout in scheme.layouts))
        _check_weight("pack to kn_nz", weight, "[N, K] or [E, N, K]", (2, 3), dtypes)
    else:
        raise InputError(f"layout is nz or kn_nz, not {layout!r}")
    *stack, n, k = weight.shape
    problem = Problem(1, n, k, MATMUL_DTYPES[weight.dtype], layout=layout, groups=prod(stack))
    if weight.device.type != "npu" or not vendor_takes(problem):
        return PackedWeight.of(weight, layout)
    plain = row_major(weight.detach())  # a cast to the same format would make no copy
    return cast_to_nz(plain) if layout == "nz" else cast_to_nz(plain.mT).mT


def pack_int4(weight: Tensor, layout: str = "nk") -> PackedWeight:
    """A copy of an int8 [N, K] or [E, N, K] weight of -8 to 7, with two values to a byte.

    They pair along K (`nk`) or along N (`kn`). `kn_nz` is FRACTAL_NZ of the latter, as vllm-ascend stores experts.
    """
    if layout not in ("nk", "kn", "kn_nz"):
        raise InputError(f"layout is nk, kn or kn_nz, not {layout!r}")
    _check_weight("pack_int4", weight, "[N, K] or [E, N, K]", (2, 3), [torch.int8])
    (*stack, n, k), weight = weight.shape, row_major(weight)
    problem = Problem(1, n, k, "int8", layout=layout, weight_dtype="int4", token_scale=True, groups=prod(stack))
    if not vendor_takes(problem):
        return PackedWeight.of(weight, f"int4_{layout}")
    sums = torch.stack([expert.sum(-1) for expert in weight]).float()  # a sum widens all of its input at once
    if layout == "kn_nz" and weight.device.type == "npu":  # the vendor's op goes by the format that torch_npu knows
        return PackedWeight(cast_to_nz(layouts.to_blocks(weight, "int4_kn")), "int4_kn", (*stack, n, k), sums)
    return replace(PackedWeight.of(weight, f"int4_{layout}"), sums=sums)


def _check_weight(function: str, weight: Tensor, shape: str, ranks: tuple[int, ...], dtypes: list[torch.dtype]) -> None:
    if not isinstance(weight, Tensor) or weight.is_nested or weight.layout is not torch.strided:
        raise InputError(f"{function} takes an {shape} weight as a dense torch tensor")
    if weight.dim() not in ranks or weight.dtype not in dtypes or not weight.numel():
        names = ", ".join(MATMUL_DTYPES[dtype] for dtype in dtypes)
        raise InputError(f"{function} takes an {shape} weight of {names}, not {list(weight.shape)} of {weight.dtype}")


def present(**tensors: Tensor | None) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def weight_of(tensors: Tensors, options: Options) -> Tensor:
    """As [..., N, K], unless it is packed. `bmm` alone takes its second operand as [B, K, N]."""
    return tensors["weight"].mT if options.op == "bmm" else tensors["weight"]


def weight_shape(tensors: Tensors, options: Options) -> Sequence[int]:
    return options.packed_shape or weight_of(tensors, options).shape


def inputs_of(tensors: Tensors, options: Options) -> MatmulInputs:
    """What the fallback takes: x as a matrix, or a batch of them, and an fp32 scale for each row."""
    x, token_scale = tensors["x"], tensors.get("token_scale")
    if x.dim() != 2 and options.op != "bmm":
        x = torch.atleast_2d(x).flatten(0, -2)
    if token_scale is not None and (token_scale.dim() != 1 or token_scale.dtype is not torch.float32):
        token_scale = token_scale.flatten().float()
    vectors = tensors.get("bias"), tensors.get("scale"), token_scale, tensors.get("counts")
    n = options.packed_shape[-2] if options.packing else 0
    assist = assist_matrix(tensors["weight_sums"], tensors["scale"]) if "weight_sums" in tensors else None
    weight, limit = weight_of(tensors, options), options.limit or inf
    return MatmulInputs(x, weight, *vectors, options.cumulative, options.packing, n, assist, limit)


class PrivateFormat(NamedTuple):
    """How torch_npu stores a tensor that only looks row-major, and the tensor that was cast to that format."""

    number: int
    shape: torch.Size
    dtype: torch.dtype


def private_format(tensor: Tensor) -> PrivateFormat | None:
    """It is slow to ask, so the storage keeps a note. torch_npu casts to a new storage, even "in place"."""
    if tensor.is_cpu:
        return None
    notes = vars(storage := tensor.untyped_storage())
    if "ascmm_format" not in notes:
        if (number := npu_format(tensor)) in layouts.ROW_MAJOR_FORMATS:
            notes["ascmm_format"] = None
        else:
            cast = sys.modules["torch_npu"]._C._tensor_construct_from_storage(storage)
            notes["ascmm_format"] = PrivateFormat(number, cast.shape, cast.dtype)
    return notes["ascmm_format"]


def layout_of(weight: Tensor) -> str | None:
    """The layout in which a kernel can read all of a [..., N, K] weight in place."""
    layout = "nk" if weight.is_contiguous() else "kn" if weight.mT.is_contiguous() else None
    if layout is None or not (cast := private_format(weight)):
        return layout
    layout, stored = ("nz", weight) if layout == "nk" else ("kn_nz", weight.mT)
    # The strides of a part, or of another shape, say nothing of where its values lie.
    is_as_cast = (cast.shape[-2:], cast.shape.numel(), cast.dtype) == (stored.shape[-2:], stored.numel(), stored.dtype)
    # torch_npu's blocks of fp32 are wider than the cube's.
    if cast.number != layouts.FRACTAL_NZ or weight.element_size() > 2:
        return None
    blocks = prod(layouts.blocks_shape(weight.shape, weight.element_size(), layout))
    is_whole = not weight.storage_offset() and weight.untyped_storage().nbytes() == blocks * weight.element_size()
    return layout if is_as_cast and is_whole else None


def _layout_of_call(weight: Tensor, packing: str) -> str | None:
    if packing == "int4_kn" and private_format(weight):
        return "kn_nz" if layout_of(weight.mT) == "kn_nz" else None
    if packing:
        return None if private_format(weight) else layouts.LAYOUT_OF_PACKING[packing]
    return layout_of(weight)


def problem_of(tensors: Tensors, options: Options, dtype: str = "", out_dtype: str = "") -> Problem:
    """Of tensors that fit each other. A weight that no kernel can read counts as `nk`."""
    x, weight, (*stack, n, k) = tensors["x"], weight_of(tensors, options), weight_shape(tensors, options)
    dtype = dtype or DTYPE_NAMES[x.dtype]
    if options.op == "bmm":
        layout = "nk" if _is_by_columns(weight.mT) else "kn"
        layout = "kn_nz" if private_format(weight) and layout_of(weight) == "kn_nz" else layout
        return Problem(
            x.shape[1], n, k, dtype, layout=layout, x_layout="km" if _is_by_columns(x) else "mk", batch=len(x)
        )
    is_transposed = prod(stack) == 1 and x.dim() == 2 and not x.is_contiguous() and x.t().is_contiguous()
    return Problem(
        prod(x.shape[:-1]), n, k, dtype, out_dtype,
        bias="bias" in tensors,
        layout=_layout_of_call(weight, options.packing) or "nk",
        x_layout="km" if is_transposed else "mk",
        weight_dtype=layouts.weight_dtype_of(options.packing),
        token_scale="token_scale" in tensors,
        groups=prod(stack),
        epilogue="swiglu_quant" if options.op == "grouped_swiglu" else "none",
    )  # fmt: skip


class Conversion(NamedTuple):
    """What makes an input readable for a kernel, and how many torch ops that takes."""

    convert: Callable[[Tensor], Tensor]
    ops: int = 1


COPY = Conversion(Tensor.contiguous)
TO_FP32 = Conversion(partial(layouts.scale_as, dtype=torch.float32))
TO_PACKED = Conversion(layouts.to_packed_scale, ops=6)


class Reading(NamedTuple):
    """How a kernel reads a call's tensors."""

    problem: Problem
    conversions: Mapping[str, Conversion]  # by tensor. They run on every call, so nothing can go stale
    arguments: Mapping[str, float]  # those of the launch that differ from what was tuned

    def with_x_copied(self) -> "Reading":
        arguments = {name: value for name, value in self.arguments.items() if not name.startswith("x_")}
        return Reading(replace(self.problem, x_layout="mk"), {**self.conversions, "x": COPY}, arguments)

    def with_fp32_scale(self) -> "Reading":
        """For a plugin's kernel that reads no other type of scale."""
        arguments = {name: value for name, value in self.arguments.items() if name != "scale_type"}
        return (
            self
            if arguments == self.arguments
            else Reading(self.problem, {**self.conversions, "scale": TO_FP32}, arguments)
        )


def why_unreadable(tensors: Tensors, options: Options) -> str:
    """Why no kernel can read these tensors, which fit each other."""
    weight = weight_of(tensors, options)
    if not tensors["x"].numel() or not weight.numel():
        return "empty"
    if private_format(weight):
        readable = ("kn_nz",) if options.op == "bmm" else ("nz", "kn_nz")
        return "" if _layout_of_call(weight, options.packing) in readable else "private format"
    return "" if options.op == "bmm" or options.packing or layout_of(weight) else "strided weight"


def reading_of(problem: Problem, tensors: Tensors, options: Options) -> Reading:
    if options.op == "bmm":
        return _batched_reading(problem, tensors)
    is_in_place = {"weight": True, "x": problem.x_layout == "km"}
    conversions = {name: COPY for name, each in tensors.items() if not (each.is_contiguous() or is_in_place.get(name))}
    # One expert is a plain matmul, which may as well compute the unspecified rows.
    arguments: dict[str, float] = {"cumulative": 1} if options.cumulative and problem.groups > 1 else {}
    if problem.bias and tensors["bias"].dtype is not (bias_dtype := torch_dtype(problem.scheme.bias)):
        conversions["bias"] = Conversion(lambda bias: bias.contiguous().to(bias_dtype))
    if problem.token_scale and tensors["token_scale"].dtype is not torch.float32:
        conversions["token_scale"] = TO_FP32
    if problem.scaled:
        readable = SCALE_DTYPES if problem.scaled_by_vectors else (torch.int64,)
        if (dtype := tensors["scale"].dtype) not in readable:
            conversions["scale"] = TO_FP32 if problem.scaled_by_vectors else TO_PACKED
        elif index := readable.index(dtype):
            arguments["scale_type"] = index
    if options.limit is not None:
        arguments["limit"] = options.limit
    return Reading(problem, conversions, arguments)


def _batched_reading(problem: Problem, tensors: Tensors) -> Reading:
    conversions: dict[str, Conversion] = {}
    arguments: dict[str, int] = {}
    for name in ("x",) if problem.layout == "kn_nz" else ("x", "weight"):
        by_columns = _is_by_columns(tensors[name])
        stored = tensors[name].mT if by_columns else tensors[name]
        if stored.is_contiguous():
            continue
        (batch, lines, length), (batch_stride, pitch, step) = stored.shape, stored.stride()
        pitch = pitch if lines > 1 else length
        pitch_fits = pitch == length or length < pitch <= LONGEST_PITCH
        # A batch of one is a plain matmul, whose lines have no gaps.
        if batch > 1 and pitch_fits and (step == 1 or length == 1) and span(stored) <= MOST_ELEMENTS:
            arguments |= {f"{name}_batch_stride": batch_stride, f"{name}_pitch": pitch}
        else:
            conversions[name] = Conversion(lambda each: each.mT.contiguous().mT) if by_columns else COPY
    return Reading(problem, conversions, arguments)


def _is_by_columns(matrices: Tensor) -> bool:
    return matrices.stride(1) == 1 and matrices.stride(2) != 1 and 1 not in matrices.shape[1:]
