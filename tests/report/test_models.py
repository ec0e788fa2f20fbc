"""From the files that were tuned to the steps of a report: whose shape is whose, and which may be added up."""

import json
import shutil

import pytest

import ascmm
from ascmm.db.store import Store
from ascmm.problems import Problem, Shape
from ascmm.report.exporting import to_json
from ascmm.report.results import Row, steps_of, stored_sections
from ascmm.report.tables import report_table, show
from ascmm.shapes import write_shapes
from ascmm.shapes.reading import Workload
from tests.db.samples import PROBLEM, SIM, run, winner

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96, "vocab_size": 128}
LLAMA |= {"num_hidden_layers": 2, "dtype": "float16"}
MOE = LLAMA | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 32}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(tmp_path, name, content):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def list_shapes(*files, **options):
    """As a run does before it tunes."""
    workload = Workload(**options)
    for file in files:
        workload.read(file)
    run("tuned.db", *(each.shape for each in workload.listings()))


def section():
    with Store("tuned.db", read_only=True) as store:
        return stored_sections(store)[0]


def counts(name):
    return {
        (step.model, step.m): row.shape.count for step in section().steps for row in step.rows if row.shape.name == name
    }


@pytest.mark.parametrize("how", ["separate runs", "several files", "models entries"])
def test_models_that_share_a_shape_keep_their_counts_however_often_they_are_tuned(tmp_path, how):
    files = write(tmp_path, "a/config.json", LLAMA), write(tmp_path, "b/config.json", LLAMA | {"num_hidden_layers": 5})
    both = write(tmp_path, "both.yaml", "models: [a, b, {config: a, m: 16}]")
    for arguments in 2 * {"separate runs": [["a"], ["b"]], "several files": [files], "models entries": [[both]]}[how]:
        list_shapes(*arguments, m=16)
    assert counts("tp1.qkv") == {("a, tp 1", 16): 2, ("b, tp 1", 16): 5}
    list_shapes("a", m=4, tp=[1, 2])
    assert counts("tp1.qkv") == {("a, tp 1", 4): 2, ("a, tp 1", 16): 2, ("b, tp 1", 16): 5}
    assert counts("tp2.qkv") == {("a, tp 2", 4): 2}


def test_another_config_at_the_same_path_is_another_model(tmp_path):
    for layers in 2, 5, 2:
        list_shapes(write(tmp_path, "a/config.json", LLAMA | {"num_hidden_layers": layers}), m=16)
    assert sorted(counts("tp1.qkv").values()) == [2, 5]


@pytest.mark.parametrize(
    "path, rows, expected",
    [
        ("a/shapes.csv", "up,16,64,64,3\no,16,32,32,1", [("up", 3)]),  # a count changed
        ("a/shapes.csv", "up,16,64,64,2\no,16,32,32,1\nnew,16,8,8,1", [("up", 2)]),  # a line added
        ("a/shapes.csv", "up,16,64,64,2", [("up", 2)]),  # a line removed
        ("b/shapes.csv", "up,16,64,64,2\no,16,32,32,1", [("up", 2)]),  # a copy
        ("b/shapes.csv", "up,16,64,64,3\no,16,32,32,1", [("up", 2), ("up", 3)]),
        ("a/shapes.csv", "gate,16,64,64,3\no,16,32,32,1", [("up", 2), ("gate", 3)]),
        ("a/shapes.csv", "up,16,64,64,3\no,16,48,48,1", [("up", 2), ("up", 3)]),
    ],
)
def test_a_list_replaces_only_an_earlier_version_of_itself(tmp_path, path, rows, expected):
    list_shapes(write(tmp_path, "a/shapes.csv", "name,m,n,k,count\nup,16,64,64,2\no,16,32,32,1"))
    list_shapes(write(tmp_path, path, f"name,m,n,k,count\n{rows}"))
    run("tuned.db", winner(16, 5.0, problem=Problem(16, 64, 64)))
    document = json.loads(to_json([section()]))
    found = [(step["model"], each) for step in document["steps"] for each in step["shapes"] if each["n"] == 64]
    assert [(each["name"], each["count"]) for _, each in found] == expected
    assert len({model for model, _ in found}) == len(expected)
    assert document["results"][0]["count"] == sum(count for _, count in expected)


def test_a_line_that_was_removed_leaves_no_second_model(tmp_path):
    for rows in "up,16,64,64\no,16,32,32", "up,16,64,64":
        list_shapes(write(tmp_path, "shapes.csv", f"name,m,n,k\n{rows}"))
    assert [(step.model, [row.shape.name for row in step.rows]) for step in section().steps] == [("shapes.csv", ["up"])]


def test_a_count_of_release_0_1_is_not_doubled(tmp_path):
    shutil.copy(run(tmp_path / "old.db", Shape(PROBLEM, "up", 2)), "tuned.db")
    list_shapes(write(tmp_path, "shapes.csv", "name,m,n,k,count\nup,16,4096,4096,2"))
    assert counts("up") == {("shapes.csv", 16): 2}


@pytest.mark.parametrize("through_csv", [False, True])
def test_experts_belong_to_the_step_of_their_tokens(tmp_path, through_csv):
    file = write(tmp_path, "moe/config.json", MOE)
    if through_csv:
        with (tmp_path / "moe.csv").open("w") as stream:
            write_shapes(ascmm.read_shapes(file, m=[1, 4]), stream)
    list_shapes("moe.csv" if through_csv else file, m=[1, 4])
    rows = {step.m: {row.shape.name: row.shape.problem.m for row in step.rows} for step in section().steps}
    assert {m: (own["tp1.qkv"], own["tp1.expert_down"]) for m, own in rows.items()} == {1: (1, 4), 4: (4, 16)}


@pytest.mark.parametrize(
    "names, models",
    [
        ("llama-3.1-8b.qkv llama-3.1-70b.qkv llama-3.1-8b.mlp.up", 2),
        ("tp1.qkv tp8.qkv qwen.tp8.qkv qwen.tp4.qkv qwen.tp4.o", 4),
        ("model.layers.0.mlp.up self_attn.o mlp.down layer3.up 0.fc lm_head", 1),
    ],
)
def test_a_name_may_start_with_its_model(names, models):
    assert len(steps_of(Row(Shape(PROBLEM, name)) for name in names.split())) == models


def test_a_run_stores_what_it_and_the_reader_skipped(tmp_path, capsys):
    rows = "name,m,n,k,dtype\nup,16,16,16,fp16\nodd,16,16,16,fp64\n"
    for text, unread in (rows + "Total,,,,\n", True), (rows, False):
        ascmm.tune(write(tmp_path, "shapes.csv", text), backend="sim", cores=SIM.cores, trials=1, jobs=1)
        show(report_table([section()]))
        printed = capsys.readouterr().out
        assert "Not tuned: odd 16x16x16 fp64 nk (shapes.csv): fp64 is not supported" in printed
        assert "the matmuls take at least" in printed
        assert ("Not read: shapes.csv, line 4: a row of totals" in printed) == unread


def test_no_json_names_the_folder_of_a_list_or_the_path_of_a_model(tmp_path):
    for host, n in ("npu-host-1", 64), ("npu-host-2", 96):
        list_shapes(write(tmp_path, f"{host}/misses.csv", f"m,n,k\n16,{n},64"))
    assert [step.model for step in section().steps] == ["misses.csv", "misses.csv (2)"]
    outcome = ascmm.tune(tmp_path / write(tmp_path, "llama/config.json", LLAMA), m=16, backend="sim", dry_run=True)
    assert [each["source"] for each in outcome.to_dict()["coverage"]] == ["llama, tp 1"]
