"""Shows a file as sound and of the newest format, without writing to it.

A temporary view belongs to one connection, and hides the stored table of the same name from its queries.
"""

import sqlite3
from collections.abc import Iterator
from typing import get_args

from sqlalchemy import Table

from ascmm.db import rows, schema
from ascmm.records import Status

_DIGESTED = (schema.problems, schema.targets, schema.provenances, schema.configs)
_STORAGE_CLASSES = {"INTEGER": "integer", "BOOLEAN": "integer", "FLOAT": "real", "BLOB": "blob"}  # others are text
_RANGES = {
    "winners": rows.SOUND_FIGURES,
    "winner_history": f"config_id IS NULL OR provenance_id NOT NULL AND {rows.SOUND_FIGURES}",
    "shapes": "count >= 0",
    "trials": f"""status IN {get_args(Status)} AND (status != 'ok' OR latency_us {rows.A_TIME})
                  AND json_valid(samples_us) AND samples_us GLOB '[[]*'
                  AND json_valid(pipe_shares) AND pipe_shares GLOB '{{*'""",
}


def create_views(connection: sqlite3.Connection) -> tuple[list[str], int]:
    """Gives the statements, for further connections to run, and the number of rows that the views hide."""
    statements, hidden = [], 0
    older = rows.format_of(connection) != rows.FORMAT
    for table in schema.metadata.sorted_tables:  # a table comes after those that it refers to
        stored = rows.as_newest(connection, table.name)
        sound = " AND ".join(f"({condition})" for condition in _conditions(connection, table))
        (damaged,) = connection.execute(f"SELECT count(*) FROM {stored} WHERE ({sound}) IS NOT 1").fetchone()
        if damaged or older:
            query = f"SELECT {', '.join(table.columns.keys())} FROM {stored} WHERE {sound if damaged else 1}"
            statements.append(f"CREATE TEMP VIEW {table.name} AS {query}")
            connection.execute(statements[-1])
        hidden += damaged
    return statements, hidden


def _conditions(connection: sqlite3.Connection, table: Table) -> Iterator[str]:
    if table in _DIGESTED:
        stored = {key for (key,) in connection.execute(f"SELECT id FROM {table.name}") if isinstance(key, int)}
        damaged = stored - rows.sound_records(connection, table.name).keys()
        yield f"typeof(id) = 'integer' AND id NOT IN ({', '.join(map(str, damaged))})"
        return
    for column in table.columns:
        condition = f"typeof({column.name}) = '{_STORAGE_CLASSES.get(str(column.type), 'text')}'"
        for key in column.foreign_keys:
            if key.column.table in _DIGESTED:  # the + makes SQLite scan, as a damaged id misleads its search
                condition = f"{column.name} IN (SELECT +id FROM {key.column.table.name})"
        yield f"{column.name} IS NULL OR {condition}" if column.nullable else condition
    yield _RANGES.get(table.name, "1")
