"""Trials, winners and workloads, as records."""

import platform
import secrets
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from typing import Any

from sqlalchemy import Connection, Insert, Row, Table, bindparam, select

from ascmm.db import rows, schema, snapshots, verdicts
from ascmm.db.database import Database, driver
from ascmm.db.listings import public_source, standing
from ascmm.db.rows import parse_config, row_id
from ascmm.errors import AscmmError
from ascmm.hardware import Target
from ascmm.problems import AnyProblem, Listing, Origin, Problem, Shape
from ascmm.records import Config, Measurement, Provenance, Trial, Verdict, Winner

_TABLES = {Problem: schema.problems, Target: schema.targets, Provenance: schema.provenances, Config: schema.configs}
_THROUGH_VIEWS: dict[str, Any] = {"schema_translate_map": {}}
_TRIALS = (
    select(schema.configs.c.json, schema.trials.c.provenance_id, *schema.trials.c[Measurement.__slots__])
    .select_from(schema.trials)
    .filter_by(target_id=bindparam("target_id"), problem_id=bindparam("problem_id"))
    .join(schema.configs)
    .order_by(*schema.trials.c["at_ns", "uuid"])
)


class Store(Database):
    """Each call that writes is one commit."""

    _run_id: int | None = None
    _command = ""

    def close(self) -> None:
        if self._run_id is not None:
            with suppress(AscmmError), self.writing() as connection:  # on a full disk it stays unended, as after a kill
                connection.execute(schema.runs.update().filter_by(id=self._run_id).values(ended_ns=time.time_ns()))
        super().close()

    def begin_run(self, command: str) -> None:
        """What is written from now on belongs to this run, which ends when the store closes."""
        run_id = secrets.randbits(63)
        run = {"id": run_id, "command": command, "host": platform.node(), "started_ns": time.time_ns()}
        with self.writing() as connection:
            connection.execute(_put(schema.runs), run)
        self._run_id, self._command = run_id, command

    def add_shapes(self, shapes: Iterable[Shape], target: Target, *, skipped: str = "") -> None:
        """Note names and counts. They replace those that the same origin gave a problem before.

        `skipped` says why the shapes will not be tuned.
        """
        listed: dict[AnyProblem, dict[tuple[Origin, str], dict[str, Any]]] = defaultdict(dict)
        for shape in shapes:
            if all(abs(rows.columns_of(shape.problem)[size]) < 2**63 for size in "mnk"):  # SQLite's largest integer
                key = shape.origin.without_times(), shape.name
                row = shape.origin._asdict() | {"name": shape.name, "count": 0, "skipped": skipped}
                listed[shape.problem].setdefault(key, row)["count"] += shape.count
        if not listed:
            return
        with self._recording() as connection:
            self._add_records(connection, [target, *listed])
            batch = []
            for at_ns, problem in enumerate(listed, _next_ns(connection, schema.shapes)):
                stamp = self._stamp(problem, target, at_ns)
                batch += [stamp | row for row in listed[problem].values()]
            connection.execute(_put(schema.shapes), batch)

    def add_trials(self, trials: Iterable[Trial]) -> None:
        if not (trials := list(trials)):
            return
        keys = {(trial.problem, trial.target) for trial in trials}
        retried = (each for key in keys if self._command == verdicts.RETRY for each in self.failures(*key))
        failed = {each[:4] for each in retried}
        with self._recording() as connection:
            self._add_records(connection, [x for t in trials for x in (t.problem, t.target, t.config, t.provenance)])
            start_ns = max(_next_ns(connection, schema.trials, **_ids(*key)) for key in keys)
            batch = [
                self._stamp(trial.problem, trial.target, at_ns)
                | {"config_id": row_id(trial.config), "provenance_id": row_id(trial.provenance)}
                | rows.columns_of(trial.measurement)
                | {"pipe_shares": dict(trial.measurement.pipe_shares)}
                for at_ns, trial in enumerate(trials, start_ns)
            ]
            connection.execute(_put(schema.trials), batch)
            for trial, row in zip(trials, batch, strict=True):
                has_passed = row["status"] == "ok" and row["checked"]
                if has_passed and (trial.problem, trial.target, trial.config, trial.provenance) in failed:
                    row["status"] = verdicts.CLEARED
                if row["status"] != "ok" or not isinstance(trial.problem, Problem):
                    connection.execute(_put(schema.verdicts), row)

    def set_winner(self, winner: Winner) -> None:
        choice = {name: getattr(winner, name) for name in rows.WINNER_FIGURES}
        choice |= {"config_id": row_id(winner.config), "provenance_id": row_id(winner.provenance)}
        with self._recording() as connection:
            old = _winner_row(connection, winner.problem, winner.target)
            if old and all(getattr(old, name) == value for name, value in choice.items()):
                return
            self._add_records(connection, [winner.problem, winner.target, winner.config, winner.provenance])
            row = self._add_history(connection, (winner.problem, winner.target), old, choice)
            connection.execute(_put(schema.winners), row)

    def drop_winner(self, problem: AnyProblem, target: Target) -> None:
        with self._recording() as connection:
            if old := _winner_row(connection, problem, target):
                self._add_history(connection, (problem, target), old, {})

    def trials(self, problem: AnyProblem, target: Target) -> list[Trial]:
        """Oldest first. A config may have several trials, of which the latest counts."""
        with self.reading() as connection:
            found = connection.execute(_TRIALS, _ids(problem, target)).all()
            provenances = records_by_id(connection, Provenance) if found else {}
        return [
            Trial(
                problem,
                target,
                parse_config(config),
                provenances[provenance_id],
                Measurement(status, latency_us, reason, tuple(samples_us), pipe_shares, checked),
            )
            for config, provenance_id, status, latency_us, reason, samples_us, pipe_shares, checked in found
        ]

    def failures(self, problem: AnyProblem, target: Target) -> list[Verdict]:
        """Those that still stand, each under its own provenance. Merged snapshots bring some that have no trial."""
        where = "target_id = {target_id} AND problem_id = {problem_id}".format(**_ids(problem, target))
        with self.reading() as connection:
            found = verdicts.failed_rows(driver(connection), where)
            return verdicts.as_records(driver(connection), found)

    def all_trials(self, backend: str | None = None) -> Iterator[Trial]:
        """Every trial, or those of one back end, a shape at a time."""
        with self.reading() as connection:
            keys = connection.execute(select(*schema.trials.c["target_id", "problem_id"]).distinct()).all()
            problems, targets = records_by_id(connection, Problem), records_by_id(connection, Target)
        for target, problem in sorted({(targets[target], problems[problem]) for target, problem in keys}):
            if backend in (None, target.backend):
                yield from self.trials(problem, target)

    def winners(self, target: Target | None = None) -> list[Winner]:
        """Sorted by target, then problem."""
        with self.reading() as connection:
            winners = [winner for winner in rows.sound_winners(driver(connection)) if target in (None, winner.target)]
        return sorted(winners, key=lambda winner: (winner.target, winner.problem))

    def listings(self, target: Target | None = None) -> list[Listing]:
        """Every name and count that a model last gave a problem, oldest first."""
        column = schema.shapes.c
        query = select(*column["problem_id", "name", "count", "skipped", "at_ns"], *column[Origin._fields])
        query = query.order_by(column.at_ns, column.uuid, column.source, column.name)
        with self.reading() as connection:
            problems = records_by_id(connection, Problem)
            found = connection.execute(query.filter_by(target_id=row_id(target)) if target else query).all()
        # A database and its own snapshot may both have been merged in, each with its spelling of a source.
        paths = {public_source(row.source): row.source for row in found if row.source != public_source(row.source)}
        latest = {}
        for key, name, count, skipped, at_ns, source, *rest in found:
            shape = Shape(problems[key], name, count, Origin(paths.get(source, source), *rest))
            latest[key, name, shape.origin, bool(skipped), at_ns] = Listing(shape, skipped, at_ns)
        return standing(list(latest.values()))

    def targets(self) -> list[Target]:
        with self.reading() as connection:
            return sorted(records_by_id(connection, Target).values())

    def snapshot(self, only: Iterable[Winner] | None = None) -> bytes:
        """The content of a snapshot, with all winners or `only` these."""
        with self.reading() as connection:
            return snapshots.snapshot(connection, only)

    def _add_records(self, connection: Connection, records: Iterable[Any]) -> None:
        """Writing a record over itself changes nothing, but mends one that was damaged."""
        batches: dict[Table, list[dict[str, Any]]] = defaultdict(list)
        for record in set(records):
            columns = asdict(record) if isinstance(record, Provenance) else {"extra": "", **rows.columns_of(record)}
            batches[_TABLES.get(type(record), schema.problems)].append({"id": row_id(record), **columns})
        for table, batch in batches.items():
            connection.execute(_put(table), batch)

    @contextmanager
    def _recording(self) -> Iterator[Connection]:
        if self._run_id is None:
            self.begin_run("")
        with self.writing() as connection:
            yield connection

    def _stamp(self, problem: AnyProblem, target: Target, at_ns: int) -> dict[str, Any]:
        return _ids(problem, target) | {"at_ns": at_ns, "uuid": uuid.uuid4().bytes, "run_id": self._run_id}

    def _add_history(
        self, connection: Connection, key: tuple[AnyProblem, Target], old: Row[Any] | None, choice: dict[str, Any]
    ) -> dict[str, Any]:
        """Take a shape's winner away, and note what replaces it: nothing, if `choice` is empty."""
        at_ns = _next_ns(connection, schema.winner_history, **_ids(*key))
        row = self._stamp(*key, at_ns) | {"replaces": old.uuid if old else None} | choice
        connection.execute(_put(schema.winner_history), row)
        connection.execute(schema.winners.delete().filter_by(**_ids(*key)))
        return row


def records_by_id(connection: Connection, kind: type[Problem | Target | Provenance]) -> dict[int, Any]:
    """All stored records of a kind. `Problem` stands for those of every operation."""
    return rows.sound_records(driver(connection), _TABLES[kind].name)


def _ids(problem: AnyProblem, target: Target) -> dict[str, int]:
    return {"target_id": row_id(target), "problem_id": row_id(problem)}


@cache
def _put(table: Table) -> Insert:
    return table.insert().prefix_with("OR REPLACE")


def _winner_row(connection: Connection, problem: AnyProblem, target: Target) -> Row[Any] | None:
    query = select(schema.winners).filter_by(**_ids(problem, target))
    return connection.execute(query, execution_options=_THROUGH_VIEWS).first()


def _next_ns(connection: Connection, table: Table, **ids: int) -> int:
    """Now, but after the last of these rows even if a clock was set back or another host's runs ahead."""
    where = " AND ".join(["1", *(f"{name} = :{name}" for name in ids)])
    (last_ns,) = driver(connection).execute(f"SELECT max(at_ns) FROM {table.name} WHERE {where}", ids).fetchone()
    return max(time.time_ns(), (last_ns or 0) + 1)
