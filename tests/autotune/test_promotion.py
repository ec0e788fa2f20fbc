import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import ascmm
from ascmm.autotune.promotion import FINAL_SAMPLES, is_tied, pick_winner, spread_us
from ascmm.autotune.regressions import SlowdownTest, check_winners
from ascmm.autotune.workers import WorkerOptions
from ascmm.commands.check import check
from ascmm.commands.database import report
from ascmm.db.reader import read_findings, read_winners
from ascmm.hardware import make_target
from ascmm.problems import Problem
from ascmm.records import Config, Measurement, Provenance, Winner
from ascmm.search_spaces import default_config, hand_rule
from tests.autotune.fake import Fake
from tests.autotune.test_tuning import NARROW, SHAPE, tuned

OLD, NEW = Config(family="old"), Config(family="new")
NPU = make_target("npu")


def timing(samples_us):
    return Measurement("ok", float(np.median(samples_us)), samples_us=tuple(samples_us))


def promotions(speed_up, drift=0.0):
    """In how many of 100 finals with 3% noise the challenger takes the title."""
    random, clock = np.random.default_rng(0), 1 + drift * np.linspace(0, 1, FINAL_SAMPLES)

    def sampled(time_us):
        return timing(time_us * clock * random.lognormal(0, 0.03, FINAL_SAMPLES))

    return sum(pick_winner({OLD: sampled(speed_up), NEW: sampled(1)}, [OLD]) == NEW for _ in range(100))


@pytest.mark.parametrize("drift", [0, 0.5])
def test_noise_is_not_promoted_and_a_real_gain_is(drift):
    assert promotions(1.0, drift) <= 5
    assert promotions(1.05, drift) >= 95


def test_a_lead_needs_both_the_margin_and_the_test():
    steady = timing([100.0] * 40)
    assert pick_winner({OLD: steady, NEW: timing([99.0] * 40)}, [OLD]) == OLD
    assert pick_winner({OLD: steady, NEW: timing([60.0, 150.0] * 20)}, [OLD]) == OLD
    assert pick_winner({OLD: steady, NEW: timing([95.0] * 38 + [900.0] * 2)}, [OLD]) == NEW


def test_without_noise_any_lead_counts_and_an_equal_time_is_a_tie():
    timings = {NEW: Measurement("ok", 100.0), OLD: Measurement("ok", 100.0)}
    assert (pick_winner(timings, [OLD]), is_tied(OLD, timings)) == (OLD, True)
    timings[NEW] = Measurement("ok", 99.9)
    assert (pick_winner(timings, [OLD]), is_tied(NEW, timings)) == (NEW, False)


def test_retunes_among_equal_configs_keep_the_incumbent_and_report_a_tie(fake, db):
    fake.noise, fake.times_us = 0.03, [({"family": "direct"}, 10.0)]
    winners = []
    for fake.seed in range(1, 6):
        winners.append(tuned(db, NARROW, backend="npu", sampler="random", trials=8 * fake.seed).winner)
    assert len({winner.config for winner in winners}) == 1
    assert all(winner.tied and 0.2 < winner.spread_us < 0.7 for winner in winners)


def test_a_clock_that_speeds_up_does_not_unseat_the_baseline(fake, db):
    _, baseline = hand_rule(Problem(*SHAPE), NPU)
    fake.drift, fake.times_us = -0.002, [(baseline, 10.0), ({"family": "direct"}, 10.5)]
    winner = tuned(db, backend="npu").winner
    assert (winner.config, winner.latency_us) == (baseline, winner.baseline_us)


def test_check_passes_noise_over_500_shapes_and_flags_every_slowdown():
    problem, fake = Problem(*SHAPE), Fake(noise=0.03, times_us=[({}, 100.0)])
    config, device = default_config(problem, NPU), fake.open("npu", NPU.soc)
    winners = [
        Winner(problem, NPU, config, Provenance(), each.latency_us, spread_us(each.samples_us))
        for each in device.measure(problem, NPU, [config] * 500, samples=FINAL_SAMPLES)
    ]
    assert {SlowdownTest(500).retime(winner, device).status for winner in winners} == {"ok"}
    fake.slowdown = 1.1
    assert {SlowdownTest(500).retime(winner, device).status for winner in winners} == {"slower"}
    assert SlowdownTest(500).compare(replace(winners[0], spread_us=50), 110, 50).status == "ok"


def run_check(*arguments):
    return CliRunner().invoke(check, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("backend", ["sim", "npu"])
def test_check_exits_3_for_a_slower_or_wrong_winner_and_writes_nothing(fake, db, backend):
    fake.noise = 0.03
    tuned(db, backend=backend, trials=4)
    content = db.read_bytes()
    assert run_check("--db", db).exit_code == 0
    fake.slowdown = 1.1
    slower = run_check("--db", db)
    assert (slower.exit_code, slower.stdout[:20]) == (3, "slower: 256x2048x409")
    assert run_check("--db", db, "--tolerance", 20).exit_code == 0
    fake.slowdown, fake.lie = 1, {}
    wrong = run_check("--db", db, "--json")
    assert (wrong.exit_code, '"status": "wrong"' in wrong.stdout) == (3, True)
    assert db.read_bytes() == content


def test_reopening_withdraws_a_wrong_winner_and_the_next_tune_replaces_it(fake, db):
    fake.lie = tuned(db, trials=4).winner.config
    assert [finding.status for finding in check_winners(db, WorkerOptions(), reopen=True)] == ["wrong"]
    assert read_winners(db) == []
    assert tuned(db, trials=4).winner.config != fake.lie


def test_reopening_a_slower_winner_gives_its_rivals_another_final(fake, db):
    old = tuned(db, backend="npu", trials=6).winner
    fake.times_us = [(old.config, 2 * old.latency_us)]
    assert [finding.status for finding in check_winners(db, WorkerOptions(), reopen=True)] == ["slower"]
    assert tuned(db, backend="npu", trials=6).winner.config != old.config


def test_a_winner_that_fell_behind_the_vendors_op_loses_its_evidence_until_the_next_tune(fake, db):
    old = tuned(db, backend="npu", trials=3).winner
    for time_us, is_served in ((old.vendor_us / 2, True), (old.vendor_us * 2, False)):
        fake.times_us = [(old.config, time_us)]
        check_winners(db, WorkerOptions(), reopen=True)
        assert (ascmm.load(db).choose(old.problem).gain_us > 0) == is_served
    fake.times_us = []
    assert tuned(db, backend="npu", trials=3).winner.vendor_us


def test_the_snapshot_of_a_check_says_what_failed(fake, db, tmp_path):
    fake.lie = tuned(db, trials=3).winner.config
    assert run_check("--db", db, "--snapshot", tmp_path / "winners.db").exit_code == 3
    assert {each.config for each in read_findings(tmp_path / "winners.db").failures} == {fake.lie}


@pytest.mark.parametrize("backend", ["sim", "npu"])
def test_the_report_shows_a_slower_winner_until_the_next_tune(fake, db, tmp_path, backend):
    def reported(*options):
        return CliRunner().invoke(report, ["--db", str(db), *options], catch_exceptions=False).stdout

    old = tuned(db, backend=backend, trials=3).winner
    assert "slower" not in reported()
    fake.slowdown = 1.5
    assert run_check("--db", db, "--reopen").exit_code == 3
    assert "1 slower than shown" in reported()
    (result,) = json.loads(reported("--json", "--html", str(tmp_path / "report.html")))["results"]
    assert (result["latency_us"], result["slower_us"]) == pytest.approx((old.latency_us, 1.5 * old.latency_us))
    assert f'"slower_us":{result["slower_us"]}' in (tmp_path / "report.html").read_text()
    tuned(db, backend=backend, trials=3)
    assert "slower" not in reported()


@pytest.mark.parametrize("backend", ["sim", "npu"])
def test_a_config_whose_check_is_cut_short_cannot_win(fake, db, tmp_path, backend):
    fake.unfinished = tuned(tmp_path / "other.db", backend=backend, trials=6).winner.config
    assert tuned(db, backend=backend, trials=6).winner.config != fake.unfinished

    fake.unfinished = {}
    for _ in range(2):
        document = ascmm.tune([NARROW], db, backend=backend, trials=3).to_dict()
        assert not document["results"] and "not checked on 3 cores" in document["skipped"][0]["reason"]


def test_check_tells_an_unchecked_winner_from_a_passed_one_and_reopening_withdraws_it(fake, db):
    fake.unfinished, other = tuned(db, trials=3).winner.config, tuned(db, NARROW, trials=3).winner

    result = run_check("--db", db, "--json", "--reopen")

    assert (result.exit_code, json.loads(result.stdout)["unchecked"], read_winners(db)) == (4, 1, [other])
    assert tuned(db, trials=3).winner.config != fake.unfinished


def test_a_kernel_that_the_simulator_cannot_run_wins_by_its_numbers_and_says_so(fake, db):
    fake.unknown = {}
    for _ in range(2):
        (result,) = ascmm.tune([NARROW], db, backend="npu", trials=3).to_dict()["results"]
        assert result["note"] == "not checked for hazards"

    checked = run_check("--db", db)
    assert (checked.exit_code, "not checked for hazards" in checked.stdout) == (0, True)


def test_a_tolerance_that_would_pass_anything_is_refused(db):
    result = run_check("--db", db, "--tolerance", "nan")
    assert (result.exit_code, "--tolerance" in result.stderr) == (2, True)


def test_check_against_compares_two_databases(fake, db, tmp_path):
    tuned(db, trials=2)
    tuned(db, NARROW, trials=2)
    fake.slowdown = 1.1
    tuned(tmp_path / "slow.db", trials=2)
    worse = run_check("--db", tmp_path / "slow.db", "--against", db)
    assert (worse.exit_code, "unchecked: 16x256x8192" in worse.stdout) == (3, True)
    assert run_check("--db", db, "--against", tmp_path / "slow.db").exit_code == 0
