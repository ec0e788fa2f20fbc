"""What is published names no host or folder. A snapshot, the small database for servers, holds all but the trials."""

import platform
import re
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, bindparam, select

from ascmm.db import migrations, schema
from ascmm.db.listings import public_source
from ascmm.db.rows import row_id
from ascmm.records import Winner

# An absolute path, also after a compiler's -I. Only a folder's name is taken to go on past a space.
_PATH = re.compile(r"""(?:(?<![\w.<)\]])|(?<=-[A-Z]))/+(?:[^/\s:"'<>][^/\n:"'<>]*/+)+([^/\s:"'<>]*)""")


def public_message(text: str, hosts: Iterable[str] = ()) -> str:
    """Without this host's name or those of `hosts`. Of a path, only the name of a file stays."""
    text = _PATH.sub(lambda path: path[1] if "." in path[1] else "(a path)", text)
    names = {name for host in (platform.node(), *hosts) for name in (host, host.split(".")[0]) if name}
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "(a host)", text, flags=re.IGNORECASE)
    return text


def snapshot(connection: Connection, only: Iterable[Winner] | None) -> bytes:
    """With the verdicts and the history, a merge of snapshots chooses as a merge of their databases would."""
    contents = {
        table: [row._asdict() for row in connection.execute(select(table).order_by(table.c.at_ns))]
        for table in (schema.winners, schema.winner_history, schema.verdicts, schema.shapes)
    }
    if only is not None:
        wanted = {(row_id(each.target), row_id(each.problem)): row_id(each.config) for each in only}
        withheld = {_key(row) for row in contents[schema.winners] if wanted.get(_key(row)) != row["config_id"]}
        # Of their history only the withdrawals stay, since a merge would make a winner of any other row.
        drops = (row for row in contents[schema.winner_history] if row["config_id"] is None)
        withdrawals = {uuid for row in drops for uuid in (row["uuid"], row["replaces"])}
        for table in (schema.winners, schema.winner_history):
            contents[table] = [r for r in contents[table] if _key(r) not in withheld or r["uuid"] in withdrawals]
    kept = [row for rows in contents.values() for row in rows]
    for table in (schema.problems, schema.targets, schema.provenances, schema.configs, schema.runs):
        ids = {row.get(f"{table.name[:-1]}_id") for row in kept}
        used = table.c.id.in_(bindparam("ids", [i for i in ids if i is not None], literal_execute=True))
        contents[table] = [row._asdict() for row in connection.execute(select(table).where(used))]
    for run in contents[schema.runs]:
        run["host"] = ""
    for shape in contents[schema.shapes]:
        shape["source"] = public_source(shape["source"])
    return migrations.new_database(contents, page_bytes=1024)  # every table takes a page, even if empty


def _key(row: dict[str, Any]) -> tuple[int, int]:
    return row["target_id"], row["problem_id"]
