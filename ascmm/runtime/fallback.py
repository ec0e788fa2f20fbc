"""Any matmul without our kernels: by the vendor's op where it has one, and else by torch.

`product` and `swiglu` are what a call runs when no kernel is launched, and so also the rivals that the tuner times.
"""

import logging
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from importlib.util import find_spec
from math import inf, prod
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascmm.arithmetic import ceil_div, round_up
from ascmm.hardware import BLOCK_BYTES
from ascmm.operations.matmul import vendor_takes
from ascmm.problems import Problem
from ascmm.runtime.layouts import BLOCKED, FRACTAL_NZ, ND, from_blocks, scale_as
from ascmm.runtime.tensors import DTYPE_NAMES, npu_format, torch_dtype

log = logging.getLogger(__name__)

PIECE_ELEMENTS = 2**24  # of a weight that are unpacked or widened at a time
EXACT_DEPTH = 1024  # so many int8 products add up to at most 2^24, which fp32 holds exactly


class MatmulInputs(NamedTuple):
    """x is [M, K] and the weight [N, K]. With `counts` or a batch of x, the weight is [E, N, K]."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None
    token_scale: Tensor | None = None
    counts: Tensor | None = None
    cumulative: bool = False
    packing: str = ""  # if set, `weight` holds the blocks of a weight that has `n` rows
    n: int = 0
    assist: Tensor | None = None  # which the vendor's W4A8 ops need: see `assist_matrix`
    limit: float = inf  # of SwiGLU

    @staticmethod
    def of(problem: Problem, tensors: Mapping[str, Tensor]) -> "MatmulInputs":
        """From a problem's inputs as a kernel takes them."""
        x, weight = tensors["x"].mT if problem.x_layout == "km" else tensors["x"], tensors["weight"]
        packing = f"{problem.weight_dtype}_{problem.layout}" if problem.scheme.widens else problem.layout
        if packing in ("nk", "kn"):
            weight, packing = weight.mT if packing == "kn" else weight, ""
        bias, scale, token_scale, counts = map(tensors.get, ("bias", "scale", "token_scale", "counts"))
        return MatmulInputs(x, weight, bias, scale, token_scale, counts, packing=packing, n=problem.n)

    def member(self, index: int, rows: slice) -> "MatmulInputs":
        """One expert's matmul on these rows of x."""
        vectors = _part(self.bias, index), _part(self.scale, index), _part(self.token_scale, rows)
        return MatmulInputs(self.x[rows], self.weight[index], *vectors, packing=self.packing, n=self.n)

    def strips(self) -> Iterator[tuple[slice, "MatmulInputs"]]:
        """Ranges of the output's columns, and the inputs of each with that part of the weight unpacked."""
        weight, packing, k = self.weight, self.packing, self.x.shape[-1]
        n = self.n if packing else weight.shape[-2]
        # The axis of the weight along which N runs, and how many columns one step along it covers.
        steps = {"kn_nz": (-3, weight.shape[-1]), "int4_kn": (-1, 2), "int4_kn_nz": (-3, 2 * BLOCK_BYTES)}
        axis, step = steps.get(packing, (-2, 1))
        weights = prod(weight.shape[: -3 if packing in BLOCKED else -2])
        width = round_up(ceil_div(PIECE_ELEMENTS, max(1, weights * k)), max(step, BLOCK_BYTES))
        for start in range(0, max(n, 1), width):
            size, columns = min(width, n - start), slice(start, start + width)
            part = weight.narrow(axis, start // step, ceil_div(size, step))
            part = from_blocks(part, size, k, packing) if packing else part
            bias, scale = (None if each is None else each[..., columns] for each in (self.bias, self.scale))
            yield columns, self._replace(weight=part, bias=bias, scale=scale, packing="")

    def without_nz(self) -> "MatmulInputs":
        """A weight in torch_npu's NZ format cannot be sliced, so this copies it."""
        return self._replace(weight=row_major(self.weight))

    def ends(self) -> Tensor:
        """The row of x at which each expert's rows end."""
        assert self.counts is not None
        m = len(self.x)
        return (self.counts if self.cumulative else self.counts.clamp(0, m).cumsum(0)).clamp(0, m)


def product(inputs: MatmulInputs, out_dtype: torch.dtype) -> Tensor:
    if inputs.packing:
        if _vendor_takes_experts(inputs, out_dtype):
            return _by_vendor(inputs, out_dtype)
        return _joined([product(strip, out_dtype) for _, strip in inputs.without_nz().strips()])
    if not _vendor_takes(inputs, out_dtype, is_nz=True):  # asking for the format is slow, and seldom matters
        inputs = inputs.without_nz()
        if not _vendor_takes(inputs, out_dtype, is_nz=False):
            return _by_torch(inputs, out_dtype)
    return _by_vendor(inputs, out_dtype)


def swiglu(inputs: MatmulInputs) -> tuple[Tensor, Tensor]:
    """SwiGLU of the product's two halves in int8, and each row's scale."""
    if _vendor_takes_experts(inputs, torch.int8) and (inputs.limit == inf or server_ops()):
        return _swiglu_by_vendor(inputs)
    assert inputs.scale is not None and inputs.token_scale is not None
    scale = scale_as(inputs.scale, torch.float32)
    if inputs.counts is not None:
        rows = torch.arange(len(inputs.x), device=scale.device)
        scale = scale.index_select(0, (inputs.ends()[:-1] <= rows[:, None]).sum(1))  # that of each row's expert
    sums = product(inputs._replace(scale=None, token_scale=None), torch.int32)
    gate, up = (sums * scale * inputs.token_scale[:, None]).tensor_split(2, 1)
    y = functional.silu(gate.clamp(-inf, inputs.limit)) * up.clamp(-inputs.limit, inputs.limit)
    y_scale = y.abs().amax(1) / 127
    return (y / y_scale[:, None]).nan_to_num(0, 0, 0).round().to(torch.int8), y_scale


def assist_matrix(weight_sums: Tensor, scale: Tensor) -> Tensor:
    """The vendor's W4A8 ops multiply by x - 8, whose halves fit int4, and add this. It is no bias of the layer."""
    return 8 * weight_sums * scale_as(scale, torch.float32)


@cache
def server_ops() -> Any:
    """vllm-ascend's own operators, where it is installed. They are what its server calls in place of torch_npu's."""
    try:
        if find_spec("vllm_ascend") and resolve_name("vllm_ascend.utils:enable_custom_op")():
            return torch.ops._C_ascend
    except Exception as error:  # a broken install must not stop the matmuls that do not need it
        log.warning("vllm-ascend's operators do not load, so torch_npu's stand in for them: %s", error)
    return None


class Rival:
    """The fallback, for a problem's tensors as a kernel takes them.

    The first call converts the layer's own tensors, as a server does when it loads a model. So that is never timed.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._out_dtype = problem, torch_dtype(problem.out_dtype)
        self._layer: MatmulInputs | None = None
        self._totals = lru_cache(1)(lambda counts: counts.cumsum(0))

    def __call__(self, limit: float = inf, **tensors: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        scheme, inputs = self._problem.scheme, MatmulInputs.of(self._problem, tensors)
        self._layer = self._layer or self._as_loaded(inputs)
        layer = self._layer._replace(x=inputs.x, token_scale=inputs.token_scale, counts=inputs.counts, limit=limit)
        if scheme.is_fused and not scheme.widens and inputs.counts is not None:
            # This op takes running totals. A server adds them up whether or not it runs our kernel.
            layer = layer._replace(counts=self._totals(inputs.counts), cumulative=True)
        return swiglu(layer) if scheme.is_fused else product(layer, self._out_dtype)

    def _as_loaded(self, inputs: MatmulInputs) -> MatmulInputs:
        problem, op = self._problem, self._problem.scheme.vendor
        if problem.scheme.widens and vendor_takes(problem):
            sums = torch.cat([strip.weight.sum(-1) for _, strip in inputs.strips()], -1)
            assert inputs.scale is not None
            inputs = inputs._replace(packing="int4_kn", assist=assist_matrix(sums, inputs.scale))
            if problem.layout == "kn_nz":  # the blocks are those of a matrix of bytes
                pairs = from_blocks(inputs.weight, problem.n // 2, problem.k, "kn_nz")
                inputs = inputs._replace(weight=cast_to_nz(pairs.mT))
        elif inputs.packing in BLOCKED and not problem.scheme.widens and op and problem.layout in op.layouts:
            plain = from_blocks(inputs.weight, problem.n, problem.k, inputs.packing)
            cast = cast_to_nz(plain.mT).mT if problem.layout == "kn_nz" else cast_to_nz(plain)
            inputs = inputs._replace(weight=cast, packing="")
        if vendor_takes(problem):
            bias, scale = _as_taken(inputs, self._out_dtype)
            inputs = inputs._replace(bias=bias, scale=scale)
        return inputs


def _vendor_takes(inputs: MatmulInputs, out_dtype: torch.dtype, is_nz: bool) -> bool:
    x, weight = inputs.x, inputs.weight
    if x.device.type != "npu" or not x.numel() or not weight.numel():
        return False
    layout = ("nz" if is_nz else "nk") if weight.is_contiguous() else ("kn_nz" if is_nz else "kn")
    is_km = inputs.counts is None and not x.is_contiguous() and x.mT.is_contiguous()
    groups = 1 if inputs.counts is None else max(len(weight), 2)  # one expert goes to the grouped op too
    return _takes(x.shape[-2] if is_km else 0, weight.shape[-2], x.shape[-1], x.dtype, out_dtype, layout, groups)


def _vendor_takes_experts(inputs: MatmulInputs, out_dtype: torch.dtype) -> bool:
    """The same for its ops of W4A8 and of SwiGLU, which read only a weight that is stored as [E, K, N]."""
    x, weight, is_int4 = inputs.x, inputs.weight, inputs.packing == "int4_kn" and inputs.assist is not None
    is_kn = is_int4 or (not inputs.packing and weight.mT.is_contiguous())
    if x.device.type != "npu" or not x.numel() or not is_kn or weight.dim() != 3:
        return False
    n, layout = inputs.n or weight.shape[1], "kn_nz" if npu_format(weight) == FRACTAL_NZ else "kn"
    return _takes(
        0, n, x.shape[1], x.dtype, out_dtype, layout, len(weight),
        weight_dtype="int4" * is_int4,
        epilogue="swiglu_quant" if out_dtype is torch.int8 else "none",
        token_scale=inputs.token_scale is not None,
        bias=inputs.bias is not None,
    )  # fmt: skip


@lru_cache(maxsize=4096)
def _takes(
    km_rows: int, n: int, k: int, dtype: torch.dtype, out_dtype: torch.dtype, layout: str, groups: int, **fields: Any
) -> bool:
    """M matters only for a transposed x, so `km_rows` is 0 for any other."""
    x, out = (DTYPE_NAMES.get(each, str(each)) for each in (dtype, out_dtype))
    x_layout = "km" if km_rows else "mk"
    return vendor_takes(Problem(km_rows or 1, n, k, x, out, layout=layout, x_layout=x_layout, groups=groups, **fields))


def _swiglu_by_vendor(inputs: MatmulInputs) -> tuple[Tensor, Tensor]:
    import torch_npu

    ops, limit = server_ops(), {"swiglu_limit": inputs.limit} if inputs.limit < inf else {}
    x, (_, scale) = inputs.x.contiguous(), _as_taken(inputs, torch.int8)
    if inputs.packing:
        op = ops.grouped_matmul_swiglu_quant_v2 if ops else torch_npu.npu_grouped_matmul_swiglu_quant_v2
        return op(
            x, [inputs.weight.view(torch.int32)], [scale], inputs.token_scale, inputs.counts,
            weight_assist_matrix=[inputs.assist], group_list_type=0 if inputs.cumulative else 1, **limit,
        )  # fmt: skip
    op = ops.grouped_matmul_swiglu_quant_weight_nz if ops else torch_npu.npu_grouped_matmul_swiglu_quant
    totals = inputs.counts if inputs.cumulative else inputs.ends()
    return op(x, inputs.weight.mT, weight_scale=scale, x_scale=inputs.token_scale, group_list=totals, **limit)[:2]


def _by_vendor(inputs: MatmulInputs, out_dtype: torch.dtype) -> Tensor:
    import torch_npu

    x, weight, token_scale = inputs.x, inputs.weight, inputs.token_scale
    if x.is_floating_point() and inputs.counts is None:
        return _floating_product(x, weight, inputs.bias)
    bias, scale = _as_taken(inputs, out_dtype)
    if inputs.counts is None:
        return torch_npu.npu_quant_matmul(
            x, weight.mT, scale, pertoken_scale=token_scale, bias=bias, output_dtype=out_dtype
        )
    stored, counts, cumulative = weight.mT, inputs.counts, inputs.cumulative
    if inputs.packing and scale is not None:  # W4A8 takes no running totals, and a scale for each group of K
        stored, bias, scale = weight.view(torch.int32), inputs.assist, scale[:, None]
        counts, cumulative = torch.cat([counts[:1], counts[1:] - counts[:-1]]) if cumulative else counts, False
    optional = {"bias": bias, "scale": scale, "per_token_scale": token_scale}
    return torch_npu.npu_grouped_matmul(
        [x.contiguous()],
        [stored],
        **{name: [tensor] for name, tensor in optional.items() if tensor is not None},
        group_list=counts,
        group_list_type=0 if cumulative else 1,
        group_type=0,  # the groups divide M
        split_item=2,  # one output
        output_dtype=out_dtype,
    )[0]


def _as_taken(inputs: MatmulInputs, out_dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """The bias and the scale, in the types that torch_npu's manual lists for the 910B."""
    x, bias, scale, is_grouped = inputs.x, inputs.bias, inputs.scale, inputs.counts is not None
    if is_grouped and bias is not None and x.is_floating_point():
        bias = bias.float() if x.dtype is torch.bfloat16 else bias.to(x.dtype)
    if scale is None:  # npu_quant_matmul asks for one even for int32 sums
        needs_one = not x.is_floating_point() and not is_grouped
        return bias, torch.ones(1, dtype=torch.float32, device=x.device) if needs_one else None
    taken: tuple[torch.dtype, ...]
    if inputs.packing:
        taken = (torch.int64,)
    elif out_dtype is torch.bfloat16:
        taken = (torch.bfloat16,) if is_grouped else (torch.float32, torch.bfloat16)
    else:
        taken = (torch.float32,) if is_grouped or inputs.token_scale is not None else (torch.float32, torch.int64)
    return bias, scale_as(scale, scale.dtype if scale.dtype in taken else taken[0])


def _by_torch(inputs: MatmulInputs, out_dtype: torch.dtype) -> Tensor:
    if inputs.counts is not None:
        return _expert_by_expert(inputs, out_dtype)
    x = inputs.x
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        if x.dtype is out_dtype:
            return _floating_product(x, inputs.weight, inputs.bias)
        return _joined([_widened_product(strip, out_dtype) for _, strip in inputs.strips()])


def _floating_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias) if weight.dim() == 2 else torch.bmm(x, weight.mT)


def _widened_product(inputs: MatmulInputs, out_dtype: torch.dtype) -> Tensor:
    x, weight, bias, scale, token_scale = inputs[:5]
    if x.is_floating_point():
        return _floating_product(x.to(out_dtype), weight.to(out_dtype), None if bias is None else bias.to(out_dtype))
    sums = _integer_sums(x, weight)
    if bias is not None:
        sums += bias
    if scale is None:
        return sums
    if out_dtype is torch.float16 and token_scale is None:
        scale = scale_as(scale, torch.int64)  # as a kernel's fixpipe rounds it
    y = sums * scale_as(scale, torch.float32)
    return (y if token_scale is None else y.mul_(token_scale[:, None])).to(out_dtype)


def _integer_sums(x: Tensor, weight: Tensor) -> Tensor:
    # torch's integer matmul misreads some strides of a single row or column, and few devices have it at all.
    if x.is_cpu and min(weight.shape) > 1:
        rows = x.contiguous().view(-1).view(x.shape)
        return torch._int_mm(rows, weight.t() if weight.t().is_contiguous() else weight.contiguous().t())
    sums = x.new_zeros(len(x), len(weight), dtype=torch.int32)
    for rows, columns in zip(x.split(EXACT_DEPTH, -1), weight.split(EXACT_DEPTH, -1), strict=True):
        sums += (rows.float() @ columns.float().t()).int()
    return sums


def _expert_by_expert(inputs: MatmulInputs, out_dtype: torch.dtype) -> Tensor:
    x, ends = inputs.x, inputs.ends()
    y, starts = x.new_zeros(len(x), inputs.weight.shape[1], dtype=out_dtype), functional.pad(ends[:-1], (1, 0))
    if x.is_cpu:
        for expert, rows in enumerate(map(slice, starts.tolist(), ends.tolist())):
            if rows.start < rows.stop:
                y[rows] = product(inputs.member(expert, rows), out_dtype)
    elif not x.is_meta:  # the host must not read a device's counts, so each expert takes all rows and keeps its own
        row = torch.arange(len(x), device=x.device)[:, None]
        for expert in range(len(inputs.weight)):
            own = (starts[expert] <= row) & (row < ends[expert])
            y = torch.where(own, product(inputs.member(expert, slice(None)), out_dtype), y)
    return y


def row_major(matrices: Tensor) -> Tensor:
    """A plain copy of a tensor in torch_npu's NZ format, or of its transpose. Any other tensor is returned as it is."""
    if npu_format(matrices) != FRACTAL_NZ:
        return matrices
    return _cast(matrices, ND) if matrices.is_contiguous() else _cast(matrices.mT, ND).mT


def cast_to_nz(tensor: Tensor) -> Tensor:
    """torch_npu casts only while `allow_internal_format` is on. That changes other ops too, so it is put back."""
    import torch_npu

    was_allowed = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable"
    torch_npu.npu.config.allow_internal_format = True
    try:
        return _cast(tensor.contiguous(), FRACTAL_NZ)
    finally:
        torch_npu.npu.config.allow_internal_format = was_allowed


def _cast(tensor: Tensor, to_format: int) -> Tensor:
    import torch_npu

    return torch_npu.npu_format_cast(tensor, to_format)


def _part(tensor: Tensor | None, index: int | slice) -> Tensor | None:
    return None if tensor is None else tensor[index]


def _joined(strips: list[Tensor]) -> Tensor:
    return strips[0] if len(strips) == 1 else torch.cat(strips, -1)
