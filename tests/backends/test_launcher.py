"""The direct launcher, as the dispatcher uses it."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import asc
import pytest
from asc.runtime.config import KernelType

from ascmm import Problem
from ascmm.hardware import make_target
from ascmm.search_spaces import family, legal_or_none, resolve
from tests.backends.conftest import on

PROBLEM = Problem(20, 48, 136, bias=True)
anywhere = on("npu", "hardware")


def prepare(bench, config, problem=PROBLEM, device=0):
    from ascmm.runtime import launcher

    run = launcher.prepare(problem, bench.target, resolve(problem, bench.target, config), device)
    return lambda x, weight, bias: run({"x": x, "weight": weight, "bias": bias})


def operands(seed, problem=PROBLEM):
    """Small whole numbers, so that any order of summing gives exactly the same result."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    shapes = (problem.m, problem.k), (problem.n, problem.k), (problem.n,)
    x, weight, bias = (torch.randint(-2, 3, shape, generator=generator).float() for shape in shapes)
    return [each.half().to("npu") for each in (x, weight, bias)], (x @ weight.T + bias).half()


@anywhere
@pytest.mark.parametrize(
    "config",
    [{"family": "direct"}, {"family": "direct", "tile_k": 64, "split_k": 2}, {"family": "mdl"}, {"family": "vendor"}],
    ids=str,
)
def test_a_launch_is_ordered_with_torchs_work_on_the_current_stream(bench, config):
    import torch

    run = prepare(bench, config)
    (x, *others), expected = operands(0)
    torch.npu.synchronize()

    with torch.npu.stream(torch.npu.Stream()):
        for _ in range(20):
            x = -x
        assert (-run(x, *others)).cpu().equal(-expected)


@anywhere
@pytest.mark.parametrize("knobs", [{}, {"tile_k": 64, "split_k": 2}], ids=str)
def test_a_weight_that_bypasses_l2_gives_the_same_result(bench, knobs):
    inputs, expected = operands(0)
    assert prepare(bench, {"family": "direct", "bypass_l2": 1, **knobs})(*inputs).cpu().equal(expected)


def test_only_a_device_searches_the_bypass_and_one_without_it_reads_through_l2(bench):
    searched = [family("direct").space(PROBLEM, each)["bypass_l2"] for each in (make_target(), bench.target)]
    assert searched == [[0], [0, 1]]
    configs = [resolve(PROBLEM, bench.target, {"family": "direct", "bypass_l2": each}) for each in (0, 1)]
    bench.board.configure(faults=[{"kind": "slow", "bypass_l2": True}])
    cached, bypassing = bench.backend.measure(PROBLEM, bench.target, configs, samples=2)
    assert bypassing.latency_us > 1.5 * cached.latency_us

    bench.board.configure(bypasses_l2=False)
    cached, bypassing = bench.backend.measure(replace(PROBLEM, m=19), bench.target, configs, samples=2)
    assert bypassing.status == "ok" and bypassing.latency_us < 1.2 * cached.latency_us


@pytest.mark.parametrize(("rows", "is_legal"), [(64, True), (48, False)])
def test_experts_bypass_l2_only_if_a_tile_holds_any_routing(rows, is_legal):
    config = {"family": "direct", "tile_m": rows, "bypass_l2": 1}
    assert bool(legal_or_none(Problem(64, 64, 64, groups=8), make_target(), config)) == is_legal


def test_a_warm_launch_is_one_runtime_call_on_torchs_stream_and_device(bench):
    import torch

    run, (inputs, _) = prepare(bench, {"family": "mdl"}, device=1), operands(0)
    stream = torch.npu.Stream(1)
    bench.board.configure()

    with torch.npu.stream(stream):
        run(*inputs)

    (call,) = bench.board.calls
    assert (call["call"], call["device"], call["stream"]) == ("rtKernelLaunch", 1, stream.npu_stream)
    assert torch.npu.current_device() == 0


@on("hardware")  # and in tests/stack
def test_a_captured_launch_outlives_its_run(bench):
    import torch

    run, (inputs, _), (later, expected) = prepare(bench, {"family": "mdl"}), operands(0), operands(1)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = run(*inputs)
    del run
    gc.collect()

    for captured, fresh in zip(inputs[:3], later, strict=False):
        captured.copy_(fresh)
    graph.replay()

    assert y.cpu().equal(expected)


@anywhere
def test_threads_may_prepare_and_launch_at_once(bench):
    shared = prepare(bench, {"family": "direct"})

    def work(seed):
        problem = Problem(1 + seed, 48, 136, bias=True)
        own = prepare(bench, {"family": ("norm", "mdl")[seed % 2]}, problem)
        cases = (shared, *operands(seed)), (own, *operands(seed, problem))
        return all(run(*inputs).cpu().equal(expected) for run, inputs, expected in cases)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))


def test_new_shapes_and_tilings_register_no_new_binary(bench):
    prepare(bench, {"family": "direct"})
    bench.board.configure()

    for m in (1, 7, 4096):
        prepare(bench, {"family": "direct", "tile_n": 32}, Problem(m, 48, 136, bias=True))

    assert not any("Register" in call["call"] for call in bench.board.calls)


def test_pyascs_own_launcher_does_not_take_our_binaries_with_it(bench):
    from ascmm.kernels.empty import EMPTY

    run, (inputs, expected) = prepare(bench, {"family": "mdl"}), operands(0)

    EMPTY.kernel[1]()

    assert run(*inputs).cpu().equal(expected)


@asc.jit(kernel_type=KernelType.MIX_AIC_1_0)
def with_flags():
    asc.cross_core_set_flag(1, 0, asc.PipeID.PIPE_FIX)
    asc.cross_core_wait_flag(1, 0, asc.PipeID.PIPE_S)


@asc.jit(kernel_type=KernelType.MIX_AIV_1_0)
def with_sync_all():
    asc.sync_all()


@pytest.mark.parametrize(("name", "batch_mode"), [("with_flags", 1), ("with_sync_all", 1), ("empty", 0)])
def test_a_kernel_with_a_barrier_of_all_cores_is_launched_in_batch_mode(bench, name, batch_mode):
    from ascmm.kernels.empty import EMPTY
    from ascmm.runtime import Launch, binaries, launcher

    enqueue = launcher.bind(Launch(globals().get(name, EMPTY.kernel), 2, {}), bench.target.soc, 0)
    enqueue(launcher.current_stream(0), {})

    assert (bench.board.calls[-1]["batch_mode"], bench.board.calls[-1]["blocks"]) == (batch_mode, 2)
    binaries.wait(launcher.current_stream(0), 1)


FIRST_USE = """
import signal, sys, threading
from ascmm.runtime import binaries, plan
from ascmm import Problem
from ascmm.hardware import make_target
from ascmm.search_spaces import resolve
from tests.standin import device

def first_use():
    device.thread.device = 1
    problem, target = Problem(64, 64, 64, bias=True), make_target("npu", sys.argv[1])
    binaries.start(target.soc)
    binaries.bind(plan(problem, target, resolve(problem, target, {"family": "direct"})), target.soc, id)
    print("bound")

handler, thread = signal.getsignal(signal.SIGINT), threading.Thread(target=first_use)
thread.start()
thread.join()
assert signal.getsignal(signal.SIGINT) is handler
"""


def test_first_use_is_harmless_and_binaries_are_kept_by_chip_and_cann_version(host, tmp_path, toolkit):
    def use(soc, hash_seed, reject="", **variables):
        environment = host(reject=reject).environment | {"PYTHONHASHSEED": hash_seed, **variables}
        command = [sys.executable, "-c", FIRST_USE, soc]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    upgraded = tmp_path / "cann/compiler/version.info"
    upgraded.parent.mkdir(parents=True)
    upgraded.write_text("Version=9.0.0\n")

    assert use("Ascend910B1", "1") == "bound\n"
    assert not {"rtSetDevice", "rtDeviceReset", "rtStreamCreate"} & {call["call"] for call in host().calls()}
    # From here on the compiler fails, so only a kept binary can be bound.
    assert use("Ascend910B1", "4", reject="void") == "bound\n"
    assert use("Ascend910B2", "1", reject="void") == ""
    assert use("Ascend910B1", "1", reject="void", ASCEND_HOME_PATH=str(tmp_path / "cann")) == ""
