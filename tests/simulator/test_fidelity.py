"""benchmarks/fidelity.py, on made-up rows."""

import csv
import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ascmm import Problem, simulator
from ascmm.backends.sim import Simulation
from ascmm.hardware import SHIPPED_PROFILE, make_target
from ascmm.search_spaces import registry
from tests.simulator import mixed

SCRIPT = Path(__file__).parents[2] / "benchmarks/fidelity.py"
COLUMNS = "kind group soc dtype out_dtype m n k layout_a layout_b impl schedule cache timing_method source_repo notes"
ROW = dict.fromkeys(COLUMNS.split(), "") | {"group": "made up", "soc": "Ascend910B4", "cache": "cold"}
ROW |= {"dtype": "bf16", "layout_b": "NK", "m": "256", "n": "512", "k": "1024"}
BASE = {"base_m": 64, "base_n": 128, "base_k": 64}
ROWS = [
    ROW | {"kind": "tiling", "schedule": "NORM", **{name: str(size) for name, size in BASE.items()}},
    ROW | {"kind": "reference"},
    ROW | {"kind": "vendor", "timing_method": "NPU events"},
    ROW | {"kind": "vendor", "m": "many"},
]


@pytest.fixture(scope="module")
def fidelity():
    """The script, as a module. No other test may meet the family that it registers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPT.parent)
        for name in ("_families", "_plugins"):
            patch.setattr(registry, name, dict(getattr(registry, name)))
        yield importlib.import_module("fidelity")


@pytest.fixture
def predictions(fidelity, tmp_path):
    def predictions(rows, latency_us=""):
        source, out = tmp_path / "rows.csv", tmp_path / "out.csv"
        pd.DataFrame(rows).assign(latency_us=latency_us).to_csv(source, index=False)
        fidelity.main([str(source), "--predictions", str(out)], standalone_mode=False)
        return [row["predicted_us"] for row in csv.DictReader(out.read_text().splitlines())]

    return predictions


def test_predictions_are_the_simulators_and_read_no_measured_time(predictions):
    tiling, reference, vendor, unreadable = found = predictions(ROWS, latency_us=12)
    simulation = Simulation(Problem(256, 512, 1024), make_target(soc="910B4"), {"family": "norm", **BASE})
    assert float(tiling) == pytest.approx(simulation.latency_us(SHIPPED_PROFILE), abs=1e-3)
    assert float(vendor) > 0 and reference == unreadable == ""
    assert predictions(ROWS) == found


def test_a_row_keeps_its_uneven_regions_and_its_routing(fidelity):
    published, grouped = fidelity.published, fidelity.grouped_fidelity

    def predict_us(module, row):
        return published.predict_us(row, module.simulations(row))

    # 20 cores take 160 tiles, or else regions of up to 12.
    tiles = ROW | {"kind": "tiling", "m": "1280", "n": "512", "base_m": "64", "base_n": "64"}
    regions = tiles | {"single_core_m": "128", "single_core_n": "384"}
    assert predict_us(published, regions) > 1.2 * predict_us(published, tiles)

    experts = ROW | {"impl": "CANN GroupedMatmul", "m": "64", "n": "4096", "groups": "4"}
    one, four = (predict_us(grouped, experts | {"rows_per_group": each}) for each in ("0;64;0;0", "16;16;16;16"))
    assert four > 2 * one


def test_the_vendors_measured_time_is_set_against_a_tuned_kernel(fidelity, tmp_path):
    rows = [ROW | {"kind": kind, "m": m, "latency_us": 100} for kind, m in (("vendor", 16), ("tiling", 256))]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    arguments = [str(tmp_path / "rows.csv"), "--out", str(tmp_path / "out.csv")]
    importlib.import_module("against_vendor").main(arguments, standalone_mode=False)
    (shape,) = pd.read_csv(tmp_path / "out.csv").itertuples()
    assert shape.measured == pytest.approx(100 / shape.ours_us) and 0 < shape.roofline < 1 < shape.simulated


def test_vector_rows_are_predicted_and_a_stream_gains_from_bypassing_l2(predictions):
    add = {"soc": "Atlas A2", "op": "Add", "input_shapes": "8192,8192;8192,8192", "input_dtypes": "FLOAT16;FLOAT16"}
    add |= {"output_dtypes": "", "blocks": "48"}
    rows = [add | {"impl": "double buffer"}, add | {"impl": "L2 bypass"}, add | {"impl": "CANN", "op": "Sort"}]
    cached, bypassed, sort = predictions(rows)
    inputs_us = 2 * 8192 * 8192 * 2 / 1.6e6
    assert inputs_us < float(bypassed) < float(cached) / 1.1 and sort == ""


@pytest.mark.parametrize(("name", "formula"), [("Add", np.add), ("SwiGlu", lambda a, b: a / (1 + np.exp(-a)) * b)])
def test_the_plain_vector_kernel_is_a_sound_one(fidelity, name, formula):
    plain = importlib.import_module("fitting.elementwise")
    a, b = np.random.default_rng(0).normal(size=(2, 1120)).astype(simulator.NUMPY_DTYPES["bf16"])
    y, operator = np.zeros_like(a), plain.Operator(name, ("bf16", "bf16"), "bf16", piece=128)
    arrays = {key: array.view(np.float16) for key, array in {"a": a, "b": b, "y": y}.items()}
    simulator.execute(mixed.call(plain.elementwise, 3, **arrays, count=y.size, operator=operator))
    assert y.astype(float) == pytest.approx(formula(a.astype(float), b.astype(float)), rel=2**-8)
