"""Input that is too big, or damaged at random, is refused with a message and never with a traceback."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascmm import InputError, read_shapes
from ascmm.shapes import reading
from tests.shapes import test_ascend_profile, test_csv, test_model_config, test_other_tuners, test_yaml

ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
TOO_BIG = {
    "dimension": "m,n,k\n1,2," + "9" * 5000,
    "count": "m,n,k,count\n" + "1,2,3,1e15\n" * 2,
    "line": "m,n,k\n1,2,3" + "," * 2**21,
    "document": "shapes:\n" + "  - [1, 2, 3]\n" * 2**19,
    "nesting": "- " * 200_000 + "1",
    "endless alias": "- &a {<<: *a}",
    "aliases": ALIAS_BOMB,
    "aliased text": f"- {{m: &m '{'1 ' * 100_000}', n: 1, k: 1}}\n" + "- {m: *m, n: 1, k: 1}\n" * 100,
    "shapes": f"m: {list(range(1, 1001))}\nshapes:\n" + "".join(f"- {{n: {n}, k: 1}}\n" for n in range(1, 999)),
}


@pytest.mark.parametrize("what", TOO_BIG)
def test_input_past_a_limit_is_refused(read, what):
    with pytest.raises(InputError, match="over the limit") as refusal:
        read(TOO_BIG[what])
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize("top", ["m,n,k\nbad,2,3\n", "GemmTunableOp_Half_TN,tn_0_0_0\n"])
def test_too_many_rows_are_refused_before_any_is_parsed(read, top):
    with pytest.raises(InputError, match="over the limit of 1,000,000 rows"):
        read(top + "1,2,3\n" * 1_000_000)


@pytest.mark.parametrize(
    "entries", ["shapes:\n- {n: 1, k: 1}\n" + "- {n: 2, k: 1}\n" * 1000, f"import: {['l.csv'] * 11}"]
)
def test_a_list_that_expands_past_the_limit_is_refused_before_it_is_built(read, tmp_path, monkeypatch, entries):
    (tmp_path / "l.csv").write_text("n,k\n" + "1,1\n" * 100)
    monkeypatch.setattr("ascmm.shapes.entries.Problem", None)
    with pytest.raises(InputError, match="1,000,000 rows once expanded"):
        read(f"m: {list(range(1, 1001))}\n{entries}")


def test_rows_are_limited_even_where_they_merge(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_ROWS", 100)
    with pytest.raises(InputError, match="100 rows"):
        read("- {m: decode, n: 1, k: 1}\n" * 3)


@pytest.mark.parametrize(("levels", "fan_out"), [(12, 1), (4, 10)])
def test_imports_are_limited_in_depth_and_number(tmp_path, levels, fan_out):
    for level in range(levels):
        (tmp_path / str(level)).write_text(f"import: {[level + 1] * fan_out}")
    (tmp_path / str(levels)).write_text("- [1, 2, 3]")
    with pytest.raises(InputError, match="imports are over the limit"):
        read_shapes(tmp_path / "0")


def test_json_that_is_nested_too_deeply_is_refused(read):
    with pytest.raises(InputError, match="nested too deeply"):
        read('{"model_type": ' + "[" * 100_000)


SAMPLES = [
    test_csv.CLEAN,
    test_yaml.CLEAN,
    "m: &m [1, decode]\nshapes:\n- &a {m: *m, n: 2, k: 3, name: a}\n- <<: *a\nmodels: [{config: x}]\n",
    test_ascend_profile.HEADER + test_ascend_profile.quantised("8,64;3,4,16,32;96;8", "8,96", "FLOAT;FLOAT"),
    test_other_tuners.TUNABLEOP,
    test_other_tuners.MSTUNER,
    json.dumps(test_model_config.DEEPSEEK),
]
DEBRIS = ["", "0", "-1", "1.5", "1e999", "9" * 5000, "null", "N/A", "[]", "{}", '""', "<<", "²", '"\\0"', '"\\ud800"']
DEBRIS += "\0\n\r\t ,;:\"'[]{}#&*!%|?-x\ufeff"


def read_or_refuse(path, content):
    path.write_bytes(content)
    with suppress(InputError):
        for shape in read_shapes(path, m=[1]):
            assert min(shape.problem.m, shape.problem.n, shape.problem.k, shape.count) >= 1


@settings(max_examples=100)
@given(st.sampled_from(SAMPLES), st.randoms(use_true_random=True))
def test_no_damaged_file_ends_in_a_traceback(tmp_path_factory, sample, random):
    for _ in range(20):  # a read costs far less than an example of hypothesis
        tokens = re.findall(r"\w+|\W", sample)
        for _ in range(random.randint(1, 3)):
            start = random.randrange(len(tokens))
            tokens[start : start + random.choice([0, 1, 1, 4])] = [random.choice(DEBRIS + tokens)]
        read_or_refuse(tmp_path_factory.getbasetemp() / "damaged", "".join(tokens).encode())


@given(st.binary() | st.text().map(str.encode))
def test_no_bytes_end_in_a_traceback(tmp_path_factory, content):
    read_or_refuse(tmp_path_factory.getbasetemp() / "bytes", content)


KEYS = [*test_model_config.DEEPSEEK, "architectures", "text_config", "mlp_only_layers", "id2label", "head_dim"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(KEYS), json_values, max_size=2))
def test_no_value_in_a_model_config_ends_in_a_traceback(tmp_path_factory, changes):
    config = json.dumps(test_model_config.DEEPSEEK | changes)
    read_or_refuse(tmp_path_factory.getbasetemp() / "config.json", config.encode())
