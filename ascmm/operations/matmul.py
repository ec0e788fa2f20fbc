"""The matmul and its variants."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields
from math import log2, prod
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from ascmm.arithmetic import ceil_div, round_up
from ascmm.dtypes import DTYPES
from ascmm.experts import MOST_GROUPS
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS, Target, chip
from ascmm.operations import matmul_baselines
from ascmm.operations.base import Operation, TensorSpec
from ascmm.records import LAYOUTS, X_LAYOUTS, Problem

OUT_DTYPES = {name: dtype.outputs for name, dtype in DTYPES.items() if dtype.outputs}
MOST_ELEMENTS = 2**31 - 1  # a kernel's integers are int32
VENDOR_LONGEST_AXIS = 65535  # of npu_quant_matmul and npu_grouped_matmul

_all_but_m = attrgetter(*(field.name for field in fields(Problem) if field.name != "m"))


class Matmul(Operation):
    name = Problem.operation
    checked_by = "ascmm.checks.matmul:MatmulReference"
    baseline = staticmethod(matmul_baselines.hand_rule)
    vendor_tiling = staticmethod(matmul_baselines.cann_default)

    def tensors(self, problem: Problem) -> list[TensorSpec]:
        """With groups, the weight, the bias and the scale have a leading axis; with a batch, all tensors have."""
        m, n, k = problem.m, problem.n, problem.k
        batch = (problem.batch,) if problem.batch > 1 else ()
        stack = (problem.groups,) if problem.groups > 1 else batch
        optional = {
            TensorSpec("bias", (*stack, n), problem.bias_dtype): problem.bias,
            TensorSpec("scale", (*stack, n), problem.scale_dtype): problem.scaled,
            TensorSpec("token_scale", (m,), "fp32"): problem.token_scale,
            TensorSpec("counts", stack, "int64", "index"): problem.groups > 1,
        }
        return [
            TensorSpec("x", (*batch, k, m) if problem.x_layout == "km" else (*batch, m, k), problem.dtype),
            TensorSpec("weight", (*stack, *_weight_shape(problem)), problem.dtype),
            *(spec for spec, is_there in optional.items() if is_there),
            TensorSpec("y", (*batch, m, n), problem.out_dtype, "output"),
        ]

    def why_untunable(self, problem: Problem) -> str | None:
        return next((reason for holds, reason in self._rules(problem) if not holds), None)

    def _rules(self, problem: Problem) -> Iterator[tuple[bool, str]]:
        dtype, sizes = problem.dtype, (problem.m, problem.n, problem.k)
        yield dtype in OUT_DTYPES, f"{dtype} is not supported; use one of {', '.join(OUT_DTYPES)}"
        outputs = " or ".join(OUT_DTYPES[dtype])
        yield problem.out_dtype in OUT_DTYPES[dtype], f"{dtype} inputs give {outputs}, not {problem.out_dtype}"
        yield problem.layout in LAYOUTS, f"unknown weight layout {problem.layout!r}; use one of {', '.join(LAYOUTS)}"
        # A kernel rounds them up, and doubles N.
        yield 0 < min(sizes) <= max(sizes) < 2**30, "M, N and K must be positive and below 2^30"
        if problem.variants:
            yield from _variant_rules(problem)
        for spec in self.tensors(problem):
            elements = prod(spec.shape) // (problem.groups if spec.name == "weight" else 1)
            too_many = f"{spec.name} has {elements:,} elements, and a kernel addresses fewer than 2^31"
            yield elements <= MOST_ELEMENTS, too_many

    def roofline_us(self, problem: Problem, target: Target) -> float:
        """The larger of compute time at peak and least traffic at the memory's bandwidth."""
        return max(compute_us(problem, target), problem.least_traffic_bytes / (chip(target.soc).hbm_gb_s * 1e3))

    def layer(self, problem: Problem) -> tuple[Hashable, int]:
        return _all_but_m(problem), problem.m

    def distance(self, problem: Problem, other: Problem) -> float:
        return (
            abs(log2(other.n / problem.n))
            + abs(log2(other.k / problem.k)) / 2
            + 4 * (other.element_bytes != problem.element_bytes)
            + 2 * (other.layout != problem.layout)
            + ((other.dtype, other.out_dtype, other.bias) != (problem.dtype, problem.out_dtype, problem.bias)) / 2
            + abs(log2(other.groups * other.batch / (problem.groups * problem.batch)))
            + 2 * len(other.variants ^ problem.variants)
        )

    def why_no_vendor_op(self, problem: Problem) -> str | None:
        if problem.weight_dtype == "int4":
            return "torch_npu multiplies no int8 x with int4 weights"
        if problem.dtype not in ("int8", problem.out_dtype):
            return "the vendor's floating-point ops give the input's dtype"
        if problem.layout == "nz" and problem.dtype == "fp32":
            return "torch_npu's FRACTAL_NZ of fp32 is not the layout nz"
        if (problem.dtype == "int8" or problem.groups > 1) and max(problem.n, problem.k) > VENDOR_LONGEST_AXIS:
            return f"the vendor's quantised and grouped ops take N and K up to {VENDOR_LONGEST_AXIS:,}"
        return None

    def vendor_op(self, problem: Problem) -> Callable[..., Any]:
        return resolve_name("ascmm.runtime.vendor:Rival")(problem)


def _weight_shape(problem: Problem) -> tuple[int, ...]:
    """Of one weight. int4 is stored as bytes, which pair values along the last axis."""
    lines, length = (problem.k, problem.n) if problem.layout in ("kn", "kn_nz") else (problem.n, problem.k)
    if problem.layout in ("nz", "kn_nz"):
        group = BLOCK_BYTES // problem.element_bytes
        return ceil_div(length, group), round_up(lines, FRACTAL_ROWS), group
    return lines, ceil_div(length, 2) if problem.weight_dtype == "int4" else length


def _variant_rules(problem: Problem) -> Iterator[tuple[bool, str]]:
    yield problem.x_layout in X_LAYOUTS, f"unknown x_layout {problem.x_layout!r}; use {' or '.join(X_LAYOUTS)}"
    yield 1 <= problem.groups <= MOST_GROUPS, f"groups is from 1 to {MOST_GROUPS:,}"
    yield problem.batch >= 1, "batch must be positive"
    yield problem.scaled or not problem.token_scale, "a token scale needs int8 inputs, and fp16 or bf16 output"
    yield problem.layout != "kn_nz" or problem.element_bytes < 4, "kn_nz is for int8 and 16-bit weights"
    if problem.weight_dtype != problem.dtype:
        pair = f"{problem.weight_dtype} weights with {problem.dtype} x"
        yield (
            (problem.dtype, problem.weight_dtype) == ("int8", "int4"),
            f"{pair} are not supported; only int4 with int8",
        )
        yield problem.scaled, "int4 weights give fp16 or bf16"
        yield problem.groups == 1, "experts cannot have int4 weights"
        yield problem.layout in ("nk", "kn"), "int4 weights are nk or kn"
    if problem.groups > 1:
        yield problem.x_layout == "mk" and problem.batch == 1, "a grouped matmul has a plain x, and no batch"
        yield problem.dtype != "fp32" and problem.layout != "nz", "experts are int8 or 16-bit, as nk, kn or kn_nz"
    if problem.batch > 1:
        yield problem.dtype != "int8" and not problem.bias, "a batched matmul is floating-point, and has no bias"
        yield problem.layout != "nz", "a batched matmul's weight is nk, kn or kn_nz"


def compute_us(problem: Problem, target: Target) -> float:
    """The time of the multiplications at the peak rate of the target's cores."""
    facts = chip(target.soc)
    macs_per_us = target.cores * facts.clock_mhz * facts.macs_per_cycle(problem.element_bytes)
    return problem.batch * problem.m * problem.n * problem.k / macs_per_us


MATMUL = Matmul()
