"""Damage that SQLite does not notice: the sound rows are served, or the file is refused by name."""

import logging
import shutil
from collections import Counter
from dataclasses import replace

import pytest

import ascmm
from ascmm.db.merging import merge
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.problems import Shape
from ascmm.report.exporting import export
from benchmarks import bit_flips
from tests.db.samples import NPU, PROBLEM, SIM, execute, run, stored_trials, trial, winner
from tests.released import HERE

OTHER = replace(PROBLEM, m=32)
SOUND, SPOILT = winner(16, 5.0), winner(32, 6.0, problem=OTHER, target=NPU)


@pytest.fixture
def db(tmp_path):
    return run(tmp_path / "tuned.db", Shape(PROBLEM), trial(16, 5.0), trial(32, 6.0, problem=OTHER), SOUND, SPOILT)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM configs WHERE json LIKE '%32%'",
        "UPDATE configs SET json = substr(json, 1, 20) WHERE json LIKE '%32%'",
        "UPDATE configs SET json = replace(json, '32', '33')",
        "UPDATE configs SET json = '[1]' WHERE json LIKE '%32%'",
        "UPDATE configs SET json = CAST(x'ff' AS TEXT) WHERE json LIKE '%32%'",
        "DELETE FROM problems WHERE m = 32",
        "UPDATE problems SET m = 'many' WHERE m = 32",
        "UPDATE targets SET soc = 'Ascend910B4' WHERE backend = 'npu'",
        "UPDATE winners SET provenance_id = 1 WHERE latency_us = 6",
        "UPDATE winners SET latency_us = 0 WHERE latency_us = 6",
        "UPDATE winners SET latency_us = 1e999 WHERE latency_us = 6",
        "UPDATE winners SET baseline_us = 'slow' WHERE latency_us = 6",
    ],
)
def test_a_damaged_row_is_left_out_with_a_warning(db, tmp_path, caplog, damage):
    execute(db, damage)
    assert read_winners(db) == [SOUND]
    assert "tuned.db: the database is damaged" in caplog.text
    assert [export(db, tmp_path / name) for name in ("out.csv", "out.db")] == [1, 1]
    assert read_winners(tmp_path / "out.db") == [SOUND]
    merge(tmp_path / "salvaged.db", [db])
    caplog.clear()
    assert trial(16, 5.0) in stored_trials(tmp_path / "salvaged.db")
    assert not caplog.text


def test_tuning_again_mends_a_damaged_row(db):
    execute(db, "UPDATE configs SET json = '{' WHERE json LIKE '%32%'")
    assert set(read_winners(run(db, SPOILT))) == {SOUND, SPOILT}


@pytest.mark.parametrize("damage", ["samples_us = '[1'", "samples_us = '1'", "pipe_shares = '[1]'", "latency_us = 0"])
def test_a_damaged_trial_is_left_out(db, damage):
    execute(db, f"UPDATE trials SET {damage} WHERE latency_us = 6")
    assert stored_trials(db) == [trial(16, 5.0)]
    assert len(ascmm.trials(db)) == 1


def test_a_trial_is_checked_when_it_is_read_and_not_when_the_file_is_opened(db, caplog):
    execute(db, "UPDATE trials SET samples_us = '[1' WHERE latency_us = 6")
    with Store(db) as store:
        assert store.trials(PROBLEM, SIM) == [trial(16, 5.0)] and not caplog.text
        assert store.trials(OTHER, SIM) == [] and "damaged" in caplog.text
    with pytest.raises(InputError, match="damaged"):
        merge(db, [HERE / "snapshot.db"])


def test_damage_that_leaves_no_winner_is_an_error_and_a_reload_keeps_the_old_table(db):
    table = ascmm.load(db, backend="sim")
    execute(db, "DELETE FROM configs")
    with pytest.raises(InputError, match=r"tuned\.db: .*damaged"):
        ascmm.load(db)
    assert not table.reload()
    assert table.winners == [SOUND]


def test_no_zeroed_page_loses_a_winner_in_silence(tmp_path, caplog):
    content, whole = bit_flips.SNAPSHOT.read_bytes(), read_winners(bit_flips.SNAPSHOT)
    for start in range(0, len(content), 1024):
        (path := tmp_path / "zeroed.db").write_bytes(content[:start] + bytes(1024) + content[start + 1024 :])
        caplog.clear()
        try:
            assert (found := read_winners(path)) == whole or (found and "damaged" in caplog.text)
        except InputError as error:
            assert "zeroed.db" in str(error)


def test_flipped_bits_raise_nothing_raw_and_sound_rows_are_served(tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    winners, served = bit_flips.servable_winners(bit_flips.SNAPSHOT), Counter()
    for index, path in enumerate(bit_flips.flipped_copies(bit_flips.SNAPSHOT, tmp_path, 200)):
        served[count := bit_flips.serve(path, winners)] += 1
        if count != len(winners) and index < 30:
            bit_flips.run_commands(path, page=False)
    assert served[len(winners)] > 140
    assert served[len(winners) - 1] > 4


@pytest.mark.parametrize("name", ["tuned.db", "snapshot.db", "0002/tuned.db", "0002/snapshot.db"])
def test_no_row_of_a_released_file_counts_as_damaged(tmp_path, name):
    with Store(shutil.copy(HERE / name, tmp_path)) as store:
        store.check_whole()
        assert not store.damaged
