"""Where a call goes: to a kernel on an NPU, to the simulator, or back to torch for a reason.

`rules.why_not` decides, once for each kind of call. A later call that looks the same is then checked in one step, by
the `TensorGuards` with which torch.compile decides whether a graph still fits. They compare types, shapes, strides and
devices in C++, and also tell whether autocast, a dispatch mode, `torch.func` or a tracer has been switched on or off.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from math import isqrt

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _get_deterministic_algorithms as is_deterministic
from torch._C._dynamo.guards import TensorGuards

from ascmm import runtime
from ascmm.dispatch import first_use, misses
from ascmm.dispatch.calls import COPY, TO_FP32, Conversion, Options, Reading, Tensors, inputs_of, reading_of
from ascmm.dispatch.counting import count_fallback, count_launch
from ascmm.dispatch.first_use import Run
from ascmm.errors import AscmmError, BackendError, InputError
from ascmm.hardware import DEVICE, EMBEDDED, Target
from ascmm.lookup import rules
from ascmm.lookup.active import TableLike, find
from ascmm.lookup.catalogue import Catalogue, Choice
from ascmm.lookup.table import Table
from ascmm.problems import Problem, as_matmul
from ascmm.records import VENDOR, Config
from ascmm.runtime import layouts
from ascmm.runtime.fallback import Result
from ascmm.runtime.operands import PackedWeight, Weight, private_format
from ascmm.runtime.tensors import is_capturing, memory_of, to_numpy, to_torch
from ascmm.search_spaces import family, why_untunable

_warn_once = cache(logging.getLogger(__name__).warning)

REMEMBERED_PROBLEMS = 16384
REMEMBERED_SIZES = 4096
ROUTES_PER_SIZE = 16  # they differ in shapes, types, strides, devices and the like
FIRST_CALL_IN_CAPTURE = "first call in a capture"

WeightSource = Callable[[], Weight | None]  # for the check at first use, which makes a weight if this gives none


@dataclass(frozen=True, slots=True)
class Route:
    """How a kind of call runs one of our kernels, or the reason why it does not."""

    reason: str = ""  # if `run` is set too, fall back in eager mode but launch during a capture
    missed: bool = False  # the table has no current winner for its problem
    choice: Choice | None = None
    run: Run | None = None
    conversions: tuple[tuple[str, Conversion], ...] = ()
    arguments: Mapping[str, float] = field(default_factory=dict)  # which replace those of the launch
    formats: tuple[tuple[str, Callable[[Tensor], int]], ...] = ()  # the inputs whose format each call asks, and how
    shape: tuple[int, ...] = ()  # of the result, if that is not the kernel's
    problem: Problem | None = None
    is_lasting: bool = True  # or the next such call may get a better route

    def serve(self, tensors: Tensors) -> Result | None:
        """The kernel's output; or None, and the caller falls back. Counts either."""
        if self.missed and self.problem and (miss_log := misses.current):
            miss_log.note(self.problem, in_graph=is_capturing(tensors["x"].device))
        if self.run is None or self.choice is None or (self.reason and not torch.npu.is_current_stream_capturing()):  # type: ignore[attr-defined]
            count_fallback(self.reason)
            return None
        for name, format_of in self.formats:
            if format_of(tensors[name]) not in layouts.ROW_MAJOR_FORMATS:
                count_fallback("private format")
                return None
        for name, convert in self.conversions:
            tensors[name] = convert(tensors[name])
        y = self.run(tensors, self.arguments)
        count_launch(self.choice)
        if "y_scale" in tensors:
            return y, tensors["y_scale"]
        return y.view(self.shape) if self.shape else y


# By `_key`: the guards of a call, how its weight lay, the table's catalogue at the time, and its route.
_seen: dict[Hashable, list[tuple[TensorGuards, Hashable, Catalogue | None, Route]]] = {}
_put_off: Counter[Problem] = Counter()  # the calls that could not be checked


def recall(table: TableLike, tensors: Tensors, options: Options, in_op: bool) -> Route | None:
    """The route of an earlier call like this, if any."""
    try:
        earlier = _seen[_key(table, tensors, options, in_op)]
    except (KeyError, AttributeError, RuntimeError, TypeError):  # the last three if these are not dense tensors
        return None
    weight, found = tensors["weight"], find(table)
    for guards, holding, catalogue, route in earlier:
        is_like = guards.check(*tensors.values()) and catalogue is (found and found.catalogue)
        if is_like and holding == ((cast := private_format(weight)) and (cast, weight.storage_offset())):
            return route
    return None


def remember(table: TableLike, tensors: Tensors, options: Options, in_op: bool) -> Route:
    """The route of these tensors, which fit each other. It is kept for the next call."""
    weight, found = tensors["weight"], find(table)
    catalogue = found.catalogue if found else None  # read first, or a reload meanwhile would keep an old route for good
    if (route := _route_of_call(found, tensors, options)).is_lasting:
        if len(_seen) >= REMEMBERED_SIZES:
            _seen.clear()
        guards = TensorGuards(*tensors.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        holding = (cast := private_format(weight)) and (cast, weight.storage_offset())  # the guards do not see this
        key = _key(table, tensors, options, in_op)
        _seen[key] = [(guards, holding, catalogue, route), *_seen.get(key, ())][:ROUTES_PER_SIZE]
    return route


def _key(table: TableLike, tensors: Tensors, options: Options, in_op: bool) -> Hashable:
    """Quick to make, and enough to keep the lists short."""
    x, weight = tensors["x"], tensors["weight"]
    return x.numel(), weight.numel(), table, options, in_op, is_grad_enabled(), is_deterministic(), *tensors


def _route_of_call(table: Table | None, tensors: Tensors, options: Options) -> Route:
    x, inputs = tensors["x"], inputs_of(tensors, options)
    if not x.numel() or not tensors["weight"].numel():
        return Route("empty")
    if not inputs.layout():
        return Route("private format" if private_format(tensors["weight"]) else "strided weight")
    problem = inputs.problem()
    if table is None:
        return Route("no table", missed=True, problem=problem)
    reading = reading_of(problem, tensors, options)
    route_of = partial(route_for, table, x.device, partial(_callers_weight, tensors, options, reading))
    if problem.x_layout == "km" and not table.catalogue.tuned(problem, table.target):
        route = replace(route_of(reading.converting("x", COPY)), missed=not why_untunable(problem))
    elif (route := route_of(reading)).reason == FIRST_CALL_IN_CAPTURE and "x_pitch" in reading.arguments:
        # `warm_up` cannot know the strides of a batch. The vendor's op would copy such an x too.
        route = replace(route_of(reading.converting("x", COPY)), is_lasting=False)
    shape = () if x.dim() == 2 or problem.batch > 1 else (*x.shape[:-1], problem.n)
    route = replace(route, shape=shape, problem=problem)
    if route.run is None or x.is_cpu:
        return route
    from ascmm.runtime.launcher import npu_format

    # Even a vector may be a row of an NZ matrix. The problem says how the weight lies, and int64 has only one format.
    ways = {"x": npu_format, "token_scale": npu_format, "bias": _noted_format, "scale": _noted_format}
    asked = (name for name, tensor in tensors.items() if name in ways and tensor.dtype is not torch.int64)
    return replace(route, formats=tuple((name, ways[name]) for name in asked))


def _noted_format(tensor: Tensor) -> int:
    """Quicker than asking torch_npu, for a tensor that outlives the call."""
    return cast.number if (cast := private_format(tensor)) else layouts.ND


def _callers_weight(tensors: Tensors, options: Options, reading: Reading) -> Weight:
    """As the kernel will get it. One that could not show a fault is tried less and less often, since that is slow."""
    if (calls := _put_off[reading.problem]) > 8 and isqrt(calls) ** 2 != calls:
        raise rules.Refused(rules.NOT_CHECKED)
    if convert := reading.conversions.get("weight"):
        tensors = tensors | {"weight": convert(tensors["weight"])}
    weight = inputs_of(tensors, options).weight
    if isinstance(weight, PackedWeight) and "assist" in tensors:
        # A server's. So the check also shows that this is what we take it for.
        weight = replace(weight, sums=tensors["assist"] / 8 / layouts.scale_as(tensors["scale"], torch.float32))
    return weight[0] if len(weight.shape) == 3 and not reading.problem.is_stack else weight


def route_for(table: Table, device: torch.device, weight: WeightSource, reading: Reading) -> Route:
    """Ask the rules. They may run the check at first use."""
    problem = reading.problem
    if why_untunable(problem):
        return Route("unsupported shape")
    evidence, chip = table.catalogue.glance(problem, table.target), _chip(device, table.target)
    missed = evidence.source != "exact" or evidence.stale
    if chip is None:
        return Route(f"{device.type} tensor", missed)
    if rules.is_final(reason := rules.why_no_gain(table, evidence, chip), table):
        return Route(reason, missed)  # and no config is searched for
    try:
        choice = table.choose(problem)
    except InputError:
        return Route("unsupported shape", missed)
    try:
        reading = _fitted(reading, choice)
        _, conversions, arguments = reading
        form = {**arguments, "limit": first_use.LIMIT} if "limit" in arguments else arguments
        compare = partial(_compare, choice, form, device, weight)
        reason = rules.why_not(table, choice, chip, compare=compare, form=tuple(form.items()), detour=reading.detour())
        if rules.is_final(reason, table):
            raise rules.Refused(reason)
        run = _build(problem, choice.target, choice.config, device)
        return Route(reason, missed, choice, run, tuple(conversions.items()), arguments)
    except rules.Refused as refusal:
        return _refusal(str(refusal), problem, missed)


def _fitted(reading: Reading, choice: Choice) -> Reading:
    """The reading for this choice's kernel. Nothing is compiled yet."""
    problem, config = reading.problem, choice.config
    if config == VENDOR:
        raise rules.Refused("vendor wins")
    if is_deterministic() and not family(config.family).is_deterministic(problem, config.knobs):
        raise rules.Refused("not deterministic")
    with _building(config):
        launch = runtime.plan(problem, choice.target, config)
    if "scale_type" in reading.arguments and "scale_type" not in launch.arguments:  # a plugin's may read only fp32
        reading = reading.converting("scale", TO_FP32)
    if reading.arguments.keys() - launch.arguments.keys():
        raise rules.Refused("unsupported call")
    return reading


def _refusal(reason: str, problem: Problem, missed: bool) -> Route:
    if reason == rules.NOT_CHECKED:
        _put_off[problem] += 1
    elif reason == rules.FOUND_WRONG:  # calls of another form may have passed before
        for key, earlier in list(_seen.items()):
            _seen[key] = [each for each in earlier if not (choice := each[-1].choice) or choice.problem != problem]
        missed = True
    return Route(reason, missed, is_lasting=reason not in (rules.NOT_CHECKED, FIRST_CALL_IN_CAPTURE))


def _chip(device: torch.device, tuned_on: Target) -> Target | None:
    """What would run a kernel on this device's tensors. For the CPU's, that is the simulator of a simulated table."""
    if device.type != "npu":
        return replace(tuned_on, backend=EMBEDDED) if device.type == "cpu" and tuned_on.simulated else None
    facts = torch.npu.get_device_properties(device.index)  # type: ignore[attr-defined]
    return Target(DEVICE, facts.name, facts.cube_core_num)


def _compare(choice: Choice, form: Mapping[str, float], device: torch.device, weight: WeightSource) -> str | None:
    if is_capturing(device):
        raise rules.Refused(FIRST_CALL_IN_CAPTURE)
    run = _build(problem := as_matmul(choice.problem), choice.target, choice.config, device)
    try:
        return first_use.compare(problem, form, run, device, weight())
    except (RuntimeError, BackendError) as error:  # such as too little memory
        _warn_once("Cannot check a kernel: %s. Falling back to torch.", str(error))
        raise rules.Refused(rules.NOT_CHECKED) from error
    except AscmmError as fault:  # that the simulator saw
        return str(fault)


@lru_cache(REMEMBERED_PROBLEMS)
def _build(problem: Problem, target: Target, config: Config, device: torch.device) -> Run:
    if device.type == "cpu":
        return partial(_simulate, problem, target, config)
    if is_capturing(device):  # a kernel cannot be uploaded then
        raise rules.Refused(FIRST_CALL_IN_CAPTURE)
    with _building(config):
        from ascmm.runtime import launcher

        return launcher.prepare(problem, target, config, device.index)


@contextmanager
def _building(config: Config) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a broken toolchain must not take a server down
        _warn_once("Cannot build the %s kernel: %s. Falling back to torch.", config.family, str(error))
        raise rules.Refused("build failed") from error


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
