"""The real vLLM engine judges the plug-in, and the shapes that are listed from a model's folder."""

import re
import subprocess
import sys
from importlib.metadata import version

import pytest

import ascmm
from tests import standin
from tests.stack.checkpoints import DENSE, MLA, MOE
from tests.stack.scenario import PROMPT, Scenario
from tests.standin import acl

TUNE = """
import ascmm, sys
ascmm.tune(*sys.argv[1:], backend="npu", devices=[0, 1], trials=1, families=["direct", "w8a8", "w4a8"])
"""
W8A8 = "W8A8", "W8A8_DYNAMIC"  # static in attention, dynamic in the MLPs
EAGER, FILLED_LATER = {"enforce_eager": True}, {"load_format": "filled later"}
SCENARIOS = {
    "dense bf16 nz": Scenario(DENSE, nz_mode=2),
    "dense w8a8 filled later": Scenario(DENSE, W8A8, options=FILLED_LATER),
    "dense w8a8 fp16 tp2 eager": Scenario(DENSE | {"torch_dtype": "float16"}, W8A8, tp=2, options=EAGER),
    "moe bf16": Scenario(MOE),
    "moe w8a8 ep2": Scenario(MOE, W8A8, tp=2, ep=2),
    "moe w8a8 eager filled later": Scenario(MOE, W8A8, options=EAGER | FILLED_LATER),
    "mla bf16 eager": Scenario(MLA, options=EAGER),
    "mla w8a8": Scenario(MLA, W8A8, prefill_sizes=(len(PROMPT),)),
    "mla w4a8 filled later": Scenario(MLA, (*W8A8, "W4A8_DYNAMIC"), options=FILLED_LATER),
    "mla bf16 speculative": Scenario(MLA | {"num_nextn_predict_layers": 1}, drafts=2),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: scenario.write(root / name) for name, scenario in SCENARIOS.items()}


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    """Tunes on a host with the double of torch_npu, whose profiler takes no time to export."""
    folder = tmp_path_factory.mktemp("tuner")
    toolkit = standin.build_toolkit(folder / "cann", version=acl.CANN_VERSION)
    environment = standin.Host(toolkit, folder).environment | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    # The double takes the real one's version, or its winners would be stale.
    (folder / "torch_npu.dist-info").mkdir()
    (folder / "torch_npu.dist-info/METADATA").write_text(f"Name: torch_npu\nVersion: {version('torch_npu')}\n")
    environment["PYTHONPATH"] = f"{folder}:{environment['PYTHONPATH']}"

    def run(shapes):
        command = [sys.executable, "-c", TUNE, shapes, db := shapes.with_suffix(".db")]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return db

    return run


@pytest.fixture(scope="module")
def table(folders, tune, tmp_path_factory):
    """One for all the models."""
    listings = [
        each
        for name, scenario in SCENARIOS.items()
        for each in scenario.listings(folders[name], [*scenario.decode_sizes, *scenario.prefill_sizes])
    ]
    with (path := tmp_path_factory.mktemp("table") / "shapes.csv").open("w") as file:
        ascmm.shapes.write_shapes([each.shape for each in listings if not each.skipped], file)
    return tune(path)


@pytest.fixture(scope="module")
def compared(folders, table):
    """A scenario's outcomes without the plug-in and with it. The two engines run side by side, once."""
    futures = {}

    def outcomes(name):
        if name not in futures:
            futures[name] = [SCENARIOS[name].start(folders[name], **given) for given in ({}, {"ASCMM_DB": table})]
        return [each.result() for each in futures[name]]

    return outcomes


@pytest.mark.parametrize("name", SCENARIOS)
def test_greedy_tokens_are_the_same_with_the_plugin(name, compared):
    plain, served = compared(name)

    assert plain.tokens_after_overwrite != plain.tokens[-1]
    assert (served.tokens, served.tokens_after_overwrite) == (plain.tokens, plain.tokens_after_overwrite)
    assert all(rank.launches for rank in served.ranks), served.ranks
    assert not any(rank.launches or rank.log for rank in plain.ranks)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_list_is_what_the_engine_asks_for(name, folders, compared):
    scenario, (plain, served) = SCENARIOS[name], compared(name)
    listings = scenario.listings(folders[name], scenario.decode_sizes)
    launches = {launch for rank in served.ranks for launch in rank.launches}

    assert {each.shape.problem for each in listings if not each.skipped} <= {each.problem for each in launches}
    assert {each for each in launches if each.is_captured and each.source != "exact"} == set()
    fused = {each.shape.name: each.shape.problem for each in listings if each.skipped}.values()
    for rank, plain_rank in zip(served.ranks, plain.ranks, strict=True):
        assert bool(plain_rank.vendors_in_graphs) == ("enforce_eager" not in scenario.options)
        assert rank.vendors_in_graphs == set()
        assert rank.fused_bytes == sorted(each.groups * each.n * each.k for each in fused)


@pytest.mark.parametrize(("name", "weight_dtype"), [("mla w8a8", "int8"), ("mla w4a8 filled later", "int4")])
def test_both_matmuls_of_quantised_experts_have_exact_winners_in_the_graphs(name, weight_dtype, compared):
    [rank] = compared(name)[1].ranks

    experts = [each for each in rank.launches if each.is_captured and each.problem.groups > 1]

    found = {(each.problem.weight_dtype, each.problem.epilogue, each.source) for each in experts}
    assert found == {(weight_dtype, "swiglu_quant", "exact"), (weight_dtype, "none", "exact")}


@pytest.mark.parametrize("drafts", [0, 2])
def test_the_default_list_has_the_graphs_of_a_default_server(drafts, tmp_path):
    scenario = Scenario(DENSE | {"max_position_embeddings": 4096}, drafts=drafts)
    graphs, largest_step = scenario.default_steps(folder := scenario.write(tmp_path / "model"))

    listed = sorted(each.shape.problem.m for each in scenario.listings(folder, []) if each.shape.name == "tp1.qkv")

    assert (listed[: len(graphs)], listed[-1]) == (graphs, largest_step)


def test_the_log_describes_the_model(compared, table):
    [rank] = compared("mla w8a8")[1].ranks

    assert rank.log[0] == (
        f"INFO ascmm runs 100% of this model's matmul calls and 100% of its weight bytes, from {table}. "
        "Bytes left to the server: none. Hooks kept for eager steps: linear, W8A8, experts, batched."
    )
    [later] = rank.log[1:]
    assert re.match(r"INFO ascmm after 10 steps: [1-9]\d+ eager calls ran its kernels", later)


def test_a_table_that_does_not_fit_is_a_warning_and_the_miss_log_mends_it(folders, table, tune, tmp_path):
    """No folder says that W8A8 weights will not be in NZ."""
    scenario, folder = Scenario(DENSE, W8A8, nz_mode=0), folders["dense w8a8 filled later"]
    misses = tmp_path / "misses.csv"
    unfit, listing = scenario.start(folder, ASCMM_DB=table), scenario.start(folder, ASCMM_MISSES=misses)

    [rank] = unfit.result().ranks
    assert "Bytes left to the server: not tuned 65%. Hooks kept for eager steps: linear" in rank.log[0]
    assert "W8A8" not in rank.log[0].partition("Hooks kept")[2]
    assert rank.log[1].startswith(f"WARNING {table} does not fit this model")
    assert not listing.result().ranks[0].launches

    served = scenario.start(folder, ASCMM_DB=tune(misses)).result()
    assert served.tokens == listing.result().tokens
    assert "runs 100% of this model's matmul calls" in served.ranks[0].log[0] and not served.ranks[0].vendors_in_graphs


def test_with_a_damaged_table_the_server_runs_as_before(folders, compared, tmp_path):
    (damaged := tmp_path / "damaged.db").write_bytes(b"SQLite format 3\0 and then nothing")

    outcome = SCENARIOS["mla bf16 eager"].start(folders["mla bf16 eager"], ASCMM_DB=damaged).result()

    [line] = outcome.ranks[0].log
    assert line.startswith("WARNING ascmm is off") and "damaged.db" in line
    assert outcome.tokens == compared("mla bf16 eager")[0].tokens


def test_no_engine_starts_beside_another_network():
    script = """
import psutil, types
psutil.net_if_stats = lambda: dict.fromkeys(["lo", "eth0"], types.SimpleNamespace(isup=True))
import tests.stack.engine
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert "an engine starts only where loopback is all the network" in result.stderr
