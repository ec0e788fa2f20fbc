"""Trials for analysis in Python: as a pandas DataFrame, or as an Optuna study."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import optuna
import pandas as pd
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState, create_trial
from sqlalchemy import select

from ascmm.db import schema
from ascmm.db.rows import parse_config
from ascmm.db.store import Store, records_by_id
from ascmm.dtypes import parse_dtype
from ascmm.errors import InputError
from ascmm.hardware import Target
from ascmm.problems import DTYPE_FIELDS, AnyProblem, KernelProblem, Problem
from ascmm.records import Measurement, Provenance
from ascmm.report.explaining import explanations

_COLUMNS = [field.name for record in (Problem, Target, Measurement, Provenance) for field in fields(record)]
_COLUMNS += ["family", "config", "host", "run_id", "time", "uuid"]


def trials(db: Path | str) -> pd.DataFrame:
    """Every trial, a row each and oldest first, with its problem, target, config and provenance."""
    with Store(db, read_only=True, verbatim=True) as store, store.reading() as connection:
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
    ).reindex(columns=list(dict.fromkeys([*_COLUMNS, *problems])))


def study(db: Path | str, m: int | AnyProblem, n: int = 0, k: int = 0, **options: Any) -> optuna.Study:
    """A trial for each config that was tried: its family and knobs are the parameters, and its time in us the value.

    Give a winner's `problem` in place of the sizes, or its other fields as `options`. The options `cores`, `soc`,
    `backend` and `cache` choose the target, as for `ascmm explain`. Families have different knobs, so name one
    `family` to ask Optuna which knobs matter.
    """
    family, wanted = options.pop("family", None), {each.name: options.pop(each.name, None) for each in fields(Target)}
    for name in DTYPE_FIELDS:
        if dtype := options.pop(name, None):
            options[name] = parse_dtype(getattr(dtype, "__name__", str(dtype)))
    problem = m if isinstance(m, Problem | KernelProblem) else Problem(m, n, k, **options)
    with Store(db, read_only=True) as store:
        [why] = explanations(store, problem, **wanted)
    if not (trials := {config: trial for config, trial in why.trials.items() if family in (None, config.family)}):
        raise InputError(f"{db} holds no {f'{family} ' if family else ''}trial of {why.problem} on {why.target}")

    ranges: dict[str, BaseDistribution] = {}
    for name in {name for config in trials for name in config}:
        values = sorted({config[name] for config in trials if name in config})
        ranges[name] = CategoricalDistribution(values) if name == "family" else IntDistribution(values[0], values[-1])
    result = optuna.create_study(study_name=f"{why.problem} on {why.target}", direction="minimize")
    result.set_user_attr("simulated", why.target.simulated)
    result.add_trials(
        create_trial(
            state=TrialState.COMPLETE if trial.status == "ok" else TrialState.FAIL,
            value=trial.latency_us if trial.status == "ok" else None,
            params=dict(config),
            distributions={name: ranges[name] for name in config},
            user_attrs={"status": trial.status, "reason": trial.reason},
        )
        for config, trial in trials.items()
    )
    return result
