"""The model types whose layers we know, and what their configs leave unsaid."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from ascmm.errors import InputError
from ascmm.shapes.values import ENGINES, MAX_DIMENSION, parse_size


@dataclass(frozen=True, slots=True)
class ModelFamily:
    """How a family differs from Llama. Experts, latent and linear attention show in the config's own keys."""

    implied: dict[str, Any] = field(default_factory=dict)  # what its code fixes or defaults to, as config keys
    fused: tuple[str, ...] = ()  # the projections that are one module even in transformers
    renamed: dict[str, str] = field(default_factory=dict)  # patterns of our module names, and its checkpoints' names
    fp32_router: tuple[str, ...] = ()  # the engines that compute its router in fp32


_QWEN2 = {"qkv_bias": True, "attention_out_bias": False}
_QWEN3_NEXT = {
    "head_dim": 256,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "shared_expert_gate": True,
    "mtp_num_hidden_layers": 1,
}
_GLM = {"attention_out_bias": False, "attention_bias": True, "head_dim": 128}
_GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256, "mlp_beside_experts": True}
_CLASSIC = {"gated_mlp": False, "attention_bias": True, "mlp_bias": True}

_W123 = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_MIXTRAL = {"mlp": "block_sparse_moe"} | _W123
_ONE_SHARED = {"shared_experts": "shared_expert"}
_C_PROJ = {"up_proj": "c_fc", "down_proj": "c_proj"}
_INTERNLM = {"self_attn": "attention", "qkv_proj": "wqkv", "o_proj": "wo", "mlp": "feed_forward"} | _W123
_LING = {"self_attn": "attention", "qkv_proj": "query_key_value", "o_proj": "dense"}
_MEGATRON = _LING | {"(gate_)?up_proj": "dense_h_to_4h", "down_proj": "dense_4h_to_h"}
_STEP = {r"mlp\.shared_experts": "moe.share_expert", r"mlp\.experts": "moe.experts"}
_BERT = {
    r"self_attn\.q_proj": "attention.self.query",
    r"self_attn\.k_proj": "attention.self.key",
    r"self_attn\.v_proj": "attention.self.value",
    r"self_attn\.o_proj": "attention.output.dense",
    r"mlp\.up_proj": "intermediate.dense",
    r"mlp\.down_proj": "output.dense",
}

# For families whose layer for multi-token prediction (MTP) is not a copy of their last layer.
_OWN_MTP = {"mtp_differs": True, "attention_out_bias": False, "shared_mlp_bias": False}

_FAMILIES = {
    "llama mistral ministral ministral3 granite olmo olmo2 olmo3 olmoe cohere cohere2 smollm3": ModelFamily(),
    "stablelm yi internlm3 minicpm minicpm3 exaone4 deepseek qwen3_moe qwen3_vl_moe qwen3_omni_moe": ModelFamily(),
    "mixtral phimoe": ModelFamily(renamed=_MIXTRAL),
    "granitemoe": ModelFamily(renamed=_MIXTRAL, fp32_router=("transformers",)),
    "minimax_m2": ModelFamily(renamed=_MIXTRAL, fp32_router=("vllm",)),
    "phi3": ModelFamily(fused=("qkv", "gate_up")),
    "baichuan": ModelFamily(fused=("qkv",), renamed={"qkv_proj": "W_pack"}),
    "internlm2": ModelFamily(fused=("qkv",), renamed=_INTERNLM),
    "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2": ModelFamily(fp32_router=ENGINES),
    "deepseek_v4": ModelFamily(_OWN_MTP, renamed={"self_attn": "attn", "mlp": "ffn"} | _W123, fp32_router=("vllm",)),
    "qwen2 qwen2_vl qwen2_5_vl qwen2_5_omni mimo": ModelFamily(_QWEN2),
    "qwen2_moe": ModelFamily(_QWEN2 | {"shared_expert_gate": True}, renamed=_ONE_SHARED),
    "qwen3 qwen3_vl ernie4_5 hunyuan_v1_dense": ModelFamily({"head_dim": 128}),
    "qwen3_next": ModelFamily(_QWEN3_NEXT, ("in_qkvz", "in_ba"), _ONE_SHARED),
    "qwen3_5 qwen3_5_moe": ModelFamily(_QWEN3_NEXT, renamed=_ONE_SHARED),
    "gemma gemma2 gemma3": ModelFamily({"head_dim": 256}),
    "gemma4": ModelFamily(_GEMMA4, renamed={r"mlp\.experts": "experts"}),
    "seed_oss": ModelFamily(_GLM),
    "glm glm4": ModelFamily(_GLM, ("gate_up",)),
    "glm4v": ModelFamily(_QWEN2, ("gate_up",)),
    "glm4_moe glm4v_moe": ModelFamily({"attention_out_bias": False}, fp32_router=ENGINES),
    "glm4_moe_lite glm_moe_dsa": ModelFamily(fp32_router=ENGINES),
    "pangu_embedded": ModelFamily(),
    "pangu_ultra_moe": ModelFamily({"latent_attention": True, "shared_mlp_bias": False}),
    "pangu_pro_moe_v2": ModelFamily({"shared_mlp_bias": False}),
    "ernie4_5_moe": ModelFamily(_OWN_MTP, fp32_router=ENGINES),
    "bailing_moe bailing_moe_v2": ModelFamily({"mtp_differs": True}, ("qkv",), _LING),
    "mimo_v2 mimo_v2_flash": ModelFamily(_OWN_MTP, fp32_router=ENGINES),
    "step3p5 step3p7": ModelFamily(_OWN_MTP | {"first_k_dense_replace": 1}, renamed=_STEP, fp32_router=ENGINES),
    "chatglm": ModelFamily({}, ("qkv", "gate_up"), _MEGATRON | {"self_attn": "self_attention"}),
    "llama4": ModelFamily(
        {"n_shared_experts": 1, "head_dim": 128, "experts_see_all_tokens": True, "expert_layout": "kn"},
        renamed={"mlp": "feed_forward"} | _ONE_SHARED,
    ),
    "gpt_oss": ModelFamily({"attention_bias": True, "expert_bias": True, "head_dim": 64, "expert_layout": "kn"}),
    "starcoder2": ModelFamily({"gated_mlp": False, "use_bias": True}, renamed=_C_PROJ),
    "gpt2": ModelFamily(
        _CLASSIC | {"conv1d": True}, ("qkv",), {"self_attn": "attn", "qkv_proj": "c_attn", "o_proj": "c_proj"} | _C_PROJ
    ),
    "gpt_neox": ModelFamily(_CLASSIC, ("qkv",), _MEGATRON),
    "phi": ModelFamily(
        _CLASSIC | {"lm_head_bias": True}, renamed={"o_proj": "dense", "up_proj": "fc1", "down_proj": "fc2"}
    ),
    "bert roberta xlm_roberta camembert vit": ModelFamily(_CLASSIC | {"encoder": True}, renamed=_BERT),
}
_FAMILY_OF = {name: family for names, family in _FAMILIES.items() for name in names.split()}

# A draft model has the model_type of its layers. Only the name of its class says that it drafts.
_DRAFT = re.compile(r"Eagle3|P?[Ee]agle(?!2)|DFlash|Medusa|MTP")
_DRAFT_FAMILIES = {"eagle": ("llama",), "eagle3": ("llama", "qwen3"), "dflash": ("qwen3",)}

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
    """A config's values. Models name one value differently, so an accessor reads the first of its keys that is set."""

    values: dict[str, Any]
    family: ModelFamily
    task: str  # what its class name says after the model's own: `ForCausalLM`, `Model`; or nothing
    nested: bool  # in a multimodal config
    draft: str  # `eagle`, `eagle3` or `dflash`, for a model that drafts tokens for another

    @property
    def experts(self) -> int:
        if not self.flag("enable_moe_block", default=True):
            return 0
        return self.size("n_routed_experts", "num_local_experts", "moe_num_experts", "num_experts", default=0)

    def of_layer(self, index: int) -> "Model":
        """With the values that the config gives for this layer alone."""
        own: Any = {}
        if isinstance(layers := self.get("per_layer_config"), dict):
            own = next((layers[key] for digits in range(1, 5) if (key := f"{index:0{digits}}") in layers), {})
        elif self.item("hybrid_layer_pattern", index) == "1":  # MiMo's layers with a sliding window
            own = {key.removeprefix("swa_"): value for key, value in self.values.items() if key.startswith("swa_")}
            own = {"v_head_dim": None} | own
        elif isinstance(other := self.get("attention_other_setting"), dict):  # Step's
            own = other if self.item("layer_types", index) == other.get("attention_type") else {}
        return replace(self, values=self.values | own) if own and isinstance(own, dict) else self

    def stored_name(self, module: str) -> str:
        """What this family's checkpoints call one of Llama's or DeepSeek's modules."""
        for ours, theirs in self.family.renamed.items():
            module = re.sub(rf"\b{ours}\b", theirs, module)
        return module

    def get(self, *keys: str) -> Any:
        return next((self.values[key] for key in keys if self.values.get(key) is not None), None)

    def flag(self, *keys: str, default: bool = False) -> bool:
        return default if self.get(*keys) is None else str(self.get(*keys)).lower() not in ("false", "0")

    def texts(self, key: str) -> list[str]:
        items = self.get(key) or []
        return [str(item) for item in (items if isinstance(items, list) else [items])]

    def item(self, key: str, index: int) -> str:
        """A layer's entry in a list that has one for each, or nothing."""
        items = self.get(key)
        return str(items[index]) if isinstance(items, list) and index < len(items) else ""

    def size(self, *keys: str, default: int | None = None, limit: int = MAX_DIMENSION) -> int:
        """With a default of 0, the size is of a part that a model may lack, and may be 0 itself."""
        for key in keys:
            if (value := self.values.get(key)) is not None:
                return 0 if value == default == 0 else parse_size(str(value).strip(), key, limit)
        if default is None:
            raise InputError(f"the config has no {keys[0]}")
        return default


def find_model(config: dict[str, Any]) -> Model:
    """A multimodal config nests its language model's, which inherits the keys that it lacks, and the dtype."""
    nested = False
    for key in ("thinker_config", "text_config", "llm_config", "language_config", "transformer_layer_config"):
        if isinstance(inner := config.get(key), dict):
            dtypes = (each.get(name) for each in (config, inner) for name in ("dtype", "torch_dtype"))
            dtype = next((dtype for dtype in dtypes if dtype not in (None, "auto")), None)
            config = config | {name: value for name, value in inner.items() if value is not None} | {"dtype": dtype}
            nested = True
    classes = config.get("architectures") or [config.get("_class_name", "")]
    class_name = str(classes[0] if isinstance(classes, list) else classes)[:80]
    class_stem, *task = re.split(r"(For[A-Z].*|LMHeadModel|Model)$", class_name)
    model_type = str(config.get("model_type") or "")[:80]
    known = next((name for given in (model_type, class_stem) for name in _FAMILY_OF if _bare(name) == _bare(given)), "")
    draft = found[0].lower() if (found := _DRAFT.search(class_name)) else ""
    if not known or (draft and known not in _DRAFT_FAMILIES.get(draft, ())):
        raise InputError(
            f"unknown architecture {class_name!r} (model_type {model_type!r}). Run the server once with "
            "ASCMM_MISSES=shapes.csv in its environment, send it your usual requests, and use that file"
        )
    for key in ("eagle_config", "dflash_config") if draft else ():
        config = config | config[key] if isinstance(config.get(key), dict) else config
    family, unsaved = _FAMILY_OF[known], _NESTED_DEFAULTS.get(known, {}) if nested else {}
    names_head = not (nested or draft or known == "chatglm")  # ChatGLMModel does have a language head
    values = family.implied | unsaved | config
    return Model(values, family, "".join(task) if names_head else "", nested, draft)


def _bare(model_type: str) -> str:
    return re.sub(r"[_-]|text$", "", model_type.lower())
