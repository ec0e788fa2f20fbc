import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/shapes.yaml"


def test_the_list_goes_to_stdout_and_skipped_rows_to_stderr(cli, tmp_path):
    (tmp_path / "a.yaml").write_text("- {name: 门, n: 64, k: 32}", encoding="utf-8")
    (tmp_path / "b.csv").write_text("B,M,N,K,dtype\n1,16,64,32,\n1,16,64,32,fp8\n8,16,64,32,\n")
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = cli("shapes", "a.yaml", "b.csv", "--m", "1,16", "--dtype", "bfloat16", env=ascii_only)
    assert done.stdout.splitlines() == [
        "m,n,k,dtype,count,out_dtype,bias,layout,name",
        "1,64,32,bf16,1,bf16,false,nk,门",
        "16,64,32,bf16,2,bf16,false,nk,门",
        "16,64,32,fp8,1,fp8,false,nk,",
    ]
    assert (done.returncode, done.stderr) == (0, "b.csv: skipped 1 row (on line 4): batched\n")


def test_the_examples_list_reads_back_through_a_pipe(cli):
    listing = cli("shapes", EXAMPLE).stdout
    assert listing.count("\n") == 1 + 12
    assert cli("shapes", "/dev/stdin", input=listing).stdout == listing


def test_bad_input_exits_2_and_lists_nothing(cli):
    done = cli("shapes", EXAMPLE, "gone.csv")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "Error: gone.csv: cannot read the file: No such file or directory\n"


def test_importing_the_package_loads_no_yaml():
    code = "import sys, ascmm.shapes; print(sorted({'yaml', 'click', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
