"""How close a short search comes to the exhaustive best, on the simulator.

    python benchmarks/search_quality.py WORKLOAD.csv... [--size small] [--shapes 20] [--seeds 50] [--cache FOLDER]

Shapes are drawn from the files in turn, by a fixed seed, each with an (N, K) of its own and at least 2,000 legal
configs. A small one has at most 3,000 of them, 2^20 outputs and 2^32 multiply-adds, and takes about a minute to
time. A large one has M of 1,024 or more, 2^21 to 2^23 outputs and at most 2^35 multiply-adds, and takes ten or more.

Each config is timed on four chips: the known one, whose rates the cost model shares, and the three of
wrong_chips.py. Those add 3% noise to each time that the search sees. A search is the product's, with 16 trials: the
hand rule is its first, and it has no neighbours to borrow from. Its score is the exhaustive best over the true time of
the config that looked best. TPE, which is slow, gets a fifth of the seeds. The first pick is the cost model's best.

Targets: 98% on the known chip; 97% on the wrong ones, where the first pick must reach at most 85%.
"""

import hashlib
import itertools
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd
import wrong_chips
from scipy.stats import gmean
from threadpoolctl import threadpool_limits
from wrong_chips import WRONG_CHIPS

from ascmm import provenance
from ascmm.autotune.search.samplers import Search
from ascmm.autotune.search.space import Space
from ascmm.autotune.settings import Settings
from ascmm.autotune.shape import first_guesses
from ascmm.backends.sim import Simulation
from ascmm.hardware import SHIPPED_PROFILE, make_target
from ascmm.search_spaces import fingerprint, hand_rule, why_untunable
from ascmm.shapes import read_shapes

TARGET = make_target()
FAMILIES = ("direct", "mdl", "norm")
SAMPLERS = ("gap", "random", "tpe")
TRIALS, NOISE = 16, 0.03


def space_of(problem, sampler):
    """The space, the configs that go first, and the trials that a stand-in for the hand rule takes."""
    settings = Settings(FAMILIES, sampler=sampler, trials=TRIALS)
    rule_problem, config = hand_rule(problem, TARGET) or (None, None)
    first = [config] * (rule_problem == problem) + first_guesses(problem, TARGET, settings, [])
    return Space(problem, TARGET, settings, first), first, rule_problem not in (problem, None)


def is_small(problem):
    outputs = problem.m * problem.n
    return outputs <= min(2**20, 2**32 // problem.k) and 2000 <= config_count(problem) <= 3000


def is_large(problem):
    outputs = problem.m * problem.n
    return problem.m >= 1024 and 2**21 <= outputs <= min(2**23, 2**35 // problem.k) and config_count(problem) >= 2000


def config_count(problem):
    return len(space_of(problem, "exhaustive")[0])


SIZES = {"small": is_small, "large": is_large}


def draw_problems(paths, has_size):
    chance, seen = random.Random(0), set()

    def suitable(path):
        problems = [shape.problem for shape in read_shapes(path)]
        for each in chance.sample(problems, len(problems)):
            if (each.n, each.k) not in seen and not why_untunable(each) and has_size(each):
                seen.add((each.n, each.k))
                yield each

    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(suitable, paths))))


def time_everything(problem, cache):
    """Each legal config's time on each chip."""
    space, *_ = space_of(problem, "exhaustive")
    configs = [space.config(row) for row in range(len(space))]
    versions = [provenance.current("sim", fingerprint(name)) for name in FAMILIES]
    versions.append(provenance.fingerprint(Path(wrong_chips.__file__)))
    name = hashlib.sha256(repr((problem, configs, versions)).encode()).hexdigest()[:16]
    if cache and (cache / f"{name}.npy").exists():
        return dict(zip(configs, np.load(cache / f"{name}.npy"), strict=True))
    simulations = (Simulation(problem, TARGET, config) for config in configs)
    times_us = np.array([[each.latency_us(SHIPPED_PROFILE), *wrong_chips.latencies_us(each)] for each in simulations])
    if cache:
        np.save(cache / f"{name}.npy", times_us)
    return dict(zip(configs, times_us, strict=True))


def scores_of(problem, seeds, cache):
    """By sampler, the scores for each seed and chip. The known chip comes first."""
    threadpool_limits(1)
    table = time_everything(problem, cache)
    best_us = np.min(list(table.values()), axis=0)
    space, first, stand_in = space_of(problem, "gap")
    candidates = space.candidates()
    times_us = np.array([table[space.config(row)] for row in range(len(space))])

    def score(sampler, seed, chip):
        noise = np.random.default_rng([seed, chip]).lognormal(0, NOISE if chip else 0, len(space))
        seen_us = times_us[:, chip] * noise
        search, tried = Search(candidates, sampler, seed, map(space.row, first)), []
        while len(tried) < TRIALS - stand_in and (rows := search.ask()):
            search.tell(rows[0], seen_us[rows[0]])
            tried += rows
        return best_us[chip] / times_us[min(tried, key=seen_us.__getitem__), chip]

    scores = {"first pick": [best_us / times_us[candidates.prior_us.argmin()]]}
    for sampler in SAMPLERS:
        runs = range(max(1, seeds // 5) if sampler == "tpe" else seeds)
        scores[sampler] = [[score(sampler, seed, chip) for chip in range(len(best_us))] for seed in runs]
    click.echo(f"{problem}: {len(table)} configs; {gmean(scores['gap']).round(3)}", err=True)
    return scores


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--size", type=click.Choice(list(SIZES)), default="small")
@click.option("--shapes", type=click.IntRange(1), default=20)
@click.option("--seeds", type=click.IntRange(1), default=50)
@click.option("--jobs", type=click.IntRange(1))
@click.option("--cache", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Keeps the times.")
def main(paths, size, shapes, seeds, jobs, cache):
    problems = list(itertools.islice(draw_problems(paths, SIZES[size]), shapes))
    with ProcessPoolExecutor(jobs) as pool:
        results = list(pool.map(partial(scores_of, seeds=seeds, cache=cache), problems))
    rows = {}
    for name in results[0]:
        scores = np.concatenate([each[name] for each in results])
        columns = {"known chip": scores[:, 0], "wrong chips": scores[:, 1:].ravel()}
        columns |= {timing.__name__: scores[:, 1 + index] for index, timing in enumerate(WRONG_CHIPS)}
        rows[name] = {title: f"{gmean(each):.3f} ({each.min():.3f})" for title, each in columns.items()}
    print(f"{len(problems)} {size} shapes, {seeds} seeds, {TRIALS} trials, simulated")
    print("Share of the exhaustive best: geometric mean (worst case)")
    print(pd.DataFrame(rows).T.to_string())


if __name__ == "__main__":
    main()
