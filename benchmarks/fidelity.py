"""How far the simulator is from timings that others measured on real chips and published.

By default it scores the shipped constants. With --cross-validate each row is predicted by constants fitted
without any row of its shape. --fit makes the shipped constants. Both start from the vendor's published rates.
The file holds matmuls; or vector operators, if it has a column `op`; or grouped matmuls, if it has `groups`.
"""

import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd
from fitting import fidelity_950, grouped_fidelity, published, vector_fidelity
from fitting.model import FittedModel, Fitter, Observation, error_summary, fit
from fitting.published import OFFSETS, SHIPPED_MODEL
from matplotlib.figure import Figure

from ascmm.autotune.calibration import folds
from ascmm.hardware import SHIPPED_PROFILE, load_profile

STARTING_PROFILE = OFFSETS.with_name("starting_profile.json")
METHODS_US = {"back-to-back events": 0.5, "framework events": 2.0, "inside a model": 3.0}
PASSES_US = {"repacking": 8.0, "vector pass, each MB": 1.4}  # a megabyte in and out again, at HBM's rate
QUANTISING_US = {"DynamicQuant": 3.0, "DynamicQuant, each row of a core": 0.2, "dequantising, each row of a tile": 0.05}
START = load_profile(STARTING_PROFILE)
PIPE_COLUMNS = {"cube": "mac_us", "scalar": "scalar_us", "mte1": "mte1_us", "mte2": "mte2_us"}
FITTED_ROWS_PER_GROUP = 150
MOST_WEIGHT = 3  # of a row of a small source
SHAPE = ["group", "m", "n", "k", "dtype", "layout_a", "layout_b"]


@click.command(help=__doc__)
@click.argument("measurements", type=click.Path(exists=True, dir_okay=False))
@click.option("--predictions", type=Path, help="Write the rows here, with a predicted_us column.")
@click.option("--plot", type=Path, help="Draw predicted against measured.")
@click.option("--cross-validate", "fold_count", type=click.IntRange(2), help="The number of folds.")
@click.option("--leave-sources-out", is_flag=True, help="Predict each source by a fit to the others.")
@click.option("--fit", "profile_path", type=Path, help="Fit to all rows, and write the profile here.")
@click.option("--950", "is_950", is_flag=True, help="Score or fit the Ascend 950 instead. Needs pyasc-dev.")
def main(measurements, predictions, plot, fold_count, leave_sources_out, profile_path, is_950):
    table = pd.read_csv(measurements, dtype=str, keep_default_na=False)
    if is_950:
        fidelity_950.score(table, profile_path)
        return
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
    model, (start, names) = SHIPPED_MODEL, starting_point("includes" in table)
    if profile_path:
        model = fit(observations(rows, simulations), start, names=names)
        profile_path.write_text(model.profile.to_json() + "\n")
        offsets_us = json.loads(OFFSETS.read_text()) | {name: round(us, 3) for name, us in model.offsets_us.items()}
        OFFSETS.write_text(json.dumps(offsets_us, indent=2) + "\n")
    models = dict.fromkeys(simulations, model)
    if leave_sources_out:
        models = left_out(
            rows, simulations, [rows[index]["source_repo"] for index in simulations], Fitter(start, names)
        )
    elif fold_count:
        parts = folds([found[0].problem for found in simulations.values()], fold_count)
        models = left_out(rows, simulations, parts, Fitter(start, names))

    predicted = {index: published.predict_us(rows[index], found, models[index]) for index, found in simulations.items()}
    table["predicted_us"] = pd.Series(predicted, dtype=float).round(3)
    if predictions:
        table.to_csv(predictions, index=False)
    table["kind"] = [published.kind(row) for row in rows]
    table = table[table.kind.isin(["tiling", "vendor"])].assign(
        measured_us=pd.to_numeric(table.get("latency_us"), errors="coerce")
    )
    print_errors(table)
    print_picks(table)
    print_orders(table)
    print_pipes(rows, simulations, models)
    if plot:
        draw(table, plot)


def starting_point(quantised):
    """The model that a fit starts from, and the constants that it moves. Quantised rows leave the others as shipped."""
    if quantised:
        profile = replace(SHIPPED_PROFILE, mixed_launch_us=START.mixed_launch_us)
        return FittedModel(profile, json.loads(OFFSETS.read_text()) | QUANTISING_US), [
            "mixed_launch_us",
            *QUANTISING_US,
        ]
    names = json.loads(STARTING_PROFILE.read_text()).keys() - {"mixed_launch_us"}
    profile = replace(SHIPPED_PROFILE, **{name: getattr(START, name) for name in names})
    return FittedModel(profile, METHODS_US | PASSES_US), [*sorted(names), *METHODS_US, *PASSES_US]


def observations(rows, simulations):
    """A bounded sample of each group, weighted so that large groups and repeated tilings do not drown the rest.

    CANN's own tiling is a guess, so those rows count half.
    """
    groups, sample = {}, []
    for index in simulations:
        groups.setdefault((published.kind(rows[index]), rows[index]["group"]), []).append(index)
    for (kind, _), members in groups.items():
        chosen = sorted(members, key=lambda index: random.Random(index).random())[:FITTED_ROWS_PER_GROUP]
        tilings = {index: (simulations[index][0].problem, str(simulations[index][0].config)) for index in chosen}
        repeats = Counter(tilings.values())
        weight = min(MOST_WEIGHT, (FITTED_ROWS_PER_GROUP / len(repeats)) ** 0.5) / (1 if kind == "tiling" else 2)
        for index in chosen:
            row, found = rows[index], simulations[index]
            timed = Observation(
                found, float(row["latency_us"]), published.method(row), weight / repeats[tilings[index]]
            )
            busy_us = pipe_times(row) if kind == "tiling" else {}
            sample.append(replace(timed, busy_us=busy_us, extras=published.extras(row, found)))
    return sample


def left_out(rows, simulations, parts, fitter):
    """For each row, a model that was fitted without its part. No measured time enters the slopes that all share."""
    part_of, models = dict(zip(simulations, parts, strict=True)), {}
    for part in set(parts):
        others = observations(rows, {index: found for index, found in simulations.items() if part_of[index] != part})
        models[part] = fitter.model_at(fitter.solve(others, fitter.origin))
    return {index: models[part] for index, part in part_of.items()}


def pipe_times(row):
    return {pipe: float(row[column]) for pipe, column in PIPE_COLUMNS.items() if row.get(column)}


def print_errors(table):
    print("Absolute error of simulated against published times, % (targets for tiling: median 7, p90 30)")
    print(error_summary(pd.concat([table, table.assign(group="all")]), ["kind", "group"]))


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
        f"\nLoss of the simulator's pick over {len(losses)} shapes: median {losses.median():.1f}% (target 1), ", end=""
    )
    print(f"90th percentile {losses.quantile(0.9):.1f}% (target 15)")


def print_orders(table):
    """Of two tilings of one shape: how often is the one that is faster in the simulator faster on the chip?"""
    tilings = table[table.kind == "tiling"].dropna(subset=["predicted_us", "measured_us"])
    pairs = tilings.merge(tilings, on=SHAPE, suffixes=("", "_slower")).query("predicted_us < predicted_us_slower")
    gaps = pd.cut(100 * (pairs.predicted_us_slower / pairs.predicted_us - 1), [0, 5, 10, 20, np.inf])
    is_right = (pairs.measured_us < pairs.measured_us_slower).groupby(gaps, observed=True)
    for gap, (count, share) in is_right.agg(["size", "mean"]).iterrows():
        print(f"A simulated difference in {gap}% has the right sign in {share:.0%} of {count:.0f} pairs")


def print_pipes(rows, simulations, models):
    print("\nRows with pipe times, as simulated / published: time in us, then each pipe's share in %")
    for index, (simulation, *_) in simulations.items():
        if (busy_us := pipe_times(row := rows[index])) and row.get("latency_us") and row["kind"] == "tiling":
            ours, measured_us = simulation.timing(models[index].profile), float(row["latency_us"])
            shares = (
                f"{pipe} {100 * ours.mean_busy_us[pipe] / ours.latency_us:.0f}/{100 * us / measured_us:.0f}"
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
