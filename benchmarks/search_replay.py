"""How close a sampler comes to the best row of a fully measured table, with no prior.

    python benchmarks/search_replay.py TABLE.csv [--json] [--sampler gap] [--seeds 50]

The table has knob columns, then time columns whose names end in `_ms`. Each time column is searched once per
seed, by the product's own ask-and-tell loop, early stop included. The score is the column's least time over
the least time found, pooled over columns and seeds. An empty time is a failed trial.
"""

import json
from pathlib import Path

import click
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ascmm.autotune.search.samplers import SAMPLERS, Candidates, Search

BUDGETS = (16, 32, 64)
TARGETS = {32: 0.90, 64: 0.95}


def replay(candidates, times, sampler, seed):
    """The score of one search at each budget."""
    search, found = Search(candidates, sampler, seed), []
    while len(found) < max(BUDGETS) and (rows := search.ask()):
        found.append(times[rows[0]])
        search.tell(rows[0], found[-1] if np.isfinite(found[-1]) else None)
    return [times.min() / min(found[:budget]) for budget in BUDGETS]


@click.command(help=__doc__)
@click.argument("path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--sampler", type=click.Choice(list(SAMPLERS)), default="gap")
@click.option("--seeds", type=click.IntRange(1), default=50)
@click.option("--json", "as_json", is_flag=True)
def main(path, sampler, seeds, as_json):
    table = pd.read_csv(path)
    times = table.filter(regex="_ms$").fillna(np.inf)
    knobs = table.drop(columns=times.columns).rank(method="dense", na_option="top")
    if times.empty or knobs.empty:
        raise click.UsageError(f"{path} needs knob columns, and time columns whose names end in _ms")
    candidates = Candidates(knobs.to_numpy())
    with threadpool_limits(1):
        scores = [replay(candidates, column, sampler, seed) for column in times.to_numpy().T for seed in range(seeds)]
    median, p10 = (dict(zip(BUDGETS, row, strict=True)) for row in np.quantile(scores, [0.5, 0.1], axis=0))
    if as_json:
        print(json.dumps({"median": median, "p10": p10}))
        return
    for budget in BUDGETS:
        target = f" (target {TARGETS[budget]:.2f})" if budget in TARGETS else ""
        print(f"{budget} trials: median {median[budget]:.3f}{target}, 10th percentile {p10[budget]:.3f}")


if __name__ == "__main__":
    main()
