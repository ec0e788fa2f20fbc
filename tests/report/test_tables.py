from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from rich.console import Console

from ascmm import provenance
from ascmm.db.store import Store
from ascmm.operations import roofline_us
from ascmm.problems import Problem, Shape
from ascmm.report.results import stored_sections
from ascmm.report.tables import report_table
from ascmm.search_spaces import fingerprint
from tests.db.samples import NPU, PROBLEM, SIM, run, winner


def render(winners, shapes=(), width=80):
    console = Console(width=width, color_system=None)
    with TemporaryDirectory() as folder:
        db = run(Path(folder, "tuned.db"), *shapes, *winners, target=winners[0].target)
        with Store(db) as store, console.capture() as capture:
            console.print(report_table(stored_sections(store)))
    return capture.get()


def test_a_row_gives_count_times_latency_and_no_total_adds_different_m():
    latency_us = 2 * roofline_us(PROBLEM, SIM)
    head, other = Problem(16, 16, 16), Problem(1, 16, 16)
    winners = [winner(16, latency_us, baseline_us=latency_us * 1.5), winner(16, 2.5 * latency_us, problem=head)]
    text = render([*winners, winner(16, 1e3, problem=other)], [Shape(PROBLEM, "qkv", 10)], width=200)
    row = f"fp16 direct 16x256x64 stale no: estimate 10 {latency_us:.1f} {10 * latency_us:.1f} 80% 1.50x 50%"
    assert row in " ".join(text.split())
    assert "M = 1: a server saves nothing; the matmuls take 1.00 ms a step (simulated)." in text
    assert f"M = 16: a server saves nothing; the matmuls take {12.5 * latency_us:.1f} us a step (simulated)." in text


@pytest.mark.parametrize("target", [SIM, NPU])
def test_only_simulated_times_are_called_so(target):
    assert ("simulated" in render([winner(16, 5.0, baseline_us=6.0, target=target)])) == target.simulated


def test_the_ratio_to_the_hand_rule_is_not_offered_as_a_gain():
    assert "no server runs" in render([winner(16, 5.0, baseline_us=40.0)])


def test_no_figure_is_cut_at_80_columns():
    problem = Problem(8192, 152064, 28672, "int8", "fp16", bias=True, layout="nz")
    wide = winner(128, 123456.7, problem=problem, target=NPU, baseline_us=2e6, vendor_us=2e5, tied=True)
    text = render([wide], [Shape(problem, "model.layers.0.self_attn.qkv_proj")])
    assert max(map(len, text.splitlines())) <= 80
    assert {"8192x152064x28672", "123456.7", "1.62x", "tied"} <= set(text.split())


@pytest.mark.parametrize("width", [80, 200])
def test_a_name_is_neither_markup_nor_a_terminal_code(width):
    text = render([winner(16, 5.0)], [Shape(PROBLEM, "[/b]:a:\x1b[2J " + "long " * 9)], width)
    assert "[/b]:a:" in text and "[2J" in text and "\x1b" not in text


def test_piped_output_has_a_line_a_shape_under_its_own_target(cli, tmp_path):
    name = "long_" * 20
    run(tmp_path / "tuned.db", Shape(PROBLEM, name), winner(16, 5.0), winner(32, 9.0, target=NPU))
    measured, simulated = cli("report").stdout.split(str(SIM))
    assert "npu" in measured and "direct 32x256x64" in measured and "simulated" not in measured
    lines = [" ".join(line.split()) for line in simulated.splitlines()]
    assert f"{name} 16x4096x4096 fp16 direct 16x256x64 stale no: estimate 1 5.0 5.0 100% 423%" in lines


@pytest.mark.parametrize(
    ("cann_here", "family", "changes", "stale"),
    [
        ("8.5", "direct", {}, False),
        ("9.0", "direct", {}, True),
        ("8.5", "direct", {"pyasc": "1.0"}, True),
        ("8.5", "direct", {"kernel": "older"}, True),
        ("", "direct", {}, False),  # a Ray driver, or a laptop
        ("8.5", "a_plugin", {}, False),
    ],
)
def test_a_winner_is_stale_by_what_this_machine_can_tell(tmp_path, monkeypatch, cann_here, family, changes, stale):
    monkeypatch.setattr(provenance, "cann_version", lambda: cann_here)
    stored = replace(provenance.current("npu", fingerprint("direct")), cann="8.5", **changes)
    db = run(tmp_path / "tuned.db", winner(16, 5.0, target=NPU, provenance=stored, family=family), target=NPU)
    with Store(db, read_only=True) as store:
        assert [result.stale for result in stored_sections(store)[0].results.values()] == [stale]
