"""Every element of a large output is checked on the simulator, by a proof."""

import re
import sys
from dataclasses import replace
from importlib import util
from pathlib import Path

import pytest

from ascmm import Config, Problem
from ascmm.backends import screening, sim
from ascmm.checks import matmul, patterns
from ascmm.kernels import dequantising, direct, mixed, pipeline, schedulers, widening
from ascmm.simulator.instructions.dataflow import Mmad
from tests.kernels.strategies import TARGET

DIRECT = Config(family="direct", tile_n=128, unit_flag=0)
DECODE, PREFILL = Problem(16, 6144, 4096, bias=True), Problem(1024, 4096, 1024, bias=True)
MEDIUM = Problem(16, 6144, 512, bias=True)
EXPERTS = Problem(24, 1280, 512, groups=4)
NEXT_TILES_PANELS = "gm, tile, chunk + ahead", "gm, next_tile, chunk + ahead"
NEXT_TILES_BIAS = "load_bias(tiling, gm, tile,", "load_bias(tiling, gm, next_tile,"
FIRST_CORES_PANELS = "tile(tiling, core, core)", "tile(tiling, 0, core)"
DYNAMIC = Problem(600, 1500, 600, "int8", "bf16", layout="kn_nz", token_scale=True)
W4A8 = Problem(70, 1501, 601, "int8", "bf16", False, "kn", "km", "int4", token_scale=True)
FIXPIPE = "cube.fixpipe(stage, l0_c, None, tile.rows, tile.columns, pitch, options)"
RINGS = {"tile_m": 64, "tile_n": 96, "tile_k": 256, "unit_flag": 0, "sum_piece": 16, "blocks": 4}


@pytest.fixture
def load(monkeypatch, tmp_path):
    def load(module, source):
        (path := tmp_path / Path(module.__file__).name).write_text(source)
        spec = util.spec_from_file_location(f"changed_{path.stem}", path)
        monkeypatch.setitem(sys.modules, spec.name, changed := util.module_from_spec(spec))
        spec.loader.exec_module(changed)
        return changed

    return load


@pytest.fixture
def change_mixed(monkeypatch, load):
    monkeypatch.setattr(matmul, "WHOLE_RUN_INSTRUCTIONS", 0)

    def change(module, old, new):
        source = Path(module.__file__).read_text()
        assert old in source
        changed = load(mixed, Path(mixed.__file__).read_text())
        setattr(changed, Path(module.__file__).stem, load(module, source.replace(old, new)))
        monkeypatch.setattr(mixed, "plan", changed.plan)

    return change


@pytest.fixture
def change_direct(monkeypatch, load):
    def change(old, new):
        (module,) = (each for each in (pipeline, schedulers) if old in Path(each.__file__).read_text())
        source = Path(module.__file__).read_text()
        changed = load(direct, Path(direct.__file__).read_text())
        setattr(changed, Path(module.__file__).stem, load(module, source.replace(old, new)))
        monkeypatch.setattr(direct, "plan", changed.plan)

    return change


@pytest.fixture
def no_whole_run(monkeypatch):
    monkeypatch.setattr(sim.Simulation, "outputs", lambda _: pytest.fail("the proof left it to a whole run"))


def check(problem, config=DIRECT):
    return sim.SimBackend().check(problem, TARGET, config)


def passed(result):
    return (result.status, result.checked, result.reason) == ("ok", True, "")


@pytest.mark.parametrize("change", [NEXT_TILES_PANELS, NEXT_TILES_BIAS, FIRST_CORES_PANELS])
def test_a_kernel_that_reads_another_tiles_data_is_wrong(change_direct, no_whole_run, change):
    change_direct(*change)
    for problem in (DECODE, PREFILL):
        result = check(problem)
        assert result.status == "wrong" and "values checked are wrong" in result.reason


def test_one_wrong_tile_of_one_core_is_found(change_direct, no_whole_run):
    moved = "tile._replace(column=3 * 128 if tile.column == 27 * 128 else tile.column)"
    change_direct(NEXT_TILES_BIAS[0], f"load_bias(tiling, gm, {moved},")
    assert f"y[0, {27 * 128}] is" in check(MEDIUM).reason


@pytest.mark.parametrize(
    ("module", "old", "new", "reason"),
    [
        (dequantising, "piece, stage[", "piece._replace(row=row if turn == 5 else piece.row), stage[", "are wrong"),
        (widening, "first_line * pitch_bytes", "(first_line if turn != 3 else 0) * pitch_bytes", "are wrong"),
        (
            dequantising,
            f"SUM_RING.wait_empty()\n    {FIXPIPE}",
            f"{FIXPIPE}\n    SUM_RING.wait_empty()",
            "race in sum_ring",
        ),
        (widening, "_ring, block, number,", "_ring, block % 3, number,", "race in weight_ring"),
    ],
    ids=["one token scale", "one panel", "a late wait", "a shared ring"],
)
def test_the_proof_finds_a_mixed_kernels_fault(change_mixed, no_whole_run, module, old, new, reason):
    change_mixed(module, old, new)
    problem, family = (W4A8, "w4a8") if module is widening else (DYNAMIC, "w8a8")
    result = check(problem, Config(family=family, **RINGS))
    assert result.status == "wrong" and reason in result.reason


def test_a_kernel_may_rely_on_its_block_count(change_direct):
    change_direct("asc.get_block_num()", "20")
    assert passed(check(PREFILL, Config(DIRECT | {"blocks": 20})))


@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Problem(300, 3000, 1000, "bf16", bias=True), {"family": "direct", "tile_n": 64}),
        (Problem(7, 3000, 2000, "int8", "fp16", True, "nz"), {"family": "direct", "tile_n": 48, "keep_x": 1}),
        (Problem(40, 1000, 3000, "fp16", "fp16", True, "kn"), {"family": "direct", "tile_n": 96, "split_k": 3}),
        (Problem(40, 3000, 2000, "int8", "fp16", True, "kn_nz", "km"), {"family": "direct", "tile_n": 64}),
        (Problem(40, 1000, 500, "bf16", layout="kn", x_layout="km", batch=5), {"family": "direct", "tile_m": 32}),
        (Problem(60, 1500, 500, "bf16", "", True, "kn_nz", groups=4), {"family": "direct", "tile_m": 16}),
        (Problem(100, 3000, 1100), {"family": "direct", "tile_n": 64, "tile_k": 128, "x_tile_k": 512}),
        (Problem(300, 3000, 1000, "fp32"), {"family": "norm"}),
        (Problem(300, 3008, 2016, "int8", "fp16", True, "nz"), {"family": "mdl"}),
        (DYNAMIC, {"family": "w8a8", **RINGS}),
        (replace(W4A8, m=330), {"family": "w4a8", **RINGS}),
    ],
    ids=str,
)
def test_the_built_in_kernels_are_proven_without_a_whole_run(no_whole_run, problem, config):
    assert passed(check(problem, Config(config)))


def test_a_right_kernel_passes_though_the_proof_loses_track_of_it(monkeypatch):
    monkeypatch.setattr(Mmad, "accumulates", False)  # so that a recipe holds only the last part of K
    assert passed(check(MEDIUM))


def test_without_the_proof_every_block_runs(monkeypatch, change_direct):
    monkeypatch.setattr(patterns, "applies", lambda *_: False)
    assert passed(check(MEDIUM))
    change_direct(*FIRST_CORES_PANELS)
    assert check(MEDIUM).status == "wrong"


def test_what_is_too_much_work_is_reported_as_not_checked(monkeypatch):
    monkeypatch.setattr(matmul, "MOST_COPIES_FOLLOWED", 150)
    assert passed(check(MEDIUM))
    monkeypatch.setattr(matmul, "MOST_INSTRUCTIONS_RUN", 1000)
    result = check(MEDIUM)
    assert (result.status, result.checked) == ("ok", False)
    assert result.reason.startswith("not checked for hazards or numbers on")
    assert screening.require_safe(MEDIUM, TARGET, DIRECT).startswith("not checked for hazards on")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (("held_group, held_top, held_rows, held_unit, core)", "0, held_top, held_rows, held_unit, core)"), EXPERTS),
        (NEXT_TILES_PANELS, Problem(16, 512, 1024, layout="kn", batch=30)),
    ],
)
def test_a_kernel_that_reads_another_products_weight_is_wrong(change_direct, no_whole_run, change, problem):
    change_direct(*change)
    assert "values checked are wrong" in check(problem).reason


def test_a_kernel_that_is_right_only_without_empty_experts_is_wrong(change_direct):
    problem = Problem(64, 32, 32, groups=4)
    change_direct("variables(group, top,", "variables(least(group, held_group + 1), top,")
    config = Config(DIRECT | {"blocks": 1, "tile_k": 16})
    assert not matmul.MatmulReference(problem).mismatch(sim.Simulation(problem, TARGET, config).outputs(), config)
    assert check(problem, config).status == "wrong"


def test_of_too_many_experts_some_blocks_still_run(monkeypatch, change_direct):
    monkeypatch.setattr(matmul, "FEW_EXPERTS", 0)
    monkeypatch.setattr(matmul, "MOST_INSTRUCTIONS_RUN", 500)
    assert re.match(r"not checked for hazards or numbers on 1\d of 20 cores", check(EXPERTS).reason)
    change_direct("variables(group, top,", "variables(group // 2, top,")
    assert check(EXPERTS).status == "wrong"
