"""Which of a server's matmuls can reach our kernels, and what it costs to get there.

The plug-in meets these facts in a call. The coverage and the report must know them in advance, from a problem.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from ascmm.hardware import SHIPPED_PROFILE, chip
from ascmm.operations.matmul import vendor_op_for
from ascmm.problems import AnyProblem, Problem

NOT_A_MATMUL = "not a matmul"
UNSUPPORTED = "unsupported call"
FLOAT_BIAS = "fused with a floating-point bias"  # we would need a second kernel to add it to int8 products
HOOK_US = 15  # the host time that a hook adds to an eager call, rounded up from benchmarks/vllm_host_cost.py


class Detour(NamedTuple):
    """Work on the device that the server's op does without. Our gain has to pay for it."""

    reason: str
    ops: int
    moved_bytes: int = 0

    def time_us(self, soc: str) -> float:
        return self.ops * SHIPPED_PROFILE.launch_us + self.moved_bytes / (chip(soc).hbm_gb_s * 1e3)


# The server widens the 16-bit bias of its experts. We pay for that, and for narrowing it again.
BIAS_CASTS = Detour("fused with an fp32 bias", ops=2)


def transposition(rows: int, output_bytes: int) -> Detour | None:
    """From our batched output, [B, M, N], to the [M, B, N] that the server's op gives."""
    return Detour("fused with a transpose", ops=1, moved_bytes=2 * output_bytes) if rows > 1 else None


def why_out_of_reach(problem: AnyProblem) -> str:
    """The plug-in sees only the calls of the vendor's matmul ops."""
    if not isinstance(problem, Problem):
        return NOT_A_MATMUL
    if not (op := vendor_op_for(problem)) or not op.hook:
        return UNSUPPORTED
    return FLOAT_BIAS if problem.token_scale and problem.bias else ""


def kind_of(problem: Problem) -> str:
    """The plug-in keeps or drops the hooks of one kind together."""
    op = problem.scheme.expert_vendor if problem.groups > 1 else problem.scheme.vendor
    return "batched" if problem.batch > 1 else op.hook if op else ""


def hook_gain_us(eager_gains_us: Sequence[float]) -> float:
    """What a hook is worth to one layer, given the time saved at each tuned M that is too large for the graphs."""
    return fmean(eager_gains_us or [0]) - HOOK_US
