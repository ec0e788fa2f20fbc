"""An operation that the package has never heard of: this file is its plugin, and uses public names alone."""

import json
import subprocess
import sys

import asc
import numpy as np
from asc.runtime.config import KernelType

import ascmm


class Extremes(ascmm.Operation):
    """The larger and the smaller of each pair of values."""

    name = "extremes"

    def tensors(self, problem):
        shape = (dict(problem.sizes)["length"],)
        roles = {"a": "input", "b": "input", "larger": "output", "smaller": "output"}
        return [ascmm.TensorSpec(name, shape, "fp32", role) for name, role in roles.items()]

    def reference(self, problem, inputs):
        return {"larger": np.maximum(inputs["a"], inputs["b"]), "smaller": np.minimum(inputs["a"], inputs["b"])}


def tensor(pointer):
    result = asc.GlobalTensor()
    result.set_global_buffer(pointer)
    return result


@asc.jit(kernel_type=KernelType.AIV_ONLY, insert_sync=False)
def extremes(
    a: asc.GlobalAddress, b: asc.GlobalAddress, larger: asc.GlobalAddress, smaller: asc.GlobalAddress,
    length: int, piece: int, lazy: int,
):  # fmt: skip
    left = asc.LocalTensor(asc.float32, asc.TPosition.VECCALC, 0, piece)
    right = asc.LocalTensor(asc.float32, asc.TPosition.VECCALC, 16384, piece)
    most = asc.LocalTensor(asc.float32, asc.TPosition.VECCALC, 32768, piece)
    for start in range(asc.get_block_idx() * piece, length, asc.get_block_num() * piece):
        asc.data_copy(left, tensor(a)[start], count=piece)
        asc.data_copy(right, tensor(b)[start], count=piece)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)
        asc.max(most, left, right, count=piece)
        if lazy == 0:
            asc.min(left, left, right, count=piece)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)
        asc.data_copy(tensor(larger)[start], most, count=piece)
        asc.data_copy(tensor(smaller)[start], left, count=piece)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)


def plan(problem, target, config):
    pointers = {name: ascmm.Pointer(name, "fp32") for name in ("a", "b", "larger", "smaller")}
    return ascmm.Launch(extremes, 4, {**pointers, **dict(problem.sizes), **config.knobs})


FAMILY = ascmm.Family(
    "pairwise",
    knobs={"piece": 8, "lazy": 0},
    space=lambda problem, target: {"piece": [256, 4096], "lazy": [0, 1]},
    complete=lambda problem, target, given: {"piece": 256, "lazy": 0, **given},
    rules=lambda problem, target, knobs: [(dict(problem.sizes)["length"] % knobs["piece"] == 0, "pieces are whole")],
    plan=plan,
    operation=Extremes(),
)

SCRIPT = """
import json, sys, ascmm
ascmm.load_plugin(sys.argv[1])
problem, untuned = (ascmm.KernelProblem("extremes", {"length": length}) for length in (65536, 32768))
if sys.argv[2] == "tune":
    ascmm.tune([ascmm.Shape(problem, "clip", 3)], "tuned.db", backend="sim", jobs=1)
    print(json.dumps(ascmm.trials("tuned.db").query("status == 'wrong'").reason.tolist()))
else:
    table = ascmm.load("snapshot.db")
    print(json.dumps([[choice.source, choice.config] for choice in map(table.choose, (problem, untuned))]))
"""


def test_it_is_tuned_stored_merged_exported_reported_and_looked_up(tmp_path):
    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)

    def command(*arguments):
        return python("-c", "from ascmm.cli import main; main()", *arguments)

    best = {"family": "pairwise", "piece": 4096, "lazy": 0}
    assert "smaller[" in json.loads(python("-c", SCRIPT, __file__, "tune"))[0]  # the faster config spoils one output
    command("merge", "--db", "merged.db", "tuned.db")
    command("export", "--db", "merged.db", "snapshot.db")
    assert "extremes length=65536" in command("report", "--db", "merged.db")
    assert json.loads(python("-c", SCRIPT, __file__, "look up")) == [["exact", best], ["nearest", best]]
