"""The tuning of one shape: baselines first, then the search, then a final."""

import time
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ascmm.autotune import promotion
from ascmm.autotune.ledger import Ledger
from ascmm.autotune.plan import Case, is_current
from ascmm.autotune.search import Search
from ascmm.autotune.seeds import first_guesses
from ascmm.autotune.settings import MOST_TRIALS, Settings
from ascmm.autotune.site import Host
from ascmm.autotune.space import Space
from ascmm.backends.base import Backend
from ascmm.db.store import Store
from ascmm.records import VENDOR, Config, Measurement, Winner
from ascmm.search_spaces import hand_rule, legal_or_none

NPU_BATCH = 4  # configs to a profile, whose export takes far longer than its kernels
SEARCH_SAMPLES = 10
FINALISTS = 3
SHORTLIST_TRIALS = 32
MOST_NOT_RUN = 2  # trials of a family that cannot run here, before it is set aside for the shape
OUT_OF_TIME = "the time budget ran out"


@dataclass(frozen=True)
class RunContext:
    """What the contests of a run share. `deadline` is on the monotonic clock."""

    store: Store
    host: Host
    settings: Settings
    deadline: float


@dataclass(frozen=True)
class Verdict:
    """A winner, or the reason that there is none. `failed` tells failed trials from a lack of any."""

    case: Case
    winner: Winner | None = None
    reason: str = ""
    failed: bool = False


class Contest:
    """Reads what is stored when it is made. `run` may be cut short, and called again with another device."""

    def __init__(
        self, context: RunContext, case: Case, trials: int, incumbent: Winner | None, donors: Sequence[Winner]
    ) -> None:
        self.case = case
        self._context, self._settings, self._trials, self._donors = context, context.settings, trials, donors
        self._problem, self._target = problem, target = case.key
        self._ledger = self._baseline_ledger = Ledger(context.store, problem, target, context.host.provenances)

        rule = hand_rule(problem, target)
        baseline_problem = rule[0] if rule else problem
        self._baseline = rule[1] if rule else None
        if baseline_problem != problem:
            self._baseline_ledger = Ledger(context.store, baseline_problem, target, context.host.provenances)
        self._stored = (
            incumbent if incumbent and is_current(incumbent, context.host.provenances, self._settings) else None
        )
        self._incumbent = None
        if incumbent and incumbent.config.family in context.host.provenances:
            config = legal_or_none(problem, target, incumbent.config)
            self._incumbent = config if config and self._settings.may_serve(problem, config) else None
        own_baseline = self._baseline if baseline_problem == problem else None
        # Timed whatever the settings, in the order in which they keep the title in a tie.
        defenders = filter(None, [self._incumbent, legal_or_none(problem, target, VENDOR), own_baseline])
        self._defenders = list(dict.fromkeys(defenders))

    @property
    def new_trials(self) -> int:
        return sum(ledger.new_trials for ledger in {self._ledger, self._baseline_ledger})

    def run(self, device: Backend, *, retry: bool = False) -> Verdict:
        if self._is_late():
            return Verdict(self.case, reason=OUT_OF_TIME)
        seeds = self._seeds(device)
        known = [*self._defenders, *self._ledger.results, *seeds]
        space = Space(self._problem, self._target, self._settings, known)
        if not space.has_choices and not (VENDOR in self._defenders and self._may_win(VENDOR)):
            return Verdict(self.case, reason=space.why_empty())

        for ledger in dict.fromkeys([self._baseline_ledger, self._ledger]) if retry else ():
            for config in ledger.failures():
                ledger.record([config], [device.check(ledger.problem, ledger.target, config)])
        if self._baseline:
            self._measure_missing(device, self._baseline_ledger, [self._baseline])
        self._measure_missing(device, self._ledger, self._defenders)
        answered = self._search(device, space, seeds) if space.has_choices else MOST_TRIALS
        if winner := self._against_stored(self._final(device, answered), answered):
            self._context.store.set_winner(winner)
            return Verdict(self.case, winner)
        self._context.store.drop_winner(self._problem, self._target)
        return Verdict(self.case, reason=self._why_all_failed(), failed=True)

    def _seeds(self, device: Backend) -> list[Config]:
        seeds = first_guesses(self._problem, self._target, self._settings, self._donors, self._trials)
        return self._shortlist(device, seeds) if self._target.backend == "camodel" else seeds

    def _shortlist(self, device: Backend, seeds: list[Config]) -> list[Config]:
        """The embedded simulator's best, since a trial on CANN's takes minutes. Its times are not kept."""
        space = Space(self._problem, self._target, self._settings, seeds)
        if not len(space):
            return []
        search, target = self._new_search(space, seeds), replace(self._target, backend="sim")
        times_us: dict[Config, float] = {}
        while len(times_us) < SHORTLIST_TRIALS and (rows := search.ask()):
            (measurement,) = device.measure(self._problem, target, [space.config(rows[0])])
            if measurement.status == "not run":  # the embedded simulator cannot time every kernel
                return seeds
            search.tell(rows[0], measurement.latency_us)
            times_us[space.config(rows[0])] = promotion.latency_us(measurement)
        return sorted(times_us, key=times_us.__getitem__)

    def _search(self, device: Backend, space: Space, seeds: list[Config]) -> int:
        """Spend the trials that are left. Returns the largest total that would add no trial to these."""
        search = self._new_search(space, seeds)
        for config, result in self._ledger.results.items():
            if config != VENDOR and config.family in self._settings.families:
                search.tell(space.row(config), result.latency_us)
        batch = NPU_BATCH if self._target.backend == "npu" else 1
        while (left := self._trials_left()) > 0:
            if not (rows := search.ask(min(batch, left))):
                return MOST_TRIALS
            configs = [space.config(row) for row in rows]
            self._measure_missing(device, self._ledger, configs)
            for row, config in zip(rows, configs, strict=True):
                search.tell(row, self._ledger.latency_us(config))
            for name, count in self._not_run().items():
                if count >= MOST_NOT_RUN:
                    search.exclude(space.rows_of(name))
        return self._spent()

    def _new_search(self, space: Space, seeds: list[Config]) -> Search:
        seed = zlib.crc32(repr((self._settings.seed, self.case.key)).encode())
        return Search(space.candidates(), self._settings.sampler, seed, map(space.row, seeds))

    def _final(self, device: Backend, trials: int) -> Winner | None:
        """The winner among the best few and the defenders. Whatever fails here drops out."""
        ledger = self._ledger
        while finalists := list(filter(self._may_win, ranking := ledger.ranking()))[:FINALISTS]:
            entrants = [each for each in dict.fromkeys(self._defenders + finalists) if each in ranking]
            if self._target.backend == "npu":
                again = device.measure(self._problem, self._target, entrants, samples=promotion.FINAL_SAMPLES)
                ledger.record(entrants, again)
                if any(result.status != "ok" for result in again):
                    continue
            timings = {config: ledger.results[config] for config in filter(self._may_win, entrants)}
            config = promotion.pick_winner(timings, self._defenders)
            checked = timings[config]
            if not checked.checked:
                checked = device.check(self._problem, self._target, config)
            if checked.status == "ok":
                return self._winner(config, timings, trials)
            ledger.record([config], [checked])
        return None

    def _against_stored(self, winner: Winner | None, trials: int) -> Winner | None:
        """The stored winner stays if it is the faster and could not run: its plugin is not loaded, say."""
        stored = self._stored
        result = stored and self._ledger.results.get(self._incumbent or stored.config)
        if not stored or (result and result.status != "not run") or (winner and winner.latency_us < stored.latency_us):
            return winner
        return replace(stored, search=self._search_digest(), trials=trials)

    def _search_digest(self) -> str:
        """Empty if some trial did not run, so that the next run takes the shape up again."""
        return "" if self._not_run() else self._settings.digest(self._context.host.provenances)

    def _not_run(self) -> Counter[str]:
        """By family."""
        return Counter(config.family for config, result in self._ledger.results.items() if result.status == "not run")

    def _winner(self, config: Config, timings: dict[Config, Measurement], trials: int) -> Winner:
        provenances, timing = self._context.host.provenances, timings[config]
        return Winner(
            self._problem,
            self._target,
            config,
            provenances[config.family],
            latency_us=promotion.latency_us(timing),
            spread_us=promotion.spread_us(timing.samples_us),
            baseline_us=self._baseline_ledger.latency_us(self._baseline) if self._baseline else None,
            vendor_us=self._ledger.latency_us(VENDOR),
            bounding_pipe=timing.bounding_pipe,
            tied=promotion.is_tied(config, timings),
            search=self._search_digest(),
            trials=trials,
        )

    def _measure_missing(self, device: Backend, ledger: Ledger, configs: list[Config]) -> None:
        if missing := [config for config in configs if config not in ledger.results]:
            leader_us = next(map(ledger.latency_us, ledger.ranking()), None)
            results = device.measure(
                ledger.problem, ledger.target, missing, samples=SEARCH_SAMPLES, leader_us=leader_us
            )
            ledger.record(missing, results)

    def _may_win(self, config: Config) -> bool:
        return config == self._incumbent or self._settings.may_win(self._problem, config)

    def _trials_left(self) -> int:
        left = 0 if self._is_late() else self._trials - self._spent()
        # The baselines may have used up a tiny budget without being able to win.
        return left if any(map(self._may_win, self._ran())) else max(left, 1)

    def _spent(self) -> int:
        """The trials that count towards the total: the defenders', and those that can win."""
        own = sum(config in self._defenders or self._may_win(config) for config in self._ran())
        return own + (self._baseline_ledger is not self._ledger)

    def _ran(self) -> list[Config]:
        return [config for config, result in self._ledger.results.items() if result.status != "not run"]

    def _is_late(self) -> bool:
        return time.monotonic() > self._context.deadline

    def _why_all_failed(self) -> str:
        results = (result for config, result in self._ledger.results.items() if self._may_win(config))
        counts = Counter(f"{result.status}: {result.reason}" for result in results)
        return "no trial passed: " + "; ".join(f"{why} ({count})" for why, count in counts.most_common(3))
