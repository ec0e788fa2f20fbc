"""Which failures still stand, worked out with `sqlite3` alone.

A config's failure ends when it later passes for the same problem and target. Wrong numbers are the exception: only
a retry clears them, since a kernel that is right on one host and wrong on another has a race. The vendor's op is never
held to have failed: each run tries it again.
"""

import sqlite3
from collections.abc import Iterable
from typing import Any

from ascmm.db import rows
from ascmm.db.formats import as_newest
from ascmm.records import VENDOR, Verdict

RETRY = "tune --retry-failed"  # the command of a run that tries failures again
CLEARED = "cleared"  # the status of a failed config that passed in such a run
END_OF_TIME_NS = 2**63 - 1

_SUBJECT = "target_id, problem_id, config_id, provenance_id"


def failed_rows(
    connection: sqlite3.Connection, where: str = "1", *, before_ns: int = END_OF_TIME_NS, latest: bool = False
) -> list[Any]:
    """The ids of a target, problem, config and provenance, and a status, for each failure that stood at a moment.

    With `latest`, wrong numbers also end with a later pass under another toolchain or kernel.
    """
    verdicts = as_newest(connection, "verdicts")
    later = f"""(target_id, problem_id, config_id) = (failure.target_id, failure.problem_id, failure.config_id)
                AND at_ns > failure.at_ns AND at_ns < {before_ns}"""
    same = "provenance_id = failure.provenance_id"
    ends = f"failure.status != 'wrong' OR {int(latest)} AND NOT {same}"
    query = f"""
        SELECT DISTINCT {_SUBJECT}, status FROM (
            SELECT {_SUBJECT}, status, at_ns FROM {verdicts} WHERE status NOT IN ('ok', '{CLEARED}')
            UNION ALL
            SELECT target_id, problem_id, old.config_id, old.provenance_id, 'withdrawn', dropped.at_ns
            FROM main.winner_history AS dropped CROSS JOIN main.winner_history AS old USING (target_id, problem_id)
            WHERE dropped.config_id IS NULL AND old.uuid = dropped.replaces
        ) AS failure
        WHERE {where} AND config_id != {rows.row_id(VENDOR)} AND at_ns < {before_ns}
        AND NOT EXISTS (SELECT 1 FROM main.winner_history WHERE {later} AND ({ends}))
        AND NOT EXISTS (
            SELECT 1 FROM {verdicts}
            WHERE {later} AND (status = '{CLEARED}' AND {same} OR status IN ('ok', '{CLEARED}') AND ({ends}))
        )
    """
    return rows.fetch(connection, query)


def passed_rows(connection: sqlite3.Connection) -> list[Any]:
    """The same, and a time, for the latest pass of each config of a user's kernel."""
    query = f"""
        SELECT {_SUBJECT}, 'ok', latency_us FROM {as_newest(connection, "verdicts")}
        WHERE status IN ('ok', '{CLEARED}') AND latency_us {rows.A_TIME}
        AND problem_id IN (SELECT id FROM main.problems WHERE dtype = '') ORDER BY at_ns
    """
    return list({row[:4]: row for row in rows.fetch(connection, query)}.values())


def as_records(connection: sqlite3.Connection, found: list[Any]) -> list[Verdict]:
    """Those of the rows that are sound."""

    def records(table: str, ids: Iterable[Any]) -> dict[int, Any]:
        listed = ", ".join(str(each) for each in ids if type(each) is int)
        return rows.sound_records(connection, table, f"id IN ({listed})") if listed else {}

    tables = ("targets", "problems", "configs", "provenances")
    targets, problems, configs, provenances = (records(t, {row[i] for row in found}) for i, t in enumerate(tables))
    return [
        Verdict(problems[problem], targets[target], configs[config], provenances[provenance], *rest)
        for target, problem, config, provenance, *rest in found
        if problem in problems and target in targets and config in configs and provenance in provenances
    ]
