"""How good is a lookup for a shape that was never tuned?

    python benchmarks/unseen_shapes.py SHAPES... [--layers 12] [--seed N] [--folder DIR]

A seeded draw splits the files' layers (N, K, dtype, bias) in two. The first part is tuned on the simulator,
with default options, at every power of two of M up to 8,192: that is the table. The questions are those
layers at other M, and the other layers, whose (N, K) the table never saw; M is drawn evenly in its logarithm.
Each question is also tuned in a database of its own, with 64 trials. A lookup's score is that winner's time
over the time of the config looked up, capped at 1. The families' defaults are scored beside it.
All times are simulated. `--folder` keeps the databases, so that a second run tunes nothing.
"""

import argparse
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

import ascmm
from ascmm.backends.sim import SimBackend
from ascmm.search_spaces import default_config, why_untunable

TUNED_M = [2**power for power in range(14)]
QUESTIONS_PER_LAYER, FULL_TRIALS = 4, 64


def draw_layers(paths, count, rng):
    largest = (replace(shape.problem, m=TUNED_M[-1]) for shape in ascmm.read_shapes(paths))
    layers = {(each.n, each.k): each for each in largest if not why_untunable(each)}
    drawn = rng.sample(sorted(layers.values()), min(len(layers), 2 * count))
    return drawn[::2], drawn[1::2]


def draw_questions(layers, rng):
    sizes = [m for m in range(1, TUNED_M[-1]) if m not in TUNED_M]
    weights = [1 / m for m in sizes]
    return sorted({replace(layer, m=m) for layer in layers for m in rng.choices(sizes, weights, k=QUESTIONS_PER_LAYER)})


def tuned_table(problems, path, **options):
    ascmm.tune(problems, path, backend="sim", **options)
    return ascmm.load(path)


def report(name, target_score, questions, table, reference):
    scores, default_scores, costs_ms = [], [], []
    for problem in questions:
        began = time.process_time()
        choice = table.choose(problem)
        costs_ms.append(1e3 * (time.process_time() - began))
        configs = choice.config, default_config(problem, choice.target)
        looked_up, default = SimBackend().measure(problem, choice.target, configs)
        best_us = reference.choose(problem).latency_us
        scores.append(min(1, best_us / looked_up.latency_us))
        default_scores.append(min(1, best_us / default.latency_us))
    print(
        f"{name}: {geometric_mean(scores):.1%} of a full tune (target {target_score:.0%}), worst {min(scores):.1%}; "
        f"defaults {geometric_mean(default_scores):.1%}; {len(scores)} shapes; "
        f"a first lookup takes {median(costs_ms):.2f} ms"
    )


def main(paths, layers, seed, folder):
    rng = random.Random(seed)
    seen, unseen = draw_layers(paths, layers, rng)
    other_m, other_layers = draw_questions(seen, rng), draw_questions(unseen, rng)
    table = tuned_table([replace(layer, m=m) for layer in seen for m in TUNED_M], folder / f"table-{seed}.db")
    reference = tuned_table(other_m + other_layers, folder / f"full-{seed}.db", trials=FULL_TRIALS)
    report("unseen M", 0.99, other_m, table, reference)
    report("unseen (N, K)", 0.90, other_layers, table, reference)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shapes", nargs="+", type=Path)
    parser.add_argument("--layers", type=int, default=12, help="in each of the two parts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.shapes, arguments.layers, arguments.seed, arguments.folder or Path(scratch))
