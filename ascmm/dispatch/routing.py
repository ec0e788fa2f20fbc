"""Where a call goes: to a kernel on an NPU, to the simulator, or back to torch for a reason.

`rules.why_not` decides, once for each kind of call. A later call that looks the same is then checked in one step, by
the `TensorGuards` with which torch.compile decides whether a graph still fits. They compare types, shapes, strides and
devices in C++, and also tell whether autocast, a dispatch mode, `torch.func` or a tracer has been switched on or off.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _get_deterministic_algorithms as is_deterministic
from torch._C._dynamo.guards import TensorGuards

from ascmm import runtime
from ascmm.dispatch import first_use, misses, operands
from ascmm.dispatch.counting import count_fallback, count_launch
from ascmm.dispatch.first_use import Run, Weight
from ascmm.dispatch.operands import Options, Reading, Tensors, private_format
from ascmm.errors import AscmmError, BackendError, InputError
from ascmm.hardware import DEVICE, EMBEDDED, Target
from ascmm.lookup import rules
from ascmm.lookup.active import TableLike, find
from ascmm.lookup.catalogue import Catalogue, Choice
from ascmm.lookup.table import Table
from ascmm.problems import Problem
from ascmm.records import Config
from ascmm.runtime import layouts
from ascmm.runtime.tensors import DTYPE_NAMES, is_capturing, memory_of, to_numpy, to_torch
from ascmm.search_spaces import family, why_untunable

log = logging.getLogger(__name__)

REMEMBERED_PROBLEMS = 16384
REMEMBERED_SHAPES = 4096
ROUTES_PER_SHAPE = 8  # they differ in types, strides, devices and the like
FIRST_CALL_IN_CAPTURE = "first call in a capture"

Result = Tensor | tuple[Tensor, Tensor]  # SwiGLU's has a scale for each row too


@dataclass(frozen=True, slots=True)
class Route:
    """How a kind of call runs one of our kernels, or the reason why it does not."""

    reason: str = ""  # if `run` is set too, fall back in eager mode but launch during a capture
    missed: Problem | None = None  # set where the table has no current winner for it
    choice: Choice | None = None
    run: Run | None = None
    conversions: tuple[tuple[str, operands.Conversion], ...] = ()
    arguments: Mapping[str, float] = field(default_factory=dict)  # which replace those of the launch
    formats: tuple[tuple[str, Callable[[Tensor], int]], ...] = ()  # the inputs whose format each call asks, and how
    is_capturing: Callable[[], bool] = bool
    shape: tuple[int, ...] = ()  # of the result, if that is not the kernel's
    is_lasting: bool = True  # or the next such call may get a better route

    def serve(self, tensors: Tensors) -> Result | None:
        """The kernel's output; or None, and the caller falls back. Counts either."""
        if self.missed and misses.is_logging():
            misses.note(self.missed, in_graph=is_capturing(tensors["x"].device))
        if self.run is None or self.choice is None or (self.reason and not self.is_capturing()):
            count_fallback(self.reason)
            return None
        for name, format_of in self.formats:
            if format_of(tensors[name]) not in layouts.ROW_MAJOR_FORMATS:
                count_fallback("private format")
                return None
        for name, conversion in self.conversions:
            tensors[name] = conversion.convert(tensors[name])
        y = self.run(tensors, self.arguments)
        count_launch(self.choice)
        if "y_scale" in tensors:
            return y, tensors["y_scale"]
        return y.view(self.shape) if self.shape else y


class _Seen(NamedTuple):
    guards: TensorGuards
    catalogue: Catalogue | None
    holding: Hashable
    route: Route


_seen: dict[Hashable, list[_Seen]] = {}
_put_off: Counter[Problem] = Counter()  # the calls that could not be checked


def recall(table: TableLike, tensors: Tensors, options: Options, in_op: bool = False) -> Route | None:
    """The route of an earlier call like this, if any."""
    try:
        earlier = _seen.get(_key(table, tensors, options, in_op), ())
    except (AttributeError, RuntimeError, TypeError):  # not dense tensors; the caller's own checks will say so
        return None
    for guards, catalogue, holding, route in earlier:
        if guards.check(*tensors.values()) and holding == _holding(tensors["weight"]):
            found = table if type(table) is Table else find(table)
            if catalogue is (found.catalogue if found else None):
                return route
    return None


def remember(
    table: TableLike, tensors: Tensors, options: Options, out_dtype: torch.dtype, in_op: bool = False
) -> Route:
    """The route of these tensors, which fit each other. It is kept for the next call."""
    found = find(table)
    catalogue = found.catalogue if found else None  # read first, or a reload meanwhile would keep an old route for good
    if (route := _route_of_call(found, tensors, options, out_dtype)).is_lasting:
        if len(_seen) >= REMEMBERED_SHAPES:
            _seen.clear()
        guards = TensorGuards(*tensors.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        seen, key = _Seen(guards, catalogue, _holding(tensors["weight"]), route), _key(table, tensors, options, in_op)
        _seen[key] = [seen, *_seen.get(key, ())][:ROUTES_PER_SHAPE]
    return route


def _key(table: TableLike, tensors: Tensors, options: Options, in_op: bool) -> Hashable:
    return (
        tensors["x"].shape,
        tensors["weight"].shape,
        table,
        options,
        in_op,
        is_grad_enabled(),
        is_deterministic(),
        *tensors,
    )


def _holding(weight: Tensor) -> Hashable:
    """What the guards do not see of how a weight lies."""
    return (cast := private_format(weight)) and (cast, weight.storage_offset())


def _route_of_call(table: Table | None, tensors: Tensors, options: Options, out_dtype: torch.dtype) -> Route:
    if reason := operands.why_unreadable(tensors, options):
        return Route(reason)
    problem = operands.problem_of(tensors, options, out_dtype=DTYPE_NAMES[out_dtype])
    if table is None:
        return Route("no table", problem)
    x, reading = tensors["x"], operands.reading_of(problem, tensors, options)
    route_of = partial(route_for, table, x.device, partial(_callers_weight, tensors, options, reading))
    # A transposed x is copied, unless its layer was tuned so.
    route = route_of(reading) if problem.x_layout == "mk" or table.catalogue.tuned(problem, table.target) else Route()
    if problem.x_layout == "km" and route.run is None and route.reason != "vendor wins":
        copied = route_of(reading.with_x_copied())
        missed, is_lasting = None if why_untunable(problem) else problem, route.is_lasting and copied.is_lasting
        route = replace(route if route.reason and not copied.run else copied, missed=missed, is_lasting=is_lasting)
    # `warm_up` cannot know the strides of a batch. The vendor's op would copy such an x too.
    elif route.reason == FIRST_CALL_IN_CAPTURE and "x_pitch" in reading.arguments:
        route = replace(route_of(reading.with_x_copied()), is_lasting=False)
    shape = () if x.dim() == 2 or problem.batch > 1 else (*x.shape[:-1], problem.n)
    if route.run is None or x.is_cpu:
        return replace(route, shape=shape)
    from ascmm.runtime.launcher import npu_format

    # Even a vector may be a row of an NZ matrix. The problem says how the weight lies, and int64 has only one format.
    ways = {"x": npu_format, "token_scale": npu_format, "bias": _noted_format, "scale": _noted_format}
    return replace(route, formats=tuple(way for way in ways.items() if way[0] in tensors), shape=shape)


def _noted_format(tensor: Tensor) -> int:
    """Quicker than asking torch_npu, for a tensor that outlives the call."""
    return cast.number if (cast := private_format(tensor)) else layouts.ND


def _callers_weight(tensors: Tensors, options: Options, reading: Reading) -> Weight:
    """As the kernel will get it. One that could not show a fault is tried less and less often, since that is slow."""
    if (calls := _put_off[reading.problem]) > 8 and isqrt(calls) ** 2 != calls:
        raise rules.CannotCheck(rules.NOT_CHECKED)
    if options.packing:
        sums = tensors.get("weight_sums")
        if "assist" in tensors:  # a server's. So the check also shows that this is what we take it for
            sums = tensors["assist"] / 8 / layouts.scale_as(tensors["scale"], torch.float32)
        return operands.PackedWeight(tensors["weight"], options.packing, options.packed_shape, sums)
    if conversion := reading.conversions.get("weight"):
        tensors = {"weight": conversion.convert(tensors["weight"])}
    weight = operands.weight_of(tensors, options)
    return weight[0] if weight.dim() == 3 and not reading.problem.is_stack else weight


def route_for(table: Table, device: torch.device, weight: Callable[[], Weight | None], reading: Reading) -> Route:
    """Ask the rules. They may run the check at first use, for which `weight` gives a weight."""
    problem = reading.problem
    if why_untunable(problem):
        return Route("unsupported shape")
    choice, chip = table.catalogue.glance(problem, table.target), _chip(device, table.target)
    missed = None if choice.source == "exact" and not choice.stale else problem
    if chip is None:
        return Route(f"{device.type} tensor", missed)
    if missed and (reason := rules.why_no_gain(table, choice, chip, host_ops=1)):  # so no config is searched for
        return Route(reason, missed)
    try:
        choice = _choose(table, table.catalogue, problem)
    except InputError:
        return Route("unsupported shape", problem)
    if is_deterministic() and not family(choice.config.family).is_deterministic(problem, choice.config.knobs):
        return Route("not deterministic", missed)
    try:  # building a kernel is slow, so first see whether anything but the check refuses it
        if (reason := rules.why_not(table, choice, chip)) not in ("", rules.NOT_CHECKED):
            return _refusal(reason, problem, missed)
        kernel = _prepare(problem, choice.target, choice.config, device)
    except rules.CannotCheck as refusal:
        return _refusal(str(refusal), problem, missed)
    _, conversions, arguments = reading if "scale_type" in kernel.takes else reading.with_fp32_scale()
    if not kernel.takes.issuperset(arguments):  # a plugin's
        return Route("unsupported call", missed)
    form = {**arguments, "limit": first_use.LIMIT} if "limit" in arguments else arguments
    reason = rules.why_not(
        table, choice, chip,
        compare=partial(_compare, problem, form, kernel.run, device, weight),
        form=tuple(form.items()),
        host_ops=1 + kernel.added_ops + sum(each.ops for each in conversions.values()),
    )  # fmt: skip
    if reason and not (reason == rules.HOST_TIME and table.expects_captures):
        return _refusal(reason, problem, missed)
    route = Route(reason, missed, choice, kernel.run, tuple(conversions.items()), arguments)
    return route if device.type == "cpu" else replace(route, is_capturing=torch.npu.is_current_stream_capturing)  # type: ignore[attr-defined]


def _refusal(reason: str, problem: Problem, missed: Problem | None) -> Route:
    if reason == rules.NOT_CHECKED:
        _put_off[problem] += 1
    elif reason == rules.FOUND_WRONG:  # calls of another form may have passed before
        for key, earlier in list(_seen.items()):
            _seen[key] = [each for each in earlier if not each.route.choice or each.route.choice.problem != problem]
        missed = problem
    return Route(reason, missed, is_lasting=reason not in (rules.NOT_CHECKED, FIRST_CALL_IN_CAPTURE))


@lru_cache(REMEMBERED_PROBLEMS)
def _choose(table: Table, _catalogue: Catalogue, problem: Problem) -> Choice:
    """The catalogue is in the key so that a reload leaves the old choices behind."""
    return table.choose(problem)


def _chip(device: torch.device, tuned_on: Target) -> Target | None:
    """What would run a kernel on this device's tensors. For the CPU's, that is the simulator of a simulated table."""
    if device.type != "npu":
        return replace(tuned_on, backend=EMBEDDED) if device.type == "cpu" and tuned_on.simulated else None
    facts = torch.npu.get_device_properties(device.index)  # type: ignore[attr-defined]
    return Target(DEVICE, facts.name, facts.cube_core_num)


def _compare(
    problem: Problem,
    arguments: Mapping[str, float],
    run: Run,
    device: torch.device,
    weight: Callable[[], Weight | None],
) -> str | None:
    if is_capturing(device):
        raise rules.CannotCheck(FIRST_CALL_IN_CAPTURE)
    try:
        return first_use.compare(problem, arguments, run, device, weight())
    except (RuntimeError, BackendError) as error:  # such as too little memory
        _warn_once(f"Cannot check a kernel: {error}. Falling back to torch.")
        raise rules.CannotCheck(rules.NOT_CHECKED) from error
    except AscmmError as fault:  # that the simulator saw
        return str(fault)


class _Prepared(NamedTuple):
    run: Run
    takes: frozenset[str]  # the arguments that a call may replace
    added_ops: int  # the torch ops that `run` calls beside the kernel


@lru_cache(REMEMBERED_PROBLEMS)
def _prepare(problem: Problem, target: Target, config: Config, device: torch.device) -> _Prepared:
    if is_capturing(device):  # a kernel cannot be uploaded then
        raise rules.CannotCheck(FIRST_CALL_IN_CAPTURE)
    try:
        run: Run = partial(_simulate, problem, target, config)
        if device.type == "npu":
            from ascmm.runtime import launcher

            run = launcher.prepare(problem, target, config, device.index)
        launch = runtime.plan(problem, target, config)
    except Exception as error:  # a broken toolchain must not take a server down
        _warn_once(f"Cannot build the {config.family} kernel: {error}. Falling back to torch.")
        raise rules.CannotCheck("build failed") from error
    return _Prepared(run, frozenset(launch.arguments), 2 * launch.accumulates)  # a split sum is cleared, and cast


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _simulate(
    problem: Problem, target: Target, config: Config, tensors: Tensors, arguments: Mapping[str, float]
) -> Tensor:
    from ascmm.backends import sim
    from ascmm.simulator import Fault

    arrays = {name: to_numpy(memory_of(tensor)) for name, tensor in tensors.items()}
    try:
        outputs = sim.run_all(problem, replace(target, backend=EMBEDDED), config, arrays, arguments)
    except Fault as fault:
        raise AscmmError(f"{config.family}: {fault}") from None
    tensors |= {name: to_torch(array).clone() for name, array in outputs.items()}
    return tensors["y"]
