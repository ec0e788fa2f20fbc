"""The matmuls of a transformer, as one rank of an engine runs them: fused, padded and split."""

import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from ascmm.arithmetic import ceil_div, round_up
from ascmm.dtypes import parse_dtype
from ascmm.errors import InputError
from ascmm.shapes.models.families import Model
from ascmm.shapes.models.server import Linear, Rank

MAX_LAYERS = 10_000
VLLM_VOCABULARY_UNIT = 64
_ANY_BIAS = ("use_bias", "bias", "add_bias_linear")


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
        qkv, out, *_ = _multi_head_attention(replace(rank, engine="vllm"), "", shares_kv=False)
        yield Linear("context_kv", layers * (qkv.n - out.k), hidden, bias=qkv.bias, layout="nk")
    yield from (head._replace(rows_per_token=Fraction(rows, rank.request_tokens)) for head in _head(rank))


def _layer(rank: Rank, index: int, shares_kv: bool) -> Iterator[Linear]:
    model, hidden = rank.model, rank.hidden
    yield from _attention(rank, index, shares_kv)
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


def _attention(rank: Rank, index: int, shares_kv: bool) -> Iterator[Linear]:
    """That of one layer. With `shares_kv`, it takes K and V from an earlier layer."""
    model = rank.model
    full_every = model.size("full_attention_interval", default=1)
    kind = model.item("layer_types", index) or ("linear_attention" if (index + 1) % full_every else "")
    if kind == "linear_attention":
        yield from _gated_delta_net(rank)
    elif model.get("o_lora_rank"):
        yield from _compressed_attention(rank, index, kind)
    elif model.get("kv_lora_rank", "latent_attention"):
        yield from _latent_attention(rank)
        yield from _indexer(rank, index)
    else:
        inputs = 2 if model.draft == "eagle3" and index == 0 else 1  # it reads the embedding too
        yield from _multi_head_attention(rank, kind, shares_kv, inputs)


def _multi_head_attention(rank: Rank, kind: str, shares_kv: bool, inputs: int = 1) -> Iterator[Linear]:
    """`inputs` is how many hidden states it reads, side by side."""
    model, hidden = rank.model, rank.hidden
    heads = model.size("num_attention_heads", "n_head")
    kv_heads = model.size("num_attention_groups", "num_key_value_heads", default=heads)
    if model.flag("multi_query_attention"):
        kv_heads = model.size("multi_query_group_num")
    head_dim = model.size("head_dim", "kv_channels", default=0) or max(hidden // heads, 1)
    if model.get("param_sink_number"):  # openPangu Pro
        head_dim = model.size("qk_nope_dim") + model.size("qk_rope_dim")
    k_is_v = kind == "full_attention" and model.flag("attention_k_eq_v")
    if kind == "full_attention" and not model.get("per_layer_config"):
        head_dim = model.size("global_head_dim", default=head_dim)
        kv_heads = model.size("num_global_key_value_heads", default=kv_heads) if k_is_v else kv_heads

    heads, value_dim = rank.split(heads, "attention heads"), model.size("v_channels", "v_head_dim", default=head_dim)
    # With more ranks than KV heads, several ranks hold a copy of the same one.
    kv_heads = 1 if rank.tp % kv_heads == 0 else rank.split(kv_heads, "KV heads")
    q_width = heads * head_dim * (2 if model.flag("attn_output_gate") else 1)
    widths = {"q": q_width, "k": kv_heads * head_dim, "v": kv_heads * value_dim}
    bias = model.flag("use_qkv_bias") or model.flag("qkv_bias", "add_qkv_bias", "attention_bias", *_ANY_BIAS)
    stored = "q" if shares_kv else "qk" if k_is_v else "qkv"
    projections = [Linear(part, widths[part], inputs * hidden, (f"self_attn.{part}_proj",), bias) for part in stored]
    if rank.is_vllm:  # its weight has all three parts, also where K and V are one, or come from an earlier layer
        projections += [Linear(part, widths[part], hidden) for part in "kv" if part not in stored]
    yield from rank.fuse("qkv", "self_attn.qkv_proj", *projections)
    out_bias = model.flag("attention_out_bias", "attention_bias", *_ANY_BIAS)
    yield Linear("o", hidden, heads * value_dim, ("self_attn.o_proj",), out_bias, splits_k=True)
    if model.flag("use_head_wise_attn_gate"):
        yield Linear("head_gate", heads, hidden, ("self_attn.g_proj",))


def _gated_delta_net(rank: Rank) -> Iterator[Linear]:
    """The linear attention of Qwen3-Next and Qwen3.5."""
    model = rank.model
    key_heads = rank.split(model.size("linear_num_key_heads"), "key heads of linear attention")
    value_heads = rank.split(model.size("linear_num_value_heads"), "value heads of linear attention")
    keys, values = key_heads * model.size("linear_key_head_dim"), value_heads * model.size("linear_value_head_dim")

    def part(name: str, n: int) -> Linear:
        return Linear(f"in_{name}", n, rank.hidden, (f"linear_attn.in_proj_{name}",))

    yield from rank.fuse("in_qkvz", "linear_attn.in_proj_qkvz", part("qkv", 2 * keys + values), part("z", values))
    yield from rank.fuse("in_ba", "linear_attn.in_proj_ba", part("b", value_heads), part("a", value_heads))
    yield Linear("linear_out", rank.hidden, values, ("linear_attn.out_proj",), splits_k=True)


def _latent_attention(rank: Rank) -> Iterator[Linear]:
    """DeepSeek's MLA. Every rank runs the whole of the projections down to the latent vectors."""
    model, hidden = rank.model, rank.hidden
    heads = rank.split(model.size("num_attention_heads"), "attention heads")
    q_rank, kv_rank = model.size("q_lora_rank", default=0), model.size("kv_lora_rank")
    plain, rotary = model.size("qk_nope_head_dim"), model.size("qk_rope_head_dim")
    value = model.size("v_head_dim", default=hidden // (heads * rank.tp) or None)
    bias = model.flag("attention_bias")

    kv_a = Linear("kv_a", kv_rank + rotary, hidden, ("self_attn.kv_a_proj_with_mqa",), bias)
    if q_rank:
        q_a = Linear("q_a", q_rank, hidden, ("self_attn.q_a_proj",), bias, layout="nk" if rank.is_vllm else "")
        yield from rank.fuse("qkv_a", "", q_a, kv_a)  # vllm-ascend leaves this layer to vLLM, which packs no weight
        yield Linear("q_b", heads * (plain + rotary), q_rank, ("self_attn.q_b_proj",))
    else:
        yield kv_a
        yield Linear("q", heads * (plain + rotary), hidden, ("self_attn.q_proj",))

    kv_b = Linear("kv_b", heads * (plain + value), kv_rank, ("self_attn.kv_b_proj",))
    if rank.is_vllm:
        # In decode, the halves of kv_b are absorbed: they multiply each head's query and output, not the cache.
        # Sparse attention does so in prefill too.
        absorbed = Linear("absorbed_k", kv_rank, plain, layout="kn", batch=heads)
        if not model.get("index_n_heads"):
            absorbed = absorbed._replace(phase="decode")
            yield kv_b._replace(modules=(), phase="prefill")
        yield absorbed._replace(packable=True)
        yield absorbed._replace(name="absorbed_v", n=value, k=kv_rank)
    else:
        yield kv_b
    yield Linear("o", hidden, heads * value, ("self_attn.o_proj",), bias, splits_k=True)


def _indexer(rank: Rank, index: int) -> Iterator[Linear]:
    """It picks the tokens of sparse attention. It is not split, and a layer may reuse an earlier one's choice."""
    model, hidden = rank.model, rank.hidden
    heads = model.size("index_n_heads", default=0)
    if heads and model.item("indexer_types", index) != "shared":
        width = model.size("index_head_dim")
        yield Linear("index_q", heads * width, model.size("q_lora_rank", default=hidden), ("self_attn.indexer.wq_b",))
        yield from rank.fuse("index_kw", "", Linear("index_k", width, hidden), Linear("index_weights", heads, hidden))


def _compressed_attention(rank: Rank, index: int, kind: str) -> Iterator[Linear]:
    """DeepSeek-V4's: one KV head, an output projection in groups, and in most layers a compressor of past tokens."""
    model, hidden = rank.model, rank.hidden
    head_dim, q_rank, o_rank = model.size("head_dim"), model.size("q_lora_rank"), model.size("o_lora_rank")
    width = rank.split(model.size("num_attention_heads"), "attention heads") * head_dim
    groups = rank.split(model.size("o_groups"), "output groups")
    yield Linear("q_a", q_rank, hidden, ("self_attn.wq_a",))
    yield Linear("q_b", width, q_rank, ("self_attn.wq_b",))
    yield Linear("kv", head_dim, hidden, ("self_attn.wkv",))
    yield Linear("o_a", o_rank, max(width // groups, 1), layout="kn" if rank.is_vllm else "nk", batch=groups)
    yield Linear("o_b", hidden, groups * o_rank, ("self_attn.wo_b",), splits_k=True)

    ratio = model.item("compress_ratios", index)
    if kind == "compressed_sparse_attention" or ratio == "4":  # its windows overlap, which doubles the width
        index_heads, index_dim = model.size("index_n_heads"), model.size("index_head_dim")
        yield from 2 * [Linear("compress", 2 * head_dim, hidden), Linear("index_compress", 2 * index_dim, hidden)]
        yield Linear("index_q", index_heads * index_dim, q_rank, ("self_attn.indexer.wq_b",))
        yield Linear("index_weights", index_heads, hidden)
    elif kind == "heavily_compressed_attention" or ratio not in ("", "0", "1"):
        yield from 2 * [Linear("compress", head_dim, hidden)]  # the values, and their gate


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
    period = model.size("moe_layer_interval", "decoder_sparse_step", "interleave_moe_layer_step", default=1)
    return (
        index >= model.size("moe_layer_start_index", "first_k_dense_replace", default=0)
        and (model.get("moe_layer_end_index") in (None, -1) or index <= model.size("moe_layer_end_index", default=0))
        and index % model.size("moe_layer_freq", default=1) == 0
        and (index + 1) % period == 0
        and str(index) not in model.texts("mlp_only_layers")
    )


def _mixture(rank: Rank, index: int, experts: int) -> Iterator[Linear]:
    model, hidden = rank.model, rank.hidden
    router_dtype = model.get("moe_router_dtype", "router_dtype") or "fp32" * (rank.engine in model.family.fp32_router)
    router_dtype = router_dtype and parse_dtype(str(router_dtype))
    yield Linear("router", experts, hidden, bias=model.flag("expert_bias"), dtype=router_dtype)
    width = model.size("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    clamped = model.item("swiglu_limits", index) not in ("", "None", "0", "0.0")
    yield from (linear._replace(clamped=clamped) for linear in _routed_experts(rank, experts, width))

    shared = model.size("moe_num_shared_experts", "num_shared_experts", "n_shared_experts", default=0)
    shared_width = shared * model.size("moe_shared_expert_intermediate_size", default=width)
    if shared_width := shared_width or model.size("share_expert_dim", "shared_expert_intermediate_size", default=0):
        yield from _mlp(rank, "shared_", "mlp.shared_experts", shared_width)
        if model.flag("shared_expert_gate"):
            yield Linear("shared_scale", 1, hidden)


def _routed_experts(rank: Rank, experts: int, width: int) -> Iterator[Linear]:
    model, hidden = rank.model, rank.hidden
    if experts % rank.ep:
        raise InputError(f"ep {rank.ep} does not divide the model's {experts} experts")
    if rank.ep == 1:
        width = rank.split(width, "expert channels")
    rows = Fraction(model.size("moe_k", "moe_top_k", "num_experts_per_tok", "experts_per_token", "top_k_experts"))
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
