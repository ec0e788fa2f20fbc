"""The CPU time of tuning a list of shapes with the default options, and what its winners lose against --trials 16.

Each run is on the simulator with one worker, and its time is that of the tuner and the worker. OTHER is a checkout of
an earlier release that gives each shape 16 trials, and the CPU time is then compared with its. The winners are always
compared with those of this checkout's --trials 16, since another release has other kernels and another simulator.
Where that run's CPU time is not needed, it leaves out the checks, which can only make its winners faster.

A shared host's speed drifts. So the default run is repeated for as long as the other lasts, and its mean counts.

Targets: at most 0.4x the CPU time; 99% of the winners' speed in geometric mean, and 90% at worst.
"""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import click
import layer_sample
from layer_sample import HERE, as_shapes, call_in

import ascmm
from ascmm.backends import open_backend


def open_without_checks(*arguments, **options):
    backend = open_backend(*arguments, **options)
    backend.check = lambda problem, target, config: backend.measure(problem, target, [config])[0]
    return backend


def tune(shapes, trials, checks):
    if not checks:
        from ascmm.autotune.workers import host

        host.open_backend = open_without_checks
    outcome = ascmm.tune(as_shapes(shapes), "tuned.db", backend="sim", jobs=1, trials=trials, trial_timeout_s=7200)
    return {str(each.winner.problem): each.winner.latency_us for each in outcome.results}, outcome.new_trials


def run(checkout, shapes, trials, keep, checks=True):
    """The time of each winner, and the CPU time."""
    name = (f"--trials {trials}" if trials else "default") + ("" if checks else " without checks")
    kept = keep and keep / f"{checkout.name}-{name}-{zlib.crc32(json.dumps(shapes).encode())}.json"
    result = json.loads(kept.read_text()) if kept and kept.exists() else call_in(checkout, tune, shapes, trials, checks)
    if kept:
        kept.write_text(json.dumps(result))
    (times_us, spent), cpu_s = result
    print(f"{name} in {checkout}: {len(times_us)} winners, {spent} trials, {cpu_s:.1f} s", flush=True)
    return times_us, cpu_s


@click.command(help=__doc__)
@layer_sample.options
@click.option("--keep", type=click.Path(exists=True, path_type=Path), help="A folder that keeps the runs of 16 trials.")
def main(shapes_file, other, keep, **sample):
    from scipy.stats import gmean

    shapes, _ = layer_sample.sample(shapes_file, **sample)
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(run, other or HERE, shapes, 16, keep)
        runs = [run(HERE, shapes, None, None)]
        while not beside.done():
            runs.append(run(HERE, shapes, None, None))
    (theirs, their_s), ours = beside.result(), runs[0][0]
    print(f"CPU time: {fmean(cpu_s for _, cpu_s in runs) / their_s:.2f}x (target 0.4)", flush=True)
    theirs = run(HERE, shapes, 16, keep, checks=False)[0] if other else theirs
    speeds = {name: theirs[name] / ours[name] for name in theirs}
    worst = min(speeds, key=speeds.get)
    print(f"simulated speed: {gmean(list(speeds.values())):.1%} (target 99%)")
    print(f"at worst: {speeds[worst]:.1%}, for {worst} (target 90%)")


if __name__ == "__main__":
    main()
