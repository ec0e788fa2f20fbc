"""Which winner stands, given all that any host has chosen or found wrong, in whatever order it came."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, Row, func, select

from ascmm.db import schema
from ascmm.db.failures import SUBJECT, found_wrong
from ascmm.db.rows import parse_config
from ascmm.db.store import named
from ascmm.records import Provenance

Key = tuple[int, int]  # the ids of a target and a problem
_END_OF_TIME_NS = 2**63 - 1


def standing_winners(connection: Connection, before_ns: int = _END_OF_TIME_NS) -> dict[Key, Row[Any]]:
    """The row of `winner_history` that wins each key, with its config's `json`, as of a moment.

    Of the rows that nothing has replaced and nobody found wrong, those of the newest toolchain and kernel
    compete, and the fastest wins.
    """
    rivals: dict[Key, list[Row[Any]]] = {}
    for row in _candidates(connection, before_ns):
        rivals.setdefault((row.target_id, row.problem_id), []).append(row)
    provenances = named(connection, Provenance)
    toolchains = {key: replace(provenance, kernel="") for key, provenance in provenances.items()}
    kernels = {key: provenance.kernel for key, provenance in provenances.items()}
    toolchain_ns, kernel_ns = _debuts_ns(connection, toolchains), _debuts_ns(connection, kernels)

    def best(rows: list[Row[Any]]) -> Row[Any]:
        families: dict[str, list[Row[Any]]] = {}
        for row in _newest(rows, toolchain_ns):
            families.setdefault(parse_config(row.json).family, []).append(row)
        current = [row for family in families.values() for row in _newest(family, kernel_ns)]
        return min(current, key=lambda row: (row.latency_us, -row.trials, row.at_ns, row.uuid))

    return {key: best(rows) for key, rows in rivals.items()}


def _candidates(connection: Connection, before_ns: int) -> Iterable[Row[Any]]:
    history, trial = schema.winner_history, schema.trials.c
    wrong = set(map(tuple, connection.execute(found_wrong().where(trial.at_ns < before_ns))))
    replaced = select(history.c.replaces).where(history.c.replaces.is_not(None), history.c.at_ns < before_ns)
    rows = connection.execute(
        select(history, schema.configs.c.json)
        .join_from(history, schema.configs)  # which leaves out the rows that record a drop
        .where(history.c.at_ns < before_ns, history.c.uuid.not_in(replaced))
    )
    return [row for row in rows if tuple(getattr(row, name) for name in SUBJECT) not in wrong]


def _debuts_ns(connection: Connection, versions: Mapping[int, Hashable]) -> dict[int, int]:
    """By provenance id, when its version first had a winner. Version strings themselves have no order."""
    column = schema.winner_history.c
    query = select(column.provenance_id, func.min(column.at_ns)).group_by(column.provenance_id)
    debuts: dict[Hashable, int] = {}
    for key, at_ns in connection.execute(query.where(column.provenance_id.is_not(None))):
        debuts[versions[key]] = min(at_ns, debuts.get(versions[key], at_ns))
    return {key: debuts[version] for key, version in versions.items() if version in debuts}


def _newest(rows: list[Row[Any]], debuts_ns: Mapping[int, int]) -> list[Row[Any]]:
    latest_ns = max(debuts_ns[row.provenance_id] for row in rows)
    return [row for row in rows if debuts_ns[row.provenance_id] == latest_ns]
