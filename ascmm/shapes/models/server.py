"""What vllm-ascend 0.23 makes of a model's layers with its default settings, on a 910B.

It decides how many tokens a step has, how many rows the experts get, and which matmuls run inside fused operators.
"""

import math
from collections.abc import Callable, Sequence

from ascmm.arithmetic import ceil_div, round_up
from ascmm.shapes.models.quantisation import DYNAMIC, STATIC, Quantisation
from ascmm.shapes.models.rank import Linear, Rank
from ascmm.shapes.values import M_SETS

MOST_REQUESTS = 256  # vLLM's max_num_seqs
MOST_TOKENS = 2048  # max_num_batched_tokens, under `vllm serve`
MOST_GRAPH_TOKENS = 512
MOST_FUSED_ATTENTION_TOKENS = 1024
FUSED = "the server runs it inside an operator of its own"


def step_sizes(rank: Rank, named: Sequence[int]) -> Sequence[int]:
    """The tokens of each step to list: those that the user named, or else those that the server can reach."""
    if not rank.is_vllm:
        return named or M_SETS["decode"] + M_SETS["prefill"]
    sizes = list(named or [*M_SETS["decode"], *(m for m in M_SETS["prefill"] if m <= MOST_TOKENS)])
    if rank.speculative and set(M_SETS["decode"]) <= set(sizes):
        return sorted(_speculative_steps(rank.request_tokens) | (set(sizes) - set(M_SETS["decode"])))
    return sizes


def _speculative_steps(request_tokens: int) -> set[int]:
    """The graphs, which vLLM rounds up to whole requests, and the largest step, which may have no graph."""
    graphs = (round_up(m, request_tokens) for m in (*M_SETS["decode"], *range(256, MOST_GRAPH_TOKENS + 1, 16)))
    largest = min(MOST_REQUESTS, MOST_TOKENS // request_tokens) * request_tokens
    return {m for m in graphs if m <= MOST_GRAPH_TOKENS} | {largest}


def is_decode(rank: Rank, tokens: int) -> bool:
    """Any other step is taken for a prefill."""
    requests, rest = divmod(tokens, rank.request_tokens)
    return tokens <= MOST_REQUESTS or (requests <= MOST_REQUESTS and not rest)


def rows(rank: Rank, linear: Linear, tokens: int) -> tuple[int, float]:
    """The M of this call, and the share of those rows that hold a token. The others are padding."""
    per_token = linear.rows_per_token
    if not linear.routed or rank.ep == 1:
        return math.ceil(tokens * per_token), 1.0
    # ep / tp copies of the model share the experts. Each brings its own tokens, and a rank owns 1/ep of the choices.
    live = tokens * per_token / min(rank.tp, rank.ep)
    if not rank.is_vllm:
        return math.ceil(live), 1.0
    if rank.ep >= 16 and linear.groups <= 24 and is_decode(rank, tokens) and tokens <= MOST_GRAPH_TOKENS:
        # MC2 dispatch: there is room for every rank to send all that it can.
        passed = ceil_div(tokens, rank.tp) * rank.ep * min(linear.groups, int(per_token))
    else:  # all-gather: every rank gets a row for every choice
        passed = math.ceil(live * rank.ep)
    return passed, min(float(live / passed), 1.0)


def as_served(rank: Rank, linear: Linear, scheme_of: Callable[[str], Quantisation]) -> Linear:
    """The cases in which the server does not simply call the layer. `scheme_of` tells of the layer's other modules."""
    scheme = linear.scheme
    if linear.name == "expert_gate_up" and scheme.weight_dtype and not linear.clamped:
        return linear._replace(bias=False, scheme=scheme._replace(epilogue="swiglu_quant", out_dtype="int8"))

    if linear.name in ("shared_gate_up", "shared_down") and all(
        scheme_of(f"mlp.{module}_proj").weight_dtype
        for module in ("experts.0.down", "shared_experts.gate", "shared_experts.down")
    ):
        # x is always quantised per token. The first matmul leaves its scales to the operator that follows it.
        unscaled = DYNAMIC._replace(token_scale=False, out_dtype="int32")
        called = unscaled if linear.name == "shared_gate_up" else DYNAMIC
        return linear._replace(bias=False, scheme=called._replace(name=scheme.name, assumed=scheme.assumed))

    if rank.model.get("index_n_heads") and rank.model.get("kv_lora_rank"):  # sparse attention
        prologue = linear.name in ("qkv_a", "q_b", "absorbed_k") and scheme_of("self_attn.q_a_proj") is STATIC
        if prologue or linear.name == "absorbed_v":
            return linear._replace(fused_up_to=MOST_FUSED_ATTENTION_TOKENS)
    return linear
