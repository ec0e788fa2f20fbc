"""The check at a config's first use: its whole output beside the fallback's, on inputs that can show a fault.

A caller's own x may be zeros, so the inputs are ours. Only a large weight is the caller's, to save its memory.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from math import inf, prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ascmm.checks import POISON
from ascmm.checks.comparison import mismatch, quantised_mismatch
from ascmm.dispatch.calls import Tensors
from ascmm.dtypes import DTYPES
from ascmm.experts import Counts, edge_counts, skewed_counts
from ascmm.lookup.rules import NOT_CHECKED, Refused
from ascmm.operations import MATMUL
from ascmm.operations.matmul import vendor_error
from ascmm.problems import Problem
from ascmm.runtime import fallback, layouts
from ascmm.runtime.operands import MatmulInputs, Weight, as_stored, blocks_of
from ascmm.runtime.tensors import SCALE_DTYPES, torch_dtype

Run = Callable[[Tensors, Mapping[str, Any]], Tensor]

LARGE_BYTES = 2**20  # of a weight of which the check makes no double
PERIOD = 65_521  # an input repeats after this many elements; a prime, so that no two rows or tiles are alike
SAMPLE = 64  # rows or columns of an output that are brought to the host
LIMIT = 1.5  # it stands for any limit of SwiGLU, and clamps a part of gates whose size is about 1
LEAST_VARIED = 0.9  # the share of outputs that must differ from the next one
WIDEST_SPREAD = 10_000  # of the largest output over the median; uninitialised memory gives far more


class _Thread(threading.local):
    is_checking = False  # a hook must then leave the vendor's op alone, or our kernel would be compared with itself


this_thread = _Thread()


def compare(
    problem: Problem, arguments: Mapping[str, Any], run: Run, device: torch.device, weight: Weight | None
) -> str | None:
    """What is wrong with the output of `run`, if anything. Without a `weight`, it makes one."""
    with _undisturbed():
        tensors = _test_inputs(problem, arguments, device)
        is_callers = weight is not None and blocks_of(weight).nbytes > LARGE_BYTES
        weight = weight if weight is not None and is_callers else _test_weight(problem, arguments, device)
        inputs = MatmulInputs(
            **tensors, weight=weight, out_dtype=torch_dtype(problem.out_dtype), epilogue=problem.epilogue,
            cumulative="cumulative" in arguments, limit=arguments.get("limit", inf),
        )  # fmt: skip
        tensors["weight"] = blocks_of(weight)
        plain = inputs.without_epilogue(torch.bfloat16) if problem.scheme.is_fused else inputs._replace(bias=None)
        typical, is_padded = _probe(plain, problem) if is_callers else (None, False)
        if problem.scheme.is_fused:  # a gate far below 0 would hide its column of up, so gates are scaled to about 1
            tensors["token_scale"].mul_(1 / (typical or fallback.run(plain).abs().max().item() / 4 or 1))
        elif typical and inputs.bias is not None and inputs.bias.is_floating_point():
            inputs.bias.mul_(typical)  # or it could drown the products
        elif problem.batch > 1 and not is_callers:  # torch.bmm would read NZ through an operator that must be compiled
            inputs = inputs.without_nz()
        reason = _run_and_compare(problem, run, tensors, arguments, inputs)
        for counts in edge_counts(problem.m, problem.groups) if "counts" in tensors else ():  # as in tuning
            tensors["counts"].copy_(_as_counts(counts, arguments))
            reason = reason or _run_and_compare(problem, run, tensors, arguments, inputs)
    # Zeros can hide a fault, and a pass holds for every weight of this problem.
    return reason or (compare(problem, arguments, run, device, None) if is_padded else None)


def _run_and_compare(
    problem: Problem, run: Run, tensors: Tensors, arguments: Mapping[str, Any], inputs: MatmulInputs
) -> str | None:
    expected, slack = fallback.run(inputs), vendor_error(problem)
    if isinstance(expected, Tensor):
        return mismatch(run(tensors | {"y": _poisoned(expected)}, arguments), expected, problem.k, slack)
    y, y_scale = expected
    run(tensors := tensors | {"y": _poisoned(y), "y_scale": _poisoned(y_scale)}, arguments)
    return quantised_mismatch(tensors["y"], tensors["y_scale"], y * y_scale[:, None], 1, slack)


def _poisoned(like: Tensor) -> Tensor:
    """Fresh memory may still hold the right values from an earlier check."""
    tensor = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    tensor.view(torch.uint8).fill_(POISON)
    return tensor


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Out of reach of the caller's modes, gradients and autocast."""
    this_thread.is_checking = True
    try:
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch._C._DisableAutocast(), torch.no_grad():
            yield
    finally:
        this_thread.is_checking = False


def _probe(inputs: MatmulInputs, problem: Problem) -> tuple[float, bool]:
    """The size of a typical output, and whether zeros pad the weight. Raises if it is zeros, one value or garbage.

    Only products can tell, since a weight in NZ cannot be sliced.
    """
    rows = fallback.run(inputs).flatten(0, -2)
    sample = rows[:: max(1, len(rows) // SAMPLE)].cpu().double()
    typical, varied = sample.abs().median().item(), (sample.diff() != 0).double().mean().item()
    if not (varied >= LEAST_VARIED and sample.abs().max().item() < WIDEST_SPREAD * typical):  # false with any NaN
        raise Refused(NOT_CHECKED)
    is_padded = not (sample[:, 0].any() and sample[:, -1].any())
    for end in (0, problem.k - 1):
        line = _as_operand((torch.arange(problem.k, device="cpu") == end) * 0.99, problem.dtype)
        picked = fallback.run(inputs._replace(x=_tiled(line, inputs.x.shape, rows.device)))[..., :SAMPLE].cpu()
        # Each row is now one line of its expert's weight. The vendor's W4A8 op gives zeros only roughly.
        is_padded |= picked.double().abs().amax(-1).min().item() < typical / problem.k**0.5 / 16
    return typical, is_padded


def _test_inputs(problem: Problem, arguments: Mapping[str, Any], device: torch.device) -> Tensors:
    """All but the weight, in the form that `arguments` give. x has the shape [..., M, K]."""
    tensors = {}
    for offset, (name, shape, dtype, _) in enumerate(MATMUL.tensors(problem), 1):
        values = _noise().roll(offset * 1009)
        if name == "x":
            x = _tiled(_as_operand(values, dtype), shape, device, arguments, name)
            tensors[name] = x.mT if problem.x_layout == "km" else x
        elif name == "bias":
            kind = torch_dtype(dtype)
            tensors[name] = _tiled((values if kind.is_floating_point else values * 2**14).to(kind), shape, device)
        elif name == "scale":  # every type of scale holds these exactly, and they keep fp16 outputs in range
            wanted = SCALE_DTYPES[arguments.get("scale_type", 0)] if problem.scaled_by_vectors else torch.int64
            tensors[name] = _tiled(layouts.scale_as((values * 32 + 96).floor() * 2**-18, wanted), shape, device)
        elif name == "token_scale":
            tensors[name] = _tiled(values / 2 + 1, shape, device)
        elif name == "counts":
            tensors[name] = _as_counts(skewed_counts(problem.m, problem.groups), arguments).to(device)
    return tensors


def _as_counts(counts: Counts, arguments: Mapping[str, Any]) -> Tensor:
    rows = torch.tensor(counts, dtype=torch.int64, device="cpu")
    return rows.cumsum(0) if "cumulative" in arguments else rows


def _test_weight(problem: Problem, arguments: Mapping[str, Any], device: torch.device) -> Weight:
    (*stack, n, k), is_kn = problem.weight_shape, problem.layout in ("kn", "kn_nz")
    is_float = torch_dtype(problem.weight_dtype).is_floating_point
    values = _noise() * 3 / k**0.5 if is_float else _noise()  # sums of about 1
    shape = (*stack, k, n) if is_kn else (*stack, n, k)
    stored = _tiled(_as_operand(values, problem.weight_dtype), shape, device, arguments, "weight")
    return as_stored(stored.mT if is_kn else stored, problem)


@cache
def _noise() -> Tensor:
    """Evenly spread from -1 to 1, by a generator of our own."""
    return torch.rand(PERIOD, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") * 2 - 1


def _as_operand(values: Tensor, dtype: str) -> Tensor:
    """An integer type gets its whole range."""
    kind = torch_dtype(dtype)
    return (values if kind.is_floating_point else (values * 2 ** (DTYPES[dtype].bits - 1)).floor()).to(kind)


def _tiled(
    values: Tensor, shape: tuple[int, ...], device: torch.device, arguments: Mapping[str, Any] = {}, name: str = ""
) -> Tensor:
    """A tensor that repeats these values, with the strides that `arguments` give for its name."""
    if f"{name}_pitch" in arguments:
        strides = arguments[f"{name}_batch_stride"], arguments[f"{name}_pitch"], 1
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return _tiled(values, (span,), device).as_strided(shape, strides)
    tensor, period = torch.empty(shape, dtype=values.dtype, device=device), values[: prod(shape)].to(device)
    whole, rest = tensor.view(-1).tensor_split([prod(shape) // len(period) * len(period)])
    whole.view(-1, len(period)).copy_(period)
    rest.copy_(period[: len(rest)])
    return tensor
