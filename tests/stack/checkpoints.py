"""Tiny checkpoints' folders, without weights."""

import json

COMMON = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 250,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
EXPERTS = {
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
DENSE = COMMON | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 32}
MOE = COMMON | EXPERTS
MOE |= {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "head_dim": 32, "attention_bias": True}
MLA = COMMON | EXPERTS
MLA |= {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
}
MLP = "gate_proj", "up_proj", "down_proj"


def write(folder, config, attention="FLOAT", mlp="FLOAT", experts=None):
    """With a scheme for some of the weights, it is a ModelSlim checkpoint. Routed experts default to the MLP's."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    is_latent = "kv_lora_rank" in config
    projections = ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj") if is_latent else ("q_proj", "k_proj", "v_proj")
    layer = {f"self_attn.{name}": attention for name in (*projections, "o_proj")}
    layer |= {"self_attn.kv_b_proj": "FLOAT"} if is_latent else {}
    mlps = {"mlp": mlp}
    if count := config.get("n_routed_experts"):
        mlps = {"mlp.shared_experts": mlp} | {f"mlp.experts.{index}": experts or mlp for index in range(count)}
        layer["mlp.gate"] = "FLOAT"
    layer |= {f"{module}.{name}": scheme for module, scheme in mlps.items() for name in MLP}
    schemes = {f"model.layers.0.{name}.weight": scheme for name, scheme in layer.items()}
    schemes |= {"model.embed_tokens.weight": "FLOAT", "lm_head.weight": "FLOAT"}
    if experts == "W4A8_DYNAMIC":  # with a scale for each column, and two values to a byte
        schemes |= {"group_size": 0, "version": "1.0.0"}
    if set(schemes.values()) != {"FLOAT"}:
        (folder / "quant_model_description.json").write_text(json.dumps(schemes))
    return folder
