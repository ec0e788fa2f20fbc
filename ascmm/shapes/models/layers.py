"""The matmuls of a transformer, as one rank of an engine runs them: fused, padded and split."""

import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from ascmm.arithmetic import ceil_div, round_up
from ascmm.dtypes import parse_dtype
from ascmm.errors import InputError
from ascmm.shapes.models.attention import attention, multi_head_attention
from ascmm.shapes.models.families import Model
from ascmm.shapes.models.rank import Linear, Rank

MAX_LAYERS = 10_000
VLLM_VOCABULARY_UNIT = 64


def linears(rank: Rank) -> Iterator[tuple[int | None, Linear]]:
    """Each call with the index of its layer, or with None outside the layers."""
    model = rank.model
    layers = model.size("num_hidden_layers", "n_layer", "num_layers", limit=MAX_LAYERS)
    for index in range(layers):
        shares_kv = index >= layers - model.size("num_kv_shared_layers", default=0)
        for linear in _layer(replace(rank, model=model.of_layer(index)), index, shares_kv):
            is_conv1d = model.flag("conv1d") and not rank.is_vllm
            yield index, linear._replace(layout="kn") if is_conv1d else linear
    if width := model.size("hidden_size_per_layer_input", default=0):
        yield None, Linear("per_layer_inputs", rank.split(layers * width, "per-layer channels"), rank.hidden)
    if (streams := model.size("hc_mult", default=0)) and not rank.is_vllm:
        yield None, Linear("stream_head", streams, streams * rank.hidden, dtype="fp32")
    yield from ((None, linear) for linear in (_draft_ends(rank, layers) if model.draft else _head(rank)))
    if model.size("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0) and not model.flag("mtp_differs"):
        for _ in range(rank.speculative):
            yield from _multi_token_prediction(rank, layers)


def _multi_token_prediction(rank: Rank, layers: int) -> Iterator[tuple[int | None, Linear]]:
    """What drafts one token: a projection of the hidden state and the embedding, one more layer, and the head."""
    fc = Linear("draft_fc", rank.hidden, 2 * rank.hidden, layout="nk")
    is_split = rank.model.get("mtp_num_hidden_layers")  # Qwen's
    yield None, fc._replace(n=rank.split(fc.n, "channels"), layout="") if is_split else fc
    yield from ((layers, linear) for linear in _layer(rank, layers - 1, shares_kv=False))
    for head in _head(rank):
        yield None, head._replace(name="draft_head", rows_per_token=Fraction(1, rank.request_tokens))


def _draft_ends(rank: Rank, layers: int) -> Iterator[Linear]:
    """A draft model's projection of its target's hidden states, and its head."""
    model, hidden = rank.model, rank.hidden
    keys = "eagle_aux_hidden_state_layer_ids", "target_layer_ids", "layer_ids"
    states = max(len(model.texts(key)) for key in keys) or {"eagle": 2, "eagle3": 3, "dflash": layers}[model.draft]
    if model.flag("use_aux_hidden_state", default=True):
        width = model.size("target_hidden_size", default=hidden) * model.size("num_aux_hidden_states", default=states)
        yield Linear("fc", hidden, width)
    rows = 1  # of a request that reach the head
    if model.draft == "dflash":  # it drafts all tokens at once, and projects K and V of all layers in one matmul
        rows = max(rank.speculative, 1)
        qkv, out, *_ = multi_head_attention(replace(rank, engine="vllm"), "", shares_kv=False)
        yield Linear("context_kv", layers * (qkv.n - out.k), hidden, bias=qkv.bias, layout="nk")
    yield from (head._replace(rows_per_token=Fraction(rows, rank.request_tokens)) for head in _head(rank))


def _layer(rank: Rank, index: int, shares_kv: bool) -> Iterator[Linear]:
    model, hidden = rank.model, rank.hidden
    yield from attention(rank, index, shares_kv)
    experts = model.experts if model.experts and _is_sparse(model, index) else 0
    if not experts or model.flag("mlp_beside_experts"):
        keys = "intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_hidden_size"
        width = model.size(*keys, default=4 * hidden if model.get("n_embd") else None)
        yield from _mlp(rank, "", "mlp", width * (2 if shares_kv and model.flag("use_double_wide_mlp") else 1))
    if experts:
        yield from _mixture(rank, index, experts)

    if width := model.size("hidden_size_per_layer_input", default=0):
        yield Linear("per_layer_gate", width, hidden, ("per_layer_input_gate",))
        yield Linear("per_layer_out", hidden, width, ("per_layer_projection",))
    # Hyper-connections mix several residual streams, before attention and before the MLP. vLLM has an operator for it.
    if (streams := model.size("hc_mult", default=0)) and not rank.is_vllm:
        yield from 2 * [Linear("stream_mix", (2 + streams) * streams, streams * hidden, dtype="fp32")]


def _mlp(rank: Rank, prefix: str, module: str, width: int) -> Iterator[Linear]:
    model, hidden = rank.model, rank.hidden
    width = rank.split(width, f"{prefix.replace('_', ' ')}MLP channels")
    bias = model.flag(f"{prefix}mlp_bias", "mlp_bias", "use_bias", "add_bias_linear")
    gate, up = (Linear(prefix + part, width, hidden, (f"{module}.{part}_proj",), bias) for part in ("gate", "up"))
    if model.flag("gated_mlp", default=True):
        yield from rank.fuse(f"{prefix}gate_up", f"{module}.gate_up_proj", gate, up)
    else:
        yield up
    yield Linear(f"{prefix}down", hidden, width, (f"{module}.down_proj",), bias, splits_k=True)


def _is_sparse(model: Model, index: int) -> bool:
    """Whether this layer of a model with experts has them."""
    if kind := model.item("mlp_layer_types", index):
        return kind != "dense"
    if isinstance(model.get("moe_layer_freq"), list):
        return model.item("moe_layer_freq", index) not in ("", "0")
    if listed := model.get("moe_layers_enum"):
        return str(index) in re.findall(r"\d+", str(listed))
    if isinstance(model.get("moe_layers"), list):
        return str(index) in model.texts("moe_layers")
    return (
        index >= model.size("first_k_dense_replace", default=0)
        and (model.get("moe_layer_end_index") in (None, -1) or index <= model.size("moe_layer_end_index", default=0))
        and index % model.size("moe_layer_freq", default=1) == 0
        and (index + 1) % model.size("decoder_sparse_step", "interleave_moe_layer_step", default=1) == 0
        and str(index) not in model.texts("mlp_only_layers")
    )


def _mixture(rank: Rank, index: int, experts: int) -> Iterator[Linear]:
    model, hidden = rank.model, rank.hidden
    router_dtype = model.get("router_dtype") or ("fp32" if rank.engine in model.family.fp32_router else "")
    router_dtype = router_dtype and parse_dtype(str(router_dtype))
    yield Linear("router", experts, hidden, bias=model.flag("expert_bias"), dtype=router_dtype)
    width = model.size("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    clamped = model.item("swiglu_limits", index) not in ("", "None", "0", "0.0")
    yield from (linear._replace(clamped=clamped) for linear in _routed_experts(rank, experts, width))

    shared_width = model.size("n_shared_experts", default=0) * model.size("shared_expert_width", default=width)
    if shared_width := shared_width or model.size("shared_expert_intermediate_size", default=0):
        yield from _mlp(rank, "shared_", "mlp.shared_experts", shared_width)
        if model.flag("shared_expert_gate"):
            yield Linear("shared_scale", 1, hidden)


def _routed_experts(rank: Rank, experts: int, width: int) -> Iterator[Linear]:
    model, hidden = rank.model, rank.hidden
    if experts % rank.ep:
        raise InputError(f"ep {rank.ep} does not divide the model's {experts} experts")
    if rank.ep == 1:
        width = rank.split(width, "expert channels")
    rows = Fraction(model.size("num_experts_per_tok", "experts_per_token", "top_k_experts"))
    modules = "mlp.experts.0.gate_proj", "mlp.experts.0.up_proj"
    first = Linear("expert_gate_up", 2 * width, hidden, modules, groups=experts // rank.ep)
    first = first._replace(rows_per_token=rows, routed=True)
    if rank.is_vllm:
        first = first._replace(layout="kn", packable=True, bias=model.flag("expert_bias"))
    else:  # transformers adds the bias after the product
        first = first._replace(layout="kn" if model.get("expert_layout") == "kn" else "nk")
        if model.flag("experts_see_all_tokens"):
            first = first._replace(groups=1, batch=first.groups, rows_per_token=Fraction(1), routed=False)
    yield first
    yield first._replace(name="expert_down", n=hidden, k=width, modules=("mlp.experts.0.down_proj",))


def _head(rank: Rank) -> Iterator[Linear]:
    """What follows the last layer, which the class named in `architectures` decides."""
    model, hidden = rank.model, rank.hidden
    task, encoder = model.task, model.flag("encoder")
    if encoder and task in ("", "Model", "ForPreTraining", "ForSequenceClassification"):
        yield Linear("pooler", hidden, hidden, bias=True)
    if encoder and task == "ForPreTraining":
        yield Linear("next_sentence", 2, hidden, bias=True)
    if task.endswith(("Classification", "QuestionAnswering")):
        labels = model.get("id2label")
        outputs = len(labels) if isinstance(labels, dict) and labels else model.size("num_labels", default=2)
        yield Linear("classifier", outputs, hidden, bias=encoder or task != "ForSequenceClassification")
    elif task != "Model" and (task or not encoder):
        if encoder:
            yield Linear("head_transform", hidden, hidden, bias=True)
        vocabulary = model.size("draft_vocab_size", "padded_vocab_size", default=0) or model.size("vocab_size")
        vocabulary = round_up(vocabulary, VLLM_VOCABULARY_UNIT) if rank.is_vllm else vocabulary
        bias = encoder or model.flag("lm_head_bias")
        head = Linear("lm_head", ceil_div(vocabulary, rank.tp), hidden, ("lm_head",), bias)
        # vLLM never packs the head. It gets one row a request, so a prefill adds no M to those of the decode steps.
        yield head._replace(layout="nk", phase="both" if encoder else "decode") if rank.is_vllm else head
