"""The order in which a run takes its shapes, and how it shares trials among those of a layer, which differ only in M.

By default a few of them get a whole search. The others start from their neighbours' winners, and search only if those
do badly.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ascmm.arithmetic import round_up
from ascmm.autotune.outcome import Case
from ascmm.autotune.settings import Settings
from ascmm.hardware import FRACTAL_ROWS, Target
from ascmm.operations import operation_of, roofline_us
from ascmm.problems import AnyProblem, Problem
from ascmm.records import Config, Winner

# A shape joins the first stage in which it is so many times larger or smaller than all that went before it.
STAGE_RATIOS = (16, 4, 2, 1.2)
MOST_SEARCHED_ROWS = 1024  # of one product. Past this the cube bounds the time, and the same tiles keep winning
# How much slower than expected a shape may be before it searches: in the heaviest layer, and at most.
LEAST_SLACK, MOST_SLACK = 0.02, 0.05
LED_TRIALS = 3  # on average, of a shape that starts from its neighbours' winners
FIRST_WAVE, LARGEST_WAVE = 8, 256


class Lead(NamedTuple):
    """What the tuned shapes of a layer tell another."""

    neighbours: list[Winner]
    enough_us: float | None  # a time that leaves too little to gain. None asks for a whole search
    has_twin: bool  # one that needs the same tiles, so that the cost model has nothing new to suggest


class Plan:
    def __init__(self, cases: list[Case], listed: Iterable[Case], stored: Iterable[Winner], settings: Settings) -> None:
        """`cases` are those of the `listed` ones that need trials, the most urgent first."""
        self._settings = settings
        keys, layers = {case.key for case in cases}, {_layer(*case.key) for case in cases if settings.may_stop_early}
        self._winners: dict[Hashable, dict[int, Winner]] = defaultdict(dict)  # by layer, then by size
        for winner in stored:
            is_wanted = (key := (winner.problem, winner.target)) not in keys and layers and _layer(*key) in layers
            if is_wanted and settings.is_current(winner) and settings.is_final(winner):
                self.add(winner)
        self._weights_us = {  # that of a layer's smallest shape comes last, and stays
            _layer(*case.key): case.shape.count * roofline_us(case.timed_problem, case.target)
            for case in sorted(listed if layers else [], key=lambda case: -_size(case.timed_problem))
        }
        self._stages = self._stages_of(cases) if layers else dict.fromkeys(cases, 0)

    def add(self, winner: Winner) -> None:
        self._winners[_layer(winner.problem, winner.target)][_size(winner.timed_problem)] = winner

    def trials(self) -> dict[Case, int]:
        """About how many each case will have at the end."""
        most = self._settings.trials
        return {case: most if self._is_searched(case) else min(most, LED_TRIALS) for case in self._stages}

    def waves(self) -> Iterator[Mapping[Case, Lead | None]]:
        """Cases that run side by side. Each learns only from earlier waves, which makes runs repeatable."""
        for stage in sorted(set(self._stages.values())):
            cases = [case for case, its_stage in self._stages.items() if its_stage == stage]
            size = LARGEST_WAVE if stage else FIRST_WAVE
            while cases:
                yield {case: self._lead(case) if stage else None for case in cases[:size]}
                cases, size = cases[size:], min(2 * size, LARGEST_WAVE)
        # On a device, a search can miss what a later one finds. A shape that is now behind gets a second look, and what
        # that finds may put the next one behind.
        measured = [case for case in self._stages if self._settings.may_stop_early and not case.target.simulated]
        offered: dict[Case, set[Config]] = defaultdict(set)
        while wave := {case: lead for case in measured if (lead := self._second_lead(case, offered[case]))}:
            yield wave

    def _stages_of(self, cases: Sequence[Case]) -> dict[Case, int]:
        """First the cases that are far apart, then those between them. The last are those that can have a twin."""
        covered = {layer: [_scale(each.timed_problem) for each in won.values()] for layer, won in self._winners.items()}
        stages = {case: len(STAGE_RATIOS) + bool(_size(case.timed_problem) % FRACTAL_ROWS) for case in cases}
        for stage, ratio in enumerate(STAGE_RATIOS):
            for case in sorted(cases, key=lambda case: _size(case.timed_problem)):
                scales, own = covered.setdefault(_layer(*case.key), []), _scale(case.timed_problem)
                if all(max(own / other, other / own) >= ratio for other in scales):
                    stages[case] = stage
                    scales.append(own)
        return stages

    def _is_searched(self, case: Case) -> bool:
        """Whether it gets a whole search. On a device the cost model is less sure, so one search finds less."""
        return self._stages[case] < (1 if case.target.simulated else 3)

    def _lead(self, case: Case) -> Lead | None:
        twin, around = self._neighbours(case)
        if not (neighbours := twin or around):
            return None
        has_twin = bool(twin) or _scale(neighbours[0].timed_problem) == _scale(case.timed_problem)
        return Lead(neighbours, None if self._is_searched(case) else self._enough_us(case, neighbours), has_twin)

    def _second_lead(self, case: Case, offered: set[Config]) -> Lead | None:
        """Twins can be behind together, so here the other neighbours count too. Each faster one is offered once."""
        winner, (twin, around) = self._winners[_layer(*case.key)].get(_size(case.timed_problem)), self._neighbours(case)
        faster = {each.config for each in twin + around if winner and each.latency_us < winner.latency_us}
        if not winner or faster <= offered:
            return None
        enough_us = min(self._enough_us(case, neighbours) for neighbours in (twin, around) if neighbours)
        if winner.latency_us <= enough_us:
            return None
        offered |= faster
        # It could be padded to a larger neighbour's size, or cut into pieces of a smaller one's. So that much is left.
        rows = _rows(case.timed_problem)
        reachable_us = (each.latency_us * max(1, rows / _rows(each.timed_problem)) for each in around)
        is_far_behind = any(winner.latency_us > each * (1 + MOST_SLACK) for each in reachable_us)
        return Lead(twin + around, None if is_far_behind else enough_us, bool(twin))

    def _neighbours(self, case: Case) -> tuple[list[Winner], list[Winner]]:
        """The fastest of its twins; and of the layer's other winners, the nearest below it and the nearest above."""
        rows, own_size = _rows(case.timed_problem), _size(case.timed_problem)
        others = [each for size, each in sorted(self._winners[_layer(*case.key)].items()) if size != own_size]
        twins = [each for each in others if _rows(each.timed_problem) == rows]
        below = [each for each in others if _rows(each.timed_problem) < rows]
        above = others[len(below) + len(twins) :]
        return sorted(twins, key=lambda each: each.latency_us)[:1], below[-1:] + above[:1]

    def _enough_us(self, case: Case, neighbours: list[Winner]) -> float:
        """A shape's time is expected on the line between its neighbours'. Past the last, it follows the roofline."""
        problem, rows = case.timed_problem, [_rows(each.timed_problem) for each in neighbours]
        expected_us = float(np.interp(_rows(problem), rows, [each.latency_us for each in neighbours]))
        if not rows[0] <= _rows(problem) <= rows[-1]:
            expected_us *= roofline_us(problem, case.target) / roofline_us(neighbours[0].timed_problem, case.target)
        lightness = max(self._weights_us.values()) / max(self._weights_us[_layer(*case.key)], 1e-9)
        return expected_us * (1 + min(MOST_SLACK, LEAST_SLACK * lightness**0.5))


def _layer(problem: AnyProblem, target: Target) -> Hashable:
    return operation_of(problem).layer(problem)[0], target


def _size(problem: AnyProblem) -> int:
    return problem.live_rows if isinstance(problem, Problem) else operation_of(problem).layer(problem)[1]


def _rows(problem: AnyProblem) -> int:
    return round_up(_size(problem), FRACTAL_ROWS)


def _scale(problem: AnyProblem) -> int:
    """The size, within the range in which it changes the best tiling."""
    return min(max(_size(problem), FRACTAL_ROWS), MOST_SEARCHED_ROWS * getattr(problem, "groups", 1))
