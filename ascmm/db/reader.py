"""Opens a database with `sqlite3` alone, and reads what a server needs without writing a byte."""

import errno
import logging
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ascmm.db import formats, rows, verdicts
from ascmm.errors import AscmmError, InputError
from ascmm.records import Verdict, Winner

log = logging.getLogger(__name__)

APPLICATION_ID = int.from_bytes(b"ASCM", "big")  # SQLite keeps it in the file's header
WRITER_WAIT_S = 120
READER_WAIT_S = 0.5  # a commit takes milliseconds; past this, a reader takes a copy instead
DAMAGED = "the database is cut short or damaged"


class Findings(NamedTuple):
    winners: list[Winner]
    failures: list[Verdict]  # configs that must not be launched for their problem
    passes: list[Verdict]  # the configs of users' kernels that ran and have not failed since, fastest first


def read_winners(path: Path | str) -> list[Winner]:
    """Every sound winner of a database or of an exported snapshot. Damage that leaves none is an error."""
    with explained(path), closing(connect(Path(path))) as connection:
        connection.execute("BEGIN")
        return _winners(connection, path)


def read_findings(path: Path | str) -> Findings:
    """The winners, and what is known of the other configs."""
    with explained(path), closing(connect(Path(path))) as connection:
        connection.execute("BEGIN")
        winners, failed = _winners(connection, path), verdicts.failed_rows(connection, latest=True)
        failures = verdicts.as_records(connection, failed)
        if len(failures) < len(failed):
            warn_of_damage(path)
        refused = {row[:3] for row in failed}
        passed = [row for row in verdicts.passed_rows(connection) if row[:3] not in refused]
        return Findings(winners, failures, verdicts.as_records(connection, sorted(passed, key=lambda row: row[-1])))


def _winners(connection: sqlite3.Connection, path: Path | str) -> list[Winner]:
    winners = rows.sound_winners(connection)
    (stored,) = connection.execute("SELECT count(*) FROM winners").fetchone()
    if stored > len(winners) or not has_sound_pages(connection, "winners"):
        if not winners:
            raise InputError(f"{path}: {DAMAGED}")
        warn_of_damage(path)
    return winners


def has_sound_pages(connection: sqlite3.Connection, table: str = "") -> bool:
    """Of one table, or of all. A page with a wrong count of rows hides some from every query."""
    return connection.execute(f"PRAGMA main.quick_check({table or 1})").fetchone() == ("ok",)


def warn_of_damage(path: Path | str) -> None:
    log.warning("%s: the database is damaged, and some rows are left out. The rest is used.", path)


def connect(path: Path, *, write: bool = False) -> sqlite3.Connection:
    """A connection to a file that is whole and ours. It begins no transaction by itself."""
    if not path.is_file():
        with suppress(FileNotFoundError):
            path.stat()  # which names any other cause, such as a loop of links
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such database'}")
    if not path.stat().st_size:
        raise InputError(f"{path}: the file is empty, not an ascmm database")
    _check_owner(path)
    while True:
        try:
            return _open(path, path, write)
        except sqlite3.OperationalError as error:
            if write or not ("locked" in str(error) or _journal(path).exists()):
                raise
        if connection := _open_last_commit(path):
            return connection


@contextmanager
def explained(path: Path | str) -> Iterator[None]:
    """Turn what SQLite and the file system raise into a message that names the file and the cause."""
    try:
        yield
    except OSError as error:
        kind = AscmmError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else InputError
        raise kind(f"{path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:  # SQLite's message quotes a damaged table definition
        raise InputError(f"{path}: {DAMAGED}") from error
    except MemoryError as error:  # also how SQLite answers some damaged lengths
        raise AscmmError(f"{path}: out of memory, or {DAMAGED}") from error
    except sqlite3.DatabaseError as error:
        for sign, kind, cause in _CAUSES:
            if sign in str(error):
                raise kind(f"{path}: {cause}") from error
        raise AscmmError(f"{path}: {error}") from error


_CAUSES = [
    ("not a database", InputError, "not an ascmm database (not an SQLite file)"),
    ("malformed", InputError, DAMAGED),
    ("unsupported file format", InputError, DAMAGED),
    ("no such", InputError, f"{DAMAGED}: a table or column is missing"),
    ("unable to open", InputError, "cannot open the file; check its permissions and its folder's"),
    ("readonly", InputError, "cannot write: the file or its folder is read-only"),
    ("is full", AscmmError, "the disk is full; what was saved before is intact"),
    ("I/O error", AscmmError, "disk I/O error (is the disk or a quota full?)"),
    ("locked", AscmmError, f"another process has held the database's lock for {WRITER_WAIT_S} s"),
]


def _open(file: Path, name: Path, write: bool) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{file.absolute().as_uri()}?mode={'rw' if write else 'ro'}",
        uri=True,
        timeout=WRITER_WAIT_S if write else READER_WAIT_S,
        isolation_level=None,
        check_same_thread=False,
    )
    try:
        _check_format(connection, file, name)
    except BaseException:
        connection.close()
        raise
    connection.execute(f"PRAGMA busy_timeout = {WRITER_WAIT_S * 1000}")
    connection.execute("PRAGMA cache_spill = 100000")  # pages; a writer that spills locks readers out early
    return connection


def _check_owner(path: Path) -> None:
    """By the header alone: a normal open replays a foreign file's journal, or leaves files beside it."""
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
        connection.execute("PRAGMA writable_schema = ON")  # or half a commit is taken for damage
        if connection.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
            raise InputError(f"{path}: not an ascmm database (an SQLite file of another program)")


def _check_format(connection: sqlite3.Connection, file: Path, name: Path) -> None:
    found = formats.format_of(connection)
    if not re.fullmatch("[0-9]{4}", found) or not int(found):
        raise InputError(f"{name}: {DAMAGED}")
    if found > formats.FORMAT:
        raise InputError(f"{name}: format {found} is newer than this ascmm reads ({formats.FORMAT}); upgrade ascmm")
    # SQLite notices missing pages, but fills a part of one with zeros.
    if file.stat().st_size % connection.execute("PRAGMA page_size").fetchone()[0]:
        raise InputError(f"{name}: {DAMAGED}")


def _open_last_commit(path: Path) -> sqlite3.Connection | None:
    """Read past a writer that died in a commit, or is long in one; None if the file moved on meanwhile.

    Undoing half a commit is a write, so it is done to a private copy of the file and its journal.
    """
    import shutil
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy.db")
        before_ns = path.stat().st_mtime_ns
        shutil.copyfile(path, copy)
        with suppress(FileNotFoundError):
            shutil.copyfile(_journal(path), _journal(copy))
        if path.stat().st_mtime_ns != before_ns:
            return None
        _open(copy, path, write=True).close()
        return _open(copy, path, write=False)  # an open file outlives its folder


def _journal(path: Path) -> Path:
    return Path(f"{path.resolve()}-journal")
