"""How near the winners come to the roofline on the layers of real models, and whether a change has made them faster.

Tunes a seeded sample of the shapes in FILES, with 16 trials each, in bf16 and as dynamic W8A8. Every time is
simulated, on a 910B3 with a cold L2. Cells are geometric means. To compare two versions that have the same simulator,
run the earlier with --out, and the later with --against and the same sample.

Nobody has published how long a flag takes from one core to another, and `split_k` waits for two in each turn. With
--flag-us, a further column gives the speed-up if the same winners meet flags that slow, over the same earlier times.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import click
import pandas as pd
from scipy.stats import gmean

import ascmm
from ascmm.backends.sim import Simulation
from ascmm.hardware import SHIPPED_PROFILE, chip
from ascmm.operations import roofline_us

FORMS = {
    "bf16": {"dtype": "bf16"},
    "W8A8": {"dtype": "int8", "out_dtype": "bf16", "layout": "kn_nz", "token_scale": True},
}
BANDS = {"1 to 32": 32, "33 to 128": 128, "129 to 512": 512, "over 512": float("inf")}
TRIALS = 16  # by default, a shape that has a tuned neighbour in its layer gets fewer
SHAPE = ["form", "m", "n", "k"]


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@click.option("--sample", default=20, type=click.IntRange(1), help="The shapes for each band of M.")
@click.option("--seed", default=0)
@click.option(
    "--band", "wanted", multiple=True, type=click.Choice(list(BANDS)), help="Only this band; may be repeated."
)
@click.option("--out", type=Path, help="Write each shape's time to this CSV.")
@click.option("--against", type=click.Path(exists=True, dir_okay=False), help="Such a CSV, of an earlier run.")
@click.option("--flag-us", "flags_us", multiple=True, type=click.FloatRange(0), help="May be repeated.")
def main(files, sample, seed, wanted, out, against, flags_us):
    shapes = pd.concat(map(pd.read_csv, files), ignore_index=True)[["m", "n", "k"]].drop_duplicates()
    shapes = shapes.sample(frac=1, random_state=seed)
    shapes = shapes.groupby(bands(shapes.m), observed=True).head(sample)
    sizes = shapes[bands(shapes.m).isin(wanted or BANDS)].to_numpy().tolist()
    table = pd.DataFrame(figures for form in FORMS for figures in tuned(sizes, form, flags_us))
    if out:
        table.to_csv(out, index=False)
    columns = {"shapes": ("m", "size"), "roofline": ("roofline", gmean)}
    if against:
        table = table.merge(pd.read_csv(against), on=SHAPE, suffixes=("", "_earlier"))
        table["gain"] = table.latency_us_earlier / table.latency_us
        columns |= {"speed_up": ("gain", gmean), "worst": ("gain", "min"), "best": ("gain", "max")}
        for name in map(flag_column, flags_us):
            table[name] = table.latency_us_earlier / table[name]
            columns[name] = name, gmean
    print("Simulated")
    print(table.groupby(["form", bands(table.m)], observed=True).agg(**columns).round(3).to_string())


def bands(m):
    return pd.cut(m, [0, *BANDS.values()], labels=list(BANDS)).rename("M")


def tuned(sizes, form, flags_us):
    problems = [ascmm.Problem(*each, **FORMS[form]) for each in sizes]
    with tempfile.TemporaryDirectory() as folder:
        outcome = ascmm.tune(problems, Path(folder) / "tuned.db", backend="sim", trials=TRIALS)
    for winner in (each.winner for each in outcome.results):
        problem, time_us = winner.problem, winner.latency_us
        shape = dict(zip(SHAPE, (form, problem.m, problem.n, problem.k), strict=True))
        share = roofline_us(problem, winner.target) / time_us
        yield shape | {"latency_us": time_us, "roofline": share, "config": winner.config} | slowed(winner, flags_us)


def slowed(winner, flags_us):
    simulation, clock_mhz = Simulation(winner.problem, winner.target, winner.config), chip(winner.target.soc).clock_mhz
    profiles = {flag_column(us): replace(SHIPPED_PROFILE, cross_core_cycles=us * clock_mhz) for us in flags_us}
    return {name: simulation.latency_us(profile) for name, profile in profiles.items()}


def flag_column(flag_us):
    return f"flag_{flag_us:g}_us"


if __name__ == "__main__":
    main()
