"""More models, against their own classes in vLLM. The engine runs eagerly, with no table."""

from dataclasses import replace

import pytest

from tests.stack.checkpoints import COMMON, MLA
from tests.stack.scenario import Scenario

PLAIN = COMMON | {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "pad_token_id": 0,
    "embedding_dropout": 0,
}
ROUTED = {"moe_intermediate_size": 48, "num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}


def model(architecture, model_type, *settings):
    config = PLAIN | {key: value for each in settings for key, value in each.items()}
    config |= {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}
    return Scenario(config, options={"enforce_eager": True})


FAMILIES = {
    "Qwen2-MoE": model("Qwen2Moe", "qwen2_moe", ROUTED, {"shared_expert_intermediate_size": 80}),
    "Qwen3-MoE": model("Qwen3Moe", "qwen3_moe", ROUTED, {"head_dim": 32}),
    "ERNIE": model(
        *("Ernie4_5_Moe", "ernie4_5_moe", {"moe_intermediate_size": 48, "moe_num_experts": 4, "moe_k": 2}),
        {"moe_num_shared_experts": 2, "moe_layer_start_index": 1, "moe_layer_end_index": 1, "num_hidden_layers": 2},
    ),
    "Ling": model(
        *("BailingMoeV2", "bailing_moe", ROUTED, {"first_k_dense_replace": 0, "head_dim": 32, "router_dtype": "fp32"}),
        {"num_shared_experts": 2, "moe_shared_expert_intermediate_size": 40, "use_bias": False, "use_qkv_bias": False},
    ),
    "MiMo": model("MiMo", "mimo"),
    "openPangu": model("PanguEmbedded", "PanguEmbedded", {"bias": True}),
    "openPangu Ultra": model("PanguUltraMoE", "pangu_ultra_moe", MLA),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_list_has_the_layers_that_the_engine_runs(name, tmp_path):
    scenario = FAMILIES[name]
    folder = scenario.write(tmp_path / "model")
    decode, prefill = (
        {each.shape.problem for each in scenario.listings(folder, m)} for m in (scenario.decode_sizes, [1024])
    )

    [rank] = scenario.start(folder, ASCMM_MISSES=tmp_path / "misses.csv").result().ranks

    assert decode - rank.asked == set()
    assert {replace(each, m=1) for each in rank.asked} == {replace(each, m=1) for each in decode | prefill}
