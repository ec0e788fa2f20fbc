"""From a call's tensors to a kernel's: in which layout each can be read where it lies."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ascmm.dispatch.packing import PackedWeight
from ascmm.dispatch.routing import Conversion, Route, Tensors, route_for
from ascmm.errors import InputError
from ascmm.lookup.table import Table
from ascmm.records import Problem
from ascmm.runtime.layouts import (
    FRACTAL_NZ,
    INT4,
    LAYOUT_OF_PACKING,
    ROW_MAJOR_FORMATS,
    blocks_shape,
    from_blocks,
    scale_as,
)
from ascmm.runtime.tensors import DTYPE_NAMES, npu_format

Blocks = tuple[int, str]  # the `packed_n` and `packing` of an op
NO_BLOCKS = 0, ""
PACKING_OPS = 6  # that pack a scale; unpacking one takes fewer


class Weight(NamedTuple):
    """An [N, K] or [E, N, K] weight: a tensor of that shape, or with a `packing`, its blocks."""

    tensor: Tensor
    shape: Sequence[int]
    packing: str = ""

    @staticmethod
    def of(weight: Tensor) -> "Weight":
        if not isinstance(weight, PackedWeight):
            return Weight(weight, weight.shape)
        if weight.is_whole:
            return Weight(weight.blocks, weight.extent, weight.packing)
        return Weight(weight.unpack(), weight.shape)

    @staticmethod
    def of_op(weight: Tensor, blocks: Blocks, x: Tensor) -> "Weight":
        """With `packed_n`, an op's weight is the blocks of so many rows. A kernel would read past any other tensor."""
        packed_n, packing = blocks
        if not packed_n:
            return Weight.of(weight)
        if packing not in LAYOUT_OF_PACKING:
            raise InputError(f"packing is one of {', '.join(LAYOUT_OF_PACKING)}, not {packing!r}")
        shape = *weight.shape[:-3], packed_n, x.shape[-1] if x.dim() else 0
        fits = weight.shape == blocks_shape(shape, weight.element_size(), packing) and weight.is_contiguous()
        if packed_n < 0 or not fits or (packing in INT4 and weight.dtype is not torch.int8):
            wanted = f"the contiguous {packing} form of {list(shape)}"
            raise InputError(f"packed_n={packed_n} goes with a weight that is {wanted}, not {list(weight.shape)}")
        return Weight(weight, shape, packing)

    def plain(self) -> Tensor:
        return from_blocks(self.tensor, self.shape[-2], self.shape[-1], self.packing) if self.packing else self.tensor

    def layout(self) -> str | None:
        """The layout in which a kernel can read it in place."""
        tensor, shape, packing = self
        if packing:
            return LAYOUT_OF_PACKING[packing]
        layout = "nk" if tensor.is_contiguous() else "kn" if tensor.mT.is_contiguous() else None
        if layout is None or (stored_as := weight_format(tensor)) in ROW_MAJOR_FORMATS:
            return layout
        layout = "nz" if layout == "nk" else "kn_nz"
        return layout if stored_as == FRACTAL_NZ and _is_whole_nz(tensor, shape, layout) else None


def weight_format(weight: Tensor) -> int:
    """`npu_format`, which is slow to ask, noted on the storage. torch_npu casts to a new one, even "in place"."""
    if weight.is_cpu:
        return 0
    notes = vars(weight.untyped_storage())
    if "ascmm_format" not in notes:
        notes["ascmm_format"] = npu_format(weight)
    return notes["ascmm_format"]


def _is_whole_nz(tensor: Tensor, shape: Sequence[int], layout: str) -> bool:
    """Whether this view is all of what was cast to FRACTAL_NZ. The strides of a part say nothing of where it lies."""
    element_bytes = tensor.element_size()
    if element_bytes > 2 or tensor.storage_offset():  # torch_npu's blocks of fp32 are wider than the cube's
        return False
    is_reshaped = (base := tensor._base) is not None and base.shape[-2:] != _as_stored(tensor, layout)
    size_bytes = torch.Size(blocks_shape(shape, element_bytes, layout)).numel() * element_bytes
    return not is_reshaped and tensor.untyped_storage().nbytes() == size_bytes


def _as_stored(tensor: Tensor, layout: str) -> tuple[int, ...]:
    return tensor.shape[-2:] if layout == "nz" else tensor.shape[:-3:-1]


def present(**tensors: Tensor | None) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def linear_problem(weight: Weight, tensors: Tensors, dtype: str, out_dtype: str) -> Problem:
    """Of x [..., K] and a weight that fit each other. Only the transpose of a contiguous matrix is `km`."""
    x, (*stack, n, k) = tensors["x"], weight.shape
    groups = prod(stack)
    is_transposed = groups == 1 and x.dim() == 2 and not x.is_contiguous() and x.t().is_contiguous()
    return Problem(
        prod(x.shape[:-1]), n, k, dtype, out_dtype,
        bias="bias" in tensors,
        layout=weight.layout() or "nk",
        x_layout="km" if is_transposed else "mk",
        weight_dtype="int4" if weight.packing in INT4 else "",
        token_scale="token_scale" in tensors,
        groups=groups,
    )  # fmt: skip


def linear_route(
    weight: Weight,
    tensors: Tensors,
    out_dtype: torch.dtype,
    table: Table | None,
    arguments: Mapping[str, int] | None = None,
) -> Route:
    """The route of x [..., K] times the weight, as [M, N]. The caller has checked the tensors."""
    x = tensors["x"]
    if not x.numel() or not weight.tensor.numel():
        return Route("empty")
    if not weight.layout():
        return Route("strided weight" if weight_format(weight.tensor) in ROW_MAJOR_FORMATS else "private format")
    problem = linear_problem(weight, tensors, DTYPE_NAMES[x.dtype], DTYPE_NAMES[out_dtype])
    conversions = list(filter(None, (_conversion(problem, name, tensor) for name, tensor in tensors.items())))
    return route_for(table, problem, tensors, conversions, arguments or {}, packed=bool(weight.packing))


def _conversion(problem: Problem, name: str, tensor: Tensor) -> Conversion | None:
    if name == "weight":
        return Conversion(name, lambda weight: Weight.of(weight).tensor, 0) if type(tensor) is PackedWeight else None
    if name in ("scale", "token_scale"):
        dtype = torch.int64 if name == "scale" and problem.scale_dtype == "uint64" else torch.float32
        if tensor.dtype is not dtype:
            ops = PACKING_OPS if torch.int64 in (dtype, tensor.dtype) else 1
            return Conversion(name, partial(scale_as, dtype=dtype), ops)
    is_readable = tensor.is_contiguous() or (name == "x" and problem.x_layout == "km")
    return None if is_readable else Conversion(name, Tensor.contiguous)
