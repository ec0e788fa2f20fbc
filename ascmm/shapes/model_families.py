"""The model types whose layers we know, and what their configs leave unsaid."""

import re
from dataclasses import dataclass
from typing import Any

from ascmm.errors import InputError
from ascmm.shapes.values import MAX_DIMENSION, parse_size

_QWEN2 = {"qkv_bias": True, "attention_out_bias": False}
_GLM = {"attention_out_bias": False, "attention_bias": True, "head_dim": 128}
_CLASSIC = {"gated_mlp": False, "attention_bias": True, "mlp_bias": True}

# Each entry holds what that model's code fixes or defaults to, written as config keys. Experts and latent
# attention need no entry: the config's own keys show them.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama mistral ministral ministral3 mixtral phi3 phimoe granite granitemoe olmo olmo2 olmo3 olmoe": {},
    "cohere cohere2 smollm3 stablelm baichuan yi internlm2 internlm3 minicpm minicpm3 exaone4": {},
    "deepseek deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 minimax_m2 qwen3_moe qwen3_vl_moe": {},
    "qwen2 qwen2_vl qwen2_5_vl qwen2_5_omni": _QWEN2,
    "qwen2_moe": _QWEN2 | {"shared_expert_gate": True},
    "qwen3 qwen3_vl ernie4_5 hunyuan_v1_dense": {"head_dim": 128},
    "gemma gemma2 gemma3": {"head_dim": 256},
    "glm glm4 seed_oss": _GLM,
    "glm4v": _QWEN2,
    "glm4_moe glm4v_moe glm4_moe_lite glm_moe_dsa": {"attention_out_bias": False},
    "llama4": {"n_shared_experts": 1, "head_dim": 128},
    "gpt_oss": {"attention_bias": True, "expert_bias": True, "head_dim": 64},
    "chatglm": {},
    "starcoder2": {"gated_mlp": False, "use_bias": True},
    "gpt2 gpt_neox": _CLASSIC,
    "phi": _CLASSIC | {"lm_head_bias": True},
    "bert roberta xlm_roberta camembert vit": _CLASSIC | {"encoder": True},
}

# transformers saves a nested config without the sizes that equal its class's defaults.
_SIZE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_NESTED_DEFAULTS = {
    "llama": dict(zip(_SIZE_KEYS, (4096, 11008, 32, 32, 32000), strict=True)),
    "mistral": dict(zip(_SIZE_KEYS, (4096, 14336, 32, 32, 32000), strict=True), num_key_value_heads=8),
    "qwen2": dict(zip(_SIZE_KEYS, (4096, 22016, 32, 32, 151936), strict=True)),
    "gemma3": dict(zip(_SIZE_KEYS, (2304, 9216, 26, 8, 262208), strict=True), num_key_value_heads=4),
}


@dataclass(frozen=True, slots=True)
class Model:
    """A config's values. Each accessor takes the keys under which models keep one, and reads the first."""

    values: dict[str, Any]
    task: str  # what its class name says after the model's own: `ForCausalLM`, `Model`; or nothing

    def get(self, *keys: str) -> Any:
        return next((self.values[key] for key in keys if self.values.get(key) is not None), None)

    def flag(self, *keys: str, default: bool = False) -> bool:
        return default if self.get(*keys) is None else str(self.get(*keys)).lower() not in ("false", "0")

    def texts(self, key: str) -> list[str]:
        items = self.get(key) or []
        return [str(item) for item in (items if isinstance(items, list) else [items])]

    def size(self, *keys: str, default: int | None = None, limit: int = MAX_DIMENSION) -> int:
        """With a default of 0, the size is of a part that a model may lack, and may be 0 itself."""
        for key in keys:
            if (value := self.values.get(key)) is not None:
                return 0 if value == default == 0 else parse_size(str(value).strip(), key, limit)
        if default is None:
            raise InputError(f"the config has no {keys[0]}")
        return default


def find_model(config: dict[str, Any]) -> Model:
    """A multimodal config nests its language model's, which inherits the keys that it lacks."""
    nested = False
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(inner := config.get(key), dict):
            config = config | {name: value for name, value in inner.items() if value is not None}
            nested = True
    classes = config.get("architectures") or [config.get("_class_name", "")]
    class_name = str(classes[0] if isinstance(classes, list) else classes)[:80]
    family, *task = re.split(r"(For[A-Z].*|LMHeadModel|Model)$", class_name)
    model_type = str(config.get("model_type") or "")[:80]
    for model_types, implied in _FAMILIES.items():
        for known in model_types.split():
            if _bare(known) == _bare(model_type or family):
                unsaved = _NESTED_DEFAULTS.get(known, {}) if nested else {}
                names_head = not nested and known != "chatglm"  # ChatGLMModel does have a language head
                return Model(implied | unsaved | config, "".join(task) if names_head else "")
    raise InputError(
        f"unknown architecture {class_name!r} (model_type {model_type!r}). Run the model once inside "
        '`with ascmm.record("shapes.csv"):`, on any device, and use that file'
    )


def _bare(model_type: str) -> str:
    return re.sub(r"[_-]|text$", "", model_type.lower())
