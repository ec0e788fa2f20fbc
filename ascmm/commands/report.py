from pathlib import Path

import click

from ascmm.commands import options
from ascmm.db.store import Store
from ascmm.report import exporting, tables
from ascmm.report.results import stored_results


@click.command()
@options.db
@click.option("--html", type=options.FILE, help="Write one self-contained page instead of printing a table.")
@options.as_json
def report(db: Path, html: Path | None, as_json: bool) -> None:
    """Show the winners, as a table or an HTML page."""
    if html:
        from ascmm.report.page import write_page  # pandas and matplotlib take a second to load

        write_page(db, html)
        click.echo(f"Wrote {html}.", err=as_json)
        if not as_json:
            return
    with Store(db, read_only=True) as store:
        results = stored_results(store)
    if as_json:
        click.echo(exporting.to_json(results), nl=False)
    elif results:
        tables.show(tables.results_table(results))
    else:
        click.echo(f"{db} holds no winners yet.")
