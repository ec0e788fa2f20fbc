"""The first schema. Released migrations never change."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Float, ForeignKey, Integer, LargeBinary, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    _named("problems", m=Integer, n=Integer, k=Integer, dtype=Text, out_dtype=Text, bias=Boolean, layout=Text)
    _named("targets", backend=Text, soc=Text, cores=Integer, cache=Text)
    _named("provenances", cann=Text, pyasc=Text, simulator=Text, profile=Text, kernel=Text)
    _named("configs", json=Text)
    op.create_table("runs", _id(), *_required(command=Text, host=Text, started_ns=Integer), Column("ended_ns", Integer))
    _keyed(
        "trials",
        _reference("config"),
        _reference("provenance"),
        *_required(status=Text),
        Column("latency_us", Float),
        *_required(reason=Text, checked=Boolean, samples_us=JSON, pipe_shares=JSON),
        log=True,
    )
    _keyed("shapes", *_required(name=Text, count=Integer), log=False)
    for table, log in (("winners", False), ("winner_history", True)):
        _keyed(
            table,
            Column("replaces", LargeBinary),
            _reference("config", nullable=log),
            _reference("provenance", nullable=log),
            Column("latency_us", Float, nullable=log),
            Column("spread_us", Float, nullable=log),
            Column("baseline_us", Float),
            Column("vendor_us", Float),
            Column("bounding_pipe", Text, nullable=log),
            Column("tied", Boolean, nullable=log),
            Column("search", Text, nullable=log, server_default=""),
            Column("trials", Integer, nullable=log, server_default="0"),
            log=log,
        )


def _named(table: str, **kinds: Any) -> None:
    op.create_table(table, _id(), *_required(**kinds))


def _keyed(table: str, *columns: Column[Any], log: bool) -> None:
    op.create_table(
        table,
        _reference("target", primary_key=True),
        _reference("problem", primary_key=True),
        Column("at_ns", Integer, nullable=False, primary_key=log),
        Column("uuid", LargeBinary, nullable=False, primary_key=log),
        _reference("run"),
        *columns,
        sqlite_with_rowid=False,
    )


def _id() -> Column[int]:
    return Column("id", Integer, primary_key=True, autoincrement=False)


def _required(**kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name, kind in kinds.items()]


def _reference(noun: str, *, nullable: bool = False, primary_key: bool = False) -> Column[int]:
    return Column(f"{noun}_id", Integer, ForeignKey(f"{noun}s.id"), nullable=nullable, primary_key=primary_key)
