"""The example family in PyAsc's tile API."""

import json
import random
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ascmm
from ascmm import Pointer, Problem, provenance
from ascmm.backends.sim import SimBackend, Simulation, make_call
from ascmm.checks.reference import reference_for
from ascmm.hardware import chip, make_target, profile_for
from ascmm.runtime import frontend
from ascmm.search_spaces import legal_or_none, registry, resolve
from ascmm.simulator import Buffer, Fault, Program, execute

PLUGIN = Path(__file__).parents[2] / "examples/tile_matmul.py"
SOC = "Ascend950PR_9589"
TARGET, SIM = make_target("npu", SOC), make_target("sim", SOC)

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


def interpret(launch, arrays):
    """Run a kernel in the tile API's own interpreter, which lacks the transpose, and the zeros past a ragged K."""
    from asc.experimental.asctile.interpreter.function import InterpretedFunction
    from asc.experimental.asctile.interpreter.types import LocalTensor

    LocalTensor.T = property(lambda tile: LocalTensor(tile.data.T))
    given = {
        name: arrays[each.operand] if isinstance(each, Pointer) else each for name, each in launch.arguments.items()
    }
    with mock.patch.object(np, "empty", np.zeros):
        InterpretedFunction(launch.kernel.fn, **launch.kernel.default_options)[launch.blocks](**given)


@pytest.mark.parametrize("layout", ["nk", "kn"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("seed", range(3))
def test_the_simulator_agrees_with_the_interpreter_and_the_reference(tile, seed, dtype, layout):
    draw = random.Random(f"{seed} {dtype} {layout}")
    problem = Problem(*(draw.randint(1, most) for most in (200, 200, 300)), dtype, layout=layout)
    knobs = {name: draw.choice([16, 32, 48]) for name in ("single_core_m", "single_core_n")}
    config = resolve(problem, SIM, {"family": "tile", "base_k": draw.choice([16, 32]), **knobs})
    assert SimBackend().check(problem, SIM, config).checked

    simulated = Simulation(problem, SIM, config).outputs()["y"]
    arrays = {name: reference_for(problem).array(name) for name in ("x", "weight")} | {"y": np.zeros_like(simulated)}
    if dtype != "bf16":  # which the interpreter does not have
        interpret(tile.plan(problem, SIM, config), arrays)
        np.testing.assert_allclose(simulated, arrays["y"], rtol=2e-3, atol=1e-3)


def run_edited(tile, edit):
    """Two tiles on one core, with every buffer used at least twice, and a ragged K."""
    problem, target = Problem(32, 64, 300), make_target("sim", SOC, cores=1)
    knobs = {"single_core_m": 32, "single_core_n": 32, "step_ka": 32, "step_kb": 32, "base_k": 32}
    launch = tile.plan(problem, target, resolve(problem, target, {"family": "tile", **knobs}))
    buffers = {name: reference_for(problem).buffer(name) for name in ("x", "weight")}
    call = make_call(launch, target, buffers | {"y": Buffer(np.zeros((32, 64), np.float16))})
    execute(replace(call, program=Program(edit(frontend.lower(launch, SOC).ir))))


def test_removing_any_lock_from_any_pipe_is_caught(tile):
    uses = set()
    run_edited(tile, lambda ir: uses.update(re.findall(r"get_buf (pipe_\w+, \d+) ", ir)) or ir)
    assert len(uses) >= 18
    for use in uses:
        for names, reason in (("get|rls", "race"), ("get", "(race|does not hold)"), ("rls", "(race|held)")):
            with pytest.raises(Fault, match=rf"^tile_matmul\.py:\d+.*{reason}"):
                run_edited(tile, partial(re.sub, rf"(?m)^.*({names})_buf {use} .*$", ""))


@pytest.mark.parametrize("position", ["a1", "a2", "b2"])
def test_two_buffers_that_overlap_are_caught(tile, position):
    with pytest.raises(Fault, match="race"):
        run_edited(tile, partial(re.sub, rf"(local_tensor_v3 {position}), [1-9]\d*", r"\1, 512"))


def test_locks_let_loads_run_beside_the_cube_and_do_not_hold_up_their_own_pipe(tile):
    config = {"family": "tile", "single_core_m": 256, "single_core_n": 256, "step_kb": 128, "step_ka": 128}
    timing = Simulation(Problem(256, 256, 16384), replace(SIM, cache="warm"), config).timing(profile_for(SOC))
    assert timing.busy_us["cube"] + timing.busy_us["mte2"] > 1.3 * timing.latency_us
    assert timing.busy_us["cube"] > 0.95 * timing.latency_us


@pytest.mark.parametrize(
    ("problem", "narrowed"),
    [
        (Problem(16, 64, 64, layout="kn"), {}),
        (Problem(256, 256, 1024), {"single_core_m": [256], "single_core_n": [256]}),  # where the limits bind
    ],
)
def test_legal_configs_compile_to_ascend_c_and_fit_the_chip(tile, problem, narrowed):
    space, facts = tile.space(problem, TARGET) | narrowed, chip(SOC)
    grid = ({"family": "tile", **dict(zip(space, row, strict=True))} for row in product(*space.values()))
    configs = list(filter(None, (legal_or_none(problem, TARGET, config) for config in grid)))
    assert len(configs) >= 10

    for config in random.Random(0).sample(configs, 10):
        lowered = frontend.lower(tile.plan(problem, TARGET, config), SOC)
        used = dict(re.findall(r"(L1|L0[ABC]) = (\d+) : i64", lowered.ir))
        assert "AscendC::Mmad" in lowered.source and len(used) == 4
        assert all(int(size) <= getattr(facts, f"{name.lower()}_bytes") for name, size in used.items()), config


@pytest.mark.parametrize("backend", ["npu", "camodel"])
def test_it_is_tuned_over_the_stand_in_and_looked_up(tune, cli, host, backend):
    machine = host(soc=SOC, backend=backend, faults=[{"kind": "wrong", "base_k": 64}])

    result = tune("--backend", backend, "--soc", SOC, "--trials", "6", env=machine.environment)

    assert result.returncode == 0, result.stderr
    config = json.loads(result.stdout)["results"][0]["config"]
    assert config["family"] == "tile" and config["base_k"] != 64
    served = cli("lookup", 40, 100, 192, "--plugin", PLUGIN, "--json", env=machine.environment)
    assert json.loads(served.stdout)["config"] == config


def test_it_is_tuned_on_the_simulator_and_served(cli, tmp_path):
    (tmp_path / "shapes.yaml").write_text("- {m: 1024, n: 16, k: 64, dtype: fp32, layout: kn}")
    options = "--backend", "sim", "--soc", "Ascend950PR_9599", "--plugin", PLUGIN, "--trials", 4
    result = cli("tune", "--shapes", "shapes.yaml", "--families", "tile,direct", *options)
    assert result.returncode == 0, result.stderr
    said = " ".join((result.stdout + result.stderr).split())
    assert "cannot validate a ranking" in said and "direct does not run on Ascend950PR_9599" in said

    script = f"""
import ascmm, torch
ascmm.load_plugin({str(PLUGIN)!r})
x, weight = torch.randn(1024, 64), torch.randn(64, 16).T
torch.testing.assert_close(ascmm.linear(x, weight, table="tuned.db"), x @ weight.T)
assert ascmm.stats().exact == 1 and ascmm.stats().last.config.family == "tile"
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_decorator_tunes_vector_and_cube_kernels_of_the_tile_api(tmp_path):
    from asc.experimental import asctile

    @ascmm.tunable(space={"size": [64, 512]}, blocks=4, outputs=["y"], reference=lambda x: 2 * np.maximum(x, 0))
    @asctile.jit
    def scaled(x: asctile.GlobalAddress, y: asctile.GlobalAddress, n: int, size: asctile.ConstExpr):
        source, result = asctile.global_tensor(x, [n]), asctile.global_tensor(y, [n])
        for start in asctile.range(asctile.block_idx() * size, n, asctile.block_num() * size, unroll_factor=2):
            asctile.copy_out(asctile.relu(asctile.copy_in(source, [start], [size])) * 2.0, result, [start])

    @ascmm.tunable(space={"rows": [16, 64]}, blocks=1, outputs=["y"], reference=lambda x: np.maximum(x @ x, 0))
    @asctile.jit
    def square(x: asctile.GlobalAddress, y: asctile.GlobalAddress, rows: asctile.ConstExpr):
        source, result = asctile.global_tensor(x, [64, 64]), asctile.global_tensor(y, [64, 64])
        right = asctile.copy_in(source, [0, 0], [64, 64], asctile.TensorLocation.L0B)
        for top in asctile.range(0, 64, rows):
            left = asctile.copy_in(source, [top, 0], [rows, 64], asctile.TensorLocation.L0A)
            asctile.copy_out(asctile.relu(left @ right), result, [top, 0])

    random, options = np.random.default_rng(0), {"db": tmp_path / "tuned.db", "backend": "sim", "soc": SOC, "jobs": 1}
    x, y = random.normal(size=9001).astype(np.float32), np.zeros(9001, np.float32)
    assert scaled.tune(x, y, 9001, **options).config["size"] == 512
    scaled(x, y, 9001)
    assert (y == 2 * np.maximum(x, 0)).all()

    x, y = random.integers(-3, 4, (64, 64)).astype(np.float32), np.zeros((64, 64), np.float32)
    square.tune(x, y, **options)
    square(x, y)
    assert (y == np.maximum(x @ x, 0)).all()


def test_the_910b_has_none_of_the_950s_instructions(tile):
    problem = Problem(16, 16, 16)
    launch = tile.plan(problem, SIM, resolve(problem, SIM, {"family": "tile"}))
    with pytest.raises(Fault, match="Ascend910B3 has no buffer locks"):
        execute(replace(make_call(launch, SIM, {}), chip=chip("910B3")))
