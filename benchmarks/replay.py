"""Shows that a change moved nothing: tunes seeded shapes of every variant here and in the CHECKOUT before it.

Compares each shape's trials, their simulated times and its winner, and exits 1 if any differs. A knob that is 0 counts
as one that is left out, so adding a knob moves nothing.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click

HERE = Path(__file__).resolve().parents[1]
PLAIN, STACKED = ("nk", "kn", "nz"), ("nk", "kn", "kn_nz")
HALVES = [{"dtype": "fp16"}, {"dtype": "bf16"}]
STATIC = [{"dtype": "int8"}, {"dtype": "int8", "out_dtype": "fp16"}]
DYNAMIC = [{"dtype": "int8", "out_dtype": "bf16"}, {"dtype": "int8", "out_dtype": "fp16", "token_scale": True}]
FLOATS = [*HALVES, {"dtype": "fp32"}]
VARIANTS = {  # the types and the layouts to go through, and further fields
    "plain": ([*FLOATS, *STATIC], PLAIN, {}),
    "kn_nz": (HALVES + STATIC, ["kn_nz"], {}),
    "km": ([*FLOATS, *STATIC], PLAIN, {"x_layout": "km"}),
    "grouped": (HALVES + STATIC, STACKED, {"groups": 6}),
    "batched": (FLOATS, ["nk", "kn"], {"batch": 3, "bias": False}),
    "W8A8": (DYNAMIC, [*PLAIN, "kn_nz"], {}),
    "W8A8 grouped": (DYNAMIC, STACKED, {"groups": 6}),
    "W4A8": (DYNAMIC + STATIC[1:], ["nk", "kn"], {"weight_dtype": "int4"}),
}


def shapes(count):
    """So many of each variant, as the fields of their problems."""
    draw = random.Random(0)
    for variant, (types, layouts, more) in VARIANTS.items():
        for index in range(count):
            sizes = (draw.choice([16 * draw.randint(1, most // 16), draw.randint(1, most)]) for most in (160, 800, 800))
            fields = dict(zip("mnk", sizes, strict=True)) | {"bias": draw.random() < 0.3}
            yield variant, fields | types[index % len(types)] | {"layout": layouts[index % len(layouts)]} | more


def tune_all(count, trials):
    """Runs with either checkout on the path, so it uses public names only."""
    import ascmm

    def spelt(config):
        knobs = json.loads(config) if isinstance(config, str) else config
        return " ".join(f"{name}={value}" for name, value in sorted(knobs.items()) if value)

    problems = [ascmm.Problem(**fields) for _, fields in shapes(count)]
    with tempfile.TemporaryDirectory() as folder:
        outcome = ascmm.tune(problems, db := Path(folder, "tuned.db"), backend="sim", trials=trials, jobs=1)
        table = ascmm.trials(db).fillna({"latency_us": 0})
    winners = {each.winner.problem: each.winner for each in outcome.results}
    for problem in problems:
        own = table.query(f"m == {problem.m} and n == {problem.n} and k == {problem.k}")
        yield {
            "problem": str(problem),
            "trials": {spelt(row.config): (row.status, row.latency_us) for row in own.itertuples()},
            "winner": (spelt(winners[problem].config), winners[problem].latency_us),
        }


def replay(root, count, trials):
    script = f"import json, runpy; print(json.dumps([*runpy.run_path({__file__!r})['tune_all']({count}, {trials})]))"
    environment = os.environ | {"PYTHONPATH": str(root)}
    return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=root, env=environment))


def differences(before, after):
    old, new = before["trials"], after["trials"]
    return Counter({
        "trials only before": len(old.keys() - new.keys()),
        "trials only after": len(new.keys() - old.keys()),
        "times moved": sum(old[config] != new[config] for config in old.keys() & new.keys()),
        "winners moved": int(before["winner"] != after["winner"]),
    })  # fmt: skip


@click.command(help=__doc__)
@click.argument("checkout", type=click.Path(exists=True, file_okay=False, resolve_path=True))
@click.option("--shapes", "count", default=6, help="So many of each variant.")
@click.option("--trials", default=12, help="For each shape.")
def main(checkout, count, trials):
    results = zip(shapes(count), replay(checkout, count, trials), replay(HERE, count, trials), strict=True)
    totals, differing = {variant: Counter() for variant in VARIANTS}, 0
    for (variant, _), before, after in results:
        totals[variant].update({"shapes": 1, "trials before": len(before["trials"])})
        totals[variant].update(found := differences(before, after))
        if found.total():
            differing += 1
            old_us, new_us = before["winner"][1], after["winner"][1]
            print(f"{before['problem']}: {spelt_counts(+found)}; the winner took {old_us:.3f} us, now {new_us:.3f}")
    for variant, counts in totals.items():
        print(f"{variant}: {spelt_counts(counts)}")
    sys.exit(differing > 0)


def spelt_counts(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.items())


if __name__ == "__main__":
    main()
