import csv
import json
import os
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

import ascmm
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.problems import Shape
from ascmm.report.exporting import export
from tests.db.samples import NPU, PROBLEM, config, contents, run, shapes_in, stored_trials, trial, winner
from tests.report.samples import printed

WINNERS = [winner(32, 9.0, target=NPU, vendor_us=10.0), winner(16, 5.0, baseline_us=7.5)]
SHAPE = Shape(PROBLEM, "=cmd()", 32)


@pytest.fixture
def db(tmp_path):
    return run(tmp_path / "tuned.db", SHAPE, trial(16, 5.0), trial(64, status="wrong", reason="NaN"), *WINNERS)


def test_a_snapshot_is_small_and_holds_the_winners_alone(cli, db, tmp_path):
    snapshot = tmp_path / "serve.db"
    assert cli("export", "serve.db").stdout == "Exported 2 winners to serve.db.\n"
    assert set(read_winners(snapshot)) == set(WINNERS)
    assert stored_trials(snapshot) == []
    assert snapshot.stat().st_size < db.stat().st_size / 2
    with Store(snapshot) as store:
        assert shapes_in(store) == [SHAPE]


def test_a_reader_of_the_old_snapshot_is_not_disturbed(db, tmp_path):
    export(db, snapshot := tmp_path / "serve.db")
    snapshot.chmod(0o640)
    old = snapshot.read_bytes()
    with snapshot.open("rb") as reading:
        export(run(db, winner(64, 4.0)), snapshot)
        assert reading.read() == old
    assert winner(64, 4.0) in read_winners(snapshot)
    assert snapshot.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["serve.db", "serve.csv", "serve.json"])
def test_a_failed_export_leaves_the_old_file_and_no_draft(db, tmp_path, monkeypatch, name):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    export(db, tmp_path / name)
    run(db, winner(64, 4.0))
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ascmm.AscmmError, match=f"{name}: No space") as error:
        export(db, tmp_path / name)
    assert error.value.exit_code == 1
    assert contents(tmp_path) == before


def test_an_export_never_replaces_trials(db, tmp_path):
    (tmp_path / "link.csv").symlink_to(db)
    other = run(tmp_path / "other.db", trial(16, 5.0))
    before = contents(tmp_path)
    for output, cause in ((db, "being read"), (tmp_path / "link.csv", "being read"), (other, "holds trials")):
        with pytest.raises(InputError, match=cause):
            export(db, output)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [("UPDATE alembic_version SET version_num = '9999'", "newer"), ("PRAGMA application_id = 7", "another program")],
)
def test_an_export_never_replaces_a_database_that_it_cannot_read(db, tmp_path, change, cause):
    other = run(tmp_path / "other.db", trial(16, 5.0))
    with closing(sqlite3.connect(other, isolation_level=None)) as connection:
        connection.execute(change)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=cause):
        export(db, other)
    assert contents(tmp_path) == before


def test_csv_keeps_a_formula_as_text_and_says_what_is_simulated(db, tmp_path):
    export(db, path := tmp_path / "winners.CSV")
    measured, simulated = csv.DictReader(path.read_text().splitlines())
    assert (simulated["name"], simulated["count"], simulated["latency_us"]) == ("'=cmd()", "32", "5.0")
    assert (measured["simulated"], simulated["simulated"], simulated["vendor_us"]) == ("false", "true", "")
    assert json.loads(simulated["config"]) == config(16)


def test_an_exported_csv_is_a_shapes_file(tmp_path):
    shape = replace(SHAPE, problem=replace(PROBLEM, bias=True, layout="nz"))
    export(run(tmp_path / "tuned.db", shape, winner(16, 5.0, problem=shape.problem)), tmp_path / "winners.csv")
    assert ascmm.read_shapes([tmp_path / "winners.csv"]) == [shape]


def test_json_is_what_the_report_prints(db, tmp_path):
    export(db, path := tmp_path / "winners.json")
    document = json.loads(path.read_text())
    assert document == json.loads(printed(db, "--json"))
    expected = {"name": "=cmd()", "m": 16, "config": config(16), "vendor_us": None, "simulated": True}
    assert document["results"][1].items() >= expected.items()


def test_trials_come_as_a_data_frame(db):
    frame = ascmm.trials(db)
    assert frame[["m", "backend", "family", "status", "reason", "cann"]].values.tolist() == [
        [16, "sim", "direct", "ok", "", "8.2"],
        [16, "sim", "direct", "wrong", "NaN", "8.2"],
    ]
    assert frame.config.tolist() == [config(16), config(64)]
    assert frame.latency_us.dropna().tolist() == [5.0]
    assert frame.uuid.is_unique and frame.time.is_monotonic_increasing


def test_a_frame_without_trials_has_the_same_columns(db, tmp_path):
    empty = ascmm.trials(run(tmp_path / "empty.db"))
    assert (len(empty), list(empty)) == (0, list(ascmm.trials(db)))
