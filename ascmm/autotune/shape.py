"""The tuning of one shape: baselines first, then the search, then the choice among the best few."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ascmm.autotune import promotion
from ascmm.autotune.outcome import Case, Untuned
from ascmm.autotune.planning import Lead
from ascmm.autotune.search.space import Space
from ascmm.autotune.settings import ENOUGH, MOST_TRIALS, Settings
from ascmm.autotune.trials import ShapeTrials, Steps
from ascmm.backends import Backend, Request
from ascmm.db.store import Store
from ascmm.hardware import Target
from ascmm.lookup.neighbours import borrow
from ascmm.operations import roofline_us
from ascmm.problems import AnyProblem, Shape
from ascmm.records import VENDOR, Config, Measurement, Winner
from ascmm.search_spaces import cann_default, default_configs, family, hand_rule

if TYPE_CHECKING:
    from ascmm.autotune.search.samplers import Search

FINALISTS = 3
SHORTLIST_TRIALS = 32
BORROWED_CONFIGS = 2
AMPLE_TRIALS = 16  # from this budget on, one trial goes to CANN's own tiling, so that no winner is slower than it
NEAR_ROOFLINE = 1.2  # few kernels come closer, so a vendor's op that does leaves little to gain
MOST_LED_TRIALS = 8  # of a shape that starts from its neighbours' winners
MOST_NOT_RUN = 2  # trials of a family that cannot run here, before it is set aside for the shape

Winners = Mapping[tuple[AnyProblem, Target], Winner]


def first_guesses(
    problem: AnyProblem, target: Target, settings: Settings, neighbours: Iterable[Winner]
) -> list[Config]:
    """The configs that a search tries before its sampler has a say."""
    # Without a cost model, nothing says more about a family than its defaults.
    known = default_configs(problem, target, [name for name in settings.families if not family(name).schedule])
    if settings.trials >= AMPLE_TRIALS and (tiling := cann_default(problem, target)) and tiling[0] == problem:
        known.append(tiling[1])
    borrowed = _borrowed(problem, target, settings, neighbours)[:BORROWED_CONFIGS]
    return borrowed + [config for config in known if config.knobs and settings.may_try(problem, config)]


def _from_neighbours(problem: AnyProblem, target: Target, settings: Settings, lead: Lead) -> Iterator[Config]:
    """Of each neighbour's winner, the variant that the cost model likes best, and the one that is least changed.

    On the simulator, where no twin leads, only the model's best of them all.
    """
    have_model = all(family(each.config.family).schedule for each in lead.neighbours)
    if target.traits.embedded and have_model and not lead.has_twin:  # the two share their constants, and so agree
        yield from _borrowed(problem, target, settings, lead.neighbours)[:1]
        return
    for neighbour in lead.neighbours:
        if variants := _borrowed(problem, target, settings, [neighbour]):
            yield variants[0]
            yield min(variants, key=lambda each: len(each.items() - neighbour.config.items()))


def _borrowed(problem: AnyProblem, target: Target, settings: Settings, winners: Iterable[Winner]) -> list[Config]:
    timed = (replace(each, problem=each.timed_problem) if each.provenance.live_rows else each for each in winners)
    configs = (guess.config for guess in borrow(timed, problem, target))
    return [config for config in configs if config.knobs and settings.may_try(problem, config)]


class ShapeTuner:
    """Reads what is stored when it is made. `run` may be cut short, and called again with another device."""

    def __init__(
        self, store: Store, settings: Settings, case: Case, winners: Winners, lead: Lead | None, retry: bool
    ) -> None:
        self.result: Winner | Untuned | None = None  # stays None if the time is up before it begins
        self.case, self._store, self._settings, self._retry = case, store, settings, retry
        self._winners, self._lead = winners, lead
        self._problem, self._target = problem, target = case.timed_problem, case.target
        self._trials = self._rule_trials = ShapeTrials(store, case, settings.provenances)
        self._rule: Config | None
        rule_problem, self._rule = hand_rule(problem, target) or (problem, None)
        if rule_problem != problem:
            self._rule_trials = ShapeTrials(store, Case(Shape(rule_problem), target), settings.provenances)

        self._incumbent = settings.incumbent(winners[case.key]) if case.key in winners else None
        # These are timed whatever the settings. In a tie, the first of them wins.
        fixed = default_configs(problem, target, [name for name in settings.provenances if not family(name).knobs])
        baselines = [*fixed, self._rule if rule_problem == problem else None]
        self._baselines = list(dict.fromkeys(filter(None, [self._incumbent, *baselines])))

    @property
    def new_trials(self) -> int:
        return sum(trials.new_trials for trials in {self._trials, self._rule_trials})

    def run(self, device: Backend) -> Steps[None]:
        """Find `result`. It yields the trials that it needs, so that the caller can time many shapes together."""
        problem, target, settings = self._problem, self._target, self._settings
        if settings.is_late:
            return
        lead = None if target.traits.shortlist_on else self._lead
        borrowed = list(_from_neighbours(problem, target, settings, lead)) if lead else []
        seeds = borrowed if lead else first_guesses(problem, target, settings, self._winners.values())
        seeds = self._shortlist(device, seeds) if target.traits.shortlist_on else seeds
        space = Space(problem, target, settings, [*self._baselines, *self._trials.by_config, *seeds])
        why_empty = None if borrowed else space.why_empty()
        if why_empty and not any(self._may_win(each) for each in self._baselines if not each.knobs):
            self.result = Untuned(self.case, why_empty)
            return

        yield from self._first_trials(device, borrowed + (space.first_pick() if lead and not lead.has_twin else []))
        while True:
            spent = MOST_TRIALS if why_empty else (yield from self._search(space, seeds))
            had_enough = self._has_enough()
            winner = yield from self._final(device)
            if self._has_enough() or not had_enough:  # or else what seemed enough has failed its check
                break
        if winner := self._or_stored(winner):
            search = settings.digest(problem) + ENOUGH * had_enough
            winner = replace(winner, search=search if self._is_settled() else "", trials=spent)
            self._store.set_winner(winner)
        elif self._incumbent in self._trials.ran() or not self._trials.not_run():  # or only the host is to blame
            self._store.drop_winner(*self.case.key)
        self.result = winner or Untuned(self.case, self._why_all_failed(), failed=True)

    def _first_trials(self, device: Backend, borrowed: list[Config]) -> Steps[None]:
        for trials in dict.fromkeys([self._rule_trials, self._trials]) if self._retry else ():
            for config in trials.failures():
                trials.record([config], [device.check(trials.problem, trials.target, config)])
        if self._rule and self._rule_trials is not self._trials:
            yield from self._rule_trials.measure([self._rule])
        baselines = sorted(self._baselines, key=lambda each: (bool(each.knobs), each != self._rule))  # the vendor first
        yield from self._trials.measure(baselines + borrowed)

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

    def _search(self, space: Space, seeds: list[Config]) -> Steps[int]:
        """Spend the trials that are left. Returns how many are spent, or `MOST_TRIALS` if nothing is left to try."""
        if not self._trials_left():
            return self._spent()
        search = self._new_search(space, seeds)
        for config, result in self._trials.by_config.items():
            if config.knobs and config.family in self._settings.families:
                search.tell(space.row(config), result.latency_us)
        while left := self._trials_left():
            if not (rows := search.ask(min(self._target.traits.batch_size, left))):
                return MOST_TRIALS
            configs = [space.config(row) for row in rows]
            yield from self._trials.measure(configs)
            for row, config in zip(rows, configs, strict=True):
                search.tell(row, self._trials.latency_us(config))
            for name, count in self._trials.not_run().items():
                if count >= MOST_NOT_RUN:
                    search.exclude(space.rows_of(name))
        return self._spent()

    def _new_search(self, space: Space, seeds: list[Config]) -> "Search":
        from ascmm.autotune.search.samplers import Search  # a run with nothing to tune should not wait for Optuna

        seed = zlib.crc32(f"{self._settings.seed} {self._problem} {self._target}".encode())
        return Search(space.candidates(), self._settings.sampler, seed, map(space.row, seeds))

    def _final(self, device: Backend) -> Steps[Winner | None]:
        """The winner among the best few and the baselines. One that fails, or cannot be checked whole, drops out."""
        trials = self._trials
        while finalists := list(filter(self._is_contender, ranking := trials.ranking()))[:FINALISTS]:
            timed = [each for each in dict.fromkeys(self._baselines + finalists) if each in ranking]
            contenders = list(filter(self._is_contender, timed))
            if not self._target.simulated:  # noise must not decide
                passed = {each: trials.by_config[each] for each in timed if trials.by_config[each].checked}
                again = yield Request(self._problem, self._target, timed, promotion.FINAL_SAMPLES, known=passed)
                trials.record(timed, again)
                if any(result.status != "ok" for result in again) or not all(map(self._is_contender, contenders)):
                    continue
            timings = {config: trials.by_config[config] for config in contenders}
            config = promotion.pick_winner(timings, self._baselines)
            verdict = timings[config] if timings[config].checked else device.check(self._problem, self._target, config)
            if verdict.status == "ok" and not verdict.is_unfinished:
                return self._winner(config, timings)
            trials.record([config], [verdict])
        return None

    def _or_stored(self, winner: Winner | None) -> Winner | None:
        """The stored winner stays if it is the faster and could not run: its plugin is not loaded, say."""
        stored = self._winners.get(self.case.key)
        if not stored or self._incumbent in self._trials.ran() or not self._settings.is_current(stored, self._problem):
            return winner
        return winner if winner and winner.latency_us < stored.latency_us else stored

    def _is_settled(self) -> bool:
        """Not if some trial did not run or the rival has no time. The next run then takes the shape up again."""
        return not self._trials.not_run() and VENDOR not in self._trials.failures()

    def _winner(self, config: Config, timings: dict[Config, Measurement]) -> Winner:
        timing = timings[config]
        return Winner(
            *self.case.key,
            config,
            self._trials.provenances[config.family],
            latency_us=promotion.latency_us(timing),
            spread_us=promotion.spread_us(timing.samples_us),
            baseline_us=self._rule_trials.latency_us(self._rule) if self._rule else None,
            vendor_us=self._trials.latency_us(VENDOR),
            bounding_pipe=timing.bounding_pipe,
            tied=promotion.is_tied(config, timings),
        )

    def _may_win(self, config: Config) -> bool:
        return config == self._incumbent or self._settings.may_win(self._problem, config)

    def _is_contender(self, config: Config) -> bool:
        return self._may_win(config) and not self._trials.by_config[config].is_unfinished

    def _trials_left(self) -> int:
        left = 0 if self._settings.is_late or self._has_enough() else self._settings.trials - self._spent()
        # If the baselines have used up the trials and none is a kernel of ours that may win, one more is tried.
        return max(left, 0 if any(each.knobs and self._may_win(each) for each in self._trials.ran()) else 1)

    def _has_enough(self) -> bool:
        """Whether the best is as fast as expected, or the vendor's op is near what any config could reach."""
        working = list(filter(self._is_contender, self._trials.ranking()))
        if not self._settings.may_stop_early or not any(each.knobs and each != self._rule for each in working):
            return False
        vendor_us = self._trials.latency_us(VENDOR) if self._target.cache == "cold" else None  # L2 beats the roofline
        if vendor_us and vendor_us <= NEAR_ROOFLINE * roofline_us(self._problem, self._target):
            return True
        enough_us, best_us = self._lead and self._lead.enough_us, self._trials.latency_us(working[0])
        return bool(enough_us and best_us and (best_us <= enough_us or self._spent() >= MOST_LED_TRIALS))

    def _spent(self) -> int:
        """The trials that count towards the total: the baselines', and those that can win."""
        own = sum(config in self._baselines or self._may_win(config) for config in self._trials.ran())
        return own + (self._rule_trials is not self._trials)

    def _why_all_failed(self) -> str:
        results = (result for config, result in self._trials.by_config.items() if self._may_win(config))
        counts = Counter(f"{result.status}: {result.reason}".removeprefix("ok: ") for result in results)
        return "no trial passed: " + "; ".join(f"{why} ({count})" for why, count in counts.most_common(3))
