"""Shows that a change moved nothing: tunes the example and seeded shapes here and in the CHECKOUT before it.

Compares every trial, winner, borrowed config and emitted Ascend C, and exits 1 if any differs, or if a winner that
CHECKOUT stored is stale here.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import click

HERE = Path(__file__).resolve().parents[1]
DTYPES = [("fp16", ""), ("bf16", ""), ("bf16", "fp32"), ("fp32", ""), ("int8", ""), ("int8", "fp16")]


def describe(db, count):
    """Runs with either checkout on the path, so it uses only what both have."""
    import ascmm
    from ascmm import runtime
    from ascmm.runtime import frontend

    def problem():
        sizes = (draw.choice([16 * draw.randint(1, most // 16), draw.randint(1, most)]) for most in (300, 2000, 2000))
        return ascmm.Problem(*sizes, *draw.choice(DTYPES), draw.random() < 0.3, draw.choice(["nk", "kn", "nz"]))

    draw = random.Random(0)
    outcome = ascmm.tune([HERE / "examples/shapes.yaml", *(problem() for _ in range(count))], db, backend="sim")
    winners, table = [each.winner for each in outcome.results], ascmm.load(db)
    trials = ascmm.trials(db)[["m", "n", "k", "dtype", "layout", "config", "status", "latency_us"]]
    untuned = [each for each in (problem() for _ in range(4 * count)) if each.layout == "nk"]
    launches = [runtime.plan(each.problem, each.target, each.config) for each in winners]
    return {
        "trials": sorted(map(repr, trials.to_numpy().tolist())),
        "winners": [repr((str(each.problem), each.config, each.latency_us, each.search)) for each in winners],
        "borrowed configs": [str(table.choose(each).config) for each in untuned],
        "sources of Ascend C": [frontend.lower(launch, table.soc).source for launch in launches],
    }


@click.command(help=__doc__)
@click.argument("checkout", type=click.Path(exists=True, file_okay=False, resolve_path=True))
@click.option("--shapes", default=36, help="The number of seeded shapes.")
def main(checkout, shapes):
    import ascmm

    def replay(root, db):
        script = (
            f"import json, runpy; print(json.dumps(runpy.run_path({__file__!r})['describe']({str(db)!r}, {shapes})))"
        )
        environment = os.environ | {"PYTHONPATH": str(root)}
        return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=root, env=environment))

    with tempfile.TemporaryDirectory() as folder:
        before, after = replay(checkout, Path(folder, "before.db")), replay(HERE, Path(folder, "after.db"))
        table = ascmm.load(Path(folder, "before.db"))
    stale = sum(table.choose(each.problem, each.target.cores).stale for each in table.winners)
    for name, items in before.items():
        moved = sum(old != new for old, new in zip(items, after[name], strict=False))
        print(f"{len(items)} {name} before and {len(after[name])} after; {moved} differ")
    print(f"{stale} of {len(table.winners)} stored winners are stale")
    sys.exit(before != after or stale > 0)


if __name__ == "__main__":
    main()
