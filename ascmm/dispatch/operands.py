"""From a call's tensors to a kernel's: in which layout each can be read where it lies."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ascmm.backends.matmul.storage import (
    FRACTAL_NZ,
    INT4,
    LAYOUT_OF_PACKING,
    ROW_MAJOR_FORMATS,
    blocks_shape,
    from_blocks,
)
from ascmm.backends.tensors import DTYPE_NAMES
from ascmm.dispatch.active import TableLike, find
from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.packing import PackedWeight
from ascmm.dispatch.routing import AS_TUNED, run_kernel
from ascmm.errors import InputError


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
    def of_op(weight: Tensor, packed_n: int, packing: str, x: Tensor) -> "Weight":
        """With `packed_n`, an op's weight is the blocks of so many rows. A kernel would read past any other tensor."""
        if not packed_n:
            return Weight(weight, weight.shape)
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
        if layout is None or (stored_as := npu_format(tensor)) in ROW_MAJOR_FORMATS:
            return layout
        layout = "nz" if layout == "nk" else "kn_nz"
        return layout if stored_as == FRACTAL_NZ and _is_whole_nz(tensor, shape, layout) else None


def npu_format(tensor: Tensor) -> int:
    if tensor.is_cpu or tensor.device.type != "npu":
        return 0
    import torch_npu

    return torch_npu.get_npu_format(tensor)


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


def x_layout(x: Tensor) -> str:
    """`km` for the transpose of a contiguous matrix. Any other x is `mk`, after a copy if need be."""
    return "km" if not x.is_contiguous() and x.dim() == 2 and x.t().is_contiguous() else "mk"


def run_linear(
    table: TableLike,
    x: Tensor,
    weight: Weight,
    out_dtype: torch.dtype,
    others: Mapping[str, Tensor | None],
    arguments: Mapping[str, int] = AS_TUNED,
) -> Tensor | None:
    """x [..., K] times the weight, as [M, N], from one of our kernels; or None. Counts either.

    `others` are the problem's further inputs by name, which the caller has checked.
    """
    stored, shape, packing = weight
    if not x.numel() or not stored.numel():
        count_fallback("empty")
        return None
    if not (layout := weight.layout()):
        count_fallback("strided weight" if npu_format(stored) in ROW_MAJOR_FORMATS else "private format")
        return None
    n, k, groups = shape[-2], shape[-1], shape[0] if len(shape) == 3 else 1
    order = x_layout(x) if groups == 1 else "mk"
    tensors = {"x": x if order == "km" else x.contiguous(), "weight": stored}
    tensors |= {name: tensor.contiguous() for name, tensor in others.items() if tensor is not None}
    plain = x.numel() // k, n, k, DTYPE_NAMES[x.dtype], DTYPE_NAMES[out_dtype], "bias" in tensors, layout
    key = *plain, order, "int4" if packing in INT4 else "", "token_scale" in tensors, groups
    return run_kernel(find(table), key, tensors, arguments, packed=bool(packing))
