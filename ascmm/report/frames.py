"""The trials as a pandas DataFrame."""

from pathlib import Path

import pandas as pd
from sqlalchemy import select

from ascmm.db import schema
from ascmm.db.store import Store, parse_config


def trials(db: Path | str) -> pd.DataFrame:
    """Every trial, a row each and oldest first, with its problem, target, config and provenance."""
    with Store(db, read_only=True) as store, store.reading() as connection:
        frame = pd.read_sql(select(schema.trials), connection)
        parts = {
            noun: pd.read_sql(select(schema.metadata.tables[f"{noun}s"]), connection, index_col="id")
            for noun in ("problem", "target", "config", "provenance", "run")
        }
    configs = parts["config"]["json"].map(parse_config)
    parts["config"] = pd.DataFrame({"family": configs.map(lambda config: config.family), "config": configs})
    parts["run"] = parts["run"][["host"]]
    frame = frame.sort_values(["at_ns", "uuid"], ignore_index=True)
    joined = {noun: part.loc[frame[f"{noun}_id"]].reset_index(drop=True) for noun, part in parts.items()}
    measured = frame[["status", "latency_us", "reason", "checked", "samples_us", "pipe_shares"]]
    table = pd.concat(
        [
            *(joined[noun] for noun in ("problem", "target", "config")),
            measured.astype({"latency_us": float}),
            *(joined[noun] for noun in ("provenance", "run")),
        ],
        axis="columns",
    )
    return table.assign(
        run=frame["run_id"],
        time=pd.to_datetime(frame["at_ns"], unit="ns", utc=True),
        id=frame["uuid"].map(bytes.hex),
    )
