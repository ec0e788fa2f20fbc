"""What does a warm eager call cost the host, beside the vendor's op?

    python -m tests.standin.acl --idle python benchmarks/linear_host_cost.py

It needs the real torch_npu wheel. The libraries under that are the tests' stand-ins, in which device work costs
nothing, so the figures are the time of Python, torch and torch_npu on the calling thread. Each call is timed alone, and
after another operator as in a model: our launch then waits until torch_npu's queue has sent that operator on.
The calls take turns, and the best of 200 rounds counts.
"""

import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import torch
import torch_npu
from torch.nn import functional

import ascmm
from ascmm.problems import Problem
from ascmm.records import VENDOR

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.dispatch.samples import winner, write

N, K, STACK = 4096, 4096, 4
SERVED, VENDOR_WINS, SMALL_GAIN, UNTUNED = 16, 32, 64, 1000  # values of M
ROUNDS, CALLS = 200, 50


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="npu")


def table_in(folder):
    measured = partial(winner, config={"family": "direct", "split_k": 1}, backend="npu", vendor_us=500.0)
    variants = [{}, {"dtype": "int8", "out_dtype": "fp16"}, {"groups": STACK}, {"batch": STACK, "layout": "kn"}]
    winners = [measured(Problem(SERVED, N, K, **variant)) for variant in variants]
    winners += [measured((VENDOR_WINS, N, K), config=VENDOR), measured((SMALL_GAIN, N, K), vendor_us=11.0)]
    return ascmm.load(write(Path(folder, "tuned.db"), winners))


def calls_by_name():
    """The vendor's calls, each followed by ours with what `ascmm.stats()` must say of them, and the target."""
    x, weight, stack = empty(SERVED, K), empty(N, K), empty(STACK, N, K)
    x8, weight8 = empty(SERVED, K, dtype=torch.int8), empty(K, N, dtype=torch.int8)
    scale = ascmm.pack_scale(torch.ones(N)).npu()
    counts, a, b = empty(STACK, dtype=torch.int64), empty(STACK, SERVED, K), empty(STACK, K, N)
    grouped = partial(torch_npu.npu_grouped_matmul, group_list=counts, group_list_type=1, group_type=0, split_item=2)
    return {
        "F.linear": (partial(functional.linear, x, weight), None, None),
        "linear": (partial(ascmm.linear, x, weight), "exact", 2),
        "linear, vendor wins": (partial(ascmm.linear, empty(VENDOR_WINS, K), weight), "vendor wins", 1.3),
        "linear, small gain": (partial(ascmm.linear, empty(SMALL_GAIN, K), weight), "host time", 1.3),
        "linear, not tuned": (partial(ascmm.linear, empty(UNTUNED, K), weight), "no evidence", 1.3),
        "linear, as an op": (partial(torch.ops.ascmm.linear, x, weight), "exact", None),
        "npu_quant_matmul": (partial(torch_npu.npu_quant_matmul, x8, weight8, scale, output_dtype=x.dtype), None, None),
        "quant_linear": (partial(ascmm.quant_linear, x8, weight8.view(N, K), scale), "exact", None),
        "npu_grouped_matmul": (partial(grouped, [x], [b]), None, None),
        "grouped_linear": (partial(ascmm.grouped_linear, x, stack, counts), "exact", None),
        "torch.bmm": (partial(torch.bmm, a, b), None, None),
        "bmm": (partial(ascmm.bmm, a, b), "exact", None),
    }


def time_us(call):
    torch.npu.synchronize()
    return timeit.timeit(call, number=CALLS) / CALLS * 1e6


@torch.inference_mode()
def main():
    with tempfile.TemporaryDirectory() as folder:
        ascmm.use(table_in(folder))
    calls, other_operator = calls_by_name(), partial(functional.linear, empty(16, 16), empty(16, 16))
    for name, (call, outcome, _) in calls.items():
        ascmm.reset_stats()
        call()
        assert ("exact" if ascmm.stats().exact else next(iter(ascmm.stats().fallbacks), None)) == outcome, name
    alone, after = {name: [] for name in calls}, {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, (call, _, _) in calls.items():
            alone[name].append(time_us(call))
            after[name].append(time_us(lambda: (other_operator(), call())))  # noqa: B023
    print(f"{'':22}{'alone':>9}{'ratio':>7}{'target':>8}   extra after another operator")
    for name, (_, outcome, target) in calls.items():
        if outcome is None:
            vendors = name
        ratio, extra_us = min(alone[name]) / min(alone[vendors]), min(after[name]) - min(after[vendors])
        against = f"{ratio:7.2f}{target or '':>8}{extra_us:8.1f} us" if outcome else ""
        print(f"{name:22}{min(alone[name]):6.1f} us{against}")


if __name__ == "__main__":
    main()
