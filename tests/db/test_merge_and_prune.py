import itertools
import random
import shutil
import time
from dataclasses import replace

import pytest

import ascmm
from ascmm.db.merging import Merged, merge
from ascmm.db.pruning import prune
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.problems import Problem, Shape
from ascmm.report.exporting import export
from tests.db.samples import NPU, PROBLEM, SIM, TOOLCHAIN, contents, run, shapes_in, stored_trials, trial, winner


@pytest.fixture
def a(tmp_path):
    return tmp_path / "a.db"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b.db"


def merged_winners(*sources):
    """The winners after a merge, which must be the same in both directions."""
    outcomes = []
    for order in (sources, sources[::-1]):
        path = sources[0].with_name("merged.db")
        path.unlink(missing_ok=True)
        for source in order:
            merge(path, [source])
        outcomes.append(set(read_winners(path)))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def test_merging_keeps_every_trial_once_and_a_second_time_changes_no_byte(cli, tmp_path, a, b):
    run(a, Shape(PROBLEM, "old name"), trial(16, 5.0), winner(16, 5.0))
    shutil.copy(a, b)  # both hosts start from one file
    run(a, trial(32, 6.0))
    run(b, Shape(PROBLEM, "qkv", 32), trial(32, 6.0), trial(64, 4.0), winner(64, 4.0))
    sources = contents(tmp_path)
    assert cli("merge", "--db", "all.db", a, b).stdout == "all.db: 4 trials added, 1 winners changed.\n"
    before = contents(tmp_path)
    assert merge(tmp_path / "all.db", [b, a, tmp_path / "all.db"]) == Merged(0, 0)
    assert contents(tmp_path) == before == before | sources
    with Store(tmp_path / "all.db") as store:
        assert list(store.all_trials()) == [trial(16, 5.0), trial(32, 6.0), trial(32, 6.0), trial(64, 4.0)]
        assert shapes_in(store) == [Shape(PROBLEM, "qkv", 32)]


def test_the_faster_winner_stands_and_targets_stay_apart(a, b):
    run(a, winner(16, 5.0), winner(16, 9.0, target=NPU))
    run(b, winner(32, 6.0))
    assert merged_winners(a, b) == {winner(16, 5.0), winner(16, 9.0, target=NPU)}


@pytest.mark.parametrize("part", ["cann", "pyasc", "simulator", "profile", "kernel"])
def test_the_newer_toolchain_stands_even_if_slower_and_the_old_host_tunes_on(a, b, part):
    upgraded = winner(32, 6.0, provenance=replace(TOOLCHAIN, **{part: "newer"}))
    run(a, winner(16, 5.0))
    run(b, upgraded)
    run(a, winner(64, 4.0))
    assert merged_winners(a, b) == {upgraded}


def test_the_kernel_of_another_family_is_not_a_newer_version(a, b):
    run(a, winner(16, 5.0))
    run(b, winner(32, 6.0, family="mdl", provenance=replace(TOOLCHAIN, kernel="mdl's")))
    assert merged_winners(a, b) == {winner(16, 5.0)}


def test_a_config_that_any_host_found_wrong_never_stands(a, b):
    run(b, trial(16, status="wrong"))
    run(a, trial(16, 5.0), winner(16, 5.0))
    assert merged_winners(a, b) == set()
    run(b, winner(32, 6.0))
    assert merged_winners(a, b) == {winner(32, 6.0)}


def test_being_wrong_under_another_toolchain_is_not_held_against_a_config(a, b):
    run(b, trial(16, status="wrong", provenance=replace(TOOLCHAIN, cann="8.1")))
    assert merged_winners(run(a, winner(16, 5.0)), b) == {winner(16, 5.0)}


def test_what_a_host_took_back_does_not_linger_from_an_earlier_merge(a, b):
    merge(b, [run(a, winner(16, 5.0))])
    merge(b, [run(a, winner(32, 5.5), winner(16, 7.0))])
    assert read_winners(b) == [winner(16, 7.0)]
    with Store(a) as store:
        store.drop_winner(PROBLEM, SIM)
    assert merge(b, [a]) == Merged(0, 1)
    assert read_winners(b) == []


def test_a_snapshot_merges_in_and_is_merged_into(tmp_path, a, b):
    export(run(a, winner(16, 5.0)), snapshot := tmp_path / "snapshot.db")
    assert merged_winners(snapshot, run(b, winner(32, 6.0))) == {winner(16, 5.0)}
    merge(snapshot, [b])
    assert read_winners(snapshot) == [winner(16, 5.0)]


@pytest.mark.parametrize("seed", range(3))
def test_random_histories_merge_alike_in_every_order(tmp_path, seed):
    choose = random.Random(seed).choice
    hosts = [tmp_path / f"{name}.db" for name in "abc"]
    for host in hosts * 3:
        with Store(host) as store:
            for m in range(1, 6):
                key = {"problem": Problem(m, 16, 16), "provenance": replace(TOOLCHAIN, cann=choose("1112"))}
                store.add_trials([trial(choose([16, 32]), 1.0, status=choose(["ok"] * 4 + ["wrong"]), **key)])
                store.set_winner(winner(choose([16, 32]), choose([1.0, 2.0]), **key))
            store.drop_winner(Problem(choose(range(1, 6)), 16, 16), SIM)
    outcomes = set()
    for first, *others in itertools.permutations(hosts):
        path = shutil.copy(first, tmp_path / "merged.db")
        for other in others:
            merge(path, [other])
        outcomes.add((frozenset(read_winners(path)), repr(stored_trials(path))))
    assert len(outcomes) == 1
    assert len(stored_trials(path)) == 45


def test_a_source_with_a_damaged_page_stops_the_merge_before_it_starts(tmp_path, a, b):
    run(a, *(trial(tile_m, 1.0) for tile_m in range(500)))
    a.write_bytes(a.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(InputError, match=r"a\.db: .*damaged"):
        merge(b, [a])
    assert not b.exists()


def test_pruning_keeps_young_trials_and_those_of_winners_and_failures(cli, a, monkeypatch):
    failed = [trial(32, 4.0), trial(32, status="wrong"), trial(48, status="timeout"), trial(48, 9.0)]
    with monkeypatch.context() as patch:
        last_month_ns = time.time_ns() - 31 * 86_400 * 10**9
        patch.setattr(time, "time_ns", lambda: last_month_ns)
        losers = [trial(tile_m, 9.0) for tile_m in range(100, 600)]
        run(a, trial(16, 5.0), *failed, *losers, trial(16, 9.0, target=NPU), winner(16, 5.0))
    run(a, trial(64, 8.0))
    before = a.read_bytes()
    assert prune(a, keep_days=32) == 0
    assert prune(a, keep_days=30, dry_run=True) == 501
    assert a.read_bytes() == before
    assert cli("prune", "--db", "a.db", "--keep-days", 30).stdout == "a.db: 501 trials deleted.\n"
    assert stored_trials(a) == [trial(16, 5.0), *failed, trial(64, 8.0)]
    assert ascmm.load(a).winners == [winner(16, 5.0)]
    assert a.stat().st_size < len(before) / 2
