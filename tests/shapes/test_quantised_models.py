import json

import pytest

import ascmm
from ascmm import InputError
from ascmm.shapes.reading import Workload
from tests.shapes.test_model_config import DEEPSEEK, LLAMA

PROJECTIONS = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
DYNAMIC, STATIC, FLOAT = "int8>bf16 kn_nz token_scale", "int8>bf16 kn_nz bias", "bf16 nk"


def described(scheme, modules=PROJECTIONS, prefix="model"):
    return {f"{prefix}.layers.{index}.{module}.weight": scheme for index in range(3) for module in modules}


def compressed(ignore=(), **weights):
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 8, "type": "int", "strategy": "channel"} | weights,
        "input_activations": {"num_bits": 8, "dynamic": True, "strategy": "token"},
    }
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ignore}
    return LLAMA | {"quantization_config": config}


@pytest.fixture
def load(tmp_path):
    def load(config, description=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if description:
            (tmp_path / "quant_model_description.json").write_text(json.dumps(description))
        workload = Workload(m=1)
        workload.read(tmp_path)
        return workload

    return load


@pytest.fixture
def kinds(load):
    """The calls of each layer, by its name and its problem less the sizes."""
    return lambda *files: {(s.name[4:], str(s.problem).partition(" ")[2]): s.count for s in load(*files).finish()}


@pytest.mark.parametrize("prefix", ["model", "model.language_model", "language_model.model"])
def test_modelslim_describes_each_layer(kinds, caplog, prefix):
    description = described("W8A8", prefix=prefix) | described("W8A8_DYNAMIC", PROJECTIONS[4:], prefix)
    description |= {f"{prefix}.layers.1.mlp.down_proj.weight": "FLOAT", "lm_head.weight": "FLOAT"}
    assert kinds(LLAMA, description) == {
        ("qkv", STATIC): 3,
        ("o", STATIC): 3,
        ("gate_up", DYNAMIC): 3,
        ("down", DYNAMIC): 2,
        ("down", FLOAT): 1,
        ("lm_head", FLOAT): 1,
    }
    assert not caplog.messages


def test_experts_are_quantised_and_their_router_is_not(kinds):
    experts = [f"mlp.experts.{index}.{part}_proj" for index in range(20) for part in ("gate", "up", "down")]
    found = kinds(DEEPSEEK, described("W8A8_DYNAMIC", experts))
    assert found["expert_down", f"{DYNAMIC} groups=20"] == found["router", "fp32 nk"] == 2


def test_compressed_tensors_leaves_what_it_ignores(kinds, caplog):
    assert kinds(compressed(["lm_head", "re:.*down_proj$", "model.layers.0.self_attn.o_proj"])) == {
        ("qkv", DYNAMIC): 3,
        ("o", DYNAMIC): 2,
        ("o", FLOAT): 1,
        ("gate_up", DYNAMIC): 3,
        ("down", FLOAT): 3,
        ("lm_head", FLOAT): 1,
    }
    assert not caplog.messages


@pytest.mark.parametrize(
    ("config", "description", "listed", "warning"),
    [
        (LLAMA | {"quantize": "w8a8"}, None, STATIC, "W8A8, assumed since"),
        (LLAMA | {"quantize": "w8a16"}, None, FLOAT, "listed as bf16, but quantised with W8A16"),
        (LLAMA, described("W4A16"), FLOAT, "listed as bf16, but quantised with W4A16"),
        (LLAMA, described("W8A8") | described("FLOAT", PROJECTIONS[:1]), FLOAT, "a mix of FLOAT and W8A8"),
        (LLAMA, described("W8A8", PROJECTIONS[3:]), FLOAT, "does not name: qkv"),
        (compressed(type="float"), None, FLOAT, "FP8"),
        (compressed(strategy="group"), None, FLOAT, "PER_GROUP"),
        (LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4}}, None, FLOAT, "awq int4"),
        (LLAMA | {"quantization_config": {"quant_method": "ascend"}}, None, FLOAT, "ascend"),
    ],
)
def test_a_scheme_that_is_not_run_or_not_known_is_named(kinds, caplog, config, description, listed, warning):
    assert kinds(config, description)["qkv", listed] == 3
    assert warning in caplog.text


def test_a_description_with_a_suffix_is_found_though_the_config_names_no_scheme(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "quant_model_description_w8a8_dynamic.json").write_text(json.dumps(described("W8A8_DYNAMIC")))
    assert {shape.problem.token_scale for shape in ascmm.read_shapes(tmp_path, m=1) if "qkv" in shape.name} == {True}


def test_coverage_weighs_layers_by_their_stored_bytes(load):
    [coverage] = load(LLAMA, described("W8A8") | described("W4A16", PROJECTIONS[4:])).coverage
    attention, gate_up, down, head = 3 * 1280, 3 * 2560 / 2, 3 * 1280 / 2, 1152 * 2  # in 512s of bytes
    total = attention + gate_up + down + head
    assert coverage.to_dict()["tunable_share"] == pytest.approx((attention + head) / total)
    assert [each.name for each in coverage.untunable()] == ["gate_up", "down"]


@pytest.mark.parametrize(
    ("config", "description", "message"),
    [
        (compressed(["re:("]), None, "bad pattern"),
        (LLAMA | {"quantization_config": {"config_groups": [1]}}, None, "config_groups"),
        (LLAMA, ["W8A8"], "quant_model_description.json: expected a JSON object"),
    ],
)
def test_a_broken_description_is_refused(load, config, description, message):
    with pytest.raises(InputError, match=message):
        load(config, description)
