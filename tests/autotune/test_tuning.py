import logging
from dataclasses import replace

import pytest

import ascmm
from ascmm import provenance
from ascmm.db.reader import read_winners
from ascmm.hardware import make_target
from ascmm.problems import Problem, Shape
from ascmm.search_spaces import cann_default, hand_rule, resolve

SHAPE = (256, 2048, 4096)
NARROW = (16, 256, 8192)  # its space holds split-K
SIX_CONFIGS = """
direct:
  tile_m: [32, 64]
  tile_n: [32, 64, 128]
  x_tile_k: 0
  tile_k: 128
  base_k: 64
  l1_stages: 2
  l0c_stages: 1
  unit_flag: 0
  split_k: 1
  keep_x: 0
"""


def tuned(db, shape=SHAPE, **options):
    (result,) = ascmm.tune([shape], db, **options).results
    return result


@pytest.mark.parametrize("sampler", ["gap", "tpe", "random", "exhaustive"])
def test_n_trials_measure_n_distinct_legal_configs_and_the_fastest_wins(fake, db, stored, sampler):
    result = tuned(db, trials=12, sampler=sampler)
    trials = stored()
    assert result.new_trials == len(trials) == len({trial.config for trial in trials}) == 12
    assert all(resolve(each.problem, each.target, each.config) == each.config for each in trials)
    assert result.winner.latency_us == min(trial.measurement.latency_us for trial in trials)
    assert read_winners(db) == [result.winner]


def test_the_hand_rule_is_measured_first(fake, db, stored):
    winner = tuned(db).winner
    first = stored()[0]
    assert (first.problem, first.config) == hand_rule(winner.problem, winner.target)
    assert winner.latency_us < winner.baseline_us == first.measurement.latency_us


def test_no_winner_is_slower_than_canns_default_tiling(fake, db):
    _, tiling = cann_default(Problem(*SHAPE), make_target())
    fake.times_us = [(tiling, 1.0)]
    assert tuned(db, sampler="random").winner.config == tiling


def test_trials_is_a_total_and_a_rerun_runs_nothing(fake, db):
    assert [tuned(db, trials=total).new_trials for total in (4, 10)] == [4, 6]
    runs = fake.runs()
    assert [tuned(db, trials=total, seed=7).new_trials for total in (10, 3)] == [0, 0]
    assert fake.runs() == runs


def test_a_search_stops_when_nothing_is_left_to_gain_and_stays_stopped(fake, db):
    assert 16 < tuned(db, NARROW, trials=2000).new_trials < 400
    runs = fake.runs()
    assert tuned(db, NARROW, trials=4000).new_trials == 0
    assert fake.runs() == runs


def test_a_space_smaller_than_the_budget_ends_cleanly(fake, db, stored, space_file):
    result = tuned(db, families="direct", space=space_file(SIX_CONFIGS), trials=50)
    edges = [(each.config["tile_m"], each.config["tile_n"]) for each in stored()[1:]]
    assert sorted(edges) == [(rows, columns) for rows in (32, 64) for columns in (32, 64, 128)]
    assert result.new_trials == 7


def test_results_depend_on_the_seed_and_not_on_the_jobs(fake, tmp_path, stored):
    def search(name, **options):
        ascmm.tune([(m, 128, 256) for m in range(8, 88, 8)], tmp_path / name, trials=4, families="norm", **options)
        return stored(tmp_path / name)

    assert search("one", jobs=1, sampler="random") == search("three", jobs=3, sampler="random")
    assert search("gap", jobs=1) == search("gaps", jobs=4)
    assert stored(tmp_path / "one") != search("other", sampler="random", seed=1)


def test_the_winner_of_another_core_count_is_tried_first(fake, db, stored):
    donor = tuned(db, families="direct", cores=20).winner.config
    tuned(db, families="direct", cores=19, trials=3, sampler="random")
    tried = [each.config for each in stored() if each.target.cores == 19]
    assert any(config["tile_m"] == donor["tile_m"] and config["tile_k"] == donor["tile_k"] for config in tried[1:])


def test_after_an_upgrade_the_old_winner_is_tried_first_and_old_trials_stay(fake, db, stored, monkeypatch):
    old = tuned(db).winner
    monkeypatch.setattr(provenance, "pyasc_version", lambda: "9.9")
    result = tuned(db, trials=4, sampler="random")
    fresh = [trial.config for trial in stored() if trial.provenance.pyasc == "9.9"]
    assert old.config in fresh[:2]
    assert (result.new_trials, len(stored())) == (4, 20)
    assert result.winner.provenance.pyasc == "9.9"
    assert result.winner.latency_us <= old.latency_us


def test_fp16_stands_in_for_the_bf16_baseline_and_never_wins(fake, db, stored):
    fake.times_us = [({"family": "norm"}, 1.0)]
    result = tuned(db, dtype="bf16", trials=1)
    assert (result.winner.baseline_us, result.winner.config.family) == (1.0, "direct")
    assert {(each.problem.dtype, each.config.family) for each in stored()} == {("fp16", "norm"), ("bf16", "direct")}


@pytest.mark.parametrize("out_dtype", ["bf16", "fp32"])
def test_one_trial_on_a_device_still_tries_a_kernel_that_can_win(fake, db, out_dtype):
    winner = tuned(db, Problem(*SHAPE, "bf16", out_dtype), backend="npu", trials=1).winner
    assert winner.config.family == "direct"


def test_a_baseline_outside_the_families_is_timed_but_cannot_win(fake, db):
    fake.times_us = [({"family": "norm"}, 1.0)]
    winner = tuned(db, families="mdl", trials=4).winner
    assert (winner.baseline_us, winner.config.family) == (1.0, "mdl")


def test_searching_another_family_keeps_a_faster_winner(fake, db):
    fake.times_us = [({"family": "direct"}, 1.0)]
    first = tuned(db, families="direct", trials=4).winner
    second = tuned(db, families="mdl", trials=4)
    assert second.new_trials > 0
    assert second.winner.config == first.config


def test_deterministic_displaces_a_winner_whose_sum_order_varies(fake, db, stored):
    fake.times_us = [({"stagger": 1}, 1.0)]
    assert tuned(db, NARROW, families="direct", sampler="random").winner.config["stagger"] == 1
    before = len(stored())
    assert tuned(db, NARROW, deterministic=True).winner.config.get("stagger", 0) == 0
    assert all(trial.config.get("stagger", 0) == 0 for trial in stored()[before:])
    assert read_winners(db)[0].config.get("stagger", 0) == 0


@pytest.mark.parametrize("backend", ["sim", "npu"])
def test_a_fast_but_wrong_config_never_wins(fake, db, stored, backend):
    fake.lie = {"family": "direct", "l1_stages": 2}
    winner = tuned(db, backend=backend, sampler="random").winner
    assert winner.config.get("l1_stages") != 2
    assert "wrong" in {trial.measurement.status for trial in stored()}
    assert tuned(db, backend=backend, trials=17).winner.config.get("l1_stages") != 2


def test_a_wrong_baseline_is_the_one_rejected(fake, db, stored):
    _, fake.lie = hand_rule(Problem(*SHAPE), make_target())
    winner = tuned(db).winner
    assert winner.baseline_us is None
    assert [each.config for each in stored() if each.measurement.status == "wrong"] == [fake.lie]


def test_a_shape_whose_trials_all_fail_has_no_winner(fake, db):
    fake.lie = {}
    outcome = ascmm.tune([SHAPE], db, trials=3)
    assert [(each.failed, "differs" in each.reason) for each in outcome.skipped] == [(True, True)]
    assert outcome.results == read_winners(db) == []


def test_an_empty_space_gives_counts_per_rule_and_other_shapes_go_on(fake, db, space_file):
    options = {"families": "direct", "space": space_file("direct: {split_k: 8}"), "trials": 3}
    for dry_run in (True, False):
        outcome = ascmm.tune([(16, 256, 64), NARROW], db, dry_run=dry_run, **options)
        (skipped,) = outcome.skipped
        assert "split_k leaves a part with no tile_k of its own (" in skipped.reason
    assert [each.winner.config["split_k"] for each in outcome.results] == [8]


def test_what_no_kernel_runs_is_skipped_with_the_reason(fake, db):
    shapes = [Problem(1, 64, 64, "fp8"), Problem(1, 64, 64, "bf16"), (1, 64, 64)]
    outcome = ascmm.tune(shapes, db, families="mdl", trials=2)
    assert [each.reason.split()[0] for each in outcome.skipped] == ["fp8", "PyAsc"]
    assert len(outcome.results) == 1


def test_the_vendor_competes_on_an_npu(fake, db):
    fake.vendor_us = 1.0
    winner = tuned(db, backend="npu").winner
    assert (winner.config, winner.vendor_us) == ({"family": "vendor"}, 1.0)
    fake.vendor_us = 1e5
    winner = tuned(db, NARROW, backend="npu").winner
    assert winner.latency_us < winner.vendor_us == 1e5
    assert tuned(db, (1, 64, 64), backend="npu", families="vendor").winner.config.family == "vendor"


def test_camodel_runs_only_the_best_few_of_the_embedded_simulator(fake, db, stored):
    winner = tuned(db, backend="camodel").winner
    previews = {config for _, backend, _, config, _ in fake.runs() if backend == "sim"}
    trials = stored()
    assert len(trials) == 4 < len(previews)
    assert {trial.target.backend for trial in trials} == {"camodel"}
    assert {str(trial.config) for trial in trials[1:]} <= previews
    assert winner.config == trials[1].config


def test_camodel_searches_alone_where_the_embedded_simulator_cannot(fake, db):
    fake.missing_backend = "sim"
    assert tuned(db, backend="camodel").new_trials == 4


def test_a_dry_run_tells_what_is_left_and_changes_nothing(fake, db, monkeypatch):
    shapes = [SHAPE, NARROW, Problem(1, 64, 64, "fp8")]
    assert len(ascmm.tune(shapes, db, dry_run=True).to_tune) == 2
    assert not db.exists()
    tuned(db, trials=2)
    content, runs = db.read_bytes(), fake.runs()

    def states(trials):
        outcome = ascmm.tune(shapes, db, trials=trials, dry_run=True)
        return [each.reason for each in outcome.to_tune], len(outcome.results), len(outcome.skipped)

    assert states(2) == (["new"], 1, 1)
    assert states(3) == (["new", "unfinished"], 0, 1)
    monkeypatch.setattr(provenance, "pyasc_version", lambda: "9.9")
    assert states(2) == (["stale", "new"], 0, 1)
    assert (db.read_bytes(), fake.runs()) == (content, runs)


def test_time_goes_to_new_shapes_by_weight_and_then_to_what_can_still_be_gained(fake, db):
    light, heavy, known = (Shape(Problem(m, 1024, 1024), count=count) for m, count in [(64, 1), (16, 50), (32, 999)])
    ascmm.tune([known], db, trials=2)
    order = []
    options = {"trials": 20, "sampler": "random", "jobs": 1, "time_budget_s": 600}
    ascmm.tune([light, known, heavy], db, progress=lambda *step: order.append(step[2].split("x")[0]), **options)
    assert order == ["16", "64", "32", "32", "16", "64"]


def test_a_budget_that_runs_out_leaves_a_winner_and_a_rerun_goes_on(fake, db, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: len(fake.runs()))  # a trial takes a second
    outcome = ascmm.tune([SHAPE, NARROW], db, jobs=1, time_budget_s=4.5)
    assert [each.new_trials for each in outcome.results] == [5]
    assert [each.reason for each in outcome.skipped] == ["the time budget ran out"]
    assert [each.new_trials for each in ascmm.tune([SHAPE, NARROW], db).results] == [11, 16]


def test_one_value_needs_no_list_and_cores_may_be_spelt_as_on_the_command_line(fake, db):
    outcome = ascmm.tune(ascmm.Problem(16, 64, 64), db, backend="npu", devices=1, cores="20,16", trials=3)
    assert [each.winner.target.cores for each in outcome.results] == [20, 16]
    with pytest.raises(ascmm.InputError, match=r"missing\.py: cannot load"):
        tuned(db, plugins="missing.py")


def test_progress_is_logged_a_line_a_shape(fake, db, caplog):
    with caplog.at_level(logging.INFO, "ascmm"):
        ascmm.tune([SHAPE, replace(Problem(*SHAPE), bias=True)], db, trials=2)
    assert [line[:5] for line in caplog.messages if line.endswith("us simulated")] == ["[1/2]", "[2/2]"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"soc": "Ascend1"}, "unknown chip"),
        ({"cores": [20, 99]}, "99 cannot be used"),
        ({"families": "direct,fast"}, "unknown family 'fast'"),
        ({"families": "vendor"}, "npu back end only"),
        ({"sampler": "luck"}, "unknown sampler"),
        ({"trials": 0}, "trials must be above 0"),
        ({"time_budget_s": float("nan")}, "must be above 0"),
        ({"cache": "hot"}, "unknown cache"),
        ({"shapes": [(1, 0, 1)]}, "n must be a positive"),
        ({"shapes": [(1, 2)]}, "a shape is a file"),
        ({"shapes": []}, "no shape"),
        ({"space": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_bad_arguments_leave_no_file(fake, db, options, cause):
    with pytest.raises(ascmm.InputError, match=cause):
        ascmm.tune(**{"shapes": [SHAPE], "db": db} | options)
    assert not list(db.parent.iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("direkt: {tile_m: 16}", "line 1: .*did you mean 'direct'"),
        ("direct:\n  tile_m: 16\n  tile_q: 16", "line 3: .*unknown key"),
        ("direct:\n  tile_m: [16, 0]", "line 2: .*at least 1"),
        ("direct:\n  tile_m: [1.5]", "line 2: .*whole number"),
        ("direct:\n  tile_m: []", "line 2: .*no value"),
        ("direct: [16]", "line 1: .*key: value"),
        ("direct: {{tile_m: {0}, tile_n: {0}, tile_k: {0}}}".format(list(range(1, 102))), "line 1: .*over the limit"),
    ],
)
def test_a_bad_space_file_is_refused_with_its_line(fake, db, space_file, text, cause):
    with pytest.raises(ascmm.InputError, match=f"space.yaml, {cause}"):
        tuned(db, space=space_file(text))
