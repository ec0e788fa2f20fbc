"""The default run, which searches at a few M of a layer, and shares a device's profiles among shapes."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import ascmm
from ascmm.autotune.search.space import Space
from ascmm.autotune.settings import Settings
from ascmm.db.reader import read_winners
from ascmm.hardware import make_target
from ascmm.operations import roofline_us
from ascmm.problems import Problem, Shape
from ascmm.records import VENDOR, Measurement
from tests.autotune.fake import FakeBackend
from tests.autotune.test_tuning import SHAPE, tuned

LAYER = [Problem(m, 128, 256) for m in (1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64)]


@pytest.fixture
def even(fake):
    """A device on which every config of `direct` takes as long at every shape, and wins."""
    fake.times_us = [({"family": "direct"}, 100.0), ({}, 1000.0)]
    return fake


def trials_by_m(db, shapes=LAYER, **options):
    return {each.winner.problem.m: each.new_trials for each in ascmm.tune(shapes, db, **options).results}


def slow_at(fake, m, factor):
    true_us = fake.true_us
    fake.true_us = lambda problem, *rest: true_us(problem, *rest) * (factor if problem.m == m else 1)


def test_a_few_shapes_are_searched_and_every_one_gets_a_checked_winner(even, db):
    trials = trials_by_m(db, layer := [*LAYER, replace(LAYER[0], m=256)])

    assert {m: count for m, count in trials.items() if count > 6} == {1: 16, 256: 16}
    checked = {(problem, config) for *_, problem, config, samples in even.runs() if samples == "1"}
    assert checked == {(str(each.problem), str(each.config)) for each in read_winners(db)}
    assert len(checked) == len(layer)


def test_a_device_searches_at_each_doubling(even, db):
    trials = trials_by_m(db, LAYER[4:], backend="npu")
    assert [m for m in trials if trials[m] == 16] == [16, 32, 64]


def test_a_rerun_does_nothing_and_a_number_of_trials_is_for_every_shape(even, db):
    first, runs = trials_by_m(db), even.runs()

    assert set(trials_by_m(db).values()) == {0} and even.runs() == runs
    assert trials_by_m(db, trials=6) == {m: max(0, 6 - count) for m, count in first.items()}
    assert set(trials_by_m(db).values()) == {0}


def test_a_new_m_of_a_tuned_layer_starts_from_the_stored_winners(even, db):
    trials_by_m(db, [LAYER[0], LAYER[-1]])
    assert trials_by_m(db, [LAYER[6]])[32] <= 4


def test_a_shape_that_is_slower_than_expected_searches_on_unless_its_layer_weighs_little(even, tmp_path):
    slow_at(even, 40, 1.03)
    heavy = Shape(Problem(1, 128, 512), count=100)

    assert trials_by_m(tmp_path / "alone.db")[40] == 8
    assert trials_by_m(tmp_path / "light.db", [heavy, *LAYER])[40] <= 5


@pytest.mark.parametrize("backend", ["sim", "npu"])
@pytest.mark.parametrize("sizes", [(1, 100, 150, 600, 1024), (1, 100, 150, 1024, 5000)])
def test_between_sparse_sizes_the_cost_models_first_pick_is_timed(even, db, stored, backend, sizes):
    layer = [Problem(m, 1024, 1024) for m in sizes]
    ascmm.tune(layer, db, backend=backend, families="direct")

    for problem in layer:
        space = Space(problem, make_target(backend), Settings(("direct",)))
        prior_us = space.candidates().prior_us
        best = {space.config(row) for row in np.flatnonzero(prior_us == prior_us.min())}
        assert best & {each.config for each in stored() if each.problem == problem}


def test_on_the_simulator_the_cost_model_chooses_among_the_neighbours(even, db):
    layer = [Problem(m, 1024, 1024) for m in (1, 48, 100, 150, 256)]
    trials = trials_by_m(db, layer, families="direct")
    assert max(trials[m] for m in (48, 100, 150)) == 3  # with the baseline and the model's first pick


def test_on_a_device_larger_shapes_get_what_a_later_search_has_found(fake, db):
    """The one fast config is the first that the search at 48 tries after the whole search at 64 has passed it by."""

    def true_us(problem, target, config):
        if config.family != "direct":
            return 1000.0
        seen[problem.m].append(knobs := dict(config, tile_m=0, blocks=0))
        if problem.m == 48 and not lucky and knobs not in seen[128] + seen[64] + seen[16]:
            lucky.append(knobs)
        return 50.0 if knobs in lucky else 110.0 if problem.m == 48 else 100.0

    seen, lucky, fake.true_us = defaultdict(list), [], true_us
    layer = [replace(LAYER[0], m=m) for m in (16, 48, 56, 64, 128)]  # 128 can learn of it only from 64
    outcome = ascmm.tune(layer, db, backend="npu", families="direct")

    assert [each.winner.latency_us for each in outcome.results[1:]] == [50] * 4


@pytest.mark.parametrize(("factor", "whole"), [(1.03, False), (1.3, True)])
def test_on_a_device_a_shape_that_is_far_slower_than_a_larger_one_gets_a_whole_search(even, db, factor, whole):
    slow_at(even, 48, factor)
    assert (trials_by_m(db, LAYER[4:], backend="npu")[48] >= 16) == whole


@pytest.mark.parametrize(("factor", "whole"), [(4.0, False), (5.0, True)])
def test_on_a_device_so_does_one_that_is_far_slower_for_each_row_than_a_smaller_one(even, db, factor, whole):
    slow_at(even, 4096, factor)
    layer = [replace(LAYER[0], m=m) for m in (1024, 4096)]
    assert (trials_by_m(db, layer, backend="npu")[4096] >= 16) == whole


def test_a_borrowed_config_that_is_wrong_here_is_replaced(even, db, monkeypatch):
    judged = FakeBackend.check
    trials_by_m(db, [LAYER[0], LAYER[-1]])
    failed = []

    def check(self, problem, target, config):
        if len(failed) < 2:
            failed.append(config)
            return Measurement("wrong", reason="planted")
        return judged(self, problem, target, config)

    monkeypatch.setattr(FakeBackend, "check", check)
    winner = tuned(db, LAYER[1]).winner
    assert winner.config not in failed and winner.latency_us == 100


def test_one_seed_gives_one_result_whatever_the_jobs(fake, tmp_path, stored):
    for jobs in (1, 4):
        ascmm.tune(LAYER + [replace(each, n=64) for each in LAYER[::2]], tmp_path / f"{jobs}.db", jobs=jobs)
    assert stored(tmp_path / "1.db") == stored(tmp_path / "4.db")


@pytest.mark.parametrize(("share", "options", "trials"), [(0.9, {}, 6), (0.5, {}, 16), (0.9, {"trials": 16}, 16)])
def test_the_vendor_goes_first_and_near_the_roofline_leaves_few_trials(fake, db, stored, share, options, trials):
    fake.vendor_us = roofline_us(Problem(*SHAPE), make_target()) / share

    assert tuned(db, backend="npu", **options).new_trials == trials
    assert stored()[0].config == VENDOR
    assert tuned(db, backend="npu", **options).new_trials == 0


@pytest.fixture
def profiles(monkeypatch):
    """The requests of each call that the fake device gets."""
    calls, measure = [], FakeBackend.measure

    def together(self, requests):
        calls.append(requests)
        return [measure(self, **each._asdict()) for each in requests]

    monkeypatch.setattr(FakeBackend, "measure_together", together)
    return calls


def test_shapes_share_profiles_and_each_config_is_screened_once_ahead_of_the_device(even, db, profiles, monkeypatch):
    screened = []
    monkeypatch.setattr(FakeBackend, "hazards", lambda _, *trial: screened.append(trial) or Measurement("ok"))

    ascmm.tune([replace(LAYER[0], m=m) for m in range(1, 16)], db, backend="npu")

    trials, finals = profiles
    assert len(trials) == len(finals) == 14
    assert len(screened) == len(set(screened)) == sum(len(each.configs) - 1 for each in trials)
    assert all(each.known.keys() == set(each.configs) - {VENDOR} for each in trials)
    assert all(each.known[config].checked for each in finals for config in each.configs)


def test_a_fault_in_a_shared_profile_is_held_against_its_own_config_alone(fake, db, stored):
    fake.fault = {"family": "norm", "base_m": 32}

    outcome = ascmm.tune(LAYER[4:8], db, backend="npu", trials=3)

    assert len(outcome.results) == 4
    assert [each.problem.m for each in stored() if each.measurement.status != "ok"] == [24, 32]


def test_a_dry_run_estimates_what_is_left(even, db):
    def estimate(**options):
        return ascmm.tune(LAYER, db, dry_run=True, **{"jobs": 1} | options).estimate

    default, whole = estimate(), estimate(trials=16)
    assert (whole.trials, estimate(sampler="exhaustive")) == (16 * len(LAYER), None)
    assert 2 * estimate(jobs=2).seconds == pytest.approx(default.seconds) and default.seconds < whole.seconds / 2
    assert sum(trials_by_m(db).values()) == pytest.approx(default.trials, rel=0.4)
    assert estimate() == (0, 0)


def test_the_estimate_grows_with_the_experts_that_have_rows(fake, db):
    def seconds(m):
        return ascmm.tune([Problem(m, 128, 256, groups=128)], db, dry_run=True).estimate.seconds

    assert seconds(128) > 4 * seconds(8) and seconds(256) < 1.2 * seconds(128)


def test_progress_tells_the_time_left(even, db, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: len(even.runs()))  # a trial or a check takes a second
    lines = []

    ascmm.tune(LAYER, db, jobs=1, progress=lambda *step: lines.append((step[2], len(even.runs()))))

    (line, now_s), (last, end_s) = lines[1], lines[-1]
    assert 0.5 < int(re.match(r"(\d+) s left; ", line)[1]) / (end_s - now_s) < 2 and "left" not in last
