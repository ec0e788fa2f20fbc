"""The real scripts, on the real simulator."""

import json
import os
import platform
import pty
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from ascmm.backends import DeviceFault
from ascmm.cli import group
from ascmm.commands.tune import tune
from ascmm.db.reader import read_winners
from ascmm.hardware import SHIPPED_PROFILE
from tests.db import samples

SCRIPTS = Path(sys.executable).parent
NIGHTLY = Path(__file__).parents[2] / "examples" / "nightly" / "nightly.sh"


@pytest.fixture(autouse=True)
def shapes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shapes.yaml").write_text("- [16, 256, 512]\n- {m: 1, n: 64, k: 64, dtype: fp8}\n")


def test_tune_prints_one_document_and_check_catches_a_slower_chip(cli):
    run = cli("tune", "--shapes", "shapes.yaml", "--cores", "20,4", "--trials", 4, "--json")
    document = json.loads(run.stdout)
    assert (run.returncode, document["backend"], document["soc"]) == (0, "sim", "Ascend910B3")
    assert [(each["m"], each["cores"], each["new_trials"]) for each in document["results"]] == [(16, 20, 4), (16, 4, 4)]
    assert all(each["roofline_us"] < each["latency_us"] <= each["baseline_us"] for each in document["results"])
    assert [(each["dtype"], "not supported" in each["reason"]) for each in document["skipped"]] == [("fp8", True)] * 2

    Path("slow.json").write_text(replace(SHIPPED_PROFILE, launch_us=50).to_json())
    assert cli("check", "--profile", "slow.json").returncode == 3


@pytest.mark.parametrize("families", ["mine", "mine,norm"])
def test_a_script_tunes_a_plugin_that_has_no_cost_model(families):
    Path("mine.py").write_text(
        "import dataclasses, ascmm.search_spaces as spaces\n"
        "MINE = dataclasses.replace(spaces.family('direct'), name='mine', schedule=None)\n"
    )
    Path("script.py").write_text(
        f"import ascmm\nascmm.tune('shapes.yaml', plugins=['mine.py'], families={families!r}, trials=7)\n"
    )
    subprocess.run([sys.executable, "script.py"], check=True)
    assert [winner.config.family for winner in read_winners("tuned.db")] == ["mine"]


def test_no_json_holds_the_host_or_a_path_from_a_failure(tmp_path, fake):
    tuning = "tune --shapes shapes.yaml --trials 1 --jobs 1"
    assert CliRunner().invoke(group, tuning).exit_code == 0
    fake.host_failure, fake.host_error = {}, DeviceFault("crashed", f"{platform.node()} has no {tmp_path}/kernel.h")
    for command in f"{tuning} --db other.db", "check", "measure 16 64 64":
        printed = CliRunner().invoke(group, f"{command} --json").stdout
        assert "(a host) has no kernel.h" in printed and str(tmp_path) not in printed


def test_a_terminal_gets_a_bar_and_a_table_that_says_simulated():
    screen, terminal = pty.openpty()
    command = [SCRIPTS / "ascmm-tune", "--shapes", "shapes.yaml", "--trials", "2"]
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with process, open(screen, "rb", buffering=0) as lines, suppress(OSError):  # noqa: PTH123
        while chunk := lines.read(4096):
            shown += chunk
    assert process.returncode == 0
    assert all(text in shown.decode() for text in ("━", "16x256x512", "simulated", "1 tuned, 1 skipped"))
    assert "[1/1]" not in shown.decode()


def test_the_nightly_example_does_the_whole_night_and_publishes_nothing_unchecked():
    samples.run("tuned.db", samples.winner(16, 5.0, family="unloaded"))
    environment = os.environ | {"PATH": f"{SCRIPTS}:{os.environ['PATH']}", "TRIALS": "3"}
    run = subprocess.run([NIGHTLY, "--jobs", "1"], env=environment, capture_output=True, text=True)
    assert run.returncode == 4, run.stderr
    assert "1 checked, 0 regressed, 1 not checked" in run.stdout
    assert [each.problem.n for each in read_winners("winners.db")] == [256]
    assert "16" in Path("report.html").read_text()


def test_a_dry_run_needs_no_device():
    run = CliRunner().invoke(tune, "--shapes shapes.yaml --backend npu --dry-run")
    assert [line[:16] for line in run.stdout.splitlines()] == [
        "tune  16x256x512",
        "skip  1x64x64 fp",
        "1 to tune, 0 don",
    ]
    assert not Path("tuned.db").exists()


def test_a_file_that_is_not_our_database_is_left_alone(cli):
    Path("tuned.db").write_text("notes")
    run = cli("tune", "--shapes", "shapes.yaml")
    assert (run.returncode, Path("tuned.db").read_text()) == (2, "notes")
    assert "tuned.db: not an ascmm database" in run.stderr


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("0.5s", 0.5), ("45 min", 2700), ("1H30M", 5400), ("2 hours", 7200)]
)
def test_durations_are_read_as_people_type_them(text, seconds):
    with tune.make_context("tune", ["--shapes", "x", "--time-budget", text]) as context:
        assert context.params["time_budget_s"] == seconds


@pytest.mark.parametrize(
    "option",
    ["--time-budget=soon", "--time-budget=0s", "--time-budget=-1h", "--time-budget=5ms", "--devices=a", "--jobs=0"],
)
def test_a_bad_option_is_a_usage_error(option):
    result = CliRunner().invoke(tune, ["--shapes", "shapes.yaml", option])
    assert (result.exit_code, option.split("=")[0] in result.stderr) == (2, True)
