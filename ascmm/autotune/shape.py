"""The tuning of one shape: baselines first, then the search, then the choice among the best few."""

import logging
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ascmm.autotune import promotion
from ascmm.autotune.outcome import Case, Untuned
from ascmm.autotune.search.samplers import Search
from ascmm.autotune.search.space import Space
from ascmm.autotune.settings import MOST_TRIALS, Settings
from ascmm.backends import Backend
from ascmm.db.store import Store
from ascmm.hardware import Target
from ascmm.lookup.neighbours import borrow
from ascmm.records import VENDOR, AnyProblem, Config, Measurement, PaddedProblem, Provenance, Shape, Trial, Winner
from ascmm.search_spaces import cann_default, default_configs, family, hand_rule, legal_or_none

log = logging.getLogger(__name__)

SEARCH_SAMPLES = 10
FINALISTS = 3
SHORTLIST_TRIALS = 32
BORROWED_CONFIGS = 2
AMPLE_TRIALS = 16  # from this budget on, one trial goes to CANN's own tiling, so that no winner is slower than it
MOST_NOT_RUN = 2  # trials of a family that cannot run here, before it is set aside for the shape

Winners = Mapping[tuple[AnyProblem, Target], Winner]


def first_guesses(
    problem: AnyProblem, target: Target, settings: Settings, neighbours: Iterable[Winner], trials: int
) -> list[Config]:
    """The configs that a search tries before its sampler has a say."""

    def allowed(configs: list[Config]) -> list[Config]:
        return [config for config in configs if config.knobs and settings.may_try(problem, config)]

    borrowed = allowed([guess.config for guess in borrow(neighbours, problem, target)])[:BORROWED_CONFIGS]
    # Without a cost model, nothing says more about a family than its defaults.
    known = default_configs(problem, target, [name for name in settings.families if not family(name).schedule])
    if trials >= AMPLE_TRIALS and (tiling := cann_default(problem, target)) and tiling[0] == problem:
        known.append(tiling[1])
    return borrowed + allowed(known)


class Results:
    """What is known of one shape's configs under today's toolchain.

    A config's latest trial counts, but a wrong one stays so until it passes a retry. Stale trials do not count.
    """

    def __init__(self, store: Store, case: Case, provenances: Mapping[str, Provenance]) -> None:
        self._key = problem, target = case.key
        self.problem, self.target = case.timed_problem, target
        live_rows = str(self.problem.live_rows) if isinstance(self.problem, PaddedProblem) else ""
        self.provenances = {name: replace(each, live_rows=live_rows) for name, each in provenances.items()}
        self.by_config: dict[Config, Measurement] = {}
        self._store = store
        self._new: set[Config] = set()
        for trial in filter(self._counts, trials := store.trials(problem, target)):
            self.by_config[trial.config] = trial.measurement
        wrong = {(each.config, each.provenance): each for each in trials if each.measurement.status == "wrong"}
        for failure in (each for each in store.failures(problem, target) if each.status == "wrong"):
            elsewhere = Trial(*failure[:4], Measurement("wrong", reason="a merged snapshot says so"))
            if self._counts(trial := wrong.get((failure.config, failure.provenance), elsewhere)):
                self.by_config[trial.config] = trial.measurement
        self._inherited = set(self.by_config)

    @property
    def new_trials(self) -> int:
        return len(self._new)

    def failures(self) -> list[Config]:
        return [config for config, result in self.by_config.items() if result.status != "ok"]

    def record(self, configs: Sequence[Config], measurements: Sequence[Measurement]) -> None:
        """A config that did not run is remembered for this run only."""
        results = dict(zip(configs, measurements, strict=True))
        ran = {config: result for config, result in results.items() if result.status != "not run"}
        self._store.add_trials(
            Trial(*self._key, config, self.provenances[config.family], measurement)
            for config, measurement in ran.items()
        )
        self._new |= (ran.keys() - self._inherited) | (ran.keys() & self.failures())
        self.by_config |= results
        for config, result in results.items():  # said aloud, or a family that never works would lose unnoticed
            if result.status == "not run":
                log.warning("%s: a %s trial did not run: %s", self.problem, config.family, result.reason)
            elif result.status != "ok":
                log.warning("%s: a %s trial failed, %s: %s", self.problem, config.family, result.status, result.reason)
            elif result.reason:
                log.warning("%s: a %s trial was %s", self.problem, config.family, result.reason)

    def not_run(self) -> Counter[str]:
        """By family."""
        return Counter(config.family for config, result in self.by_config.items() if result.status == "not run")

    def ran(self) -> list[Config]:
        return [config for config, result in self.by_config.items() if result.status != "not run"]

    def _counts(self, trial: Trial) -> bool:
        current = trial.provenance == self.provenances.get(trial.config.family)
        # Without a time for the rival no kernel is served, so each run tries a failed one again.
        is_failed_rival = trial.config == VENDOR and trial.measurement.status != "ok"
        legal = current and legal_or_none(self.problem, self.target, trial.config) == trial.config
        return legal and not is_failed_rival

    def ranking(self) -> list[Config]:
        """The configs that work, fastest first."""
        working = (config for config, result in self.by_config.items() if result.status == "ok")
        return sorted(working, key=lambda config: promotion.latency_us(self.by_config[config]))

    def latency_us(self, config: Config) -> float | None:
        return self.by_config[config].latency_us if config in self.by_config else None


class ShapeTuner:
    """Reads what is stored when it is made. `run` may be cut short, and called again with another device."""

    def __init__(
        self, store: Store, settings: Settings, trials: int, deadline: float, case: Case, winners: Winners, retry: bool
    ) -> None:
        self.case, self._store, self._settings, self._retry = case, store, settings, retry
        self._trials, self._deadline, self._winners = trials, deadline, winners
        self._problem, self._target = problem, target = case.timed_problem, case.target
        self._results = self._rule_results = Results(store, case, settings.provenances)
        self._rule: Config | None
        rule_problem, self._rule = hand_rule(problem, target) or (problem, None)
        if rule_problem != problem:
            self._rule_results = Results(store, Case(Shape(rule_problem), target), settings.provenances)

        self._incumbent = settings.incumbent(winners[case.key]) if case.key in winners else None
        # These are timed whatever the settings. In a tie, the first of them wins.
        fixed = default_configs(problem, target, [name for name in settings.provenances if not family(name).knobs])
        baselines = [self._incumbent, *fixed, self._rule if rule_problem == problem else None]
        self._baselines = list(dict.fromkeys(filter(None, baselines)))

    @property
    def new_trials(self) -> int:
        return sum(results.new_trials for results in {self._results, self._rule_results})

    def run(self, device: Backend) -> Winner | Untuned | None:
        """The winner, or why there is none. None if the time was up before it began."""
        if self._is_late():
            return None
        seeds = first_guesses(self._problem, self._target, self._settings, self._winners.values(), self._trials)
        if self._target.traits.shortlist_on:
            seeds = self._shortlist(device, seeds)
        space = Space(self._problem, self._target, self._settings, [*self._baselines, *self._results.by_config, *seeds])
        if not space.has_choices and not any(self._may_win(each) for each in self._baselines if not each.knobs):
            return Untuned(self.case, space.why_empty())

        for results in dict.fromkeys([self._rule_results, self._results]) if self._retry else ():
            for config in results.failures():
                results.record([config], [device.check(results.problem, results.target, config)])
        if self._rule:
            self._measure_missing(device, self._rule_results, [self._rule])
        self._measure_missing(device, self._results, self._baselines)
        trials = self._search(device, space, seeds) if space.has_choices else MOST_TRIALS
        if winner := self._or_stored(self._final(device)):
            winner = replace(winner, search=self._search_digest(), trials=trials)
            self._store.set_winner(winner)
            return winner
        self._store.drop_winner(*self.case.key)
        return Untuned(self.case, self._why_all_failed(), failed=True)

    def _shortlist(self, device: Backend, seeds: list[Config]) -> list[Config]:
        """The best configs on the embedded simulator, since a trial on CANN's takes minutes. No time is stored."""
        space = Space(self._problem, self._target, self._settings, seeds)
        if not len(space):
            return []
        search, target = self._new_search(space, seeds), replace(self._target, backend=self._target.traits.shortlist_on)
        times_us: dict[Config, float] = {}
        while len(times_us) < SHORTLIST_TRIALS and (rows := search.ask()):
            (measurement,) = device.measure(self._problem, target, [space.config(rows[0])])
            if measurement.status == "not run":  # the embedded simulator cannot time every kernel
                return seeds
            search.tell(rows[0], measurement.latency_us)
            times_us[space.config(rows[0])] = promotion.latency_us(measurement)
        return sorted(times_us, key=times_us.__getitem__)

    def _search(self, device: Backend, space: Space, seeds: list[Config]) -> int:
        """Spend the trials that are left. Returns how many are spent, or `MOST_TRIALS` if nothing is left to try."""
        search = self._new_search(space, seeds)
        for config, result in self._results.by_config.items():
            if config.knobs and config.family in self._settings.families:
                search.tell(space.row(config), result.latency_us)
        while (left := self._trials_left()) > 0:
            if not (rows := search.ask(min(self._target.traits.batch_size, left))):
                return MOST_TRIALS
            configs = [space.config(row) for row in rows]
            self._measure_missing(device, self._results, configs)
            for row, config in zip(rows, configs, strict=True):
                search.tell(row, self._results.latency_us(config))
            for name, count in self._results.not_run().items():
                if count >= MOST_NOT_RUN:
                    search.exclude(space.rows_of(name))
        return self._spent()

    def _new_search(self, space: Space, seeds: list[Config]) -> Search:
        seed = zlib.crc32(f"{self._settings.seed} {self._problem} {self._target}".encode())
        return Search(space.candidates(), self._settings.sampler, seed, map(space.row, seeds))

    def _final(self, device: Backend) -> Winner | None:
        """The winner among the best few and the baselines. One that fails, or cannot be checked whole, drops out."""
        results = self._results
        while finalists := list(filter(self._is_contender, ranking := results.ranking()))[:FINALISTS]:
            timed = [each for each in dict.fromkeys(self._baselines + finalists) if each in ranking]
            contenders = list(filter(self._is_contender, timed))
            if not self._target.simulated:  # noise must not decide
                again = device.measure(self._problem, self._target, timed, samples=promotion.FINAL_SAMPLES)
                results.record(timed, again)
                if any(result.status != "ok" for result in again) or not all(map(self._is_contender, contenders)):
                    continue
            timings = {config: results.by_config[config] for config in contenders}
            config = promotion.pick_winner(timings, self._baselines)
            verdict = timings[config] if timings[config].checked else device.check(self._problem, self._target, config)
            if verdict.status == "ok" and not verdict.is_unfinished:
                return self._winner(config, timings)
            results.record([config], [verdict])
        return None

    def _or_stored(self, winner: Winner | None) -> Winner | None:
        """The stored winner stays if it is the faster and could not run: its plugin is not loaded, say."""
        stored = self._winners.get(self.case.key)
        is_current = stored and stored.timed_problem == self._problem and self._settings.is_current(stored)
        if not stored or not is_current or self._incumbent in self._results.ran():
            return winner
        return winner if winner and winner.latency_us < stored.latency_us else stored

    def _search_digest(self) -> str:
        """Empty if some trial did not run or the rival has no time, so that the next run takes the shape up again."""
        is_open = self._results.not_run() or VENDOR in self._results.failures()
        return "" if is_open else self._settings.digest(self._problem)

    def _winner(self, config: Config, timings: dict[Config, Measurement]) -> Winner:
        timing = timings[config]
        return Winner(
            *self.case.key,
            config,
            self._results.provenances[config.family],
            latency_us=promotion.latency_us(timing),
            spread_us=promotion.spread_us(timing.samples_us),
            baseline_us=self._rule_results.latency_us(self._rule) if self._rule else None,
            vendor_us=self._results.latency_us(VENDOR),
            bounding_pipe=timing.bounding_pipe,
            tied=promotion.is_tied(config, timings),
        )

    def _measure_missing(self, device: Backend, results: Results, configs: list[Config]) -> None:
        if missing := [config for config in configs if config not in results.by_config]:
            leader_us = next(map(results.latency_us, results.ranking()), None)
            new = device.measure(results.problem, results.target, missing, samples=SEARCH_SAMPLES, leader_us=leader_us)
            results.record(missing, new)

    def _may_win(self, config: Config) -> bool:
        return config == self._incumbent or self._settings.may_win(self._problem, config)

    def _is_contender(self, config: Config) -> bool:
        return self._may_win(config) and not self._results.by_config[config].is_unfinished

    def _trials_left(self) -> int:
        left = 0 if self._is_late() else self._trials - self._spent()
        # If only baselines that may not win have run, try one more config even if the budget is used up.
        return left if any(map(self._may_win, self._results.ran())) else max(left, 1)

    def _spent(self) -> int:
        """The trials that count towards the total: the baselines', and those that can win."""
        own = sum(config in self._baselines or self._may_win(config) for config in self._results.ran())
        return own + (self._rule_results is not self._results)

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _why_all_failed(self) -> str:
        results = (result for config, result in self._results.by_config.items() if self._may_win(config))
        counts = Counter(f"{result.status}: {result.reason}".removeprefix("ok: ") for result in results)
        return "no trial passed: " + "; ".join(f"{why} ({count})" for why, count in counts.most_common(3))
