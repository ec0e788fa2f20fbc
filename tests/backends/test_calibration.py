"""`ascmm calibrate`, on trials that the stand-in NPU timed with constants of its own, and noise."""

import json
from dataclasses import replace

import pytest

from ascmm import Problem
from ascmm.autotune.calibration import FittedModel, Observation, fit
from ascmm.backends.sim import Simulation
from ascmm.hardware import SHIPPED_PROFILE, load_profile, make_target
from tests.standin import Host

PLANTED = {"launch_us": 2.6, "load_bytes_per_cycle": 32}  # 2.5 times the shipped value, and a third
SHAPES = "[[16, 64, 256], [32, 32, 4096], [64, 128, 2048], [16, 16, 8192], [100, 64, 1024], [16, 256, 512]]"


def test_calibration_recovers_planted_constants(cli, tmp_path, toolkit):
    (tmp_path / "shapes.yaml").write_text(SHAPES)
    host = Host(toolkit, tmp_path, noise=0.03, profile=PLANTED)
    tune = "tune", "--shapes", "shapes.yaml", "--families", "mdl", "--trials", "6", "--sampler", "random"
    cli(*tune, "--backend", "npu", env=host.environment, check=True)

    result = json.loads(cli("calibrate", "--out", "mine.json", "--json", check=True).stdout)
    profile = load_profile(tmp_path / "mine.json")
    assert result["error_after"] < 0.05 < 0.2 < result["error_before"]
    assert profile.launch_us == pytest.approx(PLANTED["launch_us"], rel=0.2)
    # With a cold L2 alone, `miss_slowdown` takes up a part of it.
    assert profile.load_bytes_per_cycle == pytest.approx(PLANTED["load_bytes_per_cycle"], rel=0.4)

    # A profile is part of the provenance, so results from another one are measured again.
    def new_trials(*options):
        output = cli(*tune, "--backend", "sim", "--jobs", "1", "--json", *options, check=True).stdout
        return sum(each["new_trials"] for each in json.loads(output)["results"])

    assert [bool(new_trials(*options)) for options in ([], ["--profile", "mine.json"], ["--profile", "mine.json"])] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("constant", "sizes"),
    [("conflict_pitch_bytes", (128, 256, 32768)), ("l1_write_bytes_per_cycle", (16, 256, 4096))],
)
def test_the_constants_that_a_released_profile_lacks_are_fitted_too(constant, sizes):
    planted = replace(SHIPPED_PROFILE, **{constant: getattr(SHIPPED_PROFILE, constant) / 8})
    configs = [{"family": "direct", "tile_m": 16, "tile_n": columns, "l0_stages": 1} for columns in (32, 64, 128, 256)]
    simulations = [Simulation(Problem(*sizes), make_target(cache="warm"), config) for config in configs]
    observations = [Observation([each], each.latency_us(planted), weight=25) for each in simulations]

    fitted = fit(observations, FittedModel(SHIPPED_PROFILE), names=[constant]).profile

    assert getattr(fitted, constant) == pytest.approx(getattr(planted, constant), rel=0.2)


def test_calibration_needs_measured_trials(cli, tmp_path):
    (tmp_path / "shapes.yaml").write_text("[[16, 64, 256]]")
    cli("tune", "--shapes", "shapes.yaml", "--backend", "sim", check=True)
    result = cli("calibrate")
    assert result.returncode == 2 and "0 npu trials" in result.stderr
    assert not (tmp_path / "profile.json").exists()
