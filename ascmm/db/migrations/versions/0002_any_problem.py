"""Room for any problem, for several names of a shape, and for skipped shapes."""

from alembic import op

revision = "0002"
down_revision = "0001"

SHAPES = """CREATE TABLE shapes (
    target_id INTEGER NOT NULL, problem_id INTEGER NOT NULL,
    source TEXT NOT NULL, workload TEXT NOT NULL, name TEXT NOT NULL, skipped TEXT NOT NULL, tokens INTEGER NOT NULL,
    at_ns INTEGER NOT NULL, uuid BLOB NOT NULL, run_id INTEGER NOT NULL, count INTEGER NOT NULL,
    PRIMARY KEY (target_id, problem_id, source, workload, name, skipped, tokens),
    FOREIGN KEY(target_id) REFERENCES targets (id),
    FOREIGN KEY(problem_id) REFERENCES problems (id),
    FOREIGN KEY(run_id) REFERENCES runs (id)
) WITHOUT ROWID"""


def upgrade() -> None:
    op.execute("ALTER TABLE problems ADD COLUMN extra TEXT DEFAULT '' NOT NULL")
    op.rename_table("shapes", "old")  # SQLite cannot change a table's key
    op.execute(SHAPES)
    columns = "target_id, problem_id, '', '', name, '', 0, at_ns, uuid, run_id, count"
    op.execute(f"INSERT INTO shapes SELECT {columns} FROM old")
    op.drop_table("old")
