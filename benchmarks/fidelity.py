"""How far the simulator is from timings that others measured on real chips and published.

By default it scores the shipped constants. With --cross-validate each row is predicted by constants fitted
without any row of its shape. --fit makes the shipped constants. Both start from the vendor's published rates.
The file holds matmuls; or vector operators, if it has a column `op`; or grouped matmuls, if it has `groups`.
"""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click
import grouped_fidelity
import numpy as np
import pandas as pd
import published
import vector_fidelity
from matplotlib.figure import Figure

from ascmm.autotune.calibration import Model, Observation, fit, folds
from ascmm.hardware import SHIPPED_PROFILE, load_profile

HERE = Path(__file__).parent
OFFSETS = HERE / "timing_offsets.json"
START = Model(load_profile(HERE / "starting_profile.json"), {"back-to-back events": 0.5, "framework events": 2.0})
PIPE_COLUMNS = {"cube": "mac_us", "scalar": "scalar_us", "mte1": "mte1_us", "mte2": "mte2_us"}
FITTED_ROWS_PER_GROUP = 150
SHAPE = ["group", "m", "n", "k", "dtype", "layout_b"]


@click.command(help=__doc__)
@click.argument("measurements", type=click.Path(exists=True, dir_okay=False))
@click.option("--predictions", type=Path, help="Write the rows here, with a predicted_us column.")
@click.option("--plot", type=Path, help="Draw predicted against measured.")
@click.option("--cross-validate", "fold_count", type=click.IntRange(2), help="The number of folds.")
@click.option("--fit", "profile_path", type=Path, help="Fit to all rows, and write the profile here.")
def main(measurements, predictions, plot, fold_count, profile_path):
    table = pd.read_csv(measurements, dtype=str, keep_default_na=False)
    if "op" in table or "groups" in table:
        grouped = "groups" in table
        table = grouped_fidelity.score(table) if grouped else vector_fidelity.score(table, fold_count, profile_path)
        if predictions:
            table.drop(columns="measured_us").to_csv(predictions, index=False)
        if plot:
            draw(table.assign(kind="vendor"), plot)
        return
    rows = table.to_dict("records")
    simulations = {index: found for index, row in enumerate(rows) if (found := published.simulations(row))}
    model = Model(SHIPPED_PROFILE, json.loads(OFFSETS.read_text()))
    if profile_path:
        model = fit(observations(rows, simulations), START)
        profile_path.write_text(model.profile.to_json() + "\n")
        OFFSETS.write_text(json.dumps({name: round(us, 2) for name, us in model.offsets_us.items()}) + "\n")
    models = cross_validated(rows, simulations, fold_count) if fold_count else dict.fromkeys(simulations, model)

    predicted = {
        index: models[index].predict_us(found, published.method(rows[index])) for index, found in simulations.items()
    }
    table["predicted_us"] = pd.Series(predicted, dtype=float).round(3)
    if predictions:
        table.to_csv(predictions, index=False)
    table = table[table.kind.isin(["tiling", "vendor"])].assign(
        measured_us=pd.to_numeric(table.get("latency_us"), errors="coerce")
    )
    print_errors(table)
    print_picks(table)
    print_pipes(rows, simulations, models)
    if plot:
        draw(table, plot)


def observations(rows, simulations):
    """A bounded sample of each group, weighted so that large groups and repeated tilings do not drown the rest."""
    groups = {}
    for index in simulations:
        groups.setdefault((rows[index]["kind"], rows[index]["group"]), []).append(index)
    sample = []
    for members in groups.values():
        chosen = np.random.default_rng(0).permutation(members)[:FITTED_ROWS_PER_GROUP]
        tilings = {index: (simulations[index][0].problem, simulations[index][0].config) for index in chosen}
        repeats = Counter(tilings.values())
        for index in chosen:
            row, weight = rows[index], (FITTED_ROWS_PER_GROUP / len(repeats)) ** 0.5 / repeats[tilings[index]]
            observation = Observation(simulations[index], float(row["latency_us"]), published.method(row), weight)
            sample.append(replace(observation, busy_us=pipe_times(row)))
    return sample


def cross_validated(rows, simulations, fold_count):
    fold_of = dict(
        zip(simulations, folds([found[0].problem for found in simulations.values()], fold_count), strict=True)
    )
    models = [
        fit(observations(rows, {index: found for index, found in simulations.items() if fold_of[index] != fold}), START)
        for fold in range(fold_count)
    ]
    return {index: models[fold] for index, fold in fold_of.items()}


def pipe_times(row):
    return {pipe: float(row[column]) for pipe, column in PIPE_COLUMNS.items() if row.get(column)}


def print_errors(table):
    table = table.assign(error=100 * (table.predicted_us / table.measured_us - 1))
    summary = (
        pd.concat([table, table.assign(group="all")])
        .assign(size=lambda both: both.error.abs())
        .groupby(["kind", "group"])
        .agg(
            rows=("m", "size"),
            predicted=("predicted_us", "count"),
            median=("size", "median"),
            p90=("size", lambda size: size.quantile(0.9)),
            bias=("error", "median"),
        )
    )
    print("Absolute error of simulated against published times, % (targets: 15 for tiling, 12 for vendor)")
    print(summary.round(1).to_string())


def print_picks(table):
    """Where a shape was measured with several tilings: how much slower than the best is the one we would pick?"""
    tilings = table[table.kind == "tiling"].dropna(subset=["predicted_us", "measured_us"])
    losses = pd.Series(
        [
            100 * (rows.measured_us[rows.predicted_us.idxmin()] / rows.measured_us.min() - 1)
            for _, rows in tilings.groupby(SHAPE)
            if rows.predicted_us.nunique() > 1
        ],
        dtype=float,
    )
    print(
        f"\nLoss of the simulator's pick over {len(losses)} shapes: median {losses.median():.1f}% (target 3), ", end=""
    )
    print(f"90th percentile {losses.quantile(0.9):.1f}% (target 20)")


def print_pipes(rows, simulations, models):
    print("\nRows with pipe times, as simulated / published: time in us, then each pipe's share in %")
    for index, (simulation, *_) in simulations.items():
        if (busy_us := pipe_times(row := rows[index])) and row.get("latency_us"):
            ours, measured_us = simulation.measurement(models[index].profile), float(row["latency_us"])
            shares = (
                f"{pipe} {100 * ours.pipe_shares[pipe]:.0f}/{100 * us / measured_us:.0f}"
                for pipe, us in busy_us.items()
            )
            print(f"{row['run']:10} {row['schedule']:17} {ours.latency_us:7.0f}/{measured_us:<7.0f}", *shares, sep="  ")


def draw(table, path):
    figure = Figure(figsize=(6, 5.6), layout="constrained")
    axes = figure.subplots()
    for kind, label in (("vendor", "CANN's own tiling"), ("tiling", "stated tiling")):
        rows = table[table.kind == kind]
        axes.scatter(rows.measured_us, rows.predicted_us, s=9, alpha=0.55, linewidths=0, label=label)
    span = np.array([table.measured_us.min(), table.measured_us.max()])
    axes.fill_between(span, span / 1.15, span * 1.15, color="grey", alpha=0.25, linewidth=0, label="within 15%")
    axes.set(xscale="log", yscale="log", xlabel="published, measured on 910B chips (µs)", ylabel="simulated (µs)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
