"""The trials as a pandas DataFrame."""

from dataclasses import fields
from pathlib import Path

import pandas as pd
from sqlalchemy import select

from ascmm.db import schema
from ascmm.db.rows import parse_config
from ascmm.db.store import Store, records_by_id
from ascmm.hardware import Target
from ascmm.records import BASIC_FIELDS, Measurement, Problem, Provenance

_COLUMNS = [
    *BASIC_FIELDS,
    *(field.name for field in fields(Target)),
    *("family", "config"),
    *(field.name for record in (Measurement, Provenance) for field in fields(record)),
    *("host", "run_id", "time", "uuid"),
]


def trials(db: Path | str) -> pd.DataFrame:
    """Every trial, a row each and oldest first, with its problem, target, config and provenance."""
    with Store(db, read_only=True) as store, store.reading() as connection:
        frame = pd.read_sql(select(schema.trials), connection, dtype={"latency_us": float})
        for part in ("target", "run", "config", "provenance"):  # joined here, so that equal values share their memory
            rows = pd.read_sql(select(schema.metadata.tables[f"{part}s"]), connection)
            frame = frame.merge(rows.rename(columns={"id": f"{part}_id"}), how="left", on=f"{part}_id")
        stored, ids = records_by_id(connection, Problem), frame["problem_id"].unique()
    problems = pd.DataFrame([stored[key].to_dict() for key in ids], index=ids)
    frame = frame.join(problems, on="problem_id").sort_values(["at_ns", "uuid"], ignore_index=True)
    configs = {text: parse_config(text) for text in frame["json"].unique()}
    return frame.assign(
        config=pd.Series([configs[text] for text in frame["json"]], dtype=object),
        family=[configs[text].family for text in frame["json"]],
        time=pd.to_datetime(frame["at_ns"], unit="ns", utc=True),
        uuid=frame["uuid"].map(bytes.hex),
    ).reindex(columns=list(dict.fromkeys([*_COLUMNS, *Problem.__slots__, *problems])))
