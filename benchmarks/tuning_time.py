"""The CPU time of tuning a list of shapes with the default options, and what its winners lose against --trials 16.

Each run is on the simulator with one worker, and its time is that of the tuner and the worker. OTHER is a checkout of
an earlier release that gives each shape 16 trials. Without it, this checkout's --trials 16 takes its place, which is
the stricter test of the winners, since both runs then have the same kernels.

Targets: at most 0.4x the CPU time; 99% of the winners' speed in geometric mean, and 90% at worst.
"""

import click
import layer_sample
from layer_sample import HERE, as_shapes, call_in

import ascmm


def tune(shapes, trials):
    outcome = ascmm.tune(as_shapes(shapes), "tuned.db", backend="sim", jobs=1, trials=trials)
    return {str(each.winner.problem): each.winner.latency_us for each in outcome.results}, outcome.new_trials


@click.command(help=__doc__)
@layer_sample.options
def main(shapes_file, other, **sample):
    from scipy.stats import gmean

    shapes, _ = layer_sample.sample(shapes_file, **sample)
    (ours, trials), our_s = call_in(HERE, tune, shapes, None)
    print(f"default: {len(ours)} winners, {trials} trials, {our_s:.1f} s", flush=True)
    (theirs, trials), their_s = call_in(other or HERE, tune, shapes, 16)
    print(f"--trials 16 in {other or HERE}: {len(theirs)} winners, {trials} trials, {their_s:.1f} s")
    speeds = {name: theirs[name] / ours[name] for name in theirs}
    worst = min(speeds, key=speeds.get)
    print(f"CPU time: {our_s / their_s:.2f}x (target 0.4)")
    print(f"simulated speed: {gmean(list(speeds.values())):.1%} (target 99%)")
    print(f"at worst: {speeds[worst]:.1%}, for {worst} (target 90%)")


if __name__ == "__main__":
    main()
