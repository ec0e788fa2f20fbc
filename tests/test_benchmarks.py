"""The benchmarks still fit the package. Their figures are not judged here."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPTS = [path for path in sorted((ROOT / "benchmarks").glob("*.py")) if "__main__" in path.read_text()]


def test_the_scripts_import():
    names = [path.stem for path in SCRIPTS if "import torch_npu" not in path.read_text()]  # only a server has that
    code = f"import {', '.join(names)}"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_docs_give_a_command_for_each_script_and_for_no_other():
    named = re.findall(r"python benchmarks/(\w+\.py)", (ROOT / "docs/benchmarks.md").read_text())
    assert set(named) == {path.name for path in SCRIPTS}
