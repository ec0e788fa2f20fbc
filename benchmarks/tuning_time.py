"""The CPU time that tuning a file of shapes takes here, against another checkout of ascmm.

Both tune on the simulator with the default options and one worker, at the same time, so that they meet the same load.
The time is that of the command and its worker. Target: at most 1.5x of release 0.1.0 for llama-3-8b.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

HERE = Path(__file__).parents[1]
TUNE = """
import sys, ascmm
outcome = ascmm.tune(sys.argv[1], "tuned.db", backend="sim", jobs=1)
print(f"{ascmm.__path__[0]}: {sum(bool(result.winner) for result in outcome.results)} winners")
"""


@click.command(help=__doc__)
@click.argument("shapes", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("other", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--every", default=1, type=click.IntRange(1), help="Take every Nth row of the CSV.")
def main(shapes, other, every):
    if not (other / "ascmm").is_dir():
        raise click.ClickException(f"{other} is not a checkout of ascmm")
    header, *rows = shapes.read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        (sample := Path(folder, "shapes.csv")).write_text("\n".join([header, *rows[::every]]))
        processes = [start(checkout, sample) for checkout in (HERE, other)]
        here_s, other_s = map(cpu_seconds, processes)
    print(f"{here_s:.0f} s here, {other_s:.0f} s there: {here_s / other_s:.2f}x (target 1.5)")


def start(checkout, shapes):
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    folder = tempfile.mkdtemp(dir=shapes.parent)
    return subprocess.Popen([sys.executable, "-c", TUNE, shapes], cwd=folder, env=environment)


def cpu_seconds(process):
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException("a tuning run failed")
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
