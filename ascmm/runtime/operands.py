"""A matmul's torch tensors: how its weight is stored, and the problem that they make."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

import torch
from torch import Tensor

from ascmm.arithmetic import ceil_div, round_up
from ascmm.hardware import BLOCK_BYTES
from ascmm.operations.matmul import stored_shape, vendor_op_for
from ascmm.problems import Problem
from ascmm.runtime import layouts
from ascmm.runtime.tensors import DTYPE_NAMES, npu_format, torch_dtype
from ascmm.schemes import SCHEMES, Scheme

PIECE_ELEMENTS = 2**24  # of a weight that are unpacked or widened at a time

_SCHEMES = {(each.x, each.weight, each.epilogue.name, bool(each.scales)): each for each in SCHEMES}
_problem = lru_cache(4096)(Problem)  # making one takes longer than many a vendor's op


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A weight in a layout for which torch has no tensor. Only ascmm's calls take it."""

    blocks: Tensor
    packing: str  # one of `layouts.py`
    shape: tuple[int, ...]
    sums: Tensor | None = None  # along K, for the vendor's ops of W4A8 experts

    def __getitem__(self, expert: int) -> "PackedWeight":
        return PackedWeight(row_major(self.blocks)[expert], self.packing, self.shape[1:])

    def to(self, device: torch.device | str) -> "PackedWeight":
        sums = None if self.sums is None else self.sums.to(torch.device(device))
        return replace(self, blocks=self.blocks.to(torch.device(device)), sums=sums)

    def unpack(self, rows: slice = slice(None)) -> Tensor:
        """A plain copy. The first of these rows is a multiple of 64."""
        blocks, (start, stop, _) = row_major(self.blocks), rows.indices(self.shape[-2])
        # The axis of the blocks along which N runs, and how many rows one step along it covers.
        steps = {"kn_nz": (-3, blocks.shape[-1]), "int4_kn": (-1, 2), "int4_kn_nz": (-3, 2 * BLOCK_BYTES)}
        axis, step = steps.get(self.packing, (-2, 1))
        part = blocks.narrow(axis, start // step, ceil_div(stop - start, step))
        return layouts.from_blocks(part, stop - start, self.shape[-1], self.packing)


Weight = Tensor | PackedWeight  # of the shape [N, K], or [E, N, K] for experts or a batch


def blocks_of(weight: Weight) -> Tensor:
    return weight.blocks if isinstance(weight, PackedWeight) else weight


def as_stored(weight: Tensor, problem: Problem) -> Weight:
    """A plain weight in the problem's layout, and in the form that the vendor's op reads, if there is one."""
    op, packing = vendor_op_for(problem), layouts.packing_of(problem)
    if not packing:
        return weight
    weight, shape = row_major(weight.detach()), tuple(weight.shape)  # a cast to the same format would make no copy
    sums = torch.stack([expert.sum(-1) for expert in weight]).float() if op and op.packing else None  # a sum widens
    if not op or weight.device.type != "npu" or packing not in layouts.BLOCKED:
        return PackedWeight(layouts.to_blocks(weight, packing), packing, shape, sums)
    if op.packing:
        return PackedWeight(_cast_to_nz(layouts.to_blocks(weight, op.packing)), op.packing, shape, sums)
    return _cast_to_nz(weight.mT).mT if packing in layouts.TRANSPOSED else _cast_to_nz(weight)


class MatmulInputs(NamedTuple):
    """x is [..., K]. Beside a weight of [E, N, K] it is [M, K] with `counts`, and else a batch, [E, M, K]."""

    x: Tensor
    weight: Weight
    bias: Tensor | None = None
    scale: Tensor | None = None
    token_scale: Tensor | None = None
    counts: Tensor | None = None
    out_dtype: torch.dtype | None = None  # by default, the scheme's
    cumulative: bool = False
    epilogue: str = "none"
    limit: float = inf
    assist: Tensor | None = None  # for the vendor's W4A8 ops, which multiply by x - 8 and add this

    @staticmethod
    def of(problem: Problem, tensors: Mapping[str, Tensor]) -> "MatmulInputs":
        """From a problem's inputs as a kernel takes them."""
        x, stored = tensors["x"].mT if problem.x_layout == "km" else tensors["x"], tensors["weight"]
        weight: Weight = stored.mT if problem.layout == "kn" else stored
        if packing := layouts.packing_of(problem):
            weight = PackedWeight(stored, packing, problem.weight_shape)
        bias, scale, token_scale, counts = map(tensors.get, ("bias", "scale", "token_scale", "counts"))
        out_dtype = torch_dtype(problem.out_dtype)
        return MatmulInputs(x, weight, bias, scale, token_scale, counts, out_dtype, epilogue=problem.epilogue)

    def is_batch(self) -> bool:
        return self.counts is None and len(self.weight.shape) == 3

    def packing(self) -> str:
        return self.weight.packing if isinstance(self.weight, PackedWeight) else ""

    def dtypes(self) -> tuple[str, str]:
        """The names of the types of x and of the weight."""
        x, stored = self.x.dtype, blocks_of(self.weight).dtype
        weight = "int4" if self.packing() in layouts.INT4 else DTYPE_NAMES.get(stored)
        return DTYPE_NAMES.get(x) or str(x), weight or str(stored)

    def scheme(self) -> Scheme | None:
        return _SCHEMES.get((*self.dtypes(), self.epilogue, self.scale is not None))

    def layout(self) -> str | None:
        """The layout in which a kernel can read all of the weight where it lies. Only a batch may have gaps."""
        weight, packing = blocks_of(self.weight), self.packing()
        if private_format(weight):
            layout = layout_of(weight.mT if packing else weight)
            readable = {"": ("kn_nz",) if self.is_batch() else ("nz", "kn_nz"), "int4_kn": ("kn_nz",)}
            return layout if layout in readable.get(packing, ()) else None
        if packing:
            return layouts.LAYOUT_OF_PACKING[packing]
        if self.is_batch():
            return "nk" if is_by_columns(weight.mT) else "kn"
        return _order_of(weight)

    def problem(self) -> Problem:
        """Of tensors that fit each other. A weight that no kernel can read counts as `nk`."""
        x, (*rows, _), (*stack, n, k) = self.x, self.x.shape, self.weight.shape
        dtype, weight_dtype = self.dtypes()
        if self.is_batch():
            (batch, m), groups, is_km = rows, 1, is_by_columns(x)
        else:
            m, groups, batch = prod(rows), prod(stack), 1
            is_km = groups == len(rows) == 1 and not x.is_contiguous() and x.mT.is_contiguous()
        scheme = None if self.out_dtype else self.scheme()
        return _problem(
            m, n, k, dtype,
            out_dtype=DTYPE_NAMES[self.out_dtype] if self.out_dtype else scheme.outputs[0] if scheme else "",
            bias=self.bias is not None, layout=self.layout() or "nk", x_layout="km" if is_km else "mk",
            weight_dtype=weight_dtype, token_scale=self.token_scale is not None,
            groups=groups, batch=batch, epilogue=self.epilogue,
        )  # fmt: skip

    def member(self, index: int, rows: slice) -> "MatmulInputs":
        """One expert's matmul on these rows of x."""
        vectors = _part(self.bias, index), _part(self.scale, index), _part(self.token_scale, rows)
        return MatmulInputs(self.x[rows], self.weight[index], *vectors, None, self.out_dtype)

    def strips(self) -> Iterator[tuple[slice, "MatmulInputs"]]:
        """Ranges of the output's columns, and the inputs of each with that part of the weight unpacked."""
        weight, (*stack, n, k) = self.without_nz().weight, self.weight.shape
        width = round_up(ceil_div(PIECE_ELEMENTS, max(1, prod(stack) * k)), 2 * BLOCK_BYTES)
        for columns in (slice(start, start + width) for start in range(0, max(n, 1), width)):
            part = weight.unpack(columns) if isinstance(weight, PackedWeight) else weight[..., columns, :]
            bias, scale = (None if each is None else each[..., columns] for each in (self.bias, self.scale))
            yield columns, self._replace(weight=part, bias=bias, scale=scale)

    def without_epilogue(self, out_dtype: torch.dtype) -> "MatmulInputs":
        return self._replace(out_dtype=out_dtype, epilogue="none", limit=inf)

    def without_nz(self) -> "MatmulInputs":
        """A weight in a private format of torch_npu's cannot be sliced, so this copies it."""
        plain = row_major(blocks_of(weight := self.weight))
        return self._replace(weight=replace(weight, blocks=plain) if isinstance(weight, PackedWeight) else plain)

    def ends(self) -> Tensor:
        """The row of x at which each expert's rows end."""
        assert self.counts is not None
        m = len(self.x)
        return (self.counts if self.cumulative else self.counts.clamp(0, m).cumsum(0)).clamp(0, m)


def _part(tensor: Tensor | None, index: int | slice) -> Tensor | None:
    return None if tensor is None else tensor[index]


def is_by_columns(matrices: Tensor) -> bool:
    return matrices.stride(1) == 1 and matrices.stride(2) != 1 and 1 not in matrices.shape[1:]


class PrivateFormat(NamedTuple):
    """How torch_npu stores a tensor that only looks row-major, and the tensor that was cast to that format."""

    number: int
    shape: torch.Size
    dtype: torch.dtype


def private_format(tensor: Tensor) -> PrivateFormat | None:
    """It is slow to ask, so the storage keeps a note. torch_npu casts to a new storage, even "in place"."""
    try:
        return tensor.untyped_storage().ascmm_format  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):  # the latter if it has no storage
        if not getattr(tensor, "is_npu", False):
            return None
    found, storage = None, tensor.untyped_storage()
    if (number := npu_format(tensor)) not in layouts.ROW_MAJOR_FORMATS:
        cast = sys.modules["torch_npu"]._C._tensor_construct_from_storage(storage)
        found = PrivateFormat(number, cast.shape, cast.dtype)
    vars(storage)["ascmm_format"] = found
    return found


def _order_of(weight: Tensor) -> str | None:
    return "nk" if weight.is_contiguous() else "kn" if weight.mT.is_contiguous() else None


def layout_of(weight: Tensor) -> str | None:
    """The layout in which all of a [..., N, K] tensor lies, if it is one of ours."""
    if not (layout := _order_of(weight)) or not (cast := private_format(weight)):
        return layout
    layout, stored = ("nz", weight) if layout == "nk" else ("kn_nz", weight.mT)
    # The strides of a part, or of another shape, say nothing of where its values lie.
    is_as_cast = (cast.shape[-2:], cast.shape.numel(), cast.dtype) == (stored.shape[-2:], stored.numel(), stored.dtype)
    # torch_npu's blocks of fp32 are wider than the cube's.
    if cast.number != layouts.FRACTAL_NZ or weight.element_size() > 2 or weight.dtype not in DTYPE_NAMES:
        return None
    blocks = prod(stored_shape(weight.shape, layout, DTYPE_NAMES[weight.dtype]))
    is_whole = not weight.storage_offset() and weight.untyped_storage().nbytes() == blocks * weight.element_size()
    return layout if is_as_cast and is_whole else None


def row_major(matrices: Tensor) -> Tensor:
    """A plain copy of a tensor in a private format, or of its transpose. Any other tensor is returned as it is."""
    if npu_format(matrices) in layouts.ROW_MAJOR_FORMATS:
        return matrices
    cast = sys.modules["torch_npu"].npu_format_cast
    return cast(matrices, layouts.ND) if matrices.is_contiguous() else cast(matrices.mT, layouts.ND).mT


def _cast_to_nz(tensor: Tensor) -> Tensor:
    """torch_npu casts only while `allow_internal_format` is on. That changes other ops too, so it is put back."""
    import torch_npu

    was_allowed = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable"
    torch_npu.npu.config.allow_internal_format = True
    try:
        return torch_npu.npu_format_cast(tensor.contiguous(), layouts.FRACTAL_NZ)
    finally:
        torch_npu.npu.config.allow_internal_format = was_allowed
