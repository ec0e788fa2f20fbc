"""The trials as a pandas DataFrame."""

from dataclasses import fields
from pathlib import Path

import pandas as pd
from sqlalchemy import select

from ascmm.db import schema
from ascmm.db.rows import parse_config
from ascmm.db.store import Store
from ascmm.records import Measurement, Problem, Provenance, Target

_COLUMNS = [
    *(field.name for record in (Problem, Target) for field in fields(record)),
    *("family", "config"),
    *(field.name for record in (Measurement, Provenance) for field in fields(record)),
    *("host", "run_id", "time", "uuid"),
]


def trials(db: Path | str) -> pd.DataFrame:
    """Every trial, a row each and oldest first, with its problem, target, config and provenance."""
    with Store(db, read_only=True) as store, store.reading() as connection:
        frame = pd.read_sql(select(schema.trials), connection, dtype={"latency_us": float})
        for key in schema.trials.foreign_keys:  # joined here, so that equal values share their memory
            part = pd.read_sql(select(key.column.table), connection)
            frame = frame.merge(part.rename(columns={"id": key.parent.name}), how="left", on=key.parent.name)
    frame = frame.sort_values(["at_ns", "uuid"], ignore_index=True)
    configs = {text: parse_config(text) for text in frame["json"].unique()}
    return frame.assign(
        config=pd.Series([configs[text] for text in frame["json"]], dtype=object),
        family=[configs[text].family for text in frame["json"]],
        time=pd.to_datetime(frame["at_ns"], unit="ns", utc=True),
        uuid=frame["uuid"].map(bytes.hex),
    )[_COLUMNS]
