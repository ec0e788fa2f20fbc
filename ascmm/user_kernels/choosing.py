"""Which config a call runs: the first candidate that the rules for a launch allow."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from ascmm.checks.reference import Arrays
from ascmm.errors import AscmmError
from ascmm.hardware import DEFAULT_SOC, DEVICE, EMBEDDED, Target, chip, make_target
from ascmm.lookup import active, rules
from ascmm.lookup.catalogue import Choice
from ascmm.lookup.table import Table
from ascmm.operations import Operation
from ascmm.problems import AnyProblem
from ascmm.provenance import is_stale
from ascmm.records import Config, Verdict, Winner
from ascmm.runtime import Launch
from ascmm.simulator import Fault
from ascmm.user_kernels.call import KernelCall
from ascmm.user_kernels.checking import compare, simulate
from ascmm.user_kernels.memory import host_bytes

MOST_UNTUNED = 8  # configs that a call checks, beyond those that passed in tuning

Run = Callable[[Mapping[str, Any]], None]  # takes the arrays by name


@dataclass
class HostChip:
    """What runs a call whose arrays are on the host. `ascmm run` puts its script's chip here."""

    soc: Callable[[], str | None]  # None leaves the choice to the caller
    run: Callable[[Launch, Target, Arrays], None]


host_chip = HostChip(lambda: None, simulate)


def ask_rules(call: KernelCall, table: Table | None, choice: Choice, npu: int | None, check: Any) -> str:
    runs_on = replace(choice.target, backend=EMBEDDED if npu is None else DEVICE)
    return rules.why_not(table, choice, runs_on, compare=check, form=(call.definition, call.form))


def choose(call: KernelCall, table: Table | None, *, checks: bool) -> Choice:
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
        reason = ask_rules(call, table, choice, call.npu, partial(check, choice) if checks else None)
        if reason in ("", rules.NOT_CHECKED):
            return choice
    if not any(map(call.is_legal, definition.configs())):
        raise call.no_legal_config()
    cause = reasons[0] if reasons else "each was found wrong before, in tuning or in a call"
    raise AscmmError(f"{definition.name}: no config is right for these arguments: {cause}")


def _candidates(call: KernelCall, table: Table | None) -> Iterator[Choice]:
    """The call's own winner, the nearest legal ones, or else the first legal config. Then others, in case they fail."""
    definition, own = call.definition, {call.own_problem, call.problem}
    target = table.target if table else make_target(soc=host_chip.soc() or DEFAULT_SOC)
    winners = [each for each in table.winners if each.config.family == definition.family] if table else []
    failures, passes = (table.catalogue.failures, table.catalogue.passes) if table else ([], [])
    # Ignore the failures of other problems for which nothing passed: their arguments were probably wrong.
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


def prepare(call: KernelCall, table: Table | None) -> tuple[Choice, Run]:
    choice = choose(call, table, checks=True)
    launch, sizes = call.launch(choice.config.knobs), call.region_bytes
    if call.npu is not None:
        from ascmm.runtime import launcher

        return choice, launcher.in_place(launch, choice.target.soc, call.npu)

    def run(arrays: Mapping[str, Any]) -> None:
        regions = {name: host_bytes(arrays[name], size) for name, size in sizes.items()}
        try:
            host_chip.run(launch, choice.target, regions)
        except Fault as fault:
            raise AscmmError(f"{launch.kernel.__name__}: {fault}") from None

    return choice, run
