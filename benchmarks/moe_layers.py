"""What tuning gains on grouped and batched matmuls. Every kernel time is simulated, on a 910B3 with a cold L2.

Tunes the expert layers of two models and DeepSeek-V3's two batched MLA products, in decode (up to 256 tokens) and in
prefill, with the default sampler and budget. It leaves out the winners' checks, which would take most of its time.
It prints the geometric mean and the worst case of:

\b
- the share of the roofline, among shapes whose roofline time is over 20 us;
- the speed-up over CATLASS's default tiling of the same kernel;
- the speed-up over one launch for each expert or head. Each of those is tuned for its own rows, and the host is
  taken to know the counts for nothing;
- on an even routing, the time of a config that is tuned for it over the time of the winner.

Then it measures the host's cost of a layer with 256 experts.

Targets: 70% of the roofline in bf16 and 65% in W8A8; with 256 experts, a trial under 0.5 s and checks under 2 GiB.
"""

import resource
import time
from dataclasses import replace
from functools import cache
from itertools import product
from statistics import geometric_mean, median

import click
import pandas as pd

from ascmm import Problem
from ascmm.autotune.search.samplers import Search
from ascmm.autotune.search.space import Space
from ascmm.autotune.settings import Settings
from ascmm.backends.sim import SimBackend, Simulation
from ascmm.checks.matmul import MatmulReference
from ascmm.experts import even_counts
from ascmm.hardware import SHIPPED_PROFILE, make_target
from ascmm.operations import roofline_us
from ascmm.search_spaces import default_config, hand_rule
from ascmm.search_spaces.sizes import product_heights

TOKENS, EXPERTS_PER_TOKEN = (1, 16, 64, 256, 1024, 4096), 8
W8A8 = {"dtype": "int8", "out_dtype": "bf16", "token_scale": True, "layout": "kn_nz"}
BF16 = {"dtype": "bf16", "layout": "kn"}
MLA = ((512, 128), (128, 512))  # N and K of the queries' way into the latent space, and of the values' way out
# For one token. DeepSeek-V3's 16 ranks each bring as many tokens, so each gets that many tokens' rows.
LAYERS = {
    "qwen3-30b-a3b": [Problem(EXPERTS_PER_TOKEN, n, k, groups=128, **BF16) for n, k in ((1536, 2048), (2048, 768))],
    "deepseek-v3": [Problem(EXPERTS_PER_TOKEN, n, k, groups=16, **W8A8) for n, k in ((4096, 7168), (7168, 2048))],
    "mla": [Problem(1, n, k, batch=heads, **BF16) for heads in (128, 16) for n, k in MLA],
}
MANY_EXPERTS = Problem(EXPERTS_PER_TOKEN, 512, 7168, groups=256, **BF16)  # DeepSeek-V3's gate and up, on one of 8 ranks
RATIOS = ["of roofline", "vs CATLASS", "vs a launch each", "on even routing"]
TARGET, TRIALS, TRIALS_PER_EXPERT = make_target(), 16, 3


@click.command(help=__doc__)
@click.option("--only", multiple=True, type=click.Choice([*LAYERS, "host"]), help="A part to run; may be repeated.")
def main(only):
    rows = [
        {"model": model, "phase": "decode" if tokens <= 256 else "prefill"} | ratios(replace(layer, m=layer.m * tokens))
        for model in LAYERS
        if model in only or not only
        for layer, tokens in product(LAYERS[model], TOKENS)
    ]
    if rows:
        groups = pd.DataFrame(rows).groupby(["model", "phase"], sort=False)
        print("\nSimulated: geometric mean (worst case)")
        print(groups[RATIOS].agg(summary).assign(shapes=groups.size()).to_string())
    if "host" in only or not only:
        print_host_costs()


def summary(ratios):
    """Their geometric mean, and the worst."""
    known = ratios.dropna()
    return f"{geometric_mean(known):.2f} ({known.min():.3f})" if len(known) else "-"


def ratios(problem):
    baseline = hand_rule(problem, TARGET)[1]
    times_us = search(problem, TRIALS - 1) | {baseline: latency_us(problem, baseline)}
    winner, bound_us = min(times_us, key=times_us.get), roofline_us(problem, TARGET)
    heights = product_heights(problem).items()
    apart_us = sum(count * alone_us(replace(problem, m=rows, groups=1, batch=1)) for rows, count in heights)
    rivals_us = [bound_us if bound_us > 20 else float("nan"), times_us[baseline], apart_us]
    found = [*(us / times_us[winner] for us in rivals_us), on_even_routing(problem, winner)]
    print(f"{problem}: {times_us[winner]:.1f} us;", *(f"{ratio:.2f}" for ratio in found), flush=True)
    return dict(zip(RATIOS, found, strict=True))


@cache
def alone_us(problem):
    return min(search(problem, TRIALS_PER_EXPERT).values())


def on_even_routing(problem, winner):
    if problem.groups == 1:
        return float("nan")
    even = MatmulReference(problem, even_counts(problem.m, problem.groups))
    winner_us = latency_us(problem, winner, even)
    return min(winner_us, *search(problem, TRIALS, even).values()) / winner_us


def print_host_costs():
    print("\nMeasured on this host, with 256 experts (targets: 0.5 s, 2048 MiB)")
    for tokens in (256, 4096):
        problem, trials_s = replace(MANY_EXPERTS, m=MANY_EXPERTS.m * tokens), []
        times_us = search(problem, TRIALS)
        for config in times_us:
            start_s = time.process_time()
            SimBackend().measure(problem, TARGET, [config])
            trials_s.append(time.process_time() - start_s)
        start_s = time.process_time()
        checked = SimBackend().check(problem, TARGET, min(times_us, key=times_us.get))
        assert checked.status == "ok", checked.reason
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{tokens} tokens: the median trial takes {median(trials_s):.2f} s of CPU time, ", end="")
        print(f"the check {time.process_time() - start_s:.0f} s; peak {peak_mib:.0f} MiB")


def search(problem, trials, reference=None):
    """The time of each config that the tuner's sampler tries, with no checks and no database."""
    space = Space(problem, TARGET, Settings((default_config(problem, TARGET).family,)))
    sampler, times_us = Search(space.candidates(), "gap", 0, []), {}
    while len(times_us) < trials and (rows := sampler.ask()):
        config = space.config(rows[0])
        times_us[config] = latency_us(problem, config, reference)
        sampler.tell(rows[0], times_us[config])
    return times_us


def latency_us(problem, config, reference=None):
    return Simulation(problem, TARGET, config, reference=reference).latency_us(SHIPPED_PROFILE)


if __name__ == "__main__":
    main()
