"""Shows a file as sound and of the newest format, without writing to it.

A temporary view belongs to one connection, and hides the stored table of the same name from its queries. It checks
only the rows that a query reads, so a large file opens as quickly as a small one.
"""

import platform
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

from sqlalchemy import Column, Table

from ascmm.db import formats, rows, schema
from ascmm.records import Status

_STORAGE_CLASSES = {"INTEGER": "integer", "BOOLEAN": "integer", "FLOAT": "real", "BLOB": "blob"}  # others are text
_RANGES = {
    "configs": "config_id(CAST(json AS BLOB)) = id",
    "winners": rows.SOUND_FIGURES,
    "winner_history": f"config_id IS NULL OR provenance_id NOT NULL AND {rows.SOUND_FIGURES}",
    "shapes": "count >= 0",
    "trials": f"""status IN {get_args(Status)} AND (status != 'ok' OR latency_us {rows.A_TIME})
                  AND json_valid(samples_us) AND samples_us GLOB '[[]*'
                  AND json_valid(pipe_shares) AND pipe_shares GLOB '{{*'""",
}
_MESSAGES = ("reason", "skipped")
# An absolute path, also after a compiler's -I. Only a folder's name is taken to go on past a space.
_PATH = re.compile(r"""(?:(?<![\w.<)\]])|(?<=-[A-Z]))/+(?:[^/\s:"'<>][^/\n:"'<>]*/+)+([^/\s:"'<>]*)""")


def public_message(text: str, hosts: Iterable[str] = ()) -> str:
    """Without this host's name or those of `hosts`. Of a path, only the name of a file stays."""
    text = _PATH.sub(lambda path: path[1] if "." in path[1] else "(a path)", text)
    names = {name for host in (platform.node(), *hosts) for name in (host, host.split(".")[0]) if name}
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "(a host)", text, flags=re.IGNORECASE)
    return text


def add_functions(connection: sqlite3.Connection, on_damage: Callable[[], None], edit: Callable[[str], str]) -> None:
    """The views call `on_damage` when a query meets a damaged row, and `edit` for each message that they show."""
    connection.create_function("config_id", 1, rows.config_id, deterministic=True)
    connection.create_function("on_damage", 0, on_damage)
    connection.create_function("edit", 1, lambda text: edit(rows.decode_leniently(text or b"")))


def statements(connection: sqlite3.Connection) -> Iterator[str]:
    ranges = _RANGES | {name: _has_sound_id(connection, name) for name in ("problems", "targets", "provenances")}
    new_ids = " ".join(f"WHEN {old} THEN {new}" for old, new in rows.outdated_ids(connection).items())

    def shown(table: Table, name: str) -> str:
        if new_ids and name == ("id" if table is schema.problems else "problem_id"):
            return f"CASE {name} {new_ids} ELSE {name} END"
        return f"CASE {name} WHEN '' THEN '' ELSE edit(CAST({name} AS BLOB)) END" if name in _MESSAGES else name

    def check(column: Column[Any]) -> str:
        condition = f"typeof({column.name}) = '{_STORAGE_CLASSES.get(str(column.type), 'text')}'"
        for parent in {key.column.table.name for key in column.foreign_keys} & ranges.keys():
            condition = f"EXISTS (SELECT 1 FROM main.{parent} WHERE id = stored.{column.name} AND {ranges[parent]})"
        return f"({column.name} IS NULL OR {condition})" if column.nullable else condition

    for name, table in schema.metadata.tables.items():
        columns = ", ".join(f"{shown(table, column.name)} AS {column.name}" for column in table.columns)
        sound = " AND ".join([*map(check, table.columns), f"({ranges.get(name, 1)})"])
        yield f"""CREATE TEMP VIEW {name} AS SELECT {columns} FROM {formats.as_newest(connection, name)} AS stored
                  WHERE CASE WHEN {sound} THEN 1 ELSE on_damage() END"""


def _has_sound_id(connection: sqlite3.Connection, table: str) -> str:
    """For the small tables, which nearly every command reads whole."""
    stored = {key for (key,) in connection.execute(f"SELECT id FROM {table}") if isinstance(key, int)}
    return f"id NOT IN ({', '.join(map(str, stored - rows.sound_records(connection, table).keys()))})"
