"""`ascmm run`: the script's view of its machine, the launches, and the tiler."""

import json
from pathlib import Path

import asc
import numpy as np
import pytest
import torch
from asc.language.core.struct import Field, Struct
from hypothesis import given, settings
from hypothesis import strategies as st

from ascmm.hardware import chip
from ascmm.runner.launches import Launches, LaunchFailed
from ascmm.runner.tiler import host_library
from ascmm.simulator.matmul_api import model
from ascmm.simulator.reading.tensors import unpack_tiling
from tests.simulator.vector_kernels import SOC, barrier, in_gm, in_ub, vector_kernel
from tests.user_kernels.relu import edited

SCRIPT = """\
import sys

import asc
import asc.lib.host as host
import asc.lib.runtime as rt
import torch
import torch_npu
from asc.runtime import config


@asc.jit(kernel_type=config.KernelType.AIV_ONLY, insert_sync=False)
def double(x: asc.GlobalAddress, count: int):
    memory, ub = asc.GlobalTensor(), asc.LocalTensor(asc.float32, asc.TPosition.VECCALC, 0, 64)
    memory.set_global_buffer(x)
    asc.data_copy(ub, memory, count=count)  # line 15
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)
    asc.add(ub, ub, ub, count=count)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)
    asc.data_copy(memory, ub, count=count)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)


def test_double(count=8):
    config.set_platform(config.Backend.NPU, config.Platform.Ascend910B4)
    assert rt.device_info(rt.DeviceModuleType.RT_MODULE_TYPE_AICORE, rt.DeviceInfoType.INFO_TYPE_CORE_NUM) == 20
    original = torch.ones(8)
    for x in (original.npu(), torch.ones(8, device=torch.device("npu:0"))):
        double[1, rt.current_stream()](x.to("npu"), count)  # line 28
        torch.npu.synchronize()
        assert x.cpu().tolist() == [2] * 8
    assert original.tolist() == [1] * 8


def test_too_far():
    test_double(16)


if __name__ == "__main__":
    tiler = host.MatmulApiTiling(host.get_ascendc_platform())
    tiler.set_a_type(host.TPosition.GM, host.CubeFormat.ND, host.DataType.DT_FLOAT16, False)
    tiler.set_shape(64, 64, 64)
    assert tiler.get_tiling(asc.adv.TCubeTiling()) == 0
    test_double(int(sys.argv[2]))
    sys.exit(7)
"""


@pytest.fixture
def run(cli, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return lambda *arguments: cli("run", *arguments, check=False)


def test_a_script_for_the_npu_runs_and_keeps_its_arguments_and_exit_code(run, tmp_path):
    done = run("--pad", "32", "--trace", "traces", "script.py", "--soc", "16")
    assert done.returncode == 7, done.stderr
    assert "double[1] on Ascend910B4, 2 times: " in done.stdout
    assert "us simulated, busiest pipe " in done.stdout
    assert "ascmm's own" in done.stdout
    assert [bool(json.loads(path.read_text())["traceEvents"]) for path in (tmp_path / "traces").iterdir()] == [True] * 2


def test_a_fault_gives_the_lines_of_the_kernel_and_the_launch(run):
    done = run("--soc", "910B3", "script.py", "-", "16")
    assert done.returncode == 1
    assert "double[1] on Ascend910B3: fault: script.py:15: overflow: bytes 0 to 64 of x, which has 32" in done.stdout
    assert "script.py:28" in done.stderr
    assert "Traceback" not in done.stderr


def test_under_pytest_a_fault_fails_its_own_test(run):
    done = run("-m", "pytest", "-q", "script.py")
    assert done.returncode == 1
    assert "1 failed, 1 passed" in done.stdout
    assert "launches.py" not in done.stdout


TUNING_SCRIPT = """
import asc.lib.host as host
import torch, torch_npu

class Plan(asc.language.core.struct.Struct):
    tile = asc.language.core.struct.Field(asc.int32)

def derive(rows):
    tiler, tiling = host.MatmulApiTiling(host.get_ascendc_platform()), asc.adv.TCubeTiling()
    tiler.set_shape(rows, 64, 64)
    tiler.get_tiling(tiling)
    return {"plan": Plan(tile=8 * tiling.base_m)}
"""


def test_a_tunable_kernel_is_tuned_and_launched_on_the_scripts_chip(cli, tmp_path):
    kernel = edited(
        *("FLOOR = 0.0\n", "FLOOR = 0.0\n" + TUNING_SCRIPT),
        *('"tile": [256, 1024, 4096], "blocks": [2, 8]},', '"rows": [64], "blocks": [2]}, derive=derive,'),
        *("legal=lambda n, tile: n % tile == 0,", "", "tile: int):", "plan: Plan):\n    tile = plan.tile"),
    )
    (tmp_path / "script.py").write_text(f"""{kernel}
x, y = torch.randn(1024).npu(), torch.empty(1024, device="npu")
relu(x, y, 1024)
assert relu.tune(x, y, 1024, backend="npu", jobs=1).target.soc == "Ascend910B4"
relu(x, y, 1024)
assert y.equal(x.relu()) and ascmm.stats().last.source == "exact"
""")
    assert "relu[2] on Ascend910B4, 2 times: " in cli("run", "--soc", "910B4", "script.py").stdout


@vector_kernel
def copy(x: asc.GlobalAddress, y: asc.GlobalAddress, dtype: asc.ConstExpr, counts: asc.ConstExpr, step: int = 0):
    ub, start = in_ub(dtype), asc.get_block_idx() * step
    asc.data_copy(ub, in_gm(x)[start], count=counts[0])
    barrier()
    asc.data_copy(in_gm(y)[start], ub, count=counts[0])
    barrier()


def test_views_are_addresses_in_the_memory_that_they_share():
    memory = torch.arange(64.0)
    Launches().run(copy, SOC, 1, memory[0:16:2], memory[32:], asc.float32, [8])
    assert memory[30:42].tolist() == [30, 31, *range(8), 40, 41]
    with pytest.raises(LaunchFailed, match=r"fault: .*race in x"):
        Launches().run(copy, SOC, 2, memory, memory[8:], asc.float32, [8], step=8)


def test_an_input_may_be_read_only_and_options_may_come_with_the_launch():
    x, y = np.frombuffer(bytes(range(32)), np.uint8), np.zeros(32, np.uint8)
    Launches().run(copy, SOC, 1, x, y, asc.uint8, [32])
    assert np.array_equal(x, y)
    with pytest.raises(LaunchFailed, match="runs on cube core 0"):
        Launches().run(copy, SOC, 1, x, y, asc.uint8, [32], kernel_type=asc.runtime.config.KernelType.AIC_ONLY)


class Sizes(Struct):
    count = Field(asc.int32)


START = 0


@asc.jit(always_compile=True)
def fill(y: asc.GlobalAddress, empty: asc.GlobalAddress, sizes: Sizes, wanted: bool, value, step: asc.ConstExpr):
    if wanted != 0:
        for index in range(START, sizes.count, step):
            in_gm(y).set_value(index, value)


def test_structs_numbers_constants_and_globals_that_change(monkeypatch):
    for start in (0, 1):
        monkeypatch.setitem(globals(), "START", start)
        y = np.zeros(4, np.float16)
        Launches().run(fill, SOC, 1, y, torch.empty(0), Sizes(count=4), True, np.float16(1.5), 2)
        assert y[start::2].tolist() == [1.5, 1.5]
        assert not y[1 - start :: 2].any()


def test_more_blocks_than_cores_take_turns():
    x, launches = np.arange(8 * 400, dtype=np.float32), Launches()
    for blocks in (40, 400):
        launches.run(copy, SOC, blocks, x, y := np.zeros_like(x), asc.float32, [8], step=8)
    assert np.array_equal(x, y)
    once, ten_times = (float(outcome.split()[0]) for *_, outcome in launches.outcomes)
    assert ten_times > 1.5 * once


def test_what_is_not_known_is_quoted_and_is_no_fault():
    @vector_kernel
    def scatter(x: asc.GlobalAddress):
        asc.scatter(in_ub(asc.uint32), in_ub(asc.uint32), in_ub(asc.uint32), 0, 8)

    quoted = rf"unsupported: .* `asc\.scatter\(in_ub.*\({Path(__file__).name}:\d+\)"
    with pytest.raises(LaunchFailed, match=quoted):
        (launches := Launches()).run(scatter, SOC, 1, np.zeros(8, np.float32))
    assert not launches.faults


@settings(max_examples=60)
@given(
    shape=st.tuples(*[st.integers(1, 5000)] * 3),
    cores=st.integers(1, 48),
    dtype=st.sampled_from([("DT_FLOAT", 4), ("DT_FLOAT16", 2), ("DT_INT8", 1)]),
    fixed=st.sampled_from([(-1, -1), (256, 128), (16, -1), (-1, 512)]),
)
def test_the_tiler_gives_legal_tilings_that_cover_the_output(shape, cores, dtype, fixed):
    host = host_library()
    tiler, tiling = host.MultiCoreMatmulTiling(SOC), asc.adv.TCubeTiling()
    tiler.set_a_type(host.TPosition.GM, host.CubeFormat.ND, host.DataType[dtype[0]], False)
    tiler.set_dim(cores)
    tiler.set_org_shape(*shape)
    tiler.set_fix_split(*fixed, -1)
    assert tiler.get_tiling(tiling) == 0
    fields = unpack_tiling(tiling.pack())
    model._check_tiling("", model.Template(dtype[1], "kn", True, True, False, False, ()), fields._asdict(), chip(SOC))
    assert -(-shape[0] // fields.singleCoreM) * -(-shape[1] // fields.singleCoreN) == fields.usedCoreNum <= cores
    assert fields.baseM % 16 == fields.baseN % 16 == fields.baseK % 16 == 0
    tiler.set_fix_split(512, 512, -1)
    assert tiler.get_tiling(tiling) == -1
