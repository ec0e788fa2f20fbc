"""Where a call goes: to a kernel on an NPU, to the simulator, or back to torch for a reason."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ascmm.dispatch import misses
from ascmm.dispatch.counting import count_fallback, count_launch
from ascmm.errors import InputError
from ascmm.hardware import EMBEDDED
from ascmm.lookup.active import TableLike, find
from ascmm.lookup.catalogue import Catalogue, Choice
from ascmm.lookup.table import Table
from ascmm.records import VENDOR, Problem, as_matmul
from ascmm.runtime.layouts import ROW_MAJOR_FORMATS
from ascmm.runtime.tensors import memory_of, npu_format, to_numpy, to_torch
from ascmm.search_spaces import default_config, family, why_untunable
from ascmm.shapes.values import Sizes, as_sizes

log = logging.getLogger(__name__)

REMEMBERED_PLANS = 16384
FIRST_CALL_IN_CAPTURE = "first call in a capture"

Tensors = dict[str, Tensor]  # a problem's inputs by name


class Conversion(NamedTuple):
    """What makes an input readable for a kernel, and how many torch ops that takes."""

    name: str
    convert: Callable[[Tensor], Tensor]
    ops: int = 1


COPY_OF_X = Conversion("x", Tensor.contiguous)


@dataclass(frozen=True, slots=True)
class Route:
    """How a kind of call runs one of our kernels, or the reason why it does not."""

    reason: str = ""  # beside `run`, it holds only outside a graph capture
    missed: Problem | None = None  # set where the table has no current winner for it
    choice: Choice | None = None
    run: Callable[[Tensors, Mapping[str, int]], Tensor] | None = None
    gain_us: float = inf  # on the device, over the fallback
    added_ops: int = 0  # that `run` calls beside the kernel
    conversions: tuple[Conversion, ...] = ()
    arguments: Mapping[str, int] = field(default_factory=dict)  # which replace those of the launch
    may_be_private: tuple[str, ...] = ()  # inputs whose format torch_npu has to be asked on each call
    npu_format: Callable[[Tensor], int] = npu_format
    is_capturing: Callable[[], bool] = bool

    def serve(self, tensors: Tensors) -> Tensor | None:
        """The kernel's output; or None, and the caller falls back. Counts either."""
        if self.missed:
            misses.note(self.missed)
        if self.run is None or self.choice is None or (self.reason and not self.is_capturing()):
            count_fallback(self.reason)
            return None
        for name in self.may_be_private:
            if self.npu_format(tensors[name]) not in ROW_MAJOR_FORMATS:
                count_fallback("private format")
                return None
        for name, convert, _ in self.conversions:
            tensors[name] = convert(tensors[name])
        output = self.run(tensors, self.arguments)
        count_launch(self.choice)
        return output


def route_for(
    table: Table | None,
    problem: Problem,
    tensors: Tensors,
    conversions: list[Conversion],
    arguments: Mapping[str, int],
    *,
    packed: bool = False,
) -> Route:
    """The route of calls with tensors like these, which fit each other, and once converted lie as the problem says.

    A `packed` weight is in a form that the vendor's op cannot read.
    """
    if table is None:
        return Route("no table", problem)
    device = tensors["x"].device
    try:
        route, copies_x = _plan_for_either_x(table, problem, device, packed)
    except _Capturing:
        return Route(FIRST_CALL_IN_CAPTURE)
    if copies_x:
        conversions = [COPY_OF_X, *(each for each in conversions if each.name != "x")]
        arguments = {name: value for name, value in arguments.items() if name not in ("x_batch_stride", "x_pitch")}
    host_us = table.host_us * (1 + route.added_ops + sum(each.ops for each in conversions))
    # The problem says how the weight lies, and a vector has only one format.
    matrices = tuple(name for name, tensor in tensors.items() if name != "weight" and tensor.dim() > 1)
    return replace(
        route,
        reason=route.reason or ("" if route.gain_us > host_us else "host time"),
        conversions=tuple(conversions),
        arguments=arguments,
        may_be_private=() if device.type == "cpu" else matrices,
    )


def warm_up(table: TableLike = None, *, m: Sizes = (), device: torch.device | str | None = None) -> int:
    """Compile and upload what the table's shapes need on an NPU, and each of its layers at these `m`.

    `m` may name `decode` and `prefill`. `device` defaults to the current NPU, if any. Returns how many shapes will
    run one of our kernels in a captured graph.
    """
    if (found := find(table)) is None:
        return 0
    place = torch.empty(0, device=device or ("npu" if hasattr(torch, "npu") else "cpu")).device
    winners = [each for each in found.winners if each.target.cores == found.cores]
    tuned, sizes = [each.problem for each in winners if isinstance(each.problem, Problem)], as_sizes(m, "m")
    problems = {*tuned, *(replace(problem, m=size) for problem in tuned for size in sizes)}
    ways = [(problem, packed) for problem in problems for packed in _ways_held(problem)]
    return len({problem for problem, packed in ways if _plan_for_either_x(found, problem, place, packed)[0].run})


def is_served(table: Table, device: torch.device, problem: Problem) -> bool:
    """Whether a captured graph runs one of our kernels for it, given a weight that the vendor's op could read too."""
    return _plan_for_either_x(table, problem, device, packed=False)[0].run is not None


def _ways_held(problem: Problem) -> tuple[bool, ...]:
    """Whether its weight is packed: an NZ one may as well be torch_npu's own."""
    return (False, True) if problem.layout in ("nz", "kn_nz") else (problem.weight_dtype == "int4",)


def why_withheld(table: Table, choice: Choice, device: torch.device, packed: bool) -> str | None:
    """Why this choice must not run on this device."""
    if device.type != "npu":
        return None if device.type == "cpu" and choice.target.simulated else f"{device.type} tensor"
    facts = torch.npu.get_device_properties(device.index)  # type: ignore[attr-defined]
    if facts.name != table.soc or facts.cube_core_num < choice.target.cores:
        return "other chip"
    if choice.target.simulated and not table.allow_estimates:
        return "estimate"
    if choice.stale and not table.allow_stale:
        return "stale"
    if choice.config == VENDOR:
        return "vendor wins"
    return None if _gain_us(choice, packed) > 0 else "no evidence"


def _gain_us(choice: Choice, packed: bool) -> float:
    """Infinite where a winner has nothing to be weighed against.

    The fallback would unpack a packed weight on every call. Estimates have no vendor time, nor have the first
    release's int8 winners.
    """
    if choice.winner is None:
        return 0
    is_untimed_int8 = as_matmul(choice.problem).dtype == "int8" and choice.winner.vendor_us is None
    return inf if packed or choice.target.simulated or is_untimed_int8 else choice.gain_us


class _Capturing(InputError):
    """Raised so that the plan is not remembered."""


def _plan_for_either_x(table: Table, problem: Problem, device: torch.device, packed: bool) -> tuple[Route, bool]:
    """Also says whether x is copied: a transposed one is, unless its layer was tuned so."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    plan = partial(_plan, table, table.catalogue, device, packed, deterministic)
    if problem.x_layout == "mk":
        return plan(problem), False
    if table.catalogue.tuned(problem, table.target) and ((route := plan(problem)).run or route.reason == "vendor wins"):
        return route, False
    return replace(plan(replace(problem, x_layout="mk")), missed=None if why_untunable(problem) else problem), True


@lru_cache(REMEMBERED_PLANS)
def _plan(
    table: Table, _catalogue: Catalogue, device: torch.device, packed: bool, deterministic: bool, problem: Problem
) -> Route:
    """The catalogue is in the key so that a reload leaves the old plans behind."""
    try:
        choice = table.choose(problem)
    except InputError:
        return Route("unsupported shape", None if why_untunable(problem) else problem)
    missed = None if choice.source == "exact" and not choice.stale else problem
    if packed and choice.config == VENDOR and (default := default_config(problem, choice.target)):
        choice = replace(choice, config=default, source="default")  # unpacking would cost more than the vendor gains
    if reason := why_withheld(table, choice, device, packed):
        return Route(reason, missed)
    if deterministic and not family(choice.config.family).is_deterministic(problem, choice.config.knobs):
        return Route("not deterministic", missed)
    if device.type != "npu":
        return Route("", missed, choice, partial(_simulate, choice))
    is_capturing = torch.npu.is_current_stream_capturing  # type: ignore[attr-defined]
    if is_capturing():
        raise _Capturing("a kernel cannot be uploaded during a graph capture; call warm_up before it")
    try:
        from ascmm import runtime
        from ascmm.runtime import launcher

        run = launcher.prepare(problem, choice.target, choice.config, device.index)
        added_ops = 2 * runtime.plan(problem, choice.target, choice.config).accumulates  # a clear and a cast
    except Exception as error:  # a broken toolchain must not take a server down
        warn_once(f"Cannot build the {choice.config.family} kernel: {error}. Falling back to torch.")
        return Route("build failed", missed)
    route = Route("", missed, choice, run, _gain_us(choice, packed), added_ops)
    return replace(route, npu_format=launcher.npu_format, is_capturing=is_capturing)


@cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def _simulate(choice: Choice, tensors: Tensors, arguments: Mapping[str, int]) -> Tensor:
    from ascmm.backends import sim

    arrays = {name: to_numpy(memory_of(tensor)) for name, tensor in tensors.items()}
    target = replace(choice.target, backend=EMBEDDED)
    return to_torch(sim.run(choice.problem, target, choice.config, arrays, arguments)).clone()
