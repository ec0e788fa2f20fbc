"""What the benchmarks of a whole model share: a seeded sample of its layers, and runs in another checkout."""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import click

import ascmm

HERE = Path(__file__).parents[1]
BASIC_FIELDS = ("m", "n", "k", "dtype", "out_dtype", "bias", "layout")


def options(command):
    """Gives `command` the arguments `shapes_file` and `other`, and the keywords of `sample`."""
    for option in (
        click.option("--seed", default=0, help="Of the sample."),
        click.option("--layers", type=click.IntRange(1), help="Take so many whole layers.  [default: all]"),
        click.option("--tp", default=1, help="For a model's config."),
        click.option("--w8a8", is_flag=True, help="Take a model's config as W8A8_DYNAMIC."),
        click.argument("other", required=False, type=click.Path(exists=True, resolve_path=True, path_type=Path)),
        click.argument("shapes_file", type=click.Path(exists=True, path_type=Path)),
    ):
        command = option(command)
    return command


def sample(path, w8a8, tp, layers, seed):
    """The shapes as plain data, which any release can read, and their share of the whole list."""
    with tempfile.TemporaryDirectory() as folder:
        if w8a8:
            config = json.loads(path.read_text()) | {"quantize": "w8a8_dynamic"}
            (path := Path(folder, "config.json")).write_text(json.dumps(config))
        shapes = ascmm.read_shapes(path, tp=[tp])
    by_layer = defaultdict(list)
    for shape in shapes:
        by_layer[replace(shape.problem, m=1)].append(shape)
    chosen = random.Random(seed).sample(sorted(by_layer), min(layers or len(by_layer), len(by_layer)))
    taken = [shape for layer in chosen for shape in by_layer[layer]]
    print(f"{len(taken)} of {len(shapes)} shapes, in {len(chosen)} of {len(by_layer)} layers:")
    print(", ".join(str(layer).removeprefix("1x") for layer in chosen), flush=True)
    return [_as_data(shape) for shape in taken], len(taken) / len(shapes)


def _as_data(shape):
    problem = shape.problem
    return {name: getattr(problem, name) for name in BASIC_FIELDS} | problem.non_defaults(), shape.count


def as_shapes(data):
    return [ascmm.Shape(_problem(fields), count=count) for fields, count in data]


def _problem(fields):
    """A release that has no epilogues gets the matmul alone, as it would list that layer."""
    if "epilogue" in fields and not hasattr(ascmm.Problem, "epilogue"):
        fields = {name: value for name, value in fields.items() if name != "epilogue"} | {"out_dtype": "bf16"}
    return ascmm.Problem(**fields)


def call_in(checkout, function, *arguments):
    """Call a benchmark's function with that checkout's ascmm. Gives its result, and the CPU time of all processes."""
    module = Path(function.__code__.co_filename).stem
    call = f"{module}.{function.__name__}(*json.load(sys.stdin))"
    code = f"import json, os, sys, {module}; print(json.dumps([{call}, sum(os.times()[:4])]))"
    with tempfile.TemporaryDirectory() as folder:
        for name in (module, "layer_sample"):  # these two alone, so that the other benchmarks are the checkout's own
            Path(folder, f"{name}.py").symlink_to(HERE / "benchmarks" / f"{name}.py")
        path = os.pathsep.join([folder, str(checkout), str(checkout / "benchmarks")])
        printed = subprocess.check_output(
            [sys.executable, "-c", code],
            input=json.dumps(arguments).encode(),
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path},
        )
    return json.loads(printed)
