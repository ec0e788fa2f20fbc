"""The decorator, and what it makes of a kernel: something to tune, and to call."""

import inspect
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ascmm.dispatch.counting import count_launch
from ascmm.errors import AscmmError, InputError
from ascmm.hardware import EMBEDDED
from ascmm.lookup import active
from ascmm.lookup.catalogue import Choice
from ascmm.lookup.table import Table
from ascmm.records import Config, Winner
from ascmm.search_spaces import registered
from ascmm.simulator import Unsupported
from ascmm.user_kernels import pickling
from ascmm.user_kernels.binding import bind, signature_without_derived, takes_number
from ascmm.user_kernels.call import KernelCall, outline
from ascmm.user_kernels.checking import compare, family_of
from ascmm.user_kernels.choosing import Run, ask_rules, choose, host_chip, prepare
from ascmm.user_kernels.definition import Definition, read_space
from ascmm.user_kernels.memory import as_numpy, is_array, overlaps

log = logging.getLogger(__name__)

REMEMBERED_CALLS = 1024
TUNING_OPTIONS = {"db", "backend", "soc", "cores", "cache", "trials", "sampler", "seed", "profile", "jobs", "devices"}
TUNING_OPTIONS |= {"ray", "time_budget_s", "trial_timeout_s", "retry_failed", "progress"}


def tunable(
    *,
    space: Mapping[str, Iterable[Any]] | None = None,
    configs: Iterable[Mapping[str, Any]] | None = None,
    outputs: str | Sequence[str],
    reference: Callable[..., Any],
    key: str | Sequence[str] = (),
    legal: Callable[..., Any] | None = None,
    blocks: Callable[..., int] | int | None = None,
    derive: Callable[..., Mapping[str, Any]] | None = None,
    tolerance: float | None = None,
    name: str = "",
    verify: bool = True,
) -> Callable[[Any], "Tunable"]:
    """Make an `@asc.jit` kernel tunable. Put it above `@asc.jit`.

    `space` lists the values of each knob, or `configs` lists whole configs. A knob is an argument of the kernel or of
    `derive`, or `blocks`, the launch's block count. `derive` gives further arguments of the kernel. A winner is kept
    for each value of the arguments in `key`, and each set of dtypes. `reference` gives the right `outputs` as numpy
    arrays, within a relative `tolerance`. Each function gets the arguments and knobs that it names.
    A call checks its config once for each new kind of arguments, unless `verify` is False.
    """

    def decorate(kernel: Any) -> Tunable:
        if not inspect.isfunction(getattr(kernel, "fn", None)):
            raise InputError(f"@ascmm.tunable goes above @asc.jit, and {getattr(kernel, '__name__', kernel)} has none")
        title = name or kernel.__name__
        values, listed = read_space(title, space, configs)
        keys, written = ([each] if isinstance(each, str) else list(each) for each in (key, outputs))
        functions = reference, legal, blocks, derive
        definition = Definition(kernel, title, values, listed, keys, written, *functions, tolerance, verify)
        definition.check()
        return Tunable(definition)

    return decorate


class Tunable:
    """A kernel whose knobs are chosen for it. Callers pass its other arguments."""

    def __init__(self, definition: Definition) -> None:
        update_wrapper(self, definition.kernel.fn, updated=())
        self.kernel, self.definition = definition.kernel, definition
        self._signature = None if definition.derive else definition.signature  # the first call shows what is derived
        self._names = tuple(definition.signature.parameters)
        # The kernel cannot write these: its check would fail.
        self._only_read = [name for name in definition.names("reference") if name not in definition.outputs]
        self._last_db: Path | None = None
        self._prepared: dict[Hashable, tuple[Choice, Run]] = {}

    def tune(self, *args: Any, **kwargs: Any) -> Winner:
        """Find the fastest config that is right for these arguments, and store it. The arrays are not changed.

        Further keywords are those of `ascmm.tune`, such as `db`, `backend` and `trials`.
        """
        arguments, options = self._bind(args, kwargs, TUNING_OPTIONS)
        if soc := host_chip.soc():  # a script that asks for the NPU gets the simulator
            options = {"soc": soc} | options | {"backend": EMBEDDED}
        call, db = KernelCall(self.definition, arguments), Path(options.get("db", "tuned.db")).absolute()
        try:
            with _tuning:
                return _tune(call, options)
        finally:
            if db.is_file():  # calls must learn of the failures too
                self._last_db = db
                active.reload(db)

    def lookup(self, *args: Any, **kwargs: Any) -> Choice:
        """The config that this call would try first, and where it comes from."""
        arguments, options = self._bind(args, kwargs, {"table"})
        return choose(KernelCall(self.definition, arguments), self._table(options.get("table")), checks=False)

    def knobs(self, config: Config) -> dict[str, Any]:
        """A config's knobs as `space` or `configs` wrote them. The config itself holds only whole numbers."""
        return self.definition.decoded(config.knobs)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Run on the NPU that holds the arrays, or else on the simulator. It never tunes.

        `table` is as for `ascmm.linear`; without one, it is the database of the last `tune` here.
        """
        if (torch := sys.modules.get("torch")) and torch.compiler.is_compiling():
            from ascmm.user_kernels.compiling import trace

            places = [str(place) for place, name in enumerate(self._names) if name in self._only_read]
            trace(self, args, kwargs, self._only_read + places * (self._signature is not None))
        else:
            self.launch(args, kwargs)

    def launch(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """The call itself, which `torch.compile` does not trace."""
        arguments, options = self._bind(args, kwargs, {"table"})
        table = self._table(options.get("table"))
        arrays = {}
        outlines: list[tuple] = []  # a launch depends only on these and on the overlaps
        for name, value in arguments.items():
            if type(value) is int or not is_array(value):
                outlines.append((type(value), value if type(value) is int else outline(value)))
            else:
                layout = value.strides if isinstance(value, np.ndarray) else (value.stride(), value.device)
                outlines.append((value.shape, value.dtype, layout))
                arrays[name] = value
        key = table and table.catalogue, overlaps(arrays), *outlines
        if not (prepared := self._prepared.get(key)):
            if len(self._prepared) >= REMEMBERED_CALLS:
                self._prepared.clear()
            prepared = self._prepared[key] = prepare(KernelCall(self.definition, arguments), table)
        for name in self.definition.outputs:
            if not isinstance(arrays[name], np.ndarray):  # or autograd would go on trusting a tensor that it has saved
                sys.modules["torch"].autograd.graph.increment_version(arrays[name])
            elif not arrays[name].flags.writeable:
                raise self.definition.error(f"the output {name} must be writable")
        choice, run = prepared
        run(arrays)
        count_launch(choice)

    def __getitem__(self, blocks: Any) -> NoReturn:
        raise self.definition.error("call it without [...]: its config gives the block count. PyAsc's own is .kernel")

    def _bind(self, args: tuple, kwargs: dict[str, Any], option_names: set[str]) -> tuple[dict, dict[str, Any]]:
        """The kernel's arguments and our options. Where both have a name, it is the kernel's."""
        names = self._names
        options = {name: kwargs.pop(name) for name in list(kwargs) if name in option_names and name not in names}
        if self._signature is None:
            self._signature = signature_without_derived(self.definition, args, kwargs)
            self._names = names = tuple(self._signature.parameters)
        if len(args) == len(names) and not kwargs:  # `bind` would take a third of a warm call
            arguments = dict(zip(names, args))  # noqa: B905
        else:
            arguments = bind(self.definition, self._signature, args, kwargs, option_names)
        for name, value in arguments.items():
            if getattr(value, "ndim", 1) == 0 and is_array(value) and takes_number(self.definition, name, value):
                arguments[name] = as_numpy(value)[()]
        return arguments, options

    def _table(self, table: active.TableLike) -> Table | None:
        return active.find(self._last_db if table is None else table, fallback="the first legal config")


_tuning = threading.Lock()  # a call is registered as a family, and the registry is shared by all threads


def _tune(call: KernelCall, options: dict[str, Any]) -> Winner:
    """The key's winner may come from other arguments. If it is wrong for these, they get a winner of their own."""
    from ascmm.autotune.tuning import tune  # the search takes a second to import

    name, soc = call.definition.name, None
    for problem in (call.problem, call.own_problem):
        search = partial(tune, [problem], families=[call.definition.family], **options)
        with registered(family_of(call, soc), pickling.dumps):
            outcome = search()
            if outcome.skipped and not outcome.new_trials:  # an earlier call's arguments may have been at fault
                outcome = search(retry_failed=True)
        if outcome.skipped:
            raise AscmmError(f"{name}: {outcome.skipped[0].reason}")
        winner, note, soc = outcome.results[0].winner, outcome.results[0].note, outcome.soc
        if note:
            log.warning("%s: its winner was %s", name, note)
        npu = None if winner.target.simulated else call.npu
        try:
            reason = compare(call, winner.config, winner.target, npu)
        except Unsupported:  # only a device can check it; the tuner has, if it ran trials on these arguments
            if outcome.new_trials or problem == call.own_problem:
                return winner
            continue
        # Record the verdict, so that the first call need not check it again.
        ask_rules(call, None, Choice(problem, winner.target, winner.config, "exact"), npu, lambda found=reason: found)
        if not reason:
            return winner
    raise AscmmError(f"{name}: the stored winner is wrong for these values: {reason}")
