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
    "vocab_size": 1101,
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
    def layers(config, tp=1, m=1, **options):
        shapes = read(json.dumps(config), m=m, tp=[tp], **options)
        return {s.name.removeprefix(f"tp{tp}."): (s.problem.n, s.problem.k, s.count) for s in shapes}

    return layers


def test_a_rank_runs_fused_layers_and_keeps_a_whole_kv_head(layers):
    assert layers(LLAMA, tp=4) == {
        "qkv": ((2 + 1 + 1) * 64, 512, 3),
        "o": (512, 128, 3),
        "gate_up": (640, 512, 3),
        "down": (512, 320, 3),
        "lm_head": (1152 // 4, 512, 1),
    }


def test_latent_projections_and_the_router_are_not_split(layers):
    assert layers(DEEPSEEK, tp=2) == {
        "qkv_a": (96 + 48 + 16, 512, 3),
        "q_b": (4 * 48, 96, 3),
        "absorbed_k": (48, 32, 3),
        "absorbed_v": (24, 48, 3),
        "o": (512, 4 * 24, 3),
        "gate_up": (1280, 512, 1),
        "down": (512, 640, 1),
        "router": (20, 512, 2),
        "expert_gate_up": (112, 512, 2),
        "expert_down": (512, 56, 2),
        "shared_gate_up": (224, 512, 2),
        "shared_down": (512, 112, 2),
        "lm_head": (1152 // 2, 512, 1),
    }


def test_latent_attention_is_absorbed_in_decode_only(listed, layers):
    assert listed(json.dumps(DEEPSEEK), m=8, tp=2)["8x48x32 bf16 kn batch=4"] == 3
    prefill = layers(DEEPSEEK, tp=2, m=512)
    assert prefill["kv_b"] == (4 * 56, 48, 3)
    assert "absorbed_k" not in prefill


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"tp": 2}, "40x512x56 bf16 kn groups=20"),
        ({"tp": 4, "ep": 4}, "40x512x112 bf16 kn groups=5"),
        ({"tp": 2, "ep": 4}, "80x512x112 bf16 kn groups=5"),
        ({"layout": "nz"}, "40x512x112 bf16 kn_nz groups=20"),
        ({"engine": "transformers"}, "40x512x112 bf16 nk groups=20"),
    ],
)
def test_experts_are_grouped(read, options, problem):
    shapes = read(json.dumps(DEEPSEEK), m=8, **options)
    assert [str(shape.problem) for shape in shapes if "expert_down" in shape.name] == [problem]


def test_vllm_packs_neither_the_head_nor_the_absorbed_values(read):
    shapes = read(json.dumps(DEEPSEEK), m=1, layout="nz")
    assert {shape.name[4:]: shape.problem.layout for shape in shapes if shape.problem.layout != "nz"} == {
        "absorbed_k": "kn_nz",
        "absorbed_v": "kn",
        "expert_gate_up": "kn_nz",
        "expert_down": "kn_nz",
        "lm_head": "nk",
        "qkv_a": "nk",
        "router": "nk",
    }


def test_linear_attention_is_fused_and_split(layers):
    sizes = {"num_key_heads": 4, "num_value_heads": 8, "key_head_dim": 16, "value_head_dim": 24}
    hybrid = LLAMA | {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "head_dim": 32}
    assert layers(hybrid | {f"linear_{key}": size for key, size in sizes.items()}, tp=2) == {
        "in_qkvz": (2 * 2 * 16 + 2 * 4 * 24, 512, 3),
        "in_ba": (2 * 4, 512, 3),
        "linear_out": (512, 4 * 24, 3),
        "qkv": ((2 * 4 + 1 + 1) * 32, 512, 1),
        "o": (512, 4 * 32, 1),
        "gate_up": (1280, 512, 4),
        "down": (512, 640, 4),
        "lm_head": (576, 512, 1),
    }


def test_only_rank_0_adds_the_bias_where_k_is_split(listed):
    shapes = listed(json.dumps(LLAMA | {"attention_bias": True, "num_hidden_layers": 8}), m=1, tp=4)
    assert (shapes["1x512x128 bf16 nk bias"], shapes["1x512x128 bf16 nk"]) == (2, 6)


def test_a_models_entry_takes_the_engine_and_ep(read, tmp_path, caplog):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK))
    entry = read("models: [{config: ., engine: transformers, ep: 4, m: 1, dtype: bf16}]")
    assert entry == read(json.dumps(DEEPSEEK), engine="transformers", ep=4, m=1)
    assert not caplog.messages


@pytest.mark.parametrize("inner_dtype", [None, "float32"])
def test_a_nested_text_model_takes_the_outer_dtype(listed, caplog, inner_dtype):
    text_config = LLAMA | {"torch_dtype": inner_dtype}
    outer = {"model_type": "llava", "dtype": "bfloat16", "text_config": text_config, "vision_config": {}}
    assert listed(json.dumps(outer)) == listed(json.dumps(LLAMA))
    assert "only the language model" in caplog.text


def test_a_nested_config_may_omit_its_class_defaults(layers):
    assert layers({"model_type": "llava", "text_config": {"model_type": "llama"}})["down"] == (4096, 11008, 32)


def test_the_class_name_serves_where_there_is_no_model_type(layers):
    assert layers(LLAMA | {"model_type": None, "architectures": ["LlamaForCausalLM"]}) == layers(LLAMA)


def test_m_has_named_sets(read):
    def sizes(m):
        return {shape.problem.m for shape in read(json.dumps(LLAMA), m=m)}

    assert sizes(["decode"]) == {1, 2, 4, *range(8, 257, 8)}
    assert sizes(["prefill", 3]) == {3, 512, 1024, 2048, 4096, 8192, 16384}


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
        ({"model_type": "mamba"}, 1, r"unknown architecture .*mamba.*ASCMM_MISSES"),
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
