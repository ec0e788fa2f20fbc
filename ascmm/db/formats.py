"""Shows the tables of an older file as those of the newest format, in SQL, for readers that may not migrate it.

The SQL that describes a released format never changes. Its migration may use it too.
"""

import sqlite3

FORMAT = "0003"  # the newest migration
# By migration and table, the columns that it added, as a reader of an older file fills them in.
ADDED_COLUMNS = {
    ("0002", "problems"): "'' AS extra",
    ("0002", "shapes"): "'' AS source, '' AS workload, '' AS skipped, 0 AS tokens",
    ("0003", "provenances"): "'' AS torch_npu, '' AS checks, '' AS live_rows",
    ("0003", "shapes"): "NULL AS profiled_us, NULL AS profiled_sum_us, NULL AS profile_total_us",
}

# Format 0001 also stored crashes that say nothing of the config: the host lacked memory or disk, or ended the worker.
_SIGNS = (
    *("MemoryError", "bad_alloc", "allocate memory", "out of memory", "failed to map segment", "[[]Errno [0-9]"),
    *("No space left", "quota exceeded", "File too large"),
    *(f"the worker died: {how}" for how in ("Killed", "Terminated", "Hangup", "Interrupt", "exit", "*limit exceeded")),
)
HOST_FAILURE = "status = 'crashed' AND (" + " OR ".join(f"reason GLOB '*{sign}*'" for sign in _SIGNS) + ")"

# Before format 0003, verdicts were only implied by the trials.
IMPLIED_VERDICTS = f"""
    SELECT * FROM (
        SELECT target_id, problem_id, at_ns, uuid, run_id, config_id, provenance_id, latency_us, CASE
            WHEN status = 'ok' AND checked
                AND run_id IN (SELECT id FROM main.runs WHERE command = 'tune --retry-failed')
                AND (config_id, provenance_id) IN (
                    SELECT config_id, provenance_id FROM main.trials
                    WHERE (target_id, problem_id) = (trial.target_id, trial.problem_id) AND status != 'ok'
                )
            THEN 'cleared' ELSE status END AS status
        FROM main.trials AS trial WHERE NOT ({HOST_FAILURE})
    ) WHERE status != 'ok' OR +problem_id IN (SELECT id FROM main.problems WHERE dtype = '')
"""


def format_of(connection: sqlite3.Connection) -> str:
    return str(connection.execute("SELECT max(version_num) FROM alembic_version").fetchone()[0])


def as_newest(connection: sqlite3.Connection, table: str) -> str:
    """SQL for a stored table with the rows and columns that it would have after a migration."""
    found = format_of(connection)
    if found < "0003" and table == "verdicts":
        return f"({IMPLIED_VERDICTS})"
    if found < "0003" and table == "trials":
        return f"(SELECT * FROM main.trials WHERE ({HOST_FAILURE}) IS NOT 1)"
    added = (columns for (since, of), columns in ADDED_COLUMNS.items() if of == table and since > found)
    return f"(SELECT {', '.join(['*', *added])} FROM main.{table})"
