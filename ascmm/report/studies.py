"""A shape's trials as an Optuna study."""

from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from ascmm.db.store import Store
from ascmm.dtypes import parse_dtype
from ascmm.errors import InputError
from ascmm.records import AnyProblem, KernelProblem, Problem
from ascmm.report.explaining import Explainer, find_tuned


def study(
    db: Path | str,
    m: int | AnyProblem,
    n: int = 0,
    k: int = 0,
    *,
    family: str | None = None,
    cores: int | None = None,
    soc: str | None = None,
    backend: str | None = None,
    cache: str | None = None,
    **fields: Any,
) -> optuna.Study:
    """A trial for each config that was tried: its family and knobs are the parameters, and its time in us the value.

    `fields` are those of `Problem`; or give a winner's `problem` in place of the sizes. The target is chosen as by
    `ascmm explain`. Families have different knobs, so name one `family` to ask Optuna which knobs matter.
    """
    for name in ("dtype", "out_dtype", "weight_dtype"):
        if dtype := fields.pop(name, None):
            fields[name] = parse_dtype(getattr(dtype, "__name__", str(dtype)))
    problem = m if isinstance(m, Problem | KernelProblem) else Problem(m, n, k, **fields)
    with Store(db, read_only=True) as store:
        problem, target, winner = find_tuned(store, problem, cores=cores, soc=soc, backend=backend, cache=cache)
        trials = Explainer(store, target).trials(problem, winner)
    if not (trials := {config: trial for config, trial in trials.items() if family in (None, config.family)}):
        raise InputError(f"{db} holds no {f'{family} ' if family else ''}trial of {problem} on {target}")

    ranges: dict[str, BaseDistribution] = {}
    for name in {name for config in trials for name in config}:
        values = sorted({config[name] for config in trials if name in config})
        ranges[name] = CategoricalDistribution(values) if name == "family" else IntDistribution(values[0], values[-1])
    result = optuna.create_study(study_name=f"{problem} on {target}", direction="minimize")
    result.set_user_attr("simulated", target.simulated)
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
