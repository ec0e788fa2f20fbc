"""What does a warm direct launch cost the host, beside PyAsc's own `kernel[...]()`?

    python benchmarks/launch_cost.py

Both launch the same kernel on the same tensors, at 16x4096x4096, and both are handed their output. They run over
the tests' stand-in for CANN, whose calls return at once, so the figures are Python and ctypes time alone. That
flatters `kernel[...]()`, which on a device would also allocate, copy and wait. PyAsc compiles the kernel in
this process, so it does not read its disk cache. The calls take turns, and the best of 15 rounds counts.
"""

import sys
import tempfile
import timeit
from pathlib import Path

from ascmm import Pointer, Problem, provenance
from ascmm.hardware import make_target
from ascmm.runtime import plan
from ascmm.search_spaces import resolve

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.standin import Host, build_toolkit

PROBLEM, TARGET = Problem(16, 4096, 4096), make_target("npu")
CALLS = 100


def best_times_us(family):
    import torch
    from asc.lib import runtime

    from ascmm.runtime import launcher

    m, n, k = PROBLEM.m, PROBLEM.n, PROBLEM.k
    x, weight, y = (torch.zeros(shape).half().to("npu") for shape in ((m, k), (n, k), (m, n)))
    config = resolve(PROBLEM, TARGET, {"family": family})
    run, launch = launcher.prepare(PROBLEM, TARGET, config, 0), plan(PROBLEM, TARGET, config)

    def tensor(pointer):
        unused = torch.zeros(1, dtype=getattr(torch, pointer.dtype.replace("fp", "float"))).to("npu")
        return {"x": x, "weight": weight, "y": y}.get(pointer.operand, unused)

    arguments = {name: tensor(each) if isinstance(each, Pointer) else each for name, each in launch.arguments.items()}
    launch.kernel.hash = family  # PyAsc's cache cannot make a key for a kernel that calls plain functions
    stream = runtime.current_stream()
    calls = [lambda: run({"x": x, "weight": weight, "y": y}), lambda: launch.kernel[launch.blocks, stream](**arguments)]
    rounds = [[timeit.timeit(call, number=CALLS) for call in calls] for _ in range(15)]
    return [1e6 * min(seconds) / CALLS for seconds in zip(*rounds, strict=True)]


def main(folder):
    with Host(build_toolkit(folder / "toolkit"), folder, idle=True).process() as host:
        for family in ("direct", "mdl"):
            ours_us, pyasc_us = host.submit(best_times_us, family).result()
            print(f"{family}: {ours_us:.1f} us against {pyasc_us:.1f} us, {ours_us / pyasc_us:.3f} of it (target 0.1)")


if __name__ == "__main__":
    print(f"PyAsc {provenance.pyasc_version()}")
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
