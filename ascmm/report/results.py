"""A winner as a reader wants it: beside its name, its count and the ratios that say how good it is."""

from dataclasses import dataclass, replace
from functools import cache

from sqlalchemy import and_, select

from ascmm import provenance
from ascmm.db import schema
from ascmm.db.listings import combined
from ascmm.db.rows import row_id
from ascmm.db.store import Store, records_by_id
from ascmm.errors import InputError
from ascmm.hardware import Target
from ascmm.operations import roofline_us
from ascmm.records import AnyProblem, Listing, Problem, Provenance, Winner
from ascmm.report.steps import Step, steps_of, unread_rows
from ascmm.search_spaces import fingerprint


@dataclass(frozen=True)
class Result:
    winner: Winner
    name: str = ""
    count: int = 1
    stale: bool = False
    slower_us: float | None = None  # its time when `check` last found it slower

    @property
    def roofline_us(self) -> float | None:
        """None for an operation that is not loaded."""
        return roofline_us(self.winner.problem, self.winner.target) or None

    @property
    def roofline_share(self) -> float | None:
        return self.roofline_us and self.roofline_us / self.winner.latency_us


@dataclass(frozen=True)
class Section:
    """What a report says of one target. Nothing is summed or ranked across targets."""

    target: Target
    results: dict[AnyProblem, Result]  # in the order of the workload
    steps: list[Step]
    unread: list[Listing]


def section_of(target: Target, winners: list[Winner], listings: list[Listing]) -> Section:
    shapes = combined(each.shape for each in listings if not each.skipped)
    won = {winner.problem: winner for winner in winners}
    results = {
        problem: Result(won[problem], each.name, each.count) for problem, each in shapes.items() if problem in won
    }
    results |= {problem: Result(winner) for problem, winner in won.items() if problem not in results}
    return Section(target, results, steps_of(listings, winners), unread_rows(listings))


def stored_sections(store: Store) -> list[Section]:
    """Measured targets first, and of a chip's core counts the largest."""
    winners, is_stale, sections = store.winners(), cache(_is_stale), []
    for target in sorted(store.targets(), key=lambda each: (each.simulated, each.backend, each.soc, -each.cores)):
        own = [winner for winner in winners if winner.target == target]
        sections.append(section := section_of(target, own, store.listings(target)))
        slower_us = _slower_times_us(store, target)
        for problem, result in section.results.items():
            stale = is_stale(result.winner.provenance, target.backend, result.winner.config.family)
            section.results[problem] = replace(result, stale=stale, slower_us=slower_us.get(problem))
    return sections


def _is_stale(stored: Provenance, backend: str, family: str) -> bool:
    """As far as this machine can tell: reports are also written where there is no CANN, or no plugin."""
    try:
        kernel = fingerprint(family)
    except InputError:
        kernel = stored.kernel
    return provenance.is_stale(stored if provenance.cann_version() else replace(stored, cann=""), backend, kernel)


def _slower_times_us(store: Store, target: Target) -> dict[AnyProblem, float]:
    """The trials that `check --reopen` stored for winners which no tune has decided again."""
    winner, trial, run = schema.winners.c, schema.trials.c, schema.runs.c
    same = (trial[name] == winner[name] for name in ("target_id", "problem_id", "config_id"))
    query = (
        select(winner.problem_id, trial.latency_us)
        .join_from(schema.winners, schema.trials, and_(*same, trial.at_ns > winner.at_ns))
        .join(schema.runs, run.id == trial.run_id)
        .where(winner.target_id == row_id(target), run.command == "check", trial.status == "ok")
        .order_by(trial.at_ns)
    )
    with store.reading() as connection:
        problems = records_by_id(connection, Problem)
        return {problems[problem_id]: latency_us for problem_id, latency_us in connection.execute(query)}
