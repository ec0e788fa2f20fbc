"""`ascmm calibrate`, on trials that the stand-in NPU timed with constants of its own, and noise."""

import json
from dataclasses import replace

import pytest

from ascmm.hardware import SHIPPED_PROFILE, load_profile
from tests.standin import Host

PLANTED = replace(SHIPPED_PROFILE, launch_us=2.5 * SHIPPED_PROFILE.launch_us, conflict_pitch_bytes=16384)
SHAPES = "[[16, 64, 256], [32, 32, 4096], [64, 128, 2048], [16, 16, 8192], [100, 64, 1024], [16, 256, 512]]"


def test_calibration_recovers_planted_constants(cli, tmp_path, toolkit):
    (tmp_path / "shapes.yaml").write_text(SHAPES)
    host = Host(
        toolkit,
        tmp_path,
        noise=0.03,
        profile={"launch_us": PLANTED.launch_us, "conflict_pitch_bytes": PLANTED.conflict_pitch_bytes},
    )
    tune = "tune", "--shapes", "shapes.yaml", "--families", "mdl", "--trials", "6", "--sampler", "random"
    cli(*tune, "--backend", "npu", env=host.environment, check=True)

    result = json.loads(cli("calibrate", "--out", "mine.json", "--json", check=True).stdout)
    profile = load_profile(tmp_path / "mine.json")
    assert result["error_after"] < 0.05 < 0.2 < result["error_before"]
    assert profile.launch_us == pytest.approx(PLANTED.launch_us, rel=0.2)
    assert profile.conflict_pitch_bytes == pytest.approx(PLANTED.conflict_pitch_bytes, rel=0.2)

    # A profile is part of the provenance, so results from another one are measured again.
    def new_trials(*options):
        output = cli(*tune, "--backend", "sim", "--jobs", "1", "--json", *options, check=True).stdout
        return sum(each["new_trials"] for each in json.loads(output)["results"])

    assert [bool(new_trials(*options)) for options in ([], ["--profile", "mine.json"], ["--profile", "mine.json"])] == [
        True,
        True,
        False,
    ]


def test_calibration_needs_measured_trials(cli, tmp_path):
    (tmp_path / "shapes.yaml").write_text("[[16, 64, 256]]")
    cli("tune", "--shapes", "shapes.yaml", "--backend", "sim", check=True)
    result = cli("calibrate")
    assert result.returncode == 2 and "0 npu trials" in result.stderr
    assert not (tmp_path / "profile.json").exists()
