"""What `fidelity.py` does with a file of grouped matmuls. It scores CANN's own, and fits nothing to them.

No source gives the rows of each expert, so each row is predicted on the tuner's skewed routing, and on an even one.
CANN's tiling is not published either; CATLASS's default stands in. The chip is as `published.target_of` takes it.
"""

import pandas as pd
import published

from ascmm.backends.sim import Simulation
from ascmm.checks.matmul import MatmulReference
from ascmm.experts import even_counts, skewed_counts
from ascmm.hardware import SHIPPED_PROFILE
from ascmm.records import Problem
from ascmm.search_spaces import hand_rule

SCORED = "CANN GroupedMatmul"
ROUTINGS = {"predicted_us": skewed_counts, "predicted_even_us": even_counts}


def score(table):
    """Print the errors, and return the table with its predictions."""
    table = table.assign(measured_us=pd.to_numeric(table.get("latency_us"), errors="coerce"))
    rows = table[table.impl == SCORED].to_dict("index")
    for column, routing in ROUTINGS.items():
        predicted = {index: predict_us(row, routing) for index, row in rows.items()}
        table[column] = pd.Series(predicted, dtype=float).round(3)
        print(f"\nAbsolute error of simulated against published times, %, with {routing.__name__}")
        print(errors(table.loc[list(rows)], column).round(1).to_string())
    print("\nTaken to be:", "; ".join(sorted({str(published.target_of(row)) for row in rows.values()})))
    return table


def predict_us(row, routing):
    problem, target = problem_of(row), published.target_of(row)
    if not target or not (baseline := hand_rule(problem, target)):
        return None
    reference = MatmulReference(problem, routing(problem.m, problem.groups))
    return Simulation(problem, target, baseline[1], reference=reference).latency_us(SHIPPED_PROFILE)


def problem_of(row):
    """What a row leaves out is as vllm-ascend has it."""
    m, n, k, groups = (published.number(row, column) for column in ("m", "n", "k", "groups"))
    quantised = row["dtype"] == "int8"
    layout = {"NK": "nk", "KN": "kn", "NZ": "kn_nz"}.get(row["layout_b"], "kn_nz" if quantised else "kn")
    out_dtype = row["out_dtype"] or ("bf16" if quantised else "")
    scaled = quantised and out_dtype != "int32"
    return Problem(m, n, k, row["dtype"], out_dtype, layout=layout, token_scale=scaled, groups=groups or 1)


def errors(table, column):
    table = table.assign(error=100 * (table[column] / table.measured_us - 1), size=lambda both: both.error.abs())
    return (
        pd.concat([table, table.assign(group="all")])
        .groupby("group")
        .agg(
            rows=("impl", "size"),
            predicted=(column, "count"),
            median=("size", "median"),
            worst=("size", "max"),
            bias=("error", "median"),
        )
    )
