"""Scores the simulator on the Ascend 950's published times, each shape left out of the fit in turn. Needs pyasc-dev.

Those times are of Ascend C kernels, and none of the tile API. So the built-in kernel that is most like a row's stands
for it, with the row's tiling: it cannot run on a 950, but its copies and multiplications can be timed at the 950's
rates. Where a row is silent: an Ascend950PR_9589 (32 cores), fp16 to fp32, a kn weight, and a warm L2.

Target: a median error of at most 15%.
"""

import json
from dataclasses import replace

import numpy as np

from ascmm.backends.sim import Simulation
from ascmm.hardware import SHIPPED_PROFILE, chip, make_target
from ascmm.hardware.rates import LINE_BYTES
from ascmm.search_spaces import legal_or_none, registry
from fitting import published
from fitting.model import FittedModel, Observation, fit

SOC = "Ascend950PR_9589"
GROUPS = ["950pr_devkit_ladder", "catlass_950"]
# The rest keep the 910B's values: these rows say nothing of them.
CONSTANTS = ["launch_us", "load_bytes_per_cycle", "l2_bytes_per_cycle", "l2_write_bytes_per_cycle", "hbm_efficiency"]
CONSTANTS += ["store_bytes_per_cycle", "unaligned_write_bytes_per_cycle", "mmad_cycles"]
CONSTANTS += ["load_line_cycles"]
# By asc-devkit, an odd pitch slows its loads by only 1.08: eight requests take about as long as a line's bytes.
START = replace(SHIPPED_PROFILE, load_line_cycles=LINE_BYTES / SHIPPED_PROFILE.load_bytes_per_cycle / 8)
ASSUMED = {"dtype": "fp16", "out_dtype": "fp32", "layout_b": "KN"}


def observe(row):
    row = {name: cell or ASSUMED.get(name, "") for name, cell in row.items()}
    problem, target = published.problem_of(row), make_target(soc=SOC, cache="warm")
    configs = (legal_or_none(problem, target, knobs) for knobs in published.stated_tilings(row, problem, target))
    return Observation([Simulation(problem, target, next(filter(None, configs)))], float(row["latency_us"]))


def fitted(observations):
    return fit(list(observations), FittedModel(START), names=CONSTANTS)


def score(table, profile_path):
    for name in ("direct", "norm", "mdl"):
        registry._families[name] = replace(registry.family(name), architectures=(chip(SOC).architecture,))
    rows = table[table.group.isin(GROUPS)].copy()
    rows["observation"] = list(map(observe, rows.to_dict("records")))
    for _, left_out in rows.groupby(["m", "n", "k"]):
        model = fitted(rows.observation.drop(left_out.index))
        rows.loc[left_out.index, "error"] = model.errors(list(left_out.observation))
    print(rows[["group", "m", "n", "k", "impl", "schedule", "latency_us", "error"]].round(2).to_string(index=False))
    for name, group in [*rows.groupby("group"), ("both", rows)]:
        median, tail = np.quantile(group.error.abs(), [0.5, 0.9])
        print(f"{name}: {len(group)} rows, median error {median:.1%} (target 15%), 90th percentile {tail:.1%}")
    if profile_path:
        profile = json.loads(fitted(rows.observation).profile.to_json())
        text = json.dumps({name: profile[name] for name in CONSTANTS}, indent=2)
        profile_path.write_text(text + "\n")
