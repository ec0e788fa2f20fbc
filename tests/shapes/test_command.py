import os
import subprocess
import sys
from pathlib import Path

from ascmm import Problem
from ascmm.shapes import coverage
from tests.shapes.test_ascend_profile import HEADER, PLAIN, row

EXAMPLE = Path(__file__).parents[2] / "examples/shapes.yaml"


def test_the_list_goes_to_stdout_and_skipped_rows_to_stderr(cli, tmp_path):
    (tmp_path / "a.yaml").write_text("- {name: 门, n: 64, k: 32}", encoding="utf-8")
    (tmp_path / "b.csv").write_text("B,M,N,K,dtype\n1,16,64,32,\n8,16,64,32,fp8\n#1,16,64,32,\n")
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = cli("shapes", "a.yaml", "b.csv", "--m", "1,16", "--dtype", "bfloat16", env=ascii_only)
    assert done.stdout.splitlines() == [
        "m,n,k,dtype,out_dtype,bias,layout,x_layout,weight_dtype,token_scale,groups,batch,epilogue,count,live_share,name",
        "1,64,32,bf16,bf16,false,nk,mk,bf16,false,1,1,none,1,1.0,门",
        "16,64,32,bf16,bf16,false,nk,mk,bf16,false,1,1,none,2,1.0,门",
        "16,64,32,fp8,fp8,false,nk,mk,fp8,false,1,8,none,1,1.0,",
    ]
    assert (done.returncode, done.stderr) == (0, "b.csv: skipped 1 row (on line 4): commented out with #\n")


def test_both_commands_say_what_share_of_a_profile_is_tunable(cli, tmp_path):
    fp8 = row("MatMulV3", "8,64;96,64", "8,96", "FLOAT8_E4M3FN;FLOAT8_E4M3FN")
    (tmp_path / "p.csv").write_text(HEADER + row("Add", "8;8", "8") + 3 * fp8 + 6 * PLAIN)
    summary = cli("shapes", "p.csv").stderr
    assert [line.split(";")[0].strip() for line in summary.splitlines()] == [
        "p.csv: 60.0% of the kernel time can be tuned (66.7% of that of the matmuls). Not tunable:",
        "30.0%  MatMulV3: fp8 is not supported",
        "10.0%  Add: not a matmul",
    ]
    assert summary in cli("tune", "--shapes", "p.csv", "--dry-run", "--backend", "sim").stdout


def test_a_problem_that_no_family_runs_is_not_tunable(monkeypatch):
    work = coverage.Coverage("list", "the time", [coverage.Portion("up", 1, Problem(16, 64, 64, groups=4))])
    assert work.untunable() == []
    without_groups = {name: coverage.families()[name] for name in ("norm", "vendor")}
    monkeypatch.setattr(coverage, "families", lambda: without_groups)
    assert work.untunable() == [("up", 1, "no family runs it")]


def test_the_examples_list_reads_back_through_a_pipe(cli):
    listing = cli("shapes", EXAMPLE).stdout
    assert listing.count("\n") == 1 + 12
    assert cli("shapes", "/dev/stdin", input=listing).stdout == listing


def test_bad_input_exits_2_and_lists_nothing(cli):
    done = cli("shapes", EXAMPLE, "gone.csv")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "Error: gone.csv: cannot read the file: No such file or directory\n"


def test_importing_the_package_loads_no_yaml():
    code = "import sys, ascmm.shapes; print(sorted({'yaml', 'click', 'numpy', 'charset_normalizer'} & {*sys.modules}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_problem_that_no_server_can_hand_over_is_not_covered():
    biased = Problem(16, 64, 64, "int8", "bf16", bias=True, token_scale=True)
    [left] = coverage.Coverage("list", "the time", [coverage.Portion("up", 1, biased)]).untunable()
    assert "floating-point bias" in left.reason
