"""Do resuming and reporting keep up with a million stored trials?

    python benchmarks/million_trials.py

A database is filled, through `Store`, with 250 made-up trials and a winner for each of 4,000 shapes, and
another with a tenth of the shapes. A trial has legal knobs, 10 samples and five pipe shares, and one in
fifty has failed. The provenance and search settings are those of a real run on one shape, so that the tuner
takes them for its own.

The commands are timed as whole processes, start-up included, with the file in the page cache. "Resume" is
`ascmm-tune` on all of the shapes, which must find nothing left to measure, and print its table. The time to
read the winners is the best of five within this process.
"""

import json
import math
import random
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.operations import roofline_us
from ascmm.records import Config, Measurement, Problem, Shape, Trial
from ascmm.search_spaces import default_config

SHAPES, TRIALS = 4000, 250
TUNE = ["tune", "--shapes", "shapes.csv", "--backend", "sim", "--families", "direct"]
TARGETS_S = {"resume": 5, "report, table": 30, "report, page": 30}


def ascmm(folder, *arguments):
    command = [Path(sys.executable).with_name("ascmm"), *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def write_shapes(folder, problems):
    (folder / "shapes.csv").write_text("m,n,k\n" + "".join(f"{p.m},{p.n},{p.k}\n" for p in problems))


def real_winner(folder):
    write_shapes(folder, [Problem(16, 256, 256)])
    ascmm(folder, *TUNE, "--trials", 2)
    return read_winners(folder / "tuned.db")[0]


def measurement(floor_us, rng):
    if rng.random() < 0.02:
        return Measurement("wrong", reason=f"{rng.randrange(10**6)} outputs differ from the reference")
    latency_us = floor_us * rng.uniform(1.1, 3)
    samples_us = tuple(round(latency_us * rng.uniform(0.98, 1.02), 2) for _ in range(10))
    shares = {pipe: rng.random() for pipe in ("mte2", "mte1", "cube", "fixpipe", "scalar")}
    return Measurement("ok", latency_us, samples_us=samples_us, pipe_shares=shares)


def search(problem, model, rng):
    """The made-up trials of one shape, and their winner."""
    target = model.target
    default, floor_us = default_config(problem, target), roofline_us(problem, target)
    found = {Config(default, swizzle=1 + i): measurement(floor_us, rng) for i in range(TRIALS)}
    best = min(found, key=lambda config: found[config].latency_us or math.inf)
    figures = {"latency_us": found[best].latency_us, "baseline_us": 2 * floor_us, "trials": TRIALS}
    trials = [Trial(problem, target, config, model.provenance, each) for config, each in found.items()]
    return trials, replace(model, problem=problem, config=best, **figures)


def fill(folder, shapes, model):
    rng = random.Random(0)
    problems = [Problem(8 * (1 + i % 40), 256 * (1 + i // 40), 4096) for i in range(shapes)]
    write_shapes(folder, problems)
    with Store(folder / "tuned.db") as store:
        store.add_shapes([Shape(problem, f"layer{problem.n}", 32) for problem in problems], model.target)
        for start in range(0, shapes, 100):
            searches = [search(problem, model, rng) for problem in problems[start : start + 100]]
            store.add_trials(trial for trials, _ in searches for trial in trials)
            for _, winner in searches:
                store.set_winner(winner)


def time_commands(folder, shapes):
    commands = {
        "resume": [*TUNE, "--trials", TRIALS],
        "report, table": ["report"],
        "report, page": ["report", "--html", "report.html"],
        "export": ["export", "snapshot.db"],
        "merge": ["merge", "--db", "merged.db", "tuned.db"],
        "prune": ["prune", "--db", "merged.db", "--keep-days", 0],
    }
    times_s = {}
    for name, arguments in commands.items():
        start = time.perf_counter()
        ascmm(folder, *arguments)
        times_s[name] = time.perf_counter() - start
    results = json.loads(ascmm(folder, *commands["resume"], "--json"))["results"]
    with Store(folder / "tuned.db", read_only=True) as store, store.reading() as connection:
        stored = connection.exec_driver_sql("SELECT count(*) FROM trials").scalar()
    assert (len(results), stored) == (shapes, shapes * TRIALS), "the resume was not a resume"
    times_s["read the winners"] = min(timeit.repeat(lambda: read_winners(folder / "tuned.db"), number=1))
    return times_s


def measure(shapes, model):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fill(folder, shapes, model)
        times_s = time_commands(folder, shapes)
        sizes = [
            f"{file} {(folder / file).stat().st_size / 1e6:.1f} MB"
            for file in ("tuned.db", "snapshot.db", "report.html")
        ]
    print(f"{shapes * TRIALS:,} trials: {', '.join(sizes)}")
    return times_s


def main():
    with tempfile.TemporaryDirectory() as name:
        model = real_winner(Path(name))
    tenth, full = measure(SHAPES // 10, model), measure(SHAPES, model)
    print(f"{'':18}{'tenth':>9}{'full':>9}{'growth':>8}  target")
    met = True
    for name, full_s in full.items():
        growth, verdict = full_s / tenth[name], ""
        if name in TARGETS_S:
            ok = full_s < TARGETS_S[name] and growth <= 10
            verdict = f"under {TARGETS_S[name]} s, growth at most 10x: {'met' if ok else 'MISSED'}"
            met &= ok
        print(f"{name:18}{tenth[name]:7.3f} s{full_s:7.3f} s{growth:7.1f}x  {verdict}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
