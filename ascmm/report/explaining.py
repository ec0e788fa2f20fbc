"""Why a config won: what it beat and by how much, what bounds it, and what failed."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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


class Contender(NamedTuple):
    """A config beside the winner."""

    name: str  # `winner`, `rival`, `tied rival`, or that of a baseline
    config: Config | None
    latency_us: float
    spread_us: float | None  # these two are unknown where its trial is gone, as in a snapshot
    samples: int | None
    margin: float  # how much longer than the winner it takes, as a share of the winner's time
    differs: dict[str, Any]  # the knobs in which it differs from the winner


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
    trials: dict[Config, StoredTrial]  # in the order in which the configs were first tried
    winner: Contender | None = None
    rivals: Sequence[Contender] = ()  # the fastest first
    baselines: Sequence[Contender] = ()
    bounding_pipe: str = ""
    pipe_shares: Mapping[str, float] = field(default_factory=dict)
    note: str = ""  # what the winner's check left out

    @property
    def contenders(self) -> list[Contender]:
        return [self.winner, *self.rivals, *self.baselines] if self.winner else []

    @property
    def tied_with(self) -> Contender | None:
        return next((each for each in self.rivals if each.name == "tied rival"), None)

    @property
    def failures(self) -> list[Failure]:
        return group_failures((row.status, row.reason, each) for each, row in self.trials.items() if row.status != "ok")

    @property
    def summary(self) -> str:
        tried = len(self.trials)
        if not self.winner:
            return f"No winner: {sum(len(each.subjects) for each in self.failures)} of {tried} configs failed."
        if not self.rivals:
            return "No other config passed." if tried > 1 else "This file holds no trial of another config."
        rival = self.tied_with or self.rivals[0]
        named, margin = words.contrast(rival.config or VENDOR, self.winner.config), rival.margin
        if self.tied_with:
            return f"Tied with {named} ({margin:+.1%}): the timings cannot tell them apart."
        if margin < 0:
            return f"{named} was faster ({margin:+.1%}), but the run's options ruled it out, or its lead did not hold."
        return f"The fastest of {tried} configs. The next, {named}, takes {words.percent(margin, 1)} longer."

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.problem.to_dict(),
            **self.target.to_dict(),
            "summary": self.summary,
            "winner": self.winner and self.winner._asdict(),
            "rivals": [each._asdict() for each in self.rivals],
            "baselines": [each._asdict() for each in self.baselines],
            "tied_with": self.tied_with and self.tied_with.config,
            "bounding_pipe": self.bounding_pipe,
            "pipe_shares": self.pipe_shares,
            "note": self.note or None,
            "tried": len(self.trials),
            "failures": [
                {"status": status, "reason": reason, "config": failed[-1], "configs": len(failed)}
                for status, reason, failed in self.failures
            ],
        }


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
        trials = self._trials(problem, winner)
        if not winner:
            return Explanation(problem, self._target, trials)
        timed = {config: row for config, row in trials.items() if row.status == "ok"}
        own = timed.pop(winner.config, None)
        best = _contender(winner, "winner", winner.config, own, winner.latency_us)._replace(spread_us=winner.spread_us)
        fastest = sorted(timed, key=lambda config: timed[config].latency_us)[:RIVALS]
        rivals = [_contender(winner, "rival", config, timed[config], timed[config].latency_us) for config in fastest]
        if winner.tied and rivals:  # on a device, the finalists are those with the most samples
            finalist = max(rivals, key=lambda rival: rival.samples or 0)
            rivals[rivals.index(finalist)] = finalist._replace(name="tied rival")
        facts = winner.bounding_pipe, json.loads(own.pipe_shares) if own else {}, own.reason if own else ""
        return Explanation(problem, self._target, trials, best, rivals, list(self._baselines(winner, trials)), *facts)

    def _trials(self, problem: AnyProblem, winner: Winner | None) -> dict[Config, StoredTrial]:
        """Each config's latest trial, or the one that found it wrong. Other toolchains and kernels are left out."""
        with self._store.reading() as connection:  # a shape at a time, so that a run's commits need not wait
            found = connection.exec_driver_sql(_TRIALS, (row_id(self._target), row_id(problem))).all()
        rows = [row for row in map(StoredTrial._make, found) if row.provenance_id in self._provenances]
        if not rows:
            return {}
        toolchain = replace(winner.provenance, kernel="") if winner else self._toolchains[rows[-1].provenance_id]
        alike = {key for key, each in self._toolchains.items() if each == toolchain}
        rows = [row for row in rows if row.provenance_id in alike]
        # Of each family, the kernel of its latest trial counts, or that of the winner.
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
            timed = trials if timed_on == problem else self._trials(timed_on, winner) if latency_us else {}
            row = timed.get(config) if config else None
            name += f", timed as {as_matmul(timed_on).dtype}" if timed_on != problem else ""
            if row and row.status == "ok":
                yield _contender(winner, name, config, row, latency_us or row.latency_us)
            elif latency_us:
                yield _contender(winner, name, config, None, latency_us)


def _contender(winner: Winner, name: str, config: Config | None, row: StoredTrial | None, time_us: float) -> Contender:
    spread_us = samples = None
    if row:
        samples_us = json.loads(row.samples_us) or [row.latency_us]
        low, _, high = quantiles(samples_us, method="inclusive") if len(samples_us) > 1 else (0, 0, 0)
        spread_us, samples = high - low, len(samples_us)
    differs = words.differences(config, winner.config) if config else {}
    return Contender(name, config, time_us, spread_us, samples, time_us / winner.latency_us - 1, differs)


def explanations(store: Store, subject: AnyProblem | str, **wanted: Any) -> list[Explanation]:
    """Of one problem; or, given the name of a user's kernel or a plugin's operation, of each of its problems."""
    found = _find_kernel(store, subject, wanted) if isinstance(subject, str) else _find_problem(store, subject, wanted)
    explainers = {target: Explainer(store, target) for target in set(found.values())}
    winners = {(winner.problem, winner.target): winner for winner in store.winners()}
    return [explainers[target].explain(problem, winners.get((problem, target))) for problem, target in found.items()]


def _find_problem(store: Store, problem: AnyProblem, wanted: dict[str, Any]) -> dict[AnyProblem, Target]:
    """Its fields need only tell it from the others of its sizes."""
    is_matmul, sizes = isinstance(problem, Problem), words.sizes(problem)
    held = _tuned(store, lambda each: words.sizes(each) == sizes if is_matmul else each == problem)
    targets, named = _targets(store, held, wanted), _options(problem)
    fitting = [problem] if problem in targets else [each for each in targets if named <= _options(each)]
    if len(fitting) > 1:
        choices = "".join(f"\n  {' '.join(sorted(_options(each)))}" for each in fitting[:20])
        raise InputError(f"{store.path} holds {len(fitting)} problems of {sizes}. Add one of:{choices}")
    if not fitting:
        raise _no_result(store, str(problem), wanted, [f"{each} on {target}" for each, target in held])
    return {fitting[0]: targets[fitting[0]]}


def _find_kernel(store: Store, name: str, wanted: dict[str, Any]) -> dict[AnyProblem, Target]:
    held = _tuned(store, lambda each: not isinstance(each, Problem))
    own = [(problem, target) for problem, target in held if problem.operation in (name, USER_KERNEL + name)]
    if not (targets := _targets(store, own, wanted)):
        kernels = dict.fromkeys(f"{each.operation.removeprefix(USER_KERNEL)} on {target}" for each, target in held)
        raise _no_result(store, f"the kernel {name}", wanted, list(kernels))
    return targets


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
    """The problems that were tuned, and where. One that only served to time another's hand rule is left out."""
    with store.reading() as connection:
        problems, targets = records_by_id(connection, Problem), records_by_id(connection, Target)
        alike = [key for key, each in problems.items() if is_wanted(each)]

        def pairs(table: Table) -> set[tuple[AnyProblem, Target]]:
            query = select(*table.c["problem_id", "target_id"]).where(table.c.problem_id.in_(alike)).distinct()
            return {(problems[key], targets[at]) for key, at in connection.execute(query) if at in targets}

        won, tried, listed = map(pairs, (schema.winners, schema.trials, schema.shapes))
    stand_ins = {(rule[0], target) for each, target in won if (rule := hand_rule(each, target))}
    return sorted(won | (tried - (stand_ins - listed)))
