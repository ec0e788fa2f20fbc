"""The benchmarks that call kernels by hand still fit them. Their figures are not judged here."""

import re
import subprocess
import sys
from pathlib import Path

from tests.standin import build_toolkit

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_the_launch_cost_benchmark_prints_its_two_ratios(tmp_path):
    build_toolkit(tmp_path)  # skips on a machine that cannot build it
    result = subprocess.run([sys.executable, BENCHMARKS / "launch_cost.py"], capture_output=True, text=True)
    assert len(re.findall(r"\d\.\d+ of .*\(target", result.stdout)) == 2, result.stderr
