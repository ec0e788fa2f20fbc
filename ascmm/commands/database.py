"""The commands that need only a database."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

import ascmm
from ascmm.commands import options
from ascmm.db import merging, pruning
from ascmm.db.files import publish, refuse_to_replace
from ascmm.db.store import Store
from ascmm.hardware import Profile
from ascmm.problems import Problem
from ascmm.report import exporting, tables
from ascmm.report.explaining import explanations
from ascmm.report.results import stored_sections


@click.command()
@options.db
@click.option("--html", type=options.FILE, help="Write one self-contained page instead of printing a table.")
@options.as_json
def report(db: Path, html: Path | None, as_json: bool) -> None:
    """Show what tuning gains and where the time goes, as tables or as an HTML page."""
    if html:
        from ascmm.report.page import write_page  # pandas and matplotlib take a second to load

        write_page(db, html)
        click.echo(f"Wrote {html}.", err=as_json)
        if not as_json:
            return
    with Store(db, read_only=True) as store:
        sections = stored_sections(store)
    if as_json:
        click.echo(exporting.to_json(sections), nl=False)
        return
    tables.show(tables.report_table([section for section in sections if section.steps]))
    if not any(section.results for section in sections):
        click.echo(f"{db} holds no winners yet.")


@click.command()
@options.db
@partial(options.problem, required=False)
@click.option("--kernel", metavar="NAME", help="A kernel of @ascmm.tunable, in place of M, N and K.")
@click.option("--cores", type=options.SIZE, help="The core count to explain.  [default: the most that it was tuned on]")
@options.held_target
@options.as_json
def explain(db: Path, problem: Problem | None, kernel: str | None, as_json: bool, **wanted: Any) -> None:
    """Show why the winner of M x N x K won, or each winner of your own kernel.

    Prints its closest rivals and the baselines, the knobs in which they differ, the pipe that bounds it, and the
    configs that failed. If only one tuned problem has these sizes, they are enough.
    """
    if bool(problem) == bool(kernel):
        raise click.UsageError("give either M N K or --kernel NAME")
    with Store(db, read_only=True) as store:
        found = explanations(store, problem or str(kernel), **wanted)
    if as_json:
        documents = [why.to_dict() for why in found]
        click.echo(json.dumps({"kernel": kernel, "results": documents} if kernel else documents[0], indent=2))
    else:
        tables.show(tables.explanation_tables(found))


@click.command()
@options.db
@click.argument("output", type=options.FILE)
def export(db: Path, output: Path) -> None:
    """Publish the winners, atomically.

    OUTPUT is a small snapshot that ascmm.load reads, or CSV or JSON if its name ends in .csv or .json.
    """
    click.echo(f"Exported {exporting.export(db, output):,} winners to {output}.")


@click.command()
@options.db
@click.argument("sources", type=options.FILE, nargs=-1, required=True)
def merge(db: Path, sources: tuple[Path, ...]) -> None:
    """Join the databases of several hosts.

    Adds the trials and winners of SOURCES to --db, which is made if it is missing. Merging twice changes
    nothing.
    """
    merged = merging.merge(db, sources)
    click.echo(f"{db}: {merged.new_trials:,} trials added, {merged.changed_winners:,} winners changed.")


@click.command()
@options.db
@click.option("--keep-days", type=click.IntRange(0, 36_500), required=True, help="Keep trials this young.")
@click.option("--dry-run", is_flag=True, help="Count the trials, and delete nothing.")
def prune(db: Path, keep_days: int, dry_run: bool) -> None:
    """Delete old trials.

    Winners, their trials and their history stay, and so does every config that failed.
    """
    count = pruning.prune(db, keep_days=keep_days, dry_run=dry_run)
    click.echo(f"{db}: {count:,} trials {'would be deleted' if dry_run else 'deleted'}.")


@click.command()
@options.db
@click.option("--out", "-o", type=options.FILE, default="profile.json", help="Where to write the profile.")
@options.profile
@options.plugin
@options.as_json
def calibrate(db: Path, out: Path, profile: Profile, as_json: bool) -> None:
    """Fit the simulator to your own npu trials.

    The result is a profile, which --profile loads.
    """
    refuse_to_replace(out, options.files_beside("out"))
    result = ascmm.calibrate(db, start=profile)
    publish(out, result.profile.to_json() + "\n")
    if as_json:
        click.echo(json.dumps({**asdict(result), "path": str(out)}))
        return
    for (name, before), after in zip(asdict(profile).items(), asdict(result.profile).values(), strict=True):
        if abs(after / before - 1) > 0.05:
            click.echo(f"{name:<26} {before:>8.4g} -> {after:.4g}")
    click.echo(
        f"Median error on {result.held_out_trials} trials left out of the fit: "
        f"{result.error_before:.1%} before, {result.error_after:.1%} after.\n"
        f"Wrote {out}, fitted to {result.fitted_trials} trials."
    )
