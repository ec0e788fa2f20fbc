"""`ascmm.patch`: a model's linear layers dispatch through a table."""

import inspect
import logging
from collections import Counter
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ascmm.dispatch.blocks import is_aliased
from ascmm.dispatch.forwards import FUSED_MATMULS, Conv1DForward, RedirectedForward, TunedForward
from ascmm.dispatch.packing import PackedWeight, fills_its_memory, pack, replace_in_place
from ascmm.dispatch.routing import why_withheld
from ascmm.errors import InputError
from ascmm.lookup.active import TableLike, find
from ascmm.lookup.table import Table
from ascmm.records import Problem
from ascmm.runtime.tensors import MATMUL_DTYPES

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

LINEAR_FUNCTIONS = {"linear", "addmm", "multi_head_attention_forward"}


@torch.inference_mode(False)  # or the new weights could never be updated outside that mode
def patch(model: Model, table: TableLike = None) -> Model:
    """Route the model's linear layers through `ascmm.linear`, in place. `unpatch` undoes it.

    Patch after moving the model to its device and dtype. A weight is packed, with no second copy, where the
    table's `nz` results for it are its best.
    """
    found = find(table)
    unpatch(model)
    forwards = [kind(layer, table) for layer in model.modules() if (kind := _forward_for(layer))]
    for forward in forwards:
        forward.replaced = vars(forward.layer).get("forward")
        forward.hook = forward.layer.register_state_dict_post_hook(_save_plain)
        forward.attach()
    if found:
        for layer in _sole_readers(model, [each.layer for each in forwards if type(each) is TunedForward]):
            if _is_better_packed(layer, found):
                _try_packing(layer.weight)
    if not forwards:
        log.warning("%s has no nn.Linear layer to patch.", type(model).__name__)
    return model


@torch.inference_mode(False)
def unpatch(model: Model) -> Model:
    """Give the layers their own `forward` and plain weights again."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a torch.nn.Module, not {type(model).__name__}")
    for layer in model.modules():
        if isinstance(forward := vars(layer).get("forward"), TunedForward):
            packed = [each for each in layer.parameters() if isinstance(each, PackedWeight)]
            replaced = [_try_replacing(weight, weight.lend()) for weight in packed]
            if all(replaced) and forward.hook:
                forward.hook.remove()
            forward.detach()
    return model


def _forward_for(layer: nn.Module) -> type[TunedForward] | None:
    if isinstance(layer, torch.jit.ScriptModule):
        return None
    forward = type(layer).forward
    if "forward" not in vars(layer):
        if forward is nn.Linear.forward:
            return TunedForward
        if getattr(forward, "__qualname__", "") == "Conv1D.forward" and forward.__module__.startswith("transformers."):
            return Conv1DForward
    return RedirectedForward if _may_call_linear(layer) else None


def _may_call_linear(layer: nn.Module) -> bool:
    """Redirecting slows each op of a `forward`, so it is kept to the layers that show a sign of needing it."""
    if isinstance(layer, (nn.Linear, *FUSED_MATMULS)) or type(layer).__name__.endswith("Experts"):
        return True
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    if code and any(name in LINEAR_FUNCTIONS and not hasattr(layer, name) for name in code.co_names):
        return True
    is_custom_leaf = not type(layer).__module__.startswith("torch.") and not any(True for _ in layer.children())
    return is_custom_leaf and any(not nn.parameter.is_lazy(each) and each.dim() == 2 for each in layer.parameters())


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
    if weight.dtype not in MATMUL_DTYPES or isinstance(weight, PackedWeight):
        return False
    problem = Problem(1, len(weight), weight.shape[1], MATMUL_DTYPES[weight.dtype], bias=layer.bias is not None)
    plain, packed = (table.catalogue.tuned(replace(problem, layout=each), table.target) for each in ("nk", "nz"))
    choices = [table.choose(winner.problem) for winner in packed.values()]
    if not choices or any(why_withheld(table, choice, weight.device, packed=True) for choice in choices):
        return False
    return sum(packed[m].latency_us - plain[m].latency_us for m in packed.keys() & plain.keys()) <= 0


def _try_packing(weight: Tensor) -> None:
    if holder := _other_holder(weight):
        log.warning("A weight of %s keeps its layout, since it is in use by %s.", list(weight.shape), holder)
    else:
        _try_replacing(weight, pack(weight))


def _other_holder(weight: Tensor) -> str | None:
    """What would lose its hold on the weight if that moved to new memory."""
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return "a gradient hook"
    if weight._use_count() > 1:  # type: ignore[attr-defined]
        return "a view, or an output made outside torch.no_grad()"
    if is_aliased(weight) or not fills_its_memory(weight.data):
        return "another tensor, such as one of a state_dict"
    if weight.is_cpu and (weight.is_shared() or not weight.untyped_storage().resizable()):
        return "an array, a file or another process"
    return None


def _try_replacing(weight: Tensor, value: Tensor) -> bool:
    try:
        replace_in_place(weight, value)
    except InputError as error:
        log.warning("%s.", error)
        return False
    return True


def _save_plain(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A checkpoint holds plain tensors, so that it loads without ascmm. Pruning and the like rename the weight."""
    for name, _ in layer.named_parameters(remove_duplicate=False):
        weight = state.get(prefix + name)
        if isinstance(weight, PackedWeight) and not isinstance(weight, nn.Parameter):  # as with keep_vars
            state[prefix + name] = weight.lend()
