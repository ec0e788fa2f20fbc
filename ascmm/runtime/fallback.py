"""Any matmul without our kernels: by the vendor's op where it has one, and else by torch."""

import logging
from functools import cache
from importlib.util import find_spec
from math import inf
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ascmm.operations.matmul import vendor_op_for
from ascmm.problems import Problem
from ascmm.runtime.layouts import scale_as
from ascmm.runtime.operands import MatmulInputs, PackedWeight, blocks_of, private_format
from ascmm.runtime.tensors import scale_dtype, torch_dtype
from ascmm.schemes import VendorOp

log = logging.getLogger(__name__)

EXACT_DEPTH = 1024  # so many int8 products add up to at most 2^24, which fp32 holds exactly

Result = Tensor | tuple[Tensor, Tensor]  # a quantised output has a scale for each row too


def run(inputs: MatmulInputs, problem: Problem | None = None) -> Any:
    """Inputs that the vendor has no op for are made simpler, step by step, until it has one or torch takes them.

    A caller who has their `problem` saves host time by passing it.
    """
    x, weight, token_scale = inputs.x, inputs.weight, inputs.token_scale
    if x.dim() != 2 and not inputs.is_batch():
        y = run(inputs._replace(x=torch.atleast_2d(x).flatten(0, -2)))
        return y.view(*x.shape[:-1], y.shape[-1])
    if token_scale is not None and (token_scale.dim() != 1 or token_scale.dtype is not torch.float32):
        return run(inputs._replace(token_scale=token_scale.flatten().float()))
    problem = problem or inputs.problem()
    if op := _vendor_op(inputs, problem):
        return globals()[op.call](as_taken(inputs, op, problem))
    inputs = inputs._replace(out_dtype=torch_dtype(problem.out_dtype))
    if problem.scheme.is_fused:
        return _with_epilogue(inputs, problem)
    if isinstance(weight, PackedWeight):
        return _joined([run(strip) for _, strip in inputs.strips()])
    if private_format(weight):
        return run(inputs.without_nz())
    if x.device.type == "npu" and not inputs.layout():
        return run(inputs._replace(weight=weight.contiguous()))
    if inputs.counts is not None:
        return _expert_by_expert(inputs)
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        if x.dtype is weight.dtype is inputs.out_dtype:
            return matmul(inputs)
        return _joined([_widened(strip, problem) for _, strip in inputs.strips()])


def _with_epilogue(inputs: MatmulInputs, problem: Problem) -> Result:
    assert inputs.scale is not None
    scheme, scale = problem.scheme, scale_as(inputs.scale, torch.float32)
    if inputs.counts is not None:
        rows = torch.arange(len(inputs.x), device=scale.device)
        scale = scale.index_select(0, (inputs.ends()[:-1] <= rows[:, None]).sum(1))  # that of each row's expert
    sums = run(inputs.without_epilogue(torch_dtype(scheme.sums))._replace(scale=None, token_scale=None))
    y = scheme.epilogue.activation(scheme.scaled(sums, None, scale, inputs.token_scale), functional, inputs.limit)
    if not scheme.epilogue.quantises:
        return y.to(inputs.out_dtype)
    y_scale = y.abs().amax(1) / 127
    return (y / y_scale[:, None]).nan_to_num(0, 0, 0).round().to(inputs.out_dtype), y_scale


def _expert_by_expert(inputs: MatmulInputs) -> Tensor:
    x, ends, (experts, n, _) = inputs.x, inputs.ends(), inputs.weight.shape
    y, starts = x.new_zeros(len(x), n, dtype=inputs.out_dtype), functional.pad(ends[:-1], (1, 0))
    if x.is_cpu:
        for expert, rows in enumerate(map(slice, starts.tolist(), ends.tolist())):
            if rows.start < rows.stop:
                y[rows] = run(inputs.member(expert, rows))
    elif not x.is_meta:  # the host must not read a device's counts, so each expert takes all rows and keeps its own
        row = torch.arange(len(x), device=x.device)[:, None]
        for expert in range(experts):
            y = torch.where((starts[expert] <= row) & (row < ends[expert]), run(inputs.member(expert, slice(None))), y)
    return y


def _widened(inputs: MatmulInputs, problem: Problem) -> Tensor:
    """For types that torch cannot multiply as they are."""
    x, weight, scale = inputs.x, blocks_of(inputs.weight), inputs.scale
    sums = _integer_sums(x, weight) if problem.scheme.is_exact else x.float() @ weight.float().mT
    if scale is not None:  # rounded as a kernel would read it
        scale = scale_as(scale_as(scale, scale_dtype(problem.scale_dtype)), torch.float32)
    return problem.scheme.scaled(sums, inputs.bias, scale, inputs.token_scale).to(inputs.out_dtype)


def _integer_sums(x: Tensor, weight: Tensor) -> Tensor:
    # torch's integer matmul misreads some strides of a single row or column, and few devices have it at all.
    if x.is_cpu and min(weight.shape) > 1:
        rows = x.contiguous().view(-1).view(x.shape)
        return torch._int_mm(rows, weight.t() if weight.t().is_contiguous() else weight.contiguous().t())
    sums = x.new_zeros(len(x), len(weight), dtype=torch.int32)
    for rows, columns in zip(x.split(EXACT_DEPTH, -1), weight.split(EXACT_DEPTH, -1), strict=True):
        sums += (rows.float() @ columns.float().t()).int()
    return sums


def _joined(strips: list[Tensor]) -> Tensor:
    return strips[0] if len(strips) == 1 else torch.cat(strips, -1)


# The vendor's ops. The table of schemes names each, and says what it takes.


@cache
def server_ops() -> Any:
    """vllm-ascend's own operators, where it is installed. They are what its server calls in place of torch_npu's."""
    try:
        if find_spec("vllm_ascend") and resolve_name("vllm_ascend.utils:enable_custom_op")():
            return torch.ops._C_ascend
    except Exception as error:  # a broken install must not stop the matmuls that do not need it
        log.warning("vllm-ascend's operators do not load, so torch_npu's stand in for them: %s", error)
    return None


def _vendor_op(inputs: MatmulInputs, problem: Problem) -> VendorOp | None:
    """The op that takes these very tensors."""
    if inputs.x.device.type != "npu" or not problem.m * problem.n * problem.k or not (op := vendor_op_for(problem)):
        return None
    lacks_sums = isinstance(inputs.weight, PackedWeight) and inputs.weight.sums is None
    is_stored_so = inputs.layout() and inputs.packing() == op.packing and not lacks_sums
    is_lone_expert = inputs.counts is not None and problem.groups == 1
    lacks_limit = inputs.limit < inf and not server_ops()  # torch_npu's own ops take none
    return op if is_stored_so and not is_lone_expert and not lacks_limit else None


def as_taken(inputs: MatmulInputs, op: VendorOp, problem: Problem) -> MatmulInputs:
    """The vectors in the form that the op takes. Those that are so already, as a server's are, cost no work."""
    x, weight, bias, scale, token_scale, counts, _, cumulative, epilogue, limit, assist = inputs
    if isinstance(weight, PackedWeight) and weight.sums is not None and scale is not None and assist is None:
        assist = 8 * weight.sums * scale_as(scale, torch.float32)
    if bias is not None and op.bias:
        bias = bias.to(torch_dtype(op.bias))
    if taken := list(map(scale_dtype, op.outputs[problem.out_dtype])):
        scale = torch.ones(1, dtype=taken[0], device=x.device) if scale is None else scale  # even for int32 sums
        scale = scale_as(scale, scale.dtype if scale.dtype in taken else taken[0])
    if counts is not None and op.counts == ("rows" if cumulative else "totals"):
        counts = torch.cat([counts[:1], counts[1:] - counts[:-1]]) if cumulative else inputs.ends()
        cumulative = not cumulative
    out_dtype = torch_dtype(problem.out_dtype)
    return MatmulInputs(x, weight, bias, scale, token_scale, counts, out_dtype, cumulative, epilogue, limit, assist)


def matmul(inputs: MatmulInputs) -> Tensor:
    x, weight, bias = inputs.x, blocks_of(inputs.weight), inputs.bias
    if inputs.is_batch():
        return torch.bmm(x, weight.mT)
    return functional.linear(x, weight, None if bias is None else bias.to(x))


def quantised(inputs: Any) -> Tensor:
    import torch_npu

    x, weight, bias, scale, token_scale, _, out_dtype = inputs[:7]
    if token_scale is not None and scale.dtype is torch.int64:  # packed scales cannot go with one
        scale = scale_as(scale, torch.float32)
    return torch_npu.npu_quant_matmul(
        x, weight.mT, scale, pertoken_scale=token_scale, bias=bias, output_dtype=out_dtype
    )


def grouped(inputs: Any) -> Tensor:
    import torch_npu

    optional = {"bias": inputs.bias, "scale": inputs.scale, "per_token_scale": inputs.token_scale}
    return torch_npu.npu_grouped_matmul(
        [inputs.x.contiguous()],
        [inputs.weight.mT],
        **{name: [tensor] for name, tensor in optional.items() if tensor is not None},
        group_list=inputs.counts,
        group_list_type=0 if inputs.cumulative else 1,
        group_type=0,  # the groups divide M
        split_item=2,  # one output
        output_dtype=inputs.out_dtype,
    )[0]


def grouped_int4(inputs: Any) -> Tensor:
    """The same op, with a scale for each group of K, and the assist matrix in the place of a bias."""
    words = inputs.weight.blocks.view(torch.int32)
    return grouped(inputs._replace(weight=words.mT, bias=inputs.assist, scale=inputs.scale[:, None]))


def swiglu(inputs: Any) -> Result:
    op, limit = _fused_op("grouped_matmul_swiglu_quant_weight_nz", "npu_grouped_matmul_swiglu_quant", inputs.limit)
    vectors = {"weight_scale": inputs.scale, "x_scale": inputs.token_scale, "group_list": inputs.counts}
    return op(inputs.x.contiguous(), inputs.weight.mT, **vectors, **limit)[:2]


def swiglu_int4(inputs: Any) -> Result:
    op, limit = _fused_op("grouped_matmul_swiglu_quant_v2", "npu_grouped_matmul_swiglu_quant_v2", inputs.limit)
    return op(
        inputs.x.contiguous(), [inputs.weight.blocks.view(torch.int32)], [inputs.scale], inputs.token_scale,
        inputs.counts, weight_assist_matrix=[inputs.assist], group_list_type=0 if inputs.cumulative else 1, **limit,
    )  # fmt: skip


def _fused_op(servers: str, torch_npus: str, limit: float) -> tuple[Any, dict[str, float]]:
    import torch_npu

    op = getattr(server_ops(), servers) if server_ops() else getattr(torch_npu, torch_npus)
    return op, {"swiglu_limit": limit} if limit < inf else {}
