"""`ascmm.warm_up`: all that a launch needs and a graph capture does not allow, done before the capture."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ascmm.dispatch.calls import Reading
from ascmm.dispatch.first_use import LIMIT
from ascmm.dispatch.routing import FIRST_CALL_IN_CAPTURE, route_for
from ascmm.errors import InputError
from ascmm.lookup.active import TableLike, find
from ascmm.lookup.rules import NOT_CHECKED
from ascmm.lookup.table import Table
from ascmm.problems import Problem
from ascmm.runtime.operands import layout_of
from ascmm.runtime.tensors import DTYPE_NAMES, SCALE_DTYPES
from ascmm.shapes.values import Sizes, parse_sizes

Device = torch.device | str | None


def warm_up(table: TableLike = None, *, m: Sizes = (), device: Device = None, model: nn.Module | None = None) -> int:
    """Compile, upload and check what the table's shapes need on an NPU, and each of its layers at these `m`.

    `m` may name `decode` and `prefill`. `device` defaults to the current NPU, if any. A check needs a weight: one of
    `model` if that has one, and else one that is made for it. Returns how many shapes will run one of our kernels in a
    captured graph.
    """
    if not (found := find(table)):
        return 0
    winners = [each for each in found.winners if each.target.cores == found.cores]
    tuned, sizes = [each.problem for each in winners if isinstance(each.problem, Problem)], parse_sizes(m, "m")
    return len(warm(found, {*tuned, *(replace(problem, m=size) for problem in tuned for size in sizes)}, device, model))


def warm(table: Table, problems: set[Problem], device: Device, model: nn.Module | None) -> set[Problem]:
    """`warm_up` for these problems. Returns those that will run one of our kernels in a graph."""
    place = torch.empty(0, device=device or ("npu" if hasattr(torch, "npu") else "cpu")).device
    matrices = [each.data for each in (model.parameters() if model else ()) if each.dim() > 1 and each.device == place]
    weights = {
        (view.shape, DTYPE_NAMES.get(view.dtype), layout_of(view)): view
        for each in matrices
        for view in (each, each.mT)
    }

    def is_served(problem: Problem) -> bool:
        weight = weights.get((torch.Size(problem.weight_shape), problem.weight_dtype, problem.layout))
        return all(_passes(table, place, weight, Reading(problem, {}, form)) for form in _forms(problem))

    return set(filter(is_served, sorted(problems)))


def _forms(problem: Problem) -> list[dict[str, float]]:
    """The arguments that its calls may have, as `reading_of` gives them."""
    counts = [{"cumulative": 1}] * (problem.groups > 1)
    scales = [{"scale_type": index} for index in range(1, len(SCALE_DTYPES)) if problem.scaled_by_vectors]
    limits = [{"limit": LIMIT}] * problem.scheme.epilogue.has_limit
    return [{**a, **b, **c} for a in [{}, *counts] for b in [{}, *scales] for c in [{}, *limits]]


def _passes(table: Table, device: torch.device, weight: Tensor | None, reading: Reading) -> bool:
    route = route_for(table, device, lambda: weight, reading)
    if route.reason == FIRST_CALL_IN_CAPTURE:
        raise InputError("a kernel cannot be uploaded or checked during a graph capture; call warm_up before it")
    if route.reason == NOT_CHECKED and weight is not None:  # the model's weights have not been loaded yet
        return _passes(table, device, None, reading)
    return route.run is not None
