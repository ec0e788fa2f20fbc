"""Output files, which appear whole or not at all, and never in the place of data."""

import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ascmm.db.reader import connect, explained
from ascmm.errors import InputError

_SQLITE_HEADER = b"SQLite format 3\0"
_DRAFT_NAME = ".ascmm-{}.tmp"


def refuse_to_replace(output: Path | str, inputs: Iterable[Path] = (), *, snapshot: bool = False) -> None:
    """Every output asks here first. It may replace an earlier output, but not an input, nor a database.

    Only a `snapshot` may replace a database, and only one that is known to hold no trials.
    """
    path = Path(output)
    with explained(output):
        if path.name.endswith("-journal") and _is_sqlite(Path(str(path).removesuffix("-journal"))):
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
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


@contextmanager
def published(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """A draft beside `path` that takes its name if the block ends well. Without `replace`, the first wins."""
    with explained(path):
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{path}: not a regular file")
        final = path.resolve()  # a link keeps pointing at the file
        if not final.parent.is_dir():
            raise InputError(f"{path}: the folder {final.parent} does not exist")
        _remove_abandoned_drafts(final.parent)
        with _draft(final.parent) as draft:
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            if replace:
                with suppress(FileNotFoundError):
                    shutil.copymode(final, draft)
                draft.replace(final)
            else:
                _name_unless_taken(draft, final)


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    """An empty file, locked for as long as this process works on it."""
    while True:
        draft = folder / _DRAFT_NAME.format(uuid.uuid4().hex)
        with draft.open("xb") as file:
            try:
                with suppress(OSError):  # where there are no locks, no draft is taken for abandoned either
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # another process may have removed it before it was locked
                    yield draft
                    return
            finally:
                draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A process that is killed leaves its draft, but loses its lock."""
    for draft in folder.glob(_DRAFT_NAME.format("*")):
        with suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()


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
