"""The legal configs of one shape, checked and estimated a whole column at a time."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import accumulate

import numpy as np

from ascmm.autotune.search.samplers import Candidates
from ascmm.autotune.settings import MOST_COMBINATIONS, Settings
from ascmm.hardware import Target
from ascmm.problems import AnyProblem, as_matmul
from ascmm.records import Config
from ascmm.search_spaces import Family, IllegalConfig, Schedule, estimate_us, family, guarded, why_unsupported

HOPELESS = 4.0  # times the best estimate; such configs are also the costliest to try
FEWEST_KEPT = 256


class Space:
    """Numbers the configs that a search may try: those of the families' grids, and those of `extra`.

    Unless the search is exhaustive, it leaves out what the cost model puts hopelessly far behind.
    """

    def __init__(self, problem: AnyProblem, target: Target, settings: Settings, extra: Sequence[Config] = ()) -> None:
        self.rejections: Counter[str] = Counter()  # how many combinations each rule refused
        self._problem, self._target, self._settings = problem, target, settings
        self._kinds = [kind for kind in map(family, settings.families) if kind.knobs and kind.computes(problem)]
        grids = [self._legal_grid(kind) for kind in self._kinds]
        self.has_choices = any(map(len, grids))
        if settings.sampler != "exhaustive":
            grids = self._hopeful(grids)
        self._tables = [
            _distinct(np.vstack([grid, *(_knob_row(kind, each) for each in extra if each.family == kind.name)]))
            for kind, grid in zip(self._kinds, grids, strict=True)
        ]
        self._starts = [0, *accumulate(map(len, self._tables))]

    def __len__(self) -> int:
        return self._starts[-1]

    def config(self, row: int) -> Config:
        index = bisect_right(self._starts, row) - 1
        kind, values = self._kinds[index], self._tables[index][row - self._starts[index]]
        return kind.config(dict(zip(kind.knobs, values.tolist(), strict=True)))

    def row(self, config: Config) -> int:
        index = [kind.name for kind in self._kinds].index(config.family)
        matches = (self._tables[index] == _knob_row(self._kinds[index], config)).all(axis=1)
        return self._starts[index] + int(np.flatnonzero(matches)[0])

    def rows_of(self, name: str) -> range:
        """The rows of one family."""
        names = [kind.name for kind in self._kinds]
        return range(*self._starts[names.index(name) :][:2]) if name in names else range(0)

    def why_empty(self) -> str:
        counts = "; ".join(f"{reason} ({count:,})" for reason, count in self.rejections.most_common())
        return f"no legal config: {counts}"

    def candidates(self) -> Candidates:
        """One column per family and per knob name. A knob that a family lacks is -1."""
        names = list(dict.fromkeys(name for kind in self._kinds for name in (kind.name, *kind.knobs)))
        knobs = np.full((len(self), len(names)), -1)
        for kind, table, start in zip(self._kinds, self._tables, self._starts, strict=False):
            rows = slice(start, start + len(table))
            knobs[rows, names.index(kind.name)] = 1
            knobs[rows, [names.index(name) for name in kind.knobs]] = table
        prior_us = np.concatenate(self._estimates_us(self._tables))
        if np.isnan(prior_us).all():
            return Candidates(knobs)
        # A family with no cost model starts level with the best of the others.
        return Candidates(knobs, np.nan_to_num(prior_us, nan=np.nanmin(prior_us)), self._schedules())

    def _schedules(self) -> np.ndarray:
        """A column for each figure of a `Schedule`. They are -1 for a family that has none."""
        names = [each.name for each in fields(Schedule) if each.type is not str]
        figures = np.full((len(self), len(names)), -1.0)
        for kind, table, start in zip(self._kinds, self._tables, self._starts, strict=False):
            if plan := self._schedule(kind, table):
                for column, name in enumerate(names):
                    figures[start : start + len(table), column] = getattr(plan, name)
        return figures

    def _schedule(self, kind: Family, table: np.ndarray) -> Schedule | None:
        if kind.schedule and len(table):
            with suppress(IllegalConfig), guarded(kind):
                return kind.schedule(self._problem, self._target, dict(zip(kind.knobs, table.T, strict=True)))
        return None

    def _legal_grid(self, kind: Family) -> np.ndarray:
        try:
            with guarded(kind):
                return self._apply_rules(kind)
        except IllegalConfig as error:
            self.rejections[str(error)] += 1
            return np.empty((0, len(kind.knobs)), np.int64)

    def _apply_rules(self, kind: Family) -> np.ndarray:
        problem, target = self._problem, self._target
        if reason := why_unsupported(kind, problem, target):
            raise IllegalConfig(reason)
        values = {**kind.space(problem, target)}
        if self._settings.deterministic:
            values |= {name: [value] for name, value in kind.order_knobs(problem).items()}
        values |= self._settings.knob_values.get(kind.name, {})
        size = math.prod(map(len, values.values()))
        if size > MOST_COMBINATIONS:
            raise IllegalConfig(f"{kind.name} is over the limit of {MOST_COMBINATIONS:,} combinations")
        grid = np.meshgrid(*values.values(), indexing="ij")
        legal = np.ones(size, bool)
        with np.errstate(divide="ignore"):  # a rule may divide by a value that an earlier one refused
            knobs = kind.complete(problem, target, dict(zip(values, map(np.ravel, grid), strict=True)))
            rules = list(kind.rules(problem, target, knobs))
        if self._settings.deterministic:
            rules.append((kind.is_deterministic(problem, knobs), "its summation order varies"))
        for holds, reason in rules:
            self.rejections += {reason: np.count_nonzero(legal & np.logical_not(holds))}
            legal &= np.asarray(holds, bool)
        return np.column_stack([np.broadcast_to(knobs[name], size)[legal] for name in kind.knobs]).astype(int)

    def _hopeful(self, grids: list[np.ndarray]) -> list[np.ndarray]:
        estimates_us = self._estimates_us(grids)
        known_us = np.sort(np.concatenate([[], *(part[~np.isnan(part)] for part in estimates_us)]))
        if len(known_us) <= FEWEST_KEPT:
            return grids
        limit_us = max(known_us[0] * HOPELESS, known_us[FEWEST_KEPT])
        return [grid[~(part > limit_us)] for grid, part in zip(grids, estimates_us, strict=True)]

    def _estimates_us(self, tables: list[np.ndarray]) -> list[np.ndarray]:
        """NaN for a family that has no schedule."""
        estimates_us = [np.full(len(table), np.nan) for table in tables]
        for kind, table, part in zip(self._kinds, tables, estimates_us, strict=True):
            if plan := self._schedule(kind, table):
                with suppress(IllegalConfig), guarded(kind):
                    part[:] = estimate_us(as_matmul(self._problem), self._target, plan, self._settings.profile)
        return estimates_us


def _knob_row(kind: Family, config: Config) -> list[int]:
    return [config.get(name, 0) for name in kind.knobs]


def _distinct(table: np.ndarray) -> np.ndarray:
    table = table[np.lexsort(table.T)]
    return table[np.diff(table, axis=0, prepend=-1).any(axis=1)]
