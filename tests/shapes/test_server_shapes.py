"""A model's list is what vllm-ascend asks for. The sizes here are worked out from vLLM 0.23's model classes."""

import json

import pytest

import ascmm
from ascmm import InputError, read_shapes
from ascmm.db.listings import combined
from ascmm.shapes import write_shapes
from ascmm.shapes.reading import Workload
from tests.shapes.test_model_config import DEEPSEEK, LLAMA
from tests.shapes.test_quantised_models import described

MLP = [f"{part}_proj" for part in ("gate", "up", "down")]
EXPERTS, SHARED = ([f"mlp.{module}.{each}" for each in MLP] for module in ("experts.0", "shared_experts"))
LATENT = [f"self_attn.{each}" for each in ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "o_proj")]


@pytest.fixture
def load(tmp_path):
    def load(config, description=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if description:
            (tmp_path / "quant_model_description.json").write_text(json.dumps(description))
        workload = Workload(**options)
        workload.read(tmp_path)
        return workload

    return load


def calls(workload):
    """Each layer's problems as they print, with their counts. Equal problems of two layers stay apart."""
    found = {}
    for shape, skipped, _ in workload.listings():
        if not skipped:
            found.setdefault(shape.name.partition(".")[2], {})[str(shape.problem)] = shape.count
    return found


def sizes(workload, name):
    return sorted(int(problem.partition("x")[0]) for problem in calls(workload)[name])


def test_no_m_is_listed_that_the_server_cannot_reach(load):
    decode = [1, 2, 4, *range(8, 257, 8)]
    assert sizes(load(LLAMA), "qkv") == [*decode, 512, 1024, 2048]
    assert sizes(load(LLAMA), "lm_head") == decode
    assert (
        sizes(load(LLAMA, m="prefill"), "qkv")[-1] == sizes(load(LLAMA, engine="transformers"), "lm_head")[-1] == 16384
    )


@pytest.mark.parametrize("m", [None, "decode"])
def test_speculation_rounds_the_graphs_up_to_whole_requests(load, m):
    workload = load(DEEPSEEK, speculative=2, m=m)
    decode = sizes(workload, "absorbed_k")
    assert decode == sizes(workload, "lm_head")
    assert (decode[:6], decode[-3:]) == ([3, 6, 9, 18, 24, 33], [480, 498, 768])
    assert m or sizes(workload, "kv_b") == [512, 1024, 2048]


def test_speculation_adds_the_layer_for_multi_token_prediction(load):
    config = DEEPSEEK | {"num_nextn_predict_layers": 1}
    found = calls(load(config, speculative=2, m=12))
    assert found["draft_fc"] == {"12x512x1024 bf16 nk": 2}
    assert found["draft_head"] == {"4x1152x512 bf16 nk": 2}
    assert found["router"] == {"12x20x512 fp32 nk": 2 + 2}
    assert "draft_fc" not in calls(load(config))


def test_speculative_is_an_option_a_keyword_and_a_key(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "models.yaml").write_text("models: [{config: ., speculative: 3}]")
    (tmp_path / "list.csv").write_text(cli("shapes", ".", "--speculative", "3").stdout)
    expected = read_shapes(tmp_path, speculative=3)
    assert read_shapes(tmp_path / "list.csv") == read_shapes(tmp_path / "models.yaml") == expected
    assert expected != read_shapes(tmp_path, speculative=0)
    with pytest.raises(InputError, match="speculative is 16, over the limit"):
        read_shapes(tmp_path, speculative=16)


@pytest.mark.parametrize(
    ("tp", "ep", "tokens", "m", "live"),
    [
        (4, 1, 8, 40, 40),
        (4, 4, 8, 40, 10),
        (2, 4, 8, 80, 20),  # two copies of the model
        (8, 16, 12, 2 * 16 * 2, 7.5),  # MC2: two tokens from each of 16 ranks, for each of 2 experts
        (8, 16, 1024, 10240, 640),
    ],
)
def test_experts_get_padded_rows_and_the_list_keeps_the_live_share(load, tmp_path, tp, ep, tokens, m, live):
    shapes = load(DEEPSEEK | {"n_routed_experts": 32}, tp=tp, ep=ep, m=tokens).finish()
    [down] = (shape for shape in shapes if shape.name.endswith("expert_down"))
    assert (down.problem.m, down.problem.m * down.live_share) == (m, live)
    with (tmp_path / "list.csv").open("w") as stream:
        write_shapes(shapes, stream)
    assert read_shapes(tmp_path / "list.csv") == list(combined(shapes).values()) == shapes


@pytest.mark.parametrize(("routed", "shared"), [("W8A8_DYNAMIC", "W8A8_DYNAMIC"), ("W4A8_DYNAMIC", "W8A8")])
def test_a_shared_expert_beside_quantised_ones_goes_to_int32(load, routed, shared):
    found = calls(load(DEEPSEEK, described(routed, EXPERTS) | described(shared, SHARED), m=4))
    assert found["shared_gate_up"] == {"4x448x512 int8>int32 kn_nz": 2}
    assert found["shared_down"] == {"4x512x224 int8>bf16 kn_nz token_scale": 2}


def test_a_shared_expert_beside_float_ones_is_a_plain_layer(load):
    found = calls(load(DEEPSEEK, described("FLOAT", EXPERTS) | described("W8A8_DYNAMIC", SHARED), m=4))
    assert found["shared_gate_up"] == {"4x448x512 int8>bf16 kn_nz token_scale": 2}


@pytest.mark.parametrize(
    ("config", "description", "fused"),
    [
        ({}, described("W8A8_DYNAMIC", EXPERTS), set()),
        ({}, described("W8A8", LATENT), set()),
        ({"index_n_heads": 2, "index_head_dim": 8}, None, {"absorbed_v"}),
        (
            {"index_n_heads": 2, "index_head_dim": 8},
            described("W8A8", LATENT),
            {"qkv_a", "q_b", "absorbed_k", "absorbed_v"},
        ),
    ],
)
def test_what_the_server_fuses_is_named_and_not_tuned(load, config, description, fused):
    workload = load(DEEPSEEK | config, description, m=4)
    assert {each.shape.name[4:] for each in workload.listings() if "operator" in each.skipped} == fused
    assert {each.name for each in workload.coverage[0].untunable() if "operator" in each.reason} == fused
    assert fused.isdisjoint(shape.name[4:] for shape in workload.finish())


@pytest.mark.parametrize(
    ("config", "scheme", "gate_up", "down"),
    [
        ({}, "W8A8_DYNAMIC", ("int8", "int8", "swiglu_quant"), ("int8", "fp16", "none")),
        ({}, "W4A8_DYNAMIC", ("int4", "int8", "swiglu_quant"), ("int4", "bf16", "none")),
        ({"swiglu_limits": [7, 7, 7]}, "W8A8_DYNAMIC", ("int8", "fp16", "none"), ("int8", "fp16", "none")),
    ],
)
def test_quantised_experts_are_listed_as_the_server_calls_them(load, config, scheme, gate_up, down):
    shapes = load(DEEPSEEK | config | {"torch_dtype": "float16"}, described(scheme, EXPERTS) | {"group_size": 0}, m=4)
    problems = [shape.problem for shape in shapes.finish() if shape.name.startswith("tp1.expert_")]
    assert [(each.weight_dtype, each.out_dtype, each.epilogue) for each in problems] == [gate_up, down]


def test_experts_with_a_scale_for_each_group_of_k_stay_with_the_server(load, tmp_path):
    [coverage] = load(DEEPSEEK, described("W4A8_DYNAMIC", EXPERTS) | {"group_size": 256}).coverage
    outcome = ascmm.tune(tmp_path, tmp_path / "t.db", backend="sim", m=[3], ep=4, speculative=2, dry_run=True)

    skipped = [(each.shape.name, each.shape.live_share) for each in outcome.listings if "PER_GROUP" in each.skipped]
    assert skipped == [("tp1.expert_gate_up", 0.25), ("tp1.expert_down", 0.25)]
    assert "expert_down: quantised with W4A8_PER_GROUP_DYNAMIC" in str(coverage)


# The sizes in the published configs.
QWEN3_MOE = {"model_type": "qwen3_moe", "head_dim": 128, "num_key_value_heads": 4, "vocab_size": 151936}
QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "torch_dtype": "bfloat16"}
QWEN3_30B = QWEN3_MOE | {"hidden_size": 2048, "moe_intermediate_size": 768}
QWEN3_30B |= {"num_attention_heads": 32, "num_hidden_layers": 48}
QWEN3_235B = QWEN3_MOE | {"hidden_size": 4096, "moe_intermediate_size": 1536}
QWEN3_235B |= {"num_attention_heads": 64, "num_hidden_layers": 94}
DEEPSEEK_V3 = {
    **{"model_type": "deepseek_v3", "hidden_size": 7168, "intermediate_size": 18432, "vocab_size": 129280},
    **{"num_hidden_layers": 61, "first_k_dense_replace": 3, "num_attention_heads": 128, "torch_dtype": "bfloat16"},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}


@pytest.mark.parametrize(
    ("config", "experts", "ranks"),
    [
        (QWEN3_30B, "W8A8_DYNAMIC", {"tp": 1}),
        (QWEN3_235B, "W8A8_DYNAMIC", {"tp": 8}),
        (DEEPSEEK_V3, "W8A8_DYNAMIC", {"tp": 8, "ep": 16}),
        (DEEPSEEK_V3, "W4A8_DYNAMIC", {"tp": 8, "ep": 8}),
    ],
)
def test_nearly_all_weight_bytes_of_a_decode_step_can_reach_our_kernels(load, config, experts, ranks):
    schemes = dict.fromkeys([*LATENT, *(f"self_attn.{part}_proj" for part in "qkv")], "W8A8")
    schemes |= dict.fromkeys([*SHARED, *(f"mlp.{each}" for each in MLP)], "W8A8_DYNAMIC")
    schemes |= dict.fromkeys(EXPERTS, experts) | {"self_attn.kv_b_proj": "FLOAT"}
    layers = range(config["num_hidden_layers"])
    description = {f"model.layers.{at}.{name}.weight": scheme for at in layers for name, scheme in schemes.items()}

    [coverage] = load(config, description | {"group_size": 0}, m=16, **ranks).coverage

    assert coverage.to_dict()["tunable_share"] >= 0.95, coverage


@pytest.mark.parametrize(
    ("changes", "weights", "options", "dtype"),
    [
        ({}, None, {}, "bf16"),
        ({}, "F16", {}, "fp16"),
        ({"torch_dtype": "float32"}, None, {}, "bf16"),
        ({"architectures": ["LlamaModel"]}, None, {}, "fp16"),
        ({}, None, {"dtype": "fp32"}, "fp32"),
        ({}, None, {"engine": "transformers"}, "fp16"),
    ],
)
def test_a_config_with_no_16_bit_dtype_gets_the_engines(load, tmp_path, changes, weights, options, dtype):
    if weights:
        (tmp_path / "model.safetensors").write_bytes(bytes(8) + json.dumps({"w": {"dtype": weights}}).encode())
    shapes = load(LLAMA | {"torch_dtype": None} | changes, m=1, **options).finish()
    assert {shape.problem.dtype for shape in shapes} == {dtype}


FP8_GROUP = {"g": {"weights": {"num_bits": 8, "type": "float"}}}


@pytest.mark.parametrize(
    ("config", "sidecar", "spared"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "lm_head"]}, None, ()),
        ({"quant_method": "fp8", "ignored_layers": [f"model.layers.{i}.mlp.gate" for i in range(3)]}, None, ()),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.self_attn"]}, None, ("qkv", "o")),
        ({"quant_algo": "FP8", "config_groups": FP8_GROUP, "ignore": ["down_proj"]}, None, ("down",)),
        (None, {"quant_algo": "FP8", "exclude_modules": ["*o_proj*"]}, ("o",)),
    ],
)
def test_another_method_spares_whole_modules(load, tmp_path, config, sidecar, spared):
    if sidecar:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": sidecar}))
    [coverage] = load(LLAMA | {"quantization_config": config}, m=1).coverage
    quantised = {"qkv", "o", "gate_up", "down"} - set(spared)
    assert {each.name: each.reason for each in coverage.untunable()} == dict.fromkeys(quantised, "quantised with fp8")


MOE = {"moe_intermediate_size": 48}
MODELS = {
    "openPangu": (
        {"model_type": "PanguEmbedded", "bias": True},
        {"qkv": {"1x768x512 bf16 nk bias": 3}, "o": {"1x512x512 bf16 nk bias": 3}, "down": {"1x512x1280 bf16 nk": 3}},
    ),
    "openPangu Ultra": (DEEPSEEK | {"model_type": "pangu_ultra_moe"}, {"router": {"1x20x512 bf16 nk": 2}}),
    "openPangu Pro": (
        {"model_type": "PanguProMoE", "architectures": ["PanguProMoEV2ForCausalLM"], "param_sink_number": 4}
        | {"qk_nope_dim": 32, "qk_rope_dim": 16, "v_channels": 24},
        {"qkv": {"1x528x512 bf16 nk": 3}, "o": {"1x512x192 bf16 nk": 3}},
    ),
    "ERNIE": (
        {"model_type": "ernie4_5_moe", "moe_num_experts": 8, "moe_k": 3, "moe_num_shared_experts": 2}
        | {"moe_layer_start_index": 1, "moe_layer_end_index": 1, **MOE},
        {"router": {"1x8x512 fp32 nk": 1}, "expert_down": {"3x512x48 bf16 kn groups=8": 1}}
        | {"shared_down": {"1x512x96 bf16 nk": 1}, "down": {"1x512x1280 bf16 nk": 2}},
    ),
    "Ling": (
        {"model_type": "bailing_moe", "num_experts": 8, "num_experts_per_tok": 2, "first_k_dense_replace": 1, **MOE}
        | {"num_shared_experts": 2, "moe_shared_expert_intermediate_size": 40, "router_dtype": "fp32"},
        {"router": {"1x8x512 fp32 nk": 2}, "shared_gate_up": {"1x160x512 bf16 nk": 2}},
    ),
    "MiMo": ({"model_type": "mimo"}, {"qkv": {"1x768x512 bf16 nk bias": 3}, "o": {"1x512x512 bf16 nk": 3}}),
    "MiMo-V2": (
        {"model_type": "mimo_v2_flash", "head_dim": 48, "v_head_dim": 32, "hybrid_layer_pattern": [0, 1, 1]}
        | {"swa_num_attention_heads": 8, "swa_num_key_value_heads": 4, "swa_head_dim": 48, "swa_v_head_dim": 16}
        | {"moe_layer_freq": [0, 1, 1], "n_routed_experts": 8, "num_experts_per_tok": 2, **MOE},
        {"qkv": {"1x544x512 bf16 nk": 1, "1x640x512 bf16 nk": 2}, "router": {"1x8x512 fp32 nk": 2}}
        | {"o": {"1x512x256 bf16 nk": 1, "1x512x128 bf16 nk": 2}},
    ),
    "Step 3.5": (
        {"model_type": "step3p5", "num_attention_groups": 4, "head_dim": 32, "use_head_wise_attn_gate": True}
        | {"layer_types": ["full_attention", "sliding_attention", "full_attention"], "moe_layers_enum": "2"}
        | {"attention_other_setting": {"attention_type": "sliding_attention", "num_attention_heads": 12}}
        | {"moe_num_experts": 8, "moe_top_k": 2, "share_expert_dim": 40, **MOE},
        {"qkv": {"1x512x512 bf16 nk": 2, "1x640x512 bf16 nk": 1}, "shared_down": {"1x512x40 bf16 nk": 1}}
        | {"head_gate": {"1x8x512 bf16 nk": 2, "1x12x512 bf16 nk": 1}, "router": {"1x8x512 fp32 nk": 1}},
    ),
    "EAGLE": ({"architectures": ["EagleLlamaForCausalLM"]}, {"fc": {"1x512x1024 bf16 nk": 1}}),
    "EAGLE-3": (
        {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 256},
        {"qkv": {"1x768x1024 bf16 nk": 1, "1x768x512 bf16 nk": 2}, "fc": {"1x512x1536 bf16 nk": 1}}
        | {"lm_head": {"1x256x512 bf16 nk": 1}},
    ),
    "DFlash": (
        {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "dflash_config": {"target_layer_ids": [1, 9]}},
        {
            "fc": {"1x512x1024 bf16 nk": 1},
            "context_kv": {"1x1536x512 bf16 nk": 1},
            "lm_head": {"1x1152x512 bf16 nk": 1},
        },
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_the_layers_of_its_class_in_vllm(load, name):
    changes, expected = MODELS[name]
    found = calls(load(LLAMA | changes, m=1))
    assert {layer: found.get(layer) for layer in expected} == expected


@pytest.mark.parametrize(
    "config", [LLAMA | {"architectures": ["MedusaModel"]}, DEEPSEEK | {"architectures": ["Eagle3X"]}]
)
def test_an_unknown_draft_model_is_not_taken_for_its_target(load, config):
    with pytest.raises(InputError, match="ASCMM_MISSES"):
        load(config)


def test_weights_that_were_never_downloaded_do_not_hide_the_config(load, tmp_path):
    (tmp_path / "model.safetensors").symlink_to("gone")
    config = {key: value for key, value in LLAMA.items() if "dtype" not in key}
    assert {shape.problem.dtype for shape in load(config, m=1).finish()} == {"bf16"}
