"""benchmarks/fidelity.py, on made-up rows."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest

from ascmm import Problem
from ascmm.backends.sim import Simulation
from ascmm.hardware import SHIPPED_PROFILE, make_target

SCRIPT = Path(__file__).parents[2] / "benchmarks/fidelity.py"
COLUMNS = "kind group soc dtype out_dtype m n k layout_a layout_b impl schedule cache timing_method source_repo notes"
ROW = dict.fromkeys(COLUMNS.split(), "") | {"group": "made up", "soc": "Ascend910B4", "cache": "cold"}
ROW |= {"dtype": "bf16", "layout_b": "NK", "m": "256", "n": "512", "k": "1024"}
BASE = {"base_m": 64, "base_n": 128, "base_k": 64}
ROWS = [
    ROW | {"kind": "tiling", "schedule": "NORM", **BASE},
    ROW | {"kind": "reference"},
    ROW | {"kind": "vendor", "timing_method": "NPU events"},
    ROW | {"kind": "vendor", "m": "many"},
]


def predictions(folder, latency_us):
    with (folder / "rows.csv").open("w") as file:
        writer = csv.DictWriter(file, [*ROWS[0], "latency_us"])
        writer.writeheader()
        writer.writerows(row | {"latency_us": latency_us} for row in ROWS)
    subprocess.run([sys.executable, SCRIPT, "rows.csv", "--predictions", "out.csv"], cwd=folder, check=True)
    return [row["predicted_us"] for row in csv.DictReader((folder / "out.csv").read_text().splitlines())]


def test_predictions_are_the_simulators_and_read_no_measured_time(tmp_path):
    tiling, reference, vendor, unreadable = found = predictions(tmp_path, latency_us=12)
    simulation = Simulation(Problem(256, 512, 1024), make_target(soc="910B4"), {"family": "norm", **BASE})
    assert float(tiling) == pytest.approx(simulation.latency_us(SHIPPED_PROFILE), abs=1e-3)
    assert float(vendor) > 0 and reference == unreadable == ""
    assert predictions(tmp_path, latency_us="") == found
