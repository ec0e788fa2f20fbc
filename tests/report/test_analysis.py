"""What the page says of the nights and of the search."""

import json
from dataclasses import replace
from unittest.mock import patch

from ascmm.db.merging import merge
from ascmm.db.store import Store
from ascmm.problems import Problem, Shape
from ascmm.records import Config
from ascmm.report import charts
from ascmm.report.page import write_page
from ascmm.report.words import contrast
from tests.db.samples import NPU, PROBLEM, SIM, TOOLCHAIN, config, run, trial, winner
from tests.report.samples import let_days_pass

A, B, C, D, E = PROBLEMS = [Problem(m, 64, 64) for m in range(1, 6)]
SHAPES = [Shape(problem) for problem in PROBLEMS]


def page_data(db):
    """What the page holds of the simulated target."""
    with patch.object(charts, "charts_of", return_value=[]):
        write_page(db, page := db.with_suffix(".html"))
    report = json.loads(page.read_text().partition("const report = ")[2].partition(";\n")[0])
    return next(target for target in report["targets"] if target["simulated"])


def changes(db):
    data = page_data(db)
    problems = [Problem(**shape["sizes"]) for shape in data["shapes"]]
    periods = (period["changes"] for period in data["periods"])
    return [[(problems[each["shape"]], each["kind"], each["growth"]) for each in period] for period in periods]


def test_a_night_holds_all_of_its_commands_and_earlier_nights_stay(tmp_path):
    db = run(tmp_path / "tuned.db", *SHAPES, *(winner(16, 8.0, problem=problem) for problem in (A, B, C, D)))
    run(let_days_pass(db, 3), *SHAPES, winner(32, 6.0, problem=A), winner(32, 4.0, problem=A))
    run(db, *SHAPES, winner(16, 8.0, problem=E), winner(16, 8.01, problem=D))
    with Store(db) as check:
        check.set_winner(winner(16, 10.0, problem=B))
        check.drop_winner(C, SIM)
    run(let_days_pass(db), *SHAPES, winner(16, 1.0, target=NPU), target=NPU)
    last, first, together = changes(run(db, *SHAPES))
    assert last == [(C, "withdrawn", 0), (A, "replaced", -0.5), (B, "timed again", 0.25), (E, "new", 0)]
    assert set(first) == {(problem, "new", 0) for problem in (A, B, C, D)}
    assert set(together) == {(problem, "new", 0) for problem in (A, B, D, E)}


def test_the_changes_of_several_hosts_are_those_of_one_night(tmp_path):
    a = let_days_pass(run(tmp_path / "a.db", *SHAPES, winner(16, 8.0, problem=A)))
    merge(run(a, winner(32, 4.0, problem=A)), [run(tmp_path / "b.db", *SHAPES, winner(16, 8.0, problem=B))])
    assert changes(a)[0] == [(A, "replaced", -0.5), (B, "new", 0)]


def test_progress_counts_distinct_configs_and_no_wrong_stale_or_stand_in_time(tmp_path, monkeypatch):
    trials = [trial(16, 8.0), trial(32, 1.0), trial(16, 8.0), trial(64, 4.0), trial(32, status="wrong")]
    trials += [trial(128, 2.0, provenance=replace(TOOLCHAIN, cann="8.1")), trial(16, 3.0, problem=A)]
    trials.insert(0, trial(8, 0.5, provenance=replace(TOOLCHAIN, kernel="older")))
    drawn = []
    monkeypatch.setattr(charts, "_svg", lambda axes: drawn.append(axes.lines[0].get_xydata().tolist()))
    write_page(run(tmp_path / "tuned.db", *trials, winner(64, 4.0)), tmp_path / "report.html")
    assert drawn[-1] == [[1, 1], [2, 1], [3, 0]]  # configs tried, and the share by which the best so far is slower


def test_failures_that_differ_only_in_numbers_count_as_one(tmp_path):
    reasons = [(PROBLEM, "L0B needs 70000 bytes"), (A, "L0B needs 131072 bytes"), (A, "L1 needs 600000 bytes")]
    trials = [trial(16, status="illegal", reason=reason, problem=problem) for problem, reason in reasons]
    data = page_data(run(tmp_path / "tuned.db", *trials, trial(16, 5.0)))
    summary = [(each["reason"].split()[0], each["trials"], each["shapes"]) for each in data["failures"]]
    assert (data["trials"], summary) == (4, [("L0B", 2, 2), ("L1", 1, 1)])


def test_a_change_within_one_tile_names_the_knobs_that_moved():
    old = Config(config(16), swizzle=1, blocks=20)
    assert contrast(Config(old, swizzle=4), old) == "direct 16x256x64 swizzle=4"
    assert contrast(Config(old, tile_m=32), old) == "direct 32x256x64"
