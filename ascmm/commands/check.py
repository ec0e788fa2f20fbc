"""`ascmm check`."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import click

from ascmm.autotune.regressions import Finding, check_winners, compare_databases
from ascmm.autotune.workers import WorkerOptions
from ascmm.commands import options
from ascmm.db.files import publish, refuse_to_replace
from ascmm.db.snapshots import public_message
from ascmm.db.store import Store
from ascmm.errors import AscmmError

REGRESSION_EXIT_CODE, UNCHECKED_EXIT_CODE = 3, 4


@click.command()
@options.db
@click.option("--against", type=options.FILE, help="Compare with this older database, and time nothing.")
@click.option(
    "--tolerance",
    metavar="PERCENT",
    type=click.FloatRange(0),
    default=5.0,
    help="A slowdown up to this much passes, as does one that noise explains.",
)
@click.option(
    "--reopen",
    is_flag=True,
    help="Store the regressions for the report, withdraw winners that fail, and have the next tune decide again.",
)
@click.option("--snapshot", type=options.FILE, help="Also export the winners that were right. Implies --reopen.")
@options.where_to_run
@options.profile
@options.many_workers
@options.as_json
def check(
    db: Path, against: Path | None, tolerance: float, reopen: bool, snapshot: Path | None, as_json: bool, **where: Any
) -> None:
    """Time the winners again; exit 3 if one is wrong or slower, or else 4 if one could not be checked."""
    if not math.isfinite(tolerance):
        raise click.BadParameter(f"{tolerance} is not a percentage", param_hint="--tolerance")
    if against and (reopen or snapshot):
        raise click.UsageError(f"--{'reopen' if reopen else 'snapshot'} needs fresh times, and --against takes none")
    if snapshot:
        refuse_to_replace(snapshot, [db], snapshot=True)
        reopen = True  # or the snapshot would not say what failed, and a merge could bring that back
    with options.interruptible():
        if against:
            findings = compare_databases(db, against, tolerance / 100)
        else:
            findings = check_winners(db, WorkerOptions(**where), tolerance / 100, reopen=reopen)

    regressions = sum(finding.regressed for finding in findings)
    checked = sum(finding.status != "unchecked" for finding in findings)
    if as_json:
        counts = {"regressions": regressions, "unchecked": len(findings) - checked}
        click.echo(json.dumps(counts | {"results": list(map(_document, findings))}))
    else:
        for finding in findings:
            if finding.status != "ok" or finding.reason:
                click.echo(_line(finding))
        left = f", {len(findings) - checked} not checked" if checked < len(findings) else ""
        note = " The times are simulated." * all(finding.winner.target.simulated for finding in findings)
        click.echo(f"{checked} checked, {regressions} regressed{left}.{note}")
    if snapshot and checked:
        right = [finding.winner for finding in findings if finding.status in ("ok", "slower")]
        with Store(db, read_only=True) as store:
            publish(snapshot, store.snapshot(only=right))
        click.echo(f"Exported {len(right):,} winners to {snapshot}.", err=as_json)
    if regressions:
        sys.exit(REGRESSION_EXIT_CODE)
    if not checked:
        raise AscmmError(f"no winner could be checked: {findings[0].reason}")
    if checked < len(findings) and not against:
        sys.exit(UNCHECKED_EXIT_CODE)


def _document(finding: Finding) -> dict[str, Any]:
    winner = finding.winner
    now = {"status": finding.status, "latency_us": finding.latency_us, "reason": public_message(finding.reason)}
    stored = {"config": winner.config, "stored_us": winner.latency_us}
    return winner.problem.to_dict() | winner.target.to_dict() | stored | now


def _line(finding: Finding) -> str:
    winner, now_us = finding.winner, finding.latency_us
    where = f"{winner.problem} on {winner.target.cores} cores of {winner.target.soc}"
    if now_us is None or finding.reason:
        return f"{finding.status}: {where}: {finding.reason}"
    change = now_us / winner.latency_us - 1
    unit = "us simulated" if winner.target.simulated else "us"
    return f"{finding.status}: {where}: {winner.latency_us:.1f} us, now {now_us:.1f} {unit} ({change:+.1%})"
