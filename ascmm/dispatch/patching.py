"""`ascmm.patch`: a model's linear layers dispatch through a table. Their weights are left as they are."""

import inspect
import logging
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ascmm.dispatch.calls import LINEAR
from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.ops import (
    Redirecting,
    grouped_linear,
    is_redirected,
    is_watched,
    linear,
    needs_gradient,
    try_kernel,
)
from ascmm.dispatch.recording import OUR_OPS, Call, as_our_call, attention_problems
from ascmm.errors import InputError
from ascmm.lookup.active import TableLike, find

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

LINEAR_FUNCTIONS = {"linear", "addmm", "multi_head_attention_forward"}
FUSED_MATMULS = {nn.MultiheadAttention: 2, nn.TransformerEncoderLayer: 4}  # in torch's one op for the whole layer


def patch(model: Model, table: TableLike = None) -> Model:
    """Route the model's linear layers through `ascmm.linear`, in place. `unpatch` undoes it."""
    find(table)  # a bad one is reported now
    unpatch(model)
    forwards = [kind(layer, table) for layer in model.modules() if (kind := _forward_for(layer))]
    for forward in forwards:
        forward.replaced = vars(forward.layer).get("forward")
        forward.attach()
    if not forwards:
        log.warning("%s has no nn.Linear layer to patch.", type(model).__name__)
    return model


def unpatch(model: Model) -> Model:
    """Give the layers their own `forward` again."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a torch.nn.Module, not {type(model).__name__}")
    for layer in model.modules():
        if isinstance(forward := vars(layer).get("forward"), TunedForward):
            forward.detach()
    return model


def _forward_for(layer: nn.Module) -> "type[TunedForward] | None":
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


class TunedForward:
    """Stands in for the `forward` of an `nn.Linear`. The layer keeps its class, parameters and hooks."""

    replaced: Callable[..., Any] | None = None  # a `forward` that was set on the layer itself

    def __init__(self, layer: Any, table: TableLike) -> None:
        self.layer, self.table = layer, table

    def __call__(self, input: Tensor) -> Tensor:
        return linear(input, self.layer.weight, self.layer.bias, self.table)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` asks the outermost `forward` for it."""
        return type(self).__call__.__code__

    def attach(self) -> None:
        vars(self.layer).update(self._attributes())

    def detach(self) -> None:
        for name in self._attributes():
            vars(self.layer).pop(name, None)
        if self.replaced:
            self.layer.forward = self.replaced

    def _attributes(self) -> dict[str, Any]:
        """A shallow copy of the layer would share this object. So both ways to make one give the copy its own."""
        return {"forward": self, "__reduce_ex__": self.reduce_layer, "_replicate_for_data_parallel": self.replicate}

    def reduce_layer(self, protocol: int) -> tuple[Any, ...]:
        """For `copy` and `pickle`. The state holds only what `_blank_layer` does not set."""
        own = self._attributes()
        state = {name: each for name, each in self.layer.__getstate__().items() if name not in own or each != own[name]}
        if self.replaced and "forward" not in state:  # it is bound to the layer, so it cannot be passed ahead of it
            return object.__new__, (type(self.layer),), self.layer.__getstate__()
        return _blank_layer, (type(self.layer), type(self), self.table), state

    def replicate(self) -> nn.Module:
        replica = type(self.layer)._replicate_for_data_parallel(self.layer)
        twin = type(self)(replica, self.table)
        twin.replaced = self.replaced
        twin.attach()
        return replica


def _blank_layer(layer_type: type[nn.Module], kind: type[TunedForward], table: TableLike) -> nn.Module:
    forward = kind(layer_type.__new__(layer_type), table)
    forward.attach()
    return forward.layer


class Conv1DForward(TunedForward):
    """For GPT-2's `Conv1D`, which is a linear layer with a [K, N] weight."""

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.layer.weight.t(), self.layer.bias, self.table)


class RedirectedForward(TunedForward):
    """Runs the layer's own `forward`, and serves or counts the linear calls that it makes."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Under this name, `inspect.signature` finds it too."""
        return self.replaced or MethodType(type(self.layer).forward, self.layer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_redirected():
            return self._run(*args, **kwargs)
        fused = sum(count for kind, count in FUSED_MATMULS.items() if isinstance(self.layer, kind))
        if fused and any(isinstance(each, Tensor) and each.is_nested for each in (*args, *kwargs.values())):
            count_fallback("attention", fused)  # only the fused op takes nested tensors, and a mode turns it off
            return self._run(*args, **kwargs)
        with (redirect := _Redirect(self.table)):
            result = self._run(*args, **kwargs)
        if isinstance(self.layer, nn.Linear) and not redirect.saw_linear:
            count_fallback("own forward")
        return result

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced:
            return self.replaced(*args, **kwargs)
        return type(self.layer).forward(self.layer, *args, **kwargs)  # torch.compile cannot trace `__wrapped__`


class _Redirect(Redirecting):
    """Sees the calls that `ascmm.record` sees."""

    def __init__(self, table: TableLike) -> None:
        self.table, self.saw_linear = table, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "overloadpacket", func) in OUR_OPS:
            self.saw_linear = True
        elif "out" not in kwargs and (y := self._serve(as_our_call(func, args, kwargs))) is not None:
            return y
        result = func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            for _ in attention_problems(result[0], *args, **kwargs):
                count_fallback("attention")
        return result

    def _serve(self, call: Call | None) -> Tensor | None:
        if not call:
            return None
        tensors, options = call
        if options is LINEAR:
            self.saw_linear = True
            return linear(tensors["x"], tensors["weight"], tensors.get("bias"), self.table)
        if needs_gradient(*tensors.values()):  # our experts have none
            count_fallback("own forward")
            return None
        if is_watched(tensors):
            return grouped_linear(tensors["x"], tensors["weight"], tensors["counts"], table=self.table, cumulative=True)
        return try_kernel(tensors, options, self.table)  # where no kernel of ours runs, torch's own op is the fallback
