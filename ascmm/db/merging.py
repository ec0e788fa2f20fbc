"""Joins the databases of several hosts."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, func, select
from sqlalchemy.dialects.sqlite import insert

from ascmm.db import schema
from ascmm.db.history import standing_winners
from ascmm.db.store import NEEDS_SALVAGE, Store
from ascmm.errors import InputError

_BATCH_ROWS = 10_000
_ON_CONFLICT = {
    "runs": "DO UPDATE SET ended_ns = excluded.ended_ns WHERE excluded.ended_ns > ifnull(ended_ns, 0)",
    "shapes": """DO UPDATE SET (at_ns, uuid, run_id, name, count)
                     = (excluded.at_ns, excluded.uuid, excluded.run_id, excluded.name, excluded.count)
                 WHERE (excluded.at_ns, excluded.uuid) > (at_ns, uuid)""",
}


@dataclass(frozen=True)
class Merged:
    new_trials: int
    changed_winners: int


def merge(db: Path | str, sources: Iterable[Path | str]) -> Merged:
    """Add all that the sources hold to `db`, in one commit. The sources are only read."""
    with ExitStack() as stack:
        stores = [stack.enter_context(Store(source, read_only=True)) for source in sources]
        into = stack.enter_context(Store(db))
        if into.damaged_rows:
            raise InputError(f"{db}: {NEEDS_SALVAGE}")
        with into.writing() as connection:
            count_trials = select(func.count()).select_from(schema.trials)
            old_trials = connection.execute(count_trials).scalar_one()
            # A snapshot's winners come without their history.
            connection.exec_driver_sql("INSERT OR IGNORE INTO winner_history SELECT * FROM winners")
            for source in stores:
                if not source.path.samefile(into.path):
                    for table, rows in _batches(source):
                        _add(connection, "winner_history" if table == "winners" else table, rows)
            return Merged(connection.execute(count_trials).scalar_one() - old_trials, _elect(connection))


def _batches(source: Store) -> Iterator[tuple[str, list[tuple[Any, ...]]]]:
    """Rows as SQLite holds them: decoding a million trials only to encode them again would be slow."""
    with source.reading() as connection:
        for table in schema.metadata.sorted_tables:
            query = f"SELECT {', '.join(table.columns.keys())} FROM {table.name}"
            for rows in connection.exec_driver_sql(query).partitions(_BATCH_ROWS):
                yield table.name, list(map(tuple, rows))


def _add(connection: Connection, table: str, rows: list[tuple[Any, ...]]) -> None:
    places = ", ".join("?" * len(rows[0]))
    resolution = _ON_CONFLICT.get(table, "DO NOTHING")
    key = ", ".join(schema.metadata.tables[table].primary_key.columns.keys())
    connection.exec_driver_sql(f"INSERT INTO {table} VALUES ({places}) ON CONFLICT ({key}) {resolution}", rows)


def _elect(connection: Connection) -> int:
    """Bring `winners` in line with the history, and count the keys whose winner changed."""
    winners = schema.winners
    old = {(row.target_id, row.problem_id): row.uuid for row in connection.execute(select(winners))}
    new = standing_winners(connection)
    dropped = old.keys() - new.keys()
    for target_id, problem_id in dropped:
        connection.execute(winners.delete().filter_by(target_id=target_id, problem_id=problem_id))
    if changed := [row._asdict() for key, row in new.items() if row.uuid != old.get(key)]:
        connection.execute(insert(winners).prefix_with("OR REPLACE"), changed)
    return len(dropped) + len(changed)
