"""What does a warm `ascmm.linear` cost the host, beside PyAsc's own `kernel[...]()`?

    python benchmarks/linear_host_cost.py

Both run over the tests' stand-in for CANN, whose launch does nothing, so the figures are Python and ctypes
time alone. `linear` runs `direct` at 16x4096x4096. PyAsc launches an empty kernel with as many pointers and
integers, and is handed its output. `linear` allocates its own; the stand-in's allocator is slow Python where
torch_npu's is C++, so the figure is given with it, and with torch's CPU allocator in its place.
The calls take turns, and the best of 15 rounds counts.
"""

import sys
import tempfile
import timeit
from pathlib import Path
from unittest import mock

import asc
import torch
from asc.runtime import config

import ascmm
from ascmm import kernels

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.dispatch.samples import winner, write
from tests.standin import Host, build_toolkit

M, N, K = 16, 4096, 4096


@asc.jit
def idle(
    x: asc.GlobalAddress, weight: asc.GlobalAddress, bias: asc.GlobalAddress, scale: asc.GlobalAddress,
    y: asc.GlobalAddress, m: int, n: int, k: int, tile_m: int, tile_n: int, tile_k: int, base_k: int,
    l1_stages: int, l0_stages: int, l0c_stages: int, swizzle: int, split_k: int, stagger: int, keep_x: int,
):  # fmt: skip
    pass


def best_times_us(folder):
    import torch_npu  # noqa: F401

    tuned = winner((M, N, K), {"family": "direct"}, backend="npu", vendor_us=20.0)
    path = write(folder / "tuned.db", [tuned])
    x, weight, y = (torch.zeros(shape, dtype=torch.float16).to("npu") for shape in ((M, K), (N, K), (M, N)))

    as_it_is, native, empty, cpu = ascmm.load(path), ascmm.load(path), torch.empty, torch.device("cpu")
    ascmm.warm_up(as_it_is)
    with mock.patch("torch.empty", lambda shape, dtype, device: empty(shape, dtype=dtype, device=cpu)):
        ascmm.linear(x, weight, table=native)
    assert ascmm.linear(x, weight, table=native).is_cpu  # the launcher keeps the allocator that it first saw

    config.set_platform(config.Backend.NPU)
    stream, launch = asc.lib.runtime.current_stream(), kernels.plan(tuned.problem, tuned.target, tuned.config)
    arguments = x, weight, x, x, y, *(each for each in launch.arguments.values() if isinstance(each, int))
    calls = {
        "kernel[...]()": lambda: idle[launch.blocks, stream](*arguments),
        "linear, with a C++ allocator": lambda: ascmm.linear(x, weight, table=native),
        "linear, with the stand-in's allocator": lambda: ascmm.linear(x, weight, table=as_it_is),
    }
    rounds = [{name: timeit.timeit(call, number=100) / 100 for name, call in calls.items()} for _ in range(15)]
    assert not ascmm.stats().fallbacks
    return {name: 1e6 * min(each[name] for each in rounds) for name in calls}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Host(build_toolkit(folder / "toolkit"), folder, idle=True).process() as host:
            times_us = host.submit(best_times_us, folder).result()
    pyasc_us = times_us.pop("kernel[...]()")
    print(f"kernel[...](): {pyasc_us:.1f} us")
    for label, time_us in times_us.items():
        print(f"{label}: {time_us:.1f} us, {time_us / pyasc_us:.3f} of that (target 0.2)")
