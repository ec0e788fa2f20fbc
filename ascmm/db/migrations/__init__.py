"""Makes a new database, and brings an older one up to date with Alembic. Released migrations never change."""

import os
import sqlite3
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, NullPool, Table, create_engine, exc

from ascmm.db import formats, schema
from ascmm.db.reader import APPLICATION_ID

SCRIPT_LOCATION = "ascmm.db:migrations"

_migrating = threading.Lock()  # Alembic keeps the migration under way in globals


def upgrade(connection: Connection) -> None:
    """Run the migrations that the file lacks, inside the caller's transaction."""
    from alembic import command, config  # slow to import, and most runs have nothing to migrate

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", SCRIPT_LOCATION)
    with _migrating:
        command.upgrade(settings, "head")


def new_database(contents: Mapping[Table, list[dict[str, Any]]], *, page_bytes: int = 4096) -> bytes:
    """A file of the newest format that holds these rows."""
    descriptor, name = tempfile.mkstemp()  # only from Python 3.11 on can a database in memory be read as bytes
    engine = create_engine("sqlite://", creator=lambda: sqlite3.connect(name), poolclass=NullPool)
    with os.fdopen(descriptor, "rb") as file, driver_errors():
        with engine.begin() as connection:
            Path(name).unlink()  # so that a kill leaves nothing behind
            connection.exec_driver_sql("PRAGMA journal_mode = MEMORY")
            connection.exec_driver_sql(f"PRAGMA page_size = {page_bytes}")
            connection.exec_driver_sql("BEGIN")
            connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
            schema.metadata.create_all(connection, checkfirst=False)
            connection.exec_driver_sql("CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)")
            connection.exec_driver_sql("INSERT INTO alembic_version VALUES (?)", (formats.FORMAT,))
            for table, rows in contents.items():
                if rows:
                    connection.execute(table.insert().prefix_with("OR REPLACE"), rows)
        return file.read()


@contextmanager
def driver_errors() -> Iterator[None]:
    """Take SQLAlchemy's wrapping off an error of `sqlite3`, so that `explained` knows it."""
    try:
        yield
    except exc.DBAPIError as error:
        raise error.orig or error from None
