"""What do a load, a warm lookup and the first lookup at a new M cost?

    python benchmarks/lookup_speed.py [--beside CHECKOUT]

A table of 10,000 winners (100 layers at 100 M each, with varied configs) is written as the tuner writes it.
The load is `ascmm.load`, the median of nine, once ascmm is imported. A lookup is compared with a function that
takes the same arguments and reads a dict keyed by their tuple: both go round the same 1,000 shapes, in turns,
and the best of 25 rounds counts.

`--beside` times first lookups instead, here and in another checkout: two layers with a winner at each power of two of M
up to 2,048 are asked for 500 other lengths of a prefill. The mean includes the one search that each range of M costs.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import ascmm
from ascmm import Problem, provenance
from ascmm.db.store import Store
from ascmm.hardware import make_target
from ascmm.records import Winner
from ascmm.search_spaces import fingerprint, resolve


def write_table(path, rng, shapes):
    target, current = make_target(), provenance.current("sim", fingerprint("direct"))
    with Store(path) as store:
        for shape in shapes:
            knobs = {"l1_stages": rng.choice([2, 3, 4]), "swizzle": rng.choice([1, 4, 16])}
            config = resolve(Problem(*shape), target, {"family": "direct", **knobs})
            store.set_winner(Winner(Problem(*shape), target, config, current, rng.uniform(5, 500)))


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def by_position(lookup, shapes):
    for m, n, k in shapes:
        lookup(m, n, k)


def by_keyword(lookup, shapes):
    for m, n, k in shapes:
        lookup(m, n, k, cores=20, dtype="fp16", bias=False)


def first_lookups_ms(path):
    rng, layers, tuned = random.Random(0), [(2560, 5120), (5120, 6400)], [2**power for power in range(12)]
    write_table(path, rng, [(m, *layer) for layer in layers for m in tuned])
    table, times_ms = ascmm.load(path), []
    for m in rng.sample([m for m in range(1, tuned[-1]) if m not in tuned], 500):
        for layer in layers:
            began = time.process_time()
            table.lookup(m, *layer)
            times_ms.append(1e3 * (time.process_time() - began))
    return times_ms


def compare_first_lookups(path, checkout):
    command, environment = [sys.executable, __file__, "--times-only"], os.environ | {"PYTHONPATH": str(checkout)}
    theirs, ours = json.loads(subprocess.check_output(command, env=environment)), first_lookups_ms(path)
    for name, figure in {"mean": fmean, "median": median}.items():
        ratio = figure(ours) / figure(theirs)
        print(f"{name} first lookup: {figure(ours):.2f} ms, {ratio:.3f}x of {figure(theirs):.2f} ms (target 0.1x)")


def main(path):
    rng = random.Random(0)
    layers = [(256 * (1 + at % 50), 2048 * (1 + at // 50)) for at in range(100)]
    write_table(path, rng, shapes := [(m, n, k) for n, k in layers for m in range(8, 808, 8)])
    load_ms = 1e3 * median(seconds(ascmm.load, path) for _ in range(9))
    print(f"loading {len(shapes):,} winners: {load_ms:.0f} ms (target 100)")

    table, asked = ascmm.load(path), rng.sample(shapes, 1000)
    answers = {(*shape, 20, "fp16", False): table.lookup(*shape) for shape in asked}

    def read_dict(m, n, k, cores=20, dtype="fp16", bias=False):
        return answers[m, n, k, cores, dtype, bias]

    for style in (by_position, by_keyword):
        rounds = [[seconds(style, each, asked) for each in (table.lookup, read_dict)] for _ in range(25)]
        ours_ns, dict_ns = (1e9 * min(times) / len(asked) for times in zip(*rounds, strict=True))
        name = style.__name__.replace("_", " ")
        print(f"a warm lookup {name}: {ours_ns:.0f} ns, {ours_ns / dict_ns:.2f}x a dict read (target 3x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    parser.add_argument("--times-only", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # 10,000 commits take minutes on a disk
        path = Path(folder, "tuned.db")
        if arguments.times_only:
            print(json.dumps(first_lookups_ms(path)))
        elif arguments.beside:
            compare_first_lookups(path, arguments.beside)
        else:
            main(path)
