"""All that a model needs of torch_npu and vllm-ascend beside its matmuls: norms, attention, routing and collectives."""

import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch_npu
from torch import distributed
from torch.nn import functional as F

from tests.stack.on_host import on_host, operator, take_over_aten
from tests.standin.experts import dequantised, quantise_rows, swiglu_quant

sys.modules |= {"acl": mock.Mock(), "acl.rt": mock.Mock()}  # CANN's Python binding, which only sleep mode calls

import vllm_ascend.utils  # noqa: E402
import vllm_ascend.worker.block_table  # noqa: E402
import vllm_ascend.worker.worker  # noqa: E402

assert vllm_ascend.utils.enable_custom_op(), "vllm-ascend's C++ extension did not load"
take_over_aten()


def _nothing(*_, **__):
    """What an op returns that only writes to its arguments."""


# Norms and quantisation


@operator("npu::npu_rms_norm")
def rms_norm(x, gain, epsilon=1e-6):
    factor = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * factor * gain).to(x.dtype), factor


@operator("_C_ascend::npu_add_rms_norm_bias")
def add_rms_norm_bias(x, residual, gain, bias=None, epsilon=1e-6):
    y, factor = rms_norm(total := x + residual, gain, epsilon)
    return y if bias is None else y + bias, factor, total


@operator("npu::npu_add_rms_norm")
def add_rms_norm(x, residual, gain, epsilon=1e-6):
    return add_rms_norm_bias(x, residual, gain, None, epsilon)


@operator("npu::npu_add_rms_norm_quant")
def add_rms_norm_quant(x, residual, gain, scale, offset=None, beta=None, *_, epsilon=1e-6, div_mode=True, **__):
    y, _, total = add_rms_norm_bias(x, residual, gain, beta, epsilon)
    steps = y.float() / scale if div_mode else y.float() * scale
    y = (steps if offset is None else steps + offset).round().clamp(-128, 127).to(torch.int8)
    return y, y, total


@operator("npu::npu_add_rms_norm_dynamic_quant")
def add_rms_norm_dynamic_quant(x, residual, gain, *, beta=None, epsilon=1e-6, **_):
    y, _, total = add_rms_norm_bias(x, residual, gain, beta, epsilon)
    y, scale = quantise_rows(y)
    return y, y, total, scale, scale


@operator("_C_ascend::npu_dequant_swiglu_quant")
def dequant_swiglu_quant(x, weight_scale, activation_scale, *_, **__):
    """For one expert, as the shared ones call it."""
    return swiglu_quant(x * weight_scale.flatten() * activation_scale[:, None])


# Experts


@operator("_C_ascend::moe_gating_top_k")
def gating(logits, k, k_group, group_count, select_mode, renorm, norm_type, out_flag, factor, eps, bias=None):
    """For one group of experts."""
    scores = logits.float().nan_to_num().sigmoid() if norm_type else logits.float().nan_to_num().softmax(-1)
    chosen = (scores if bias is None else scores + bias).topk(k).indices
    return (F.normalize(scores.gather(-1, chosen), p=1, dim=-1) * factor).to(logits.dtype), chosen.int(), scores


@operator("_C_ascend::npu_moe_init_routing_custom")
def sort_by_expert(x, chosen, *, active_expert_range, scale=None, quant_mode=-1, **_):
    """The rows of other ranks' experts come last, and no count covers them."""
    local = range(*active_expert_range)
    experts = chosen.flatten() - local.start
    experts = experts.where((experts >= 0) & (experts < len(local)), len(local))
    tokens = (order := experts.argsort(stable=True)) // chosen.shape[1]
    x, scale = quantise_rows(x) if quant_mode == 1 else (x, torch.ones(len(x)) if scale is None else scale)
    places = order.argsort().where(experts < len(local), -1).int()
    return x[tokens], places, experts.bincount(minlength=len(local))[: len(local)], scale[tokens]


@operator("npu::npu_moe_token_unpermute")
def sum_by_token(rows, places, probs, *_):
    picked = rows[places.clamp(0, len(rows) - 1)].unflatten(0, probs.shape) * probs[..., None].float()
    return picked.where(probs[..., None] != 0, 0).sum(1).to(rows.dtype)


@operator("_C_ascend::grouped_matmul_swiglu_quant_weight_nz")
def w8a8_swiglu(x, weight, scale, token_scale, totals, *, swiglu_limit=0.0):
    y, y_scale = swiglu_quant(dequantised(x, weight, scale, token_scale, totals), swiglu_limit)
    return y, y_scale, y_scale


@operator("_C_ascend::grouped_matmul_swiglu_quant_v2")
def w4a8_swiglu(x, weight, scale, token_scale, groups, _smooth_scale, assist, *optional):
    """torch leaves out the last arguments, as far as they have their defaults."""
    are_counts, _tuning, limit = (*optional[6:], 0, 0, 0)[:3]
    totals = groups.cumsum(0) if are_counts else groups
    return swiglu_quant(dequantised(x, *weight, *scale, token_scale, totals, *assist), limit)


# Attention


def _rotated(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return (x * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


def rotate_in_place(positions, query, key, head_size, angles, is_neox):
    cos, sin = (half.repeat(1, 1, 2) for half in angles[positions, None].chunk(2, -1))
    for heads in (each.view(len(each), -1, head_size) for each in (query, key)):
        heads.copy_(_rotated(heads, cos, sin))


@operator("npu::npu_interleave_rope")
def rotate_pairs(x, cos, sin):
    return _rotated(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)


def _remember(cache, slots, values):
    """A slot of -1 belongs to a row of padding."""
    cache.flatten(0, 1)[slots[slots >= 0]] = values.reshape(len(slots), *cache.shape[2:])[slots >= 0]


def cache_keys_and_values(key, value, key_cache, value_cache, slot_indices):
    _remember(key_cache, slot_indices, key)
    _remember(value_cache, slot_indices, value)


def _latent(kv, gain, cos, sin, epsilon):
    latent, rotary = kv.tensor_split([len(gain)], -1)
    return rotate_pairs(rotary, cos, sin), rms_norm(latent, gain, epsilon)[0]


def cache_latent(kv, gain, cos, sin, slots, rotary_cache, latent_cache, *, epsilon, **_):
    rotary, latent = on_host(_latent)(kv, gain, cos, sin, epsilon)
    on_host(cache_keys_and_values, _nothing)(rotary, latent, rotary_cache, latent_cache, slots)
    return rotary_cache, latent_cache, rotary, latent


def _attend(query, key, value, query_ends, key_lengths, pages, scale):
    """Causal, for a query of [tokens, heads, size]. With `pages`, keys and values are [pages, page, heads, size]."""
    result = query.new_zeros(*query.shape[:2], value.shape[-1])
    for request, (rows, length) in enumerate(zip(map(slice, [0, *query_ends], query_ends), key_lengths, strict=False)):
        k, v = (each[rows] if pages is None else each[pages[request]].flatten(0, 1)[:length] for each in (key, value))
        if 0 < len(q := query[rows]) <= len(k):  # or the request is padding
            is_seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
            by_head = (each.float().transpose(0, 1) for each in (q, k, v))
            result[rows] = F.scaled_dot_product_attention(*by_head, is_seen, scale=scale, enable_gqa=True).transpose(
                0, 1
            )
    return result


@operator("npu::npu_fused_infer_attention_score")
def attention(query, key, value, *, query_rope=None, key_rope=None, block_table=None, scale=1.0, **options):
    if query_rope is not None:
        query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
    if block_table is not None:
        key, value = (each.unflatten(-1, (-1, query.shape[-1])) for each in (key, value))
    lengths = options["actual_seq_lengths"], options["actual_seq_lengths_kv"]
    return _attend(query, key, value, *lengths, block_table, scale), torch.zeros(1)


@operator("npu::npu_fused_infer_attention_score_v2")
def latent_attention(query, key, value, *, query_rope, key_rope, block_table, softmax_scale, **options):
    """MLA's decode. Its caches have the heads before the page, and its result has them first."""
    heads = torch.cat([query, query_rope], -1).flatten(2)
    key, value = torch.cat([key, key_rope], -1).transpose(1, 2), value.transpose(1, 2)
    lengths = options.get("actual_seq_qlen") or range(1, len(query) + 1), options["actual_seq_kvlen"]
    result = _attend(heads, key, value, *lengths, block_table, softmax_scale).transpose(0, 1)
    return result.unflatten(-1, query.shape[2:]), torch.zeros(1)


def _into_out(function, *arguments, out, **options):
    out[0].copy_(function(*arguments, **options)[0].view_as(out[0]))


for _name, _function in ("attention_score", attention), ("attention_score_v2", latent_attention):
    operator(f"npu::npu_fused_infer_{_name}.out", lambda *_, out, **__: tuple(out))(partial(_into_out, _function))
    setattr(torch_npu, f"_npu_fused_infer_{_name}_get_max_workspace", lambda *_, **__: torch.empty(1, device="npu"))


def assign_slots(tokens, _most, starts, positions, pages, _stride, page_size, slots, **_):
    requests = torch.bucketize(torch.arange(tokens), starts[1:], right=True)
    slots.fill_(-1)[:tokens] = pages[requests, positions // page_size] * page_size + positions % page_size


class TritonKernel:
    def __getitem__(self, grid):
        """The grid has one program more than there are requests."""
        return lambda tokens, most, starts, *others, **_: on_host(assign_slots, _nothing)(
            tokens, most, starts[: grid[0]], *others
        )


vllm_ascend.worker.block_table._compute_slot_mapping_kernel = TritonKernel()
torch_npu.npu_kv_rmsnorm_rope_cache = cache_latent
# These are in ATB, a library beside CANN.
vllm_ascend.worker.worker._register_atb_extensions = _nothing
torch_npu._npu_rotary_embedding = on_host(rotate_in_place, _nothing)
torch_npu._npu_reshape_and_cache = on_host(cache_keys_and_values, _nothing)
torch_npu._npu_matmul_add_fp32 = _nothing


# Collectives go over gloo in place of HCCL.


def _over_gloo(make_group, *arguments, backend=None, pg_options=None, **options):
    return make_group(*arguments, backend="gloo", **options)


def _on_either(collective, tensor, *arguments, **options):
    return (collective if tensor.is_cpu else on_host(collective, _nothing))(tensor, *arguments, **options)


def _backend(group, device, gloos=distributed.ProcessGroup._get_backend):
    return gloos(group, device) if device.type == "cpu" else SimpleNamespace(get_hccl_comm_name=lambda *_, **__: "")


for _name in "init_process_group", "new_group":
    setattr(distributed, _name, partial(_over_gloo, getattr(distributed, _name)))
for _name in "all_reduce", "all_gather_into_tensor":
    setattr(distributed, _name, partial(_on_either, getattr(distributed, _name)))
distributed.ProcessGroup._get_backend = _backend
