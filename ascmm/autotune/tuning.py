"""`ascmm.tune`, and its run over many shapes: from the most urgent down, until all are done or the time is up."""

import logging
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from ascmm.autotune.batches import in_groups, run_group
from ascmm.autotune.layers import Layers, is_searched, layer_of
from ascmm.autotune.outcome import OUT_OF_TIME, Case, Outcome, Tuned, Untuned
from ascmm.autotune.progress import Countdown, Progress, estimate, log_progress
from ascmm.autotune.search.samplers import SAMPLERS
from ascmm.autotune.search.space import Space
from ascmm.autotune.settings import MOST_TRIALS, Settings, read_space_file
from ascmm.autotune.shape import Budget, ShapeTuner
from ascmm.autotune.workers import open_pool
from ascmm.autotune.workers.host import Host, WorkerOptions
from ascmm.autotune.workers.pool import DevicePool
from ascmm.autotune.workers.process import Halted
from ascmm.db.listings import combined
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.db.verdicts import RETRY
from ascmm.errors import InputError
from ascmm.hardware import SHIPPED_PROFILE, Profile, Target, load_profile, make_target
from ascmm.operations import roofline_us
from ascmm.problems import KernelProblem, Listing, Problem, Shape
from ascmm.records import Winner
from ascmm.report.results import run_sections
from ascmm.search_spaces import families_named, family, load_plugin, why_unsupported, why_untunable
from ascmm.shapes.reading import Workload
from ascmm.shapes.values import DEFAULT_DTYPE, parse_size, parse_sizes

log = logging.getLogger(__name__)

FIRST_ROUND_TRIALS = 16
LED_TRIALS = 4  # on average, of a shape that starts from its neighbours' winners
FIRST_WAVE, LARGEST_WAVE = 8, 256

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
    dtype: str = DEFAULT_DTYPE,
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
        names = _usable_families(wanted, host)
        settings = Settings(
            names, knob_values, deterministic, sampler, int(seed), profile, retry_failed, host.provenances
        )
        cases = [Case(shape, target) for target in targets for shape in listed]
        trials = trials or (MOST_TRIALS if sampler == "exhaustive" else None)
        budget = Budget(min(int(trials or host.traits.default_trials), MOST_TRIALS), deadline, not trials)
        run = Run(cases, listings, Path(db), pool, settings, budget)
        outcome = run.dry_run() if dry_run else run.run(progress)
    return _as_reported(replace(outcome, coverage=workload.coverage, listings=listings), Path(db))


def _as_reported(outcome: Outcome, db: Path) -> Outcome:
    """Adds what the report says of each winner, so that the two always agree."""
    sections = run_sections(db, [each.winner for each in outcome.results], outcome.listings)
    reported = {result.winner: result for section in sections for result in section.results.values()}
    pairs = ((each, reported[each.winner]) for each in outcome.results)
    results = [replace(each, note=its.note, service=its.service, profiled_us=its.profiled_us) for each, its in pairs]
    return replace(outcome, results=results, sections=sections)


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


class Run:
    """Making one reads the database, if there is one, and changes nothing."""

    def __init__(
        self,
        cases: Sequence[Case],
        listings: Sequence[Listing],
        db: Path,
        pool: DevicePool,
        settings: Settings,
        budget: Budget,
    ) -> None:
        self._listings = listings
        self._cases, self._db, self._pool, self._settings, self._budget = cases, db, pool, settings, budget
        self._winners = {(each.problem, each.target): each for each in (read_winners(db) if db.exists() else [])}
        self._untuned = {case: Untuned(case, why) for case in cases if (why := self._why_skipped(case))}
        self._new_trials: Counter[Case] = Counter()
        self._to_retry: set[Case] = set()
        if settings.retry_failed and db.exists():
            with Store(db, read_only=True) as store:
                self._to_retry = {case for case in cases if store.failures(*case.key)}

    def dry_run(self) -> Outcome:
        """What `run` would do."""
        to_tune = []
        for case in self._open_cases(self._budget):
            if (
                self._settings.knob_values
                and not (space := Space(case.timed_problem, case.target, self._settings)).has_choices
            ):
                self._untuned[case] = Untuned(case, space.why_empty())
            else:
                state = "unfinished" if self._current(case) else "stale" if case.key in self._winners else "new"
                to_tune.append(Untuned(case, state))
        _, stages = self._plan([each.case for each in to_tune])
        planned = estimate(self._planned_trials(stages, self._budget), len(self._pool.devices_for(len(to_tune))))
        return replace(self._outcome(to_tune), estimate=planned if self._budget.trials < MOST_TRIALS else None)

    def run(self, progress: Progress) -> Outcome:
        """Past the deadline, shapes in flight have one trial's timeout to finish."""
        self._pool.stop.at = self._budget.deadline + self._pool.host.timeout_s
        # The devices open first, so that a broken host leaves no new file.
        with suppress(Halted), self._pool.started(len(self._open_cases(self._budget))), Store(self._db) as store:
            store.begin_run(RETRY if self._settings.retry_failed else "tune")
            for target in dict.fromkeys(case.target for case in self._cases):
                self._store_listings(store, target)
            try:
                for trials in _rounds(self._budget.trials, timed=self._budget.deadline < math.inf):
                    self._run_round(store, self._budget._replace(trials=trials), progress)
            finally:
                self._pool.halt()  # its threads write to the store
        return self._outcome([])

    def _store_listings(self, store: Store, target: Target) -> None:
        reasons = {case.shape.problem: each.reason for case, each in self._untuned.items() if case.target == target}
        by_reason = defaultdict(list)
        for shape, skipped, _ in self._listings:
            by_reason[skipped or reasons.get(shape.problem, "")].append(shape)
        for reason, shapes in by_reason.items():
            store.add_shapes(shapes, target, skipped=reason)

    def _run_round(self, store: Store, budget: Budget, progress: Progress) -> None:
        layers, stages = self._plan(self._open_cases(budget))
        countdown = Countdown(self._planned_trials(stages, budget), budget.deadline, progress)
        for stage, cases in enumerate(stages):
            for wave in _waves(cases, LARGEST_WAVE if stage else FIRST_WAVE):
                if time.monotonic() > budget.deadline:
                    return
                budgets = {case: budget._replace(lead=layers.lead(case, stage) if stage else None) for case in wave}
                self._run_wave(store, budgets, countdown)
                for winner in filter(None, map(self._current, wave)):
                    layers.add(winner)

    def _run_wave(self, store: Store, budgets: dict[Case, Budget], countdown: Countdown) -> None:
        backend = self._pool.host.backend
        winners = {key: each for key, each in sorted(self._winners.items()) if each.target.backend == backend}
        tuners = [
            ShapeTuner(store, self._settings, budget, case, winners, retry=case in self._to_retry)
            for case, budget in budgets.items()
        ]
        try:
            for group, _ in self._pool.run(partial(run_group, self._pool.screeners), in_groups(tuners, self._pool)):
                for tuner in group:
                    if tuner.result:
                        countdown.end(tuner.case, tuner.result)
        finally:
            for tuner in tuners:
                self._keep(tuner)

    def _plan(self, cases: list[Case]) -> tuple[Layers, list[list[Case]]]:
        """What is known of the layers of these open cases, and the cases in stages."""
        if not self._budget.may_stop_early:
            return Layers([], []), [cases]
        keys, wanted = {case.key for case in cases}, {layer_of(*case.key) for case in cases}
        others = (each for key, each in sorted(self._winners.items()) if key not in keys and layer_of(*key) in wanted)
        current = filter(self._settings.is_current, others)
        final = (each for each in current if self._settings.is_final(each, self._budget.trials, may_stop_early=True))
        layers = Layers((case for case in self._cases if case not in self._untuned), final)
        return layers, layers.stages(cases)

    def _planned_trials(self, stages: list[list[Case]], budget: Budget) -> dict[Case, int]:
        """Less those of a search that has ended before, but at least the check of its winner."""
        planned = {}
        for stage, cases in enumerate(stages):
            for case in cases:
                spent = winner.trials if (winner := self._current(case)) else 0
                planned[case] = max(
                    1, min(budget.trials, MOST_TRIALS if is_searched(stage, case.target) else LED_TRIALS) - spent
                )
        return planned

    def _keep(self, tuner: ShapeTuner) -> None:
        self._new_trials[tuner.case] += tuner.new_trials
        if isinstance(tuner.result, Untuned):
            self._untuned[tuner.case] = tuner.result
        elif tuner.result:
            self._winners[tuner.case.key] = tuner.result
        if tuner.result:
            self._to_retry.discard(tuner.case)

    def _why_skipped(self, case: Case) -> str | None:
        """Why none of the families can run the case."""
        problem, target = case.key
        kinds = [kind for kind in map(family, self._settings.families) if kind.computes(problem)]
        kinds = [kind for kind in kinds if not kind.why_not_on(target)] or kinds  # the run has named those already
        reasons = [why_unsupported(kind, problem, target) or "" for kind in kinds] or ["no family computes it"]
        return why_untunable(problem) or ("; ".join(dict.fromkeys(reasons)) if all(reasons) else None)

    def _current(self, case: Case) -> Winner | None:
        winner = self._winners.get(case.key)
        is_current = winner and winner.timed_problem == case.timed_problem and self._settings.is_current(winner)
        return winner if is_current else None

    def _open_cases(self, budget: Budget) -> list[Case]:
        def is_done(case: Case) -> bool:
            winner = self._current(case)
            return winner is not None and self._settings.is_final(winner, budget.trials, budget.may_stop_early)

        cases = (case for case in self._cases if case not in self._untuned)
        return sorted((case for case in cases if case in self._to_retry or not is_done(case)), key=self._urgency)

    def _urgency(self, case: Case) -> tuple[int, float]:
        """First what has no current winner, by its time in a forward pass; then by the time left to gain."""
        floor_us = roofline_us(case.timed_problem, case.target)
        if winner := self._current(case):
            return 1, -case.shape.count * (winner.latency_us - floor_us)
        stale = self._winners.get(case.key)
        return 0, -case.shape.count * (stale.latency_us if stale else floor_us)

    def _outcome(self, to_tune: list[Untuned]) -> Outcome:
        outcome = Outcome(self._pool.host.backend, self._pool.host.soc, to_tune=to_tune)
        waiting = {each.case for each in to_tune}
        for case in (case for case in self._cases if case not in waiting):
            if case not in self._untuned and (winner := self._current(case)):
                outcome.results.append(Tuned(case.shape, winner, self._new_trials[case]))
            else:
                untuned = self._untuned.get(case, Untuned(case, OUT_OF_TIME))
                outcome.skipped.append(replace(untuned, new_trials=self._new_trials[case]))
        return outcome


def _rounds(trials: int, timed: bool) -> Iterator[int]:
    """The totals to reach in turn. Against the clock, every shape gets a few trials before any gets many."""
    total = FIRST_ROUND_TRIALS
    while timed and total < trials:
        yield total
        total *= 2
    yield trials


def _waves(cases: Sequence[Case], size: int) -> Iterator[Sequence[Case]]:
    """Groups that run side by side. A case learns only from earlier waves, which makes runs repeatable."""
    start = 0
    while wave := cases[start : start + size]:
        yield wave
        start, size = start + size, min(2 * size, LARGEST_WAVE)
