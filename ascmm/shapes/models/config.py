"""Reads a Hugging Face config.json: the matmuls of one rank, at each M."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ascmm.arithmetic import ceil_div
from ascmm.dtypes import DTYPES, parse_dtype
from ascmm.errors import InputError
from ascmm.records import Origin, Problem, Shape
from ascmm.schemes import find_scheme
from ascmm.shapes.coverage import Coverage, Portion
from ascmm.shapes.models.families import Model, find_model
from ascmm.shapes.models.layers import Linear, Rank, linears
from ascmm.shapes.models.quantisation import FLOAT, Quantisation, QuantisationOf, find_quantisation
from ascmm.shapes.text_file import TextFile, located
from ascmm.shapes.values import M_SETS, MAX_DIMENSION, Defaults, digest

log = logging.getLogger(__name__)

MOST_DECODE_TOKENS = max(M_SETS["decode"])  # a larger M is taken for a prefill
_CONFIG_KEY = re.compile(r"""["'](model_type|architectures|hidden_size|_class_name)["']\s*:""")

Calls = Counter[tuple[Linear, Quantisation]]  # in a forward pass


def read(file: TextFile, defaults: Defaults) -> Iterator[Shape] | None:
    if not (file.head.lstrip().startswith(("{", "//", "/*", "```")) and _CONFIG_KEY.search(file.head)):
        return None
    config, engine = file.json(), defaults["engine"]
    with located(file.path):
        model = find_model(config)
        dtype = _choose_dtype(file, model, defaults)
        scheme_of = find_quantisation(model, file.path.parent, engine)
        ep = defaults["ep"] if model.experts else 1
        ranks = {tp: _count_calls(Rank(model, engine, tp, ep), scheme_of) for tp in defaults["tp"]}
    if "vision_config" in config:
        log.warning("%s: only the language model is listed; ascmm.record finds the rest", file.path)
    _warn_of_schemes(file, next(iter(ranks.values())), dtype)

    sizes = defaults["m"] or M_SETS["decode"] + M_SETS["prefill"]
    step_tokens = max((m for m in sizes if m <= MOST_DECODE_TOKENS), default=min(sizes))
    for tp, calls in ranks.items():
        work = [
            _work(linear, scheme, problem, count)
            for (linear, scheme), count in calls.items()
            if (problem := _problem(linear, scheme, step_tokens, dtype, defaults))
        ]
        file.coverage.append(Coverage(f"{file.path}, tp {tp}", f"the weight bytes of a {step_tokens}-token step", work))
    workloads = {tp: _workload(calls, tp, ep, dtype, defaults) for tp, calls in ranks.items()}
    return (
        Shape(problem, f"tp{tp}.{linear.name}", count, Origin("", workloads[tp], m))
        for tp, calls in ranks.items()
        for (linear, scheme), count in calls.items()
        for m in sizes
        if (problem := _problem(linear, scheme, m, dtype, defaults))
    )


def _workload(calls: Calls, tp: int, ep: int, dtype: str, defaults: Defaults) -> str:
    """How the model is served, and a digest of its matmuls that is the same whichever M are listed."""
    engine = defaults["engine"]
    words = {f"tp {tp}": True, f"ep {ep}": ep > 1, engine: engine != "vllm", dtype: "served_dtype" in defaults}
    words |= {f"a stand-in for {scheme.name}": True for _, scheme in calls if not scheme.exact}
    steps = (1, MOST_DECODE_TOKENS + 1)
    matmuls = (
        (call[0].name, _problem(*call, m, dtype, defaults), count) for call, count in calls.items() for m in steps
    )
    return f"{', '.join(word for word in words if words[word])}#{digest(matmuls)}"


def _choose_dtype(file: TextFile, model: Model, defaults: Defaults) -> str:
    if "served_dtype" in defaults:
        return defaults["served_dtype"]
    if (named := model.get("dtype", "torch_dtype")) in (None, "auto"):
        if "dtype" not in defaults:
            log.warning("%s: the config names no dtype, so it is listed as fp16; --dtype gives another", file.path)
        return defaults["dtype"]
    dtype = parse_dtype(str(named))
    if dtype == "fp32" and defaults["engine"] == "vllm":
        log.warning(
            "%s: listed as fp32, which vLLM lowers to 16 bits unless told; a `models` entry takes a dtype", file.path
        )
    return dtype


def _count_calls(rank: Rank, scheme_of: QuantisationOf) -> Calls:
    calls: Calls = Counter()
    for index, linear in linears(rank):
        if max(linear.n, linear.k) > MAX_DIMENSION:
            raise InputError(f"{linear.name} is {linear.n}x{linear.k}, over the limit of {MAX_DIMENSION:,}")
        scheme, *others = dict.fromkeys(scheme_of(index, module) for module in linear.modules) or [FLOAT]
        if others:
            scheme = Quantisation(f"a mix of {scheme.name} and {others[0].name}, which vLLM cannot fuse")
        calls[linear._replace(bias=linear.bias or scheme.offset_bias), scheme] += 1

    # Where only rank 0 adds the bias, a server runs two problems. They share one rank's calls, as the ranks do.
    for (linear, scheme), count in list(calls.items()):
        if linear.bias and linear.splits_k and rank.tp > 1 and rank.is_vllm:
            calls[linear, scheme] = on_rank_0 = ceil_div(count, rank.tp)
            calls[linear._replace(bias=False), scheme] += max(count - on_rank_0, 1)
    return calls


def _warn_of_schemes(file: TextFile, calls: Calls, dtype: str) -> None:
    doubtful: dict[Quantisation, dict[str, None]] = {}
    for linear, scheme in calls:
        if scheme.assumed or not scheme.exact:
            doubtful.setdefault(scheme, {})[linear.name] = None
    for scheme, names in doubtful.items():
        listed = f"int8 x {scheme.weight_dtype} with a scale per column" if scheme.weight_dtype else dtype
        log.warning("%s: listed as %s, but quantised with %s: %s", file.path, listed, scheme.name, ", ".join(names))


def _problem(linear: Linear, scheme: Quantisation, tokens: int, dtype: str, defaults: Defaults) -> Problem | None:
    """None if a step of so many tokens does not make this call."""
    if linear.phase == ("prefill" if tokens <= MOST_DECODE_TOKENS else "decode"):
        return None
    stored: dict[str, Any] = {"dtype": linear.dtype or dtype}
    if scheme.weight_dtype:
        out_dtype = dtype if find_scheme("int8", scheme.weight_dtype, dtype).name else ""
        stored = {"dtype": "int8", "weight_dtype": scheme.weight_dtype, "out_dtype": out_dtype}
    return Problem(
        *(math.ceil(tokens * linear.rows_per_token), linear.n, linear.k),
        bias=linear.bias,
        layout=_layout(linear, scheme, defaults),
        token_scale=scheme.token_scale,
        groups=linear.groups,
        batch=linear.batch,
        **stored,
    )


def _layout(linear: Linear, scheme: Quantisation, defaults: Defaults) -> str:
    """vllm-ascend packs quantised weights. Under its `weight_nz_mode` 2, which `nz` stands for, 16-bit ones too."""
    if defaults["engine"] == "vllm":
        if scheme.weight_dtype or (linear.packable and defaults["layout"] == "nz"):
            return "kn_nz"
        if linear.dtype == "fp32" or linear.n == 1:
            return "nk"
    return linear.layout or defaults["layout"]


def _work(linear: Linear, scheme: Quantisation, problem: Problem, count: int) -> Portion:
    """A step reads only the experts that get a row."""
    weights = count * problem.batch * min(problem.groups, problem.m) * problem.n * problem.k
    bits = scheme.bits or DTYPES.get(problem.weight_dtype, DTYPES["fp16"]).bits
    why_not = "" if scheme.exact else f"quantised with {scheme.name}"
    return Portion(linear.name, weights * bits / 8, problem, why_not)
