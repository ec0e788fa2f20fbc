"""`ascmm.patch`: a model's linear layers dispatch through a table."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from ascmm.dispatch.active import TableLike, find
from ascmm.dispatch.linear import linear
from ascmm.dispatch.packing import PackedWeight, pack, replace_in_place
from ascmm.dispatch.routing import DTYPES, why_withheld
from ascmm.dispatch.table import Table
from ascmm.hardware import make_target
from ascmm.records import Problem

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)


class TunedForward:
    """Stands in for one layer's `forward`. The layer keeps its class, parameters and hooks."""

    def __init__(self, layer: nn.Linear, table: TableLike) -> None:
        self.layer, self.table = layer, table
        self.hook = layer.register_state_dict_post_hook(_save_plain)

    def __call__(self, input: Tensor) -> Tensor:
        return linear(input, self.layer.weight, self.layer.bias, self.table)


@torch.inference_mode(False)  # or the new weights could never be updated outside that mode
def patch(model: Model, table: TableLike = None) -> Model:
    """Route the model's `nn.Linear` layers through `ascmm.linear`, in place. `unpatch` undoes it.

    Patch after moving the model to its device and dtype. A weight is packed, with no second copy, where the
    table's `nz` results for it are its best. Layers with a `forward` of their own are left alone.
    """
    unpatch(model)
    found = find(table)
    layers = [layer for layer in model.modules() if _is_stock_linear(layer)]
    for layer in layers:
        layer.forward = TunedForward(layer, table)  # type: ignore[method-assign]
    if found:
        for layer in _sole_readers(model, layers):
            if _is_better_packed(layer, found):
                _try_replacing(layer.weight, pack(layer.weight))
    if not layers:
        log.warning("%s has no nn.Linear layer to patch.", type(model).__name__)
    return model


@torch.inference_mode(False)
def unpatch(model: Model) -> Model:
    """Give the layers their own `forward` and plain weights again."""
    for layer in model.modules():
        if isinstance(forward := vars(layer).get("forward"), TunedForward):
            weight = layer._parameters.get("weight")
            if not isinstance(weight, PackedWeight) or _try_replacing(weight, weight.unpack()):
                forward.hook.remove()
            del layer.forward
    return model


def _is_stock_linear(layer: nn.Module) -> TypeGuard[nn.Linear]:
    return type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)


def _sole_readers(model: nn.Module, layers: list[nn.Linear]) -> list[nn.Linear]:
    """The layers whose weight's memory no other kind of module holds, as a tied embedding does."""
    layers = [each for each in layers if type(each) is nn.Linear and type(each.weight) is nn.Parameter]
    ours = Counter(id(layer.weight) for layer in layers)
    held = [tensor for module in model.modules() for tensor in (*module.parameters(False), *module.buffers(False))]
    holders = Counter(_memory(tensor) for tensor in held)
    return [layer for layer in layers if holders[_memory(layer.weight)] == ours[id(layer.weight)]]


def _memory(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse
    return tensor.untyped_storage()._cdata if is_plain else id(tensor)


def _is_better_packed(layer: nn.Linear, table: Table) -> bool:
    """Whether the `nz` winners would all run here, and in sum are no slower than `nk` ones of the same M."""
    weight = layer.weight
    if weight.dtype not in DTYPES or isinstance(weight, PackedWeight):
        return False
    problem = Problem(1, len(weight), weight.shape[1], DTYPES[weight.dtype], bias=layer.bias is not None)
    target = make_target(table.backend, table.soc, table.cores, table.cache)
    plain, packed = (table.catalogue.tuned(replace(problem, layout=each), target) for each in ("nk", "nz"))
    choices = [table.choose(winner.problem) for winner in packed.values()]
    if not choices or any(why_withheld(table, choice, weight.device) for choice in choices):
        return False
    return sum(packed[m].latency_us - plain[m].latency_us for m in packed.keys() & plain.keys()) <= 0


def _try_replacing(weight: Tensor, value: Tensor) -> bool:
    try:
        replace_in_place(weight, value)
    except RuntimeError:
        holders = "a view, a compiled graph, or an output made outside torch.no_grad()"
        log.warning("A weight of %s keeps its layout, since it is in use by %s.", list(weight.shape), holders)
        return False
    return True


def _save_plain(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A checkpoint holds plain tensors, so that it loads without ascmm."""
    if isinstance(weight := state.get(f"{prefix}weight"), PackedWeight) and weight is not layer.weight:
        state[f"{prefix}weight"] = weight.unpack()
