"""The layers read from a config.json are those of the model that transformers builds from it."""

from collections import Counter

import pytest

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
    ("GPT2LMHeadModel", {}),
    ("BertModel", {}),
    ("BertForMaskedLM", {}),
    ("BertForPreTraining", {}),
    ("RobertaForSequenceClassification", {"num_labels": 5}),
    ("ViTForImageClassification", {"num_labels": 10}),
]


def built_outputs(model):
    """Output features summed by K and bias, which fusing layers does not change."""
    outputs = Counter()
    for module in model.modules():
        weights = dict(module.named_parameters(recurse=False))
        for name, weight in weights.items():
            if weight.ndim == 3 and "Experts" in type(module).__name__:
                outputs[weight.shape[2], False] += weight.shape[1] * model.config.num_experts_per_tok
            elif weight.ndim == 2 and name == "weight" and not isinstance(module, torch.nn.Embedding):
                n, k = weight.T.shape if type(module).__name__ == "Conv1D" else weight.shape
                outputs[k, "bias" in weights] += n
    return outputs


@pytest.mark.parametrize(("class_name", "options"), MODELS)
def test_layers_are_those_of_the_real_model(tmp_path, class_name, options):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**SIZES, **options, architectures=[class_name])
    if class_name.startswith("GPT2"):
        del config.intermediate_size  # not one of its keys
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = model_class(config)

    listed = Counter()
    for shape in read_shapes([tmp_path], m=[1]):
        listed[shape.problem.k, shape.problem.bias] += shape.problem.n * shape.count
    assert listed == built_outputs(model)
