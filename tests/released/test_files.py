"""Files that earlier releases wrote, which open whole in every later one. Never rewrite them.

Those beside this file are of format 0001. The `npu` rows come from the stand-in host, so no time in them was measured
on a device. The unchecked winner of format 0002 comes from a simulator whose limits were lowered.
"""

import csv
import json
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest
from click.testing import CliRunner

import ascmm
from ascmm import cli
from ascmm.db.reader import read_findings
from ascmm.hardware import load_profile
from ascmm.problems import Problem
from tests.db.samples import contents
from tests.released import HERE

DATABASES = "tuned.db", "snapshot.db"
PLUGIN = HERE.parents[1] / "examples" / "plain_matmul.py"
NOT_BUILT_IN = "plain", "jit:relu", "pack_x"  # a plugin, a user's kernel, and a family that was removed
PROBLEM = "m", "n", "k", "dtype", "out_dtype", "bias", "layout"
WORKED_OUT = "stale", "roofline_us"  # on each reading, and not stored


@pytest.fixture(autouse=True, params=[HERE, HERE / "0002"], ids=["0001", "0002"])
def winners(request, tmp_path, monkeypatch):
    """Each test works on copies, and must leave them as they were."""
    folder = tmp_path / "released"
    shutil.copytree(request.param, folder, ignore=shutil.ignore_patterns("*.py", "__pycache__", "0*"))
    before = contents(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # commands set handlers, which pytest should not keep
    yield exported()
    assert contents(folder) == before


def command(*arguments):
    result = CliRunner().invoke(cli.group, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def exported():
    return json.loads(Path("winners.json").read_text())["results"]


def stored(results):
    keys = sorted({key for each in exported() for key in each}.difference(WORKED_OUT))
    return sorted(json.dumps({key: each.get(key) for key in keys}) for each in results)


def reported(db):
    return stored(json.loads(command("report", "--db", db, "--json"))["results"])


def count(table, db="tuned.db"):
    with closing(sqlite3.connect(f"file:{db}?mode=ro", uri=True)) as connection:
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def look_up(db, winner):
    table = ascmm.load(db, backend=winner["backend"])
    return table.lookup(**{name: winner[name] for name in Problem.__slots__ if name in winner}, cores=winner["cores"])


@pytest.mark.parametrize("db", DATABASES)
def test_built_in_winners_are_exact_and_stale(db, winners):
    built_in = [each for each in winners if each["config"]["family"] not in NOT_BUILT_IN]
    assert len(built_in) > 6
    for winner in built_in:
        choice = look_up(db, winner)
        assert (choice.source, choice.latency_us, choice.stale) == ("exact", winner["latency_us"], True)
        assert winner["config"].items() <= choice.config.items()


@pytest.mark.parametrize("winners", [HERE], indirect=True)
def test_the_winner_of_a_plugin_is_exact(cli, winners):
    result = cli(
        "lookup", 64, 64, 128, "--db", "released/snapshot.db", "--backend", "sim", "--plugin", PLUGIN, "--json"
    )
    (winner,) = (each for each in winners if each["config"]["family"] == "plain")
    choice = json.loads(result.stdout)
    assert choice["source"] == "exact"
    assert (choice["config"], choice["latency_us"]) == (winner["config"], winner["latency_us"])


def test_failures_and_passes_are_the_same_after_a_migration_and_in_a_new_snapshot(tmp_path):
    found = read_findings("tuned.db")
    assert "wrong" in {each.status for each in found.failures}
    if any(each.problem.operation != "matmul" for each in found.winners):
        assert {(each.problem.m, each.status) for each in found.failures} == {(32, "wrong"), (32, "withdrawn")}
        assert len(found.passes) == 4
    command("export", tmp_path / "out.db")
    command("prune", "--db", migrated := shutil.copy("tuned.db", tmp_path), "--keep-days", 0)
    for path in (tmp_path / "out.db", migrated):
        assert list(map(set, read_findings(path))) == list(map(set, found))


@pytest.mark.parametrize("db", DATABASES)
def test_reports_and_exports_hold_every_winner(db, tmp_path, winners):
    assert reported(db) == stored(winners)
    for name in ("out.db", "out.json", "out.csv"):
        command("export", "--db", db, tmp_path / name)
    assert reported(tmp_path / "out.db") == stored(winners)
    assert stored(json.loads((tmp_path / "out.json").read_text())["results"]) == stored(winners)
    with (tmp_path / "out.csv").open() as now, Path("winners.csv").open() as then:
        assert stored(csv.DictReader(now)) == stored(csv.DictReader(then))
    table = command("report", "--db", db)
    assert all(each["name"] in table for each in winners)


def test_the_page_holds_every_winner(tmp_path, winners):
    command("report", "--html", tmp_path / "page.html")
    report = json.loads(re.search("const report = (.*);", (tmp_path / "page.html").read_text())[1])
    names = {name for target in report["targets"] for step in target["steps"] for _, name, *_ in step["rows"]}
    assert names >= {each["name"] for each in winners}


def test_every_trial_is_read():
    trials = ascmm.trials("tuned.db")
    assert len(trials) == count("trials")
    assert set(trials.status) == {"ok", "wrong"}
    assert "0 trials would be deleted" in command("prune", "--keep-days", 36_500, "--dry-run")


def test_checking_and_planning_only_read(winners):
    document = json.loads(command("check", "--against", "snapshot.db", "--json"))
    assert [each["status"] for each in document["results"]] == ["ok"] * len(winners)
    assert "changed nothing" in command("tune", "--shapes", "winners.csv", "--backend", "sim", "--dry-run")


@pytest.mark.parametrize("db", DATABASES)
def test_a_merge_takes_all_of_it(db, tmp_path, winners):
    command("merge", "--db", tmp_path / "all.db", db)
    assert reported(tmp_path / "all.db") == stored(winners)
    assert count("trials", tmp_path / "all.db") == count("trials", db)


def test_a_writer_keeps_all_of_it(tmp_path, winners):
    db = shutil.copy("tuned.db", tmp_path)
    command("prune", "--db", db, "--keep-days", 36_500)
    assert reported(db) == stored(winners)
    assert ascmm.trials(db).equals(ascmm.trials("tuned.db"))
    assert count("winner_history", db) == count("winner_history") > count("winners")


def test_the_csv_export_is_a_shapes_file(winners):
    listed = {
        (*(getattr(shape.problem, name) for name in PROBLEM), shape.name) for shape in ascmm.read_shapes("winners.csv")
    }
    assert listed == {(*(each[name] for name in PROBLEM), each["name"]) for each in winners if each["m"]}


def test_the_calibrated_profile_keeps_its_constants():
    assert (
        json.loads((HERE / "profile.json").read_text()).items() <= asdict(load_profile(HERE / "profile.json")).items()
    )
