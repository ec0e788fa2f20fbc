"""The CPU time of checking a model's default shapes whole, each with its default config.

CONFIG is a Hugging Face config.json. It is listed in bf16, and with every projection and expert as W8A8_DYNAMIC.
Target: every check finishes, within 60 s. The exit status is 1 if one does not.
"""

import json
import logging
import resource
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import median

import click
import numpy as np
from threadpoolctl import threadpool_limits

import ascmm
from ascmm.backends.sim import SimBackend
from ascmm.hardware import make_target
from ascmm.search_spaces import default_config, legal_or_none

TARGET, MOST_S = make_target(), 60


@click.command(help=__doc__)
@click.argument("config", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--tp", default=1, type=click.IntRange(1), help="The tensor-parallel size.")
@click.option("--expert-sizes", type=click.IntRange(2), help="Of each layer of experts, only so many M, spread evenly.")
@click.option("--knobs", default="{}", help='Knobs that replace the defaults, such as {"tile_m": 64}.')
def main(config, tp, expert_sizes, knobs):
    logging.disable(logging.WARNING)
    lists = (tunable(config, tp, quantize) for quantize in ({}, {"quantize": "w8a8_dynamic"}))
    misses, times_s = 0, []
    for problem in by_layer(dict.fromkeys(chain(*lists)), expert_sizes):
        default = default_config(problem, TARGET)
        chosen = legal_or_none(problem, TARGET, {"family": default.family, **json.loads(knobs)}) or default
        start_s = time.process_time()
        with threadpool_limits(1):
            result = SimBackend().check(problem, TARGET, chosen)
        times_s.append(cpu_s := time.process_time() - start_s)
        misses += not result.checked or cpu_s > MOST_S
        print(f"{cpu_s:5.1f} s  {problem}  {chosen}  {'checked' if result.checked else result.reason}", flush=True)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{len(times_s)} shapes in {sum(times_s):.0f} s; median {median(times_s):.1f}, slowest {max(times_s):.1f} s")
    print(f"unfinished, or over {MOST_S} s: {misses} (target 0); at most {peak_mib:.0f} MiB")
    sys.exit(misses > 0)


def by_layer(problems, expert_sizes):
    """A layer's sizes come together, as in tuning, so that their checks share their work."""
    layers = defaultdict(list)
    for problem in problems:
        layers[replace(problem, m=1)].append(problem)
    for layer, sizes in layers.items():
        count = min(len(sizes), expert_sizes) if expert_sizes and layer.groups > 1 else len(sizes)
        yield from (sizes[round(index)] for index in np.linspace(0, len(sizes) - 1, count))


def tunable(config, tp, quantize):
    """The problems that a built-in kernel can run, the largest first."""
    fields = {name: value for name, value in json.loads(config.read_text()).items() if name != "quantization_config"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields | quantize))
        problems = [shape.problem for shape in ascmm.read_shapes(folder, tp=[tp])]
    problems.sort(key=lambda problem: -problem.m)
    return [problem for problem in problems if default_config(problem, TARGET)]


if __name__ == "__main__":
    main()
