"""What does the plug-in for vllm-ascend add to the host time of an eager call?

    python -m tests.standin.acl --idle python benchmarks/vllm_host_cost.py

It needs torch_npu's wheel. Device work costs nothing, as in linear_host_cost.py. Each op is timed without its
hook, then with it: where the vendor wins, and where our kernel runs. The best of 200 rounds counts.
"""

import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import torch
import torch_npu

import ascmm
from ascmm.problems import Problem
from ascmm.records import VENDOR
from ascmm.servers import hooks

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.dispatch.samples import winner, write

N, K, STACK = 4096, 4096, 4
VENDOR_WINS, SERVED = 32, 16  # values of M
ROUNDS, CALLS = 200, 20
hooks.log.disabled = True  # or each round would say that vllm-ascend's own ops are not loaded
FIELDS = {
    "linear": {},
    "W8A8": {"dtype": "int8", "out_dtype": "fp16", "layout": "kn_nz"},
    "experts": {"groups": STACK, "layout": "kn"},
    "batched": {"batch": STACK, "layout": "kn"},
}


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="npu")


def call_of(kind, m):
    if kind == "linear":
        return partial(torch.nn.functional.linear, empty(m, K), empty(N, K))
    if kind == "W8A8":
        weight = torch_npu.npu_format_cast(empty(K, N, dtype=torch.int8), torch_npu.Format.FRACTAL_NZ)
        tensors = empty(m, K, dtype=torch.int8), weight, empty(N, dtype=torch.int64)
        return partial(torch_npu.npu_quant_matmul, *tensors, output_dtype=torch.float16)
    if kind == "experts":
        groups = {"group_list": empty(STACK, dtype=torch.int64), "group_list_type": 1, "group_type": 0, "split_item": 2}
        return partial(torch_npu.npu_grouped_matmul, [empty(m, K)], [empty(STACK, K, N)], **groups)
    return partial(torch.bmm, empty(STACK, m, K), empty(STACK, K, N))


def time_us(call):
    return min(timeit.repeat(call, torch.npu.synchronize, repeat=ROUNDS, number=CALLS)) / CALLS * 1e6


@torch.inference_mode()
def main():
    torch.npu.config.allow_internal_format = True  # as vllm-ascend sets it
    configs = {SERVED: {"family": "direct", "split_k": 1}, VENDOR_WINS: VENDOR}
    winners = [
        winner(Problem(m, N, K, **fields), config, backend="npu", vendor_us=500.0)
        for fields in FIELDS.values()
        for m, config in configs.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        table = ascmm.load(write(Path(folder, "tuned.db"), winners))
    print(f"{'':10}{'no hook':>12}{'falls back':>12}{'served':>12}")
    for kind in FIELDS:
        ascmm.reset_stats()
        times_us = [time_us(call_of(kind, VENDOR_WINS))]
        (hooked := hooks.Hooks(table)).install()
        times_us += [time_us(call_of(kind, m)) for m in (VENDOR_WINS, SERVED)]
        hooked.remove(*hooked.kinds)
        assert ascmm.stats().exact == ascmm.stats().fallbacks["vendor wins"] == ROUNDS * CALLS
        print(f"{kind:10}" + "".join(f"{each:9.1f} us" for each in times_us))


if __name__ == "__main__":
    main()
