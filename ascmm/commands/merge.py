from pathlib import Path

import click

from ascmm.commands import options
from ascmm.db import merging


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
