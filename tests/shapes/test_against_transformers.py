"""The layers read from a config.json are those of the model that transformers builds from it."""

from collections import Counter

import pytest

import ascmm
from ascmm import read_shapes

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 192,
    "intermediate_size": 400,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "vocab_size": 1001,
    "pad_token_id": 0,
}
GQA = {"num_key_value_heads": 2}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 80}
DEEPSEEK = EXPERTS | {"n_routed_experts": 8, "first_k_dense_replace": 1, "num_key_value_heads": 6}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 80}

MODELS = [
    ("LlamaForCausalLM", GQA),
    ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True, "head_dim": 48}),
    ("LlamaForSequenceClassification", {"num_labels": 3}),
    ("Qwen2ForCausalLM", GQA),
    ("Qwen3Model", GQA),
    ("Gemma2ForCausalLM", GQA),
    ("PhiForCausalLM", {}),
    ("Phi3ForCausalLM", GQA),
    ("Glm4ForCausalLM", GQA),
    ("Starcoder2ForCausalLM", GQA),
    ("MixtralForCausalLM", GQA),
    ("Qwen2MoeForCausalLM", GQA | EXPERTS | {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ("Qwen3MoeForCausalLM", GQA | EXPERTS),
    ("Glm4MoeForCausalLM", GQA | EXPERTS | {"attention_bias": True}),
    ("DeepseekV2ForCausalLM", DEEPSEEK | {"q_lora_rank": None}),
    ("DeepseekV3ForCausalLM", DEEPSEEK),
    ("DeepseekV32ForCausalLM", DEEPSEEK),
    ("DeepseekV4ForCausalLM", EXPERTS | {"n_routed_experts": 8, "o_groups": 2}),
    ("Ernie4_5_MoeForCausalLM", GQA | {"moe_intermediate_size": 80, "moe_num_experts": 8}),
    ("GptOssForCausalLM", GQA),
    ("Qwen3NextForCausalLM", GQA | EXPERTS),
    ("Qwen3_5ForCausalLM", GQA),
    ("Qwen3_5MoeForCausalLM", GQA | EXPERTS),
    ("Gemma4ForCausalLM", GQA | {"num_kv_shared_layers": 2, "num_hidden_layers": 12, "use_double_wide_mlp": True}),
    ("Gemma4ForCausalLM", GQA | GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("GPT2LMHeadModel", {}),
    ("BertModel", {}),
    ("BertForMaskedLM", {}),
    ("BertForPreTraining", {}),
    ("RobertaForSequenceClassification", {"num_labels": 5}),
    ("ViTForImageClassification", {"num_labels": 10}),
]


def built_weights(model):
    """The N, K, layout, bias and number of stacked matrices of each weight that is multiplied."""
    for module in model.modules():
        kind, weights = type(module).__name__, dict(module.named_parameters(recurse=False))
        for name, weight in weights.items():
            if weight.ndim == 3 and "Experts" in kind:
                is_kn = getattr(module, "is_transposed", False) or "Llama4" in kind
                yield *(weight.mT if is_kn else weight).shape[1:], "kn" if is_kn else "nk", False, len(weight)
            elif groups := getattr(module, "n_groups", 0) if "Linear" in kind else 0:
                yield len(weight) // groups, weight.shape[1], "nk", False, groups
            elif weight.ndim == 2 and name in ("weight", "fn", "hc_fn") and not isinstance(module, torch.nn.Embedding):
                is_kn = kind == "Conv1D"
                yield *(weight.T if is_kn else weight).shape, "kn" if is_kn else "nk", "bias" in weights, 1


def listed_weights(folder):
    for shape in read_shapes(folder, m=[1], engine="transformers"):
        problem = shape.problem
        yield from shape.count * [(problem.n, problem.k, problem.layout, problem.bias, problem.groups * problem.batch)]


@pytest.mark.parametrize(("class_name", "options"), MODELS)
def test_layers_are_those_of_the_real_model(tmp_path, class_name, options):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**SIZES | options, architectures=[class_name])
    if class_name.startswith("GPT2"):
        del config.intermediate_size  # not one of its keys
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = model_class(config)
    assert Counter(listed_weights(tmp_path)) == Counter(built_weights(model))


def test_tuning_a_config_and_patching_serves_every_layer_exactly(tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 50}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = transformers.Qwen3MoeConfig(
        **sizes, **experts, num_hidden_layers=1, dtype="float16", initializer_range=0.2
    )
    config.save_pretrained(tmp_path)
    db = tmp_path / "tuned.db"
    ascmm.tune(tmp_path, db, backend="sim", engine="transformers", m=[3], families="direct", trials=1, jobs=1)

    torch.manual_seed(0)
    model, tokens = transformers.Qwen3MoeForCausalLM(config).half().requires_grad_(False), torch.tensor([[1, 2, 3]])
    with ascmm.record(tmp_path / "run.csv") as recorded:
        expected = model(tokens).logits
    assert recorded == {shape.problem: shape.count for shape in read_shapes(tmp_path, m=3, engine="transformers")}

    ascmm.patch(model, db)
    ascmm.reset_stats()
    torch.testing.assert_close(model(tokens).logits, expected, atol=0.02, rtol=0.02)
    stats = ascmm.stats()
    assert (stats.exact, stats.nearest, stats.default, stats.fallbacks) == (recorded.total(), 0, 0, {})
