"""Where a call goes: to a kernel on an NPU, to the simulator, or back to torch for a reason."""

import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cache, lru_cache, partial

import torch
from torch import Tensor

from ascmm.dispatch import misses
from ascmm.dispatch.active import TableLike, find
from ascmm.dispatch.catalogue import Catalogue, Choice
from ascmm.dispatch.counting import count_fallback, count_launch
from ascmm.dispatch.table import Table
from ascmm.errors import InputError
from ascmm.records import VENDOR, Problem
from ascmm.search_spaces import family
from ascmm.shapes.values import Sizes, as_sizes

log = logging.getLogger(__name__)

REMEMBERED_ROUTES = 4096
DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.int8: "int8"}
ROW_MAJOR_FORMATS = {0, 1, 2, 30}  # torch_npu's NCHW, NHWC, ND and NCDHW; the others only look contiguous

Run = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]  # x, weight, bias, scale


@dataclass(frozen=True, slots=True)
class Route:
    """Either a choice and how to run it, or the reason not to."""

    missed: Problem | None  # set where the table has no current winner for it
    reason: str = ""
    choice: Choice | None = None
    run: Run | None = None
    npu_format: Callable[[Tensor], int] | None = None


def run_kernel(
    table: Table | None, x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None, packed_n: int
) -> Tensor | None:
    """The product from one of our kernels; or None, and the caller turns to torch. Counts either.

    The operands fit each other and are not empty. With `packed_n`, `weight` is the NZ form of that many rows.
    """
    shape = x.shape
    n, k = packed_n or weight.shape[0], shape[-1]
    layout = "nz" if packed_n else layout_of(weight)
    if layout is None:
        count_fallback("strided weight")
        return None
    dtype = DTYPES[x.dtype]
    out_dtype = dtype if dtype != "int8" else "int32" if scale is None else "fp16"
    way = _route(table, (x.numel() // k, n, k, dtype, out_dtype, bias is not None, layout), x.device)
    if way.missed:
        misses.note(way.missed)
    if way.run is None or way.choice is None:
        count_fallback(way.reason)
        return None
    if way.npu_format and not {way.npu_format(x), way.npu_format(weight)} <= ROW_MAJOR_FORMATS:
        count_fallback("private format")
        return None
    rows = x.contiguous() if len(shape) == 2 else x.contiguous().view(-1, k)
    stored = weight.t() if layout == "kn" else weight
    bias, scale = None if bias is None else bias.contiguous(), None if scale is None else scale.contiguous()
    y = way.run(rows, stored, bias, scale)
    count_launch(way.choice)
    return y if len(shape) == 2 else y.view(*shape[:-1], n)


def layout_of(weight: Tensor) -> str | None:
    """The layout in which a plain [N, K] weight can be read in place."""
    if weight.is_contiguous():
        return "nk"
    return "kn" if weight.stride() == (1, weight.shape[0]) else None


def warm_up(table: TableLike = None, *, m: Sizes = (), device: torch.device | str | None = None) -> int:
    """Compile and upload what the table's shapes need on an NPU, and each of its layers at these `m`.

    `m` may name `decode` and `prefill`. `device` defaults to the current NPU, if any. Returns how many shapes will
    run one of our kernels.
    """
    if (found := find(table)) is None:
        return 0
    place = torch.empty(0, device=device or ("npu" if hasattr(torch, "npu") else "cpu")).device
    tuned, sizes = [each.problem for each in found.winners if each.target.cores == found.cores], as_sizes(m, "m")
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


def _route(table: Table | None, fields: tuple, device: torch.device) -> Route:
    """`fields` are a `Problem`'s, which is too slow to make and hash on every call."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    return _plan(table, table and table.catalogue, fields, device, deterministic)


@lru_cache(REMEMBERED_ROUTES)
def _plan(
    table: Table | None, _catalogue: Catalogue | None, fields: tuple, device: torch.device, deterministic: bool
) -> Route:
    """The catalogue is in the key so that a reload leaves the old routes behind."""
    problem = Problem(*fields)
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


def _simulate(choice: Choice, *tensors: Tensor | None) -> Tensor:
    import ml_dtypes

    from ascmm.backends import sim

    operands = {}
    for name, tensor in zip(("x", "weight", "bias", "scale"), tensors, strict=True):
        if tensor is not None and tensor.dtype == torch.bfloat16:  # numpy has no such type of its own
            operands[name] = tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        elif tensor is not None:
            operands[name] = tensor.numpy(force=True)
    y = sim.run(choice.problem, replace(choice.target, backend="sim"), choice.config, operands)
    if choice.problem.out_dtype == "bf16":
        return torch.tensor(y.view("int16")).view(torch.bfloat16)
    return torch.tensor(y)
