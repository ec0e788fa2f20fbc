"""Where a call goes: to a kernel on an NPU, to the simulator, or back to torch for a reason."""

import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ascmm.backends.tensors import to_numpy, to_torch
from ascmm.dispatch import misses
from ascmm.dispatch.active import TableLike, find
from ascmm.dispatch.catalogue import Catalogue, Choice
from ascmm.dispatch.counting import count_fallback, count_launch
from ascmm.dispatch.table import Table
from ascmm.errors import InputError
from ascmm.records import VENDOR, Problem
from ascmm.search_spaces import family
from ascmm.shapes.values import Sizes, as_sizes
from ascmm.traits import EMBEDDED

log = logging.getLogger(__name__)

REMEMBERED_ROUTES = 4096
ROW_MAJOR_FORMATS = {0, 1, 2, 30}  # torch_npu's NCHW, NHWC, ND and NCDHW; the others only look contiguous


@dataclass(frozen=True, slots=True)
class Route:
    """Either a choice and how to run it, or the reason not to."""

    missed: Problem | None  # set where the table has no current winner for it
    reason: str = ""
    choice: Choice | None = None
    run: Callable[[dict[str, Tensor]], Tensor] | None = None
    npu_format: Callable[[Tensor], int] | None = None


def run_kernel(table: Table | None, key: tuple, tensors: dict[str, Tensor]) -> Tensor | None:
    """The output from one of our kernels; or None, and the caller turns to torch. Counts either.

    `key` holds the fields of a `Problem`, which is too slow to make and hash on every call. `tensors` are its
    inputs by name; they fit each other and are not empty.
    """
    way = _route(table, key, next(iter(tensors.values())).device)
    if way.missed:
        misses.note(way.missed)
    if way.run is None or way.choice is None:
        count_fallback(way.reason)
        return None
    if way.npu_format and not ROW_MAJOR_FORMATS.issuperset(map(way.npu_format, tensors.values())):
        count_fallback("private format")
        return None
    output = way.run({name: tensor.contiguous() for name, tensor in tensors.items()})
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
    return sum(_route(found, astuple(problem), place).run is not None for problem in problems)


def why_withheld(table: Table, choice: Choice, device: torch.device) -> str | None:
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
    # Torch would first have to convert a packed or int8 weight, on every call. Estimates have no vendor time.
    unrivalled = choice.problem.layout == "nz" or choice.problem.dtype == "int8" or choice.target.simulated
    return None if choice.beats_vendor or (unrivalled and choice.winner) else "no evidence"


def _route(table: Table | None, key: tuple, device: torch.device) -> Route:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return _plan_for_key(table, table and table.catalogue, key, device, deterministic)


@lru_cache(REMEMBERED_ROUTES)
def _plan_for_key(table: Table | None, catalogue: Catalogue | None, key: tuple, *rest: Any) -> Route:
    """Several keys can spell one problem, whose kernel must be prepared once."""
    return _plan(table, catalogue, Problem(*key), *rest)


@lru_cache(REMEMBERED_ROUTES)
def _plan(
    table: Table | None, _catalogue: Catalogue | None, problem: Problem, device: torch.device, deterministic: bool
) -> Route:
    """The catalogue is in the key so that a reload leaves the old routes behind."""
    if table is None:
        return Route(problem, "no table")
    try:
        choice = table.choose(problem)
    except InputError:
        return Route(None, "unsupported shape")
    route = partial(Route, None if choice.source == "exact" and not choice.stale else problem)
    if reason := why_withheld(table, choice, device):
        return route(reason)
    if deterministic and not family(choice.config.family).is_deterministic(problem, choice.config.knobs):
        return route("not deterministic")
    if device.type != "npu":
        return route("", choice, partial(_simulate, choice))
    try:
        import torch_npu

        from ascmm.backends import launcher

        run = launcher.prepare(problem, choice.target, choice.config, device.index)
    except Exception as error:  # a broken toolchain must not take a server down
        warn_once(f"Cannot build the {choice.config.family} kernel: {error}. Falling back to torch.")
        return route("build failed")
    return route("", choice, run, torch_npu.get_npu_format)


@cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def _simulate(choice: Choice, tensors: dict[str, Tensor]) -> Tensor:
    from ascmm.backends import sim

    arrays = {name: to_numpy(tensor) for name, tensor in tensors.items()}
    return to_torch(sim.run(choice.problem, replace(choice.target, backend=EMBEDDED), choice.config, arrays)).clone()
