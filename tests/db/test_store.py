import re
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from alembic.script import ScriptDirectory
from hypothesis import given
from hypothesis import strategies as st

from ascmm.db import formats, migrations, schema
from ascmm.db.reader import read_winners
from ascmm.db.rows import row_id
from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.problems import Origin, Problem, Shape
from ascmm.records import Config, Measurement, Provenance, Trial
from tests.db.samples import NPU, PROBLEM, SIM, TOOLCHAIN, config, contents, run, shapes_in, trial, winner
from tests.released import HERE


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "tuned.db") as store:
        yield store


def test_any_trial_comes_back_as_it_went_in(store):
    times = st.floats(0, 1e9)
    measurements = st.builds(
        Measurement,
        st.sampled_from(["ok", "illegal", "wrong", "crashed", "timeout"]),
        st.floats(1e-3, 1e9),
        st.text() | st.just("'); DROP TABLE trials; --"),
        st.lists(times).map(tuple),
        st.dictionaries(st.text(), times),
        st.booleans(),
    )
    problems = st.builds(Problem, *[st.integers(1, 2**31)] * 3, bias=st.booleans())

    @given(problems, st.dictionaries(st.text(), st.integers()), measurements)
    def round_trip(problem, knobs, measurement):
        given = Trial(problem, NPU, Config(knobs, family="mine"), TOOLCHAIN, measurement)
        store.add_trials([given])
        assert store.trials(problem, NPU)[-1] == given

    round_trip()


def test_a_winner_keeps_every_figure_and_the_order_of_its_knobs(store):
    figures = {"spread_us": 0.5, "baseline_us": 12.0, "vendor_us": 11.0, "bounding_pipe": "mte2", "tied": True}
    given = winner(16, 10.0, problem=replace(PROBLEM, bias=True), search="digest", trials=64, **figures)
    store.set_winner(given)
    assert repr(read_winners(store.path)) == repr(store.winners()) == repr([given])


def test_no_part_of_the_key_collides(store):
    changes = [{"m": 17}, {"n": 16}, {"k": 16}, {"dtype": "bf16"}, {"out_dtype": "fp32"}, {"bias": True}]
    keys = [(replace(PROBLEM, **change), SIM) for change in [{}, *changes, {"layout": "nz"}]]
    changes = [{"backend": "npu"}, {"soc": "Ascend910B4"}, {"cores": 16}, {"cache": "warm"}]
    keys += [(PROBLEM, replace(SIM, **change)) for change in changes]
    for index, (problem, target) in enumerate(keys):
        store.add_trials([trial(index, 1.0, problem=problem, target=target)])
        store.set_winner(winner(index, 1.0, problem=problem, target=target))
    expected = {key: config(index) for index, key in enumerate(keys)}
    assert {(each.problem, each.target): each.config for each in read_winners(store.path)} == expected
    assert {key: only.config for key in keys for (only,) in [store.trials(*key)]} == expected
    assert [each.target for each in store.all_trials("npu")] == [NPU]
    assert [each.target for each in store.winners(NPU)] == [NPU]


def test_trials_stay_in_order_when_the_clock_is_set_back(store, monkeypatch):
    store.add_trials([trial(16, 5.0), trial(32, 6.0)])
    monkeypatch.setattr(time, "time_ns", lambda: 1)
    store.add_trials([trial(16, status="wrong")])
    assert store.trials(PROBLEM, SIM) == [trial(16, 5.0), trial(32, 6.0), trial(16, status="wrong")]


def test_the_order_of_its_knobs_does_not_make_another_config():
    shuffled = Config(reversed(config(16).items()))
    assert row_id.__wrapped__(shuffled) == row_id(config(16))


def test_a_winner_is_replaced_and_dropped(store):
    store.set_winner(winner(16, 5.0))
    store.set_winner(winner(32, 6.0))
    assert read_winners(store.path) == [winner(32, 6.0)]
    store.drop_winner(PROBLEM, SIM)
    assert read_winners(store.path) == []


def test_a_workload_adds_up_within_a_run_and_not_across_runs(store):
    other = Shape(Problem(1, 16, 16), "head")
    for _ in range(2):
        store.add_shapes([Shape(PROBLEM, "k", 32), other, Shape(PROBLEM, "v", 32)], SIM)
    assert shapes_in(store, SIM) == [Shape(PROBLEM, "k, v", 64), other]
    assert shapes_in(store, NPU) == []


def test_a_listed_shape_keeps_its_time_from_the_users_profile(store):
    origin = Origin("kernel_details.csv", "#1")
    store.add_shapes([Shape(PROBLEM, "k", 2, origin._replace(profiled_us=7.5)), Shape(PROBLEM, "v", 3, origin)], SIM)
    assert [each.shape.origin.profiled_us for each in store.listings(SIM)] == [7.5, None]
    assert shapes_in(store, SIM) == [Shape(PROBLEM, "k, v", 5)]


def test_threads_share_a_store(store):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda tile_m: store.add_trials([trial(tile_m, 1.0)]), range(48)))
    assert sorted(each.config["tile_m"] for each in store.trials(PROBLEM, SIM)) == list(range(48))


def test_reading_makes_and_changes_nothing(tmp_path):
    path = run(tmp_path / "a ?#%b.db", trial(16, 5.0), winner(16, 5.0))
    before = contents(tmp_path)
    with Store(path, read_only=True) as store:
        assert store.winners() == read_winners(path) == [winner(16, 5.0)]
        with pytest.raises(InputError, match="read-only"):
            store.set_winner(winner(32, 4.0))
    for options in ({"read_only": True}, {"create": False}):
        with pytest.raises(InputError, match=r"missing\.db: no such database"):
            Store(tmp_path / "missing.db", **options)
    assert contents(tmp_path) == before


def test_the_reader_imports_only_the_standard_library(store):
    script = f"""
import sys
before = set(sys.modules)
from ascmm.db.reader import read_findings
read_findings({str(store.path)!r})
print(*{{name.split(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["ascmm"]


def layout_of(path):
    with closing(sqlite3.connect(path)) as connection:
        tables = connection.execute("SELECT name, sql FROM sqlite_master WHERE name NOT LIKE '%alembic%'")
        return {name: sorted(re.findall(r"\w+", sql)) for name, sql in tables} | {
            f"order of {name}": connection.execute(f"PRAGMA table_info({name})").fetchall()
            for name in schema.metadata.tables
        }


def test_a_migrated_file_has_the_tables_of_a_new_one(store, tmp_path):
    Store(oldest := shutil.copy(HERE / "tuned.db", tmp_path / "oldest.db")).close()
    assert layout_of(store.path) == layout_of(oldest)
    assert ScriptDirectory(migrations.__path__[0]).get_current_head() == formats.FORMAT


def test_ids_are_those_of_released_files():
    records = (PROBLEM, SIM, Provenance(pyasc="1.1.1"), config(16))
    assert [row_id(record) for record in records] == [
        -3347501787412121836,
        -1668473736605760486,
        -2381982711496273913,
        -4651091594603824433,
    ]
