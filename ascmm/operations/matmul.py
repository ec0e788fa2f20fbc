"""The matmul and its variants."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import fields
from functools import lru_cache
from math import log2, prod
from operator import attrgetter

from ascmm.arithmetic import ceil_div, round_up
from ascmm.dtypes import DTYPES
from ascmm.experts import MOST_GROUPS
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS, Target, chip
from ascmm.operations import matmul_baselines
from ascmm.operations.base import Operation, TensorSpec
from ascmm.problems import Problem
from ascmm.schemes import EPILOGUES, LAYOUTS, X_DTYPES, X_LAYOUTS, VendorOp, schemes_of

MOST_ELEMENTS = 2**31 - 1  # a kernel's integers are int32

_all_but_m = attrgetter(*(field.name for field in fields(Problem) if field.name != "m"))


class Matmul(Operation[Problem]):
    name = Problem.operation
    checked_by = "ascmm.checks.matmul:MatmulReference"
    rival = "ascmm.backends.rival:Rival"  # where the vendor has no op, our fallback is timed in its place
    baseline = staticmethod(matmul_baselines.hand_rule)
    vendor_tiling = staticmethod(matmul_baselines.cann_default)

    def tensors(self, problem: Problem) -> list[TensorSpec]:
        """With groups, the weight, the bias and the scale have a leading axis; with a batch, all tensors have."""
        m, n, k = problem.m, problem.n, problem.k
        batch = (problem.batch,) if problem.batch > 1 else ()
        stack, stored = problem.weight_shape[:-2], DTYPES[problem.weight_dtype].stored_as
        wanted = {
            TensorSpec("x", (*batch, k, m) if problem.x_layout == "km" else (*batch, m, k), problem.dtype): True,
            TensorSpec(
                "weight", stored_shape(problem.weight_shape, problem.layout, problem.weight_dtype), stored
            ): True,
            TensorSpec("bias", (*stack, n), problem.bias_dtype): problem.bias,
            TensorSpec("scale", (*stack, n), problem.scale_dtype): problem.scaled,
            TensorSpec("token_scale", (m,), "fp32"): problem.token_scale,
            TensorSpec("counts", stack, "int64", "index"): problem.groups > 1,
            TensorSpec("y", (*batch, m, problem.out_columns), problem.out_dtype, "output"): True,
            TensorSpec("y_scale", (m,), "fp32", "output"): problem.scheme.epilogue.quantises,
        }
        return [spec for spec, is_there in wanted.items() if is_there]

    def why_untunable(self, problem: Problem) -> str | None:
        return _first_broken_rule(problem)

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


@lru_cache(4096)
def vendor_op_for(problem: Problem) -> VendorOp | None:
    """The op of torch_npu that computes the problem from its tensors as they are stored."""
    op = problem.scheme.expert_vendor if problem.groups > 1 else problem.scheme.vendor
    if not op or problem.out_dtype not in op.outputs or problem.layout not in op.layouts:
        return None
    lines, length = (problem.k, problem.n) if problem.layout in ("kn", "kn_nz") else (problem.n, problem.k)
    is_nz = problem.layout in ("nz", "kn_nz")
    limits = (
        op.bias is not None or not problem.bias,
        problem.token_scale or not op.needs_token_scale,
        problem.n <= op.most_n and problem.n % op.n_multiple == 0 and problem.k <= op.most_k,
        problem.groups <= MOST_GROUPS,
        max(length, problem.m if problem.x_layout == "km" else problem.k) <= op.longest_axis,
        # An NZ weight cannot have N = 1 or K = 1 (aclnn_matmul.cpp, aclnnQuantMatmulWeightNz.md).
        not is_nz or (min(lines, length) > 1 and lines % op.nz_multiples[0] == length % op.nz_multiples[1] == 0),
    )
    return op if all(limits) else None


def vendor_error(problem: Problem) -> float:
    """How far from exact the fallback may be: see `VendorOp.error`."""
    return op.error if (op := vendor_op_for(problem)) else 0


def stored_shape(shape: Sequence[int], layout: str, dtype: str) -> tuple[int, ...]:
    """Of a weight of [..., N, K] in memory. int4 is stored as bytes, which pair values along the last axis."""
    *stack, n, k = shape
    lines, values = (k, n) if layout in ("kn", "kn_nz") else (n, k)
    bits, stored_bits = DTYPES[dtype].bits, DTYPES[DTYPES[dtype].stored_as].bits
    length, group = ceil_div(values * bits, stored_bits), BLOCK_BYTES * 8 // stored_bits
    if layout in ("nz", "kn_nz"):
        return *stack, ceil_div(length, group), round_up(lines, FRACTAL_ROWS), group
    return *stack, lines, length


@lru_cache(64)  # a search asks again for each config
def _first_broken_rule(problem: Problem) -> str | None:
    return next((reason for holds, reason in _rules(problem) if not holds), None)


def _rules(problem: Problem) -> Iterator[tuple[bool, str]]:
    """Each rule may take those before it for granted."""
    dtype, scheme, sizes = problem.dtype, problem.scheme, (problem.m, problem.n, problem.k)
    yield dtype in X_DTYPES, f"{dtype} is not supported; use one of {', '.join(X_DTYPES)}"
    weight, epilogue = problem.weight_dtype, problem.epilogue
    yield bool(schemes_of(dtype, weight)), f"{weight} weights with {dtype} x are not supported"
    yield epilogue in EPILOGUES, f"unknown epilogue {epilogue!r}; use {' or '.join(EPILOGUES)}"
    outputs = [output for each in schemes_of(dtype, weight, epilogue) for output in each.outputs]
    yield bool(outputs), f"the epilogue {epilogue} needs an int8 x, not {dtype}"
    operands = f"{weight} weights" if scheme.widens else f"{dtype} inputs"
    operands += f" with {epilogue}" * (epilogue != "none")
    yield problem.out_dtype in outputs, f"{operands} give {' or '.join(outputs)}, not {problem.out_dtype}"
    yield problem.layout in LAYOUTS, f"unknown weight layout {problem.layout!r}; use one of {', '.join(LAYOUTS)}"
    yield problem.x_layout in X_LAYOUTS, f"unknown x_layout {problem.x_layout!r}; use {' or '.join(X_LAYOUTS)}"
    # A kernel rounds them up, and doubles N.
    yield 0 < min(sizes) <= max(sizes) < 2**30, "M, N and K must be positive and below 2^30"
    yield 1 <= problem.groups <= MOST_GROUPS, f"groups is from 1 to {MOST_GROUPS:,}"
    yield problem.batch >= 1, "batch must be positive"
    has_token_scale = scheme.token_scale != "never"
    yield has_token_scale or not problem.token_scale, "a token scale needs int8 inputs, and fp16 or bf16 output"
    sides = scheme.epilogue.sides
    yield problem.n % sides == 0, f"with {epilogue}, N counts the gate and the up columns together, so it is even"
    yield problem.x_layout in scheme.x_layouts, f"{scheme.name} takes a plain x"
    yield scheme.takes_bias or not problem.bias, f"{scheme.name} has no bias"

    kind, layouts = "matmul", scheme.layouts
    if problem.groups > 1:
        kind, layouts = "grouped matmul", scheme.expert_layouts
        yield problem.x_layout == "mk" and problem.batch == 1, "a grouped matmul has a plain x, and no batch"
    elif problem.batch > 1:
        kind, layouts = "batched matmul", scheme.batch_layouts
        yield not problem.bias, "a batched matmul has no bias"
    yield bool(layouts), f"there is no {kind} in {scheme.name}"
    yield problem.layout in layouts, f"the weight of a {kind} in {scheme.name} is {' or '.join(layouts)}"

    for spec in MATMUL.tensors(problem):
        elements = prod(spec.shape) // (problem.groups if spec.name == "weight" else 1)
        yield elements <= MOST_ELEMENTS, f"{spec.name} has {elements:,} elements; a kernel addresses fewer than 2^31"


def compute_us(problem: Problem, target: Target) -> float:
    """The time of the multiplications at the peak rate of the target's cores."""
    facts = chip(target.soc)
    macs_per_us = target.cores * facts.clock_mhz * facts.macs_per_cycle(problem.element_bytes)
    return problem.batch * problem.live_rows * problem.n * problem.k / macs_per_us


MATMUL = Matmul()
