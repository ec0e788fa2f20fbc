"""Why a config won: what it beat and by how much, what bounds it, and what failed."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from statistics import quantiles
from typing import Any, NamedTuple

from ascmm.db.rows import parse_config, row_id
from ascmm.db.store import Store, driver, records_by_id
from ascmm.db.verdicts import failed_rows
from ascmm.errors import InputError
from ascmm.hardware import BACKENDS, Target, chip
from ascmm.problems import OPTION_FIELDS, AnyProblem, Problem, as_matmul
from ascmm.records import VENDOR, Config, Provenance, Winner
from ascmm.report import words
from ascmm.report.results import problems_by_id, query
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


def group_failures(trials: Iterable[tuple[str, str, Any]]) -> list[tuple[str, str, list[Any]]]:
    """Each trial is a status, a reason and a subject, such as its config. Reasons that differ only in numbers are one.

    A group has the last of its reasons, and all of its subjects. The largest comes first.
    """
    kinds = defaultdict(list)
    for status, reason, subject in trials:
        kinds[status, _NUMBER.sub("#", reason)].append((reason, subject))
    groups = ((status, alike[-1][0], [each for _, each in alike]) for (status, _), alike in kinds.items())
    return sorted(groups, key=lambda group: -len(group[2]))


class TrialLog:
    """The trials of one target. They stay plain rows, not records, because a page explains thousands of shapes."""

    def __init__(self, store: Store, target: Target) -> None:
        self._store, self.target = store, target
        with store.reading() as connection:
            self._provenances = records_by_id(connection, Provenance)
            failed = failed_rows(driver(connection), f"target_id = {row_id(target)} AND status = 'wrong'")
        self._wrong = {row[1:4] for row in failed}
        self._toolchains = {key: replace(each, kernel="") for key, each in self._provenances.items()}

    def trials(self, problem: AnyProblem, winner: Winner | None) -> dict[Config, StoredTrial]:
        """Each config's latest trial, or the one that found it wrong, in the order in which they were first tried.

        Trials under another toolchain or kernel than the winner's are left out. With no winner, the latest counts.
        """
        found = query(self._store, _TRIALS, self.target, problem)  # a shape at a time, so that commits need not wait
        if not (rows := [row for row in map(StoredTrial._make, found) if row.provenance_id in self._provenances]):
            return {}
        toolchain = replace(winner.provenance, kernel="") if winner else self._toolchains[rows[-1].provenance_id]
        alike = {key for key, each in self._toolchains.items() if each == toolchain}
        rows = [row for row in rows if row.provenance_id in alike]
        current = {parse_config(row.json).family: self._provenances[row.provenance_id] for row in rows}
        current |= {winner.config.family: winner.provenance} if winner else {}
        rows = [row for row in rows if self._provenances[row.provenance_id] in current.values()]
        wrong = (row for row in rows if (row_id(problem), row.config_id, row.provenance_id) in self._wrong)
        return {parse_config(row.json): row for row in [*rows, *(row for row in wrong if row.status == "wrong")]}


class Explanation:
    def __init__(self, log: TrialLog, problem: AnyProblem, winner: Winner | None) -> None:
        self.problem, self.target, self.trials = problem, log.target, log.trials(problem, winner)
        failed = ((row.status, row.reason, config) for config, row in self.trials.items() if row.status != "ok")
        self.failures = group_failures(failed)
        timed = {config: row for config, row in self.trials.items() if row.status == "ok"}
        own = timed.pop(winner.config, None) if winner else None
        self.bounding_pipe = winner.bounding_pipe if winner else ""
        self.pipe_shares: dict[str, float] = json.loads(own.pipe_shares) if own else {}
        self.note = own.reason if own else ""  # what the winner's check left out

        self.winner = winner and _contender(winner, "winner", winner.config, own, winner.latency_us)
        self.rivals = _rivals(winner, timed) if winner else []
        self.baselines = list(_baselines(winner, log, self.trials)) if winner else []
        self.contenders = [self.winner, *self.rivals, *self.baselines] if self.winner else []
        self.tied_with = next((each for each in self.rivals if each.name == "tied rival"), None)

    @property
    def summary(self) -> str:
        tried = len(self.trials)
        if not self.winner:
            return f"No winner: {sum(len(failed) for *_, failed in self.failures)} of {tried} configs failed."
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


def _rivals(winner: Winner, timed: dict[Config, StoredTrial]) -> list[Contender]:
    """The fastest first."""
    fastest = sorted(timed, key=lambda config: timed[config].latency_us)[:RIVALS]
    rivals = [_contender(winner, "rival", config, timed[config], timed[config].latency_us) for config in fastest]
    finalist = max(rivals, key=lambda rival: rival.samples or 0, default=None)  # on a device, it has the most samples
    return [rival._replace(name="tied rival") if winner.tied and rival is finalist else rival for rival in rivals]


def _baselines(winner: Winner, log: TrialLog, trials: dict[Config, StoredTrial]) -> Iterator[Contender]:
    problem = winner.problem
    for name, baseline, latency_us in (
        (words.VENDORS_OP, (problem, VENDOR), winner.vendor_us),
        (words.baseline_name(problem), hand_rule(problem, log.target), winner.baseline_us),
        ("CANN's default tiling", cann_default(problem, log.target), None),
    ):
        timed_on, config = baseline or (problem, None)
        timed = trials if timed_on == problem else log.trials(timed_on, winner) if latency_us else {}
        row = timed[config] if config in timed and timed[config].status == "ok" else None
        name += f", timed as {as_matmul(timed_on).dtype}" if timed_on != problem else ""
        if time_us := latency_us or (row and row.latency_us):
            yield _contender(winner, name, config, row, time_us)


def _contender(winner: Winner, name: str, config: Config | None, row: StoredTrial | None, time_us: float) -> Contender:
    samples_us = (json.loads(row.samples_us) or [row.latency_us]) if row else []
    low, _, high = quantiles(samples_us, method="inclusive") if len(samples_us) > 1 else (0, 0, 0)
    spread_us = winner.spread_us if name == "winner" else high - low if row else None
    margin, differs = time_us / winner.latency_us - 1, words.differences(config, winner.config) if config else {}
    return Contender(name, config, time_us, spread_us, len(samples_us) or None, margin, differs)


def explanations(store: Store, subject: AnyProblem | str, **wanted: Any) -> list[Explanation]:
    """Of one problem; or, given the name of a user's kernel or a plugin's operation, of each of its problems.

    A problem's fields need only tell it from the others of its sizes.
    """
    if isinstance(subject, str):
        held = _tuned(store, lambda each: not isinstance(each, Problem))
        own = [(each, target) for each, target in held if each.operation in (subject, USER_KERNEL + subject)]
        found = list(targets := _targets(store, own, wanted))
        asked, others = f"the kernel {subject}", [f"{each.operation} on {target}" for each, target in held]
    else:
        sizes = words.sizes(subject)
        held = _tuned(store, lambda each: words.sizes(each) == sizes)
        targets = _targets(store, held, wanted)
        found = [subject] if subject in targets else [each for each in targets if _options(subject) <= _options(each)]
        asked, others = str(subject), [f"{each} on {target}" for each, target in held]
        if len(found) > 1:
            choices = _listed(" ".join(sorted(_options(each))) for each in found)
            raise InputError(f"{store.path} holds {len(found)} problems of {sizes}. Add one of:{choices}")
    if not found:
        asked += "".join(f", {name} {value}" for name, value in wanted.items() if value)
        raise InputError(f"{store.path} holds no result for {asked}" + f". It holds:{_listed(others)}" * bool(others))
    logs = {target: TrialLog(store, target) for target in {targets[each] for each in found}}
    winners = {(winner.problem, winner.target): winner for winner in store.winners()}
    return [Explanation(logs[targets[each]], each, winners.get((each, targets[each]))) for each in found]


def _listed(lines: Iterable[str]) -> str:
    return "".join(f"\n  {words.printable(line.removeprefix(USER_KERNEL))}" for line in [*dict.fromkeys(lines)][:20])


def _options(problem: AnyProblem) -> set[str]:
    """The command-line options that name this problem, beside its sizes."""
    if not isinstance(problem, Problem):
        return {str(problem)}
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


def _tuned(store: Store, is_wanted: Callable[[AnyProblem], bool]) -> list[tuple[AnyProblem, Target]]:
    """The problems that were tuned, and where. One that only served to time another's hand rule is left out."""
    problems = {key: each for key, each in problems_by_id(store).items() if is_wanted(each)}
    targets = {row_id(target): target for target in store.targets()}
    pairs = f"SELECT DISTINCT problem_id, target_id FROM {{}} WHERE problem_id IN ({', '.join(map(str, problems))})"
    won, tried, listed = (
        {(problems[key], targets[at]) for key, at in query(store, pairs.format(table)) if at in targets}
        for table in ("winners", "trials", "shapes")
    )
    stand_ins = {(rule[0], target) for each, target in won if (rule := hand_rule(each, target))}
    return sorted(won | (tried - (stand_ins - listed)))
