"""Turns rows into records with `sqlite3` alone, leaving out those that are damaged.

SQLite keeps no checksums. But the id of a problem, target, provenance or config is a digest of its content, so
any change to one of those shows. Other values can only be checked for their type and range.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Any

from ascmm.records import Config, Problem, Provenance, Target, Winner

Named = Problem | Target | Provenance | Config

FORMAT = "0001"  # the newest migration
# What a reader assumes in a file that is older than a column: the migration, table, column and value.
ADDED_COLUMNS: list[tuple[str, str, str, str]] = []

WINNER_FIGURES = Winner.__slots__[4:]  # the fields after the provenance, which have a column each
A_TIME = "BETWEEN 1e-6 AND 1e12"  # in microseconds. Text and blobs sort after every number
SOUND_FIGURES = f"""
    latency_us {A_TIME} AND spread_us BETWEEN 0 AND 1e12
    AND ifnull(nullif(baseline_us, 0), 1) {A_TIME} AND ifnull(nullif(vendor_us, 0), 1) {A_TIME}
    AND typeof(bounding_pipe) = 'text' AND tied IN (0, 1) AND typeof(search) = 'text' AND typeof(trials) = 'integer'
"""


@lru_cache(maxsize=1 << 16)
def row_id(record: Named) -> int:
    """The id that a record has in every database. This digest is part of the format."""
    return _digest(json.dumps(record if isinstance(record, Config) else columns_of(record), sort_keys=True))


@lru_cache(maxsize=1 << 12)
def problem_ids(problem: Problem) -> tuple[int, int]:
    """Its id, and the one that release 0.1.0 gave it if its bias was passed as 0 or 1."""
    return row_id(problem), _digest(json.dumps(columns_of(problem) | {"bias": int(problem.bias)}, sort_keys=True))


def columns_of(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__slots__}


def format_of(connection: sqlite3.Connection) -> str:
    return str(connection.execute("SELECT max(version_num) FROM alembic_version").fetchone()[0])


def as_newest(connection: sqlite3.Connection, table: str) -> str:
    """SQL for a stored table with the columns of the newest format, whichever format the file has."""
    found = format_of(connection)
    added = (f"{value} AS {column}" for since, name, column, value in ADDED_COLUMNS if name == table and since > found)
    return f"(SELECT {', '.join(['*', *added])} FROM main.{table})"


def sound_winners(connection: sqlite3.Connection) -> list[Winner]:
    """Call it inside a transaction. It works by column, since a server waits for this as it starts."""
    parts = {
        "problem": sound_problems(connection),
        "target": sound_records(connection, "targets"),
        "config": sound_records(connection, "configs", "id IN (SELECT config_id FROM winners)"),
        "provenance": sound_records(connection, "provenances"),
    }
    names = [f"{part}_id" for part in parts] + list(WINNER_FIGURES)
    rows = _fetch(connection, f"SELECT {', '.join(names)} FROM winners WHERE {SOUND_FIGURES}")
    problems, targets, configs, provenances = parts.values()
    rows = [r for r in rows if r[0] in problems and r[1] in targets and r[2] in configs and r[3] in provenances]
    columns = _by_column(Winner.__slots__, rows)
    columns |= {part: map(records.__getitem__, columns[part]) for part, records in parts.items()}
    return _records(Winner, len(rows), columns | {"tied": map(bool, columns["tied"])})


def sound_records(connection: sqlite3.Connection, table: str, condition: str = "1") -> dict[int, Any]:
    """By id, the rows of `problems`, `targets`, `provenances` or `configs` that are sound."""
    if table == "problems":
        return sound_problems(connection)
    build, names = _BUILDERS[table]
    records = {}
    query = f"SELECT id, {', '.join(names)} FROM {as_newest(connection, table)} WHERE {condition}"
    for key, *values in _fetch(connection, query):
        with suppress(TypeError, ValueError):
            record = build(*values)
            # A changed provenance only makes its winners stale, which is no reason to leave them out.
            if row_id(record) == key or (table == "provenances" and all(type(each) is str for each in values)):
                records[key] = record
    return records


def sound_problems(connection: sqlite3.Connection) -> dict[int, Problem]:
    names = ("id", *Problem.__slots__)
    rows = _fetch(connection, f"SELECT {', '.join(names)} FROM {as_newest(connection, 'problems')}")
    rows = [row for row in rows if _is_sound_problem(*row)]
    columns = _by_column(names, rows)
    problems = _records(Problem, len(rows), columns | {"bias": map(bool, columns["bias"])})
    return dict(zip(columns["id"], problems, strict=True))


def _is_sound_problem(key: int, m: int, n: int, k: int, dtype: str, out_dtype: str, bias: int, layout: str) -> bool:
    """Spells out what `problem_ids` digests: `json.dumps` would double the time that a table takes to load."""
    rest = f'"dtype": "{dtype}", "k": {k}, "layout": "{layout}", "m": {m}, "n": {n}, "out_dtype": "{out_dtype}"}}'
    flag = "true" if bias else "false"
    return key == _digest(f'{{"bias": {flag}, {rest}') or key == _digest(f'{{"bias": {bias}, {rest}')


@lru_cache(maxsize=1 << 14)
def parse_config(text: str) -> Config:
    return Config(json.loads(text))


_BUILDERS: dict[str, tuple[Callable[..., Named], Sequence[str]]] = {
    "targets": (Target, Target.__slots__),
    "provenances": (Provenance, Provenance.__slots__),
    "configs": (parse_config, ["json"]),
}


def decode_leniently(text: bytes) -> str:
    return text.decode(errors="replace")


def _fetch(connection: sqlite3.Connection, query: str) -> list[Any]:
    try:
        return connection.execute(query).fetchall()
    except sqlite3.OperationalError as error:
        if "decode" not in str(error):
            raise
    connection.text_factory = decode_leniently  # too slow to be the default
    return connection.execute(query).fetchall()


def _digest(content: str) -> int:
    return int.from_bytes(sha256(content.encode()).digest()[:8], "big", signed=True)


def _by_column(names: Sequence[str], rows: list[Any]) -> dict[str, Iterable[Any]]:
    return dict(zip(names, zip(*rows, strict=True), strict=True)) if rows else dict.fromkeys(names, ())


def _records(kind: Any, count: int, columns: dict[str, Iterable[Any]]) -> list[Any]:
    """Fill the slots directly, which takes a third of the time of a frozen dataclass's `__init__`."""
    records = list(map(object.__new__, [kind] * count))
    for name in kind.__slots__:
        list(map(getattr(kind, name).__set__, records, columns[name]))
    return records
