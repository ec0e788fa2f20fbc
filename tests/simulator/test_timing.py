"""Simulated times: their relations, which hold on hardware too, and not their values."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ascmm import Problem
from ascmm.backends.sim import Simulation
from ascmm.cli import load_command
from ascmm.hardware import CHIPS, SHIPPED_PROFILE, make_target
from ascmm.operations import roofline_us
from ascmm.operations.matmul import compute_us
from ascmm.search_spaces import estimate_us, family
from ascmm.simulator.timing import trace
from tests.kernels.strategies import TARGET, legal_configs

LAYER = Problem(1024, 3072, 4096)
BASE = {"base_m": 128, "base_n": 256, "base_k": 64}
TILE = {"family": "direct", "tile_m": 128, "tile_n": 256, "tile_k": 256, "base_k": 64}
PROBLEMS = st.builds(Problem, st.integers(1, 700), st.integers(1, 2000), st.integers(1, 3000))
FAMILIES = st.sampled_from(["direct", "norm", "mdl"])


def latency_us(problem, target=TARGET, **config):
    return Simulation(problem, target, {"family": "direct", **config}).latency_us(SHIPPED_PROFILE)


def test_mdl_is_clearly_faster_than_norm():
    assert latency_us(LAYER, family="norm", **BASE) > 1.05 * latency_us(LAYER, family="mdl", **BASE)


@pytest.mark.parametrize("knob", ["l1_stages", "l0_stages"])
def test_a_second_stage_is_clearly_faster(knob):
    assert latency_us(LAYER, **TILE, **{knob: 1}) > 1.2 * latency_us(LAYER, **TILE)


@pytest.mark.parametrize(
    ("problem", "config", "knob", "worse", "better"),
    [
        (Problem(4096, 4096, 256), {"tile_m": 128, "tile_n": 128, "unit_flag": 0}, "l0c_stages", 1, 2),
        (Problem(4096, 4096, 512), TILE, "unit_flag", 0, 1),
        (Problem(16, 64, 65024), {"tile_n": 64}, "split_k", 1, 16),
        (Problem(64, 16384, 1024), {"tile_n": 16}, "keep_x", 0, 1),
        (LAYER, {"tile_m": 128, "tile_n": 128}, "stagger", 0, 1),
        (Problem(4096, 28672, 8192), {}, "swizzle", 1, 16),
    ],
)
def test_each_knob_helps_where_it_is_meant_to(problem, config, knob, worse, better):
    assert latency_us(problem, **config, **{knob: worse}) > 1.03 * latency_us(problem, **config, **{knob: better})


def test_a_warm_l2_helps_only_a_weight_that_it_can_hold():
    def gain(problem):
        return latency_us(problem) / latency_us(problem, replace(TARGET, cache="warm"))

    assert gain(Problem(16, 4096, 4096)) > 1.3
    assert gain(Problem(16, 32768, 16384)) == 1


@pytest.mark.parametrize("soc", [soc for soc, chip in CHIPS.items() if not chip.design.needs_pyasc_dev])
def test_no_chip_beats_its_roofline(soc):
    target = make_target(soc=soc)
    for problem in (LAYER, Problem(1, 14336, 4096)):
        assert 1 < latency_us(problem, target, family="mdl") / roofline_us(problem, target) < 2


@settings(max_examples=25)
@given(problem=PROBLEMS, name=FAMILIES, data=st.data())
def test_sharing_repeated_streams_changes_no_time(problem, name, data):
    config = data.draw(legal_configs(problem, name))
    assume(config)
    shared = Simulation(problem, TARGET, config).measurement(SHIPPED_PROFILE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace.Recorder, "section", lambda recorder, body, *arguments: body(recorder, *arguments))
        patch.setattr(trace, "LEAF_LENGTH", 10**9)
        plain = Simulation(problem, TARGET, config).measurement(SHIPPED_PROFILE)
    assert shared.latency_us == pytest.approx(plain.latency_us, rel=1e-3)
    assert shared.latency_us > compute_us(problem, TARGET)
    assert all(0 <= share < 1 for share in shared.pipe_shares.values())


@settings(max_examples=25)
@given(problem=PROBLEMS, name=FAMILIES)
def test_the_closed_form_estimate_follows_the_simulator(problem, name):
    simulation = Simulation(problem, TARGET, {"family": name})
    estimate = estimate_us(problem, TARGET, family(name).schedule(problem, TARGET, simulation.config.knobs))
    assert estimate == pytest.approx(simulation.latency_us(SHIPPED_PROFILE), rel=0.4)


def measure(*arguments):
    return CliRunner().invoke(load_command("measure"), list(map(str, arguments)), catch_exceptions=False)


def test_measure_explains_a_time_and_writes_its_timeline(tmp_path):
    result = json.loads(measure(16, 4096, 4096, "--trace", tmp_path / "trace.json", "--json").stdout)
    assert (result["status"], result["bounding_pipe"], result["simulated"]) == ("ok", "mte2", True)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (track,) = (event["tid"] for event in events if event.get("args", {}).get("name") == "mte2")
    spans = [event for event in events if event["ph"] == "X"]
    loading_us = sum(event["dur"] for event in spans if event["tid"] == track)
    assert loading_us == pytest.approx(result["pipe_shares"]["mte2"] * result["latency_us"])
    assert max(event["ts"] + event["dur"] for event in spans) == pytest.approx(result["latency_us"], rel=0.02)

    text = measure(2048, 2560, 4096, "--config", json.dumps(TILE)).stdout
    assert "simulated" in text and "bounds the time" in text


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--config", '{"family": "direct", "tile_m": 24}'], 1, "multiples of 16"),
        (["--config", '{"family": "direct", "tile": 16}'], 1, "no knob 'tile'"),
        (["--dtype", "fp8"], 1, "fp8 is not supported"),
        (["--config", "{family: direct}"], 2, "not JSON"),
        (["--soc", "910Z"], 2, "unknown chip"),
        (["--cores", "21"], 2, "has 20 cube cores"),
        (["--profile", "missing.json"], 2, "missing.json"),
    ],
)
def test_measure_says_why_not(cli, arguments, code, message):
    result = cli("measure", 64, 64, 64, *arguments)
    assert result.returncode == code
    assert message in result.stdout + result.stderr and "Traceback" not in result.stderr
