"""A built-in family's revision makes stored results stale, so it changes exactly when the kernel does."""

import hashlib
import re
from itertools import product

import pytest

from ascmm import Pointer, Problem, runtime
from ascmm.provenance import pyasc_is_dev
from ascmm.runtime import frontend
from ascmm.search_spaces import family, legal_or_none
from tests.kernels.strategies import TARGET

# For each family: its revision, and the digest of what that revision emits. Never change one without the other.
PINNED = {
    "direct": ("e4f3da70d2c7", "e4f3da70d2c7"),
    "norm": ("a1d54881a2fb", "07f94d801246"),
    "mdl": ("a1d54881a2fb", "a1d54881a2fb"),
    "w8a8": ("d8cb94236088", "d8cb94236088"),
    "w4a8": ("baa87ed37752", "baa87ed37752"),
}
PROBLEMS = [
    Problem(100, 272, 1056, "fp16", "fp16", True, "kn"),
    Problem(1, 4096, 70_000, "fp16", "fp32", False, "nk"),
    Problem(16, 512, 2048, "bf16", "bf16", True, "nz"),
    Problem(300, 80, 520, "fp32", "fp32", False, "nk"),
    Problem(48, 768, 1024, "int8", "fp16", True, "nz"),
    Problem(300, 1000, 520, "int8", "bf16", layout="kn_nz", token_scale=True),
    Problem(300, 1000, 520, "int8", "bf16", True, token_scale=True, groups=5),
    Problem(300, 1000, 520, "int8", "bf16", False, "kn", "km", "int4", token_scale=True),
    Problem(300, 1000, 520, "int8", layout="kn_nz", groups=5, epilogue="swiglu_quant"),
    Problem(300, 1000, 520, "int8", layout="kn_nz", weight_dtype="int4", groups=5, epilogue="swiglu_quant"),
    Problem(100, 272, 1056, "int8", "fp16", True, "kn_nz", "km"),
    Problem(100, 272, 1056, "bf16", layout="kn_nz", groups=4),
    Problem(100, 272, 1056, "fp32", layout="kn", x_layout="km", batch=4),
    Problem(100, 272, 1056, "bf16", layout="kn_nz"),
]
KNOBS = [{}, {"unit_flag": 1, "l0c_stages": 1}, {"unit_flag": 0, "split_k": 2}, {"unit_flag": 0, "k_reorder": 0}]
KNOBS += [{"tile_k": 128, "x_tile_k": 256}, {"keep_x": 1}]


def emitted(name):
    """A digest of the Ascend C and the launch arguments of a spread of configs."""
    digest = hashlib.sha256()
    for problem, knobs in product(PROBLEMS, KNOBS):
        if config := legal_or_none(problem, TARGET, {"family": name, **knobs}):
            launch = runtime.plan(problem, TARGET, config)
            values = [spelt(value) for value in frontend.runtime_arguments(launch).values()]
            digest.update(repr((canonical(frontend.lower(launch, TARGET.soc).source), launch.blocks, values)).encode())
    return digest.hexdigest()[:12]


def canonical(source):
    """The same statements, with constants written out and variables numbered: moving code changes only those."""
    declaration = re.compile(r"^ *constexpr (u?int\d+_t|bool) (\w+) = (\S+);\n", re.MULTILINE)
    names = {name: f"({kind}){value}" for kind, name, value in declaration.findall(source)}
    constants, variable = len(names), r"\b(v\d+\w*|cm?\d+_\w+)"
    return re.sub(
        variable, lambda at: names.setdefault(at[0], f"v{len(names) - constants}"), declaration.sub("", source)
    )


def spelt(argument):
    if isinstance(argument, Pointer):
        return argument.operand
    return argument if isinstance(argument, int | float) else bytes(argument.pack())


@pytest.mark.skipif(pyasc_is_dev(), reason="pinned for PyAsc 1.1.1; another build is stale by its own version")
@pytest.mark.parametrize("name", PINNED)
def test_a_family_that_emits_something_else_needs_a_new_revision(name):
    assert (family(name).fingerprint, emitted(name)) == PINNED[name], "give it a new revision, and pin both here"
