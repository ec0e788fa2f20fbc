"""Many writers, kills, full disks and bad files."""

import errno
import itertools
import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from dataclasses import replace

import pytest

import ascmm
from ascmm import provenance
from ascmm.db.merging import merge
from ascmm.db.pruning import prune
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.errors import AscmmError, InputError
from ascmm.records import Winner
from ascmm.search_spaces import default_config, fingerprint
from tests.db.samples import NPU, PROBLEM, SIM, contents, execute, fork, run, start, stored_trials, trial, winner


def tiles(path):
    return sorted(each.config["tile_m"] for each in stored_trials(path))


@pytest.fixture
def db(tmp_path):
    return run(tmp_path / "tuned.db", trial(0, 5.0), winner(0, 5.0))


@pytest.mark.parametrize("hard_links", [True, False])
def test_eight_processes_create_and_write_one_file(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr("pathlib.Path.hardlink_to", refuse)
    path, barrier = tmp_path / "tuned.db", fork.Barrier(8)

    def write(worker):
        barrier.wait()
        with Store(path) as store:
            for tile_m in range(worker, 160, 8):
                store.add_trials([trial(tile_m, 1.0)])
                store.set_winner(winner(tile_m, 1.0))

    processes = [start(write, worker) for worker in range(8)]
    assert [process.join() or process.exitcode for process in processes] == [0] * 8
    assert tiles(path) == list(range(160))
    assert list(tmp_path.iterdir()) == [path]


def hold_half_a_commit(path, lock):
    """Start a process that deletes the winners, and neither commits nor ends."""
    holding = fork.Event()

    def hold():
        connection = sqlite3.connect(path, isolation_level=None)
        connection.execute("PRAGMA cache_size = 1")
        connection.execute(f"BEGIN {lock}")
        connection.execute("DELETE FROM winners")
        if lock == "EXCLUSIVE":  # overflow the cache, so that the change reaches the file
            connection.execute("INSERT INTO configs VALUES (1, zeroblob(1000000))")
        holding.set()
        signal.pause()

    holder = start(hold)
    assert holding.wait(60)
    return holder


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_while_a_writer_holds_the_lock_lookups_answer_and_writers_wait(db, lock):
    holder = hold_half_a_commit(db, lock)
    writer = start(run, db, trial(1, 4.0))
    assert read_winners(db) == [winner(0, 5.0)]
    writer.join(0.3)
    assert writer.is_alive()
    holder.kill()
    writer.join()
    assert tiles(db) == [0, 1]


def test_a_commit_cut_short_is_read_past_without_a_write(db, tmp_path):
    holder = hold_half_a_commit(db, "EXCLUSIVE")
    holder.kill()
    holder.join()
    before = contents(tmp_path)
    assert "tuned.db-journal" in before
    assert read_winners(db) == [winner(0, 5.0)]
    assert tiles(db) == [0]
    assert contents(tmp_path) == before


def test_twenty_kills_lose_nothing_that_was_acknowledged(db):
    acknowledged, moments = fork.RawValue("i", 0), random.Random(0)

    def write(first):
        with Store(db) as store:
            for tile_m in itertools.count(first):
                store.add_trials([trial(tile_m, 1.0)])
                store.set_winner(winner(tile_m, 1.0))
                acknowledged.value = tile_m

    stored = [0]
    for _ in range(20):
        writer = start(write, len(stored))
        while acknowledged.value < len(stored) and writer.is_alive():
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.02))
        writer.kill()
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
        stored = tiles(db)
        assert stored == list(range(len(stored)))
        assert stored[-1] >= read_winners(db)[0].config["tile_m"] >= acknowledged.value


def test_the_file_of_an_open_run_can_be_copied_alone_to_a_read_only_folder(db, tmp_path):
    folder = tmp_path / "image"
    folder.mkdir()
    with Store(db) as store:
        store.set_winner(winner(1, 4.0))
        shutil.copy(db, folder)
    folder.chmod(0o555)
    script = "import os, ascmm; print(os.access('.', os.W_OK), ascmm.load('tuned.db').winners[0].latency_us)"
    like_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    output = subprocess.check_output([*like_a_user, sys.executable, "-c", script], cwd=folder, text=True)
    assert output.split() == ["False", "4.0"]


def test_a_full_disk_is_named_and_loses_only_the_trial_in_flight(db):
    acknowledged, messages = fork.RawValue("i", 0), fork.SimpleQueue()

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (db.stat().st_size + 10_000,) * 2)
        with pytest.raises(AscmmError) as error, Store(db) as store:
            for tile_m in range(1, 1000):
                store.add_trials([trial(tile_m, status="crashed", reason="x" * 800)])
                acknowledged.value = tile_m
        messages.put(str(error.value))

    process = start(fill)
    process.join()
    assert process.exitcode == 0
    message = messages.get()
    assert str(db) in message and "full" in message
    assert tiles(db) == list(range(acknowledged.value + 1)) != [0]


SPOILERS = {
    "empty": (lambda path: path.write_bytes(b""), "is empty"),
    "one byte": (lambda path: path.write_bytes(b"\n"), "not an ascmm database"),
    "text": (lambda path: path.write_text("m,n,k\n" * 100), "not an SQLite file"),
    "half": (lambda path: os.truncate(path, path.stat().st_size // 2), "cut short"),
    "last byte gone": (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short"),
    "foreign": (lambda path: path.unlink() or execute(path, "CREATE TABLE trials (x)"), "another program"),
    "foreign WAL": (lambda path: path.unlink() or execute(path, "PRAGMA journal_mode = WAL"), "another program"),
    "newer": (lambda path: execute(path, "UPDATE alembic_version SET version_num = '0999'"), "0999 is newer"),
}


@pytest.mark.parametrize("spoil, cause", SPOILERS.values(), ids=SPOILERS)
def test_a_bad_file_is_named_and_left_alone(db, tmp_path, spoil, cause):
    good = shutil.copy(db, tmp_path / "good.db")
    spoil(db)
    before = contents(tmp_path)
    for use in (
        read_winners,
        Store,
        ascmm.trials,
        lambda path: merge(path, [good]),
        lambda path: merge(tmp_path / "new.db", [good, path]),
        lambda path: prune(path, keep_days=0),
    ):
        with pytest.raises(InputError, match=rf"tuned\.db: .*{cause}"):
            use(db)
    assert contents(tmp_path) == before


def test_the_command_line_names_a_bad_file_and_exits_2(cli, tmp_path):
    (tmp_path / "tuned.db").touch()
    result = cli("export", "winners.db")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "Error: tuned.db: the file is empty, not an ascmm database\n"
    assert contents(tmp_path) == {"tuned.db": b""}


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match=r"the folder .*nowhere does not exist"):
        Store(tmp_path / "nowhere" / "tuned.db")


@pytest.mark.parametrize("part", ["cann", "pyasc", "kernel"])
def test_a_row_of_another_toolchain_is_kept_but_not_served_as_current(tmp_path, part):
    config = default_config(PROBLEM, NPU)
    today = provenance.current("npu", fingerprint(config.family))
    for stored, stale in ((today, False), (replace(today, **{part: "other"}), True)):
        path = run(tmp_path / "tuned.db", Winner(PROBLEM, NPU, config, stored, 5.0))
        choice = ascmm.load(path).lookup(PROBLEM.m, PROBLEM.n, PROBLEM.k)
        assert (choice.source, choice.stale) == ("exact", stale)


def test_a_row_of_another_chip_is_not_served(tmp_path):
    path = run(tmp_path / "tuned.db", winner(16, 5.0, target=replace(SIM, soc="Ascend910B4")))
    with pytest.raises(InputError, match="Ascend910B4"):
        ascmm.load(path, soc="Ascend910B3")
