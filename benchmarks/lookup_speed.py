"""What do a warm lookup and a load cost?

    python benchmarks/lookup_speed.py

A table of 10,000 winners (100 layers at 100 M each, with varied configs) is written as the tuner writes it.
The load is `ascmm.load`, the median of nine, once ascmm is imported. A lookup is compared with a function that
takes the same arguments and reads a dict keyed by their tuple: both go round the same 1,000 shapes, in turns,
and the best of 25 rounds counts.
"""

import random
import tempfile
import time
from pathlib import Path
from statistics import median

import ascmm
from ascmm import provenance
from ascmm.db.store import Store
from ascmm.hardware import make_target
from ascmm.records import Problem, Winner
from ascmm.search_spaces import fingerprint, resolve


def write_table(path, rng):
    target, current = make_target(), provenance.current("sim", fingerprint("direct"))
    layers = [(256 * (1 + at % 50), 2048 * (1 + at // 50)) for at in range(100)]
    shapes = [(m, n, k) for n, k in layers for m in range(8, 808, 8)]
    with Store(path) as store:
        for shape in shapes:
            knobs = {"l1_stages": rng.choice([2, 3, 4]), "swizzle": rng.choice([1, 4, 16])}
            config = resolve(Problem(*shape), target, {"family": "direct", **knobs})
            store.set_winner(Winner(Problem(*shape), target, config, current, rng.uniform(5, 500)))
    return shapes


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


def main(path):
    rng = random.Random(0)
    shapes = write_table(path, rng)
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
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # 10,000 commits take minutes on a disk
        main(Path(folder, "tuned.db"))
