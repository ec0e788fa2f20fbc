"""Why a config won: what it beat and by how much, what bounds it, and what failed."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from statistics import quantiles
from typing import Any, NamedTuple

from sqlalchemy import Table, select

from ascmm.db import schema
from ascmm.db.rows import parse_config, row_id
from ascmm.db.store import Store, driver, records_by_id
from ascmm.db.verdicts import failed_rows
from ascmm.errors import InputError
from ascmm.hardware import BACKENDS, Target, chip
from ascmm.problems import OPTION_FIELDS, AnyProblem, Problem, as_matmul
from ascmm.records import VENDOR, Config, Provenance, Winner
from ascmm.report import words
from ascmm.search_spaces import cann_default, hand_rule
from ascmm.search_spaces.registry import USER_KERNEL

RIVALS = 3
_NUMBER = re.compile(r"(?<![A-Za-z])\d+(\.\d+)?(e[-+]?\d+)?")  # but not the 0 of L0B


class StoredTrial(NamedTuple):
    json: str  # its config
    config_id: int
    provenance_id: int
    status: str
    latency_us: float
    reason: str
    samples_us: str  # these two are JSON, parsed only for the few trials that are shown
    pipe_shares: str


_TRIALS = f"""SELECT {", ".join(StoredTrial._fields)} FROM trials JOIN configs ON configs.id = config_id
              WHERE target_id = ? AND problem_id = ? ORDER BY at_ns, uuid"""


@dataclass(frozen=True)
class Contender:
    config: Config | None
    latency_us: float
    spread_us: float | None = None  # these two are unknown where its trial is gone, as in a snapshot
    samples: int | None = None
    name: str = ""  # of a baseline


class Failure(NamedTuple):
    """Failed trials whose reasons differ only in their numbers. The last of them is the example."""

    status: str
    reason: str
    subjects: list[Any]  # of each trial: its config where one shape is explained, and otherwise its problem


def group_failures(trials: Iterable[tuple[str, str, Any]]) -> list[Failure]:
    """From each trial's status, reason and subject. The most frequent comes first."""
    kinds = defaultdict(list)
    for status, reason, subject in trials:
        kinds[status, _NUMBER.sub("#", reason)].append((reason, subject))
    failures = (Failure(status, alike[-1][0], [each for _, each in alike]) for (status, _), alike in kinds.items())
    return sorted(failures, key=lambda failure: -len(failure.subjects))


@dataclass(frozen=True)
class Explanation:
    problem: AnyProblem
    target: Target
    tried: int  # configs
    failures: list[Failure]
    winner: Contender | None = None
    rivals: list[Contender] = field(default_factory=list)  # the fastest first
    baselines: list[Contender] = field(default_factory=list)
    tied_with: Contender | None = None
    bounding_pipe: str = ""
    pipe_shares: Mapping[str, float] = field(default_factory=dict)
    note: str = ""  # what the winner's check left out

    @property
    def timings(self) -> list[tuple[str, Contender]]:
        """The winner, its rivals and the baselines, each with the name of its role."""
        rivals = (("tied rival" if each is self.tied_with else "rival", each) for each in self.rivals)
        return (
            [("winner", self.winner), *rivals, *((each.name, each) for each in self.baselines)] if self.winner else []
        )

    def differences(self, other: Contender) -> dict[str, Any]:
        """The knobs in which it differs from the winner."""
        assert self.winner and self.winner.config
        return words.differences(other.config, self.winner.config) if other.config else {}

    def margin(self, other: Contender) -> float:
        """How much longer than the winner it takes, as a share of the winner's time."""
        assert self.winner
        return other.latency_us / self.winner.latency_us - 1

    @property
    def summary(self) -> str:
        if not self.winner:
            return f"No winner: {sum(len(each.subjects) for each in self.failures)} of {self.tried} configs failed."
        if not self.rivals:
            return "No other config passed." if self.tried > 1 else "This file holds no trial of another config."
        rival = self.tied_with or self.rivals[0]
        named, margin = words.contrast(rival.config or VENDOR, self.winner.config), self.margin(rival)
        if self.tied_with:
            return f"Tied with {named} ({margin:+.1%}): the timings cannot tell them apart."
        if margin < 0:
            return f"{named} was faster ({margin:+.1%}), but the run's options ruled it out, or its lead did not hold."
        return f"The fastest of {self.tried} configs. The next, {named}, takes {words.percent(margin, 1)} longer."


class Explainer:
    """Reads trials as plain rows, not as records, because a page explains thousands of shapes."""

    def __init__(self, store: Store, target: Target) -> None:
        self._store, self._target = store, target
        with store.reading() as connection:
            self._provenances = records_by_id(connection, Provenance)
            failed = failed_rows(driver(connection), f"target_id = {row_id(target)} AND status = 'wrong'")
            self._wrong = {row[1:4] for row in failed}
        self._toolchains = {key: replace(each, kernel="") for key, each in self._provenances.items()}

    def explain(self, problem: AnyProblem, winner: Winner | None) -> Explanation:
        trials = self.trials(problem, winner)
        failures = group_failures((row.status, row.reason, each) for each, row in trials.items() if row.status != "ok")
        if not winner:
            return Explanation(problem, self._target, len(trials), failures)
        timed = {config: row for config, row in trials.items() if row.status == "ok"}
        own = timed.pop(winner.config, None)
        best = Contender(winner.config, winner.latency_us, winner.spread_us, own and _timing(None, own).samples)
        rivals = [
            _timing(config, timed[config]) for config in sorted(timed, key=lambda each: timed[each].latency_us)[:RIVALS]
        ]
        # On a device, the finalists are those with the most samples.
        tied_with = max(rivals, key=lambda rival: rival.samples or 0, default=None) if winner.tied else None
        baselines = list(self._baselines(winner, trials))
        facts = winner.bounding_pipe, json.loads(own.pipe_shares) if own else {}, own.reason if own else ""
        return Explanation(problem, self._target, len(trials), failures, best, rivals, baselines, tied_with, *facts)

    def trials(self, problem: AnyProblem, winner: Winner | None) -> dict[Config, StoredTrial]:
        """Each config's latest trial, or the one that found it wrong. Other toolchains and kernels are left out."""
        with self._store.reading() as connection:  # a shape at a time, so that a run's commits need not wait
            found = connection.exec_driver_sql(_TRIALS, (row_id(self._target), row_id(problem))).all()
        rows = [row for row in map(StoredTrial._make, found) if row.provenance_id in self._provenances]
        if not rows:
            return {}
        toolchain = replace(winner.provenance, kernel="") if winner else self._toolchains[rows[-1].provenance_id]
        alike = {key for key, each in self._toolchains.items() if each == toolchain}
        rows = [row for row in rows if row.provenance_id in alike]
        current = {parse_config(row.json).family: self._provenances[row.provenance_id] for row in rows}
        current |= {winner.config.family: winner.provenance} if winner else {}
        rows = [row for row in rows if self._provenances[row.provenance_id] in current.values()]
        wrong = (row for row in rows if (row_id(problem), row.config_id, row.provenance_id) in self._wrong)
        return {parse_config(row.json): row for row in [*rows, *(row for row in wrong if row.status == "wrong")]}

    def _baselines(self, winner: Winner, trials: dict[Config, StoredTrial]) -> Iterable[Contender]:
        problem = winner.problem
        for name, baseline, latency_us in (
            (words.VENDORS_OP, (problem, VENDOR), winner.vendor_us),
            (words.baseline_name(problem), hand_rule(problem, self._target), winner.baseline_us),
            ("CANN's default tiling", cann_default(problem, self._target), None),
        ):
            timed_on, config = baseline or (problem, None)
            timed = trials if timed_on == problem else self.trials(timed_on, winner) if latency_us else {}
            row = timed.get(config) if config else None
            name += f", timed as {as_matmul(timed_on).dtype}" if timed_on != problem else ""
            if row and row.status == "ok":
                yield replace(_timing(config, row), name=name, latency_us=latency_us or row.latency_us)
            elif latency_us:
                yield Contender(config, latency_us, name=name)


def _timing(config: Config | None, row: StoredTrial) -> Contender:
    samples_us = json.loads(row.samples_us) or [row.latency_us]
    low, _, high = quantiles(samples_us, method="inclusive") if len(samples_us) > 1 else (0, 0, 0)
    return Contender(config, row.latency_us, high - low, len(samples_us))


def find_tuned(store: Store, problem: AnyProblem, **wanted: Any) -> tuple[AnyProblem, Target, Winner | None]:
    """The problem, where it was tuned, and its winner there. Its fields need only tell it from others of its size."""

    def sizes(each: AnyProblem) -> Any:
        return (each.m, each.n, each.k) if isinstance(each, Problem) else each

    held = _tuned(store, lambda each: sizes(each) == sizes(problem))
    targets = _targets(store, held, wanted)
    named = _options(problem)
    fitting = [problem] if problem in targets else [each for each in targets if named <= _options(each)]
    if len(fitting) > 1:
        choices = "".join(f"\n  {' '.join(sorted(_options(each)))}" for each in fitting[:20])
        raise InputError(f"{store.path} holds {len(fitting)} problems of {words.sizes(problem)}. Add one of:{choices}")
    if not fitting:
        raise _no_result(store, str(problem), wanted, [f"{each} on {target}" for each, target in held])
    target = targets[found := fitting[0]]
    return found, target, next((winner for winner in store.winners(target) if winner.problem == found), None)


def explain_kernel(store: Store, name: str, **wanted: Any) -> list[Explanation]:
    """For each key of a user's kernel, or each problem of a plugin's operation."""
    held = _tuned(store, lambda each: not isinstance(each, Problem))
    own = [(problem, target) for problem, target in held if problem.operation in (name, USER_KERNEL + name)]
    if not (targets := _targets(store, own, wanted)):
        kernels = dict.fromkeys(f"{each.operation.removeprefix(USER_KERNEL)} on {target}" for each, target in held)
        raise _no_result(store, f"the kernel {name}", wanted, list(kernels))
    explainers = {target: Explainer(store, target) for target in set(targets.values())}
    winners = {(winner.problem, winner.target): winner for winner in store.winners()}
    return [explainers[target].explain(problem, winners.get((problem, target))) for problem, target in targets.items()]


def _options(problem: AnyProblem) -> set[str]:
    """The command-line options that name this problem, beside its sizes."""
    if not isinstance(problem, Problem):
        return set()
    usual = Problem(1, 1, 1, problem.dtype).to_dict() | {"dtype": OPTION_FIELDS["dtype"].default}
    unusual = {name: value for name in OPTION_FIELDS if (value := getattr(problem, name)) != usual[name]}
    return {f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in unusual.items()}


def _targets(store: Store, held: list[tuple[AnyProblem, Target]], wanted: dict[str, Any]) -> dict[AnyProblem, Target]:
    """For each problem, the target that a lookup would take: closest to a device, cold, and with the most cores."""
    wanted = wanted | {"soc": wanted.get("soc") and chip(wanted["soc"]).soc}
    found = [pair for pair in held if all(value in (None, getattr(pair[1], name)) for name, value in wanted.items())]
    if len(chips := sorted({target.soc for _, target in found})) > 1:
        raise InputError(f"{store.path} holds this for several chips; choose a soc of {', '.join(chips)}")
    found.sort(key=lambda pair: (pair[0], BACKENDS.index(pair[1].backend), pair[1].cache == "cold", pair[1].cores))
    return dict(found)


def _no_result(store: Store, subject: str, wanted: dict[str, Any], held: list[str]) -> InputError:
    asked = "".join(f", {name} {value}" for name, value in wanted.items() if value)
    others = "".join(f"\n  {words.printable(each)}" for each in held[:20])
    return InputError(f"{store.path} holds no result for {subject}{asked}" + (others and f". It holds:{others}"))


def _tuned(store: Store, is_wanted: Callable[[AnyProblem], bool]) -> list[tuple[AnyProblem, Target]]:
    """The problems that were tuned, and where. One on which another's hand rule was timed does not count."""
    with store.reading() as connection:
        problems, targets = records_by_id(connection, Problem), records_by_id(connection, Target)
        alike = [key for key, each in problems.items() if is_wanted(each)]

        def pairs(table: Table) -> set[tuple[AnyProblem, Target]]:
            query = select(*table.c["problem_id", "target_id"]).where(table.c.problem_id.in_(alike)).distinct()
            return {(problems[key], targets[at]) for key, at in connection.execute(query) if at in targets}

        won, tried, listed = map(pairs, (schema.winners, schema.trials, schema.shapes))
    stand_ins = {(rule[0], target) for each, target in won if (rule := hand_rule(each, target))}
    return sorted(won | (tried - (stand_ins - listed)))
