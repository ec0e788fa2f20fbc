"""Results that earlier releases stored: of a family that is gone, and of configs that lack a newer knob."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

import ascmm
from ascmm import Problem, cli
from ascmm.search_spaces import default_config
from tests.db import samples

PROBLEM = Problem(3, 64, 64, x_layout="km")


@pytest.fixture
def db(tmp_path):
    winner = samples.winner(16, 9.0, problem=PROBLEM, family="pack_x")
    trial = replace(samples.trial(16, 9.0, problem=PROBLEM), config=winner.config)
    return samples.run(tmp_path / "old.db", ascmm.Shape(PROBLEM), trial, winner)


def test_a_removed_familys_trials_and_winners_are_reported(db, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # commands set handlers, which pytest should not keep
    report = CliRunner().invoke(cli.group, ["report", "--db", str(db), "--json"], catch_exceptions=False)
    (result,) = json.loads(report.stdout)["results"]
    assert (result["config"]["family"], result["latency_us"], result["stale"]) == ("pack_x", 9.0, True)
    assert list(ascmm.trials(db).latency_us) == [9.0]


def test_a_lookup_passes_its_winner_over_and_asks_for_no_plugin(db, caplog):
    choice = ascmm.load(db).choose(PROBLEM)
    assert (choice.source, choice.config.family) == ("default", "direct")
    assert "was removed" in caplog.text and "plugin" not in caplog.text


def test_tuning_replaces_its_winner(db):
    (result,) = ascmm.tune([PROBLEM], db, backend="sim", trials=2, jobs=1).results
    assert result.winner.config.family == "direct"


def test_a_failure_that_was_stored_without_x_tile_k_still_bars_its_config(tmp_path):
    config = default_config(PROBLEM, samples.SIM)
    stored = ascmm.Config({name: value for name, value in config.items() if name != "x_tile_k"})
    failure = replace(samples.trial(16, status="wrong", problem=PROBLEM), config=stored)
    table = ascmm.load(samples.run(tmp_path / "old.db", ascmm.Shape(PROBLEM), failure))
    assert table.catalogue.is_wrong(PROBLEM, config)
