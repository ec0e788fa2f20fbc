"""`ascmm-tune` on a stand-in host, end to end; and on a real one."""

import json
from pathlib import Path

import pytest

import ascmm
from ascmm import Problem
from ascmm.backends.sim import SimBackend
from ascmm.db.store import Store
from ascmm.hardware import make_target

TRAPS = {48: ("segfault", "crashed"), 80: ("hang", "timeout"), 112: ("wrong", "wrong")}  # by tile_n


@pytest.fixture
def tune(cli, tmp_path):
    """Gives the JSON result, the log, and every stored trial."""

    def run(shapes, *arguments, env=None):
        (tmp_path / "shapes.yaml").write_text(json.dumps(shapes))
        result = cli("tune", "--shapes", "shapes.yaml", "--json", *arguments, env=env)
        assert result.returncode == 0, result.stderr
        with Store(tmp_path / "tuned.db", read_only=True) as store:
            return json.loads(result.stdout), result.stderr, list(store.all_trials())

    return run


def narrow_space(folder, widths):
    fixed = {"tile_m": 16, "tile_k": 128, "base_k": 64, "l1_stages": 2, "l0c_stages": 1, "keep_x": 0}
    knobs = {name: [value] for name, value in fixed.items()} | {"tile_n": list(widths)}
    (folder / "space.yaml").write_text(json.dumps({"direct": knobs}))
    return "--families", "direct", "--space", "space.yaml", "--sampler", "exhaustive"


def test_a_run_outlives_a_segfault_a_hang_and_a_fast_liar(tune, host, tmp_path):
    faults = [{"kind": kind, "tile_n": width, "n": 320} for width, (kind, _) in TRAPS.items()]
    machine = host(faults=faults, noise=0.01, jitter_us=50)
    space = narrow_space(tmp_path, [32, 64, *TRAPS])
    options = "--backend", "npu", "--devices", "0,1", "--trial-timeout", "8s", *space
    shapes = [[16, 320, 128], [16, 256, 128]]

    report, _, trials = tune(shapes, *options, env=machine.environment)

    failures = {
        (trial.problem.n, trial.config.get("tile_n"), trial.measurement.status)
        for trial in trials
        if trial.measurement.status != "ok"
    }
    assert failures == {(320, width, status) for width, (_, status) in TRAPS.items()}
    assert report["backend"] == "npu" and len(report["results"]) == 2
    assert next(each for each in report["results"] if each["n"] == 320)["config"]["tile_n"] not in TRAPS
    launches = [call for call in machine.calls() if call["call"] == "rtKernelLaunch"]
    assert {call["device"] for call in launches} == {0, 1}
    assert not any(Path(f"/proc/{pid}").exists() for pid in {call["pid"] for call in launches})

    # A second run, with one more config to try, does not walk into the same traps.
    machine.log.unlink()
    narrow_space(tmp_path, [16, 32, 64, *TRAPS])
    tune(shapes[:1], *options, "--devices", "0", env=machine.environment)
    widths = {call.get("tile_n") for call in machine.calls()}
    assert 16 in widths and widths.isdisjoint(TRAPS)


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
