"""A snapshot is a database that holds the winners and the workload, and no trials or history."""

from pathlib import Path

from sqlalchemy import select, union

from ascmm.db import migrations, schema
from ascmm.db.store import Store

_PAGE_BYTES = 1024  # every table takes a page, even an empty one


def write_snapshot(source: Store, draft: Path) -> None:
    """Fill an empty file."""
    kept = (schema.winners, schema.shapes)
    queries = {table: select(table) for table in kept}
    references = [key for table in kept for key in table.foreign_keys]
    for table in {key.column.table for key in references}:
        used = union(*(select(key.parent) for key in references if key.references(table)))
        queries[table] = select(table).where(table.c.id.in_(used))
    with source.reading() as connection:
        contents = {table: [row._asdict() for row in connection.execute(q)] for table, q in queries.items()}
    with migrations.new_database(draft, page_bytes=_PAGE_BYTES) as connection:
        for table, rows in contents.items():
            if rows:
                connection.execute(table.insert(), rows)
