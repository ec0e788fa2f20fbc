"""What failed is remembered by databases, snapshots and merges, and nothing private is published with it."""

import itertools
import platform
import random
import shutil
from dataclasses import replace

import pytest

from ascmm.db.merging import merge
from ascmm.db.pruning import prune
from ascmm.db.reader import read_findings, read_winners
from ascmm.db.store import Store
from ascmm.db.verdicts import RETRY
from ascmm.problems import KernelProblem, Origin, Problem, Shape
from ascmm.records import Measurement, Verdict
from ascmm.report.exporting import export
from ascmm.report.page import write_page
from ascmm.report.results import stored_sections
from tests.db.samples import PROBLEM, SIM, TOOLCHAIN, config, execute, run, shapes_in, trial, winner
from tests.released import HERE

UPGRADED = replace(TOOLCHAIN, cann="9.0")


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuned.db"


def snapshot_of(db, name="snapshot.db"):
    export(db, db.with_name(name))
    return db.with_name(name)


def failed(path):
    return {(each.config["tile_m"], each.status) for each in read_findings(path).failures}


def withdraw(db, problem=PROBLEM):
    with Store(db) as store:
        store.drop_winner(problem, SIM)


def test_failures_outlive_a_prune_a_snapshot_and_a_merge(db, tmp_path):
    run(db, trial(16, status="wrong"), trial(32, status="timeout"), trial(48, 5.0), winner(48, 5.0))
    withdraw(db)
    prune(db, keep_days=0)
    merge(tmp_path / "all.db", [snapshot_of(db)])
    for path in (db, tmp_path / "snapshot.db", tmp_path / "all.db", snapshot_of(tmp_path / "all.db", "again.db")):
        assert failed(path) == {(16, "wrong"), (32, "timeout"), (48, "withdrawn")}
        assert Verdict(PROBLEM, SIM, config(16), TOOLCHAIN, "wrong") in read_findings(path).failures


def test_a_later_win_ends_a_failure_but_wrong_numbers_need_a_retry_or_another_toolchain(db):
    run(db, trial(16, status="wrong"), trial(32, status="crashed"), trial(48, status="wrong"))
    run(db, winner(16, 5.0), winner(32, 5.0), winner(48, 5.0, provenance=UPGRADED))
    assert failed(snapshot_of(db)) == {(16, "wrong")}
    for command, left in (("tune", {(16, "wrong")}), (RETRY, set())):
        with Store(db) as store:
            store.begin_run(command)
            store.add_trials([replace(trial(16), measurement=Measurement("ok", 5.0, checked=True))])
        assert failed(db) == failed(snapshot_of(db)) == left


def test_a_snapshot_holds_the_configs_of_a_users_kernel_that_passed(db):
    relu = {"problem": KernelProblem("relu", {"n": 8})}
    run(db, trial(16, 6.0, **relu), trial(32, 5.0, **relu), trial(48, 4.0, **relu), trial(64, 1.0))
    run(db, trial(48, status="wrong", **relu))
    assert [each.config for each in read_findings(snapshot_of(db)).passes] == [config(32), config(16)]


def test_another_hosts_copy_of_a_withdrawn_winner_does_not_take_its_place(db, tmp_path):
    merge(db, sources := [run(tmp_path / "a.db", winner(16, 5.0)), run(tmp_path / "b.db", winner(16, 5.1))])
    withdraw(run(db, trial(16, status="wrong", provenance=UPGRADED)))
    merge(db, sources)
    assert read_winners(db) == []


@pytest.mark.parametrize("seed", range(2))
def test_nightly_snapshots_merge_in_any_order_to_the_last_nights_winners(db, tmp_path, seed):
    choose, nights = random.Random(seed).choice, []
    for night in range(3):
        with Store(db) as store:
            for problem in (Problem(m, 16, 16) for m in range(1, 7)):
                for old in (each for each in store.winners() if each.problem == problem and choose([0, 1])):
                    store.drop_winner(problem, SIM)
                    store.add_trials(
                        [trial(old.config["tile_m"], status=choose(["wrong", "timeout"]), problem=problem)]
                    )
                for tile_m in range(choose([0, 1, 2])):
                    store.set_winner(winner(2 * night + tile_m, 1.0 + night, problem=problem))
        nights.append(snapshot_of(db, f"night{night}.db"))
    for first, *others in itertools.permutations(nights):
        merged = shutil.copy(first, tmp_path / "merged.db")
        for other in others:
            merge(merged, [other])
        assert list(map(set, read_findings(merged))) == list(map(set, read_findings(db)))
    assert failed(db)


@pytest.mark.parametrize("host", ["host", "'another'"])
@pytest.mark.parametrize("has_successor", [True, False])
def test_a_released_snapshot_shows_that_its_host_took_an_earlier_winner_back(tmp_path, host, has_successor):
    """On the second night each winner is gone, or a slower one that replaces nothing stands in its place."""
    first, second = (shutil.copy(HERE / "0002/snapshot.db", tmp_path / name) for name in ("1.db", "2.db"))
    later = "at_ns = at_ns + 1e14, uuid = randomblob(16), run_id = -run_id"
    for statement in (
        f"UPDATE runs SET id = -id, ended_ns = ended_ns + 1e14, host = {host}",
        f"UPDATE shapes SET {later}",
        f"UPDATE winners SET {later}, replaces = NULL, latency_us = latency_us * 2",
        f"DELETE FROM winners WHERE {not has_successor}",
    ):
        execute(second, statement)
    for older, newer in ((first, second), (second, first)):
        merged = shutil.copy(older, tmp_path / "merged.db")
        merge(merged, [newer])
        merge(again := tmp_path / f"again-{older.name}", [snapshot_of(merged)])
        assert set(read_winners(merged)) == set(read_winners(again))
        assert set(read_winners(merged)) == set(read_winners(second if host == "host" else first))


def test_a_withheld_winner_does_not_come_back_by_a_merge(db, tmp_path):
    run(db, kept := winner(16, 5.0), winner(32, 6.0, problem=replace(PROBLEM, m=32)))
    with Store(db, read_only=True) as store:
        (tmp_path / "part.db").write_bytes(store.snapshot(only=[kept]))
    merge(tmp_path / "all.db", [tmp_path / "part.db"])
    assert read_winners(tmp_path / "part.db") == read_winners(tmp_path / "all.db") == [kept]


def test_withholding_a_winner_does_not_hide_that_an_earlier_one_was_withdrawn(db, tmp_path):
    first = snapshot_of(run(db, winner(16, 5.0)))
    withdraw(db)
    with Store(run(db, winner(32, 6.0)), read_only=True) as store:
        (tmp_path / "part.db").write_bytes(store.snapshot(only=[]))
    merge(tmp_path / "all.db", [first, tmp_path / "part.db"])
    assert (read_winners(tmp_path / "all.db"), failed(tmp_path / "all.db")) == ([], {(16, "withdrawn")})


def test_nothing_published_names_a_host_or_a_folder_and_models_stay_apart(db, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "secret-box.example")
    reason = "bisheng -I/opt/secret/include '/home/secret user/my secret/k.cpp:3' on secret-box, in /home/secret: 1/2"
    sources = "/secret/a/shapes.csv", "/secret/b/shapes.csv", "/secret/Qwen/config.json"
    shapes = [Shape(PROBLEM, "up", 2 + i, Origin(source, "#1")) for i, source in enumerate(sources)]
    with Store(run(db, *shapes, trial(32, status="crashed", reason=reason), winner(16, 5.0))) as store:
        store.add_shapes([replace(shapes[0], problem=Problem(1, 1, 1))], SIM, skipped=reason)
    monkeypatch.undo()
    write_page(db, tmp_path / "out.html")
    for name in ("out.db", "out.csv", "out.json"):
        export(db, tmp_path / name)
    assert [path.name for path in tmp_path.glob("out.*") if b"secret" in path.read_bytes()] == []
    assert all(part in (tmp_path / "out.html").read_text() for part in ("k.cpp:3", "1/2"))

    def models(path):
        with Store(path, read_only=True) as store:
            return sorted((step.model, len(step.rows)) for step in stored_sections(store)[0].steps if step.m == 16)

    assert models(tmp_path / "out.db") == [("Qwen", 1), ("shapes.csv", 1), ("shapes.csv (2)", 1)]
    merge(tmp_path / "all.db", [tmp_path / "out.db", db])
    assert models(tmp_path / "all.db") == models(db)
    with Store(tmp_path / "all.db") as store:
        assert shapes_in(store, SIM) == [Shape(PROBLEM, "up", 9)]
        assert store.trials(PROBLEM, SIM)[0].measurement.reason == reason
