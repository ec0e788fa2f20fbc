"""Do real shape files give their expected lists, and how much of a model can be tuned?

    python benchmarks/shape_files.py FOLDER

Beside each input `STEM.csv` or `STEM.json` under FOLDER stands `STEM.expected.csv`, with the columns
m,n,k,dtype,count. Each input is read with M = 1 for models. Its counts are summed over bias, layout and
output dtype, which the lists leave out; `unknown` in a list is fp16; and an empty list
stands for a file that must be refused. The lists hold no grouped or batched matmuls.

The configs of `MODELS` are found under FOLDER as `NAME.config.json`. For W8A8, every projection and expert
is taken as W8A8_DYNAMIC; the head, the routers and the absorbed products stay bf16.
"""

import csv
import json
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import ascmm
from ascmm.shapes.reading import Workload

MODELS = [
    ("qwen3-32b", "bf16"),
    ("qwen3-32b", "W8A8"),
    ("qwen3-30b-a3b", "bf16"),
    ("deepseek-v3", "W8A8"),
    ("qwen3.5-27b", "bf16"),
    ("qwen3.5-35b-a3b", "bf16"),
]
AS_PUBLISHED = ["gemma-4-26b-a4b", "gpt-oss-20b", "deepseek-v3", "deepseek-v4-flash"]  # which have no target
LEAST_SHARE = 0.95


def expected_counts(path):
    with path.open() as stream:
        return {
            (int(row["m"]), int(row["n"]), int(row["k"]), row["dtype"].replace("unknown", "fp16")): int(row["count"])
            for row in csv.DictReader(stream)
        }


def read_counts(path):
    counts = Counter()
    try:
        for shape in ascmm.read_shapes([path], m=[1], dtype="fp16"):
            problem = shape.problem
            if problem.groups == problem.batch == 1:
                counts[problem.m, problem.n, problem.k, problem.dtype] += shape.count
    except ascmm.InputError as error:
        print(f"refused: {error}", file=sys.stderr)
    return dict(counts)


def tunable_share(folder, name, weights):
    """Prints the coverage of a 16-token step at three tensor-parallel sizes, and gives the least."""
    [path] = folder.rglob(f"{name}.config.json")
    config = json.loads(path.read_text()) | ({"quantize": "w8a8_dynamic"} if weights == "W8A8" else {})
    workload = Workload(m=16, tp=[1, 2, 8])
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(config))
        workload.read(scratch)
    shares = [coverage.to_dict()["tunable_share"] for coverage in workload.coverage]
    left = ", ".join(f"{each.name} {each.share:.1%} ({each.reason})" for each in workload.coverage[0].untunable()[:2])
    print(f"{name}, {weights}: {' '.join(f'{share:.1%}' for share in shares)} at tp 1, 2, 8. Left: {left or 'nothing'}")
    return min(shares)


def main(folder):
    logging.disable(logging.WARNING)
    lists = sorted(folder.rglob("*.expected.csv"))
    matched = 0
    for expected in lists:
        stem = str(expected).removesuffix(".expected.csv")
        [path] = filter(Path.exists, [Path(f"{stem}.csv"), Path(f"{stem}.json")])
        differences = read_counts(path).items() ^ expected_counts(expected).items()
        matched += not differences
        print(f"{path.relative_to(folder)}: {f'DIFFERS in {sorted(differences)}' if differences else 'same'}")
    print(f"{matched} of {len(lists)} files give their expected list (target: all)")
    least = min(tunable_share(folder, *model) for model in MODELS)
    print(f"At least {least:.1%} of those models' weight bytes can be tuned (target: {LEAST_SHARE:.0%})")
    for name in AS_PUBLISHED:
        tunable_share(folder, name, "as published")
    return 0 if lists and matched == len(lists) and least >= LEAST_SHARE else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
