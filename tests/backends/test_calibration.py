"""`ascmm calibrate`, on trials that a made-up NPU timed with constants of its own, and noise."""

import json
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from click.testing import CliRunner

import ascmm
from ascmm import Problem
from ascmm.autotune.calibration import improve, settle
from ascmm.backends.sim import Simulation
from ascmm.commands.database import calibrate
from ascmm.hardware import SHIPPED_PROFILE, load_profile, make_target
from tests.autotune.fake import Fake, install

PLANTED = {"launch_us": 2.6, "load_bytes_per_cycle": 32}  # 2.5 times the shipped value, and a third
SHAPES = [(16, 64, 256), (32, 32, 4096), (64, 128, 2048), (16, 16, 8192), (100, 64, 1024), (16, 256, 512)]


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chip, planted = install(Fake(noise=0.03), monkeypatch.setattr, processes=False), replace(SHIPPED_PROFILE, **PLANTED)
    chip.true_us = cache(lambda *trial: Simulation(*trial).latency_us(planted) if trial[2].knobs else chip.vendor_us)
    return partial(ascmm.tune, families="mdl", trials=6, sampler="random")


def test_calibration_recovers_planted_constants(tune, tmp_path):
    tune(SHAPES, backend="npu")

    result = json.loads(CliRunner().invoke(calibrate, ["--out", "mine.json", "--json"]).stdout)
    profile = load_profile(tmp_path / "mine.json")
    assert result["error_after"] < 0.05 < 0.2 < result["error_before"]
    assert profile.launch_us == pytest.approx(PLANTED["launch_us"], rel=0.2)
    # With a cold L2 alone, `miss_slowdown` takes up a part of it.
    assert profile.load_bytes_per_cycle == pytest.approx(PLANTED["load_bytes_per_cycle"], rel=0.4)

    # A profile is part of the provenance, so results from another one are measured again.
    runs = (tune(SHAPES[:1], backend="sim", profile=each) for each in (SHIPPED_PROFILE, "mine.json", "mine.json"))
    assert [each.new_trials for each in runs] == [6, 6, 0]


@pytest.mark.parametrize(
    ("constant", "sizes"),
    [("conflict_pitch_bytes", (128, 256, 32768)), ("l1_write_bytes_per_cycle", (16, 256, 4096))],
)
def test_the_constants_that_a_released_profile_lacks_are_fitted_too(constant, sizes):
    planted = replace(SHIPPED_PROFILE, **{constant: getattr(SHIPPED_PROFILE, constant) / 8})
    configs = [{"family": "direct", "tile_m": 16, "tile_n": columns, "l0_stages": 1} for columns in (32, 64, 128, 256)]
    simulations = [Simulation(Problem(*sizes), make_target(cache="warm"), config) for config in configs]

    def errors(point):
        profile = replace(SHIPPED_PROFILE, **{constant: getattr(SHIPPED_PROFILE, constant) * np.exp(point[0])})
        return np.log([each.latency_us(profile) / each.latency_us(planted) for each in simulations])

    assert np.exp(settle(partial(improve, errors, weights=5), (0.0,))) == pytest.approx(1 / 8, rel=0.2)


def test_calibration_needs_measured_trials(tune, cli, tmp_path):
    tune(SHAPES[:1], backend="sim")
    result = cli("calibrate")
    assert result.returncode == 2 and "0 npu trials" in result.stderr
    assert not (tmp_path / "profile.json").exists()
