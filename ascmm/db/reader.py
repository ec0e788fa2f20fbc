"""Opens a database with `sqlite3` alone, and reads its winners without writing a byte."""

import errno
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from ascmm.errors import AscmmError, InputError
from ascmm.records import Config, Problem, Provenance, Target, Winner

APPLICATION_ID = int.from_bytes(b"ASCM", "big")  # SQLite keeps it in the file's header
FORMAT = "0001"  # the newest migration
WRITER_WAIT_S = 120
READER_WAIT_S = 0.5  # a commit takes milliseconds; past this, a reader takes a copy instead

WINNER_FIGURES = Winner.__slots__[4:]  # the fields after the provenance, which have a column each


def read_winners(path: Path | str) -> list[Winner]:
    """Every winner of a database or of an exported snapshot."""
    with explained(path), closing(connect(Path(path))) as connection:
        connection.execute("BEGIN")
        return select_winners(connection)


def select_winners(connection: sqlite3.Connection) -> list[Winner]:
    """Call it inside a transaction. It works by column, since a server waits for this as it starts."""
    targets = {row[0]: Target(*row[1:]) for row in connection.execute("SELECT * FROM targets")}
    provenances = {row[0]: Provenance(*row[1:]) for row in connection.execute("SELECT * FROM provenances")}
    texts = connection.execute("SELECT * FROM configs WHERE id IN (SELECT config_id FROM winners)")
    configs = {key: Config(json.loads(text)) for key, text in texts}

    names = [*Problem.__slots__, "target_id", "config_id", "provenance_id", *WINNER_FIGURES]
    query = f"SELECT {', '.join(names)} FROM winners JOIN problems ON problems.id = problem_id"
    rows = connection.execute(query).fetchall()
    columns: dict[str, Iterable[Any]] = {name: map(itemgetter(i), rows) for i, name in enumerate(names)}
    columns |= {flag: map(bool, columns[flag]) for flag in ("bias", "tied")}
    for name, records in (("target", targets), ("config", configs), ("provenance", provenances)):
        columns[name] = map(records.__getitem__, columns[f"{name}_id"])
    columns["problem"] = _records(Problem, len(rows), columns)
    return _records(Winner, len(rows), columns)


def _records(kind: Any, count: int, columns: dict[str, Iterable[Any]]) -> list[Any]:
    """Fill the slots directly, which takes a third of the time of a frozen dataclass's `__init__`."""
    records = list(map(object.__new__, [kind] * count))
    for name in kind.__slots__:
        list(map(getattr(kind, name).__set__, records, columns[name]))
    return records


def connect(path: Path, *, write: bool = False) -> sqlite3.Connection:
    """A connection to a file that is whole and ours. It begins no transaction by itself."""
    if not path.is_file():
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
    except sqlite3.DatabaseError as error:
        for sign, kind, cause in _CAUSES:
            if sign in str(error):
                raise kind(f"{path}: {cause}") from error
        raise AscmmError(f"{path}: {error}") from error


_DAMAGED = "the database is cut short or damaged"
_CAUSES = [
    ("not a database", InputError, "not an ascmm database (not an SQLite file)"),
    ("malformed", InputError, _DAMAGED),
    ("no such", InputError, f"{_DAMAGED}: a table or column is missing"),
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
    (found,) = connection.execute("SELECT max(version_num) FROM alembic_version").fetchone()
    if found != FORMAT:
        raise InputError(f"{name}: format {found} is newer than this ascmm reads ({FORMAT}); upgrade ascmm")
    # SQLite notices missing pages, but fills a part of one with zeros.
    if file.stat().st_size % connection.execute("PRAGMA page_size").fetchone()[0]:
        raise InputError(f"{name}: {_DAMAGED}")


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
