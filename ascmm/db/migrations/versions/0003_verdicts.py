"""Verdicts, more of the toolchain, and times from a user's profile. One id for a problem, and no host's failures."""

from typing import Any

from alembic import op

from ascmm.db.formats import HOST_FAILURE, IMPLIED_VERDICTS
from ascmm.db.rows import outdated_ids

revision = "0003"
down_revision = "0002"

VERDICTS = """CREATE TABLE verdicts (
    target_id INTEGER NOT NULL, problem_id INTEGER NOT NULL,
    at_ns INTEGER NOT NULL, uuid BLOB NOT NULL, run_id INTEGER NOT NULL,
    config_id INTEGER NOT NULL, provenance_id INTEGER NOT NULL, latency_us FLOAT, status TEXT NOT NULL,
    PRIMARY KEY (target_id, problem_id, at_ns, uuid),
    FOREIGN KEY(target_id) REFERENCES targets (id), FOREIGN KEY(problem_id) REFERENCES problems (id),
    FOREIGN KEY(run_id) REFERENCES runs (id),
    FOREIGN KEY(config_id) REFERENCES configs (id), FOREIGN KEY(provenance_id) REFERENCES provenances (id)
) WITHOUT ROWID"""


def upgrade() -> None:
    sqlite: Any = op.get_bind().connection.driver_connection
    for old, new in outdated_ids(sqlite).items():
        for table in ("problems", "shapes", "trials", "winners", "winner_history"):
            column = "id" if table == "problems" else "problem_id"
            sqlite.execute(f"UPDATE OR IGNORE {table} SET {column} = {new} WHERE {column} = {old}")
            sqlite.execute(f"DELETE FROM {table} WHERE {column} = {old}")
    sqlite.execute(f"DELETE FROM trials WHERE {HOST_FAILURE}")
    sqlite.execute(VERDICTS)
    sqlite.execute(f"INSERT OR IGNORE INTO verdicts {IMPLIED_VERDICTS}")
    for column in ("torch_npu", "checks", "live_rows"):
        sqlite.execute(f"ALTER TABLE provenances ADD COLUMN {column} TEXT DEFAULT '' NOT NULL")
    for column in ("profiled_us", "profiled_sum_us", "profile_total_us"):
        sqlite.execute(f"ALTER TABLE shapes ADD COLUMN {column} FLOAT")
