"""Which layers a server would run, and what it gains: the same in the tables, the page and the JSON."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

import ascmm
from ascmm.commands.lookup import lookup
from ascmm.commands.tune import tune
from ascmm.db.store import Store
from ascmm.hardware import SHIPPED_PROFILE
from ascmm.lookup import rules
from ascmm.operations import roofline_us
from ascmm.problems import KernelProblem, Origin, Problem, Shape
from ascmm.records import VENDOR, Config, Measurement, Trial
from ascmm.report.exporting import export
from ascmm.report.page import write_page
from ascmm.shapes.models.server import FUSED
from ascmm.shapes.reading import Workload
from tests.db.samples import NPU, SIM, run, winner
from tests.report.samples import current, document, lines, printed, stale
from tests.report.test_models import LLAMA
from tests.report.test_page import texts, visit

STEP = Origin("/model/config.json", "tp 1#a", 16)
W8A8 = {"dtype": "int8", "out_dtype": "bf16", "token_scale": True}


def layer(n, **fields):
    return Problem(16, n, 1024, **fields)


WRONG = current(layer(512), 10.0, 50.0)
UNKNOWN = replace(current(layer(576), 10.0, 50.0), config=Config(family="mine", tile=1))
LAYERS = {  # a winner, and what the report has to say of it
    "fast": (current(layer(64), 20.0, 50.0), "in graphs", "host time"),  # no eager gain pays for the hook
    "slight": (current(layer(128), 45.0, 50.0), "in graphs", "host time"),
    "split": (current(layer(192), 30.0, 50.0, knobs={"split_k": 2}), "in graphs", "host time"),
    "lm_head": (current(layer(256), 45.0, 50.0), "no", "host time"),
    "old": (stale(current(layer(320), 10.0, 50.0)), "no", "stale"),
    "losing": (current(layer(384), 50.0, 50.0, config=VENDOR), "no", "vendor wins"),
    "slower": (current(layer(400), 60.0, 50.0), "no", "no evidence"),
    "unrivalled": (current(layer(448), 10.0), "no", "no evidence"),
    "wrong": (WRONG, "no", "found wrong"),
    "plugin": (UNKNOWN, "no", "plugin not installed"),
    "expert_gate_up": (current(layer(640, groups=4, layout="kn_nz", **W8A8), 10.0, 50.0), "no", "fused"),
    "int4": (current(layer(704, weight_dtype="int4", **W8A8), 10.0, 50.0), "no", "unsupported call"),
    "biased": (current(layer(768, bias=True, **W8A8), 10.0, 50.0), "no", "fused with a floating-point bias"),
    "absorbed_v": (current(layer(64, batch=2, layout="kn"), 49.5, 50.0), "no", "fused with a transpose"),
}
EXPECTED = {name: (served, reason) for name, (_, served, reason) in LAYERS.items()}


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    shapes = {name: Shape(each.problem, name, 2, STEP) for name, (each, _, _) in LAYERS.items()}
    db = run(tmp_path_factory.mktemp("served") / "tuned.db", *shapes.values(), target=NPU)
    run(db, *(each for each, _, _ in LAYERS.values()))
    with Store(db) as store:
        store.add_shapes([shapes["expert_gate_up"]], NPU, skipped=FUSED)
        store.add_trials([Trial(WRONG.problem, NPU, WRONG.config, WRONG.provenance, Measurement("wrong"))])
    return db


@pytest.mark.parametrize("as_snapshot", [False, True])
def test_the_json_marks_each_layer_and_counts_only_what_is_served(db, tmp_path, as_snapshot):
    export(db, tmp_path / "serve.db")
    found = document(tmp_path / "serve.db" if as_snapshot else db)
    (step,) = found["steps"]
    for records in found["results"], step["shapes"]:
        assert {each["name"]: (each["served"], each["not_served"]) for each in records} == EXPECTED
    assert (step["baseline_us"], step["saved_us"], step["tuned_us"], step["untimed_us"]) == (1300, 110, 1190, 20)
    assert step["speed_up"] == 1320 / 1210
    assert step["uncovered"] == pytest.approx(1 - 300 / 1320)


def test_the_terminal_and_the_page_say_the_same(db, browser):
    cells = {name: f"no: {reason}" if served == "no" else served for name, (served, reason) in EXPECTED.items()}
    verdict = "A server would use 3 of these 14 winners, 3 of them only in captured graphs."
    table = lines(printed(db))
    assert table[1] == verdict
    assert all(
        any(line.startswith(f"{name} ") and f" {cell} 2 " in line for line in table) for name, cell in cells.items()
    )
    gain = "a server saves 110.0 us of at least 1.32 ms a step, at most 1.09x the speed of the vendor's op"
    assert f"M = 16: {gain}; 77% of the step is not served." in table
    assert any("16x448x1024 fp16 nk: the vendor's op failed" in line for line in table)

    write_page(db, page := db.with_name("report.html"))
    visit(browser, page, NPU)
    assert dict(zip(texts(browser, "#time td button"), texts(browser, "#time .served"), strict=True)) == cells
    assert texts(browser, "#alerts b") == [verdict] and "1 shape with a note" in texts(browser, "#alerts button")
    assert texts(browser, "#gain tbody tr") == ["16 ≥ 1.32 ms 110.0 µs ≤ 1.09× 77%"]


@pytest.mark.parametrize("name", ["old", "expert_gate_up"])
def test_a_gain_that_the_server_will_not_get_is_not_shown(tmp_path, browser, name):
    shape = Shape((only := LAYERS[name][0]).problem, name, 2, STEP)
    with Store(db := run(tmp_path / "tuned.db", only)) as store:
        store.add_shapes([shape], NPU, skipped=FUSED * (name != "old"))
    (step,) = document(db)["steps"]
    assert (step["speed_up"], step["uncovered"]) == (1, 1) and "a server saves nothing" in printed(db)
    write_page(db, tmp_path / "report.html")
    visit(browser, tmp_path / "report.html", NPU)
    assert texts(browser, "#gain .headline b") == ["No gain"] and not texts(browser, "#gain b.good")


def test_only_the_target_that_a_server_loads_is_served(tmp_path):
    targets = NPU, replace(NPU, cores=16), replace(NPU, cache="warm"), SIM
    db = run(tmp_path / "tuned.db", *(current(layer(64), 20.0, 50.0, target=each) for each in targets))
    reasons = {(each["backend"], each["cores"], each["cache"]): each["not_served"] for each in document(db)["results"]}
    expected = None, "other target", "other target", "estimate"
    warm = CliRunner().invoke(lookup, ["16x64x1024", "--db", db, "--cache", "warm", "--json"]).stdout
    assert json.loads(warm)["not_served"] == "other target"
    assert reasons == {(each.backend, each.cores, each.cache): why for each, why in zip(targets, expected, strict=True)}


@pytest.mark.parametrize(
    ("problem", "origin", "served"),
    [
        (Problem(256, 64, 64), STEP._replace(tokens=256), "in graphs"),
        (Problem(512, 64, 64), STEP._replace(tokens=512), "no"),
        (Problem(498, 64, 64), Origin(STEP.source, "tp 1, speculative 2#a", 498), "in graphs"),
        (Problem(16, 64, 64), Origin(STEP.source, "tp 1, transformers#a", 16), "no"),
        (Problem(2048, 64, 64), Origin("/shapes.csv", "#a"), "no"),
        (Problem(2048, 64, 64, groups=4, layout="kn"), Origin("/shapes.csv", "#a"), "in graphs"),
    ],
)
def test_a_slight_gain_counts_only_in_a_step_that_is_captured(tmp_path, problem, origin, served):
    db = run(tmp_path / "tuned.db", Shape(problem, "up", 1, origin), current(problem, 45.0, 50.0), target=NPU)
    (step,) = document(db)["steps"]
    assert (step["shapes"][0]["served"], step["saved_us"]) == (served, 0 if served == "no" else 5)


def test_a_layer_that_borrows_a_config_is_served_and_a_report_vouches_for_no_check(tmp_path):
    near, far = Problem(24, 72, 1024), Problem(999, 72, 1024)
    db = run(tmp_path / "tuned.db", Shape(near), Shape(far), current(layer(72), 20.0, 50.0), target=NPU)
    steps = {step["m"]: (step["shapes"][0]["served"], step["saved_us"]) for step in document(db)["steps"]}
    assert steps == {16: ("always", 30), 24: ("always", 0), 999: ("no", 0)}
    assert any(line.startswith("24x72x1024 fp16 borrowed always") for line in lines(printed(db)))
    table = ascmm.load(db)
    assert rules.why_not(table, table.choose(near), NPU) == rules.NOT_CHECKED


def test_a_detour_is_taken_off_the_gain(tmp_path):
    experts = current(layer(64, dtype="bf16", groups=4, layout="kn", bias=True), 20.0, 50.0)
    assert document(run(tmp_path / "tuned.db", experts))["steps"][0]["saved_us"] == 30 - 2 * SHIPPED_PROFILE.launch_us


def test_lookup_says_whether_its_config_would_be_launched(db):
    def ask(*arguments):
        return CliRunner().invoke(lookup, [*arguments, "--db", db], catch_exceptions=False).stdout

    assert json.loads(ask("16x64x1024", "--json"))["served"] == "always"
    assert "served  no: the vendor's op was the fastest" in ask("16x384x1024")


def test_a_users_kernel_shows_what_its_check_left_out(tmp_path):
    problem, left_out = KernelProblem("jit:norm", {"n": 8}), "not checked for hazards"
    best = winner(16, 5.0, problem=problem, target=NPU, family="jit:norm")
    passed = Trial(problem, NPU, best.config, best.provenance, Measurement("ok", 5.0, left_out, checked=True))
    (result,) = document(db := run(tmp_path / "tuned.db", passed, best))["results"]
    assert (result["note"], result["not_served"]) == (left_out, "not a matmul") and left_out in printed(db)


PROFILE = """\
Type,Duration(us),Input Shapes,Input Data Types,Input Formats,Output Shapes,Output Data Types,Output Formats
Add,{rest},"8","FLOAT16","ND","8","FLOAT16","ND"
MlaProlog,100,"8","FLOAT16","ND","8","FLOAT16","ND"
"""
CALL = 'MatMulV2,{us},"16,256;{n},256",FLOAT16;FLOAT16,ND;ND,"16,{n}",FLOAT16,ND\n'


def test_a_profile_gives_an_answer_with_no_npu_and_the_tuner_agrees_with_the_report(tmp_path, browser):
    calls = [(512, 100), (512, 110), (512, 150), (64, 0.5)]
    text = PROFILE.format(rest=539.5) + "".join(CALL.format(n=n, us=us) for n, us in calls)
    (tmp_path / "kernel_details.csv").write_text(text)
    db = tmp_path / "tuned.db"
    options = ["--shapes", str(tmp_path / "kernel_details.csv"), "--db", db, "--backend=sim", "--trials=1", "--jobs=1"]
    tuners = json.loads(CliRunner().invoke(tune, [*options, "--json"]).stdout)
    summary, found = CliRunner().invoke(tune, options).stdout, document(db)

    for results in tuners["results"], found["results"]:
        facts = {each["n"]: (each["profiled_us"], each["served"], each["not_served"]) for each in results}
        assert facts == {512: (110, "no", "estimate"), 64: (0.5, "no", "estimate")}
    assert summary.startswith(printed(db).partition("Not read")[0]) and lines(summary)[1].startswith(
        "A server would use none of these winners"
    )
    assert "the speed of" not in summary and "Matmuls take 46.1% of its 1.00 ms." in summary
    assert "10.0% of the profile is matmuls that are fused" in summary

    (profile,), ours_us = found["profiles"], next(each["latency_us"] for each in found["results"] if each["n"] == 512)
    floors_us = 3 * roofline_us(Problem(16, 512, 256), SIM) + roofline_us(Problem(16, 64, 256), SIM)
    assert (profile["total_us"], profile["matmuls_us"], profile["unread_us"]) == (1000, 460.5, 100)
    assert profile["most_saved_us"] == pytest.approx(360.5 - floors_us)
    assert profile["high_saved_us"] == pytest.approx(3 * (110 - ours_us))
    assert 0 < profile["low_saved_us"] < 3 * (110 - 1.3 * ours_us - 8)

    write_page(db, page := tmp_path / "report.html")
    visit(browser, page)
    assert texts(browser, ".answer")[0] in summary
    assert texts(browser, ".profile tbody tr")[0].startswith(
        f"MatMulV2 16x512x256 fp16 3 110.0 µs 0.2 µs {ours_us:.1f}"
    )


@pytest.mark.parametrize(
    "problem, ours, saved",
    [
        (layer(64), {"latency_us": 80.0, "target": SIM}, (0, 20)),  # within the simulator's error
        (layer(64), {"latency_us": 10.0, "target": replace(SIM, cache="warm")}, (0, 0)),
        (layer(64), {"latency_us": 120.0, "target": SIM}, (0, 0)),
        (layer(64, groups=4, layout="kn"), {"latency_us": 10.0, "target": SIM}, (0, 90)),
        (layer(64, weight_dtype="int4", **W8A8), {"latency_us": 10.0, "target": SIM}, (0, 0)),
        (layer(64), {"latency_us": 10.0, "vendor_us": 40.0}, (22, 90)),
        (layer(64), {"latency_us": 10.0, "vendor_us": 10.0, "config": VENDOR}, (0, 0)),
    ],
)
def test_the_expected_saving_promises_nothing_that_may_not_come(tmp_path, problem, ours, saved):
    best, origin = current(problem, **ours), Origin("/kernel_details.csv", "#a", 0, 100.0, 100.0, 400.0)
    db = run(tmp_path / "tuned.db", Shape(problem, "MatMul", 1, origin), best, target=best.target)
    (profile,) = document(db)["profiles"]
    assert (profile["low_saved_us"], profile["high_saved_us"]) == saved


def test_a_roofline_that_the_profile_beat_is_named_and_promises_nothing(tmp_path):
    origin = Origin("/kernel_details.csv", "#a", 0, 28.0, 28.0, 100.0)
    db = run(tmp_path / "tuned.db", Shape(Problem(384, 2048, 3072, groups=32), "GroupedMatmul", 1, origin))
    assert document(db)["profiles"][0]["most_saved_us"] == 0 and "1 of its matmuls beat the roofline" in printed(db)


def tune_model(folder, config, times, **options):
    """`times` gives a shape's own time and the vendor's. Returns each layer's record, by name and step."""
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 80}))
    (workload := Workload(**options)).read(folder)
    with Store(db := folder / "tuned.db") as store:
        for shape, skipped, _ in workload.listings():
            store.add_shapes([shape], NPU, skipped=skipped)
            store.set_winner(current(shape.problem, *times(shape)))
    return {(each["name"][4:], step["m"]): each for step in document(db)["steps"] for each in step["shapes"]}


def test_a_stand_in_for_a_layer_of_another_quantisation_is_not_served(tmp_path):
    layers = tune_model(tmp_path, LLAMA | {"quantization_config": {"quant_method": "awq"}}, lambda _: (10, 500), m=16)
    reasons = {name: each["not_served"] for (name, _), each in layers.items()}
    assert reasons == dict.fromkeys(["qkv", "o", "gate_up", "down"], "other quantisation") | {"lm_head": None}


@pytest.mark.parametrize(("gain_us", "served"), [(100, ["no", "in graphs"]), (200, ["always", "always"])])
def test_an_eager_gain_has_to_pay_for_the_hook_on_every_layer(tmp_path, gain_us, served):
    layers = tune_model(tmp_path, LLAMA, lambda _: (10, 10 + gain_us), m=16)

    assert [layers[name, 16]["served"] for name in ("lm_head", "qkv")] == served  # of 9 layers, at 15 us each


def test_an_estimate_pays_for_a_transposition(tmp_path):
    best = current(layer(64, batch=2, layout="kn"), 10.0, target=SIM)
    shape = Shape(best.problem, "TransposeBatchMatMul", 1, Origin("/kernel_details.csv", "#a", 0, 20.0, 20.0, 40.0))
    (profile,) = document(run(tmp_path / "tuned.db", shape, best))["profiles"]
    assert profile["high_saved_us"] == pytest.approx(10 - SHIPPED_PROFILE.launch_us, abs=0.01)
