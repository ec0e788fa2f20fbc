import pytest
from rich.console import Console

from ascmm.hardware import roofline_us
from ascmm.records import Problem, Shape
from ascmm.report.tables import winners_table
from tests.db.samples import NPU, PROBLEM, SIM, run, winner


def render(winners, shapes=(), width=80):
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(winners_table(winners, shapes))
    return capture.get()


def test_a_row_gives_the_ratios_and_the_total_goes_by_count():
    latency_us = 2 * roofline_us(PROBLEM, SIM)
    other = Problem(1, 16, 16)
    winners = [winner(16, latency_us, baseline_us=latency_us * 1.5), winner(16, 1e3, problem=other)]
    text = render(winners, [Shape(PROBLEM, "qkv", 10)])
    assert f"qkv 16x4096x4096 fp16 direct 16x256x64 {latency_us:.1f} 1.50x 50%" in " ".join(text.split())
    assert f"Simulated total by count: {10 * latency_us:.1f} us" in text
    assert "33% saved" in text


@pytest.mark.parametrize("target", [SIM, NPU])
def test_only_simulated_times_are_called_so(target):
    assert ("simulated" in render([winner(16, 5.0, baseline_us=6.0, target=target)])) == target.simulated


def test_no_figure_is_cut_at_80_columns():
    problem = Problem(8192, 152064, 28672, "int8", "fp16", bias=True, layout="nz")
    wide = winner(128, 123456.7, problem=problem, target=NPU, baseline_us=2e6, vendor_us=2e5, tied=True)
    text = render([wide], [Shape(problem, "model.layers.0.self_attn.qkv_proj")])
    assert max(map(len, text.splitlines())) <= 80
    assert {"8192x152064x28672", "123456.7", "16.20x", "1.62x", "tied"} <= set(text.split())


@pytest.mark.parametrize("width", [80, 200])
def test_a_name_is_neither_markup_nor_a_terminal_code(width):
    text = render([winner(16, 5.0)], [Shape(PROBLEM, "[/red]:smile:\x1b[2J " + "long " * 9)], width)
    assert "[/red]:smile: [2J" in text


def test_piped_output_has_a_line_a_shape_under_its_own_target(cli, tmp_path):
    name = "long_" * 20
    run(tmp_path / "tuned.db", Shape(PROBLEM, name), winner(16, 5.0), winner(32, 9.0, target=NPU))
    measured, simulated = cli("report").stdout.split("\n\n")
    assert "npu" in measured and "direct 32x256x64" in measured and "simulated" not in measured
    assert simulated.splitlines()[-1].split()[:6] == [name, "16x4096x4096", "fp16", "direct", "16x256x64", "5.0"]
