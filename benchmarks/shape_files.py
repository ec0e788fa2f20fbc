"""Do real shape files give their expected lists?

    python benchmarks/shape_files.py FOLDER

Beside each input `STEM.csv` or `STEM.json` under FOLDER stands `STEM.expected.csv`, with the columns
m,n,k,dtype,count. Each input is read with M = 1 for models. Its counts are summed over bias, layout and
output dtype, which the lists leave out; `unknown` in a list is the default dtype; and an empty list
stands for a file that must be refused.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

import ascmm


def expected_counts(path):
    with path.open() as stream:
        return {
            (int(row["m"]), int(row["n"]), int(row["k"]), row["dtype"].replace("unknown", "fp16")): int(row["count"])
            for row in csv.DictReader(stream)
        }


def read_counts(path):
    counts = Counter()
    try:
        for shape in ascmm.read_shapes([path], m=[1]):
            counts[shape.problem.m, shape.problem.n, shape.problem.k, shape.problem.dtype] += shape.count
    except ascmm.InputError as error:
        print(f"refused: {error}", file=sys.stderr)
    return dict(counts)


def main(folder):
    lists = sorted(folder.rglob("*.expected.csv"))
    matched = 0
    for expected in lists:
        stem = str(expected).removesuffix(".expected.csv")
        [path] = filter(Path.exists, [Path(f"{stem}.csv"), Path(f"{stem}.json")])
        differences = read_counts(path).items() ^ expected_counts(expected).items()
        matched += not differences
        print(f"{path.relative_to(folder)}: {f'DIFFERS in {sorted(differences)}' if differences else 'same'}")
    print(f"{matched} of {len(lists)} files give their expected list (target: all)")
    return 0 if lists and matched == len(lists) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
