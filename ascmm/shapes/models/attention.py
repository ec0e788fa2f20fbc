"""The matmuls of each kind of attention."""

from collections.abc import Iterator

from ascmm.shapes.models.rank import Linear, Rank

_ANY_BIAS = ("use_bias", "bias", "add_bias_linear")


def attention(rank: Rank, index: int, shares_kv: bool) -> Iterator[Linear]:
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
        yield from multi_head_attention(rank, kind, shares_kv, inputs)


def multi_head_attention(rank: Rank, kind: str, shares_kv: bool, inputs: int = 1) -> Iterator[Linear]:
    """`inputs` is how many hidden states it reads, side by side."""
    model, hidden = rank.model, rank.hidden
    heads = model.size("num_attention_heads", "n_head")
    kv_heads = model.size("num_key_value_heads", default=heads)
    if model.flag("multi_query_attention"):
        kv_heads = model.size("multi_query_group_num")
    head_dim = model.size("head_dim", "kv_channels", default=0) or max(hidden // heads, 1)
    if model.get("param_sink_number"):  # openPangu Pro
        head_dim = model.size("qk_nope_dim") + model.size("qk_rope_dim")
    k_is_v = kind == "full_attention" and model.flag("attention_k_eq_v")
    if kind == "full_attention" and not model.get("per_layer_config"):
        head_dim = model.size("global_head_dim", default=head_dim)
        kv_heads = model.size("num_global_key_value_heads", default=kv_heads) if k_is_v else kv_heads

    heads, value_dim = rank.split(heads, "attention heads"), model.size("value_dim", default=head_dim)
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
