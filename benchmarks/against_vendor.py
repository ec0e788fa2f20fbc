"""Our tuned kernels against the vendor's ops, on shapes whose time on a real chip has been published.

FILES hold those times. A seeded sample of their 16-bit, W8A8 and expert matmuls is tuned on the simulator, with 16
trials each. Each winner is then simulated as its row was timed: on that chip, with that state of L2, and with the
fitted cost of that way of timing and of the other kernels that it includes. Cells are geometric means.

\b
measured   the vendor's measured time over our simulated one. It holds the simulator's errors too
simulated  both simulated. The vendor is then the best of a few sensible tilings, as in fidelity.py
roofline   our share of it, with a cold L2
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import click
import pandas as pd
from fitting import grouped_fidelity, published
from layers import TRIALS, bands
from scipy.stats import gmean

import ascmm
from ascmm.backends.sim import Simulation
from ascmm.operations import roofline_us

KINDS = {"fp16": "16-bit", "bf16": "16-bit", "int8": "W8A8"}
CELL = ["kind", "timed", "M"]


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@click.option("--sample", default=10, type=click.IntRange(1), help="The most shapes for each line of the table.")
@click.option("--seed", default=0)
@click.option("--out", type=Path, help="Write each shape's figures to this CSV.")
def main(files, sample, seed, out):
    rows = (row for path in files for row in pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("records"))
    cases = pd.DataFrame(filter(None, map(case_of, rows)))
    if cases.empty:
        raise click.UsageError("no row has a time of the vendor's op")
    cases["M"] = bands(cases.problem.map(lambda problem: problem.m))
    cases = cases.sample(frac=1, random_state=seed).drop_duplicates(["problem", "target", "timed"])
    cases = cases.groupby(CELL, observed=True).head(sample)

    table = pd.concat(tuned(each, target) for target, each in cases.groupby("target", sort=False))
    if out:
        table.drop(columns="row").to_csv(out, index=False)
    ratios = {name: (name, gmean) for name in ("measured", "simulated", "roofline")}
    lines = table.groupby(CELL, observed=True).agg(shapes=("problem", "size"), **ratios, worst=("measured", "min"))
    print("Our times are simulated. Above 1, the vendor takes longer; `worst` is the least of `measured`.")
    print(lines.round(2).to_string())
    print(f"{len(table)} of {len(cases)} shapes were tuned")


def case_of(row):
    """None for a row that is not the vendor's own op, or not a matmul that a server runs."""
    target, grouped = published.target_of(row), "groups" in row
    if row["kind"] != "vendor" or row["dtype"] not in KINDS or not row["latency_us"] or not target:
        return None
    if grouped and row["impl"] not in grouped_fidelity.EPILOGUES:
        return None
    problem = grouped_fidelity.problem_of(row) if grouped else published.problem_of(row, true_bf16=True)
    timed = "in a model" if published.method(row) == "inside a model" else "alone"
    kind = KINDS[row["dtype"]] + " experts" * grouped
    return {"kind": kind, "timed": timed, "problem": problem, "target": replace(target, cache="cold"), "row": row}


def tuned(cases, target):
    """Those of the cases that have a winner, with their figures."""
    with tempfile.TemporaryDirectory() as folder:
        chip = {"soc": target.soc, "cores": target.cores}
        outcome = ascmm.tune(list(cases.problem), Path(folder) / "tuned.db", backend="sim", trials=TRIALS, **chip)
    winners = {each.winner.problem: each.winner for each in outcome.results}
    cases = cases[cases.problem.isin(list(winners))]
    found = [figures(case.row, winners[case.problem]) for case in cases.itertuples()]
    return cases.join(pd.DataFrame(found, index=cases.index))


def figures(row, winner):
    problem = winner.problem
    if "groups" in row:
        vendors = grouped_fidelity.simulations(row)
        ours = grouped_fidelity.simulate(row, winner.config)
    else:
        vendors = published.simulations(row)
        between_bytes = published.other_weights_bytes(row, problem)
        ours = Simulation(problem, published.target_of(row), winner.config, between_bytes)
    ours_us = published.predict_us(row, [ours])
    return {
        "config": winner.config,
        "ours_us": ours_us,
        "measured": float(row["latency_us"]) / ours_us,
        "simulated": published.predict_us(row, vendors) / ours_us,
        "roofline": roofline_us(problem, winner.target) / winner.latency_us,
    }


if __name__ == "__main__":
    main()
