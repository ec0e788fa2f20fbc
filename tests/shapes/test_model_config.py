import json

import pytest

from ascmm import InputError

LLAMA = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1280,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1001,
    "torch_dtype": "bfloat16",
}
DEEPSEEK = LLAMA | {
    "model_type": "deepseek_v3",
    "q_lora_rank": 96,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 20,
    "n_shared_experts": 2,
    "num_experts_per_tok": 5,
    "moe_intermediate_size": 112,
}


@pytest.fixture
def layers(read):
    def layers(config, tp=1):
        shapes = read(json.dumps(config), m=[1], tp=[tp])
        return {s.name.removeprefix(f"tp{tp}."): (s.problem.n, s.problem.k, s.count) for s in shapes}

    return layers


def test_a_rank_runs_fused_layers_and_keeps_a_whole_kv_head(layers):
    assert layers(LLAMA, tp=4) == {
        "qkv": ((2 + 1 + 1) * 64, 512, 3),
        "o": (512, 128, 3),
        "gate_up": (640, 512, 3),
        "down": (512, 320, 3),
        "lm_head": (251, 512, 1),
    }


def test_latent_projections_and_the_router_are_not_split(layers):
    assert layers(DEEPSEEK, tp=2) == {
        "qkv_a": (96 + 48 + 16, 512, 3),
        "q_b": (4 * 48, 96, 3),
        "kv_b": (4 * 56, 48, 3),
        "o": (512, 4 * 24, 3),
        "gate_up": (1280, 512, 1),
        "down": (512, 640, 1),
        "router": (20, 512, 2),
        "expert_gate_up": (112, 512, 10),
        "expert_down": (512, 56, 10),
        "shared_gate_up": (224, 512, 2),
        "shared_down": (512, 112, 2),
        "lm_head": (501, 512, 1),
    }


def test_a_nested_text_model_takes_the_outer_dtype(listed, caplog):
    text_config = LLAMA | {"torch_dtype": None}
    outer = {"model_type": "llava", "dtype": "bfloat16", "text_config": text_config, "vision_config": {}}
    assert listed(json.dumps(outer)) == listed(json.dumps(LLAMA))
    assert "only the language model" in caplog.text


def test_a_nested_config_may_omit_its_class_defaults(layers):
    assert layers({"model_type": "llava", "text_config": {"model_type": "llama"}})["down"] == (4096, 11008, 32)


def test_the_class_name_serves_where_there_is_no_model_type(layers):
    assert layers(LLAMA | {"model_type": None, "architectures": ["LlamaForCausalLM"]}) == layers(LLAMA)


def test_m_is_decode_and_prefill_unless_given(read):
    def sizes(m):
        return {shape.problem.m for shape in read(json.dumps(LLAMA), m=m)}

    assert sizes(["decode"]) == {1, 2, 4, *range(8, 257, 8)}
    assert sizes(["prefill", 3]) == {3, 512, 1024, 2048, 4096, 8192, 16384}
    assert sizes(None) == sizes("decode,prefill")


@pytest.mark.parametrize(("entry", "dtype"), [("", "bf16"), (", dtype: int8", "int8")])
def test_yaml_names_a_models_folder(read, tmp_path, entry, dtype):
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").write_text(json.dumps(LLAMA))
    shapes = read(f"dtype: fp32\nmodels:\n- {{config: llama, tp: [1, 2], m: [1, 64]{entry}}}")
    assert {(s.name, s.problem.m, s.problem.n, s.problem.dtype) for s in shapes if "qkv" in s.name} == {
        (f"tp{tp}.qkv", m, 768 // tp, dtype) for tp in (1, 2) for m in (1, 64)
    }


@pytest.mark.parametrize(
    ("changes", "tp", "message"),
    [
        ({"model_type": "mamba"}, 1, r"unknown architecture .*mamba.*ascmm\.record"),
        ({}, 3, "tp 3 does not divide the model's 8 attention heads"),
        ({"hidden_size": None}, 1, "the config has no hidden_size"),
        ({"num_attention_heads": 0}, 1, "num_attention_heads must be a positive whole number"),
        ({"num_hidden_layers": 10**6}, 1, "num_hidden_layers .* over the limit"),
        ({"head_dim": 2**24}, 1, "qkv .* over the limit"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(layers, changes, tp, message):
    with pytest.raises(InputError, match=f"input: {message}"):
        layers(LLAMA | changes, tp)


def test_broken_json_names_its_line(read):
    with pytest.raises(InputError, match="line 3: not valid JSON"):
        read('{\n"model_type": "llama"\n"hidden_size": 1}')
