"""Compares our baseline with a CSV of the decisions that PyAsc's linear example really makes.

The columns are m, n, k, cores, family, region_m, region_n and blocks. Two differences are meant: our sizes are
clamped to the matrix, and our direct tile is never 128 wide, which overflows L0B in the example.
"""

import csv
import sys
from collections import Counter

import click

from ascmm import Problem
from ascmm.arithmetic import round_up
from ascmm.hardware import make_target
from ascmm.search_spaces import hand_rule


@click.command(help=__doc__)
@click.argument("decisions", type=click.File())
def main(decisions):
    verdicts = Counter(map(verdict, csv.DictReader(decisions)))
    print(", ".join(f"{count} {name}" for name, count in verdicts.items()))
    sys.exit("different" in verdicts)


def verdict(row):
    m, n, k, cores, rows, columns, blocks = (
        int(row[name]) for name in ("m", "n", "k", "cores", "region_m", "region_n", "blocks")
    )
    _, config = hand_rule(Problem(m, n, k, layout="nz"), make_target(soc="910B1", cores=cores))
    kind = "tile" if config.family == "direct" else "region"
    ours = config.family, config[f"{kind}_m"], config[f"{kind}_n"], config["blocks"]
    if ours == (row["family"], rows, columns, blocks):
        return "equal"
    if ours == (row["family"], min(rows, round_up(m, 16)), min(columns, round_up(n, 16)), blocks):
        return "equal once clamped"
    if row["family"] == "direct" and columns == 128 and ours == ("direct", rows, 64, blocks):
        return "narrowed for L0B"
    print(f"{row}: ours is {config}")
    return "different"


if __name__ == "__main__":
    main()
