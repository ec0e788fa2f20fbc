"""`ascmm.tune`, which turns its arguments into the cases and the settings of a run."""

import logging
import math
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from ascmm.autotune.outcome import Case, Outcome
from ascmm.autotune.progress import Progress, log_progress
from ascmm.autotune.run import Run
from ascmm.autotune.settings import MOST_TRIALS, SAMPLERS, Settings, read_space_file
from ascmm.autotune.workers import Host, WorkerOptions, open_pool
from ascmm.db.listings import combined
from ascmm.errors import InputError
from ascmm.hardware import SHIPPED_PROFILE, Profile, Target, load_profile, make_target
from ascmm.problems import KernelProblem, Listing, Problem, Shape
from ascmm.search_spaces import families_named, family, load_plugin
from ascmm.shapes.reading import Workload
from ascmm.shapes.values import parse_size, parse_sizes

log = logging.getLogger(__name__)

File = str | os.PathLike[str]
Entry = File | Shape | Problem | KernelProblem | Sequence[int]


def tune(
    shapes: File | Shape | Problem | KernelProblem | Iterable[Entry],
    db: File = "tuned.db",
    *,
    backend: str = "auto",
    soc: str | None = None,
    cores: int | str | Sequence[int] = (),
    cache: str = "cold",
    dtype: str | None = None,
    layout: str = "nk",
    m: Sequence[int | str] = (),
    tp: Sequence[int] = (1,),
    ep: int = 1,
    engine: str = "vllm",
    plugins: File | Iterable[File] = (),
    families: str | Sequence[str] = (),
    space: File | None = None,
    deterministic: bool = False,
    trials: int | None = None,
    sampler: str = "gap",
    seed: int = 0,
    profile: File | Profile = SHIPPED_PROFILE,
    jobs: int | None = None,
    devices: int | Sequence[int] = (0,),
    ray: str | None = None,
    time_budget_s: float | None = None,
    trial_timeout_s: float | None = None,
    retry_failed: bool = False,
    dry_run: bool = False,
    progress: Progress = log_progress,
    **fields: Any,
) -> Outcome:
    """Find a winner for each shape and store it in `db`. The keywords are the options of `ascmm-tune`.

    `shapes` is a file, or a list of files, `Shape`s, `Problem`s and (m, n, k) triples. Every trial is saved
    as it ends, so a call that is interrupted goes on from there the next time.

    >>> tune([(16, 4096, 4096)], "tuned.db", backend="sim").results[0].winner.config
    """
    _require_positive(trials=trials, jobs=jobs, time_budget_s=time_budget_s, trial_timeout_s=trial_timeout_s)
    deadline = time.monotonic() + (time_budget_s or math.inf)
    if sampler not in SAMPLERS:
        raise InputError(f"unknown sampler {sampler!r}; use one of {', '.join(SAMPLERS)}")
    workload = Workload(dtype=dtype, layout=layout, m=m, tp=tp, ep=ep, engine=engine, **fields)
    listed, listings = _gather(_listed(shapes), workload)
    for path in _listed(plugins):
        load_plugin(Path(path))
    wanted = families_named(families)
    knob_values = read_space_file(Path(space)) if space else {}
    profile = profile if isinstance(profile, Profile) else load_profile(Path(profile))

    options = WorkerOptions(backend, soc, profile, jobs, list(_listed(devices)), ray, trial_timeout_s, dry_run)
    with open_pool(options) as pool, threadpool_limits(1):
        host, targets = pool.host, _targets(pool.host, cores, cache)
        trials = trials or (MOST_TRIALS if sampler == "exhaustive" else None)
        settings = Settings(
            *(_usable_families(wanted, host), knob_values, deterministic, sampler, int(seed), profile, retry_failed),
            provenances=host.provenances,
            trials=min(int(trials or host.traits.default_trials), MOST_TRIALS),
            may_stop_early=not trials,
            deadline=deadline,
        )
        run = Run([Case(shape, target) for target in targets for shape in listed], listings, Path(db), pool, settings)
        return replace(run.dry_run() if dry_run else run.run(progress), coverage=workload.coverage)


def _require_positive(**amounts: float | None) -> None:
    for name, amount in amounts.items():
        if amount is not None and not amount > 0:
            raise InputError(f"{name} must be above 0, not {amount}")


def _listed(items: Any) -> Iterable[Any]:
    return [items] if isinstance(items, str | os.PathLike | Shape | Problem | KernelProblem | Integral) else items


def _gather(entries: Iterable[Entry], workload: Workload) -> tuple[list[Shape], list[Listing]]:
    """The shapes of all entries: one per problem, and as each model lists them."""
    shapes = []
    for entry in entries:
        entry = entry.tolist() if isinstance(entry, np.ndarray) else entry
        match entry:
            case str() | os.PathLike():
                workload.read(entry)
            case Shape():
                shapes.append(entry)
            case Problem() | KernelProblem():
                shapes.append(Shape(entry))
            case [_, _, _]:
                m, n, k = (parse_size(str(size), name) for size, name in zip(entry, "mnk", strict=True))
                shapes += workload.defaults.expand(m=m, n=n, k=k)
            case _:
                raise InputError(f"a shape is a file, a Shape, a Problem or (m, n, k), not {entry!r}")
    merged = combined(workload.finish() + shapes)
    if not merged:
        raise InputError("there is no shape to tune")
    return list(merged.values()), [*map(Listing, shapes), *workload.listings()]


def _usable_families(wanted: set[str], host: Host) -> tuple[str, ...]:
    """Those wanted, or else all. In one order however they are given, since the order numbers the candidates."""
    absent = {name for name in host.provenances if family(name).needs_device and host.traits.simulated}
    if refused := wanted & absent:
        raise InputError(f"{min(refused)} runs on the npu back end only, not on {host.backend}")
    names = tuple(sorted(wanted or host.provenances.keys() - absent))
    for name in names:
        if reason := family(name).why_not_on(make_target(host.backend, host.soc)):
            log.warning("Skipping a family: %s", reason)
    return names


def _targets(host: Host, cores: int | str | Sequence[int], cache: str) -> list[Target]:
    counts = parse_sizes(cores, "cores") if isinstance(cores, str) else list(_listed(cores)) or [host.cores]
    targets = [make_target(host.backend, host.soc, count, cache) for count in dict.fromkeys(counts)]
    if max(counts) > host.cores:
        raise InputError(f"this host's {host.soc} has {host.cores} cube cores, so {max(counts)} cannot be used")
    return targets
