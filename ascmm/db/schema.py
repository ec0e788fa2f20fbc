"""The tables. A change here needs a migration in `migrations/versions`, and a new `formats.FORMAT`.

The id of a problem, target, provenance or config is a digest of its content, and runs, trials and changes of
winner have random ones. So a row means the same in every file, and merging is a union.
"""

from typing import Any

from sqlalchemy import JSON, Boolean, Column, Float, ForeignKey, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()


def _id() -> Column[int]:
    return Column("id", Integer, primary_key=True, autoincrement=False)


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _key() -> list[Column[int]]:
    return [
        Column("target_id", ForeignKey("targets.id"), primary_key=True),
        Column("problem_id", ForeignKey("problems.id"), primary_key=True),
    ]


def _stamp(*, primary_key: bool) -> list[Column[Any]]:
    return [
        Column("at_ns", Integer, nullable=False, primary_key=primary_key),
        Column("uuid", LargeBinary, nullable=False, primary_key=primary_key),
        Column("run_id", ForeignKey("runs.id"), nullable=False),
    ]


def _subject() -> list[Column[Any]]:
    return [
        *_key(),
        *_stamp(primary_key=True),
        *(Column(f"{noun}_id", ForeignKey(f"{noun}s.id"), nullable=False) for noun in ("config", "provenance")),
    ]


def _choice(*, nullable: bool) -> list[Column[Any]]:
    return [
        Column("replaces", LargeBinary),  # the uuid of the winner before this one
        Column("config_id", ForeignKey("configs.id"), nullable=nullable),
        Column("provenance_id", ForeignKey("provenances.id"), nullable=nullable),
        Column("latency_us", Float, nullable=nullable),
        Column("spread_us", Float, nullable=nullable),
        Column("baseline_us", Float),
        Column("vendor_us", Float),
        Column("bounding_pipe", Text, nullable=nullable),
        Column("tied", Boolean, nullable=nullable),
        Column("search", Text, nullable=nullable, server_default=""),
        Column("trials", Integer, nullable=nullable, server_default="0"),
    ]


problems = Table(
    "problems",
    metadata,
    _id(),
    *_required(Integer, "m", "n", "k"),
    *_required(Text, "dtype", "out_dtype"),
    *_required(Boolean, "bias"),
    *_required(Text, "layout"),
    Column("extra", Text, nullable=False, server_default=""),  # JSON: other fields, or another operation's problem
)
targets = Table(
    "targets",
    metadata,
    _id(),
    *_required(Text, "backend", "soc"),
    *_required(Integer, "cores"),
    *_required(Text, "cache"),
)
provenances = Table(
    "provenances",
    metadata,
    _id(),
    *_required(Text, "cann", "pyasc", "simulator", "profile", "kernel"),
    *(Column(name, Text, nullable=False, server_default="") for name in ("torch_npu", "checks", "live_rows")),
)
configs = Table("configs", metadata, _id(), *_required(Text, "json"))
runs = Table(
    "runs",
    metadata,
    _id(),
    *_required(Text, "command", "host"),
    *_required(Integer, "started_ns"),
    Column("ended_ns", Integer),  # empty while it runs, and after a kill
)

# Without a rowid, rows lie in the order of their key: a shape's trials are together, oldest first.
trials = Table(
    "trials",
    metadata,
    *_subject(),
    *_required(Text, "status"),
    Column("latency_us", Float),
    *_required(Text, "reason"),
    *_required(Boolean, "checked"),
    *_required(JSON, "samples_us", "pipe_shares"),
    sqlite_with_rowid=False,
)
# The trials that a server must know of, in short: failures, retries that cleared one, and passes of users' kernels.
verdicts = Table(
    "verdicts", metadata, *_subject(), Column("latency_us", Float), *_required(Text, "status"), sqlite_with_rowid=False
)
# The names that one call of `add_shapes` gave a problem share their stamp.
shapes = Table(
    "shapes",
    metadata,
    *_key(),
    *(Column(name, Text, primary_key=True) for name in ("source", "workload", "name", "skipped")),
    Column("tokens", Integer, primary_key=True),
    *_stamp(primary_key=False),
    *_required(Integer, "count"),
    *(Column(name, Float) for name in ("profiled_us", "profiled_sum_us", "profile_total_us")),
    sqlite_with_rowid=False,
)
winners = Table(
    "winners", metadata, *_key(), *_stamp(primary_key=False), *_choice(nullable=False), sqlite_with_rowid=False
)
# Every row that `winners` ever held, and one without a config where a winner was dropped.
winner_history = Table(
    "winner_history", metadata, *_key(), *_stamp(primary_key=True), *_choice(nullable=True), sqlite_with_rowid=False
)
