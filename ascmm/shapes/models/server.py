"""One rank of an engine that serves a model: the tokens of its steps, the rows of its calls, and what it fuses.

For vLLM, these are the ways of vllm-ascend 0.23 with its default settings, on a 910B.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

from ascmm.arithmetic import ceil_div, round_up
from ascmm.errors import InputError
from ascmm.shapes.models.families import Model
from ascmm.shapes.models.quantisation import DYNAMIC, FLOAT, STATIC, Quantisation
from ascmm.shapes.values import M_SETS

MOST_REQUESTS = 256  # vLLM's max_num_seqs
MOST_TOKENS = 2048  # max_num_batched_tokens, under `vllm serve`
MOST_GRAPH_TOKENS = 512
MOST_FUSED_ATTENTION_TOKENS = 1024
FUSED = "the server runs it inside an operator of its own"


class Linear(NamedTuple):
    """One call in a forward pass."""

    name: str
    n: int
    k: int
    modules: tuple[str, ...] = ()  # a checkpoint's names for its weight; none if it is never quantised
    bias: bool = False
    dtype: str = ""  # if it is not the model's
    scheme: Quantisation = FLOAT
    layout: str = ""  # if the engine fixes it
    packable: bool = False  # the server can store it as kn_nz instead
    groups: int = 1
    batch: int = 1
    rows_per_token: Fraction = Fraction(1)
    routed: bool = False  # its rows are the tokens' choices of experts
    clamped: bool = False  # its activation has a limit, which the server's fused SwiGLU lacks
    fused_up_to: float = 0  # in steps of up to so many tokens, it runs inside an operator that we cannot serve
    phase: Literal["both", "decode", "prefill"] = "both"  # the steps that run it
    splits_k: bool = False  # the ranks' outputs are added up, so one rank alone adds the bias


@dataclass(frozen=True, slots=True)
class Rank:
    model: Model
    engine: str
    tp: int
    ep: int
    speculative: int  # draft tokens a step

    @property
    def hidden(self) -> int:
        return self.model.size("hidden_size", "n_embd")

    @property
    def is_vllm(self) -> bool:
        return self.engine == "vllm"

    @property
    def request_tokens(self) -> int:
        """Of one request, in a decode step."""
        return 1 + self.speculative

    def split(self, total: int, what: str) -> int:
        if total % self.tp:
            raise InputError(f"tp {self.tp} does not divide the model's {total} {what}")
        return total // self.tp

    def fuse(self, name: str, module: str, *parts: Linear) -> Iterator[Linear]:
        """Projections of one input. vLLM runs them as one, and so does a family that stores them as `module`."""
        whole = parts[0]._replace(name=name, n=sum(part.n for part in parts))
        if name in self.model.family.fused:
            yield whole._replace(modules=(module,))
        elif self.is_vllm:
            yield whole._replace(modules=tuple(module for part in parts for module in part.modules))
        else:
            yield from parts

    def step_sizes(self, named: Sequence[int]) -> Sequence[int]:
        """The tokens of each step to list: those that the user named, or else those that the server can reach."""
        decode, prefill = M_SETS["decode"], M_SETS["prefill"]
        sizes = named or [*decode, *(m for m in prefill if m <= MOST_TOKENS or not self.is_vllm)]
        if not self.speculative or not set(decode) <= set(sizes):
            return sizes
        # vLLM rounds its graphs up to whole requests. The largest step may have no graph.
        graphs = (round_up(m, self.request_tokens) for m in (*decode, *range(256, MOST_GRAPH_TOKENS + 1, 16)))
        largest = min(MOST_REQUESTS, MOST_TOKENS // self.request_tokens) * self.request_tokens
        return sorted({m for m in graphs if m <= MOST_GRAPH_TOKENS} | {largest} | (set(sizes) - set(decode)))

    def phase(self, tokens: int) -> str:
        requests, rest = divmod(tokens, self.request_tokens)
        return "decode" if tokens <= MOST_REQUESTS or (requests <= MOST_REQUESTS and not rest) else "prefill"

    def rows(self, linear: Linear, tokens: int) -> tuple[int, float]:
        """The M of this call, and the share of those rows that hold a token. The others are padding."""
        per_token = linear.rows_per_token
        if not linear.routed or self.ep == 1:
            return math.ceil(tokens * per_token), 1.0
        # ep / tp copies of the model share the experts. Each brings its own tokens; a rank owns 1/ep of the choices.
        live = tokens * per_token / min(self.tp, self.ep)
        if not self.is_vllm:
            return math.ceil(live), 1.0
        if self.ep >= 16 and linear.groups <= 24 and self.phase(tokens) == "decode" and tokens <= MOST_GRAPH_TOKENS:
            # MC2 dispatch: there is room for every rank to send all that it can.
            passed = ceil_div(tokens, self.tp) * self.ep * min(linear.groups, int(per_token))
        else:  # all-gather: every rank gets a row for every choice
            passed = math.ceil(live * self.ep)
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
