"""The Ascend C that PyAsc emits for our kernels."""

import ast
import gc
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import asc
import pytest
from asc.codegen.errors import CodegenError
from asc.runtime.config import KernelType

from ascmm import Config, Problem, kernels, runtime
from ascmm.backends.sim import SimBackend
from ascmm.kernels.buffers import BufferFlags
from ascmm.provenance import pyasc_is_dev
from ascmm.runtime import frontend
from ascmm.search_spaces import resolve
from tests.kernels.strategies import TARGET
from tests.kernels.test_mixed import MIXED_FORMS, family_of
from tests.kernels.test_numbers import DIRECT_FORMS, MATMUL_API_FORMS
from tests.kernels.test_swiglu import FUSED_FORMS
from tests.kernels.test_variants import FORMS

INCLUDE = Path(__file__).with_name("include")


def source(problem, **config):
    launch = runtime.plan(problem, TARGET, resolve(problem, TARGET, config))
    return frontend.lower(launch, TARGET.soc).source


def syntax_errors(code):
    if not shutil.which("g++") and "CI" not in os.environ:
        pytest.skip("the syntax check needs g++")
    command = ["g++", "-std=c++17", "-fsyntax-only", "-Werror=narrowing", f"-I{INCLUDE}", "-x", "c++", "-"]
    result = subprocess.run(command, input=code, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def matmul_config(family, **knobs):
    return re.search(r"MatmulConfig CFG\{(.*?)\}", source(Problem(256, 256, 512), family=family, **knobs))[1].split(",")


@pytest.mark.parametrize(
    ("form", "config"),
    [(form, {"family": "direct"}) for form in DIRECT_FORMS]
    + [(form, {"family": "mdl"}) for form in MATMUL_API_FORMS]
    + [(DIRECT_FORMS[3], {"family": "direct", "split_k": 2, "unit_flag": 1})]
    + [(("int8", "int32"), {"family": "direct", "split_k": 2})],
    ids=str,
)
def test_the_emitted_code_is_valid_cpp(form, config):
    assert syntax_errors(source(Problem(64, 256, 1024, *form), **config)) == ""


@pytest.mark.parametrize("fields", [FORMS[index] for index in (0, 4, 7, 10)], ids=str)
def test_the_emitted_code_of_a_variant_is_valid_cpp(fields):
    assert syntax_errors(source(Problem(64, 256, 1024, **fields), family="direct")) == ""


@pytest.mark.parametrize("fields", [*MIXED_FORMS[3:6], FUSED_FORMS[1]], ids=str)
def test_the_emitted_code_of_a_mixed_kernel_is_valid_cpp(fields):
    problem = Problem(64, 256, 1024, **fields | {"dtype": "int8"})
    assert syntax_errors(source(problem, family=family_of(problem), unit_flag=0)) == ""


def test_the_syntax_check_sees_into_inline_fragments():
    code = source(Problem(64, 256, 1024, *DIRECT_FORMS[3]), family="direct")
    assert "Mmad" in syntax_errors(code.replace(".ReinterpretCast<bfloat16_t>()", "", 1))


def test_the_syntax_check_refuses_narrowing_in_braces_as_clang_does():
    assert "narrowing" in syntax_errors("void kernel(int count) { unsigned char padding{count}; }")


def test_norm_and_mdl_are_different_kernels():
    assert matmul_config("norm")[:3] == ["1", "0", "0"]
    assert matmul_config("mdl")[:3] == ["0", "0", "1"]
    assert [matmul_config("mdl", k_reorder=on)[46] for on in (0, 1)] == ["0", "1"]


@pytest.mark.parametrize(("family", "knob"), [("direct", "tile_n"), ("mdl", "base_n")])
def test_one_binary_serves_every_shape_and_tiling(family, knob):
    cases = [(Problem(1, 4096, 512), 32), (Problem(8191, 100, 7000), 128)]
    assert len({source(problem, family=family, **{knob: edge}) for problem, edge in cases}) == 1


def test_every_process_emits_the_same_code():
    script = "from tests.kernels.test_emitted_c import *; print(source(Problem(1, 1, 1), family='direct'), end='')"
    other = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert other == source(Problem(1, 1, 1), family="direct")


@pytest.mark.parametrize("family", ["norm", "mdl"])
def test_a_static_tiling_is_baked_in_where_pyasc_can(family):
    problem = Problem(100, 200, 300, bias=True)
    static, plain = (SimBackend().check(problem, TARGET, Config(family=family, static=on)) for on in (1, 0))
    if not pyasc_is_dev():
        assert (static.status, static.reason) == ("illegal", "a static tiling needs the pyasc-dev build")
        return
    # CANN picks a static tiling's panels, which may load more slowly. What it saves is scalar time.
    static_us, plain_us = (each.pipe_shares["scalar"] * each.latency_us for each in (static, plain))
    assert static.status == "ok" and static_us < plain_us
    assert "GetMatmulApiTiling" in source(problem, family=family, static=1)
    assert "GetMatmulApiTiling" not in source(problem, family=family)
    assert syntax_errors(source(problem, family=family, static=1)) == ""


def functions():
    """Each function of the kernels' package, and whether it is a kernel itself."""
    trees = [ast.parse(path.read_text()) for path in Path(kernels.__file__).parent.glob("*.py")]
    found = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return [(each, any("asc.jit" in ast.unparse(line) for line in each.decorator_list)) for each in found]


def test_no_kernel_has_an_argument_that_python_3_10_cannot_compile():
    """PyAsc passes each annotation to `issubclass`, and `Any` is a class only from 3.11 on."""
    jitted = [each for each, is_kernel in functions() if is_kernel]
    assert jitted and not [each.name for each in jitted if re.search(r"\bAny\b", ast.unparse(each.args))]


def test_no_helper_has_more_than_12_arguments():
    helpers = [each for each, is_kernel in functions() if not is_kernel]
    assert helpers and not [each.name for each in helpers if len(each.args.args + each.args.kwonlyargs) > 12]


@frontend.inlined
def set_flags(flags, count):
    for index in range(count):
        asc.set_flag(flags.full, flags.first_id + index)


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def two_calls(count: int, first: asc.ConstExpr, second: asc.ConstExpr):
    set_flags(BufferFlags(first, first), count)
    set_flags(BufferFlags(second, second, 2), count)


def lower_two_calls(second):
    arguments = {"count": 2, "first": asc.HardEvent.MTE2_MTE1, "second": second}
    return frontend.lower(runtime.Launch(two_calls, 1, arguments), TARGET.soc).source


def test_each_call_of_an_inlined_helper_has_its_own_constants():
    assert re.findall(r"SetFlag<AscendC::HardEvent::(\w+)>", lower_two_calls(asc.HardEvent.M_FIX)) == [
        "MTE2_MTE1",
        "M_FIX",
    ]


def test_an_error_in_an_inlined_helper_names_its_line():
    line = inspect.getsourcelines(set_flags)[1] + 3
    with pytest.raises(CodegenError, match=rf"test_emitted_c\.py:{line}: "):
        lower_two_calls("no event")


def test_a_kept_error_does_not_crash_a_later_garbage_collection(monkeypatch):
    problem = Problem(64, 256, 1024)
    with monkeypatch.context() as patch, pytest.raises(CodegenError) as kept:
        patch.setattr(frontend, "_lowered", {})
        patch.setattr(asc, "cross_core_wait_flag", None)
        source(problem, family="direct", split_k=2)
    monkeypatch.setattr(frontend, "_lowered", {})
    assert "CrossCoreWaitFlag" in source(problem, family="direct", split_k=2)
    del kept
    gc.collect()
