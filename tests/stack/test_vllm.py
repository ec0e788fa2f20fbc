"""The plug-in, under vllm-ascend's real models and layers."""

import logging
import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch
from vllm import plugins
from vllm.v1.worker.worker_base import WorkerWrapperBase

import ascmm
from tests import standin
from tests.stack import models
from tests.stack.server import TOKENS, started
from tests.standin import acl

TUNE = "import ascmm, sys; ascmm.tune(*sys.argv[1:], backend='npu', trials=1, families=['direct', 'w8a8'])"
UNFUSED = {"ascend_fusion_config": {"fusion_ops_gmmswigluquant": False}}


@dataclass
class Case:
    config: dict
    attention: str = "FLOAT"
    mlp: str = "FLOAT"
    tp: int = 1
    nz_mode: int = 1
    options: dict = field(default_factory=lambda: UNFUSED)

    def start(self, folder):
        return started(folder, self.tp, weight_nz_mode=self.nz_mode, **self.options)

    def reading_options(self):
        return {"m": [TOKENS], "tp": [self.tp], "layout": "nz" if self.nz_mode == 2 else "nk"}


W8A8 = {"attention": "W8A8", "mlp": "W8A8_DYNAMIC"}
CASES = {
    "bf16": Case(models.DENSE),
    "bf16 tp2 nz2": Case(models.DENSE, tp=2, nz_mode=2),
    "w8a8": Case(models.DENSE, **W8A8),
    "w8a8 fp16 tp2": Case(models.DENSE | {"torch_dtype": "float16"}, **W8A8, tp=2),
    "moe": Case(models.MOE),
    "moe tp2 nz2": Case(models.MOE, tp=2, nz_mode=2),
    "moe w8a8": Case(models.MOE, **W8A8),
    "moe w8a8 tp2": Case(models.MOE, **W8A8, tp=2),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: models.write(root / name, case.config, case.attention, case.mlp) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    """Tunes on a host with the double of torch_npu, whose profiler takes no time to export."""
    folder = tmp_path_factory.mktemp("tuner")
    toolkit = standin.build_toolkit(folder / "cann", version=acl.CANN_VERSION)
    environment = standin.Host(toolkit, folder).environment | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}

    def run(db, shapes):
        command = [sys.executable, "-c", TUNE, shapes, db]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return db

    return run


@pytest.fixture(scope="module")
def table(folders, tune, tmp_path_factory):
    """Tuned from the models' folders, and for DeepSeek's router, which is listed in 16 bits and run in 32."""
    shapes = [
        each for name, case in CASES.items() for each in ascmm.read_shapes(folders[name], **case.reading_options())
    ]
    with (path := tmp_path_factory.mktemp("table") / "shapes.csv").open("w") as file:
        ascmm.shapes.write_shapes([*shapes, ascmm.Shape(ascmm.Problem(TOKENS, 4, 128, "fp32"))], file)
    return tune(path.with_name("tuned.db"), path)


@pytest.fixture
def serving(monkeypatch):
    """Sets ASCMM_DB, for a process that has not loaded its plug-ins yet."""

    def set_table(path):
        monkeypatch.setenv("ASCMM_DB", str(path))
        monkeypatch.setenv("VLLM_PLUGINS", "ascmm")  # those of vllm-ascend cannot be loaded twice
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        ascmm.reset_stats()

    plugins.load_general_plugins()
    monkeypatch.setattr(WorkerWrapperBase, "init_device", WorkerWrapperBase.init_device)
    return set_table


@pytest.fixture
def log(caplog):
    """Gives the plug-in's lines so far."""
    with mock.patch.multiple(logging.getLogger("vllm.ascmm"), handlers=[caplog.handler], propagate=False):
        yield lambda: [each.getMessage() for each in caplog.records if each.name.startswith("vllm.ascmm")]


def assert_same(outputs, expected):
    assert outputs.keys() == expected.keys() and all(y.abs().max() > 0.01 for y in expected.values())
    torch.testing.assert_close(outputs, expected, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("name", CASES)
def test_each_matmul_runs_its_own_winner_and_gives_the_servers_numbers(name, folders, table, serving, tmp_path):
    # torch_npu's own bmm with an NZ weight takes a legacy path, which the stand-in lacks.
    reference = replace(CASES[name], nz_mode=1) if CASES[name].config is models.MOE else CASES[name]
    with reference.start(folders[name]) as worker:
        expected = worker.run_eagerly()

    serving(table)
    with CASES[name].start(folders[name]) as worker, ascmm.log_misses(misses := tmp_path / "misses.csv"):
        worker.compile_or_warm_up_model()
        in_graph = ascmm.stats()
        assert_same(worker.replay(), expected)
        assert_same(worker.run_eagerly(), expected)

    assert not misses.exists(), misses.read_text()
    # The experts are two matmuls, and MLA's k_up runs q_b_proj first.
    matmuls = len(expected) + 2 * (CASES[name].config is models.MOE)
    assert (in_graph.exact, ascmm.stats().exact, ascmm.stats().fallbacks) == (matmuls, 2 * matmuls, {})


def test_scales_that_the_server_updates_are_served_in_its_graphs_too(folders, table, serving):
    def updated():
        with CASES["moe w8a8"].start(folders["moe w8a8"]) as worker:
            worker.compile_or_warm_up_model()
            worker.overwrite_scales(2)
            return worker.replay()

    expected = updated()
    serving(table)
    assert_same(updated(), expected)
    assert ascmm.stats().exact


def test_a_fused_call_is_left_alone_and_counted_in_the_workers_one_line(folders, table, serving, log):
    def fused(x, weight, *, x_scale, **_):
        return x[:, : weight.shape[-1] // 2].clone(), x_scale.clone(), x.clone()

    # vllm-ascend's own operators are built for another torch, and do not load here.
    name = "grouped_matmul_swiglu_quant_weight_nz"
    library = torch.library.Library("_C_ascend", "FRAGMENT")
    library.define(
        f"{name}(Tensor x, Tensor weight, *, Tensor weight_scale, Tensor x_scale, Tensor group_list, Tensor? bias,"
        " float swiglu_limit) -> (Tensor, Tensor, Tensor)"
    )
    library.impl(name, fused, "PrivateUse1")

    serving(table)
    with Case(models.MOE, options={}).start(folders["moe w8a8"]) as worker:
        worker.compile_or_warm_up_model()
        worker.run_eagerly()

    assert ascmm.stats().fallbacks == {f"fused in {name}": 1}
    [line] = log()
    assert all(words in line for words in (str(table), "W8A8 ", "experts ", "batched ", f"(fused in {name} 1)"))


def test_misses_close_the_loop_for_w8a8_weights_that_are_not_nz(folders, table, tune, serving, tmp_path):
    case, folder, misses = Case(models.DENSE, nz_mode=0), folders["w8a8"], tmp_path / "misses.csv"
    with case.start(folder) as worker:
        expected = worker.run_eagerly()
    serving(table)
    with case.start(folder) as worker, ascmm.log_misses(misses):
        worker.compile_or_warm_up_model()
        worker.run_eagerly()
    assert [shape.count for shape in ascmm.read_shapes(misses)] == [2, 2, 2, 2]

    serving(tune(table, misses))
    with case.start(folder) as worker:
        assert_same(worker.run_eagerly(), expected)
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (5, {})


def test_a_traced_graph_holds_the_servers_own_ops(folders, table, serving):
    def traced(worker):
        graphs, layer = [], worker.model.model.layers[0].mlp.down_proj
        torch.compiler.reset()
        run = torch.compile(layer, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
        run(torch.ones(TOKENS, layer.input_size, dtype=torch.bfloat16).npu())
        return graphs

    names = "bf16", "w8a8"
    expected = []
    for name in names:
        with CASES[name].start(folders[name]) as worker:
            expected += traced(worker)
    serving(table)
    for name, graph in zip(names, expected, strict=True):
        with CASES[name].start(folders[name]) as worker:
            assert traced(worker) == [graph]
    assert ascmm.stats().exact == 2


@pytest.mark.parametrize("content", [None, b"SQLite format 3\0 and then nothing"], ids=["missing", "damaged"])
def test_with_a_bad_table_the_server_runs_as_before(content, folders, serving, log, tmp_path):
    if content:
        (tmp_path / "bad.db").write_bytes(content)
    serving(tmp_path / "bad.db")

    with CASES["w8a8"].start(folders["w8a8"]) as worker:
        worker.compile_or_warm_up_model()
        assert_same(worker.replay(), worker.run_eagerly())

    [line] = log()
    assert line.startswith("ascmm is off") and "bad.db" in line
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (0, {})


def test_a_server_needs_numpy_2_and_none_of_the_tuners_packages(folders, table):
    script = f"""
import sys
import tests.stack.conftest, ascmm, numpy
sys.modules.update(dict.fromkeys("alembic matplotlib optuna sqlalchemy threadpoolctl".split()))
from tests.stack.server import started
with started({str(folders["w8a8"])!r}) as worker:
    worker.compile_or_warm_up_model()
assert numpy.__version__.startswith("2.") and ascmm.stats().exact == 5, ascmm.stats()
"""
    environment = os.environ | {"ASCMM_DB": str(table)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("ascmm serves") == 1
