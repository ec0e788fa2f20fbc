"""`ascmm explain` and `ascmm.study`."""

import json
from dataclasses import replace

import numpy as np
import optuna
import pytest
from click.testing import CliRunner

import ascmm
from ascmm.commands.database import explain
from ascmm.problems import KernelProblem, Problem
from ascmm.records import VENDOR, Measurement, Trial
from ascmm.report.page import write_page
from ascmm.search_spaces import hand_rule
from tests.db.samples import NPU, PROBLEM, SIM, TOOLCHAIN, config, run, trial, winner
from tests.report.test_page import find, texts, visit

EXPERTS, RELU = Problem(16, 64, 64, "int8", "bf16", token_scale=True, groups=4), KernelProblem("relu", {"n": 8})


def sampled(config, *samples_us, **figures):
    timing = Measurement("ok", float(np.median(samples_us)), samples_us=samples_us, **figures)
    return replace(trial(16, target=NPU), config=config, measurement=timing)


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return run(
        tmp_path_factory.mktemp("explain") / "tuned.db",
        trial(2, 1.0, target=NPU, provenance=replace(TOOLCHAIN, cann="8.1")),
        trial(4, 1.0, target=NPU, provenance=replace(TOOLCHAIN, kernel="older")),
        trial(8, status="wrong", reason="3 outputs differ\x1b[2J", target=NPU),
        trial(8, 1.0, target=NPU),  # a pass that is no retry clears nothing
        trial(24, status="wrong", reason="70 outputs differ\x1b[2J", target=NPU),
        trial(32, 2.0, target=NPU),  # lucky, and timed again below
        sampled(config(16), 9.0, 10.0, 11.0, pipe_shares={"mte2": 0.9, "cube": 0.25}),
        sampled(config(32), 10.0, 11.0, 14.0),
        sampled(config(64), 12.0),
        sampled(VENDOR, 15.0, 15.0),
        sampled(hand_rule(PROBLEM, NPU)[1], 20.0),
        winner(16, 10.0, target=NPU, spread_us=1.0, vendor_us=15.0, baseline_us=20.0, bounding_pipe="mte2"),
        winner(64, 5.0),
        winner(32, 6.0, target=replace(SIM, cores=16)),
        trial(16, status="timeout", reason="hung", problem=EXPERTS),
        trial(16, 3.0, problem=RELU),
    )


def ask(db, arguments):
    return CliRunner().invoke(explain, [*arguments.split(), "--db", db], catch_exceptions=False).stdout


def test_the_json_gives_rivals_baselines_and_failures(db):
    why = json.loads(ask(db, "16 4096 4096 --json"))
    assert why["winner"].items() >= {"config": config(16), "latency_us": 10.0, "spread_us": 1.0, "samples": 3}.items()
    assert [rival["latency_us"] for rival in why["rivals"]] == [11.0, 12.0, 15.0]
    closest = {"config": config(32), "spread_us": 2.0, "samples": 3, "differs": {"tile_m": 32}}
    assert why["rivals"][0].items() >= closest.items() and why["rivals"][0]["margin"] == pytest.approx(0.1)
    baselines = [(each["name"], each["margin"], each["samples"]) for each in why["baselines"]]
    assert baselines == [("the vendor's op", 0.5, 2), ("the hand rule", 1.0, 1)]
    assert [(each["status"], each["configs"]) for each in why["failures"]] == [("wrong", 2)]
    assert (why["tried"], why["simulated"], why["bounding_pipe"]) == (7, False, "mte2")


def test_the_text_says_the_same(db):
    text = " ".join(ask(db, "16 4096 4096").split())
    assert "The fastest of 7 configs. The next, direct 32x256x64, takes 10.0% longer." in text
    assert "rival 11.00 +10.0% 2.00 3 tile_m=32" in text and "Busy: mte2 90%, cube 25%" in text
    assert "70 outputs differ [2J" in text and "simulated" not in text


@pytest.mark.parametrize("options, latency_us", [("--backend sim", 5.0), ("--cores 16", 6.0)])
def test_options_choose_the_target(db, options, latency_us):
    why = json.loads(ask(db, f"16 4096 4096 {options} --json"))
    assert (why["winner"]["latency_us"], why["rivals"], why["simulated"]) == (latency_us, [], True)


def test_a_shape_without_a_winner_has_its_failures(db):
    options = "16 64 64 --dtype int8 --out-dtype bf16 --token-scale --groups 4"
    assert "No winner: 1 of 1 configs failed" in ask(db, options) and "hung" in ask(db, options)
    assert json.loads(ask(db, f"{options} --json"))["winner"] is None


def test_a_shape_that_is_not_held_is_refused_with_those_of_its_sizes(db, cli):
    result = cli("explain", 16, 64, 64, "--dtype", "bf16", "--db", db)
    assert result.returncode == 2 and f"It holds:\n  {EXPERTS} on {SIM}" in result.stderr


@pytest.mark.parametrize("sizes", ["16x4096x4096", "16 x 4096 X 4096", "16×4096×4096", "16*4096*4096"])
def test_sizes_may_be_written_as_a_report_prints_them(db, sizes):
    assert ask(db, sizes) == ask(db, "16 4096 4096")


@pytest.mark.parametrize("arguments", ["16x4096", "16x0x4096", "16xax4096", "", "1 2 3 --kernel relu"])
def test_other_sizes_are_refused(db, arguments):
    assert CliRunner().invoke(explain, [*arguments.split(), "--db", db]).exit_code == 2


def test_problems_of_the_same_sizes_are_named_with_the_options_that_choose_them(tmp_path):
    problems = Problem(16, 64, 64, "bf16", layout="nz"), EXPERTS
    db = run(tmp_path / "tuned.db", *(winner(16, 5.0, problem=each) for each in problems))
    with pytest.raises(ascmm.InputError, match="holds 2 problems of 16x64x64") as error:
        ask(db, "16x64x64")
    for options, problem in zip(str(error.value).splitlines()[1:], problems, strict=True):
        assert ask(db, f"16x64x64 {options}").startswith(f"{problem}\n")
    assert ask(db, "16x64x64 --dtype int8").startswith(f"{EXPERTS}\n")


def test_a_users_kernel_has_its_rivals_pipes_and_failures_for_each_key(tmp_path, browser):
    small, large = (KernelProblem("jit:norm", {"rows": rows}, {"x": "fp16"}) for rows in (8, 64))
    best = winner(16, 5.0, problem=small, family="jit:norm", bounding_pipe="vector")
    results = [(small, 16, Measurement("ok", 5.0, pipe_shares={"vector": 0.8})), (small, 32, Measurement("ok", 6.0))]
    results += [(problem, 64, Measurement("wrong", reason="a race on UB")) for problem in (small, large)]
    trials = (Trial(problem, SIM, config(tile, "jit:norm"), TOOLCHAIN, result) for problem, tile, result in results)
    db = run(tmp_path / "tuned.db", *trials, best, trial(16, 3.0, problem=RELU))

    won, lost = json.loads(ask(db, "--kernel norm --json"))["results"]
    assert (won["rivals"][0]["differs"], won["pipe_shares"], lost["winner"]) == ({"tile_m": 32}, {"vector": 0.8}, None)
    assert [each["failures"][0]["reason"] for each in (won, lost)] == ["a race on UB"] * 2
    with pytest.raises(ascmm.InputError, match=r"no result for the kernel nrom. It holds:\n  norm on"):
        ask(db, "--kernel nrom")

    write_page(db, tmp_path / "report.html")
    visit(browser, tmp_path / "report.html")
    find(browser, "#why td button").click()
    for shown in ask(db, "--kernel norm"), texts(browser, "dialog")[0]:
        assert all(words in shown for words in ("rival", "+20.0%", "Bound by vector", "80%", "a race on UB"))


def test_bare_sizes_find_the_only_problem_and_not_its_hand_rules_stand_in(tmp_path):
    db = tmp_path / "tuned.db"
    (tuned,) = ascmm.tune([(16, 64, 64)], db, dtype="bf16", backend="sim", trials=3, jobs=1).results
    found = json.loads(ask(db, "16 64 64 --json"))
    assert (found["dtype"], found["winner"]["latency_us"]) == ("bf16", tuned.winner.latency_us)
    assert ascmm.study(db, 16, 64, 64).best_value == tuned.winner.latency_us


def test_a_study_holds_a_trial_a_config(db):
    study = ascmm.study(db, 16, 4096, 4096, dtype=np.float16)
    assert (study.best_params, study.best_value, len(study.trials)) == (config(16), 10.0, 7)
    failed = study.get_trials(states=[optuna.trial.TrialState.FAIL])
    assert [each.params["tile_m"] for each in failed] == [8, 24]
    assert ascmm.study(db, RELU).best_value == 3.0
    with pytest.raises(ascmm.InputError, match="no trial"):
        ascmm.study(db, 16, 4096, 4096, backend="sim")


def test_optuna_finds_the_knob_that_matters(tmp_path):
    grid = [(tile_m, tile_n) for tile_m in range(16, 129, 16) for tile_n in range(16, 129, 16)]
    trials = [replace(trial(0, m + n / 1000), config=ascmm.Config(config(m), tile_n=n)) for m, n in grid]
    study = ascmm.study(
        run(tmp_path / "tuned.db", *trials, sampled(VENDOR, 1.0)), PROBLEM, backend="sim", family="direct"
    )
    importances = optuna.importance.get_param_importances(
        study, evaluator=optuna.importance.PedAnovaImportanceEvaluator()
    )
    assert max(importances, key=importances.get) == "tile_m"
