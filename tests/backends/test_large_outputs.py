"""Every element of a large output is checked on the simulator, by a proof."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ascmm import Config, Pointer, Problem, runtime
from ascmm.backends import sim
from ascmm.checks import matmul
from ascmm.checks.operands import Operands
from ascmm.runtime import frontend
from ascmm.search_spaces import resolve
from ascmm.simulator import Buffer, Fault, Program
from ascmm.simulator.instructions.products import Mmad
from ascmm.simulator.reading.lowering import Lowering
from tests.kernels.strategies import TARGET

DIRECT = {"family": "direct", "tile_m": 16, "tile_n": 128, "tile_k": 128, "unit_flag": 0, "blocks": 4}
RINGS = {"tile_m": 64, "tile_n": 96, "tile_k": 256, "unit_flag": 0, "sum_piece": 16, "blocks": 4}
PLAIN = Problem(40, 2048, 512, bias=True), DIRECT
BATCH = Problem(16, 256, 256, layout="kn", batch=12), DIRECT
EXPERTS = Problem(300, 128, 256, groups=40), DIRECT
DYNAMIC = Problem(400, 500, 600, "int8", "bf16", layout="kn_nz", token_scale=True), RINGS | {"family": "w8a8"}
MIXED_EXPERTS = replace(DYNAMIC[0], n=192, k=256, groups=20), DYNAMIC[1]
W4A8 = Problem(70, 501, 601, "int8", "bf16", False, "kn", "km", "int4", token_scale=True), RINGS | {"family": "w4a8"}
SPLIT = Problem(64, 1024, 768, "bf16", bias=True), DIRECT | {"tile_m": 64, "tile_n": 64, "split_k": 2}
GATES = Problem(200, 1088, 256, "int8", layout="kn_nz", epilogue="swiglu_quant"), DYNAMIC[1]


@pytest.fixture(autouse=True)
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(matmul, "WHOLE_RUN_INSTRUCTIONS", 0)


@pytest.fixture
def no_whole_run(monkeypatch):
    monkeypatch.setattr(sim.Simulation, "outputs", lambda *_: pytest.fail("the proof left it to a whole run"))


@pytest.fixture
def misaddress(monkeypatch):
    """Gives a kernel a bug: each byte address at which it copies from or to this tensor goes through `change`."""

    def misaddress(case, tensor, change, more=""):
        launch, issue = runtime.plan(case[0], TARGET, resolve(case[0], TARGET, case[1])), Lowering.issue
        names = [isinstance(each, Pointer) and each.operand for each in frontend.runtime_arguments(launch).values()]

        def changed(lowering, op, kind, arguments):
            tensors = [
                each._replace(address=lowering.compute(f"{lowering.name_of(change)}({each.address}, {more})"))
                if each.place.memory == "GM" and names[each.place.argument] == tensor
                else each
                for each in arguments.tensors
            ]
            issue(lowering, op, kind, arguments._replace(tensors=tensors))

        monkeypatch.setattr(Lowering, "issue", changed)
        monkeypatch.setattr(sim, "_program", cache(Program))

    return misaddress


def only(address, instead):
    return lambda given: instead if given == address else given


def check(problem, config):
    return sim.SimBackend().check(problem, TARGET, Config(config))


def passed(result):
    return (result.status, result.checked, result.reason) == ("ok", True, "")


@pytest.mark.parametrize(
    ("case", "tensor", "change", "reason"),
    [
        (PLAIN, "bias", only(2 * 13 * 128, 0), r"y\[\d+, 166\d\] is"),
        (PLAIN, "weight", only(2 * (9 * 128 * 512 + 128), 2 * 9 * 128 * 512), r"y\[\d+, 1152\] is"),
        (PLAIN, "x", only(2 * 32 * 512, 0), r"y\[32, \d+\] is"),
        (PLAIN, "x", only(2 * 32 * 512, 2 * 33 * 512), "overflow: bytes .* of x"),
        (PLAIN, "y", only(2 * 128, 0), "is written 2 times"),
        (BATCH, "weight", only(2 * 7 * 256 * 256, 0), r"y\[112, 0\] is"),
        (EXPERTS, "weight", only(2 * 33 * 128 * 256, 0), "values checked are wrong"),
        (EXPERTS, "x", only(2 * 101 * 256, 0), r"y\[101, 0\] is"),  # a tile starts there only in an edge routing
        (DYNAMIC, "token_scale", only(4 * 208, 0), r"y\[208, \d+\] is"),
        (DYNAMIC, "sum_ring", lambda address: address % (64 * 128 * 4), "race in sum_ring"),
        (MIXED_EXPERTS, "scale", only(4 * 17 * 192, 0), "values checked are wrong"),
        (SPLIT, "weight", only(2 * (9 * 64 * 768 + 512), 2 * (8 * 64 * 768 + 512)), r"y\[\d+, 57\d\] is"),
        (SPLIT, "sum_ring", only(4 * 48 * 128, 4 * 47 * 128), r"y\[48, \d+\] is"),  # the last piece, a row too high
        (SPLIT, "sum_ring", only(4 * 48 * 128, 4 * 49 * 128), "race in sum_ring"),  # it ends in the next stage
        (SPLIT, "sum_ring", only(4 * 48 * 128, 4 * (48 * 128 + 8)), r"y\[48, \d+\] is"),
        (SPLIT, "sum_ring", only(4 * (3 * 64 + 16) * 128, 4 * (3 * 64 + 15) * 128), r"y\[16, 38\d\] is"),  # in one turn
        (SPLIT, "bias", only(2 * 9 * 64, 0), r"y\[\d+, 57\d\] is"),
        (GATES, "weight", only(640 * 256, 96 * 256), r"activations\[\d+, \d+\] is"),  # gate columns in place of up
        (W4A8, "weight", only(256 * 251 + 48, 48), "values checked are wrong"),
    ],
)
def test_one_wrong_address_is_found(misaddress, no_whole_run, case, tensor, change, reason):
    misaddress(case, tensor, change)
    result = check(*case)
    assert result.status == "wrong" and re.search(reason, result.reason)


def test_right_sums_of_the_wrong_part_of_k_are_found(misaddress, no_whole_run):
    for tensor in ("x", "weight"):  # the first part reads a chunk of the second in place of one of its own
        misaddress(SPLIT, tensor, lambda address: address + 2 * 384 * (address % (2 * 768) == 2 * 128))
    assert check(*SPLIT).status == "wrong"


def test_rows_that_get_the_sums_of_another_expert_are_found(monkeypatch, misaddress, no_whole_run):
    """The cube's tile runs over both experts. Each vector core finishes the rows of one, and with the right scales."""
    problem = replace(DYNAMIC[0], m=64, n=96, groups=2)
    reference, buffer = matmul.MatmulReference(problem, (32, 32)), Operands.buffer
    all_to_last = Buffer(np.frombuffer(np.int64([0, 64]).tobytes(), np.uint8))
    monkeypatch.setattr(Operands, "buffer", lambda self, name: all_to_last if name == "counts" else buffer(self, name))
    monkeypatch.setattr(reference, "others", list)  # a batch has no other routings to show it
    misaddress((problem, DYNAMIC[1]), "scale", lambda _, half: 4 * 96 * half, "machine.core_id.sub_block")
    with pytest.raises(Fault, match=r"y\[0, \d+\] is"):
        sim.Simulation(problem, TARGET, DYNAMIC[1], reference=reference).execute(compares=True)


def test_the_proof_finds_the_race_between_two_blocks_that_do_the_same(monkeypatch, no_whole_run):
    lowered = frontend.lower(runtime.plan(SPLIT[0], TARGET, resolve(SPLIT[0], TARGET, SPLIT[1])), TARGET.soc)
    own_pair_only, count = re.subn(r"(cross_core_set_flag \S+), 0,", r"\1, 1,", lowered.ir)
    monkeypatch.setattr(frontend, "lower", lambda *_: replace(lowered, ir=own_pair_only))
    assert count and "race in sum_ring" in check(*SPLIT).reason


def test_what_one_n_has_proved_does_not_clear_a_wrong_tile_of_another(misaddress, no_whole_run):
    problem, config = SPLIT
    misaddress(SPLIT, "weight", only(2 * 20 * 64 * 768, 0))
    assert [check(replace(problem, n=n), config).status for n in (1024, 2048, 1280)] == ["ok", "wrong", "ok"]


def test_what_one_m_has_proved_does_not_clear_a_wrong_tile_of_another(misaddress, no_whole_run):
    problem, config = PLAIN
    misaddress(PLAIN, "x", only(2 * 32 * 512, 0))
    statuses = [check(replace(problem, m=m), config).status for m in (32, 48, 48, 32)]
    assert statuses == ["ok", "wrong", "wrong", "ok"]


def test_a_store_to_an_input_is_a_fault(monkeypatch):
    def plan(*arguments, plan=runtime.plan):
        launch = plan(*arguments)
        swapped = {
            name: Pointer("x", "fp16") for name, each in launch.arguments.items() if each == Pointer("y", "fp16")
        }
        return replace(launch, arguments=launch.arguments | swapped)

    monkeypatch.setattr(runtime, "plan", plan)
    assert re.search("the kernel writes to .*, which is an input", check(Problem(16, 128, 512), DIRECT).reason)


def test_the_proof_finds_the_race_of_each_missing_flag(monkeypatch, no_whole_run):
    lower, case = frontend.lower, (Problem(100, 32, 256, groups=6), DIRECT | {"l0c_stages": 1, "blocks": 2})
    launch = runtime.plan(case[0], TARGET, resolve(case[0], TARGET, case[1]))
    lowered = lower(launch, TARGET.soc)
    events = set(re.findall(r"set_flag (\w+),", lowered.ir))
    assert len(events) == 6
    for event in events:
        edited = replace(lowered, ir=re.sub(f".*_flag {event},.*", "", lowered.ir))
        monkeypatch.setattr(frontend, "lower", lambda *_, edited=edited: edited)
        assert "race in" in check(*case).reason


@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Problem(300, 600, 1000, "bf16", bias=True), {"family": "direct", "tile_n": 64}),
        (Problem(7, 3000, 2000, "int8", "fp16", True, "nz"), {"family": "direct", "tile_n": 48, "keep_x": 1}),
        (Problem(40, 1000, 3000, "fp16", "fp16", True, "kn"), {"family": "direct", "tile_n": 96, "split_k": 3}),
        (Problem(40, 3000, 2000, "int8", "fp16", True, "kn_nz", "km"), {"family": "direct", "tile_n": 64}),
        (Problem(40, 1000, 500, "bf16", layout="kn", x_layout="km", batch=5), {"family": "direct", "tile_m": 32}),
        (Problem(600, 200, 300, "bf16", "", True, "kn_nz", groups=40), DIRECT | {"tile_m": 32, "l1_stages": 3}),
        (Problem(100, 3000, 1100), {"family": "direct", "tile_n": 64, "tile_k": 128, "x_tile_k": 512}),
        (Problem(300, 3000, 1000, "fp32"), {"family": "norm"}),
        (Problem(300, 3008, 2016, "int8", "fp16", True, "nz"), {"family": "mdl"}),
        DYNAMIC,
        MIXED_EXPERTS,
        W4A8,
        SPLIT,
        GATES,
    ],
    ids=str,
)
def test_the_built_in_kernels_are_proven_without_a_whole_run(no_whole_run, problem, config):
    assert passed(check(problem, config))


def test_a_right_kernel_passes_though_the_proof_loses_track_of_it(monkeypatch):
    monkeypatch.setattr(Mmad, "reads_destination", False)  # so that a formula holds only the last part of K
    monkeypatch.setattr(sim, "_program", cache(Program))
    assert passed(check(*PLAIN))


def test_where_the_proof_gives_up_every_block_runs(monkeypatch, misaddress):
    monkeypatch.setattr(matmul, "MOST_COPIES_FOLLOWED", 0)
    assert passed(check(*PLAIN))
    misaddress(PLAIN, "bias", only(2 * 15 * 128, 0))
    assert check(*PLAIN).status == "wrong"


def test_a_check_that_cannot_finish_says_so(monkeypatch):
    monkeypatch.setattr(matmul, "MOST_COPIES_FOLLOWED", 0)
    monkeypatch.setattr(matmul, "MOST_INSTRUCTIONS_RUN", 1000)
    result = check(*PLAIN)
    assert (result.status, result.checked) == ("ok", False)
    assert result.reason.startswith("not checked for hazards or numbers: it has too many copies")
    assert sim.hazards(PLAIN[0], TARGET, Config(DIRECT)).reason.startswith("not checked for hazards: ")
