"""Trials, winners and workloads in one SQLite file.

The file uses a rollback journal, not WAL: every commit is then in the file itself, which can be copied alone,
read from a read-only folder and kept on NFS.
"""

import hashlib
import json
import platform
import secrets
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, QueuePool, Row, Table, and_, create_engine, func, select
from sqlalchemy.dialects.sqlite import insert

from ascmm.db import files, reader, schema
from ascmm.errors import AscmmError
from ascmm.records import Config, Measurement, Problem, Provenance, Shape, Target, Trial, Winner

Named = Problem | Target | Provenance | Config
_TABLES = {Problem: schema.problems, Target: schema.targets, Provenance: schema.provenances, Config: schema.configs}


class Store:
    """A database, open until the `with` block ends. Each call that writes is one commit.

    A missing file is made if `create` allows. With `read_only`, nothing is ever made or changed.
    """

    def __init__(self, path: Path | str, *, create: bool = True, read_only: bool = False) -> None:
        self.path = Path(path)
        self._run_id: int | None = None
        with reader.explained(path):
            if create and not read_only and not self.path.exists():
                with files.published(self.path, replace=False) as draft, files.new_database(draft):
                    pass
        self._engine = create_engine(
            "sqlite://", creator=lambda: reader.connect(self.path, write=not read_only), poolclass=QueuePool
        )
        with self.reading():  # a bad file is refused now, not at the first use
            pass

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(AscmmError):  # on a full disk the run stays unended, as after a kill
            self._end_run()
        self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection that sees one state of the file. Commits wait for it, so keep it short."""
        with self._transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        # A transaction that reads first and asks for the lock later fails at once instead of waiting.
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection

    def begin_run(self, command: str) -> None:
        """What is written from now on belongs to a new run, which ends when the store closes."""
        self._end_run()
        run_id = secrets.randbits(63)
        run = {"id": run_id, "command": command, "host": platform.node(), "started_ns": time.time_ns()}
        with self.writing() as connection:
            connection.execute(insert(schema.runs), run)
        self._run_id = run_id

    def add_shapes(self, shapes: Iterable[Shape], target: Target) -> None:
        """Note names and counts. Entries of one problem add up, and replace those of an earlier call."""
        if not (entries := combined(shapes)):
            return
        with self._recording() as connection:
            _add_named(connection, [target, *entries])
            rows = [
                self._stamp(shape.problem, target, at_ns) | {"name": shape.name, "count": shape.count}
                for at_ns, shape in enumerate(entries.values(), time.time_ns())
            ]
            connection.execute(insert(schema.shapes).prefix_with("OR REPLACE"), rows)

    def add_trials(self, trials: Iterable[Trial]) -> None:
        if not (trials := list(trials)):
            return
        with self._recording() as connection:
            _add_named(connection, [x for t in trials for x in (t.problem, t.target, t.config, t.provenance)])
            keys = {(trial.problem, trial.target) for trial in trials}
            start_ns = max(_next_ns(connection, schema.trials, *key) for key in keys)
            rows = [
                self._stamp(trial.problem, trial.target, at_ns)
                | {"config_id": row_id(trial.config), "provenance_id": row_id(trial.provenance)}
                | _columns(trial.measurement)
                | {"pipe_shares": dict(trial.measurement.pipe_shares)}
                for at_ns, trial in enumerate(trials, start_ns)
            ]
            connection.execute(insert(schema.trials), rows)

    def set_winner(self, winner: Winner) -> None:
        choice = {name: getattr(winner, name) for name in reader.WINNER_FIGURES}
        choice |= {"config_id": row_id(winner.config), "provenance_id": row_id(winner.provenance)}
        with self._recording() as connection:
            old = _winner_row(connection, winner.problem, winner.target)
            if old and all(getattr(old, name) == value for name, value in choice.items()):
                return
            _add_named(connection, [winner.problem, winner.target, winner.config, winner.provenance])
            row = self._succession(connection, winner.problem, winner.target, old) | choice
            connection.execute(insert(schema.winner_history), row)
            connection.execute(insert(schema.winners).prefix_with("OR REPLACE"), row)

    def drop_winner(self, problem: Problem, target: Target) -> None:
        with self._recording() as connection:
            if old := _winner_row(connection, problem, target):
                row = self._succession(connection, problem, target, old)
                connection.execute(insert(schema.winner_history), row)
                connection.execute(schema.winners.delete().where(_of(schema.winners, problem, target)))

    def trials(self, problem: Problem, target: Target) -> list[Trial]:
        """Oldest first. A config may have several trials, of which the latest counts."""
        table = schema.trials
        query = (
            select(schema.configs.c.json, table.c.provenance_id)
            .add_columns(*(table.c[field.name] for field in fields(Measurement)))
            .join_from(table, schema.configs)
            .where(_of(table, problem, target))
            .order_by(table.c.at_ns, table.c.uuid)
        )
        with self.reading() as connection:
            rows = connection.execute(query).all()
            provenances = named(connection, Provenance)
        return [
            Trial(
                problem,
                target,
                parse_config(config),
                provenances[provenance_id],
                Measurement(status, latency_us, reason, tuple(samples_us), pipe_shares, checked),
            )
            for config, provenance_id, status, latency_us, reason, samples_us, pipe_shares, checked in rows
        ]

    def all_trials(self, backend: str | None = None) -> Iterator[Trial]:
        """Every trial, or those of one back end, a shape at a time."""
        with self.reading() as connection:
            keys = connection.execute(select(*schema.trials.c["target_id", "problem_id"]).distinct()).all()
            problems, targets = named(connection, Problem), named(connection, Target)
        for target, problem in sorted((targets[target], problems[problem]) for target, problem in keys):
            if backend in (None, target.backend):
                yield from self.trials(problem, target)

    def winners(self, target: Target | None = None) -> list[Winner]:
        """Sorted by target, then problem."""
        with self.reading() as connection:
            driver: Any = connection.connection.driver_connection
            winners = [winner for winner in reader.select_winners(driver) if target in (None, winner.target)]
        return sorted(winners, key=lambda winner: (winner.target, winner.problem))

    def shapes(self, target: Target | None = None) -> list[Shape]:
        """In the order listed. Without a target, a problem that several have comes once, as last listed."""
        query = select(*schema.shapes.c["problem_id", "name", "count"]).order_by(schema.shapes.c.at_ns)
        if target:
            query = query.where(schema.shapes.c.target_id == row_id(target))
        with self.reading() as connection:
            problems = named(connection, Problem)
            rows = connection.execute(query)
            return list({key: Shape(problems[key], name, count) for key, name, count in rows}.values())

    def targets(self) -> list[Target]:
        with self.reading() as connection:
            return sorted(named(connection, Target).values())

    def compact(self) -> None:
        """Give the space of deleted rows back to the disk."""
        with self._transaction("VACUUM"):
            pass

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        with reader.explained(self.path), files.driver_errors(), self._engine.begin() as connection:
            connection.exec_driver_sql(begin)
            yield connection

    @contextmanager
    def _recording(self) -> Iterator[Connection]:
        if self._run_id is None:
            self.begin_run("")
        with self.writing() as connection:
            yield connection

    def _end_run(self) -> None:
        if self._run_id is not None:
            this_run = schema.runs.update().where(schema.runs.c.id == self._run_id)
            with self.writing() as connection:
                connection.execute(this_run.values(ended_ns=time.time_ns()))
            self._run_id = None

    def _stamp(self, problem: Problem, target: Target, at_ns: int) -> dict[str, Any]:
        key = {"target_id": row_id(target), "problem_id": row_id(problem)}
        return key | {"at_ns": at_ns, "uuid": uuid.uuid4().bytes, "run_id": self._run_id}

    def _succession(
        self, connection: Connection, problem: Problem, target: Target, old: Row[Any] | None
    ) -> dict[str, Any]:
        at_ns = _next_ns(connection, schema.winner_history, problem, target)
        return self._stamp(problem, target, at_ns) | {"replaces": old.uuid if old else None}


def combined(shapes: Iterable[Shape]) -> dict[Problem, Shape]:
    """One shape a problem, with all of its names and the sum of its counts."""
    entries: dict[Problem, list[Shape]] = {}
    for shape in shapes:
        entries.setdefault(shape.problem, []).append(shape)
    return {
        problem: Shape(
            problem,
            ", ".join(dict.fromkeys(shape.name for shape in alike if shape.name)),
            sum(shape.count for shape in alike),
        )
        for problem, alike in entries.items()
    }


@lru_cache(maxsize=1 << 16)
def row_id(record: Named) -> int:
    """The id that a record has in every database. This digest is part of the format."""
    content = json.dumps(record if isinstance(record, Config) else _columns(record), sort_keys=True)
    return int.from_bytes(hashlib.sha256(content.encode()).digest()[:8], "big", signed=True)


def named(connection: Connection, kind: type[Problem | Target | Provenance]) -> dict[int, Any]:
    """All stored records of a kind, by id."""
    return {key: kind(*values) for key, *values in connection.execute(select(_TABLES[kind]))}


@lru_cache(maxsize=1 << 14)
def parse_config(text: str) -> Config:
    return Config(json.loads(text))


def _add_named(connection: Connection, records: Iterable[Named]) -> None:
    rows: dict[type, list[dict[str, Any]]] = {}
    for record in set(records):
        columns = {"json": json.dumps(record)} if isinstance(record, Config) else _columns(record)
        rows.setdefault(type(record), []).append({"id": row_id(record), **columns})
    for kind, batch in rows.items():
        connection.execute(insert(_TABLES[kind]).on_conflict_do_nothing(), batch)


def _columns(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__slots__}


def _of(table: Table, problem: Problem, target: Target) -> Any:
    return and_(table.c.target_id == row_id(target), table.c.problem_id == row_id(problem))


def _winner_row(connection: Connection, problem: Problem, target: Target) -> Row[Any] | None:
    return connection.execute(select(schema.winners).where(_of(schema.winners, problem, target))).first()


def _next_ns(connection: Connection, table: Table, problem: Problem, target: Target) -> int:
    """Now, but after the shape's last row even if a clock was set back or another host's runs ahead."""
    last_ns = connection.scalar(select(func.max(table.c.at_ns)).where(_of(table, problem, target)))
    return max(time.time_ns(), (last_ns or 0) + 1)
