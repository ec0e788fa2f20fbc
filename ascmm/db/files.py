"""Output files, which appear whole or not at all, and never in the place of data."""

import fcntl
import os
import shutil
import sqlite3
import stat
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path

from ascmm.db.reader import WRITER_WAIT_S, connect, explained
from ascmm.errors import InputError

_DRAFT_NAME = ".ascmm-{}.tmp"
_ABANDONED_AFTER_S = 3600  # a draft is written in seconds
_SQLITE_HEADER = b"SQLite format 3\0"
_JOURNALS = ("-journal", "-wal", "-shm")  # SQLite finds these by a database's name, whichever file wrote them


def refuse_to_replace(output: Path | str, inputs: Iterable[Path] = (), *, snapshot: bool = False) -> None:
    """Every output asks here first. It may replace an earlier output, but not an input, nor a database.

    Only a `snapshot` may replace a database, and only one that is known to hold no trials.
    """
    path = Path(output)
    with explained(output):
        if not path.parent.is_dir():
            raise InputError(f"{output}: the folder {path.parent} does not exist")
        if path.name.endswith(_JOURNALS) and _is_sqlite(Path(str(path).rpartition("-")[0])):
            raise InputError(f"{output}: SQLite keeps a database's journal there; choose another name")
        if path.is_file() and any(each.exists() and path.samefile(each) for each in inputs):
            raise InputError(f"{output}: this is a file being read; choose another name")
        if not _is_sqlite(path):
            return
        with closing(connect(path)) as connection:
            if connection.execute("SELECT 1 FROM trials").fetchone():
                raise InputError(f"{output}: this database holds trials, which would be lost; choose another name")
        if not snapshot:
            raise InputError(f"{output}: this is a database, which would be lost; choose another name")


def _is_sqlite(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == _SQLITE_HEADER


def publish(path: Path, content: bytes | str, *, replace: bool = True) -> None:
    """Write a draft beside `path`, and rename it. Without `replace`, a file that is already there stays."""
    if isinstance(content, str):
        content = content.encode(errors="replace")  # it may quote a file's name, which can be any bytes
    with explained(path):
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{path}: not a regular file")
        final = path.resolve()  # a link keeps pointing at the file
        if not final.parent.is_dir():
            raise InputError(f"{path}: the folder {final.parent} does not exist")
        with _draft(final.parent, content) as draft:
            if not replace:
                _create(draft, final)
                return
            with suppress(FileNotFoundError):
                shutil.copymode(final, draft)
            with _without_journals(final) if content.startswith(_SQLITE_HEADER) else nullcontext():
                draft.replace(final)


@contextmanager
def _draft(folder: Path, content: bytes) -> Iterator[Path]:
    for old in folder.glob(_DRAFT_NAME.format("*")):  # left by a kill
        with suppress(OSError):
            if old.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                old.unlink()
    draft = folder / _DRAFT_NAME.format(uuid.uuid4().hex)
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _without_journals(database: Path) -> Iterator[None]:
    """Taking the write lock undoes half a commit, so the old file stays whole, and no writer starts another."""
    with ExitStack() as stack:
        with suppress(sqlite3.DatabaseError):  # there may be no old file, or none that can be written
            old = sqlite3.connect(f"{database.as_uri()}?mode=rw", uri=True, timeout=WRITER_WAIT_S)
            stack.enter_context(closing(old)).execute("BEGIN IMMEDIATE")
        for suffix in _JOURNALS:
            Path(f"{database}{suffix}").unlink(missing_ok=True)
        yield


def _create(draft: Path, final: Path) -> None:
    """Of several processes that make one database at once, the first wins."""
    journals = [journal for suffix in _JOURNALS if (journal := Path(f"{final}{suffix}")).exists()]
    if not final.exists():  # asked second, so that these journals cannot be those of a rival's new file
        for journal in journals:
            journal.unlink(missing_ok=True)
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
            fcntl.flock(folder, fcntl.LOCK_UN)  # closing is not enough if the process has forked meanwhile
            os.close(folder)
