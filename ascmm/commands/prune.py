from pathlib import Path

import click

from ascmm.commands import options
from ascmm.db import pruning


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
