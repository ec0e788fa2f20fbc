"""What search and storage add to a trial.

    python benchmarks/search_overhead.py [SHAPES] [--trials 16] [--folder .]

Tunes the shapes on the simulator with one worker, into a new database in the folder, whose disk sets the cost of a
commit. The overhead is the wall time of the whole call, less the time that the worker took to start and to answer,
over the number of trials. So it holds the space, the prior, the sampler, the commits and making the database.
"""

import tempfile
import time
from pathlib import Path
from unittest import mock

import click

from ascmm import tune
from ascmm.autotune.workers import LocalWorker

EXAMPLE = Path(__file__).parents[1] / "examples" / "shapes.yaml"


@click.command(help=__doc__)
@click.argument("shapes", default=EXAMPLE, type=click.Path(exists=True))
@click.option("--trials", type=click.IntRange(1), default=16)
@click.option("--folder", default=".", type=click.Path(exists=True, file_okay=False))
def main(shapes, trials, folder):
    waits_s = []

    def timed(method):
        def call(*arguments, **options):
            start = time.perf_counter()
            result = method(*arguments, **options)
            waits_s.append(time.perf_counter() - start)
            return result

        return call

    methods = {name: timed(getattr(LocalWorker, name)) for name in ("start", "call", "close")}
    with tempfile.TemporaryDirectory(dir=folder) as scratch, mock.patch.multiple(LocalWorker, **methods):
        start = time.perf_counter()
        outcome = tune(shapes, Path(scratch, "tuned.db"), backend="sim", jobs=1, trials=trials)
        total_s = time.perf_counter() - start
    count = sum(result.new_trials for result in outcome.results)
    print(f"{count} trials in {total_s:.1f} s, of which {sum(waits_s):.1f} s in the worker")
    print(f"search and storage: {(total_s - sum(waits_s)) / count * 1e3:.1f} ms a trial (target 20)")


if __name__ == "__main__":
    main()
