"""A Hugging Face config.json: the linear layers of one tensor-parallel rank, at each M."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ascmm.dtypes import parse_dtype
from ascmm.errors import InputError
from ascmm.records import Problem, Shape
from ascmm.shapes.model_families import Model, find_model
from ascmm.shapes.text_file import TextFile, error_at, located
from ascmm.shapes.values import M_SETS, MAX_DIMENSION, Defaults

log = logging.getLogger(__name__)

MAX_LAYERS = 10_000
_ANY_BIAS = ("use_bias", "bias", "add_bias_linear")
_CONFIG_KEY = re.compile(r"""["'](model_type|architectures|hidden_size|_class_name)["']\s*:""")


class Linear(NamedTuple):
    name: str
    n: int
    k: int
    calls: int  # per forward pass
    bias: bool = False


def read(file: TextFile, defaults: Defaults) -> Iterator[Shape] | None:
    if not (file.head.lstrip().startswith(("{", "//", "/*")) and _CONFIG_KEY.search(file.head)):
        return None
    config = _load(file)
    with located(file.path):
        model = find_model(config)
        named_dtype = model.get("dtype", "torch_dtype")
        dtype = defaults.dtype if named_dtype in (None, "auto") else parse_dtype(str(named_dtype))
        layers = [(tp, layer) for tp in defaults.tp for layer in _linear_layers(model, tp) if layer.calls]
        for _, layer in layers:
            if max(layer.n, layer.k) > MAX_DIMENSION:
                raise InputError(f"{layer.name} is {layer.n}x{layer.k}, over the limit of {MAX_DIMENSION:,}")

    if "vision_config" in config:
        log.warning("%s: only the language model is listed; ascmm.record finds the rest", file.path)
    if model.get("quantization_config"):
        log.warning("%s: the checkpoint is quantised, but its layers are listed as %s", file.path, dtype)
    return (
        Shape(Problem(m, n, k, dtype, bias=bias, layout=defaults.layout), f"tp{tp}.{name}", calls)
        for tp, (name, n, k, calls, bias) in layers
        for m in defaults.m or M_SETS["decode"] + M_SETS["prefill"]
    )


def _load(file: TextFile) -> dict[str, Any]:
    text = file.text()
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise error_at(file.path, error.lineno, f"not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise error_at(file.path, None, "the JSON is nested too deeply, or a number is too long") from None


def _linear_layers(model: Model, tp: int) -> Iterator[Linear]:
    """What one of `tp` ranks runs, fused as a server fuses them."""
    hidden = model.size("hidden_size", "n_embd")
    layers = model.size("num_hidden_layers", "n_layer", "num_layers", limit=MAX_LAYERS)
    attention = _latent_attention if model.get("kv_lora_rank") else _attention
    yield from attention(model, tp, hidden, layers)

    experts = model.size("n_routed_experts", "num_local_experts", "num_experts", default=0)
    sparse_layers = _count_sparse_layers(model, layers) if experts else 0
    if sparse_layers < layers:
        gpt2_default = 4 * hidden if model.get("n_embd") else None
        keys = "intermediate_size", "n_inner", "ffn_hidden_size"
        width = model.size("intermediate_size_mlp", default=0) or model.size(*keys, default=gpt2_default)
        yield from _mlp(model, "", _split(width, tp, "MLP channels"), hidden, layers - sparse_layers)
    if sparse_layers:
        yield Linear("router", experts, hidden, sparse_layers, model.flag("expert_bias"))
        yield from _experts(model, tp, hidden, sparse_layers)
    yield from _head(model, tp, hidden)


def _attention(model: Model, tp: int, hidden: int, layers: int) -> Iterator[Linear]:
    heads = model.size("num_attention_heads", "n_head")
    kv_heads = model.size("num_key_value_heads", default=heads)
    if model.flag("multi_query_attention"):
        kv_heads = model.size("multi_query_group_num")
    head_dim = model.size("head_dim", "kv_channels", default=0) or max(hidden // heads, 1)

    own_heads = _split(heads, tp, "attention heads")
    # With more ranks than KV heads, several ranks hold a copy of the same one.
    own_kv_heads = 1 if tp % kv_heads == 0 else _split(kv_heads, tp, "KV heads")
    qkv_bias = model.flag("qkv_bias", "add_qkv_bias", "use_qkv_bias", "attention_bias", *_ANY_BIAS)
    o_bias = model.flag("attention_out_bias", "attention_bias", *_ANY_BIAS)
    yield Linear("qkv", (own_heads + 2 * own_kv_heads) * head_dim, hidden, layers, qkv_bias)
    yield Linear("o", hidden, own_heads * head_dim, layers, o_bias)


def _latent_attention(model: Model, tp: int, hidden: int, layers: int) -> Iterator[Linear]:
    """DeepSeek's MLA. Every rank runs the whole of the projections down to the latent vectors."""
    heads = _split(model.size("num_attention_heads"), tp, "attention heads")
    q_rank, kv_rank = model.size("q_lora_rank", default=0), model.size("kv_lora_rank")
    plain, rotary = model.size("qk_nope_head_dim"), model.size("qk_rope_head_dim")
    value = model.size("v_head_dim", default=hidden // (heads * tp) or None)
    bias = model.flag("attention_bias")

    yield Linear("qkv_a" if q_rank else "kv_a", q_rank + kv_rank + rotary, hidden, layers, bias)
    yield Linear("q_b" if q_rank else "q", heads * (plain + rotary), q_rank or hidden, layers)
    yield Linear("kv_b", heads * (plain + value), kv_rank, layers)
    yield Linear("o", hidden, heads * value, layers, bias)
    if index_heads := model.size("index_n_heads", default=0):  # sparse attention's indexer, not split
        index_dim = model.size("index_head_dim")
        yield Linear("index_q", index_heads * index_dim, q_rank or hidden, layers)
        yield Linear("index_k", index_dim, hidden, layers)
        yield Linear("index_weights", index_heads, hidden, layers)


def _mlp(model: Model, prefix: str, width: int, hidden: int, calls: int) -> Iterator[Linear]:
    bias = model.flag("mlp_bias", "expert_bias", "use_bias", "add_bias_linear")
    if model.flag("gated_mlp", default=True):
        yield Linear(f"{prefix}gate_up", 2 * width, hidden, calls, bias)
    else:
        yield Linear(f"{prefix}up", width, hidden, calls, bias)
    yield Linear(f"{prefix}down", hidden, width, calls, bias)


def _experts(model: Model, tp: int, hidden: int, layers: int) -> Iterator[Linear]:
    width = model.size("moe_intermediate_size", "intermediate_size")
    chosen = model.size("num_experts_per_tok", "experts_per_token")
    yield from _mlp(model, "expert_", _split(width, tp, "expert channels"), hidden, layers * chosen)

    shared_width = model.size("n_shared_experts", default=0) * width
    if shared_width := shared_width or model.size("shared_expert_intermediate_size", default=0):
        yield from _mlp(model, "shared_", _split(shared_width, tp, "shared expert channels"), hidden, layers)
        if model.flag("shared_expert_gate"):
            yield Linear("shared_gate", 1, hidden, layers)


def _count_sparse_layers(model: Model, layers: int) -> int:
    if kinds := model.texts("mlp_layer_types"):
        return kinds[:layers].count("sparse")
    first = model.size("first_k_dense_replace", default=0)
    frequency = model.size("moe_layer_freq", default=1)
    step = model.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    sparse = {str(index) for index in range(first, layers) if index % frequency == (index + 1) % step == 0}
    return len(sparse.difference(model.texts("mlp_only_layers")))


def _head(model: Model, tp: int, hidden: int) -> Iterator[Linear]:
    """What follows the last layer, which the class named in `architectures` decides."""
    task, encoder = model.task, model.flag("encoder")
    if encoder and task in ("", "Model", "ForPreTraining", "ForSequenceClassification"):
        yield Linear("pooler", hidden, hidden, 1, bias=True)
    if encoder and task == "ForPreTraining":
        yield Linear("next_sentence", 2, hidden, 1, bias=True)
    if task.endswith(("Classification", "QuestionAnswering")):
        labels = model.get("id2label")
        outputs = len(labels) if isinstance(labels, dict) and labels else model.size("num_labels", default=2)
        yield Linear("classifier", outputs, hidden, 1, bias=encoder or task != "ForSequenceClassification")
    elif task != "Model" and (task or not encoder):
        if encoder:
            yield Linear("head_transform", hidden, hidden, 1, bias=True)
        rows = -(-model.size("padded_vocab_size" if model.get("padded_vocab_size") else "vocab_size") // tp)
        yield Linear("lm_head", rows, hidden, 1, bias=encoder or model.flag("lm_head_bias"))


def _split(total: int, tp: int, what: str) -> int:
    if total % tp:
        raise InputError(f"tp {tp} does not divide the model's {total} {what}")
    return total // tp
