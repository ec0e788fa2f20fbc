"""Only a config's own failure is stored against it, and nobody else's fault costs a shape its winner."""

import errno
import json
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ascmm
from ascmm.db.merging import merge
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.errors import CannotRun
from ascmm.problems import Problem
from ascmm.records import VENDOR, Config
from tests.autotune.test_tuning import SHAPE, SIX_CONFIGS, tuned

PLAIN = (Path(__file__).parents[2] / "examples/plain_matmul.py").read_text()
UNKNOWN_OPERATION = PLAIN.replace("    asc.init_soc_state()\n", '    asc.init_soc_state()\n    asc.inline("Dance()")\n')


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOSPC, "No space left"), signal.SIGKILL], ids=repr)
def test_a_failure_of_the_host_is_not_stored_and_the_next_run_tries_again(fake_in_workers, db, stored, error):
    fake_in_workers.host_failure, fake_in_workers.host_error = {"family": "norm"}, error
    assert tuned(db, families="direct", trials=2).winner.baseline_us is None
    assert {(trial.config.family, trial.measurement.status) for trial in stored()} == {("direct", "ok")}

    fake_in_workers.host_failure = None
    assert tuned(db, families="direct", trials=2).winner.baseline_us > 0


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_shape_that_cannot_run_fails_alone_and_keeps_its_stored_winner(fake, db, stored, monkeypatch, is_stale):
    winner = tuned(db, backend="npu", trials=4).winner
    if is_stale:
        monkeypatch.setattr("ascmm.provenance.cann_version", lambda: "99.0")
    fake.host_failure, fake.host_error = {}, CannotRun("the device has no memory left")

    outcome = ascmm.tune([SHAPE, (1, 64, 64)], db, backend="npu", trials=8)

    assert [each.failed and "no memory left" in each.reason for each in outcome.skipped] == [True] * (1 + is_stale)
    assert [(each.config, each.latency_us) for each in read_winners(db)] == [(winner.config, winner.latency_us)]
    assert {trial.measurement.status for trial in stored()} == {"ok"}


def test_a_family_that_cannot_run_takes_no_trials_from_the_others(fake, db):
    fake.host_failure, fake.host_error = {"family": "direct"}, CannotRun("no such instruction")
    assert tuned(db, trials=16, sampler="random").new_trials == 16
    assert sum(config.startswith("direct") for *_, config, _ in fake.runs()) == 2


@pytest.mark.parametrize("failure", ["fault", "lie"])
def test_a_winner_whose_rival_failed_says_so_and_the_next_run_tries_the_rival_again(fake, db, failure):
    setattr(fake, failure, VENDOR)
    result = tuned(db, backend="npu", trials=4)
    assert result.winner.vendor_us is None and "will not be served" in result.note

    setattr(fake, failure, None)
    result = tuned(db, backend="npu", trials=4)
    assert (result.winner.vendor_us, result.note, result.new_trials) == (fake.vendor_us, "", 1)
    assert ascmm.tune([SHAPE], db, backend="npu", trials=4, dry_run=True).to_tune == []


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        (UNKNOWN_OPERATION, "Dance()"),
        (PLAIN.replace('knobs["tile_k"], chip', 'knobs["depth"], chip'), "KeyError('depth') at bad.py:"),
        (PLAIN.replace("space=lambda problem, target:", "space=lambda problem:"), "TypeError"),
    ],
    ids=["operation", "rules", "space"],
)
def test_a_faulty_plugin_is_named_and_stops_no_other_family(cli, tmp_path, stored, plugin, cause):
    (tmp_path / "bad.py").write_text(plugin)
    (tmp_path / "shapes.yaml").write_text("- [16, 64, 64]\n- [32, 64, 64]\n")

    run = cli("tune", "--shapes", "shapes.yaml", "--plugin", "bad.py", "--trials", 4, "--jobs", 1, "--json")

    assert (run.returncode, len(json.loads(run.stdout)["results"])) == (0, 2), run.stderr
    assert cause in run.stderr and "Traceback" not in run.stderr
    assert {trial.measurement.status for trial in stored()} == {"ok"}


@pytest.mark.parametrize(("speed", "stays"), [(0.5, True), (2, False)])
def test_the_winner_of_a_plugin_that_is_not_loaded_stays_while_it_is_the_fastest(fake, db, speed, stays):
    ours = tuned(db, trials=4).winner
    provenance = replace(ours.provenance, kernel="theirs")
    with Store(db) as store:
        theirs = replace(ours, config=Config(family="theirs"), provenance=provenance, search="theirs")
        store.set_winner(replace(theirs, latency_us=ours.latency_us * speed))

    assert (tuned(db, trials=6).winner.config.family == "theirs") == stays
    assert (read_winners(db)[0].config.family == "theirs") == stays
    assert ascmm.tune([SHAPE], db, trials=6, dry_run=True).to_tune == []


@pytest.mark.parametrize("failure", ["fault", "lie"])
def test_retry_failed_runs_failures_again_and_one_that_passes_can_win(fake, db, space_file, tmp_path, failure):
    best = {"tile_m": 32, "tile_n": 32}
    options = {"backend": "npu", "families": "direct", "space": space_file(SIX_CONFIGS)}
    fake.times_us = [(best, 1.0)]
    setattr(fake, failure, best)
    assert tuned(db, **options).winner.latency_us > 1
    setattr(fake, failure, None)
    assert tuned(db, **options).winner.latency_us > 1

    retried = tuned(db, retry_failed=True, **options)

    assert (retried.new_trials, retried.winner.latency_us) == (1, 1)
    assert tuned(db, sampler="exhaustive", **options).winner.latency_us == 1
    merge(tmp_path / "merged.db", [db])
    assert read_winners(tmp_path / "merged.db")[0].latency_us == 1


def test_the_trials_of_a_shape_that_got_no_winner_are_counted(fake, db):
    fake.lie = {}
    outcome = ascmm.tune([SHAPE], db, trials=3)
    assert outcome.new_trials == outcome.to_dict()["skipped"][0]["new_trials"] == 3


def test_a_run_that_skips_every_shape_says_so(cli, tmp_path):
    (tmp_path / "shapes.yaml").write_text("- {m: 1, n: 64, k: 64, dtype: fp8}\n")
    assert "Nothing was tuned" in cli("tune", "--shapes", "shapes.yaml").stderr


def test_equal_problems_share_one_winner_however_they_are_spelt(fake, db):
    sizes = np.array([16, 64, 64])
    ascmm.tune([Problem(*sizes, bias=1)], db, trials=np.int64(2), cores=np.int32(20))
    outcome = ascmm.tune([Problem(16.0, 64, 64, bias=True), Problem(16, 64, 64, bias=np.True_), sizes], db, trials=2)
    assert [each.new_trials for each in outcome.results] == [0, 2]
    assert len(read_winners(db)) == 2
    with pytest.raises(ascmm.InputError, match=r"m must be a whole number, not 1\.5"):
        Problem(1.5, 64, 64)
    with pytest.raises(ascmm.InputError, match="bias must be true or false, not 'no'"):
        Problem(1, 64, 64, bias="no")
