"""Tiny checkpoints' folders, without weights."""

import json

COMMON = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "vocab_size": 250,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
DENSE = COMMON | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_key_value_heads": 2,
    "head_dim": 32,
}
MOE = COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
MLP = "gate_proj", "up_proj", "down_proj"


def write(folder, config, attention="FLOAT", mlp="FLOAT"):
    """With a scheme for the attention's or the MLPs' weights, it is a ModelSlim checkpoint."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if experts := config.get("n_routed_experts"):
        projections, mlps = ["q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "o_proj"], ["mlp.shared_experts"]
        mlps += [f"mlp.experts.{expert}" for expert in range(experts)]
    else:
        projections, mlps = ["q_proj", "k_proj", "v_proj", "o_proj"], ["mlp"]
    layer = {f"self_attn.{name}": attention for name in projections} | {
        f"{of}.{name}": mlp for of in mlps for name in MLP
    }
    layer |= {"self_attn.kv_b_proj": "FLOAT", "mlp.gate": "FLOAT"} if experts else {}
    schemes = {f"model.layers.0.{name}.weight": scheme for name, scheme in layer.items()}
    schemes |= {"model.embed_tokens.weight": "FLOAT", "lm_head.weight": "FLOAT"}
    if set(schemes.values()) != {"FLOAT"}:
        (folder / "quant_model_description.json").write_text(json.dumps(schemes))
    return folder
