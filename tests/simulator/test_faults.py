"""Break a kernel's compiled IR, or give it what its rules forbid, and the simulator must say so."""

import re
from dataclasses import replace

import numpy as np
import pytest

from ascmm import Config, Problem, runtime
from ascmm.backends import sim
from ascmm.checks.matmul import check_coverage
from ascmm.checks.operands import Operands
from ascmm.runtime import frontend
from ascmm.search_spaces import resolve
from ascmm.simulator import Fault, Tile, Unsupported
from tests.kernels.strategies import TARGET

# Every buffer is reused, and each branch of the tile loop is taken.
PIPELINED = {"family": "direct", "tile_m": 16, "tile_n": 32, "tile_k": 64, "base_k": 32}
PIPELINED |= {"l0c_stages": 1, "unit_flag": 0, "blocks": 1}
SMALL = Problem(16, 96, 128)
SOURCE_LINE = r"^\w+\.py:\d+"


def verdict(monkeypatch, problem, config, edit):
    """Check a config whose IR went through `edit`."""
    lower = frontend.lower
    with monkeypatch.context() as patch:
        patch.setattr(frontend, "lower", lambda *args: replace(lower(*args), ir=edit(lower(*args).ir)))
        return sim.SimBackend().check(problem, TARGET, Config(config))


def verdict_past_the_rules(monkeypatch, problem, legal, **knobs):
    config = Config(resolve(problem, TARGET, legal) | knobs)
    monkeypatch.setattr(sim, "resolve", lambda *_: config)
    return sim.SimBackend().check(problem, TARGET, config)


def ir_lines(problem, config):
    launch = runtime.plan(problem, TARGET, resolve(problem, TARGET, config))
    return frontend.lower(launch, TARGET.soc).ir.splitlines()


def without(lines, doomed):
    return lambda _: "\n".join(line for number, line in enumerate(lines) if number not in doomed)


@pytest.mark.parametrize(
    ("problem", "pairs"),
    [(Problem(16, 96, 128, "int8", "fp16", bias=True), 11), (Problem(16, 96, 128, "bf16", bias=True), 8), (SMALL, 6)],
    ids=str,
)
def test_deleting_any_set_and_wait_pair_is_a_race(monkeypatch, problem, pairs):
    lines, events = ir_lines(problem, PIPELINED), {}
    for number, line in enumerate(lines):
        if flag := re.search(r"_flag (\w+), (%c[45]_)?", line):  # ids 4 and 5 guard the bias
            events.setdefault(flag.groups(), set()).add(number)
    assert len(events) == pairs
    for event, numbers in events.items():
        # With several steps to a tile, their flags happen to guard the bias as well.
        configs = PIPELINED, PIPELINED | {"tile_k": 128, "base_k": 128}
        reasons = (verdict(monkeypatch, problem, config, without(lines, numbers)).reason for config in configs)
        assert any(re.search(SOURCE_LINE + ".*: race in", reason) for reason in reasons), event


def test_deleting_any_one_flag_is_caught(monkeypatch):
    problem = Problem(16, 96, 128, "int8", "fp16", bias=True)
    lines, reasons = ir_lines(problem, PIPELINED), []
    for number in (number for number, line in enumerate(lines) if "_flag " in line):
        result = verdict(monkeypatch, problem, PIPELINED, without(lines, {number}))
        assert result.status == "wrong" and re.search(SOURCE_LINE, result.reason), lines[number]
        reasons.append(result.reason)
    for kind in ("deadlock", "race", "left raised", "still raised"):
        assert any(kind in reason for reason in reasons), kind


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (r".*pipe_barrier pipe_m.*", "", "race in L0C"),
        (r".*pipe_barrier pipe_all.*|.*= ascendc.pipe .*", "", "end it with a PIPE_ALL barrier"),
        (r"(.*)pipe_barrier pipe_all", r"\1set_mm_layout_transform %c1_i32\n\g<0>", "leaves the cube's layout"),
        (r".*init_soc_state.*|.*= ascendc.pipe .*", "", "atomic mode"),
        (r".*ascendc.fixpipe %.*", "", r"y\[0, 0\] is written 0 times"),
        (r"= ascendc.get_block_idx", "= arith.constant 0", "race in y_pointer: fixpipe of cube core 1 writes what"),
        (r".*load_data_l0.*", "", r"y\[0, 0\] is nan"),
        (r"(mmad_params\().*?\)", r"\1)", "lacks parameters"),
    ],
)
def test_other_damage_is_named(monkeypatch, old, new, reason):
    result = verdict(monkeypatch, SMALL, PIPELINED | {"blocks": 2}, lambda ir: re.sub(old, new, ir))
    assert re.search(f"{SOURCE_LINE}.*{reason}", result.reason)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (r".*unitFlag.*", "", "deadlock: fixpipe waits for the unit flag"),
        (r"(unitFlag.*, )%\w+ :", r"\1%c3_i32 :", "deadlock: cube waits for the unit flag"),
        (r"(unitFlag.*, )%\w+ :", r"\1%c1_i32 :", "a unit flag is 0, 2 or 3"),
    ],
)
def test_misused_unit_flags_are_caught(monkeypatch, old, new, reason):
    result = verdict(monkeypatch, SMALL, PIPELINED | {"unit_flag": 1}, lambda ir: re.sub(old, new, ir))
    assert reason in result.reason


def test_a_fault_in_a_later_tile_of_a_large_problem_is_caught(monkeypatch):
    def edit(ir):  # L0C's stage counter never wraps
        stage = re.search(r"set_flag m_fix, (%\w+)", ir)[1]
        return re.sub(rf"{stage} = arith.remsi (%\w+), %\w+", rf"{stage} = arith.addi \1, %c0_i32", ir)

    config = {"family": "direct", "tile_m": 128, "tile_n": 128, "l0c_stages": 2}
    assert "deadlock" in verdict(monkeypatch, Problem(4096, 384, 256), config, edit).reason


def test_a_wrong_tail_of_a_large_problem_is_caught(monkeypatch):
    def edit(ir):  # Fixpipe reads a tile of any height as if it were 128 rows high
        ir = re.sub(r"(fixpipe_params_v220\(%\w+, %\w+), %\w+", r"\1, %height", ir)
        return ir.replace("    ascendc.init_soc_state", "%height = arith.constant 128 : i32\nascendc.init_soc_state")

    config = {"family": "direct", "tile_m": 128, "tile_n": 128}
    assert verdict(monkeypatch, Problem(4096, 4096, 256), config, edit).status == "ok"
    assert "values checked are wrong" in verdict(monkeypatch, Problem(4000, 4096, 256), config, edit).reason


@pytest.mark.parametrize(
    ("family", "knobs", "memory"),
    [
        ("direct", {"tile_m": 256, "tile_n": 64, "base_k": 128}, "L0A"),
        ("direct", {"tile_m": 64, "tile_n": 256, "base_k": 128}, "L0B"),
        ("direct", {"tile_m": 256, "tile_n": 256, "base_k": 32, "tile_k": 128}, "L0C"),
        ("direct", {"tile_m": 128, "tile_n": 256, "base_k": 64, "tile_k": 256, "l1_stages": 3}, "L1"),
        ("mdl", {"base_m": 256, "base_n": 16, "base_k": 128}, "L0A"),
        ("norm", {"base_m": 16, "base_k": 128}, "L0B"),
        ("mdl", {"l0c_stages": 2}, "L0C"),
        ("norm", {"depth_b1": 17}, "L1"),
    ],
)
def test_overfilling_a_buffer_is_caught(monkeypatch, family, knobs, memory):
    result = verdict_past_the_rules(monkeypatch, Problem(256, 256, 1024), {"family": family}, **knobs)
    assert re.search(f"{SOURCE_LINE}.*overflow.* of {memory},", result.reason)


def test_a_value_cut_by_a_narrow_field_is_caught(monkeypatch):
    knobs = {"tile_n": 128, "tile_k": 512, "base_k": 512, "l0_stages": 1}
    result = verdict_past_the_rules(monkeypatch, Problem(16, 128, 512), {"family": "direct"}, **knobs)
    assert re.search(f"{SOURCE_LINE}.*repeat_times is 256; the field holds 1 to 255", result.reason)


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("direct", "arith.constant 65535", "arith.constant 99999"),
        ("mdl", "intrinsics_check = true", "intrinsics_check = false"),
    ],
)
def test_a_row_pitch_past_16_bits_is_caught(monkeypatch, family, old, new):
    result = verdict(monkeypatch, Problem(2, 16, 65536), {"family": family}, lambda ir: ir.replace(old, new))
    assert "65536" in result.reason


def test_reading_past_an_operand_is_caught():
    operands = {"x": Operands(SMALL).array("x"), "weight": Operands(SMALL).array("weight")[:-1]}
    with pytest.raises(Fault, match=r"overflow: .* of weight_pointer"):
        sim.run_all(SMALL, TARGET, PIPELINED, operands)


def test_a_swap_of_loop_variables_is_refused(monkeypatch):
    def edit(ir):
        loop = re.search(r"iter_args\((%\w+) = \S+ (%\w+) =", ir)
        return re.sub(r"scf.yield \S+ \S+ : i32, i32", f"scf.yield {loop[2]}, {loop[1]}", ir)

    assert "miscompiles" in verdict(monkeypatch, SMALL, PIPELINED, edit).reason


@pytest.mark.parametrize("operation", ["ascendc.add_l2", 'emitasc.verbatim "Foo()"'])
def test_what_the_simulator_does_not_know_is_never_skipped(monkeypatch, operation):
    with pytest.raises(Unsupported, match="--backend npu"):
        verdict(monkeypatch, SMALL, PIPELINED, lambda ir: ir.replace("ascendc.init_soc_state", operation))


@pytest.mark.parametrize(
    ("tiles", "reason"),
    [
        ([Tile(0, 4, 4, 8), Tile(4, 4, 5, 8)], "leaves the 4 x 8 output"),
        ([Tile(0, 4, 5, 8), Tile(4, 4, 4, 8)], r"y\[0, 4\] is written 2 times"),
        ([], "written 0 times"),
    ],
)
def test_coverage(tiles, reason):
    with pytest.raises(Fault, match=reason):
        check_coverage("kernel", tiles, 4, 8)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "int8"])
def test_the_reference_notices_one_missing_product(dtype):
    problem, rows = Problem(32, 32, 4096, dtype), np.arange(32)
    operands = Operands(problem)
    x, weight = (operands.array(name).astype(float) for name in ("x", "weight"))
    assert operands.mismatch(x @ weight.T, rows, rows) is None
    assert operands.mismatch(x[:, 1:] @ weight[:, 1:].T, rows, rows)


def test_an_int8_panel_that_cann_misplaces_is_a_fault(monkeypatch):
    problem, legal = Problem(16, 96, 128, "int8", "int32"), {"family": "mdl", "base_n": 32, "step_n": 2, "region_n": 96}
    assert verdict_past_the_rules(monkeypatch, problem, legal).status == "ok"
    assert "up to 32 columns" in verdict_past_the_rules(monkeypatch, problem, legal, base_n=48).reason


@pytest.mark.parametrize(("k", "ends", "faults"), [(64, False, True), (64, True, False), (128, False, False)])
def test_a_static_tiling_that_keeps_l0_from_region_to_region_is_a_fault(monkeypatch, k, ends, faults):
    def edit(ir):
        return re.sub(r"ascendc.matmul.iterate_all (%\w+).*", r"\g<0>\nascendc.matmul.end \1", ir) if ends else ir

    problem, legal = Problem(32, 64, k), {"family": "mdl", "base_m": 32, "base_n": 32, "base_k": 64, "region_n": 32}
    config = Config(resolve(problem, TARGET, legal) | {"static": 1, "blocks": 1})
    monkeypatch.setattr(sim, "resolve", lambda *_: config)
    result = verdict(monkeypatch, problem, config, edit)
    assert "call end() after each iterate_all" in result.reason if faults else result.status == "ok"
