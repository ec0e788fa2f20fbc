"""Made-up winners that a server would accept, and a way to move a database's past."""

import json
from dataclasses import replace
from datetime import timedelta

from click.testing import CliRunner

from ascmm import provenance
from ascmm.commands.database import report
from ascmm.records import Config, Winner
from ascmm.search_spaces import default_config, fingerprint, legal_or_none
from tests.db.samples import NPU, execute


def current(problem, latency_us, vendor_us=None, *, target=NPU, config=None, knobs=None, **figures):
    config = config or default_config(problem, target)
    config = legal_or_none(problem, target, Config(family=config.family, **knobs)) if knobs else config
    now = provenance.current(target.backend, fingerprint(config.family))
    return Winner(problem, target, config, now, latency_us, vendor_us=vendor_us, **figures)


def stale(winner):
    return replace(winner, provenance=replace(winner.provenance, pyasc="1.0"))


def let_days_pass(db, days=1):
    past_ns = int(timedelta(days).total_seconds()) * 10**9
    for table in ("winners", "winner_history", "verdicts", "trials", "shapes"):
        execute(db, f"UPDATE {table} SET at_ns = at_ns - {past_ns}")
    return db


def printed(db, *options):
    return CliRunner().invoke(report, ["--db", db, *options], catch_exceptions=False).stdout


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def document(db):
    return json.loads(printed(db, "--json"))
