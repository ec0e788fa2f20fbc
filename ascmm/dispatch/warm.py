"""The routes of earlier calls, so that a call which looks the same is checked in one step.

Asking each tensor for its type, shape, strides and device takes as long as the vendor's whole call. `TensorGuards`,
with which torch.compile decides whether a graph still fits, compares them all in C++. It also tells whether autocast,
a dispatch mode, `torch.func` or a tracer has been switched on or off.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor, is_grad_enabled
from torch._C import _get_deterministic_algorithms as is_deterministic
from torch._C._dynamo.guards import TensorGuards

from ascmm.dispatch.operands import Weight, weight_format
from ascmm.dispatch.packing import PackedWeight
from ascmm.dispatch.routing import FIRST_CALL_IN_CAPTURE, Route, Tensors
from ascmm.lookup.active import TableLike, find
from ascmm.lookup.catalogue import Catalogue
from ascmm.lookup.table import Table
from ascmm.runtime.layouts import ROW_MAJOR_FORMATS

REMEMBERED_SHAPES = 4096
ROUTES_PER_SHAPE = 8  # they differ in types, strides, devices and the like


class _Seen(NamedTuple):
    guards: TensorGuards
    catalogue: Catalogue | None
    holding: Hashable
    route: Route


_seen: dict[Hashable, list[_Seen]] = {}


def recall(table: TableLike, tensors: Tensors, options: Hashable) -> Route | None:
    """The route of an earlier call like this, if any. `options` name the function, and hold its other arguments."""
    try:
        earlier = _seen.get(_key(table, tensors, options), ())
    except (AttributeError, RuntimeError, TypeError):  # not dense tensors; the caller's own checks will say so
        return None
    for guards, catalogue, holding, route in earlier:
        if guards.check(*tensors.values()) and holding == _holding(tensors["weight"]):
            found = find(table)
            if catalogue is (found.catalogue if found else None):
                return route
    return None


def remember(table: TableLike, tensors: Tensors, options: Hashable, plan: Callable[[Table | None], Route]) -> Route:
    """The route that `plan` gives for these checked tensors, kept for the next call."""
    found = find(table)
    catalogue = found.catalogue if found else None  # read first, or a reload meanwhile would keep an old route for good
    if (route := plan(found)).reason != FIRST_CALL_IN_CAPTURE:
        if len(_seen) >= REMEMBERED_SHAPES:
            _seen.clear()
        guards = TensorGuards(*tensors.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        seen, key = _Seen(guards, catalogue, _holding(tensors["weight"]), route), _key(table, tensors, options)
        _seen[key] = [seen, *_seen.get(key, ())][:ROUTES_PER_SHAPE]
    return route


def _key(table: TableLike, tensors: Tensors, options: Hashable) -> Hashable:
    return tensors["x"].shape, tensors["weight"].shape, table, options, is_grad_enabled(), is_deterministic(), *tensors


def _holding(weight: Tensor) -> Hashable:
    """What the guards do not see of how a weight lies."""
    if type(weight) is PackedWeight:
        return weight.is_whole, weight.packing
    return weight_format(weight) in ROW_MAJOR_FORMATS or Weight.of(weight).layout()
