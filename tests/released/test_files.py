"""The files beside this one were written by release 0.1.0, and open whole in every later one. Never rewrite them.

The `npu` rows come from the stand-in host, so no time in them was measured on a device.
"""

import csv
import json
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict

import pytest
from click.testing import CliRunner

import ascmm
from ascmm import cli
from ascmm.hardware import load_profile
from tests.db.samples import contents
from tests.released import HERE

DATABASES = "tuned.db", "snapshot.db"
WINNERS = json.loads((HERE / "winners.json").read_text())["results"]
BUILT_IN = [each for each in WINNERS if each["config"]["family"] != "plain"]
PROBLEM = "m", "n", "k", "dtype", "out_dtype", "bias", "layout"
WORKED_OUT = "stale", "roofline_us"  # on each reading, and not stored


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    """Each test works on copies, and must leave them as they were."""
    folder = tmp_path / "released"
    shutil.copytree(HERE, folder, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    before = contents(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # commands set handlers, which pytest should not keep
    yield
    assert contents(folder) == before


def command(*arguments):
    result = CliRunner().invoke(cli.group, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def stored(results):
    return sorted(json.dumps({key: each[key] for key in WINNERS[0] if key not in WORKED_OUT}) for each in results)


def reported(db):
    return stored(json.loads(command("report", "--db", db, "--json"))["results"])


def count(table, db="tuned.db"):
    with closing(sqlite3.connect(f"file:{db}?mode=ro", uri=True)) as connection:
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def look_up(db, winner):
    table = ascmm.load(db, backend=winner["backend"])
    return table.lookup(**{name: winner[name] for name in PROBLEM}, cores=winner["cores"])


@pytest.mark.parametrize("db", DATABASES)
def test_built_in_winners_are_exact(db):
    assert {each["config"]["family"] for each in BUILT_IN} >= {"direct", "norm", "mdl"}
    for winner in BUILT_IN:
        choice = look_up(db, winner)
        assert (choice.source, choice.latency_us) == ("exact", winner["latency_us"])
        assert winner["config"].items() <= choice.config.items()


def test_winners_of_the_earlier_timing_model_are_stale_but_still_served():
    choices = [look_up("tuned.db", each) for each in BUILT_IN if each["backend"] == "sim"]
    assert {(choice.source, choice.stale) for choice in choices} == {("exact", True)}


@pytest.mark.parametrize("db", DATABASES)
def test_the_winner_of_a_plugin_is_exact(cli, tmp_path, db):
    result = cli(
        "lookup",
        64,
        64,
        128,
        "--db",
        f"released/{db}",
        "--backend",
        "sim",
        "--plugin",
        HERE / "plain_matmul.py",
        "--json",
    )
    (winner,) = (each for each in WINNERS if each not in BUILT_IN)
    choice = json.loads(result.stdout)
    assert (choice["source"], choice["config"], choice["latency_us"]) == (
        "exact",
        winner["config"],
        winner["latency_us"],
    )


@pytest.mark.parametrize("db", DATABASES)
def test_reports_and_exports_hold_every_winner(db, tmp_path):
    assert reported(db) == stored(WINNERS)
    for name in ("out.db", "out.json", "out.csv"):
        command("export", "--db", db, tmp_path / name)
    assert reported(tmp_path / "out.db") == stored(WINNERS)
    assert stored(json.loads((tmp_path / "out.json").read_text())["results"]) == stored(WINNERS)
    with (tmp_path / "out.csv").open() as now, (HERE / "winners.csv").open() as then:
        assert stored(csv.DictReader(now)) == stored(csv.DictReader(then))
    table = command("report", "--db", db)
    assert all(each["name"] in table for each in WINNERS)


def test_the_page_holds_every_winner(tmp_path):
    command("report", "--html", tmp_path / "page.html")
    report = json.loads(re.search("const report = (.*);", (tmp_path / "page.html").read_text())[1])
    names = {name for target in report["targets"] for step in target["steps"] for _, name, _, _ in step["rows"]}
    assert names >= {each["name"] for each in WINNERS}


def test_every_trial_is_read():
    trials = ascmm.trials("tuned.db")
    assert len(trials) == count("trials")
    assert set(trials.status) == {"ok", "wrong"}
    assert "0 trials would be deleted" in command("prune", "--keep-days", 36_500, "--dry-run")


def test_checking_and_planning_only_read():
    document = json.loads(command("check", "--against", "snapshot.db", "--json"))
    assert [each["status"] for each in document["results"]] == ["ok"] * len(WINNERS)
    assert "changed nothing" in command("tune", "--shapes", "winners.csv", "--backend", "sim", "--dry-run")


@pytest.mark.parametrize("db", DATABASES)
def test_a_merge_takes_all_of_it(db, tmp_path):
    command("merge", "--db", tmp_path / "all.db", db)
    assert reported(tmp_path / "all.db") == stored(WINNERS)
    assert count("trials", tmp_path / "all.db") == count("trials", db)


def test_a_writer_keeps_all_of_it(tmp_path):
    db = shutil.copy("tuned.db", tmp_path)
    command("prune", "--db", db, "--keep-days", 36_500)
    assert reported(db) == stored(WINNERS)
    assert ascmm.trials(db).equals(ascmm.trials("tuned.db"))
    assert count("winner_history", db) == count("winner_history") > count("winners")


def test_the_csv_export_is_a_shapes_file():
    listed = {
        (*(getattr(shape.problem, name) for name in PROBLEM), shape.name) for shape in ascmm.read_shapes("winners.csv")
    }
    assert listed == {(*(each[name] for name in PROBLEM), each["name"]) for each in WINNERS}


def test_the_calibrated_profile_keeps_its_constants():
    assert json.loads((HERE / "profile.json").read_text()).items() <= asdict(load_profile("profile.json")).items()
