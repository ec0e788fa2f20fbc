"""How near W8A8 comes to the roofline, and what W4A8 gains on it. Every time is simulated, on a 910B3 with a cold L2.

Takes a CSV's int8 shapes, or all of them if it has none, as dynamic W8A8 with `kn_nz` weights and bf16 output. Those
whose roofline time is over 20 us get the tuner's search, without its checks. Decode is M <= 256. Up to M = 16, they are
also searched with int4 weights in each layout, and the same scales and output.

Targets, as geometric means: 70% of the roofline in decode and 75% in prefill; W4A8 1.3x as fast as W8A8.
"""

import random
from dataclasses import replace

import click
import pandas as pd
from moe_layers import TARGET, TRIALS, W8A8, latency_us, search, summary

from ascmm import Problem
from ascmm.operations import roofline_us
from ascmm.search_spaces import hand_rule

LEAST_ROOFLINE_US = 20


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--sample", type=click.IntRange(1), help="So many shapes for each row of the result; by default all.")
def main(files, sample):
    shapes = sorted({problem for path in files for problem in read(path)})
    shapes = [problem for problem in shapes if roofline_us(problem, TARGET) > LEAST_ROOFLINE_US]
    parts = {
        "W8A8, decode": (w8a8, [problem for problem in shapes if problem.m <= 256]),
        "W8A8, prefill": (w8a8, [problem for problem in shapes if problem.m > 256]),
        "W4A8 over W8A8": (w4a8, [problem for problem in shapes if problem.m <= 16]),
    }
    print("Simulated: geometric mean (worst case)")
    for title, (ratios, problems) in parts.items():
        chosen = random.Random(0).sample(problems, min(sample or len(problems), len(problems)))
        table = pd.DataFrame(map(ratios, chosen))
        figures = ", ".join(f"{name} {summary(table[name])}" for name in table)
        print(f"{title}, {len(chosen)} of {len(problems)} shapes: {figures}", flush=True)


def read(path):
    table = pd.read_csv(path)
    quantised = table[table.dtype == "int8"]
    return [Problem(row.m, row.n, row.k, **W8A8) for row in (quantised if len(quantised) else table).itertuples()]


def w8a8(problem):
    baseline_us = latency_us(problem, hand_rule(problem, TARGET)[1], None)
    winner_us = min(baseline_us, best_us(problem))
    return {"of roofline": roofline_us(problem, TARGET) / winner_us, "vs CATLASS's tiling": baseline_us / winner_us}


def w4a8(problem):
    int8_us = best_us(problem)
    return {layout: int8_us / best_us(replace(problem, weight_dtype="int4", layout=layout)) for layout in ("nk", "kn")}


def best_us(problem):
    return min(search(problem, TRIALS).values())


if __name__ == "__main__":
    main()
