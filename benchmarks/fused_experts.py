"""What SwiGLU and quantisation add to the first expert matmul. Our times are simulated, on a 910B3 with a cold L2.

Searches each layer with the epilogue, and without it to bf16. With `--published`, it also simulates the rows of that
grouped.csv that time CANN's fused op. Their source names neither the chip nor the routing, so that is a rough guide.

Target: the fused matmul takes at most 1.10x the time of the plain one, as a geometric mean. A miss exits with 1.
"""

import sys
from dataclasses import replace
from itertools import product
from statistics import geometric_mean

import click
import pandas as pd

from ascmm import Problem
from ascmm.autotune.search.samplers import Search
from ascmm.autotune.search.space import Space
from ascmm.autotune.settings import Settings
from ascmm.backends.sim import Simulation
from ascmm.hardware import SHIPPED_PROFILE, make_target
from ascmm.search_spaces import default_config

# The experts on one rank, N and K. Under expert parallelism each rank brings as many tokens, and gets that many's rows.
LAYERS = {
    "Qwen3-30B-A3B": (128, 1536, 2048),
    "Qwen3-235B, tp 8": (128, 384, 4096),
    "Qwen3-235B, ep 8": (16, 3072, 4096),
    "DeepSeek-V3, tp 8": (256, 512, 7168),
    "DeepSeek-V3, ep 16": (16, 4096, 7168),
}
TOKENS, EXPERTS_PER_TOKEN = (1, 16, 64, 256, 1024, 2048), 8
W8A8 = {"dtype": "int8", "out_dtype": "bf16", "token_scale": True, "layout": "kn_nz"}
FUSED, MOST_RATIO = {"epilogue": "swiglu_quant", "out_dtype": "int8"}, 1.10
VENDOR_OP = "CANN GroupedMatmulSwigluQuant"
TARGET = make_target()


@click.command(help=__doc__)
@click.option("--tokens", multiple=True, type=click.IntRange(1), default=TOKENS, help="Of a step.")
@click.option("--trials", default=16, type=click.IntRange(1), help="Of each search.")
@click.option("--weight-dtype", default="int8", type=click.Choice(["int8", "int4"]))
@click.option("--published", type=click.Path(exists=True, dir_okay=False), help="A grouped.csv.")
def main(tokens, trials, weight_dtype, published):
    ratios = []
    for (name, (groups, n, k)), count in product(LAYERS.items(), tokens):
        plain = Problem(count * EXPERTS_PER_TOKEN, n, k, groups=groups, weight_dtype=weight_dtype, **W8A8)
        plain_us, fused_us = best_us(plain, trials), best_us(replace(plain, **FUSED), trials)
        ratios.append(fused_us / plain_us)
        print(f"{name}, {count} tokens: plain {plain_us:.1f} us, fused {fused_us:.1f} us, {ratios[-1]:.3f}x")
    print(f"Fused over plain, simulated: {geometric_mean(ratios):.3f}x, at worst {max(ratios):.3f}x")
    if published:
        shares = []
        for row in pd.read_csv(published).query("impl == @VENDOR_OP").itertuples():
            problem = Problem(int(row.m), int(row.n), int(row.k), groups=int(row.groups), **W8A8 | FUSED)
            ours_us = best_us(problem, trials)
            shares.append(ours_us / row.latency_us)
            print(f"M = {row.m:.0f}: CANN {row.latency_us:.0f} us, published; ours {ours_us:.0f} us, simulated")
        print(f"Our simulated time over CANN's published one, on {len(shares)} rows: {geometric_mean(shares):.2f}x")
    sys.exit(geometric_mean(ratios) > MOST_RATIO)


def best_us(problem, trials):
    """The least time that the tuner's sampler finds, with no checks and no database."""
    space = Space(problem, TARGET, Settings((default_config(problem, TARGET).family,)))
    search, times_us = Search(space.candidates(), "gap", 0, []), []
    while len(times_us) < trials and (rows := search.ask()):
        times_us.append(Simulation(problem, TARGET, space.config(rows[0])).latency_us(SHIPPED_PROFILE))
        search.tell(rows[0], times_us[-1])
    return min(times_us)


if __name__ == "__main__":
    main()
