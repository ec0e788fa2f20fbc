"""What does one flipped bit in a database do?

    python benchmarks/bit_flips.py [FILE] [--flips 1000]

Each seeded flip is made in a fresh copy of FILE: by default a new snapshot, with winners, failures and history. The
copy is loaded, reloaded, looked up in and passed to `ascmm.linear`, and then given to each command that reads a
database. The page takes a second to draw, so only every 20th copy gets one. Anything raised that is not an
`AscmmError` is counted.
"""

import argparse
import logging
import random
import tempfile
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from click.testing import CliRunner

import ascmm
from ascmm import cli
from ascmm.db.reader import read_winners
from ascmm.lookup.neighbours import is_known
from ascmm.report.exporting import export

SNAPSHOT = Path(__file__).parents[1] / "tests" / "released" / "snapshot.db"


def flipped_copies(original, folder, flips):
    """Each under a name of its own, since serving calls remember a path's table."""
    content, choose = original.read_bytes(), random.Random(0)
    for index in range(flips):
        damaged = bytearray(content)
        damaged[choose.randrange(len(content))] ^= 1 << choose.randrange(8)
        (path := folder / f"{index}.db").write_bytes(damaged)
        yield path
        path.unlink()


def serve(path, winners):
    """How many of the winners still look up with their own config, or None if the file is refused."""
    ascmm.linear(torch.ones(16, 256).half(), torch.ones(384, 256).half(), table=path)
    try:
        table = ascmm.load(path, backend="sim")
    except ascmm.InputError:
        return None
    assert table.reload()
    choices = {winner: table.choose(winner.problem, winner.target.cores) for winner in winners}
    return sum(choice.source == "exact" and choice.winner.config == each.config for each, choice in choices.items())


def run_commands(path, page):
    out = path.with_name("out")
    for arguments in (
        ["lookup", 24, 384, 256, "--backend", "sim"],
        ["report", *(["--html", f"{out}.html"] if page else [])],
        ["export", f"{out}.csv"],
        ["export", f"{out}.db"],
        ["check", "--against", path],
        ["merge", SNAPSHOT],
        ["prune", "--keep-days", 0],
    ):
        result = CliRunner().invoke(cli.group, [*map(str, arguments), "--db", str(path)])
        if not isinstance(result.exception, ascmm.AscmmError | SystemExit | None):
            raise result.exception
    with suppress(ascmm.AscmmError):
        ascmm.trials(path)


def servable_winners(path):
    return [each for each in read_winners(path) if each.target.backend == "sim" and is_known(each.config.family)]


def main(original, flips):
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        if not original:
            export(SNAPSHOT.parent / "0002" / "tuned.db", original := Path(folder, "snapshot.db"))
        winners, outcomes = servable_winners(original), Counter()
        for index, path in enumerate(flipped_copies(original, Path(folder), flips)):
            try:
                served = serve(path, winners)
                run_commands(path, page=index % 20 == 0)
                outcomes["refused" if served is None else f"{served} of {len(winners)} winners served"] += 1
            except Exception:
                print(f"flip {index}: {traceback.format_exc(limit=-2)}", flush=True)
                outcomes["raw"] += 1
    print(f"{outcomes.pop('raw', 0)} of {flips:,} flips raised a raw exception")
    for outcome, count in outcomes.most_common():
        print(f"{count:>5} {outcome}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("original", nargs="?", type=Path)
    parser.add_argument("--flips", type=int, default=1000)
    main(**vars(parser.parse_args()))
