"""Tuning, profiling, serving and graph capture over the real torch_npu."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu
from torch.utils._pytree import tree_map

import ascmm
from ascmm.hardware import make_target
from ascmm.runtime.operands import layout_of
from ascmm.search_spaces import default_config
from tests.dispatch.calls import VARIANTS, Call, forget_checks, forget_routes
from tests.dispatch.samples import winner, write
from tests.standin import acl

SHAPES = (16, 96, 128), (32, 64, 256)
UPLOADS = {"family": "mdl"}  # it has a tiling to put on the device


@pytest.fixture(autouse=True)
def fresh():
    torch_npu.npu.config.allow_internal_format = True
    ascmm.reset_stats()
    forget_routes()
    forget_checks()


@pytest.fixture
def table_of(tmp_path):
    def make(problem, config=UPLOADS, vendor_us=500.0):
        path = tmp_path / f"{config['family']}.db"
        return ascmm.load(write(path, [winner(problem, config, backend="npu", vendor_us=vendor_us)]))

    return make


def outcome():
    stats = ascmm.stats()
    ascmm.reset_stats()
    return next(iter(stats.fallbacks), None) or stats.last.source


def captured(call, table):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = call(table)
    y.zero_()
    graph.replay()
    call.assert_right(y)
    return outcome()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A run on two devices whose first export fails on each."""
    folder = tmp_path_factory.mktemp("tuned")
    host = acl.Host(Path(os.environ["ASCEND_HOME_PATH"]), folder, failed_exports=1, vendor_us=80)
    (folder / "shapes.yaml").write_text(json.dumps(SHAPES))
    command = "from ascmm.cli import tune_main; tune_main()"
    options = "--shapes shapes.yaml --backend npu --devices 0,1 --trials 2 --families direct"
    environment = host.environment | {"TMPDIR": str(folder)}
    result = subprocess.run(
        [sys.executable, "-c", command, *options.split()], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return folder, host.calls()


def test_two_devices_tune_and_their_winners_are_served(tuned):
    folder, calls = tuned
    table = ascmm.load(folder / "tuned.db")

    assert {call["device"] for call in calls if call.get("kernel") == "ascmm_direct"} == {0, 1}
    for each in table.winners:
        assert each.vendor_us == pytest.approx(80) and 1 < each.latency_us < 10
        (call := Call(each.problem, "npu:1")).assert_right(call(table))
    assert ascmm.stats().exact == len(SHAPES)


def test_a_failed_export_keeps_the_profilers_logs(tuned):
    assert len({log.parents[2] for log in tuned[0].glob("ascmm-profile-*-failed/*/logs/*.log")}) >= 2


def test_the_operator_timeout_outlasts_the_lazy_start(tuned):
    last_by_worker = {call["pid"]: call["seconds"] for call in tuned[1] if call["call"] == "operator timeout"}
    assert list(last_by_worker.values()) == [30, 30]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_kernel_and_the_vendors_op_agree_on_torch_npus_own_tensors(variant, table_of):
    call = Call.of(variant, (9, 64, 96), device="npu", vendors_nz=True)
    table = table_of(call.problem, default_config(call.problem, make_target()))

    call.assert_right(call(table))
    assert outcome() == "exact"
    call.assert_right(call(table_of(call.problem, {"family": "vendor"})))
    assert outcome() == "vendor wins"


@pytest.mark.parametrize("variant", ["transposed x", "swiglu w4a8"])
def test_the_servers_torch_compiles_a_call(variant):
    call = Call.of(variant)
    call.assert_right(torch.compile(call.function, fullgraph=True, backend="eager")(**call.arguments))


@pytest.mark.parametrize("variant", ["swiglu w8a8", "swiglu w4a8"])
def test_without_the_servers_ops_the_fallback_has_a_limit_too(variant, monkeypatch):
    monkeypatch.setattr("ascmm.runtime.fallback.server_ops", lambda: None)
    call = Call.of(variant, (9, 64, 96), device="npu")
    call.assert_right(call(None))
    call.assert_right(call(None, limit=2), limit=2)


@pytest.mark.parametrize("variant", ["w8a8 dynamic", "w4a8", "grouped", "grouped w8a8", "swiglu w4a8", "batched"])
def test_a_graph_replays_with_its_workspace_and_other_counts(variant, table_of):
    call, graph = Call.of(variant, (9, 64, 96), device="npu", vendors_nz=True), torch.npu.NPUGraph()
    table = table_of(call.problem, default_config(call.problem, make_target()))
    ascmm.warm_up(table)
    with torch.npu.graph(graph):
        y = call(table)
    assert outcome() == "exact"

    if "counts" in call.arguments:
        call.plain["counts"] = torch.tensor([0, 2, 6])
        call.arguments["counts"].copy_(call.plain["counts"])
    tree_map(torch.Tensor.zero_, y)
    graph.replay()

    call.assert_right(y)


@torch.inference_mode()
def test_an_nz_weight_is_read_only_in_the_shape_in_which_it_was_cast(table_of):
    call = Call(ascmm.Problem(16, 64, 256, layout="nz"), "npu")
    table, weight = table_of(call.problem, {"family": "direct"}), call.plain["weight"].npu()

    call.assert_right(call(table))
    assert outcome() == "exact" and torch_npu.get_npu_format(call.arguments["weight"]) == 29
    assert layout_of(torch_npu.npu_format_cast(weight.view(128, 128).clone(), 29).view(64, 256)) is None
    assert layout_of(torch_npu.npu_format_cast(weight, 29).mT) == "kn_nz"


def test_a_launch_keeps_its_place_in_the_task_queue(table_of):
    call = Call(ascmm.Problem(*SHAPES[0]), "npu")
    table, x = table_of(call.problem), call.arguments["x"]
    ascmm.warm_up(table)

    with torch.npu.stream(torch.npu.Stream()):
        for _ in range(200):
            x = x * -1
        call.assert_right(call(table, x=x) * 1)
    assert outcome() == "exact"


def test_a_graph_keeps_its_kernel_after_the_table_is_gone(table_of):
    call, graph = Call(ascmm.Problem(*SHAPES[0]), "npu"), torch.npu.NPUGraph()
    table, x = table_of(call.problem), torch.zeros_like(call.arguments["x"])
    ascmm.warm_up(table)
    with torch.npu.graph(graph):
        y = call(table, x=x)
    assert outcome() == "exact"
    del table
    forget_routes()
    gc.collect()
    torch.npu.empty_cache()

    x.copy_(call.arguments["x"])
    graph.replay()

    call.assert_right(y)


def test_a_first_call_in_a_capture_falls_back_for_that_call_only(table_of):
    call = Call(ascmm.Problem(17, 96, 128), "npu")
    table = table_of(call.problem)

    assert captured(call, table) == "first call in a capture"
    call(table)
    assert [outcome(), captured(call, table)] == ["exact", "exact"]
    ascmm.warm_up(table, m=[19])
    assert captured(Call(ascmm.Problem(19, 96, 128), "npu"), table) == "nearest"
    with torch.npu.graph(torch.npu.NPUGraph()), pytest.raises(ascmm.InputError, match="before"):
        ascmm.warm_up(table, m=[20])


def test_a_gain_below_the_host_time_is_taken_in_a_graph_only(table_of):
    call = Call(ascmm.Problem(*SHAPES[0]), "npu")
    table = table_of(call.problem, vendor_us=10.5)

    call(table)

    assert [outcome(), captured(call, table)] == ["host time", "exact"]
