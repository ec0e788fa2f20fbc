"""The hooks on the real torch_npu's ops, with no engine. These also run on the newest release of the server."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch_npu
from torch.nn import functional as F

import ascmm
from ascmm import Problem
from ascmm.hardware import make_target
from ascmm.operations.reach import HOOK_US
from ascmm.runtime.fallback import server_ops
from ascmm.search_spaces import default_config
from ascmm.servers import calls, hooks
from ascmm.servers.census import Census
from ascmm.servers.vllm_worker import Plugin
from tests.dispatch.calls import Call
from tests.dispatch.samples import winner, write

GRAPH_ROWS, EAGER_ROWS = 4, 32
LINEAR = Problem(GRAPH_ROWS, 64, 128, "bf16")
W8A8 = Problem(GRAPH_ROWS, 64, 128, "int8", "bf16", layout="kn", token_scale=True)
EXPERTS = Problem(8, 64, 128, "bf16", bias=True, layout="kn", groups=4)


def random(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) / 8 if dtype.is_floating_point else torch.randint(-99, 99, shape)).to(dtype).npu()


class Worker:
    """It has a linear and a W8A8 layer."""

    def load_model(self):
        self.weights = random(64, 128), random(128, 64, dtype=torch.int8), random(64)
        self.inputs = random(64, 128), random(64, 128, dtype=torch.int8), random(64, dtype=torch.float32)

    def get_model(self):
        return torch.nn.Module()

    def execute_model(self, rows):
        (weight, weight8, scale), (x, x8, token_scale) = self.weights, (each[:rows] for each in self.inputs)
        F.linear(x, weight)
        torch_npu.npu_quant_matmul(x8, weight8, scale, pertoken_scale=token_scale, output_dtype=torch.bfloat16)

    def compile_or_warm_up_model(self):
        Worker.execute_model(self, GRAPH_ROWS)
        with torch.npu.graph(torch.npu.NPUGraph()):
            Worker.execute_model(self, GRAPH_ROWS)

    def shutdown(self):
        pass


@pytest.fixture
def table_of(tmp_path):
    """From each problem's gain over the vendor's op."""

    def make(gains_us):
        ours = (winner(each, default_config(each, make_target()), backend="npu") for each in gains_us)
        winners = [replace(each, vendor_us=each.latency_us + gains_us[each.problem]) for each in ours]
        return write(tmp_path / "tuned.db", winners)

    return make


@pytest.fixture
def start(caplog, monkeypatch):
    """Gives a worker that has captured its graphs, and counts afresh from there."""
    server_ops()  # it imports vLLM, which keeps its log to itself
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    plugins = []

    def started(path):
        plugins.append(Plugin(worker := Worker(), path))
        worker.load_model()
        worker.compile_or_warm_up_model()
        ascmm.reset_stats()
        return worker

    with caplog.at_level(logging.INFO, "vllm.ascmm"), torch.inference_mode():
        yield started
    ascmm.use(None)
    for plugin in plugins:
        plugin.hooks.remove(*plugin.hooks.kinds)


@pytest.mark.parametrize(("eager_gain_us", "launches"), [(HOOK_US + 8 - 1, 1), (HOOK_US + 8 + 1, 2)])
def test_a_hook_stays_only_if_it_gains_more_than_its_host_time(eager_gain_us, launches, start, table_of, caplog):
    gains_us = {LINEAR: 500, W8A8: 500, replace(W8A8, m=EAGER_ROWS): 500, replace(LINEAR, m=EAGER_ROWS): eager_gain_us}

    start(table_of(gains_us)).execute_model(EAGER_ROWS)

    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (launches, {})
    [line] = caplog.messages
    assert "runs 100% of this model's matmul calls" in line


def test_a_missing_op_turns_off_only_its_own_kind(start, table_of, caplog, monkeypatch):
    monkeypatch.setitem(calls.READERS, "linear", {"npu::renamed_matmul": calls.matmul})

    start(table_of({W8A8: 500, replace(W8A8, m=EAGER_ROWS): 500})).execute_model(EAGER_ROWS)

    assert ascmm.stats().exact == 1
    assert "leaves the linear matmuls of npu::renamed_matmul to the server: there is no such op" in caplog.messages[0]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("*, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, int new=0", ""),
        ("int new=0, *, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None", "positional"),
        ("*, int[]? perm_x1=None, int[]? perm_x2=None", "no argument perm_y"),
        ("*, int[] perm_x1=[1, 0, 2], int[]? perm_x2=None, int[]? perm_y=None", "no argument perm_x1"),
    ],
)
def test_an_op_whose_arguments_changed_is_not_hooked(arguments, reason):
    with torch.library._scoped_library("later", "DEF") as library:
        library.define(f"product(Tensor x, Tensor weight, {arguments}) -> Tensor")
        library.impl("product", torch.bmm, hooks.NPU)

        found = hooks.why_unfit("later::product", calls.transpose_batchmatmul)

    assert reason in found and bool(found) == bool(reason)


def test_fused_ops_are_found_by_what_they_take():
    wanted = "grouped_matmul_swiglu_quant grouped_matmul_swiglu_quant_v2 mla_prolog_v2 mla_prolog_v3 mm_all_reduce_base"
    assert {f"npu::npu_{name}" for name in wanted.split()} <= set(hooks.fused_ops())
    assert "npu::npu_ffn_to_attention" not in hooks.fused_ops()


def test_a_fused_op_of_a_later_release_is_counted_with_its_weights():
    x, weight, census = random(4, 128), random(128, 64), Census(None)
    with torch.library._scoped_library("_C_ascend", "FRAGMENT") as library:
        library.define("later_gmm(Tensor x, Tensor[] weight, Tensor weight_scale, bool turn_weight) -> Tensor")
        library.impl("later_gmm", lambda x, *_: x.clone(), hooks.NPU)
        (hooked := hooks.Hooks(None, census)).install()
        y = torch.ops._C_ascend.later_gmm(x, [weight, weight], x, True)
        hooked.remove(*hooked.kinds)

    [layer] = census.layers.values()
    assert (layer.outcome, layer.weight_bytes) == ("fused in later_gmm", 2 * weight.nbytes) and y.cpu().equal(x.cpu())


@pytest.mark.parametrize(("gain_us", "fallbacks"), [(500, {}), (1, {"fused with an fp32 bias": 1})])
def test_experts_are_served_with_the_fp32_bias_that_a_server_passes(gain_us, fallbacks, table_of):
    x, weight, bias, counts = (
        random(8, 128),
        random(4, 128, 64),
        random(4, 64).float(),
        torch.tensor([3, 0, 4, 1]).npu(),
    )
    options = {"bias": [bias], "group_list": counts, "split_item": 2, "group_type": 0, "group_list_type": 1}
    [expected] = torch_npu.npu_grouped_matmul([x], [weight], **options)
    (hooked := hooks.Hooks(ascmm.load(table_of({EXPERTS: gain_us})))).install()
    ascmm.reset_stats()

    [y] = torch_npu.npu_grouped_matmul([x], [weight], **options)

    hooked.remove(*hooked.kinds)
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (not fallbacks, fallbacks)
    torch.testing.assert_close(y.cpu(), expected.cpu())


@pytest.mark.parametrize(("perm_x2", "layout"), [((0, 1, 2), "kn"), ((0, 2, 1), "nk")])
def test_a_batched_matmul_is_served_with_all_its_arguments_spelt_out(perm_x2, layout, table_of):
    x, weight = random(4, 2, 64), random(2, 64, 64)
    options = {"bias": None, "perm_x1": (1, 0, 2), "perm_x2": perm_x2, "perm_y": (1, 0, 2), "batch_split_factor": 1}
    (hooked := hooks.Hooks(ascmm.load(table_of({Problem(4, 64, 64, "bf16", layout=layout, batch=2): 500})))).install()
    ascmm.reset_stats()

    y = torch_npu.npu_transpose_batchmatmul(x, weight, **options)  # as DeepSeek-V4's output projection calls it

    hooked.remove(*hooked.kinds)
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (1, {})
    torch.testing.assert_close(y.cpu(), torch.einsum("mbk,bkn->mbn", x.cpu(), weight.cpu().permute(perm_x2)))


def test_what_our_kernels_cannot_do_stays_with_torch(table_of):
    x, weight, bias, out = random(4, 128), random(128, 64), random(64), random(4, 64)
    tuned = [replace(LINEAR, layout="kn", bias=each) for each in (False, True)]
    products = [
        lambda: torch.addmm(bias, x, weight, beta=2),
        lambda: torch.addmm(bias, x, weight, alpha=0.5),
        lambda: torch.addmm(bias[:4, None], x, weight),
        lambda: torch.mm(x, weight, out=out),
        lambda: x @ weight[None],
    ]
    expected = [product().cpu() for product in products]
    (hooked := hooks.Hooks(ascmm.load(table_of(dict.fromkeys(tuned, 500))))).install()
    ascmm.reset_stats()

    found, launches = [product().cpu() for product in products], ascmm.stats().exact
    torch.addmm(bias, x, weight)

    hooked.remove(*hooked.kinds)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (launches, ascmm.stats().exact) == (0, 1)


def test_no_kernel_runs_while_the_server_measures_its_memory(table_of):
    plugin = Plugin(worker := Worker(), table_of({W8A8: 500}))
    worker.load_model()
    ascmm.reset_stats()

    worker.execute_model(GRAPH_ROWS)
    launches, seen = ascmm.stats().exact, plugin.census.tuned_problems()
    worker.compile_or_warm_up_model()

    plugin.hooks.remove(*plugin.hooks.kinds)
    ascmm.use(None)
    assert (launches, seen, ascmm.stats().exact) == (0, {W8A8}, 2)


def test_an_error_in_a_hook_is_one_line_and_the_call_goes_to_the_server(start, table_of, caplog, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    worker = start(table_of({replace(LINEAR, m=EAGER_ROWS): 500}))
    x, weight = worker.inputs[0][:EAGER_ROWS], worker.weights[0]
    monkeypatch.setattr(hooks, "try_kernel", out_of_memory)
    caplog.clear()

    for _ in range(2):
        torch.testing.assert_close(F.linear(x, weight).cpu(), F.linear(x.cpu(), weight.cpu()))

    [line] = caplog.messages
    assert line.endswith("to the server from now on: OutOfMemoryError('no room')")
    assert ascmm.stats().fallbacks == {"an error in ascmm": 1}


def test_misses_are_on_disk_once_the_worker_has_started_and_once_it_has_shut_down(start, tmp_path):
    with ascmm.log_misses(path := tmp_path / "misses.csv"):
        worker = start(None)
        assert {shape.problem for shape in ascmm.read_shapes(path)} == {LINEAR, W8A8}
        worker.execute_model(EAGER_ROWS)
        worker.shutdown()
        assert {shape.problem.m for shape in ascmm.read_shapes(path)} == {GRAPH_ROWS, EAGER_ROWS}


def test_an_error_of_ours_takes_the_hooks_off(start, table_of, caplog, monkeypatch):
    monkeypatch.setattr(Worker, "get_model", lambda _: {}["the model"])

    start(table_of({LINEAR: 500})).execute_model(GRAPH_ROWS)

    assert caplog.messages == ["ascmm is off: 'the model'"]
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (0, {})


def test_every_hook_fits_the_installed_server(tmp_path):
    script = """
import json, sys
from unittest import mock
from ascmm.servers.vllm import describe_server
# These come with CANN, or are built against it.
sys.modules |= dict.fromkeys("acl acl.rt fla_npu fla_npu.ops fla_npu.ops.ascendc".split(), mock.MagicMock())
sys.modules["vllm.cumem_allocator"] = None  # PyPI has vLLM for CUDA, and a server has it built for no device
print(json.dumps(describe_server()))
"""
    environment = os.environ | {"HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    versions, reasons, warnings = json.loads(result.stdout.splitlines()[-1])
    # The newest release may pin a development build of torch_npu, which is not published.
    assert [each for each in warnings if "with pip" not in each and "+dev" not in each] == []
    assert all(versions.values()) and {"NPUWorker.load_model", "npu::npu_quant_matmul"} <= reasons.keys()
    assert {hook: reason for hook, reason in reasons.items() if reason} == {}


@pytest.mark.parametrize(("groups_of_k", "fallbacks"), [(1, {}), (2, {"a scale for each group of K": 1})])
def test_w4a8_experts_are_read_in_place_if_they_have_a_scale_per_column(groups_of_k, fallbacks, table_of):
    call = Call.of("grouped w4a8", (9, 64, 128), device="npu")
    x, weight, counts, token_scale = map(call.arguments.get, ("x", "weight", "counts", "token_scale"))
    scale = ascmm.pack_scale(call.plain["scale"])[:, None].repeat(1, groups_of_k, 1).npu()
    assist = (8 * call.plain["weight"].sum(-1) * call.plain["scale"]).npu()
    installed = hooks.Hooks(ascmm.load(table_of({call.problem: 500})))
    installed.install()
    ascmm.reset_stats()
    try:
        with mock.patch("ascmm.dispatch.first_use.LARGE_BYTES", 0):  # so that the check takes the server's tensors
            [y] = torch_npu.npu_grouped_matmul(
                [x], [weight.blocks.view(torch.int32)], bias=[assist], scale=[scale], per_token_scale=[token_scale],
                group_list=counts, group_list_type=1, group_type=0, split_item=2, output_dtype=torch.bfloat16,
            )  # fmt: skip
    finally:
        installed.remove(*installed.kinds)

    call.assert_right(y)
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (not fallbacks, fallbacks)
