"""A family from outside gets the search, the checks, the database, the lookup and the dispatch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ascmm
from ascmm import provenance

EXAMPLE = Path(__file__).parents[2] / "examples/plain_matmul.py"
TUNE = "tune", "--shapes", "shapes.yaml", "--families", "plain", "--trials", "6", "--jobs", "1", "--json"


@pytest.fixture(autouse=True)
def shapes(tmp_path):
    (tmp_path / "shapes.yaml").write_text("- [100, 256, 512]\n")


def test_a_plugin_file_is_tuned_looked_up_and_dispatched(cli, tmp_path):
    (result,) = json.loads(cli(*TUNE, "--plugin", EXAMPLE, check=True).stdout)["results"]
    assert result["config"]["family"] == "plain"
    script = f"""
import ascmm, torch
ascmm.load_plugin({str(EXAMPLE)!r})
torch.manual_seed(0)
x, weight = torch.randn(100, 512).half(), torch.randn(256, 512).half()
y = ascmm.linear(x, weight, table=ascmm.load("tuned.db"))
torch.testing.assert_close(y, (x.float() @ weight.float().T).half(), atol=1e-3, rtol=2e-3)
print(ascmm.stats().last.config)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).startswith("plain")


def test_an_installed_family_is_found_by_its_entry_point(cli, tmp_path):
    (metadata := tmp_path / "plain-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plain\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[ascmm.families]\nplain = plain_matmul:PLAIN\n")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{EXAMPLE.parent}"}
    cli(*TUNE, env=environment, check=True)
    choice = json.loads(cli("lookup", 100, 256, 512, "--json", env=environment).stdout)
    assert (choice["source"], choice["config"]["family"]) == ("exact", "plain")


def test_a_wrong_plugin_is_stored_as_wrong_and_never_wins(cli, tmp_path):
    (tmp_path / "broken.py").write_text(EXAMPLE.read_text().replace("start == 0", "start >= 0"))
    (tmp_path / "space.yaml").write_text("plain: {tile_k: [64]}\n")
    tuned = cli(*TUNE, "--plugin", "broken.py", "--space", "space.yaml")
    assert all(result["config"]["family"] != "plain" for result in json.loads(tuned.stdout)["results"])
    measured = cli("measure", 100, 256, 512, "--plugin", "broken.py", "--config", '{"family": "plain"}', "--json")
    assert json.loads(measured.stdout)["status"] == "wrong"


@pytest.mark.parametrize(("code", "cause"), [("x = 1", "defines no ascmm.Family"), ("import nope", "No module named")])
def test_a_bad_plugin_is_named_with_its_cause(cli, tmp_path, code, cause):
    (tmp_path / "bad.py").write_text(code)
    result = cli(*TUNE, "--plugin", "bad.py")
    assert result.returncode == 2
    assert "bad.py" in result.stderr and cause in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("start == 0", "start == 0", "ok       plain"),
        ("cmatrix_init_val=first", "cmatrix_init_val=True", "wrong    plain"),
        ("problem.n % columns == 0", "problem.n == 12345", "not run  plain"),
        ("    asc.init_soc_state()", '    asc.inline("Dance()")', "not run  plain"),
    ],
)
def test_doctor_passes_a_plugin_only_if_it_was_checked_and_right(cli, tmp_path, old, new, line):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    result = cli("doctor", "--backend", "sim", "--plugin", "mine.py", "--families", "plain")
    assert line in result.stdout and " direct " not in result.stdout
    assert (result.returncode, "All checks passed" in result.stdout) == ((0, True) if "ok" in line else (1, False))


def test_check_reports_a_winner_that_it_cannot_run_as_not_checked(cli, tmp_path):
    cli(*TUNE, "--plugin", EXAMPLE, check=True)
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace("asc.init_soc_state()", 'asc.inline("Dance()")'))
    result = cli("check", "--plugin", "mine.py")
    assert result.returncode == 1 and "0 checked, 0 regressed, 1 not checked" in result.stdout


def test_a_change_to_a_module_that_a_plugin_imports_makes_its_winners_stale(cli, tmp_path):
    (tmp_path / "sizes.py").write_text("EDGE = 16\n")
    code = EXAMPLE.read_text().replace("sources=(Path(__file__),),", "") + "from sizes import EDGE\n"
    (tmp_path / "mine.py").write_text(code)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}

    def stale():
        choice = cli("lookup", 100, 256, 512, "--plugin", "mine.py", "--json", env=environment).stdout
        return json.loads(choice)["stale"]

    cli(*TUNE, "--plugin", "mine.py", env=environment, check=True)
    assert not stale()
    (tmp_path / "sizes.py").write_text("EDGE = 32\n")
    assert stale()


@pytest.mark.skipif(provenance.pyasc_is_dev(), reason="this build has the tile API")
def test_a_plugin_in_the_tile_api_names_the_build_to_install():
    with pytest.raises(ascmm.InputError, match="pip install --pre pyasc-dev"):
        ascmm.load_plugin(EXAMPLE.with_name("tile_matmul.py"))
