"""`ascmm-tune` on a stand-in host, end to end; and on a real one."""

import json
import os
import time
from pathlib import Path
from unittest import mock

import pytest

import ascmm
from ascmm import Problem
from ascmm.backends.sim import SimBackend
from ascmm.hardware import make_target
from tests.db.samples import stored_trials
from tests.standin import HERE

TRAPS = {240: ("hang", "timeout"), 192: ("segfault", "crashed"), 144: ("wrong", "wrong")}  # by N


@pytest.fixture
def tune(cli, tmp_path):
    """Gives the JSON result, the log, and every stored trial."""

    def run(shapes, *arguments, env=None):
        (tmp_path / "shapes.yaml").write_text(json.dumps(shapes))
        result = cli("tune", "--shapes", "shapes.yaml", "--json", *arguments, env=env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), result.stderr, stored_trials(tmp_path / "tuned.db")

    return run


def narrow_space(folder, widths):
    fixed = {"tile_m": 16, "tile_k": 128, "base_k": 64, "l1_stages": 2, "l0c_stages": 1, "unit_flag": 0, "keep_x": 0}
    knobs = {name: [value] for name, value in fixed.items()} | {"tile_n": list(widths), "bypass_l2": [0]}
    (folder / "space.yaml").write_text(json.dumps({"direct": knobs}))
    return "--families", "direct", "--space", "space.yaml", "--sampler", "exhaustive"


def test_a_run_outlives_a_segfault_a_hang_and_a_fast_liar(host, tmp_path, monkeypatch):
    """Each shape has one config to try, and a profile of its own, since each restart of the worker imports torch."""
    machine = host(faults=[{"kind": kind, "tile_n": 48, "n": n} for n, (kind, _) in TRAPS.items()], noise=0.01)
    narrow_space(tmp_path, [48])
    options = {"families": "direct,vendor", "space": tmp_path / "space.yaml", "sampler": "exhaustive"}

    def clock(real=time.monotonic):
        """It jumps past the timeout once the kernel that hangs is launched."""
        calls = machine.log.read_text().splitlines() if machine.log.exists() else []
        return real() + 1000 * any('"n": 240' in call and '"tile_n": 48' in call for call in calls)

    monkeypatch.setattr("time.monotonic", clock)
    monkeypatch.setattr("ascmm.autotune.batches.MOST_BATCH_BYTES", 0)
    monkeypatch.syspath_prepend(HERE / "site")
    with mock.patch.dict(os.environ, machine.environment):
        outcome = ascmm.tune([(16, n, 128) for n in [*TRAPS, 96]], tmp_path / "tuned.db", backend="npu", **options)

    trials = stored_trials(tmp_path / "tuned.db")
    failures = [(each.problem.n, each.measurement.status) for each in trials if each.measurement.status != "ok"]
    assert sorted(failures) == sorted((n, status) for n, (_, status) in TRAPS.items())
    winners = {each.winner.problem.n: each.winner.config.family for each in outcome.results}
    assert winners == dict.fromkeys(TRAPS, "vendor") | {96: "direct"}
    assert not any(Path(f"/proc/{pid}").exists() for pid in {call["pid"] for call in machine.calls()})


def test_a_broken_device_is_given_up_and_the_vendor_wins_where_it_is_fastest(tune, host, tmp_path):
    machine = host(faults=[{"kind": "exception", "device": 0}], vendor_us=0.5)

    report, log, trials = tune([[16, 64, 64]], "--devices", "0,1", "--trials", "4", env=machine.environment)

    assert "Using the npu back end" in log and "Giving up device 0" in log
    assert {trial.measurement.status for trial in trials} == {"ok"}
    assert {trial.provenance.cann for trial in trials} == {"8.5.0"}
    assert report["results"][0]["config"] == {"family": "vendor"}
    assert ascmm.load(tmp_path / "tuned.db").lookup(16, 64, 64).config == {"family": "vendor"}


def test_camodel_runs_only_the_embedded_simulators_best(tune, host, tmp_path):
    machine, widths = host(backend="camodel"), range(16, 161, 16)
    space = narrow_space(tmp_path, widths)[:4]

    report, _, trials = tune([[16, 320, 128]], "--backend", "camodel", *space, env=machine.environment)

    assert {trial.target.backend for trial in trials} == {report["backend"]} == {"camodel"}
    ran = [call["tile_n"] for call in machine.calls() if call.get("kernel") == "ascmm_direct"]
    configs = [ascmm.Config(report["results"][0]["config"], tile_n=width, blocks=-(-320 // width)) for width in widths]
    estimates = SimBackend().measure(Problem(16, 320, 128), make_target(), configs)
    ranking = sorted(widths, key=lambda width: estimates[widths.index(width)].latency_us)
    assert 1 <= len(ran) <= 4 and set(ran) == set(ranking[: len(ran)])


@pytest.mark.device
def test_doctor_passes_on_this_host(cli):
    result = cli("doctor", "--backend", "npu")

    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.device
def test_a_tuned_shape_is_no_slower_than_the_hand_rule_and_no_faster_than_physics(tune):
    report, _, trials = tune([[16, 1024, 1024]], "--backend", "npu", "--trials", "8")

    (result,) = report["results"]
    assert {trial.measurement.status for trial in trials} == {"ok"}
    assert result["roofline_us"] < result["latency_us"] < 1.05 * result["baseline_us"]
