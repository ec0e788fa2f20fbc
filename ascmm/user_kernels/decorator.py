"""The decorator, and what it makes of a kernel."""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ascmm.backends import sim
from ascmm.dispatch.counting import count_launch
from ascmm.errors import AscmmError, InputError
from ascmm.hardware import DEFAULT_SOC, DEVICE, EMBEDDED, Target, chip, make_target
from ascmm.lookup import active
from ascmm.lookup.catalogue import Choice
from ascmm.lookup.table import Table
from ascmm.operations import Operation
from ascmm.provenance import is_stale
from ascmm.records import AnyProblem, Config, Winner
from ascmm.runtime import Launch
from ascmm.simulator import Buffer, Fault, execute
from ascmm.user_kernels.arrays import as_numpy, is_array
from ascmm.user_kernels.call import KernelCall
from ascmm.user_kernels.definition import Definition, knob_values

REMEMBERED_CALLS = 1024
TUNING_OPTIONS = {"db", "backend", "soc", "cores", "cache", "trials", "sampler", "seed", "profile", "jobs", "devices"}
TUNING_OPTIONS |= {"ray", "time_budget_s", "trial_timeout_s", "retry_failed", "progress"}

Run = Callable[[Mapping[str, Any]], None]  # takes the arrays by name


def tunable(
    *,
    space: Mapping[str, Iterable[int]],
    outputs: str | Sequence[str],
    reference: Callable[..., Any],
    key: str | Sequence[str] = (),
    legal: Callable[..., Any] | None = None,
    blocks: Callable[..., int] | int | None = None,
    tolerance: float | None = None,
    name: str = "",
) -> Callable[[Any], "Tunable"]:
    """Make an `@asc.jit` kernel tunable. Put it above `@asc.jit`.

    `space` lists the values of each knob: an argument of the kernel, or `blocks`, the launch's block count. A winner
    is kept for each value of the arguments in `key`, and each set of dtypes. `reference` gives the right `outputs`
    as numpy arrays, within a relative `tolerance`. It, `legal` and `blocks` get the arguments and knobs they name.
    """

    def decorate(kernel: Any) -> Tunable:
        if not inspect.isfunction(getattr(kernel, "fn", None)):
            raise InputError(f"@ascmm.tunable goes above @asc.jit, and {getattr(kernel, '__name__', kernel)} has none")
        title = name or kernel.__name__
        if not isinstance(space, Mapping):
            raise InputError(f'{title}: space gives each knob its values, as in {{"tile": [128, 256]}}')
        values = {knob: knob_values(title, knob, listed) for knob, listed in space.items()}
        names = [[each] if isinstance(each, str) else list(each) for each in (key, outputs)]
        return Tunable(Definition(kernel, title, values, names[0], names[1], reference, legal, blocks, tolerance))

    return decorate


class Tunable:
    """A kernel whose knobs are chosen for it. Callers pass its other arguments."""

    def __init__(self, definition: Definition) -> None:
        update_wrapper(self, definition.kernel.fn, updated=())
        self.kernel, self.definition = definition.kernel, definition
        self._last_db: Path | None = None
        self._prepared: dict[Hashable, tuple[Choice, Run]] = {}

    def tune(self, *args: Any, **kwargs: Any) -> Winner:
        """Find the fastest config that is right for these arguments, and store it. The arrays are not changed.

        Further keywords are those of `ascmm.tune`, such as `db`, `backend` and `trials`.
        """
        from ascmm.user_kernels.tuning import tune_call  # the search takes a second to import

        arguments, options = self._bind(args, kwargs, TUNING_OPTIONS)
        with _tuning:
            winner = tune_call(KernelCall(self.definition, arguments), **options)
        self._last_db = Path(options.get("db", "tuned.db")).absolute()
        active.reload(self._last_db)
        return winner

    def lookup(self, *args: Any, **kwargs: Any) -> Choice:
        """The config that this call would run, and where it comes from."""
        arguments, options = self._bind(args, kwargs, {"table"})
        call = KernelCall(self.definition, arguments)
        return _choose(call, self._table(options.get("table")), _npu_index(call))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Run on the NPU that holds the arrays, or else on the simulator. It never tunes.

        `table` is as for `ascmm.linear`; without one, it is the database of the last `tune` here.
        """
        arguments, options = self._bind(args, kwargs, {"table"})
        table = self._table(options.get("table"))
        key = table and table.catalogue, *map(_outline, arguments.values())
        if not (prepared := self._prepared.get(key)):
            if len(self._prepared) >= REMEMBERED_CALLS:
                self._prepared.clear()
            prepared = self._prepared[key] = _prepare(KernelCall(self.definition, arguments), table)
        choice, run = prepared
        for name in self.definition.outputs:
            if not _is_writable(arguments[name]):
                raise self.definition.error(f"the output {name} must be contiguous and writable")
        run({name: value for name, value in arguments.items() if is_array(value)})
        count_launch(choice)

    def __getitem__(self, blocks: Any) -> NoReturn:
        raise self.definition.error("call it without [...]: its config gives the block count. PyAsc's own is .kernel")

    def _bind(
        self, args: tuple, kwargs: dict[str, Any], option_names: set[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The kernel's arguments and our options. Where both have a name, it is the kernel's."""
        signature = self.definition.signature
        options = {name: kwargs.pop(name) for name in (kwargs.keys() & option_names) - signature.parameters.keys()}
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            takes = f"it takes {', '.join(signature.parameters)}, and no knob"
            takes += f". Options: {', '.join(sorted(option_names))}" * ("keyword" in str(error))
            raise self.definition.error(f"{error}; {takes}") from None
        bound.apply_defaults()
        return bound.arguments, options

    def _table(self, table: active.TableLike) -> Table | None:
        return active.find(self._last_db if table is None else table, fallback="the first legal config")


_tuning = threading.Lock()  # the family that stands for a call is known to the whole process


def _outline(value: Any) -> tuple:
    """All of an argument on which a launch can depend."""
    if is_array(value):
        return tuple(value.shape), value.dtype, getattr(value, "device", "cpu")
    return type(value), value if isinstance(value, Hashable) else repr(value)


def _is_writable(array: Any) -> bool:
    return (
        array.flags.c_contiguous and array.flags.writeable if isinstance(array, np.ndarray) else array.is_contiguous()
    )


def _npu_index(call: KernelCall) -> int | None:
    devices = {name: str(getattr(array, "device", "cpu")) for name, array in call.arrays.items()}
    kind, _, index = (device := next(iter(devices.values()))).partition(":")
    if set(devices.values()) != {device} or kind not in ("cpu", "npu"):
        places = ", ".join(f"{name} is on {where}" for name, where in devices.items())
        raise call.definition.error(f"the arrays must all be on the host or on one NPU; {places}")
    return int(index or 0) if kind == "npu" else None


def _choose(call: KernelCall, table: Table | None, npu: int | None) -> Choice:
    """The call's own winner, else the nearest that is legal for it, else the first legal config."""
    problem, soc = call.problem, table.soc if table else DEFAULT_SOC
    target = make_target(table.backend, soc, table.cores, table.cache) if table else make_target()
    if npu is not None and (actual := chip(active.local_soc(npu) or soc).soc) != soc:
        table, target = None, make_target(DEVICE, actual)
    winners = [each for each in table.winners if each.problem.operation == problem.operation] if table else []

    def distance(winner: Winner) -> tuple[float, int]:
        return Operation[AnyProblem]().distance(problem, winner.problem), abs(winner.target.cores - target.cores)

    for winner in sorted(winners, key=distance):
        stale = is_stale(winner.provenance, winner.target.backend, call.definition.revision)
        withheld = table and ((target.simulated and not table.allow_estimates) or (stale and not table.allow_stale))
        if not (npu is not None and withheld) and call.is_legal(winner.config.knobs):
            exact = winner.problem == problem
            return Choice(problem, winner.target, winner.config, "exact" if exact else "nearest", winner, stale)
    if not (knobs := next(filter(call.is_legal, call.definition.configs()), None)):
        raise call.no_legal_config()
    return Choice(problem, target, Config(family=problem.operation, **knobs), "default")


def _prepare(call: KernelCall, table: Table | None) -> tuple[Choice, Run]:
    choice = _choose(call, table, npu := _npu_index(call))
    launch = call.launch(choice.config.knobs)
    if npu is None:
        return choice, partial(_simulate, launch, replace(choice.target, backend=EMBEDDED))
    from ascmm.runtime import launcher

    return choice, launcher.in_place(launch, choice.target.soc, npu)


def _simulate(launch: Launch, target: Target, arrays: Mapping[str, Any]) -> None:
    try:
        execute(sim.make_call(launch, target, {name: Buffer(as_numpy(array)) for name, array in arrays.items()}))
    except Fault as fault:
        raise AscmmError(f"{launch.kernel.__name__}: {fault}") from None
