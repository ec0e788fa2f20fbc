"""What the default run loses of a step's time against --trials 16, on the made-up chips of wrong_chips.py.

The tuner takes each chip for an NPU with 3% noise in every sample, on which the vendor's op never wins. A step is all
shapes of one M, and its time is the sum of their winners' true times, by their counts. OTHER is a checkout of an
earlier release that gives each shape 16 trials. Without it, this checkout's --trials 16 takes its place, which is
the stricter test of the winners, since both runs then have the same kernels.

Target: at most 2%, on each chip.
"""

from collections import Counter
from functools import cache

import click
import layer_sample
import wrong_chips
from layer_sample import HERE, as_shapes, call_in

import ascmm
from ascmm.backends.sim import Simulation

NOISE = 0.03


@cache
def latencies_us(problem, target, config):
    return wrong_chips.latencies_us(Simulation(problem, target, config))


def steps_us(shapes, trials):
    """For each chip, the time of each step."""
    from tests.autotune.fake import Fake, install

    class Chip(Fake):
        def true_us(self, problem, target, config):
            return latencies_us(problem, target, config)[self.seed] if config.knobs else self.vendor_us

    found = {}
    for index, timing in enumerate(wrong_chips.WRONG_CHIPS):
        chip, steps = install(Chip(noise=NOISE, seed=index), processes=False), Counter()
        for each in ascmm.tune(as_shapes(shapes), f"{index}.db", backend="npu", trials=trials).results:
            winner = each.winner
            steps[winner.problem.m] += each.shape.count * chip.true_us(winner.problem, winner.target, winner.config)
        found[timing.__name__] = steps
    return found


@click.command(help=__doc__)
@layer_sample.options
def main(shapes_file, other, **sample):
    from scipy.stats import gmean

    shapes, _ = layer_sample.sample(shapes_file, **sample)
    ours, _ = call_in(HERE, steps_us, shapes, None)
    theirs, _ = call_in(other or HERE, steps_us, shapes, 16)
    for chip, steps in ours.items():
        losses = {m: steps[m] / theirs[chip][m] for m in steps}
        worst = max(losses, key=losses.get)
        mean = gmean(list(losses.values()))
        print(
            f"{chip}: {mean - 1:+.1%} in geometric mean (target 2%); at worst {losses[worst] - 1:+.1%}, at M = {worst}"
        )


if __name__ == "__main__":
    main()
