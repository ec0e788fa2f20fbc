"""Joins the databases of several hosts, and chooses the same winners whatever their order."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, func, select
from sqlalchemy.dialects.sqlite import insert

from ascmm.db import formats, schema
from ascmm.db.database import NEEDS_SALVAGE, Database, driver
from ascmm.db.rows import parse_config
from ascmm.db.store import records_by_id
from ascmm.db.verdicts import END_OF_TIME_NS, failed_rows
from ascmm.errors import InputError
from ascmm.records import Provenance

Key = tuple[int, int]  # the ids of a target and a problem
_key = attrgetter("target_id", "problem_id")
_BATCH_ROWS = 10_000
_ON_CONFLICT = {
    "runs": """DO UPDATE SET ended_ns = ifnull(ended_ns, excluded.ended_ns), host = max(host, excluded.host)
               WHERE excluded.ended_ns > ifnull(ended_ns, 0) OR excluded.host > host""",  # a snapshot names no host
    "shapes": f"""DO UPDATE SET {", ".join(f"{each.name} = excluded.{each.name}" for each in schema.shapes.columns)}
                  WHERE (excluded.at_ns, excluded.uuid) > (at_ns, uuid)""",
}
# A snapshot older than format 0003 has no history, but it names its hosts. What a host chose before a later winner, or
# before the end of a run that left the shape without one, it has taken back. It may have been wrong, so it counts as
# withdrawn. Each such moment is kept as a row of history that replaces nothing, for the files that are merged later.
_FRESH_STARTS = """
    SELECT * FROM (
        SELECT target_id, problem_id, at_ns - 1, uuid, run_id
        FROM (SELECT * FROM winners UNION SELECT * FROM winner_history WHERE config_id NOT NULL)
        UNION ALL
        SELECT target_id, problem_id, max(at_ns, ifnull(ended_ns, 0)), uuid, run_id
        FROM shapes JOIN runs ON id = run_id
        WHERE skipped = '' AND (target_id, problem_id) NOT IN (SELECT target_id, problem_id FROM winners)
    ) WHERE NOT EXISTS (SELECT 1 FROM trials)
"""
_ADD_HISTORY = "INSERT OR IGNORE INTO main.winner_history (target_id, problem_id, at_ns, uuid, run_id, replaces)"
_WITHDRAW_BEFORE_STARTS = f"""{_ADD_HISTORY}
    SELECT target_id, problem_id, min(start.at_ns), old.uuid, start.run_id, old.uuid
    FROM main.winner_history AS start JOIN main.winner_history AS old USING (target_id, problem_id)
    WHERE start.config_id IS NULL AND start.replaces IS NULL AND old.at_ns < start.at_ns
    AND old.provenance_id IN (SELECT id FROM main.provenances WHERE checks = '')
    AND (SELECT nullif(host, '') FROM main.runs WHERE id = old.run_id)
        = (SELECT host FROM main.runs WHERE id = start.run_id)
    AND old.uuid NOT IN (SELECT replaces FROM main.winner_history WHERE replaces NOT NULL)
    GROUP BY old.uuid
"""


@dataclass(frozen=True)
class Merged:
    new_trials: int
    changed_winners: int


def merge(db: Path | str, sources: Iterable[Path | str]) -> Merged:
    """Add all that the sources hold to `db`, in one commit. The sources are only read."""
    with ExitStack() as stack:
        stores = [stack.enter_context(Database(source, read_only=True, verbatim=True)) for source in sources]
        for source in stores:
            source.check_whole()
        starts = [row for path in (db, *(each.path for each in stores)) for row in _fresh_starts(Path(path))]
        into = stack.enter_context(Database(db))
        into.check_whole()
        if into.damaged:
            raise InputError(f"{db}: {NEEDS_SALVAGE}")
        with into.writing() as connection:
            count_trials = select(func.count()).select_from(schema.trials)
            old_trials = connection.execute(count_trials).scalar_one()
            # An old snapshot's winners come without their history.
            connection.exec_driver_sql("INSERT OR IGNORE INTO main.winner_history SELECT * FROM main.winners")
            for source in stores:
                if not source.path.samefile(into.path):
                    _copy(source, connection)
            driver(connection).executemany(f"{_ADD_HISTORY} VALUES (?, ?, ?, ?, ?, NULL)", starts)
            connection.exec_driver_sql(_WITHDRAW_BEFORE_STARTS)
            return Merged(connection.execute(count_trials).scalar_one() - old_trials, _update_winners(connection))


def _fresh_starts(path: Path) -> list[Any]:
    if not path.exists():
        return []
    with Database(path, read_only=True) as store, store.reading() as connection:
        sqlite = driver(connection)
        return sqlite.execute(_FRESH_STARTS).fetchall() if formats.format_of(sqlite) < "0003" else []


def _copy(source: Database, into: Connection) -> None:
    """Rows as SQLite holds them: decoding a million trials only to encode them again would be slow."""
    with source.reading() as connection:
        for table in schema.metadata.sorted_tables:
            name, columns = "winner_history" if table is schema.winners else table.name, table.columns.keys()
            key = ", ".join(schema.metadata.tables[name].primary_key.columns.keys())
            add = f"""INSERT INTO main.{name} VALUES ({", ".join("?" * len(columns))})
                      ON CONFLICT ({key}) {_ON_CONFLICT.get(name, "DO NOTHING")}"""
            stored = connection.exec_driver_sql(f"SELECT {', '.join(columns)} FROM {table.name}")
            for rows in stored.partitions(_BATCH_ROWS):
                into.exec_driver_sql(add, list(map(tuple, rows)))


def _update_winners(connection: Connection) -> int:
    """Bring `winners` in line with the history, and count the keys whose winner changed."""
    winners = schema.winners
    old = {_key(row): row.uuid for row in connection.execute(select(winners))}
    new = winners_from_history(connection)
    dropped = old.keys() - new.keys()
    for target_id, problem_id in dropped:
        connection.execute(winners.delete().filter_by(target_id=target_id, problem_id=problem_id))
    if changed := [row._asdict() for key, row in new.items() if row.uuid != old.get(key)]:
        connection.execute(insert(winners).prefix_with("OR REPLACE"), changed)
    return len(dropped) + len(changed)


def winners_from_history(connection: Connection, before_ns: int = END_OF_TIME_NS) -> dict[Key, Row[Any]]:
    """The row of `winner_history` that wins each key, with its config's `json`, as of a moment.

    Of the rows that nothing has replaced and no failure rules out, those of the newest toolchain and kernel
    compete, and the fastest wins.
    """
    provenances, column = records_by_id(connection, Provenance), schema.winner_history.c
    toolchains = {key: replace(provenance, kernel="") for key, provenance in provenances.items()}
    kernels = {key: provenance.kernel for key, provenance in provenances.items()}
    # Version strings have no order, so the newest version is the last that had its first winner.
    query = select(column.provenance_id, first := func.min(column.at_ns)).group_by(column.provenance_id)
    firsts = connection.execute(query.where(column.provenance_id.is_not(None)).order_by(first.desc()))
    first_ns = {version: at_ns for key, at_ns in firsts for version in (toolchains[key], kernels[key])}

    def newest(rows: list[Row[Any]], versions: Mapping[int, Provenance | str]) -> list[Row[Any]]:
        latest_ns = max(first_ns[versions[row.provenance_id]] for row in rows)
        return [row for row in rows if first_ns[versions[row.provenance_id]] == latest_ns]

    def best(rows: list[Row[Any]]) -> Row[Any]:
        families = _grouped(newest(rows, toolchains), lambda row: parse_config(row.json).family)
        current = [row for family in families.values() for row in newest(family, kernels)]
        return min(current, key=lambda row: (row.latency_us, -row.trials, row.at_ns, row.uuid))

    return {key: best(rows) for key, rows in _grouped(_candidates(connection, before_ns), _key).items()}


def _candidates(connection: Connection, before_ns: int) -> Iterable[Row[Any]]:
    history, failures = schema.winner_history, failed_rows(driver(connection), before_ns=before_ns)
    # Another host's copy of a withdrawn winner may be of any toolchain.
    failed = {row[:3] if row[4] == "withdrawn" else row[:4] for row in failures}
    replaced = select(history.c.replaces).where(history.c.replaces.is_not(None), history.c.at_ns < before_ns)
    rows = connection.execute(
        select(history, schema.configs.c.json)
        .join_from(history, schema.configs)  # which leaves out the rows that record a drop
        .where(history.c.at_ns < before_ns, history.c.uuid.not_in(replaced))
    )
    subjects = ((row, (*_key(row), row.config_id, row.provenance_id)) for row in rows)
    return [row for row, subject in subjects if subject not in failed and subject[:3] not in failed]


def _grouped(rows: Iterable[Row[Any]], key: Callable[[Row[Any]], Any]) -> dict[Any, list[Row[Any]]]:
    return {value: list(group) for value, group in groupby(sorted(rows, key=key), key)}
