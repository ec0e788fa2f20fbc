"""The example family in PyAsc's tile API."""

import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from ascmm import Pointer, Problem, provenance
from ascmm.backends.matmul.operands import Operands
from ascmm.hardware import chip, make_target
from ascmm.kernels import frontend
from ascmm.search_spaces import legal_or_none, registry, resolve
from tests.standin.kernels import interpret

PLUGIN = Path(__file__).parents[2] / "examples/tile_matmul.py"
SOC = "Ascend950PR_9589"
TARGET = make_target("npu", SOC)

pytestmark = pytest.mark.skipif(not provenance.pyasc_is_dev(), reason="the tile API needs pyasc-dev")


@pytest.fixture
def tile(monkeypatch):
    """The family, registered for this test alone."""
    monkeypatch.setattr(registry, "_families", dict(registry._families))
    monkeypatch.setattr(registry, "_plugins", {})
    return registry.load_plugin(PLUGIN)[0]


@pytest.fixture
def tune(cli, tmp_path):
    (tmp_path / "shapes.yaml").write_text("- [40, 100, 192]")
    return lambda *arguments, **options: cli(
        "tune", "--shapes", "shapes.yaml", "--plugin", PLUGIN, "--json", *arguments, **options
    )


@pytest.mark.parametrize("layout", ["nk", "kn"])
@pytest.mark.parametrize(
    ("sizes", "knobs"),
    [
        ((1, 50, 48), {}),
        ((300, 200, 512), {}),
        ((70, 1100, 384), {"single_core_m": 32, "single_core_n": 48, "step_ka": 64, "step_kb": 192, "base_k": 16}),
    ],
)
def test_its_numbers_are_right_in_the_interpreter(tile, sizes, knobs, layout):
    problem = Problem(*sizes, layout=layout)
    launch = tile.plan(problem, TARGET, resolve(problem, TARGET, {"family": "tile", **knobs}))
    operands, y = Operands(problem), np.full(sizes[:2], np.nan, np.float16)
    arrays = {"x": operands.array("x"), "weight": operands.array("weight"), "y": y}

    interpret(
        launch.kernel,
        launch.blocks,
        {name: arrays[each.operand] if isinstance(each, Pointer) else each for name, each in launch.arguments.items()},
    )

    assert operands.mismatch(y, np.arange(problem.m), np.arange(problem.n)) is None


@pytest.mark.parametrize(
    ("problem", "narrowed"),
    [
        (Problem(16, 64, 64, layout="kn"), {}),
        (Problem(256, 256, 1024), {"single_core_m": [256], "single_core_n": [256]}),  # where the limits bind
    ],
)
def test_every_legal_config_compiles_to_ascend_c_and_fits_the_chip(tile, problem, narrowed):
    space, facts = tile.space(problem, TARGET) | narrowed, chip(SOC)
    grid = ({"family": "tile", **dict(zip(space, row, strict=True))} for row in product(*space.values()))
    configs = list(filter(None, (legal_or_none(problem, TARGET, config) for config in grid)))
    assert len(configs) >= 10

    for config in configs:
        lowered = frontend.lower(tile.plan(problem, TARGET, config), SOC)
        used = dict(re.findall(r"(L1|L0[ABC]) = (\d+) : i64", lowered.ir))
        assert "AscendC::Mmad" in lowered.source and len(used) == 4
        assert all(int(size) <= getattr(facts, f"{name.lower()}_bytes") for name, size in used.items()), config


@pytest.mark.parametrize("backend", ["npu", "camodel"])
def test_it_is_tuned_over_the_stand_in_and_looked_up(tune, cli, host, backend):
    machine = host(soc=SOC, backend=backend, faults=[{"kind": "wrong", "base_k": 64}])

    result = tune("--backend", backend, "--soc", SOC, "--trials", "12", env=machine.environment)

    assert result.returncode == 0, result.stderr
    config = json.loads(result.stdout)["results"][0]["config"]
    assert (config["family"], config["base_k"]) == ("tile", 32)  # the deepest that does not lie
    served = cli("lookup", 40, 100, 192, "--plugin", PLUGIN, "--json", env=machine.environment)
    assert json.loads(served.stdout)["config"] == config


def test_the_embedded_simulator_says_which_back_ends_can_time_it(tune):
    result = tune("--backend", "sim", "--soc", SOC)

    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "--backend npu or --backend camodel" in result.stderr
