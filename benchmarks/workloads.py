"""What tuning gains on the layers of real models. Every time is simulated, on a 910B3 with a cold L2.

Tunes each CSV of shapes with the default options, and prints the geometric mean and the worst case of the
speed-up over the hand rule and over CANN's default tiling with its K reordering on, and of the share of the roofline.
That share counts the shapes whose roofline time is over 20 us. Decode is M <= 256.

Targets: never slower than either; 2x the hand rule in decode; 75% of the roofline in decode and 85% in prefill.
"""

import tempfile
import time
from pathlib import Path

import click
import pandas as pd
from scipy.stats import gmean

import ascmm
from ascmm.backends.sim import Simulation
from ascmm.hardware import SHIPPED_PROFILE
from ascmm.operations import roofline_us
from ascmm.search_spaces import cann_default

RATIOS = {"hand_rule": "vs hand rule", "cann_default": "vs CANN default", "roofline": "of roofline"}


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--every", default=1, type=click.IntRange(1), help="Take every Nth shape of each file.")
def main(files, every):
    frames = []
    for path in files:
        with tempfile.TemporaryDirectory() as folder:
            start_s = time.perf_counter()
            outcome = ascmm.tune(ascmm.read_shapes(path)[::every], Path(folder) / "tuned.db", backend="sim")
            elapsed_s = time.perf_counter() - start_s
        print(
            f"{path.stem}: {len(outcome.results)} tuned, {len(outcome.skipped)} skipped, in {elapsed_s:.0f} s",
            flush=True,
        )
        frames.append(pd.DataFrame(ratios(result.winner) for result in outcome.results).assign(model=path.stem))
    table = pd.concat([*frames, pd.concat(frames).assign(model="all")])
    groups = table.groupby(["phase", "model"], sort=False)
    columns = {title: groups[name].agg(summary) for name, title in RATIOS.items()}
    print("\nSimulated: geometric mean (worst case)")
    print(pd.DataFrame({"shapes": groups.size(), **columns}).sort_index(level=0, sort_remaining=False).to_string())


def ratios(winner):
    problem, target = winner.problem, winner.target
    default = cann_default(problem, target)
    default_us = default and Simulation(default[0], target, default[1]).latency_us(SHIPPED_PROFILE)
    bound_us = roofline_us(problem, target)
    times_us = {
        "hand_rule": winner.baseline_us,
        "cann_default": default_us,
        "roofline": bound_us if bound_us > 20 else None,
    }
    found = {name: us / winner.latency_us if us else float("nan") for name, us in times_us.items()}
    return {"phase": "decode" if problem.m <= 256 else "prefill", **found}


def summary(values):
    values = values.dropna()
    return f"{gmean(values):.2f} ({values.min():.3f})" if len(values) else "-"


if __name__ == "__main__":
    main()
