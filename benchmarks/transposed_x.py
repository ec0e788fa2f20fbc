"""What a transposed x costs. Every time is simulated, on a 910B3 with a cold L2.

Tunes a seeded sample of the shapes in each CSV with a plain x and with `x_layout=km`, and prints the geometric mean and
the worst case of the plain winner's time over the other's. Decode is M <= 256.

Target: a transposed x takes at most 1.1 times as long, which is 0.91 here, in the geometric mean.
"""

import random
import tempfile
from dataclasses import replace
from pathlib import Path

import click
import pandas as pd
from moe_layers import summary

import ascmm


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--shapes", default=24, help="So many from each file.")
@click.option("--jobs", type=click.IntRange(1), help="Worker processes.")
def main(files, shapes, jobs):
    rows = []
    for path in files:
        problems = [shape.problem for shape in ascmm.read_shapes(path)]
        plain = random.Random(0).sample(problems, min(shapes, len(problems)))
        pairs = {problem: replace(problem, x_layout="km") for problem in plain}
        with tempfile.TemporaryDirectory() as folder:
            outcome = ascmm.tune([*pairs, *pairs.values()], Path(folder, "tuned.db"), backend="sim", jobs=jobs)
        times_us = {result.winner.problem: result.winner.latency_us for result in outcome.results}
        for problem, transposed in pairs.items():
            phase = "decode" if problem.m <= 256 else "prefill"
            rows.append({"model": path.stem, "phase": phase, "speed": times_us[problem] / times_us[transposed]})
    table = pd.DataFrame(rows)
    table = pd.concat([table, table.assign(model="all"), table.assign(model="all", phase="both")])
    print("Simulated speed of a transposed x, against a plain one: geometric mean (worst case)")
    print(table.groupby(["model", "phase"]).speed.agg(["size", summary]).to_string())


if __name__ == "__main__":
    main()
