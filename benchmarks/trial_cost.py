"""The host time and memory that the embedded simulator needs.

Times the example's tuning from the command line, and then the 16 trials of one very large shape again, one by
one. Targets: 60 s for the example; 0.3 s for the median trial; no process over 2 GiB.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from threadpoolctl import threadpool_limits

import ascmm
from ascmm.backends.sim import SimBackend
from ascmm.db.store import Store
from ascmm.hardware import make_target

EXAMPLE = Path(__file__).parents[1] / "examples/shapes.yaml"
LARGE = ascmm.Problem(8192, 28672, 8192)


def seconds(action, *arguments, **options):
    start_s = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start_s


def main():
    backend, target = SimBackend(), make_target()
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("ascmm-tune"), "--shapes", EXAMPLE, "--backend", "sim"]
        example_s = seconds(subprocess.run, command, cwd=folder, capture_output=True, check=True)
        db = Path(folder) / "large.db"
        (result,) = ascmm.tune([LARGE], db, backend="sim").results
        with Store(db, read_only=True) as store:
            configs = dict.fromkeys(trial.config for trial in store.trials(LARGE, target))
    with threadpool_limits(1):
        trials_s = [seconds(backend.measure, LARGE, target, [config]) for config in configs]
        check_s = seconds(backend.check, LARGE, target, result.winner.config)
    peak_kib = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"the example: {example_s:.1f} s (target 60)")
    print(f"{LARGE}: median of {len(trials_s)} trials {statistics.median(trials_s):.3f} s (target 0.3)")
    print(f"the winner's check, once a shape: {check_s:.2f} s")
    print(f"largest process: {peak_kib / 1024:.0f} MiB (target 2048)")


if __name__ == "__main__":
    main()
