"""How long a default run would take on one NPU, counted over the stand-in. Nothing here runs on a device.

The time is 5 s for each export of a profile, plus the stand-in's clock, plus the CPU time of every process. That is an
upper bound on the host's part: it takes none of it to overlap, and includes the stand-in's own simulation.

Real sizes are too large for the stand-in's arithmetic. So its kernels and the vendor's op compute nothing, and their
outputs are not compared. The hazard checks and the uploads are real. The vendor's op is given the share of the roofline
that it has in published measurements. OTHER is a checkout of an earlier release, which is run in the same way.

Targets, for Qwen3-32B in W8A8 at tp 4: at most one export a shape, and under 30 minutes.
"""

import json
import subprocess
import sys
from pathlib import Path

import click
import layer_sample
from layer_sample import HERE, as_shapes, call_in

import ascmm

EXPORT_S = 5
FLUSH_S = 3e-4  # reading twice the size of L2, which the stand-in's clock leaves out
VENDOR_SHARES = {16: 0.70, 128: 0.65, 512: 0.50, 2**30: 0.85}  # up to each M


def open_without_numbers(name, soc, **options):
    """Opens the back end in a worker."""
    from ascmm.backends import open_backend

    backend = open_backend(name, soc, **options)
    if name != "npu":
        return backend
    from ascmm.backends import npu
    from ascmm.operations import roofline_us
    from tests.standin import device, kernels

    def prepare(problem, target, config, index, prepare=npu.launcher.prepare):
        vendor_us = roofline_us(problem, target) / next(VENDOR_SHARES[m] for m in VENDOR_SHARES if problem.m <= m)
        if config.knobs:
            return prepare(problem, target, config, index)
        return lambda *_: device.run_task("aclnnMatmul_MatMulCommon_MatMulV2", vendor_us, {"cube": 0.5})

    npu.launcher.prepare, kernels.Simulated.execute = prepare, lambda *_: None
    if hasattr(npu, "comparison"):
        npu.comparison.reference_pieces = lambda _: []
    else:  # an earlier release
        npu.checks.require_right = lambda *_: None
    device.profile_switches.append(lambda _: device.record("clock", us=device.clock_us))
    return backend


def tune():
    from ascmm.autotune.workers import host

    host.open_backend = open_without_numbers
    outcome = ascmm.tune(as_shapes(json.loads(Path("shapes.json").read_text())), "tuned.db", backend="npu", jobs=1)
    assert not outcome.skipped, outcome.skipped[0].reason


def count(shapes):
    """The exports, and the seconds of the stand-in's clock."""
    from tests.standin import Host, build_toolkit

    host = Host(build_toolkit(Path.cwd() / "cann"), Path.cwd(), noise=0.01)
    Path("shapes.json").write_text(json.dumps(shapes))
    subprocess.run([sys.executable, "-c", "import device_time; device_time.tune()"], env=host.environment, check=True)
    calls = host.calls()
    samples = sum(call.get("kernel") == "ascmm_empty" for call in calls) / 2
    clock_s = max(call["us"] for call in calls if call["call"] == "clock") / 1e6
    return sum(call["call"] == "torch_npu.profile" for call in calls), clock_s + samples * FLUSH_S


@click.command(help=__doc__)
@layer_sample.options
def main(shapes_file, other, **sample):
    shapes, share = layer_sample.sample(shapes_file, **sample)
    for checkout in filter(None, [HERE, other]):
        (exports, device_s), host_s = call_in(checkout, count, shapes)
        minutes = (EXPORT_S * exports + device_s + host_s) / 60
        print(f"{checkout}: {exports} exports, {exports / len(shapes):.2f} a shape (target 1)")
        print(f"  {device_s:.0f} s of simulated device time, {host_s:.0f} s of CPU; {minutes:.1f} min in all")
        print(f"  in proportion, {minutes / share:.1f} min for the whole list (target 30)", flush=True)


if __name__ == "__main__":
    main()
