"""The commands that need only a database: `report`, `export`, `merge` and `prune`."""

from pathlib import Path

import click

from ascmm.commands import options
from ascmm.db import merging, pruning
from ascmm.db.store import Store
from ascmm.report import exporting, tables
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
