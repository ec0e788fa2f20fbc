"""Turns records into rows and back with `sqlite3` alone, leaving out rows that are damaged.

SQLite keeps no checksums. But the id of a problem, target, provenance or config is a digest of its content, so
any change to one of those shows. Other values can only be checked for their type and range.
"""

import json
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import sha256
from operator import attrgetter
from typing import Any

from ascmm.db.formats import as_newest, format_of
from ascmm.hardware import Target
from ascmm.problems import BASIC_FIELDS, AnyProblem, KernelProblem, Problem
from ascmm.records import Config, Provenance, Winner

WINNER_FIGURES = Winner.__slots__[4:]  # the fields after the provenance, which have a column each
A_TIME = "BETWEEN 1e-6 AND 1e12"  # in microseconds. Text and blobs sort after every number
SOUND_FIGURES = f"""
    latency_us {A_TIME} AND spread_us BETWEEN 0 AND 1e12
    AND ifnull(nullif(baseline_us, 0), 1) {A_TIME} AND ifnull(nullif(vendor_us, 0), 1) {A_TIME}
    AND typeof(bounding_pipe) = 'text' AND tied IN (0, 1) AND typeof(search) = 'text' AND typeof(trials) = 'integer'
"""
_LATER_COLUMNS = ("torch_npu", "checks", "live_rows")
_COLUMNS = {
    "problems": (*BASIC_FIELDS, "extra"),
    "targets": Target.__slots__,
    "provenances": Provenance.__slots__,
    "configs": ("json",),
}
_NO_MATMUL = {"m": 0, "n": 0, "k": 0, "dtype": "", "out_dtype": "", "bias": False, "layout": ""}


@lru_cache(maxsize=1 << 16)
def row_id(record: AnyProblem | Target | Provenance | Config) -> int:
    """The id that a record has in every database. This digest is part of the format."""
    return _digest_of(record if isinstance(record, Config) else columns_of(record))


def outdated_ids(connection: sqlite3.Connection) -> dict[int, int]:
    """Before format 0003, a problem could have another id, if its bias was passed as 0 or 1. Each with today's."""
    problems = sound_records(connection, "problems") if format_of(connection) < "0003" else {}
    return {key: row_id(each) for key, each in problems.items() if isinstance(each, Problem) and key != row_id(each)}


def columns_of(record: Any) -> dict[str, Any]:
    """Columns that came after format 0001 are left out while they are empty, so that stored ids hold."""
    if isinstance(record, Config):
        return {"json": json.dumps(record)}
    if not isinstance(record, Problem | KernelProblem):
        columns = {name: getattr(record, name) for name in record.__slots__}
        return {name: value for name, value in columns.items() if value or name not in _LATER_COLUMNS}
    columns = {name: getattr(record, name, blank) for name, blank in _NO_MATMUL.items()}
    return columns | {"extra": json.dumps(extra, sort_keys=True)} if (extra := record.non_defaults()) else columns


@lru_cache(maxsize=1 << 14)
def parse_config(text: str) -> Config:
    return Config(json.loads(text))


def sound_winners(connection: sqlite3.Connection) -> list[Winner]:
    """Call it inside a transaction. It works by column, since a server waits for this as it starts."""
    problems, targets = sound_records(connection, "problems"), sound_records(connection, "targets")
    configs = sound_records(connection, "configs", "id IN (SELECT config_id FROM winners)")
    provenances = sound_records(connection, "provenances")
    parts = {"problem": problems, "target": targets, "config": configs, "provenance": provenances}
    names = [f"{part}_id" for part in parts] + list(WINNER_FIGURES)
    rows = fetch(connection, f"SELECT {', '.join(names)} FROM winners WHERE {SOUND_FIGURES}")
    rows = [r for r in rows if r[0] in problems and r[1] in targets and r[2] in configs and r[3] in provenances]
    columns = {name: [row[index] for row in rows] for index, name in enumerate(Winner.__slots__)}
    found = {part: map(records.__getitem__, columns[part]) for part, records in parts.items()}
    return _records(Winner, len(rows), {**columns, **found, "tied": map(bool, columns["tied"])})


def sound_records(connection: sqlite3.Connection, table: str, condition: str = "1") -> dict[int, Any]:
    """By id, the rows of `problems`, `targets`, `provenances` or `configs` that are sound."""
    names = _COLUMNS[table]
    rows = fetch(connection, f"SELECT id, {', '.join(names)} FROM {as_newest(connection, table)} WHERE {condition}")
    records: dict[int, Any] = _released_problems(rows) if table == "problems" else {}
    for key, *values in (row for row in rows if row[0] not in records):
        with suppress(TypeError, ValueError):
            if record := _record(table, key, dict(zip(names, values, strict=True))):
                records[key] = record
                if table == "problems" and not values[-1]:  # the short cut missed it, so its id is outdated
                    records[row_id(record)] = record
    return records


def _record(table: str, key: int, columns: dict[str, Any]) -> AnyProblem | Target | Provenance | Config | None:
    match table:
        case "problems":
            return _problem(key, columns)
        case "targets" if _digest_of(columns) == key:
            return Target(**columns)
        case "configs" if config_id(columns["json"]) == key:
            return parse_config(columns["json"])
        # A changed provenance only makes its winners stale, which is no reason to leave them out.
        case "provenances" if all(isinstance(value, str) for value in columns.values()):
            return Provenance(**columns)
    return None


def _problem(key: int, columns: dict[str, Any]) -> AnyProblem | None:
    columns = {name: value for name, value in columns.items() if name in BASIC_FIELDS or value}
    if key not in (_digest_of(columns | {"bias": bool(columns["bias"])}), _digest_of(columns)):  # see `outdated_ids`
        return None
    extra = json.loads(columns.pop("extra", "{}"))
    if "operation" in extra:
        return KernelProblem(**extra)
    if extra.keys() <= set(Problem.__slots__):
        return Problem(**columns, **extra)
    # A newer ascmm's field is no damage. Its rows are kept, but match no lookup.
    return KernelProblem("newer-matmul", {name: str(value) for name, value in (columns | extra).items()})


@lru_cache(maxsize=1 << 14)
def config_id(text: Any) -> int | None:
    """The id that a stored config should have, or None if it is no config."""
    with suppress(TypeError, ValueError):
        return row_id(parse_config(text))
    return None


def _released_problems(rows: list[Any]) -> dict[int, Problem]:
    """A short cut for the usual row. `json.dumps` and `Problem` for each would double the time of a load."""
    like = cache(lambda dtype, out, bias, layout: Problem(1, 1, 1, dtype, out, bias=bool(bias), layout=layout))
    found = {}
    for key, m, n, k, dtype, out, bias, layout, extra in rows:
        rest = f'"dtype": "{dtype}", "k": {k}, "layout": "{layout}", "m": {m}, "n": {n}, "out_dtype": "{out}"}}'
        if not extra and key == _digest(f'{{"bias": {"true" if bias else "false"}, {rest}'):
            found[key] = m, n, k, like(dtype, out, bias, layout)
    m, n, k, alike = ([each[index] for each in found.values()] for index in range(4))
    columns = {name: map(attrgetter(name), alike) for name in Problem.__slots__}
    return dict(zip(found, _records(Problem, len(found), {**columns, "m": m, "n": n, "k": k}), strict=True))


def _records(kind: Any, count: int, columns: dict[str, Iterable[Any]]) -> list[Any]:
    """Fill the slots directly, which takes a third of the time of a frozen dataclass's `__init__`."""
    records = list(map(object.__new__, [kind] * count))
    for name in kind.__slots__:
        list(map(getattr(kind, name).__set__, records, columns[name]))
    return records


def decode_leniently(text: bytes) -> str:
    return text.decode(errors="replace")


def fetch(connection: sqlite3.Connection, query: str) -> list[Any]:
    try:
        return connection.execute(query).fetchall()
    except sqlite3.OperationalError as error:
        if "decode" not in str(error):
            raise
    connection.text_factory = decode_leniently  # too slow to be the default
    return connection.execute(query).fetchall()


def _digest_of(values: dict[str, Any]) -> int:
    return _digest(json.dumps(values, sort_keys=True))


def _digest(content: str) -> int:
    return int.from_bytes(sha256(content.encode()).digest()[:8], "big", signed=True)
