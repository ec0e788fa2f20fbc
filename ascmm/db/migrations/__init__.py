"""Alembic's migrations, which make a new database and bring an older one up to date."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, NullPool, create_engine, exc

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


@contextmanager
def new_database(draft: Path, *, page_bytes: int = 4096) -> Iterator[Connection]:
    """Run every migration on an empty draft, in a transaction that the block may add rows to."""
    uri = f"{draft.as_uri()}?nolock=1"  # on NFS, SQLite's locks would wait for the one that marks a draft as in use
    engine = create_engine("sqlite://", creator=lambda: sqlite3.connect(uri, uri=True), poolclass=NullPool)
    with driver_errors(), engine.begin() as connection:
        connection.exec_driver_sql(f"PRAGMA page_size = {page_bytes}")
        connection.exec_driver_sql("PRAGMA journal_mode = MEMORY")  # so that a kill leaves no second file
        connection.exec_driver_sql("BEGIN")
        connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
        upgrade(connection)
        yield connection


@contextmanager
def driver_errors() -> Iterator[None]:
    """Take SQLAlchemy's wrapping off an error of `sqlite3`, so that `explained` knows it."""
    try:
        yield
    except exc.DBAPIError as error:
        raise error.orig or error from None
