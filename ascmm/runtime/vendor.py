"""The vendor's op for each kind of matmul. On a device it is the rival when tuning, and the fallback when serving.

The types that each op takes are those of torch_npu's manual for the 910B.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ascmm.records import Problem
from ascmm.runtime.layouts import FRACTAL_NZ, from_blocks, scale_as
from ascmm.runtime.tensors import torch_dtype


def product(
    x: Tensor,
    weight: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    token_scale: Tensor | None = None,
    counts: Tensor | None = None,
    cumulative: bool = False,
) -> Tensor:
    """x is [M, K] and the weight [N, K], in any format; or the weight is [E, N, K], with `counts` or a batch of x."""
    import torch_npu

    if x.dtype is not torch.int8 and counts is None:
        return functional.linear(x, weight, bias) if weight.dim() == 2 else torch.bmm(x, weight.mT)
    bias, scale = _as_taken(weight, out_dtype, bias, scale, token_scale is not None)
    if counts is None:
        return torch_npu.npu_quant_matmul(
            x, weight.mT, scale, pertoken_scale=token_scale, bias=bias, output_dtype=out_dtype
        )
    optional = {"bias": bias, "scale": scale, "per_token_scale": token_scale}
    return torch_npu.npu_grouped_matmul(
        [x.contiguous()],
        [weight.mT],
        **{name: [tensor] for name, tensor in optional.items() if tensor is not None},
        group_list=counts,
        group_list_type=0 if cumulative else 1,
        group_type=0,  # the groups divide M
        split_item=2,  # one output
        output_dtype=out_dtype,
    )[0]


def _as_taken(
    weight: Tensor, out_dtype: torch.dtype, bias: Tensor | None, scale: Tensor | None, has_token_scale: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The bias and the scale, in types that the op takes."""
    is_grouped = weight.dim() == 3
    if is_grouped and bias is not None and bias.dtype is torch.bfloat16:
        bias = bias.float()
    if scale is None:  # npu_quant_matmul asks for one even for int32 sums
        needs_one = weight.dtype is torch.int8 and not is_grouped
        return bias, torch.ones(1, dtype=torch.float32, device=weight.device) if needs_one else None
    taken: tuple[torch.dtype, ...]
    if out_dtype is torch.bfloat16:
        taken = (torch.bfloat16,) if is_grouped else (torch.float32, torch.bfloat16)
    else:
        taken = (torch.float32,) if is_grouped or has_token_scale else (torch.float32, torch.int64)
    return bias, scale_as(scale, scale.dtype if scale.dtype in taken else taken[0])


class Rival:
    """`product`, for a problem's tensors as a kernel takes them.

    The first call converts the layer's own tensors, as a server does when it loads a model. So that is never timed.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._out_dtype = problem, torch_dtype(problem.out_dtype)
        self._layer: dict[str, Any] = {}

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: Tensor | None = None, **others: Any
    ) -> Tensor:
        problem = self._problem
        if not self._layer:
            weight = self._as_held(weight)
            bias, scale = _as_taken(weight, self._out_dtype, bias, scale, problem.token_scale)
            self._layer = {"weight": weight, "bias": bias, "scale": scale}
        return product(x.mT if problem.x_layout == "km" else x, out_dtype=self._out_dtype, **self._layer, **others)

    def _as_held(self, stored: Tensor) -> Tensor:
        import torch_npu

        problem = self._problem
        if problem.layout in ("nk", "kn"):
            return stored.mT if problem.layout == "kn" else stored
        torch_npu.npu.config.allow_internal_format = True  # or the cast does nothing
        plain = from_blocks(stored, problem.n, problem.k, problem.layout)
        if problem.layout == "nz":
            return torch_npu.npu_format_cast(plain, FRACTAL_NZ)
        return torch_npu.npu_format_cast(plain.mT.contiguous(), FRACTAL_NZ).mT
