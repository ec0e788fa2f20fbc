"""The matmul and its variants."""

from collections.abc import Callable, Hashable
from dataclasses import fields
from math import log2, prod
from operator import attrgetter
from typing import Any

from ascmm.architectures import BLOCK_BYTES, FRACTAL_ROWS
from ascmm.arithmetic import ceil_div, round_up
from ascmm.dtypes import DTYPES
from ascmm.hardware import chip
from ascmm.operations import matmul_baselines
from ascmm.operations.base import Operation, TensorSpec
from ascmm.records import LAYOUTS, Problem, Target

OUT_DTYPES = {name: dtype.outputs for name, dtype in DTYPES.items() if dtype.outputs}
MOST_ELEMENTS = 2**31 - 1  # a kernel's integers are int32

_all_but_m = attrgetter(*(field.name for field in fields(Problem) if field.name != "m"))


class Matmul(Operation):
    name = Problem.operation
    checked_by = "ascmm.backends.matmul.reference:MatmulReference"
    baseline = staticmethod(matmul_baselines.hand_rule)
    vendor_tiling = staticmethod(matmul_baselines.cann_default)

    def tensors(self, problem: Problem) -> list[TensorSpec]:
        m, n, k, group = problem.m, problem.n, problem.k, BLOCK_BYTES // problem.element_bytes
        weights = {"nk": (n, k), "kn": (k, n), "nz": (ceil_div(k, group), round_up(n, FRACTAL_ROWS), group)}
        return [
            TensorSpec("x", (m, k), problem.dtype),
            TensorSpec("weight", weights[problem.layout], problem.dtype),
            *[TensorSpec("bias", (n,), problem.bias_dtype)] * problem.bias,
            *[TensorSpec("scale", (n,), "uint64")] * problem.scaled,
            TensorSpec("y", (m, n), problem.out_dtype, "output"),
        ]

    def why_untunable(self, problem: Problem) -> str | None:
        if problem.dtype not in OUT_DTYPES:
            return f"{problem.dtype} is not supported; use one of {', '.join(OUT_DTYPES)}"
        if problem.out_dtype not in OUT_DTYPES[problem.dtype]:
            return f"{problem.dtype} inputs give {' or '.join(OUT_DTYPES[problem.dtype])}, not {problem.out_dtype}"
        if problem.layout not in LAYOUTS:
            return f"unknown weight layout {problem.layout!r}; use one of {', '.join(LAYOUTS)}"
        sizes = problem.m, problem.n, problem.k
        if not 0 < min(sizes) <= max(sizes) < 2**30:  # a kernel rounds them up, and doubles N
            return "M, N and K must be positive and below 2^30"
        for spec in self.tensors(problem):
            if (elements := prod(spec.shape)) > MOST_ELEMENTS:
                return f"{spec.name} has {elements:,} elements, and a kernel addresses fewer than 2^31"
        return None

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
        )

    def why_no_vendor_op(self, problem: Problem) -> str | None:
        if problem.dtype != problem.out_dtype or problem.layout == "nz":
            return "F.linear takes a plain floating-point weight, and gives the input's dtype"
        return None

    def vendor_op(self, problem: Problem) -> Callable[..., Any]:
        from torch.nn.functional import linear

        return lambda x, weight, bias=None: linear(x, weight.t() if problem.layout == "kn" else weight, bias)


def compute_us(problem: Problem, target: Target) -> float:
    """The time of the multiplications at the peak rate of the target's cores."""
    facts = chip(target.soc)
    macs_per_us = target.cores * facts.clock_mhz * facts.macs_per_cycle(problem.element_bytes)
    return problem.m * problem.n * problem.k / macs_per_us


MATMUL = Matmul()
