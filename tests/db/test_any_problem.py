"""Problems beyond the released matmul, and shapes with several names, from the store to the report."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

import ascmm
from ascmm.db import rows
from ascmm.db.merging import merge
from ascmm.db.pruning import prune
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.problems import KernelProblem, Origin, Problem, Shape
from ascmm.report.exporting import export
from ascmm.report.page import write_page
from tests.db.samples import PROBLEM, SIM, execute, run, shapes_in, stored_trials, trial, winner
from tests.released import HERE
from tests.report.test_tables import render

RELU = KernelProblem("relu", {"n": 4096}, {"x": "fp16"})
PROBLEMS = [PROBLEM, RELU, replace(RELU, sizes={"n": 8192})]
WINNERS = [winner(16, 5.0, problem=problem, baseline_us=6.0) for problem in PROBLEMS]


@pytest.fixture
def db(tmp_path):
    trials = [trial(tile_m, 5.0, problem=problem) for problem in PROBLEMS for tile_m in (16, 32)]
    return run(tmp_path / "tuned.db", Shape(PROBLEM, "up"), Shape(RELU, "<act>", 3), *trials, *WINNERS)


def test_another_operation_is_stored_exported_merged_and_pruned(db, tmp_path):
    export(db, snapshot := tmp_path / "snapshot.db")
    assert set(read_winners(db)) == set(read_winners(snapshot)) == set(WINNERS)
    merge(merged := shutil.copy(HERE / "snapshot.db", tmp_path / "merged.db"), [db])
    assert set(read_winners(merged)) == {*WINNERS, *read_winners(HERE / "snapshot.db")}
    assert prune(merged, keep_days=0) == 3
    assert stored_trials(merged) == [trial(16, 5.0, problem=problem) for problem in PROBLEMS]
    execute(db, "UPDATE problems SET extra = replace(extra, '8192', '8193')")
    assert set(read_winners(db)) == set(WINNERS[:2])


def test_its_fields_join_the_released_columns(db, tmp_path):
    export(db, tmp_path / "out.json"), export(db, tmp_path / "out.csv")
    matmul, relu, _ = json.loads((tmp_path / "out.json").read_text())["results"]
    assert relu.items() >= (RELU.to_dict() | {"m": None, "count": 3, "roofline_us": None}).items()
    released = (HERE / "winners.csv").read_text().splitlines()[0].split(",")
    header, *table = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert set(header) >= matmul.keys() >= set(released)
    assert table[1][-3:] == ["relu", '{"n": 4096}', '{"x": "fp16"}']
    assert ascmm.read_shapes(tmp_path / "out.csv") == [Shape(PROBLEM, "up")]
    frame = ascmm.trials(db)
    assert (frame.m.dropna().tolist(), frame.operation.dropna().tolist()) == ([16] * 2, ["relu"] * 4)


@pytest.mark.parametrize("first", [0, 1], ids=["beside a matmul", "alone"])
def test_it_is_reported(tmp_path, first):
    assert "relu n=4096 x=fp16 direct" in " ".join(render(WINNERS[first:], width=200).split())
    db = run(tmp_path / "tuned.db", Shape(RELU, "<act>"), trial(32, status="wrong", problem=RELU), *WINNERS[first:])
    write_page(db, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "relu n=8192" in page and "<act>" not in page


def test_a_field_that_only_a_newer_ascmm_knows_is_kept_and_matches_no_lookup(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(Problem, "non_defaults", lambda _: {"sparsity": 2})
        db = run(tmp_path / "tuned.db", winner(16, 5.0, problem=Problem(48, 48, 48)))
    rows.row_id.cache_clear()
    merge(tmp_path / "merged.db", [db])
    (kept,) = read_winners(tmp_path / "merged.db")
    assert "sparsity=2" in str(kept.problem) and not caplog.text
    assert ascmm.load(db).lookup(48, 48, 48).source == "default"


def listed(path):
    with Store(path, read_only=True) as store:
        return [
            (each.shape.origin.workload, each.shape.name, each.shape.count, each.skipped)
            for each in store.listings(SIM)
        ]


def test_models_that_share_a_shape_each_keep_their_names_and_counts(tmp_path):
    def add(db, workload, **counts):
        with Store(tmp_path / db) as store:
            shapes = [
                Shape(PROBLEM, name, count, Origin("config.json", workload, 16)) for name, count in counts.items()
            ]
            store.add_shapes(shapes, SIM)
        return store.path

    add("a.db", "llama", old=1)
    b = shutil.copy(tmp_path / "a.db", tmp_path / "b.db")
    a = add("a.db", "llama", o=32, q=32)
    merge(b, [add("a.db", "qwen", q=36)])
    export(b, snapshot := tmp_path / "snapshot.db")
    expected = [("llama", "o", 32, ""), ("llama", "q", 32, ""), ("qwen", "q", 36, "")]
    assert listed(a) == listed(b) == listed(snapshot) == expected


def test_the_tuner_stores_a_skipped_shape_with_its_reason(tmp_path):
    db = run(tmp_path / "tuned.db", Shape(huge := Problem(2**20, 2**20, 16), "before"))
    shapes = [Shape(huge, "head", 2), Shape(Problem(10**30, 16, 16), "past any column")]
    outcome = ascmm.tune(shapes, db, backend="sim", cores=SIM.cores, jobs=1)
    assert listed(db)[1] == ("", "head", 2, outcome.skipped[0].reason)
    with Store(db) as store:
        assert shapes_in(store) == [Shape(huge, "before")]
        assert not store.damaged
