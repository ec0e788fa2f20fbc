"""Where a call goes: to a kernel on an NPU, to the simulator, or back to torch for a reason."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import cache, lru_cache, partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ascmm.backends.matmul.storage import ROW_MAJOR_FORMATS, scale_as
from ascmm.backends.tensors import memory_of, to_numpy, to_torch
from ascmm.dispatch import misses
from ascmm.dispatch.active import TableLike, find
from ascmm.dispatch.catalogue import Catalogue, Choice
from ascmm.dispatch.counting import count_fallback, count_launch
from ascmm.dispatch.table import Table
from ascmm.errors import InputError
from ascmm.records import VENDOR, Problem
from ascmm.search_spaces import default_config, family, why_untunable
from ascmm.shapes.values import Sizes, as_sizes
from ascmm.traits import EMBEDDED

log = logging.getLogger(__name__)

REMEMBERED_ROUTES = 4096
AS_TUNED: Mapping[str, int] = MappingProxyType({})  # no launch argument is replaced

Run = Callable[[dict[str, Tensor], Mapping[str, int]], Tensor]


@dataclass(frozen=True, slots=True)
class Route:
    """Either a choice and how to run it, or the reason not to."""

    missed: Problem | None  # set where the table has no current winner for it
    reason: str = ""
    choice: Choice | None = None
    run: Run | None = None
    npu_format: Callable[[Tensor], int] | None = None


def run_kernel(
    table: Table | None,
    key: tuple,
    tensors: dict[str, Tensor],
    arguments: Mapping[str, int] = AS_TUNED,
    *,
    packed: bool = False,
) -> Tensor | None:
    """The output from one of our kernels; or None, and the caller turns to torch. Counts either.

    `key` holds the fields of a `Problem`, which is too slow to make and hash on every call. `tensors` are its
    inputs by name; they fit each other, are not empty, and lie in memory as the key says. `arguments` replace
    those of the launch by name. A `packed` weight is in a form that the vendor's op cannot read.
    """
    way = _route(table, key, tensors["x"].device, packed)
    if way.missed:
        misses.note(way.missed)
    if way.run is None or way.choice is None:
        count_fallback(way.reason)
        return None
    if way.npu_format:
        for name, tensor in tensors.items():  # the key says how the weight lies, and a vector has only one format
            if name != "weight" and tensor.dim() > 1 and way.npu_format(tensor) not in ROW_MAJOR_FORMATS:
                count_fallback("private format")
                return None
    output = way.run(tensors, arguments)
    count_launch(way.choice)
    return output


def warm_up(table: TableLike = None, *, m: Sizes = (), device: torch.device | str | None = None) -> int:
    """Compile and upload what the table's shapes need on an NPU, and each of its layers at these `m`.

    `m` may name `decode` and `prefill`. `device` defaults to the current NPU, if any. Returns how many shapes will
    run one of our kernels.
    """
    if (found := find(table)) is None:
        return 0
    place = torch.empty(0, device=device or ("npu" if hasattr(torch, "npu") else "cpu")).device
    winners = [each for each in found.winners if each.target.cores == found.cores]
    tuned, sizes = [each.problem for each in winners if isinstance(each.problem, Problem)], as_sizes(m, "m")
    problems = {*tuned, *(replace(problem, m=size) for problem in tuned for size in sizes)}
    ways = [(problem, packed) for problem in problems for packed in _ways_held(problem)]
    return len({problem for problem, packed in ways if _route(found, astuple(problem), place, packed).run})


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
    if choice.winner is None:
        return "no evidence"
    # Torch would first have to unpack a packed weight, on every call. Estimates have no vendor time, nor have the
    # first release's int8 winners.
    is_untimed_int8 = choice.problem.dtype == "int8" and choice.winner.vendor_us is None
    return None if choice.beats_vendor or packed or choice.target.simulated or is_untimed_int8 else "no evidence"


def _route(table: Table | None, key: tuple, device: torch.device, packed: bool) -> Route:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return _plan_for_key(table, table and table.catalogue, key, device, packed, deterministic)


@lru_cache(REMEMBERED_ROUTES)
def _plan_for_key(table: Table | None, catalogue: Catalogue | None, key: tuple, *rest: Any) -> Route:
    """Several keys can spell one problem, whose kernel must be prepared once."""
    problem = Problem(*key)
    if table is None:
        return Route(problem, "no table")
    if problem.x_layout == "km" and table.catalogue.tuned(problem, table.target):
        in_place = _plan(table, catalogue, problem, *rest)
        if in_place.run or in_place.reason == "vendor wins":
            return in_place
    route = _plan(table, catalogue, replace(problem, x_layout="mk"), *rest)
    if problem.x_layout == "mk":
        return route
    missed = None if why_untunable(problem) else problem
    return replace(route, missed=missed, run=route.run and partial(_with_x_copied, route.run))


@lru_cache(REMEMBERED_ROUTES)
def _plan(
    table: Table, _catalogue: Catalogue, problem: Problem, device: torch.device, packed: bool, deterministic: bool
) -> Route:
    """The catalogue is in the key so that a reload leaves the old routes behind."""
    try:
        choice = table.choose(problem)
    except InputError:
        return Route(problem if why_untunable(problem) is None else None, "unsupported shape")
    route = partial(Route, None if choice.source == "exact" and not choice.stale else problem)
    if packed and choice.config == VENDOR and (default := default_config(problem, choice.target)):
        choice = replace(choice, config=default, source="default")  # unpacking would cost more than the vendor gains
    if reason := why_withheld(table, choice, device, packed):
        return route(reason)
    if deterministic and not family(choice.config.family).is_deterministic(problem, choice.config.knobs):
        return route("not deterministic")
    if device.type != "npu":
        return route("", choice, _taking_any_scale(problem, partial(_simulate, choice)))
    try:
        import torch_npu

        from ascmm.backends import launcher

        run = launcher.prepare(problem, choice.target, choice.config, device.index)
    except Exception as error:  # a broken toolchain must not take a server down
        warn_once(f"Cannot build the {choice.config.family} kernel: {error}. Falling back to torch.")
        return route("build failed")
    return route("", choice, _taking_any_scale(problem, run), torch_npu.get_npu_format)


# These two convert only where a kernel runs: the fallback takes the caller's tensors as they are.


def _with_x_copied(run: Run, tensors: dict[str, Tensor], arguments: Mapping[str, int]) -> Tensor:
    others = {name: value for name, value in arguments.items() if name not in ("x_batch_stride", "x_pitch")}
    return run(tensors | {"x": tensors["x"].contiguous()}, others)


def _taking_any_scale(problem: Problem, run: Run) -> Run:
    if not problem.scaled:
        return run
    dtype = torch.float32 if problem.scale_dtype == "fp32" else torch.int64
    return lambda tensors, arguments: run(tensors | {"scale": scale_as(tensors["scale"], dtype)}, arguments)


@cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def _simulate(choice: Choice, tensors: dict[str, Tensor], arguments: Mapping[str, int]) -> Tensor:
    from ascmm.backends import sim

    arrays = {name: to_numpy(memory_of(tensor)) for name, tensor in tensors.items()}
    target = replace(choice.target, backend=EMBEDDED)
    return to_torch(sim.run(choice.problem, target, choice.config, arrays, arguments)).clone()
