"""How often noise decides a final, and how often it makes `ascmm check` cry wolf.

    python benchmarks/promotion_noise.py [--noise 0.03] [--repeats 1000]

Each sample is the true time under log-normal noise. The decisions are the product's own, on as many samples as it
takes on an NPU. A final sets the incumbent against one challenger, or against three. A check covers 500 shapes,
whose stored times are as noisy as the new ones. No device is involved: this tests the statistics.
"""

import click
import numpy as np

from ascmm.autotune.promotion import FINAL_SAMPLES, pick_winner, spread_us
from ascmm.autotune.regressions import SlowdownTest
from ascmm.hardware import make_target
from ascmm.problems import Problem
from ascmm.records import Config, Measurement, Provenance, Winner
from ascmm.search_spaces import default_config

SHAPES = 500
PROBLEM, TARGET = Problem(16, 4096, 4096), make_target("npu")


class NoisyDevice:
    def __init__(self, noise):
        self.noise, self.true_us, self.random = noise, 100.0, np.random.default_rng(0)

    def timing(self, true_us, samples=FINAL_SAMPLES):
        samples_us = true_us * self.random.lognormal(0, self.noise, samples)
        return Measurement("ok", float(np.median(samples_us)), samples_us=tuple(samples_us), checked=True)

    def measure(self, problem, target, configs, *, samples):
        return [self.timing(self.true_us, samples) for _ in configs]


def incumbent_survives(device, challengers_us):
    timings = {Config(family=str(i)): device.timing(time_us) for i, time_us in enumerate([100, *challengers_us])}
    incumbent = next(iter(timings))
    return pick_winner(timings, [incumbent]) == incumbent


def share_flagged(device, slowdown):
    config, device.true_us = default_config(PROBLEM, TARGET), 100 * slowdown
    stored = (device.timing(100) for _ in range(SHAPES))
    winners = (Winner(PROBLEM, TARGET, config, Provenance(), t.latency_us, spread_us(t.samples_us)) for t in stored)
    return np.mean([SlowdownTest(SHAPES).retime(winner, device).regressed for winner in winners])


@click.command(help=__doc__)
@click.option("--noise", default=0.03)
@click.option("--repeats", type=click.IntRange(20), default=1000)
def main(noise, repeats):
    device = NoisyDevice(noise)

    def survival(*challengers_us):
        return np.mean([incumbent_survives(device, challengers_us) for _ in range(repeats)])

    print(f"incumbent survives an equal config:    {survival(100):.1%} (target 95%)")
    print(f"incumbent survives three equal ones:   {survival(100, 100, 100):.1%}")
    print(f"a config that is 5% faster wins:       {1 - survival(100 / 1.05):.1%} (target 95%)")
    alarms = [share_flagged(device, 1.0) > 0 for _ in range(repeats // 20)]
    print(f"checks of {SHAPES} sound shapes that fail: {sum(alarms)} of {len(alarms)} (target 0)")
    print(f"shapes slowed by 10% that are flagged: {share_flagged(device, 1.1):.1%} (target 100%)")


if __name__ == "__main__":
    main()
