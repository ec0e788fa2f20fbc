"""Which stored failures still stand."""

from typing import Any

from sqlalchemy import Select, exists, select

from ascmm.db import schema
from ascmm.db.rows import row_id
from ascmm.db.store import Store
from ascmm.hardware import Target
from ascmm.records import AnyProblem, Trial

RETRY = "tune --retry-failed"  # the command of a run that tries failures again
SUBJECT = ("target_id", "problem_id", "config_id", "provenance_id")


def found_wrong() -> Select[Any]:
    """The subjects of the wrong trials that no retry has cleared.

    Any other pass clears nothing: a kernel that is right on one host and wrong on another has a race.
    """
    trial, later = schema.trials.c, schema.trials.alias().c
    retries = select(schema.runs.c.id).where(schema.runs.c.command == RETRY)
    same = (later[name] == trial[name] for name in SUBJECT)
    cleared = exists().where(*same, later.at_ns > trial.at_ns, later.checked, later.status == "ok")
    return select(*trial[SUBJECT]).where(trial.status == "wrong", ~cleared.where(later.run_id.in_(retries)))


def wrong_trials(store: Store, trials: list[Trial]) -> list[Trial]:
    """Those of one shape's wrong trials that still stand."""
    if not trials:
        return []
    query = found_wrong().filter_by(target_id=row_id(trials[0].target), problem_id=row_id(trials[0].problem))
    with store.reading() as connection:
        standing = {(row.config_id, row.provenance_id) for row in connection.execute(query)}
    return [trial for trial in trials if (row_id(trial.config), row_id(trial.provenance)) in standing]


def has_failures(store: Store, problem: AnyProblem, target: Target) -> bool:
    trial = schema.trials.c
    query = select(trial.uuid).filter_by(target_id=row_id(target), problem_id=row_id(problem))
    with store.reading() as connection:
        return connection.execute(query.where(trial.status != "ok").limit(1)).first() is not None
