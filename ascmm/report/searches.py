"""How the search of a target went: its progress and its failures."""

import re
from dataclasses import dataclass, replace
from math import inf

import pandas as pd
from sqlalchemy import select

from ascmm.db import schema
from ascmm.db.rows import row_id
from ascmm.db.store import Store, named
from ascmm.records import Problem, Provenance, Target, Winner

_NUMBER = re.compile(r"(?<![A-Za-z])\d+(\.\d+)?(e[-+]?\d+)?")  # but not the 0 of L0B


@dataclass(frozen=True)
class Failure:
    """Failed trials whose reasons differ only in their numbers, and the last of them as an example."""

    status: str
    trials: int
    shapes: int
    reason: str
    problem: Problem


@dataclass(frozen=True)
class Search:
    trials: int
    failures: list[Failure]
    progress: pd.DataFrame  # by configs tried: quantiles over the shapes, of the best time so far / the best


def search_of(store: Store, target: Target, winners: list[Winner]) -> Search:
    column = schema.trials.c
    query = (
        select(*column["problem_id", "config_id", "provenance_id", "status", "latency_us", "reason"])
        .where(column.target_id == row_id(target))
        .order_by(column.problem_id, column.at_ns)
    )
    with store.reading() as connection:
        trials = pd.read_sql(query, connection, dtype={"latency_us": float})
        problems, provenances = named(connection, Problem), named(connection, Provenance)
    failures = _failures(trials[trials.status != "ok"], problems)
    return Search(len(trials), failures, _progress(_like_winners(trials, winners, provenances)))


def _failures(failed: pd.DataFrame, problems: dict[int, Problem]) -> list[Failure]:
    kinds = failed.reason.map(lambda reason: _NUMBER.sub("#", reason))
    groups = failed.groupby(["status", kinds.rename("kind")]).agg(
        trials=("reason", "size"),
        shapes=("problem_id", "nunique"),
        reason=("reason", "last"),
        problem_id=("problem_id", "last"),
    )
    rows = groups.reset_index().sort_values("trials", ascending=False, kind="stable").to_dict("records")
    return [
        Failure(row["status"], row["trials"], row["shapes"], row["reason"], problems[row["problem_id"]]) for row in rows
    ]


def _like_winners(trials: pd.DataFrame, winners: list[Winner], provenances: dict[int, Provenance]) -> pd.DataFrame:
    """The trials of shapes that have a winner, under its toolchain: other times do not compare with it."""
    toolchains = {key: replace(provenance, kernel="") for key, provenance in provenances.items()}
    pairs = [
        (row_id(winner.problem), key)
        for winner in winners
        for key, toolchain in toolchains.items()
        if toolchain == replace(winner.provenance, kernel="")
    ]
    return trials[pd.MultiIndex.from_frame(trials[["problem_id", "provenance_id"]]).isin(pairs)]


def _progress(trials: pd.DataFrame) -> pd.DataFrame:
    """A config takes its place from its first trial and its time from its last; a failed one has no time."""
    configs = trials.fillna({"latency_us": inf}).groupby(["problem_id", "config_id"], sort=False, as_index=False)
    times = configs[["latency_us"]].last()
    by_shape = times.groupby("problem_id").latency_us
    gap = by_shape.cummin() / by_shape.transform("min")
    steps = pd.DataFrame({"shape": by_shape.ngroup(), "tried": by_shape.cumcount() + 1, "gap": gap})[gap < inf]
    gaps = steps.pivot(index="shape", columns="tried", values="gap").ffill(axis="columns")
    return gaps.quantile([0.1, 0.5, 0.9]).T
