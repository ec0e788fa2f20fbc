"""Outputs replace no data, and the file system causes no traceback."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ascmm
from ascmm import cli
from ascmm.db.files import publish
from ascmm.db.reader import read_winners
from ascmm.errors import InputError
from ascmm.problems import Problem
from ascmm.report.exporting import export
from tests.db.samples import contents, run, start, winner
from tests.released import HERE


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("tuned.db", "snapshot.db", "profile.json", "winners.csv"):
        shutil.copy(HERE / name, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def error_of(monkeypatch, capsys):
    """Run a command line in this process, as the script does, and give the error that it ends with."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["ascmm", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert ended.value.code
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("output", ["measure 16 16 16 --trace", "report --html", "calibrate -o", "export"])
def test_no_command_writes_over_a_database(error_of, tmp_path, output):
    shutil.copy("tuned.db", "other.db")
    Path("link.json").symlink_to("snapshot.db")
    before = contents(tmp_path)
    for name in ("tuned.db", "other.db", "link.json", "tuned.db-journal", "tuned.db-wal"):
        assert "choose another name" in error_of(f"{output} {name}")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("output", ["measure 16 16 16 --trace", "calibrate -o"])
def test_no_command_writes_over_its_input(error_of, output):
    assert "being read" in error_of(f"{output} ./profile.json --profile profile.json")


def test_recording_and_the_miss_log_leave_a_database_alone(tmp_path, caplog):
    before = contents(tmp_path)
    with pytest.raises(InputError, match="holds trials"), ascmm.record("tuned.db"):
        torch.nn.Linear(16, 16)(torch.ones(1, 16))
    with ascmm.log_misses("snapshot.db") as misses:
        misses.note(Problem(1, 16, 16))
    assert "this is a database" in caplog.text
    assert contents(tmp_path) == before


@pytest.mark.parametrize("path", ["loop", "loop/inside", "x" * 300, "tuned.db/inside"], ids=lambda path: path[:15])
def test_a_path_that_cannot_be_is_named(error_of, path):
    Path("loop").symlink_to("loop")
    Path("list.yaml").write_text(f"import: [{path}]")
    for line in (
        *("lookup 1 1 1 --db", "lookup 1 1 1 --plugin", "report --db", "report --html", "export", "merge", "shapes"),
        *("merge tuned.db --db", "prune --keep-days 1 --db", "check --against", "calibrate -o", "calibrate --profile"),
        *("measure 16 16 16 --trace", "tune --shapes", "tune --shapes winners.csv --db", "doctor --plugin"),
    ):
        assert path in error_of(f"{line} {path}")
    assert path in error_of("shapes list.yaml")
    for call in (ascmm.load, ascmm.trials, ascmm.read_shapes, ascmm.load_plugin, lambda to: export("tuned.db", to)):
        with pytest.raises(InputError, match=path):
            call(path)


def test_a_nul_in_an_imported_path_is_named(error_of):
    Path("list.yaml").write_text('import: ["a\\0b"]')
    assert "list.yaml" in error_of("shapes list.yaml")


def test_an_unreadable_folder_is_named():
    Path("closed").mkdir(mode=0)
    like_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    command = [*like_a_user, Path(sys.executable).with_name("ascmm"), "lookup", "1", "1", "1", "--db", "closed/a.db"]
    assert subprocess.run(command, capture_output=True, text=True).stderr.endswith("closed/a.db: Permission denied\n")


@pytest.mark.parametrize("line", ["shapes winners.csv", "report"])
def test_stdout_on_a_full_disk_is_one_line(line):
    with Path("/dev/full").open("w") as full:
        command = [Path(sys.executable).with_name("ascmm"), *line.split()]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("Error: input or output failed: No space left on device\n")


def test_lack_of_memory_is_one_line(error_of, monkeypatch):
    monkeypatch.setattr("ascmm.report.exporting.export", lambda *_: bytearray(2**62))
    assert error_of("export out.db") == "Error: out of memory\n"


def export_until_killed(name):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    export("tuned.db", name)


@pytest.mark.parametrize("name", ["snapshot.db", "new.csv"])
def test_a_killed_export_changes_no_file_and_a_later_output_removes_its_draft(tmp_path, name):
    before = contents(tmp_path)
    (exporter := start(export_until_killed, name)).join()
    assert exporter.exitcode == -signal.SIGKILL
    (draft,) = contents(tmp_path).keys() - before.keys()
    os.utime(draft, (0, 0))
    publish(Path("other.csv"), "whole")
    assert contents(tmp_path) == before | {"other.csv": b"whole"}


def die_in_a_commit(name, journal_mode):
    connection = sqlite3.connect(name, isolation_level=None)
    connection.execute(f"PRAGMA journal_mode = {journal_mode}")
    connection.execute("UPDATE winners SET trials = 7")
    connection.execute("PRAGMA cache_size = 1")
    connection.execute("BEGIN")
    connection.execute("DELETE FROM winners")
    connection.execute("INSERT INTO configs VALUES (1, zeroblob(1000000))")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
@pytest.mark.parametrize("new_file", ["export over it", "export after deleting it", "database after deleting it"])
def test_an_old_journal_is_never_replayed_into_a_new_file(tmp_path, caplog, journal_mode, new_file):
    source = run(Path("source.db"), expected := winner(16, 5.0))
    start(die_in_a_commit, "snapshot.db", journal_mode).join()
    assert list(tmp_path.glob("snapshot.db-*"))
    if "deleting" in new_file:
        Path("snapshot.db").unlink()
    if "export" in new_file:
        export(source, "snapshot.db")
    else:
        run("snapshot.db", expected)
    assert not list(tmp_path.glob("snapshot.db-*"))
    assert read_winners("snapshot.db") == [expected] and not caplog.text
