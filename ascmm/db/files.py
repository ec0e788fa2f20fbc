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

_DRAFT_NAME = ".ascmm-{}.tmp"


def refuse_to_replace(output: Path | str, inputs: Iterable[Path] = (), *, snapshot: bool = False) -> None:
    """Every output asks here first. It may replace an earlier output, but not an input, nor a database.

    Only a `snapshot` may replace a database, and only one that is known to hold no trials.
    """
    path = Path(output)
    with explained(output):
        if not path.parent.is_dir():
            raise InputError(f"{output}: the folder {path.parent} does not exist")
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
        return file.read(16) == b"SQLite format 3\0"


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
        _remove_abandoned_drafts(final.parent)
        with _draft(final.parent, content) as draft:
            if replace:
                with suppress(FileNotFoundError):
                    shutil.copymode(final, draft)
                draft.replace(final)
            else:
                _name_unless_taken(draft, final)


@contextmanager
def _draft(folder: Path, content: bytes) -> Iterator[Path]:
    """A locked file. Where the file system allows, it has no name until it is whole, so a kill leaves nothing."""
    draft = folder / _DRAFT_NAME.format(uuid.uuid4().hex)
    try:
        descriptor = os.open(folder, os.O_WRONLY | getattr(os, "O_TMPFILE", 0), 0o666)
    except OSError:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        with os.fdopen(descriptor, "wb") as file:
            with suppress(OSError):  # where there are no locks, no draft is taken for abandoned either
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
            if not draft.exists():  # without `src_dir_fd`, Python would link the symlink and not its file
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
            yield draft
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Those of killed processes, whose locks are gone. An empty draft may be one that is not locked yet."""
    for draft in folder.glob(_DRAFT_NAME.format("*")):
        with suppress(OSError), draft.open("r+b") as file:
            if draft.stat().st_size:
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
