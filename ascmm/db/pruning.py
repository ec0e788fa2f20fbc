"""Deletes old trials that no later run needs."""

import time
from pathlib import Path

from sqlalchemy import case, except_, func, select, tuple_, union

from ascmm.db.database import Database
from ascmm.db.schema import configs, trials, verdicts, winner_history, winners

_DAY_NS = 86_400 * 10**9


def prune(db: Path | str, *, keep_days: float, dry_run: bool = False) -> int:
    """Delete the trials older than `keep_days`, and say how many. Those of winners and of failures stay.

    A config that ever failed keeps all of its trials, so that the latest is still the one that counts.
    """
    subject = ("target_id", "problem_id", "config_id")
    failed = trials.alias()
    needed = union(select(*winners.c[subject]), select(*failed.c[subject]).where(failed.c.status != "ok"))
    cutoff_ns = max(0, time.time_ns() - keep_days * _DAY_NS)
    # NOT IN of several columns scans the whole list for every row; CASE lets SQLite use an index.
    old = case((tuple_(*trials.c[subject]).in_(needed), False), else_=trials.c.at_ns < cutoff_ns)
    with Database(db, create=False, read_only=dry_run) as store:
        if dry_run:
            with store.reading() as connection:
                return connection.execute(select(func.count()).select_from(trials).where(old)).scalar_one()
        store.check_pages()
        with store.writing() as connection:
            deleted = connection.execute(trials.delete().where(old)).rowcount
            used = [select(table.c.config_id) for table in (trials, verdicts, winners, winner_history)]
            connection.execute(configs.delete().where(configs.c.id.in_(except_(select(configs.c.id), *used))))
        if deleted:
            store.compact()
        return deleted
