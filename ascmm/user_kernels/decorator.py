"""The decorator, and what it makes of a kernel: which config a call runs, and how it is tuned."""

import inspect
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ascmm.dispatch.counting import count_launch
from ascmm.errors import AscmmError, InputError
from ascmm.hardware import DEFAULT_SOC, DEVICE, EMBEDDED, chip, make_target
from ascmm.lookup import active, rules
from ascmm.lookup.catalogue import Choice
from ascmm.lookup.table import Table
from ascmm.operations import Operation
from ascmm.provenance import is_stale
from ascmm.records import AnyProblem, Config, Verdict, Winner
from ascmm.search_spaces import registered
from ascmm.simulator import Fault, Unsupported
from ascmm.user_kernels.call import KernelCall
from ascmm.user_kernels.checking import compare, family_of, simulate
from ascmm.user_kernels.definition import Definition, knob_values
from ascmm.user_kernels.memory import host_bytes, is_array, overlaps

log = logging.getLogger(__name__)

MOST_UNTUNED = 8  # configs that a call checks, beyond those that passed in tuning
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
    verify: bool = True,
) -> Callable[[Any], "Tunable"]:
    """Make an `@asc.jit` kernel tunable. Put it above `@asc.jit`.

    `space` lists the values of each knob: an argument of the kernel, or `blocks`, the launch's block count. A winner
    is kept for each value of the arguments in `key`, and each set of dtypes. `reference` gives the right `outputs`
    as numpy arrays, within a relative `tolerance`. It, `legal` and `blocks` get the arguments and knobs they name.
    A call checks its config once for each new kind of arguments, unless `verify` is False.
    """

    def decorate(kernel: Any) -> Tunable:
        if not inspect.isfunction(getattr(kernel, "fn", None)):
            raise InputError(f"@ascmm.tunable goes above @asc.jit, and {getattr(kernel, '__name__', kernel)} has none")
        title = name or kernel.__name__
        if not isinstance(space, Mapping):
            raise InputError(f'{title}: space gives each knob its values, as in {{"tile": [128, 256]}}')
        values = {knob: knob_values(title, knob, listed) for knob, listed in space.items()}
        keys, written = ([each] if isinstance(each, str) else list(each) for each in (key, outputs))
        return Tunable(Definition(kernel, title, values, keys, written, reference, legal, blocks, tolerance, verify))

    return decorate


class Tunable:
    """A kernel whose knobs are chosen for it. Callers pass its other arguments."""

    def __init__(self, definition: Definition) -> None:
        update_wrapper(self, definition.kernel.fn, updated=())
        self.kernel, self.definition = definition.kernel, definition
        self._names = tuple(definition.signature.parameters)
        self._last_db: Path | None = None
        self._prepared: dict[Hashable, tuple[Choice, Run]] = {}

    def tune(self, *args: Any, **kwargs: Any) -> Winner:
        """Find the fastest config that is right for these arguments, and store it. The arrays are not changed.

        Further keywords are those of `ascmm.tune`, such as `db`, `backend` and `trials`.
        """
        arguments, options = self._bind(args, kwargs, TUNING_OPTIONS)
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
        return _choose(KernelCall(self.definition, arguments), self._table(options.get("table")), checks=False)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Run on the NPU that holds the arrays, or else on the simulator. It never tunes.

        `table` is as for `ascmm.linear`; without one, it is the database of the last `tune` here.
        """
        arguments, options = self._bind(args, kwargs, {"table"})
        table = self._table(options.get("table"))
        arrays = {}
        outlines: list[tuple] = []  # with the overlaps, all on which a launch can depend
        for name, value in arguments.items():
            if type(value) is int or not is_array(value):
                outlines.append((type(value), value if value.__hash__ else repr(value)))
            else:
                layout = value.strides if isinstance(value, np.ndarray) else (value.stride(), value.device)
                outlines.append((value.shape, value.dtype, layout))
                arrays[name] = value
        key = table and table.catalogue, overlaps(arrays), *outlines
        if not (prepared := self._prepared.get(key)):
            if len(self._prepared) >= REMEMBERED_CALLS:
                self._prepared.clear()
            prepared = self._prepared[key] = _prepare(KernelCall(self.definition, arguments), table)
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
        if len(args) == len(names) and not kwargs:  # `bind` would take a third of a warm call
            return dict(zip(names, args)), options  # noqa: B905
        try:
            bound = self.definition.signature.bind(*args, **kwargs)
        except TypeError as error:
            hint = f". Options: {', '.join(sorted(option_names))}" * ("keyword" in str(error))
            raise self.definition.error(f"{error}; it takes {', '.join(names)}, and no knob{hint}") from None
        bound.apply_defaults()
        return bound.arguments, options

    def _table(self, table: active.TableLike) -> Table | None:
        return active.find(self._last_db if table is None else table, fallback="the first legal config")


_tuning = threading.Lock()  # the family that stands for a call is known to the whole process


def _tune(call: KernelCall, options: dict[str, Any]) -> Winner:
    """The key's winner may come from other arguments. If it is wrong for these, they get a winner of their own."""
    from ascmm.autotune.tuning import tune  # the search takes a second to import

    name, soc = call.definition.name, None
    for problem in (call.problem, call.own_problem):
        search = partial(tune, [problem], families=[call.definition.family], **options)
        with registered(family_of(call, soc)):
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
        except Unsupported:  # only the tuner's device can judge it, and has done so if it has seen these arguments
            if outcome.new_trials or problem == call.own_problem:
                return winner
            continue
        # Calls need not check it again.
        _why_not(call, None, Choice(problem, winner.target, winner.config, "exact"), npu, lambda found=reason: found)
        if not reason:
            return winner
    raise AscmmError(f"{name}: the stored winner is wrong for these values: {reason}")


def _why_not(call: KernelCall, table: Table | None, choice: Choice, npu: int | None, check: Any) -> str:
    runs_on = replace(choice.target, backend=EMBEDDED if npu is None else DEVICE)
    return rules.why_not(table, choice, runs_on, compare=check, form=(call.definition, call.form))


def _choose(call: KernelCall, table: Table | None, *, checks: bool) -> Choice:
    """The first candidate that is right. Without `checks`, the first that is not known to be wrong."""
    definition, reasons = call.definition, []

    def check(choice: Choice) -> str | None:
        if not definition.verify:
            return None
        if call.npu is not None and sys.modules["torch"].npu.is_current_stream_capturing():
            raise definition.error("a config cannot be checked in a graph capture; make this call once before it")
        reasons.append(compare(call, choice.config, choice.target, call.npu))
        return reasons[-1]

    for choice in _candidates(call, table):
        reason = _why_not(call, table, choice, call.npu, partial(check, choice) if checks else None)
        if reason in ("", rules.NOT_CHECKED):
            return choice
    if not any(map(call.is_legal, definition.configs())):
        raise call.no_legal_config()
    cause = reasons[0] if reasons else "each was found wrong before, in tuning or in a call"
    raise AscmmError(f"{definition.name}: no config is right for these arguments: {cause}")


def _candidates(call: KernelCall, table: Table | None) -> Iterator[Choice]:
    """The call's own winner, the nearest legal ones, or else the first legal config. Then others, in case they fail."""
    definition, own = call.definition, {call.own_problem, call.problem}
    target = table.target if table else make_target()
    winners = [each for each in table.winners if each.config.family == definition.family] if table else []
    failures, passes = (table.catalogue.failures, table.catalogue.passes) if table else ([], [])
    # Where another problem has no winner at all, its arguments were the likely fault, and not the configs.
    judged = own | {winner.problem for winner in winners}
    failures = [each for each in failures if each.provenance.kernel == definition.revision and each.problem in judged]
    if call.npu is not None and (soc := chip(active.local_soc(call.npu) or DEFAULT_SOC).soc) != target.soc:
        winners, target = [], make_target(DEVICE, soc)

    def distance(found: Winner | Verdict) -> tuple[bool, float, int]:
        apart = Operation[AnyProblem]().distance(call.problem, found.problem)
        return found.problem != call.own_problem, apart, abs(found.target.cores - target.cores)

    def may_run(config: Config, exact: bool = False) -> bool:
        failed = any(each.config == config and (not exact or each.problem == call.own_problem) for each in failures)
        return not failed and call.is_legal(config.knobs)

    has_winner = False
    for winner in sorted(winners, key=distance):
        if may_run(winner.config, exact := winner.problem in own):
            stale, has_winner = is_stale(winner.provenance, winner.target.backend, definition.revision), True
            problem = winner.problem if exact else call.problem
            yield Choice(problem, winner.target, winner.config, "exact" if exact else "nearest", winner, stale)
    passes = sorted((each for each in passes if each.config.family == definition.family), key=distance)
    passed = filter(may_run, dict.fromkeys(each.config for each in passes))
    untuned = filter(may_run, (Config(family=definition.family, **knobs) for knobs in definition.configs()))
    for config in chain(islice(untuned, 0 if has_winner else 1), passed, islice(untuned, MOST_UNTUNED)):
        yield Choice(call.problem, target, config, "default")


def _prepare(call: KernelCall, table: Table | None) -> tuple[Choice, Run]:
    choice = _choose(call, table, checks=True)
    launch, sizes = call.launch(choice.config.knobs), call.region_bytes
    if call.npu is not None:
        from ascmm.runtime import launcher

        return choice, launcher.in_place(launch, choice.target.soc, call.npu)

    def run(arrays: Mapping[str, Any]) -> None:
        try:
            simulate(launch, choice.target, {name: host_bytes(arrays[name], size) for name, size in sizes.items()})
        except Fault as fault:
            raise AscmmError(f"{launch.kernel.__name__}: {fault}") from None

    return choice, run
