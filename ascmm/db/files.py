"""Files that appear whole or not at all."""

import fcntl
import os
import shutil
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, NullPool, create_engine, exc

from ascmm.db.reader import APPLICATION_ID, connect, explained
from ascmm.errors import InputError

_SQLITE_HEADER = b"SQLite format 3\0"


@contextmanager
def published(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """A draft beside `path` that takes its name if the block ends well. Without `replace`, the first wins."""
    final = path.resolve()  # a link keeps pointing at the file
    draft = final.with_name(f".ascmm-{uuid.uuid4().hex}.tmp")
    with explained(path):
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: not a regular file")
        if not final.parent.is_dir():
            raise InputError(f"{path}: the folder {final.parent} does not exist")
        draft.touch()
        try:
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            if replace:
                with suppress(FileNotFoundError):
                    shutil.copymode(final, draft)
                draft.replace(final)
            else:
                _name_unless_taken(draft, final)
        finally:
            draft.unlink(missing_ok=True)


def _name_unless_taken(draft: Path, final: Path) -> None:
    try:
        with suppress(FileExistsError):
            final.hardlink_to(draft)
    except OSError:  # SMB and many FUSE mounts have no hard links; a lock keeps out this host's other writers
        folder = os.open(final.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if not final.exists():
                draft.rename(final)
        finally:
            os.close(folder)


@contextmanager
def new_database(draft: Path, *, page_bytes: int = 4096) -> Iterator[Connection]:
    """Run every migration on an empty file, in a transaction that the block may add rows to."""
    from alembic import command, config  # slow to import, and most runs open a file that exists

    engine = create_engine("sqlite://", creator=lambda: sqlite3.connect(draft), poolclass=NullPool)
    with driver_errors(), engine.begin() as connection:
        connection.exec_driver_sql(f"PRAGMA page_size = {page_bytes}")
        connection.exec_driver_sql("BEGIN")
        connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "ascmm.db:migrations")
        command.upgrade(settings, "head")
        yield connection


@contextmanager
def driver_errors() -> Iterator[None]:
    """Take SQLAlchemy's wrapping off an error of `sqlite3`, so that `explained` knows it."""
    try:
        yield
    except exc.DBAPIError as error:
        raise error.orig or error from None


def refuse_to_replace(output: Path, source: Path) -> None:
    """An output may replace an earlier output, but not its source, nor a database that has or may have trials."""
    with explained(output):
        if not output.is_file():
            return
        if output.samefile(source):
            raise InputError(f"{output}: this is the database being read; choose another name")
        with output.open("rb") as file:
            if file.read(len(_SQLITE_HEADER)) != _SQLITE_HEADER:
                return
        with closing(connect(output)) as connection:
            if connection.execute("SELECT 1 FROM trials").fetchone():
                raise InputError(f"{output}: this database holds trials, which would be lost; choose another name")
