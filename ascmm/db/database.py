"""An open SQLite file, shown as sound and of the newest format.

Temporary views do that. Each belongs to one connection, and hides the stored table of the same name from its
queries. It checks only the rows that a query reads, so a large file opens as quickly as a small one.

The file uses a rollback journal, not WAL: every commit is then in the file itself, which can be copied alone,
read from a read-only folder and kept on NFS.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, get_args

from sqlalchemy import Column, Connection, QueuePool, Table, create_engine, func, select

from ascmm.db import files, formats, migrations, reader, rows, schema
from ascmm.db.snapshots import public_message
from ascmm.errors import InputError
from ascmm.records import Status

NEEDS_SALVAGE = "the database is damaged; `ascmm merge` can copy its sound rows into a new file"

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

Self = TypeVar("Self")


class Database:
    """A database, open until the `with` block ends.

    A missing file is made if `create` allows. With `read_only`, nothing is ever made or changed; without it,
    a file of an older format is migrated. Damaged rows stay in the file, and are hidden from queries.
    What is read may be published, so a read-only store shows messages without hosts and folders, unless `verbatim`.
    """

    def __init__(
        self, path: Path | str, *, create: bool = True, read_only: bool = False, verbatim: bool = False
    ) -> None:
        self.path = Path(path)
        self.damaged = False  # as far as it has been read
        self._read_only, self._public = read_only, read_only and not verbatim
        self._hosts: set[str] = set()
        self._views: list[str] = []
        with reader.explained(path):
            if create and not read_only and not self.path.exists():
                files.publish(self.path, migrations.new_database({}), replace=False)
        self._engine = create_engine("sqlite://", creator=self._connect, poolclass=QueuePool)
        try:
            self._prepare()
        except BaseException:
            self._engine.dispose()
            raise

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection that sees one state of the file. Commits wait for it, so keep it short."""
        with self._transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        # A transaction that reads first and asks for the lock later fails at once instead of waiting.
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection.execution_options(schema_translate_map={None: "main"})  # past the views

    def check_pages(self, *tables: str) -> None:
        """Those of some tables, or of the whole file. Writing to a damaged page could lose more, so a writer stops."""
        with self.reading() as connection:
            if all(reader.has_sound_pages(driver(connection), table) for table in tables or [""]):
                return
        if not self._read_only:
            raise InputError(f"{self.path}: {NEEDS_SALVAGE}")
        self._note_damage()

    def check_whole(self) -> None:
        """Read every page and row, so that `damaged` is true of the whole file."""
        self.check_pages()
        with self.reading() as connection:
            for table in schema.metadata.sorted_tables:
                connection.scalar(select(func.count()).select_from(table))

    def compact(self) -> None:
        """Give the space of deleted rows back to the disk."""
        with self._transaction("VACUUM"):
            pass

    def _connect(self) -> sqlite3.Connection:
        connection = reader.connect(self.path, write=not self._read_only)
        connection.text_factory = rows.decode_leniently
        connection.create_function("config_id", 1, rows.config_id, deterministic=True)
        connection.create_function("on_damage", 0, self._note_damage)
        connection.create_function("edit", 1, self._edit)
        for view in self._views:
            connection.execute(view)
        return connection

    def _prepare(self) -> None:
        """Refuse a bad file now rather than at its first use, migrate an older one, and hide damaged rows."""
        with self.reading() as connection:
            older = formats.format_of(driver(connection)) != formats.FORMAT
        if older and not self._read_only:
            self.check_pages()
            with self._transaction("BEGIN IMMEDIATE") as connection:
                migrations.upgrade(connection)  # which finds nothing to do if another writer came first
        self.check_pages("problems", "targets", "provenances", "runs", "shapes", "winners")  # the small tables
        with self.reading() as connection:
            self._views = list(_view_statements(driver(connection)))
            for view in self._views:
                driver(connection).execute(view)
            self._hosts.update(connection.scalars(select(schema.runs.c.host)))

    def _note_damage(self) -> None:
        if not self.damaged:
            self.damaged = True
            reader.warn_of_damage(self.path)

    def _edit(self, stored: bytes | None) -> str:
        message = rows.decode_leniently(stored or b"")
        return public_message(message, self._hosts) if self._public else message

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        with reader.explained(self.path), migrations.driver_errors(), self._engine.begin() as connection:
            connection.exec_driver_sql(begin)
            yield connection


def driver(connection: Connection) -> Any:
    return connection.connection.driver_connection


def _view_statements(connection: sqlite3.Connection) -> Iterator[str]:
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
