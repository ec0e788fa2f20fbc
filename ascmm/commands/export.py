from pathlib import Path

import click

from ascmm.commands import options
from ascmm.report import exporting


@click.command()
@options.db
@click.argument("output", type=options.FILE)
def export(db: Path, output: Path) -> None:
    """Publish the winners, atomically.

    OUTPUT is a small snapshot that ascmm.load reads, or CSV or JSON if its name ends in .csv or .json.
    """
    click.echo(f"Exported {exporting.export(db, output):,} winners to {output}.")
