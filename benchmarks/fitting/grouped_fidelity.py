"""What `fidelity.py` does with a file of grouped matmuls. It scores CANN's own, and fits nothing to them.

A row that does not state the rows of each expert is predicted on the tuner's skewed routing, and on an even one.
CANN's tiling is not published; CATLASS's default stands in. The chip is as `published.target_of` takes it.
"""

import pandas as pd

from ascmm.backends.sim import Simulation
from ascmm.checks.matmul import MatmulReference
from ascmm.experts import even_counts, skewed_counts
from ascmm.problems import Problem
from ascmm.search_spaces import hand_rule
from fitting import published
from fitting.model import error_summary

EPILOGUES = {
    "CANN GroupedMatmul": "none",
    "CANN GroupedMatmulSwigluQuant": "swiglu_quant",
}  # of the ops that are scored
ROUTINGS = {"predicted_us": skewed_counts, "predicted_even_us": even_counts}


def score(table):
    """Print the errors, and return the table with its predictions."""
    table = table.assign(measured_us=pd.to_numeric(table.get("latency_us"), errors="coerce"))
    rows = table[table.impl.isin(EPILOGUES)].to_dict("index")
    for column, routing in ROUTINGS.items():
        predicted = {index: published.predict_us(row, simulations(row, routing)) for index, row in rows.items()}
        table[column] = pd.Series(predicted, dtype=float).round(3)
        print(f"\nAbsolute error of simulated against published times, %, with {routing.__name__}")
        scored = table.loc[list(rows)]
        print(error_summary(pd.concat([scored, scored.assign(group="all")]), "group", column))
    print("\nTaken to be:", "; ".join(sorted({str(published.target_of(row)) for row in rows.values()})))
    return table


def simulations(row, routing=skewed_counts):
    target = published.target_of(row)
    baseline = target and hand_rule(problem_of(row), target)
    return [simulate(row, baseline[1], routing)] if baseline else []


def simulate(row, config, routing=skewed_counts):
    problem, stated = problem_of(row), row.get("rows_per_group", "").split(";")
    is_stated = len(stated) == problem.groups and all(map(str.isdigit, stated))
    counts = tuple(map(int, stated)) if is_stated else routing(problem.m, problem.groups)
    return Simulation(problem, published.target_of(row), config, reference=MatmulReference(problem, counts))


def problem_of(row):
    """What a row leaves out is as vllm-ascend has it."""
    m, n, k, groups = (published.number(row, column) for column in ("m", "n", "k", "groups"))
    quantised = row["dtype"] == "int8"
    layout = {"NK": "nk", "KN": "kn", "NZ": "kn_nz"}.get(row["layout_b"], "kn_nz" if quantised else "kn")
    epilogue = EPILOGUES[row["impl"]]
    out_dtype = row["out_dtype"] or ("bf16" if quantised and epilogue == "none" else "")
    fields = {"token_scale": quantised and out_dtype != "int32", "groups": groups or 1, "epilogue": epilogue}
    return Problem(m, n, k, row["dtype"], out_dtype, row.get("notes") == "bias", layout, **fields)
