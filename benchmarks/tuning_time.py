"""The CPU time of tuning a list of shapes with the default options, and what its winners lose against --trials 16.

Each run is on the simulator with one worker, and its time is that of the tuner and the worker. OTHER is a checkout of
an earlier release that gives each shape 16 trials, and the CPU time is then compared with its. The winners are always
compared with those of this checkout's --trials 16, since another release has other kernels and another simulator.

Targets: at most 0.4x the CPU time; 99% of the winners' speed in geometric mean, and 90% at worst.
"""

import json
import zlib
from pathlib import Path

import click
import layer_sample
from layer_sample import HERE, as_shapes, call_in

import ascmm


def tune(shapes, trials):
    outcome = ascmm.tune(as_shapes(shapes), "tuned.db", backend="sim", jobs=1, trials=trials)
    return {str(each.winner.problem): each.winner.latency_us for each in outcome.results}, outcome.new_trials


def run(checkout, shapes, trials, keep):
    """The time of each winner, and the CPU time."""
    name = f"--trials {trials}" if trials else "default"
    kept = keep and keep / f"{checkout.name}-{trials}-{zlib.crc32(json.dumps(shapes).encode())}.json"
    result = json.loads(kept.read_text()) if kept and kept.exists() else call_in(checkout, tune, shapes, trials)
    if kept:
        kept.write_text(json.dumps(result))
    (times_us, spent), cpu_s = result
    print(f"{name} in {checkout}: {len(times_us)} winners, {spent} trials, {cpu_s:.1f} s", flush=True)
    return times_us, cpu_s


@click.command(help=__doc__)
@layer_sample.options
@click.option("--time-only", is_flag=True, help="With OTHER, leave out this checkout's --trials 16.")
@click.option("--keep", type=click.Path(exists=True, path_type=Path), help="A folder of runs that are not repeated.")
def main(shapes_file, other, time_only, keep, **sample):
    from scipy.stats import gmean

    shapes, _ = layer_sample.sample(shapes_file, **sample)
    theirs, their_s = run(other or HERE, shapes, 16, keep)
    ours, our_s = run(HERE, shapes, None, keep)
    print(f"CPU time: {our_s / their_s:.2f}x (target 0.4)", flush=True)
    if other and time_only:
        return
    theirs = run(HERE, shapes, 16, keep)[0] if other else theirs
    speeds = {name: theirs[name] / ours[name] for name in theirs}
    worst = min(speeds, key=speeds.get)
    print(f"simulated speed: {gmean(list(speeds.values())):.1%} (target 99%)")
    print(f"at worst: {speeds[worst]:.1%}, for {worst} (target 90%)")


if __name__ == "__main__":
    main()
