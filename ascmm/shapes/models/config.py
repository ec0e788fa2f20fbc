"""Reads a Hugging Face config.json: the matmuls of one rank, at each M."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ascmm.arithmetic import ceil_div
from ascmm.dtypes import DTYPES, parse_dtype
from ascmm.errors import InputError
from ascmm.problems import Origin, Problem, Shape
from ascmm.schemes import find_scheme
from ascmm.shapes.coverage import Coverage, Portion
from ascmm.shapes.entries import Defaults, Sweep, digest
from ascmm.shapes.models.families import Model, find_model
from ascmm.shapes.models.layers import linears
from ascmm.shapes.models.quantisation import FLOAT, Quantisation, QuantisationOf, find_quantisation
from ascmm.shapes.models.server import FUSED, MOST_REQUESTS, Linear, Rank, as_served
from ascmm.shapes.text_file import TextFile
from ascmm.shapes.values import MAX_DIMENSION

log = logging.getLogger(__name__)

MAX_DRAFT_TOKENS = 15  # vllm-ascend's attention decodes at most 16 tokens of a request
_CONFIG_KEY = re.compile(r"""["'](model_type|architectures|hidden_size|_class_name)["']\s*:""")


@dataclass(frozen=True)
class ForwardPass:
    """The calls that one rank makes."""

    rank: Rank
    calls: Counter[Linear]
    dtype: str
    layout: str

    def problem(self, linear: Linear, m: int) -> Problem:
        scheme, out_dtype = linear.scheme, linear.scheme.out_dtype or self.dtype
        dtype = scheme.x_dtype or linear.dtype or self.dtype
        if not scheme.weight_dtype or not find_scheme(dtype, scheme.weight_dtype, out_dtype).name:
            out_dtype = ""  # the default for these operands
        return Problem(
            *(m, linear.n, linear.k, dtype, out_dtype, linear.bias, self._layout(linear)),
            weight_dtype=scheme.weight_dtype,
            token_scale=scheme.token_scale,
            epilogue=scheme.epilogue,
            groups=linear.groups,
            batch=linear.batch,
        )

    def shape(self, linear: Linear, workload: str, tokens: int) -> Shape:
        name, (m, live_share) = f"tp{self.rank.tp}.{linear.name}", self.rank.rows(linear, tokens)
        return Shape(self.problem(linear, m), name, self.calls[linear], Origin("", workload, tokens), live_share)

    def sweeps(self, workload: str, sizes: Sequence[int]) -> Iterator[Sweep]:
        for linear in self.calls:
            made = [m for m in sizes if linear.phase in ("both", self.rank.phase(m))]
            shape = partial(self.shape, linear, workload)
            yield Sweep([m for m in made if m > linear.fused_up_to], shape, linear.scheme.why_stand_in)
            yield Sweep([m for m in made if m <= linear.fused_up_to], shape, FUSED)

    def weight_bytes(self, tokens: int) -> Iterator[Portion]:
        """Of one step, which reads only the experts that get a row."""
        for linear in (each for each in self.calls if each.phase in ("both", self.rank.phase(tokens))):
            m, live_share = self.rank.rows(linear, tokens)
            problem, matrices = self.problem(linear, m), min(linear.groups, math.ceil(round(m * live_share, 6)))
            bits = linear.scheme.bits or DTYPES.get(problem.weight_dtype, DTYPES["fp16"]).bits
            amount = self.calls[linear] * linear.batch * matrices * linear.n * linear.k * bits / 8
            why_not = linear.scheme.why_stand_in or (FUSED if tokens <= linear.fused_up_to else "")
            yield Portion(linear.name, amount, problem, why_not)

    def _layout(self, linear: Linear) -> str:
        """vllm-ascend packs quantised weights. Our layout `nz` means its `weight_nz_mode` 2, which packs all."""
        if self.rank.is_vllm:
            if linear.scheme.weight_dtype or (linear.packable and self.layout == "nz"):
                return "kn_nz"
            if linear.dtype == "fp32" or linear.n == 1:
                return "nk"
        return linear.layout or self.layout


def read(file: TextFile, defaults: Defaults) -> list[Sweep] | None:
    if not (file.head.lstrip().startswith(("{", "//", "/*")) and _CONFIG_KEY.search(file.head)):
        return None
    config, engine = file.json(), defaults["engine"]
    with file.at():
        model = find_model(config)
        dtype = _choose_dtype(file.path, model, defaults)
        scheme_of = find_quantisation(model, file.path.parent, engine)
        ep = defaults["ep"] if model.experts else 1
        speculative = defaults["speculative"] if engine == "vllm" else 0
        if speculative > MAX_DRAFT_TOKENS:
            raise InputError(f"speculative is {speculative}, over the limit of {MAX_DRAFT_TOKENS}")
        ranks = [Rank(model, engine, tp, ep, speculative) for tp in defaults["tp"]]
        passes = [ForwardPass(rank, _count_calls(rank, scheme_of), dtype, defaults["layout"]) for rank in ranks]
    if "vision_config" in config:
        log.warning("%s: only the language model is listed; a miss log finds the rest", file.path)
    if speculative and model.get("num_nextn_predict_layers") and model.flag("mtp_differs"):
        log.warning("%s: the layers for multi-token prediction are not listed; a miss log finds them", file.path)
    _warn_of_schemes(file.path, passes[0])

    sweeps: list[Sweep] = []
    for each in passes:
        sizes = each.rank.step_sizes(defaults["m"])
        tokens = max((m for m in sizes if m <= MOST_REQUESTS), default=min(sizes))
        measure = f"the weight bytes of a {tokens}-token step"
        file.coverage.append(Coverage(str(file.path), measure, list(each.weight_bytes(tokens)), f", tp {each.rank.tp}"))
        sweeps += each.sweeps(_workload(each, "served_dtype" in defaults), sizes)
    return sweeps


def _workload(forward: ForwardPass, names_dtype: bool) -> str:
    """How the model is served, and a digest of its matmuls that is the same whichever M are listed."""
    rank = forward.rank
    words = {f"tp {rank.tp}": True, f"ep {rank.ep}": rank.ep > 1, rank.engine: not rank.is_vllm}
    words |= {f"speculative {rank.speculative}": rank.speculative > 0, forward.dtype: names_dtype}
    words |= {f"a stand-in for {call.scheme.name}": True for call in forward.calls if not call.scheme.exact}
    shapes = ((each.name, forward.shape(each, "", m)) for each in forward.calls for m in (1, MOST_REQUESTS + 1))
    matmuls = ((name, shape.problem, shape.count) for name, shape in shapes)
    return f"{', '.join(word for word in words if words[word])}#{digest(matmuls)}"


def _choose_dtype(path: Path, model: Model, defaults: Defaults) -> str:
    if "served_dtype" in defaults:
        return defaults["served_dtype"]
    named, is_vllm = model.get("dtype", "torch_dtype"), defaults["engine"] == "vllm"
    dtype = None if named in (None, "auto") else parse_dtype(str(named))
    if dtype and not (dtype == "fp32" and is_vllm):  # vLLM lowers fp32 to 16 bits, unless it is told not to
        return dtype
    if "dtype" in defaults:
        return defaults["dtype"]
    pools = model.flag("encoder") or model.task == "Model" or model.task.endswith("Classification")
    stored = dtype or _dtype_of_weights(path.parent)
    chosen = stored if stored in ("fp16", "bf16") else "bf16" if is_vllm and not pools else "fp16"
    log.warning("%s: the config names no 16-bit dtype, so it is listed as %s; --dtype gives another", path, chosen)
    return chosen


def _dtype_of_weights(folder: Path) -> str | None:
    """Where a config names no dtype, vLLM goes by the weights. A safetensors file starts with their list."""
    for path in sorted(folder.glob("*.safetensors"))[:1]:
        with suppress(OSError), path.open("rb") as stream:  # it may be a link to weights that were never downloaded
            found = set(re.findall(rb'"dtype": ?"(B?F16|F32)"', stream.read(2**20)))
            return parse_dtype(found.pop().decode()) if len(found) == 1 else None
    return None


def _count_calls(rank: Rank, scheme_of: QuantisationOf) -> Counter[Linear]:
    calls = Counter[Linear]()
    for index, linear in linears(rank):
        if max(linear.n, linear.k) > MAX_DIMENSION:
            raise InputError(f"{linear.name} is {linear.n}x{linear.k}, over the limit of {MAX_DIMENSION:,}")
        scheme, *others = dict.fromkeys(scheme_of(index, module) for module in linear.modules) or [FLOAT]
        if others:
            scheme = Quantisation(f"a mix of {scheme.name} and {others[0].name}, which vLLM cannot fuse")
        linear = linear._replace(scheme=scheme, bias=linear.bias or scheme.offset_bias)
        calls[as_served(rank, linear, partial(scheme_of, index)) if rank.is_vllm else linear] += 1

    # Where only rank 0 adds the bias, a server runs two problems. They share one rank's calls, as the ranks do.
    for linear, count in list(calls.items()):
        if linear.bias and linear.splits_k and rank.tp > 1 and rank.is_vllm:
            calls[linear] = on_rank_0 = ceil_div(count, rank.tp)
            calls[linear._replace(bias=False)] += max(count - on_rank_0, 1)
    return calls


def _warn_of_schemes(path: Path, forward: ForwardPass) -> None:
    doubtful: dict[tuple[str, str], dict[str, None]] = {}
    for linear in forward.calls:
        if (scheme := linear.scheme).assumed or not scheme.exact:
            quantised = f"{scheme.x_dtype} x {scheme.weight_dtype} with a scale per column"
            listed = quantised if scheme.weight_dtype else forward.dtype
            doubtful.setdefault((listed, scheme.name), {})[linear.name] = None
    for (listed, scheme_name), names in doubtful.items():
        log.warning("%s: listed as %s, but quantised with %s: %s", path, listed, scheme_name, ", ".join(names))
