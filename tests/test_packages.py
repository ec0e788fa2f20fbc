"""An install beside a server: what the docs tell pip, and what a command says if a package is missing."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ascmm.packages import INSTALL, PACKAGES

ROOT = Path(__file__).parents[1]


def test_the_documented_install_has_every_dependency():
    declared = re.search(r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)
    documented = (ROOT / "docs/vllm.md").read_text().replace("\\\n", "").partition(INSTALL)[2].partition("\n")[0]

    assert set(re.findall(r'"([\w-]+)', declared[1])) == {*PACKAGES, "pyasc"}
    assert documented.split() == list(PACKAGES)


@pytest.mark.parametrize(
    ("module", "script", "arguments", "package"),
    [
        ("click", "main", "doctor", "click"),
        ("sqlalchemy", "main", "report", "sqlalchemy"),
        ("yaml", "tune_main", "--shapes shapes.yaml", "pyyaml"),
    ],
)
def test_a_missing_package_is_a_message(module, script, arguments, package, tmp_path):
    (tmp_path / "shapes.yaml").write_text("- [16, 16, 16]")
    code = f"import sys; sys.modules[{module!r}] = None; from ascmm.cli import {script}; {script}()"

    result = subprocess.run([sys.executable, "-c", code, *arguments.split()], cwd=tmp_path, capture_output=True)

    assert result.returncode == 1 and b"Traceback" not in result.stderr
    assert result.stderr.decode().endswith(f"{INSTALL} {package}\n")
