"""Do resuming and reporting keep up with a million stored trials?

    python benchmarks/million_trials.py [--against CHECKOUT] [--commands resume ...] [--shapes 4000]

A database is filled, through `Store`, with 250 made-up trials and a winner for each of 4,000 shapes. A trial has
legal knobs, 10 samples and five pipe shares, and one in fifty has failed. The provenance and search settings are
those of a real run on one shape, so that the tuner takes them for its own.

The commands are timed as whole processes, start-up included, with the file in the page cache. "Resume" is
`ascmm-tune` on all of the shapes, which must find nothing left to measure, and print its table. Times are CPU
seconds, the best of `--repeats`. With `--against`, another checkout fills a database of its own with the same trials,
and the two take turns.
"""

import argparse
import json
import math
import os
import random
import resource
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ascmm import Problem, Shape
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.operations import roofline_us
from ascmm.records import Config, Measurement, Trial
from ascmm.search_spaces import default_config

TRIALS = 250
TUNE = ["tune", "--shapes", "shapes.csv", "--backend", "sim", "--families", "direct"]
COMMANDS = {
    "resume": [*TUNE, "--trials", TRIALS],
    "lookup": ["lookup", 16, 256, 4096],
    "report": ["report"],
    "page": ["report", "--html", "report.html"],
    "export": ["export", "snapshot.db"],
    "merge": ["merge", "--db", "merged.db", "tuned.db"],
}


def python(checkout, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True, text=True).stdout


def ascmm(checkout, folder, *arguments):
    return python(checkout, folder, Path(sys.executable).with_name("ascmm"), *arguments)


def write_shapes(folder, problems):
    (folder / "shapes.csv").write_text("m,n,k\n" + "".join(f"{p.m},{p.n},{p.k}\n" for p in problems))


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


def fill(shapes):
    """In the current folder, with whichever ascmm this process has imported."""
    folder, rng = Path(), random.Random(0)
    (model,) = read_winners(folder / "model.db")
    problems = [Problem(8 * (1 + i % 40), 256 * (1 + i // 40), 4096) for i in range(shapes)]
    write_shapes(folder, problems)
    with Store(folder / "tuned.db") as store:
        store.add_shapes([Shape(problem, f"layer{problem.n}", 32) for problem in problems], model.target)
        for start in range(0, shapes, 100):
            searches = [search(problem, model, rng) for problem in problems[start : start + 100]]
            store.add_trials(trial for trials, _ in searches for trial in trials)
            for _, winner in searches:
                store.set_winner(winner)


def prepare(checkout, folder, shapes):
    write_shapes(folder, [Problem(16, 256, 256)])
    ascmm(checkout, folder, *TUNE, "--trials", 2, "--db", "model.db")
    python(checkout, folder, "-c", f"import runpy; runpy.run_path({str(Path(__file__).resolve())!r})['fill']({shapes})")
    to_tune = json.loads(ascmm(checkout, folder, *COMMANDS["resume"], "--dry-run", "--json"))["to_tune"]
    assert not to_tune, f"a resume would tune for hours, starting with {to_tune[0]}"
    with closing(sqlite3.connect(folder / "tuned.db")) as connection:
        (stored,) = connection.execute("SELECT count(*) FROM trials").fetchone()
    print(f"{checkout}: {stored:,} trials in {(folder / 'tuned.db').stat().st_size / 1e6:.0f} MB", flush=True)


def cpu_s(checkout, folder, arguments):
    (folder / "merged.db").unlink(missing_ok=True)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    ascmm(checkout, folder, *arguments)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main(against, commands, shapes, repeats):
    checkouts = [each.resolve() for each in (Path(__file__).resolve().parents[1], against) if each]
    with tempfile.TemporaryDirectory() as name:
        places = [(checkout, Path(tempfile.mkdtemp(dir=name))) for checkout in checkouts]
        for place in places:
            prepare(*place, shapes)
        for command in commands:
            turns = [[cpu_s(*place, COMMANDS[command]) for place in places] for _ in range(repeats)]
            ours_s, *others_s = map(min, zip(*turns, strict=True))
            beside = "".join(f", against {other_s:.2f} s: {ours_s / other_s:.2f}x" for other_s in others_s)
            print(f"{command:8}{ours_s:6.2f} s{beside}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--shapes", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=2)
    main(**vars(parser.parse_args()))
