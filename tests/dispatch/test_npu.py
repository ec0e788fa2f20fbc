"""NPU tensors, over the stand-in runtime. Each scenario runs in the one process that lives on that host."""

import gc
import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import TestCase, mock

import pytest
import torch
from torch.nn import functional as F

import ascmm
from ascmm.records import VENDOR, Problem
from tests.dispatch.calls import VARIANTS, Call
from tests.dispatch.samples import ODD, aged, winner, write

N, K = 48, 256
MDL = {"family": "mdl"}
SPLIT = {"family": "direct", "split_k": 2, "tile_k": 128}
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def play(name):
    import torch_npu  # noqa: F401

    board().configure()
    ascmm.reset_stats()
    SCENARIOS[name]()


def board():
    from tests.standin import device

    return device


def runtime_calls(action):
    before = len(board().calls)
    action()
    return board().calls[before:]


def measured(m, config=ODD, **options):
    return winner((m, N, K), config, **{"backend": "npu", "vendor_us": 500.0} | options)


def table_of(*winners, **options):
    with tempfile.TemporaryDirectory() as folder:
        return ascmm.load(write(Path(folder, "tuned.db"), winners), **options)


def operands(m):
    torch.manual_seed(0)
    return [(torch.randn(rows, K) / 4).half().to("npu") for rows in (m, N)]


def assert_right(y, x, weight):
    torch.testing.assert_close(y.cpu(), F.linear(x.cpu(), weight.cpu()), atol=4e-3, rtol=4e-3)


def outcome(table, m=16):
    """The source of the config that ran, or the reason why none did."""
    x, weight = operands(m)
    ascmm.reset_stats()
    before = len(board().calls)
    assert_right(ascmm.linear(x, weight, table=table), x, weight)
    stats, launched = ascmm.stats(), any(each["call"] == "rtKernelLaunch" for each in board().calls[before:])
    assert launched == (not stats.fallbacks)
    return stats.last.source if launched else next(iter(stats.fallbacks))


@scenario
def a_warm_call_is_one_launch_of_the_tuned_config_on_the_callers_stream():
    x, weight = operands(16)
    for config in (ODD, MDL, SPLIT):
        table, stream = table_of(tuned := measured(16, config)), torch.npu.Stream()
        assert ascmm.warm_up(table) == 1
        with torch.npu.stream(stream):
            [call] = runtime_calls(lambda: ascmm.linear(x[None], weight, table=table))  # noqa: B023
        assert (call["call"], call["stream"]) == ("rtKernelLaunch", stream.npu_stream)
        assert call["blocks"] == tuned.config["blocks"] and call.get("tile_n") == tuned.config.get("tile_n")
        assert outcome(table) == "exact"


@scenario
def outside_a_capture_the_gain_must_exceed_the_host_time():
    table = table_of(measured(16, vendor_us=14.0), measured(32, vendor_us=16.0), measured(64), host_us=5)
    assert [outcome(table, m) for m in (16, 20, 32, 40)] == ["host time", "host time", "exact", "nearest"]
    assert outcome(table_of(measured(16, vendor_us=11.0))) == "host time"
    split = measured(16, SPLIT, vendor_us=24.0)  # three ops
    assert [outcome(table_of(split, host_us=host_us)) for host_us in (4, 5)] == ["exact", "host time"]


@scenario
def warm_up_uploads_for_other_m_too():
    table, (x, weight) = table_of(measured(16, MDL)), operands(21)
    assert ascmm.warm_up(table, m=[21, 4096]) == 2
    assert [each["call"] for each in runtime_calls(lambda: ascmm.linear(x, weight, table=table))] == ["rtKernelLaunch"]


@scenario
def only_current_device_evidence_launches_unless_the_caller_allows_more():
    estimate, stale = winner((16, N, K)), aged(measured(16), cann="7.0")
    assert outcome(table_of(estimate)) == "estimate"
    assert outcome(table_of(winner((16, N, K), backend="camodel"), allow_stale=True)) == "estimate"
    assert outcome(table_of(estimate, allow_estimates=True)) == "exact"
    assert outcome(table_of(allow_estimates=True)) == "no evidence"
    assert outcome(table_of(stale, allow_estimates=True)) == outcome(table_of(stale), 17) == "stale"
    assert outcome(table_of(stale, allow_stale=True)) == "exact"
    assert outcome(table_of(measured(16, VENDOR))) == "vendor wins"
    assert outcome(table_of(measured(16, vendor_us=None))) == "no evidence"
    assert outcome(table_of(measured(16, soc="Ascend910B4"))) == "other chip"
    assert [outcome(table_of(measured(16)), m) for m in (20, 100)] == ["nearest", "no evidence"]
    board().configure(cores=10)
    assert outcome(table_of(measured(16))) == "other chip"


@scenario
def a_path_selects_the_results_of_this_hosts_chip():
    with tempfile.TemporaryDirectory() as folder:
        assert outcome(write(Path(folder, "all.db"), [measured(16), measured(16, soc="Ascend910B4")])) == "exact"


@scenario
def a_whole_fractal_nz_weight_is_read_and_other_private_formats_go_to_torch():
    import torch_npu

    x, weight = operands(16)
    table = table_of(measured(16), winner(Problem(16, N, K, layout="nz"), backend="npu", vendor_us=500.0))
    part_of_nz = torch_npu.npu_format_cast(torch.cat([weight * 0, weight]), 29)[N:]
    calls = [(x, torch_npu.npu_format_cast(weight, 3)), (x, part_of_nz), (torch_npu.npu_format_cast(x, 29), weight)]
    for arguments in [(x, weight), (x, torch_npu.npu_format_cast(weight, 29)), *calls]:
        assert_right(ascmm.linear(*arguments, table=table), x, weight)
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (2, {"private format": 3})


@scenario
def bmm_reads_a_fractal_nz_weight():
    call = Call(problem := Problem(9, 40, 70, "bf16", layout="kn_nz", batch=3), "npu", vendors_nz=True)
    call.assert_right(call(table_of(winner(problem, backend="npu", vendor_us=500.0))))
    assert ascmm.stats().last.problem == problem


@scenario
def without_a_winner_the_vendors_op_runs_and_the_host_never_waits():
    others = (
        Problem(9, 40, 70, "int8"),
        Problem(9, 40, 70, "int8", "fp16", True, "nz"),
        Problem(9, 40, 70, "int8", groups=3),
    )
    for problem in (*VARIANTS.values(), *others):
        call, before = Call(problem, "npu", vendors_nz=True), len(board().calls)
        y = call(table_of(measured(16, VENDOR)))
        assert [each["call"] for each in board().calls[before:]] == ["torch.matmul"]
        call.assert_right(y)


@scenario
def a_broken_toolchain_warns_once_and_falls_back():
    table = table_of(measured(16))
    broken = mock.patch("ascmm.runtime.launcher.prepare", side_effect=ascmm.BackendError("no bisheng"))
    with broken, TestCase().assertLogs("ascmm", logging.WARNING) as logs:
        assert [outcome(table, m) for m in (16, 17)] == ["build failed"] * 2
    assert len(logs.output) == 1 and "no bisheng" in logs.output[0]


@scenario
def what_a_launch_points_to_outlives_its_route():
    table, (x, weight) = table_of(measured(13, MDL)), operands(13)
    before = set(board().allocations)
    ascmm.linear(x, weight, table=table)
    assert (uploaded := set(board().allocations) - before)
    del table
    ascmm.dispatch.routing._plan.cache_clear()
    ascmm.dispatch.warm._seen.clear()
    gc.collect()
    assert uploaded <= set(board().allocations)


@scenario
def every_m_up_to_8192_compiles_nothing_new():
    table = table_of(measured(1), measured(64), measured(4096))
    ascmm.warm_up(table)
    calls = runtime_calls(lambda: ascmm.warm_up(table, m=[*range(1, 300), *range(300, 8193, 37)]))
    assert {each["call"] for each in calls} <= {"rtGetC2cCtrlAddr"}


@scenario
def sixteen_threads_agree_with_one():
    table, (x, weight) = table_of(measured(4), measured(16, MDL)), operands(16)

    def products(_):
        return torch.cat([ascmm.linear(x[:m], weight, table=table).cpu() for m in (4, 5, 16)])

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(products, range(16)))
    assert torch.equal(torch.stack(results), products(0).expand(16, -1, -1))
    assert (ascmm.stats().exact, ascmm.stats().nearest) == (34, 17)


@scenario
def a_patched_layer_launches_on_its_packed_weight():
    layer, (x, _) = torch.nn.Linear(K, N, dtype=torch.float16).requires_grad_(False), operands(16)
    expected = layer(x.cpu())
    table = table_of(winner(Problem(16, N, K, bias=True, layout="nz"), backend="npu"))
    torch.testing.assert_close(ascmm.patch(layer.to("npu"), table)(x).cpu(), expected, atol=4e-3, rtol=4e-3)
    assert ascmm.stats().last.problem.layout == "nz"
    assert [each["call"] for each in runtime_calls(lambda: layer(x))] == ["rtKernelLaunch"]


@scenario
def int8_needs_no_vendor_time():
    x, weight = (torch.randint(-128, 128, (rows, K), dtype=torch.int8) for rows in (16, N))
    table = table_of(winner(Problem(16, N, K, "int8", "fp16"), backend="npu"))
    y = ascmm.quant_linear(
        x.to("npu"), weight.to("npu"), ascmm.pack_scale(torch.full([N], 2.0**-8)).to("npu"), table=table
    )
    torch.testing.assert_close(y.cpu(), (x.float() @ weight.float().T / 256).half())
    assert ascmm.stats().exact == 1


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_the_npu(npu_process, name):
    npu_process.submit(play, name).result()
