"""One rank of an engine that serves a model, and the record of a matmul that it runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

from ascmm.errors import InputError
from ascmm.shapes.models.families import Model
from ascmm.shapes.models.quantisation import FLOAT, Quantisation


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
