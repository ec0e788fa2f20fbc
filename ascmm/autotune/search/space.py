"""The legal configs of one shape, checked and estimated a whole column at a time."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property, reduce

import numpy as np

from ascmm.autotune.settings import MOST_COMBINATIONS, Settings
from ascmm.hardware import Target
from ascmm.problems import AnyProblem, as_matmul
from ascmm.records import Config
from ascmm.search_spaces import Family, IllegalConfig, Schedule, estimate_us, family, guarded, why_unsupported

HOPELESS = 4.0  # times the best estimate; such configs are also the costliest to try
FEWEST_KEPT = 256
ROWS_AT_ONCE = 8192  # the cost model makes hundreds of temporary columns, which should stay in the CPU's cache


@dataclass(frozen=True)
class Candidates:
    """One row per legal config: its knobs and, if there is a cost model, its estimated time and its `Schedule`."""

    knobs: np.ndarray
    prior_us: np.ndarray | None = None
    schedules: np.ndarray | None = None  # these mean the same in all families, so one's trials tell of the others

    def __len__(self) -> int:
        return len(self.knobs)


class Space:
    """Numbers the configs that a search may try: those of the families' grids, and those of `extra`.

    Unless the search is exhaustive, it leaves out what the cost model puts hopelessly far behind. Many shapes need no
    search, so nothing is worked out before it is asked for.
    """

    def __init__(self, problem: AnyProblem, target: Target, settings: Settings, extra: Sequence[Config] = ()) -> None:
        self._problem, self._target, self._settings, self._extra = problem, target, settings, extra
        self._kinds = [kind for kind in map(family, settings.families) if kind.knobs and kind.computes(problem)]
        self._rejections: Counter[str] = Counter()  # how many combinations each rule refused

    def __len__(self) -> int:
        return sum(map(len, self._tables))

    def config(self, row: int) -> Config:
        index = next(index for index, kind in enumerate(self._kinds) if row in self.rows_of(kind.name))
        return _config(self._kinds[index], self._tables[index][row - self.rows_of(self._kinds[index].name).start])

    def row(self, config: Config) -> int:
        index = [kind.name for kind in self._kinds].index(config.family)
        matches = (self._tables[index] == _knob_row(self._kinds[index], config)).all(axis=1)
        return self.rows_of(config.family)[np.flatnonzero(matches)[0]]

    def rows_of(self, name: str) -> range:
        """The rows of one family."""
        start = 0
        for kind, table in zip(self._kinds, self._tables, strict=True):
            if kind.name == name:
                return range(start, start + len(table))
            start += len(table)
        return range(0)

    def why_empty(self) -> str | None:
        if any(map(len, self._grids)):
            return None
        return "no legal config: " + "; ".join(f"{why} ({count:,})" for why, count in self._rejections.most_common())

    def first_pick(self) -> list[Config]:
        """The config that the cost model likes best, if there is one."""
        picks = [
            (np.nanmin(times_us), _config(kind, grid[np.nanargmin(times_us)]))
            for kind, grid, times_us in zip(self._kinds, self._grids, self._grids_us, strict=True)
            if not np.isnan(times_us).all()
        ]
        return [config for _, config in sorted(picks, key=lambda pick: pick[0])[:1]]

    def candidates(self) -> Candidates:
        """One column per family, per knob name and per figure of a `Schedule`. What a family lacks is -1."""
        names = list(dict.fromkeys(name for kind in self._kinds for name in (kind.name, *kind.knobs)))
        figures = [each.name for each in fields(Schedule) if each.type is not str]
        knobs, schedules = np.full((len(self), len(names)), -1), np.full((len(self), len(figures)), -1.0)
        for kind, table in zip(self._kinds, self._tables, strict=True):
            rows = slice((own := self.rows_of(kind.name)).start, own.stop)
            knobs[rows, names.index(kind.name)] = 1
            knobs[rows, [names.index(name) for name in kind.knobs]] = table
            if plan := self._schedule(kind, table):
                for column, name in enumerate(figures):
                    schedules[rows, column] = getattr(plan, name)
        prior_us = np.concatenate(list(map(self._estimates_us, self._kinds, self._tables)))
        if np.isnan(prior_us).all():
            return Candidates(knobs)
        # A family with no cost model starts level with the best of the others.
        return Candidates(knobs, np.nan_to_num(prior_us, nan=np.nanmin(prior_us)), schedules)

    @cached_property
    def _grids(self) -> list[np.ndarray]:
        """For each family, a row of knobs for each legal combination of its values."""
        grids = [np.empty((0, len(kind.knobs)), np.int64) for kind in self._kinds]
        for index, kind in enumerate(self._kinds):
            try:
                with guarded(kind):
                    grids[index] = self._apply_rules(kind)
            except IllegalConfig as error:
                self._rejections[str(error)] += 1
        return grids

    @cached_property
    def _grids_us(self) -> list[np.ndarray]:
        return list(map(self._estimates_us, self._kinds, self._grids))

    @cached_property
    def _tables(self) -> list[np.ndarray]:
        """The rows that are numbered."""
        known_us = np.sort(np.concatenate([[], *(part[~np.isnan(part)] for part in self._grids_us)]))
        keeps_all = self._settings.sampler == "exhaustive" or len(known_us) <= FEWEST_KEPT
        limit_us = math.inf if keeps_all else max(known_us[0] * HOPELESS, known_us[FEWEST_KEPT])
        tables = []
        for kind, grid, times_us in zip(self._kinds, self._grids, self._grids_us, strict=True):
            extra = (_knob_row(kind, each) for each in self._extra if each.family == kind.name)
            tables.append(_distinct(np.vstack([grid[~(times_us > limit_us)], *extra])))
        return tables

    def _apply_rules(self, kind: Family) -> np.ndarray:
        problem, target = self._problem, self._target
        if reason := why_unsupported(kind, problem, target):
            raise IllegalConfig(reason)
        values = {**kind.space(problem, target)}
        if self._settings.deterministic:
            values |= {name: [value] for name, value in kind.order_knobs(problem).items()}
        values |= self._settings.knob_values.get(kind.name, {})
        if math.prod(map(len, values.values())) > MOST_COMBINATIONS:
            raise IllegalConfig(f"{kind.name} is over the limit of {MOST_COMBINATIONS:,} combinations")
        # With an axis for each knob, a rule costs only the combinations of the knobs that it reads.
        axes: Sequence[np.ndarray] = np.meshgrid(*values.values(), indexing="ij", sparse=True)
        if kind.sources:  # a plugin is promised whole columns
            axes = [axis.flatten() for axis in np.broadcast_arrays(*axes)]
        everything = np.ones(np.broadcast_shapes((1,), *(axis.shape for axis in axes)), bool)
        with np.errstate(divide="ignore"):  # a rule may divide by a value that an earlier one refused
            knobs = kind.complete(problem, target, dict(zip(values, axes, strict=True)))
            rules = list(kind.rules(problem, target, knobs))
        if self._settings.deterministic:
            rules.append((kind.is_deterministic(problem, knobs), "its summation order varies"))
        # The rules that read few knobs go first, while the table is small.
        all_hold = reduce(np.logical_and, sorted((holds for holds, _ in rules), key=np.size), True)
        if (legal := np.broadcast_to(all_hold, everything.shape)).any():
            rows = np.nonzero(legal)
            return np.array([_at(np.broadcast_to(knobs[name], legal.shape), rows) for name in kind.knobs], int).T
        for holds, reason in rules:
            self._rejections += {reason: np.count_nonzero(everything & np.logical_not(holds))}
            everything = np.logical_and(everything, holds)
        return np.empty((0, len(kind.knobs)), int)

    def _schedule(self, kind: Family, table: np.ndarray) -> Schedule | None:
        if kind.schedule and len(table):
            with suppress(IllegalConfig), guarded(kind):
                return kind.schedule(self._problem, self._target, dict(zip(kind.knobs, table.T, strict=True)))
        return None

    def _estimates_us(self, kind: Family, table: np.ndarray) -> np.ndarray:
        """NaN for a family that has no schedule."""
        times_us = np.full(len(table), np.nan)
        for rows in (slice(start, start + ROWS_AT_ONCE) for start in range(0, len(table), ROWS_AT_ONCE)):
            if plan := self._schedule(kind, table[rows]):
                with suppress(IllegalConfig), guarded(kind):
                    times_us[rows] = estimate_us(as_matmul(self._problem), self._target, plan, self._settings.profile)
        return times_us


def _at(values: np.ndarray, rows: tuple[np.ndarray, ...]) -> np.ndarray:
    """`values[rows]`, but quicker, since most knobs vary along a single axis."""
    index = tuple(at if stride else 0 for at, stride in zip(rows, values.strides, strict=True))
    return np.broadcast_to(values[index], len(rows[0]))


def _config(kind: Family, knob_row: np.ndarray) -> Config:
    return kind.config(dict(zip(kind.knobs, knob_row, strict=True)))


def _knob_row(kind: Family, config: Config) -> list[int]:
    return [config.get(name, 0) for name in kind.knobs]


def _distinct(table: np.ndarray) -> np.ndarray:
    table = table[np.lexsort(table.T)]
    return np.asfortranarray(table[np.diff(table, axis=0, prepend=-1).any(axis=1)])  # it is read by column
