import json

import pytest

from ascmm import InputError, Problem, Shape, read_shapes

CLEAN = "shapes:\n  - [128, 512, 256]   # M, N, K\n  - {m: 1, n: 64, k: 32, dtype: bf16}\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        f"# m, n, k\n---\n{CLEAN}---\n",
        f"```yaml\n{CLEAN}```\n",
        f"# 形状\n~~~\n{CLEAN}~~~".encode("gbk"),
        CLEAN.upper(),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        CLEAN.removeprefix("shapes:\n"),
        CLEAN.replace("512", "'512'").replace("64", "64.0"),
        CLEAN.replace("512", "0512"),
        CLEAN.replace("[128, 512, 256]", "128x512x256"),
        CLEAN.replace("[128, 512, 256]", "128, 512, 256"),
        CLEAN.replace("m: 1, n: 64, k: 32", "shape: 1x64x32"),
        "dtype:\n" + CLEAN.replace("m: 1", "name: null, m: 1"),
        CLEAN + "models:\nimport: []\n",
        "- &a {m: 128, n: 512, k: 256}\n- {<<: *a, m: 1, n: 64, k: 32, dtype: torch.bfloat16}\n",
        '{"shapes": [\n\t[128, 512, 256],\n\t{"M": 1, "N": 64, "K": 32, "dtype": "bf16"}\n]}',
    ],
)
def test_every_way_of_typing_gives_the_same_list(listed, text):
    assert listed(text) == {"128x512x256 fp16 nk": 1, "1x64x32 bf16 nk": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("shapes", "shape"), "line 1: unknown key 'shape'; did you mean 'shapes'"),
        (CLEAN.replace("dtype", "dtpye"), "line 3: unknown key 'dtpye'; did you mean 'dtype'"),
        (CLEAN.replace("m: 1", "m:1"), "line 3: .*space after the colon"),
        (CLEAN.replace("m: 1", "M: 2, m: 1"), "line 3: the key 'm' appears twice"),
        (CLEAN.replace("m: 1, ", ""), "line 3: m is missing"),
        (CLEAN.replace("m: 1", "m: []"), "line 3: m is empty"),
        (CLEAN.replace("m: 1", "m: [1,024]"), "line 3: .*no separator"),
        (CLEAN.replace("512, 256", "4,096"), "line 2: k has '096'"),
        ("- m: 16,384\n  n: 16,384\n  k: 8\n", "line 1: m '16,384' may be one number or several"),
        ("My shapes\n" + CLEAN, "line 1: .*start a title with #"),
        (CLEAN.replace("m: 1", "m: decoding"), "line 3: .*decode, prefill"),
        (CLEAN.replace("128", "0"), "line 2: m must be a positive whole number"),
        (CLEAN.replace("512", "-512"), "line 2: n must be a positive whole number"),
        (CLEAN.replace("256", "2.5"), "line 2: k must be a positive whole number"),
        (CLEAN.replace("256", "true"), "line 2: k must be a positive whole number"),
        (CLEAN.replace(", 256", ""), "line 2: a shape is three sizes"),
        (CLEAN.replace("  - {", "\t- {"), "line 3: .*not tabs"),
        (CLEAN.replace("]", ""), "not valid YAML: .* from line 2"),
        (f"{CLEAN}---\n{CLEAN}", "line 5: a second YAML document"),
        ("- m: 1\n  n: 2\n  k: 3\n  layout: zz\n", "line 4: layout must be one of"),
        ("- !!python/object/apply:os.getcwd []\n", "line 1: a shape is three sizes"),
        ("models:\n- {tp: 2}\n", "line 2: a model needs `config`"),
        ("import:\n- gone.csv\n", "line 2: .*gone.csv: cannot read the file"),
        ("import: input\n", "line 1: .*imports itself"),
        ("- *gone\n", "line 1: .*undefined alias"),
        ("shapes: []\n", "no usable shape"),
    ],
)
def test_bad_input_names_file_line_and_cause(read, text, message):
    with pytest.raises(InputError, match=f"input.*{message}"):
        read(text)


def test_an_entry_outranks_the_file_and_the_file_the_options(read):
    text = """
        shapes:
          - {n: 64, k: 32}
          - {name: qkv, m: [1, 16], n: 96, k: 32, dtype: int8, out_dtype: half, bias: yes, count: 32}
        dtype: bf16
        m: 4
    """
    assert read(text, dtype="fp32", layout="nz", m=[9]) == [
        Shape(Problem(4, 64, 32, "bf16", layout="nz")),
        Shape(Problem(1, 96, 32, "int8", "fp16", True, "nz"), "qkv", 32),
        Shape(Problem(16, 96, 32, "int8", "fp16", True, "nz"), "qkv", 32),
    ]


def test_every_field_is_a_key_of_an_entry_and_of_the_file(listed):
    text = """
        dtype: int8
        out_dtype: bf16
        shapes:
          - {shape: 1x2x3, layout: kn_nz, token_scale: true, groups: 4}
          - {shape: 1x2x3, weight-dtype: int4}
          - {shape: 1x2x3, dtype: bf16, x_layout: km, batch: 2}
    """
    assert list(listed(text)) == [
        "1x2x3 int8>bf16 kn_nz token_scale groups=4",
        "1x2x3 int8>bf16 nk weight_dtype=int4",
        "1x2x3 bf16 nk x_layout=km batch=2",
    ]


@pytest.mark.parametrize("name", ["门 q", r"\u95e8"])
def test_a_name_from_json_dump_reads_as_written(read, name):
    assert read(json.dumps([{"name": name, "shape": [1, 2, 3]}])) == [Shape(Problem(1, 2, 3), name)]


def test_an_import_may_start_at_the_home_folder(listed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "list.csv").write_text("1x2x3")
    assert listed("import: ~/list.csv") == {"1x2x3 fp16 nk": 1}


def test_imports_are_relative_to_their_file_and_inherit_its_defaults(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "top.yaml").write_text("dtype: bf16\nshapes: [[1, 2, 3]]\nimport: [sub/more.yaml]\n")
    (tmp_path / "sub/more.yaml").write_text("import: list.csv\n")
    (tmp_path / "sub/list.csv").write_text("m,n,k,count\n1,2,3,4\n")
    assert read_shapes([tmp_path / "top.yaml"]) == [Shape(Problem(1, 2, 3, "bf16"), count=5)]
