"""What `fidelity.py` does with a file of vector operators. The matmuls' constants stay as they are shipped."""

import random
from dataclasses import replace
from itertools import combinations

import pandas as pd

from ascmm.hardware import SHIPPED_PROFILE
from fitting import published_vector
from fitting.model import FittedModel, Observation, error_summary, fit

# From the vendor's curves of one core's rate against size, and its case studies of copies.
START = {
    "ub_latency_cycles": 190,
    "ub_miss_cycles": 300,
    "ub_copy_cycles": 20,
    "ub_load_bytes_per_cycle": 100,
    "ub_store_bytes_per_cycle": 80,
    "write_back_cost": 1,
    "vector_latency_cycles": 25,
}
CLEAR_DIFFERENCE = 1.1


def score(table, fold_count, profile_path):
    """Print the errors, and return the table with its predictions."""
    table = table.assign(measured_us=pd.to_numeric(table.get("latency_us"), errors="coerce"))
    rows = table.to_dict("records")
    simulations = {index: found for index, row in enumerate(rows) if (found := published_vector.simulation(row))}

    def fitted(indices):
        observations = [Observation([simulations[index]], rows[index]["measured_us"]) for index in indices]
        return fit(observations, FittedModel(replace(SHIPPED_PROFILE, **START), {}), names=START).profile

    profiles = dict.fromkeys(simulations, fitted(simulations) if profile_path else SHIPPED_PROFILE)
    if profile_path:
        profile_path.write_text(next(iter(profiles.values())).to_json() + "\n")
    counts = sorted({each.count for each in simulations.values()})
    random.Random(0).shuffle(counts)
    for fold in range(fold_count or 0):  # rows with equally many elements share a fold
        held_out = [index for index, each in simulations.items() if each.count in counts[fold::fold_count]]
        profiles |= dict.fromkeys(held_out, fitted([index for index in simulations if index not in held_out]))

    predicted = {index: each.latency_us(profiles[index]) for index, each in simulations.items()}
    table["predicted_us"] = pd.Series(predicted, dtype=float).round(3)
    print_errors(table[table.op.isin(published_vector.OPERATORS)])
    print_ladder(table[table.impl.isin(published_vector.LADDER)])
    return table


def print_errors(table):
    named = table[~table.op.isin(["Sub", "Mul"])].assign(op="adds, casts, activations")
    long = table[table.measured_us > 10].assign(op="all over 10 us")
    print("Absolute error of simulated against published times, % (target: 20)")
    print(error_summary(pd.concat([table, named, long, table.assign(op="all")]), "op"))


def print_ladder(ladder):
    steps = list(ladder.sort_values("measured_us").itertuples())
    pairs = [(a, b) for a, b in combinations(steps, 2) if b.measured_us > CLEAR_DIFFERENCE * a.measured_us]
    print(f"\n{ladder[['impl', 'predicted_us', 'measured_us']].round(1).to_string(index=False)}")
    kept = sum(a.predicted_us < b.predicted_us for a, b in pairs)
    print(f"{kept} of {len(pairs)} clear differences keep their order")
