"""The way to the next format, tried with a made-up migration on the released database."""

import shutil
import signal
import sqlite3
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import ascmm
from ascmm.db import formats, migrations
from ascmm.db.reader import read_findings, read_winners
from ascmm.db.rows import row_id
from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.hardware import SHIPPED_PROFILE, load_profile
from ascmm.problems import Problem
from tests.db.samples import contents, execute, shapes_in, start
from tests.released import HERE

NEXT = f"{int(formats.FORMAT) + 1:04}"
MIGRATION = f"""
import os, signal
from alembic import op

revision, down_revision = {NEXT!r}, {formats.FORMAT!r}

def upgrade():
    op.execute("PRAGMA cache_size = 1")  # so that half of the change reaches the file
    op.execute("PRAGMA cache_spill = 1")
    op.execute("ALTER TABLE trials ADD COLUMN note TEXT")
    op.execute("UPDATE trials SET note = hex(zeroblob(2000))")
    if os.environ.get("KILL_THE_MIGRATION"):
        os.kill(os.getpid(), signal.SIGKILL)
    op.execute("ALTER TABLE runs ADD COLUMN note TEXT")
"""


@pytest.fixture
def db(tmp_path, tmp_path_factory, monkeypatch):
    scripts = shutil.copytree(migrations.__path__[0], tmp_path_factory.mktemp("next") / "migrations")
    (scripts / "versions" / f"{NEXT}_notes.py").write_text(MIGRATION)
    monkeypatch.setattr(migrations, "SCRIPT_LOCATION", str(scripts))
    monkeypatch.setattr(formats, "FORMAT", NEXT)
    return Path(shutil.copy(HERE / "tuned.db", tmp_path))


def held(db):
    with Store(db, read_only=True) as store:
        return set(read_winners(db)), shapes_in(store), list(store.all_trials())


def format_of(db):
    with closing(sqlite3.connect(db)) as connection:
        return formats.format_of(connection)


def test_readers_leave_an_older_file_as_it_is_and_a_writer_migrates_it(db, tmp_path):
    files, before = contents(tmp_path), held(db)
    assert all(before) and contents(tmp_path) == files
    Store(db).close()
    assert (format_of(db), held(db)) == (NEXT, before)


def test_a_migration_killed_half_way_loses_nothing_and_runs_again(db, tmp_path, monkeypatch):
    released, before = db.read_bytes(), held(db)
    with monkeypatch.context() as patch:
        patch.setenv("KILL_THE_MIGRATION", "1")
        (writer := start(Store, db)).join()
    assert writer.exitcode == -signal.SIGKILL
    files = contents(tmp_path)
    assert files["tuned.db"] != released
    assert held(db) == before and contents(tmp_path) == files
    assert format_of(db) == "0001" and db.read_bytes() == released
    Store(db).close()
    assert (format_of(db), held(db)) == (NEXT, before)


def test_several_writers_may_meet_an_older_file_at_once(db):
    writers = [start(Store, db) for _ in range(3)]
    assert [writer.join() or writer.exitcode for writer in writers] == [0] * 3
    assert format_of(db) == NEXT


def test_a_newer_file_asks_for_a_newer_ascmm(db, monkeypatch):
    Store(db).close()
    monkeypatch.undo()
    with pytest.raises(InputError, match=f"format {NEXT} is newer .* upgrade ascmm"):
        ascmm.load(db)


def test_an_outdated_id_and_a_hosts_failure_read_alike_before_and_after_the_migration(tmp_path, caplog):
    """Format 0001 digested a bias of 1 as it was passed, and stored the crashes that the host had caused."""
    db = shutil.copy(HERE / "tuned.db", tmp_path)
    old, biased = read_winners(db)[0], Problem(16, 4096, 4096, bias=True)
    old_id, outdated_id = row_id(old.problem), 2046820998602926377
    execute(db, f"INSERT INTO problems VALUES ({outdated_id}, 16, 4096, 4096, 'fp16', 'fp16', 1, 'nk')")
    for table in ("shapes", "trials", "winners", "winner_history"):
        execute(db, f"UPDATE {table} SET problem_id = {outdated_id} WHERE problem_id = {old_id}")
    execute(db, "UPDATE trials SET status = 'crashed', reason = 'OSError: [Errno 28]' WHERE status = 'wrong'")
    before = held(db)
    with Store(db, read_only=True) as store:
        assert store.trials(biased, old.target)
    assert {trial.measurement.status for trial in before[2]} == {"ok"}
    assert "crashed" not in {each.status for each in read_findings(db).failures}
    with Store(db) as store:
        assert held(db) == before
        store.set_winner(new := replace(old, problem=biased, latency_us=1.0))
        assert [each for each in store.winners(old.target) if each.problem == biased] == [new]
    assert not caplog.text


def test_a_profile_that_lacks_a_constant_takes_the_shipped_one(tmp_path):
    name = next(iter(asdict(SHIPPED_PROFILE)))
    (path := tmp_path / "profile.json").write_text(f'{{"{name}": 123}}')
    assert asdict(load_profile(path)) == asdict(SHIPPED_PROFILE) | {name: 123}
    for text, cause in (("{}", "not a profile"), ('{"results": 1}', "unknown constants: results")):
        path.write_text(text)
        with pytest.raises(InputError, match=cause):
            load_profile(path)
