"""How the default run shares trials among the shapes of a layer, which differ only in M.

A few of them get a whole search. The others start from their neighbours' winners, and search only if those do badly.
"""

from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ascmm.arithmetic import round_up
from ascmm.autotune.outcome import Case
from ascmm.hardware import FRACTAL_ROWS, Target
from ascmm.operations import operation_of, roofline_us
from ascmm.problems import AnyProblem, Problem
from ascmm.records import Winner

# A shape joins the first stage in which it is so many times larger or smaller than all that went before it.
STAGE_RATIOS = (4, 2, 1.2, 1)
MOST_SEARCHED_ROWS = 1024  # of one product. Past this the cube bounds the time, and the same tiles keep winning
# How much slower than expected a shape may be before it searches: in the heaviest layer, and at most.
LEAST_SLACK, MOST_SLACK = 0.02, 0.05


class Lead(NamedTuple):
    """What the tuned shapes of a layer tell another."""

    neighbours: list[Winner]  # the nearest below it and the nearest above
    enough_us: float | None  # a time that leaves too little to gain. None asks for a whole search


class Layers:
    def __init__(self, cases: Iterable[Case], winners: Iterable[Winner]) -> None:
        """`winners` are those that need no more trials."""
        self._winners: dict[Hashable, list[Winner]] = defaultdict(list)  # by layer, smallest M first
        for winner in winners:
            self.add(winner)
        smallest_last = sorted(cases, key=lambda case: -_size(case.timed_problem))
        self._weights_us = {
            layer_of(*case.key): case.shape.count * roofline_us(case.timed_problem, case.target)
            for case in smallest_last
        }
        self._heaviest_us = max(self._weights_us.values(), default=0)

    def add(self, winner: Winner) -> None:
        insort(
            self._winners[layer_of(winner.problem, winner.target)], winner, key=lambda each: _size(each.timed_problem)
        )

    def stages(self, cases: Sequence[Case]) -> list[list[Case]]:
        """First the cases that get a whole search, then those between them, then the rest. Each keeps their order."""
        covered = {layer: [_scale(each.timed_problem) for each in winners] for layer, winners in self._winners.items()}
        stage_of: dict[Case, int] = {}
        for stage, ratio in enumerate(STAGE_RATIOS):
            for case in sorted((case for case in cases if case not in stage_of), key=lambda c: _size(c.timed_problem)):
                scales, own = covered.setdefault(layer_of(*case.key), []), _scale(case.timed_problem)
                if all(max(own / other, other / own) >= ratio for other in scales):
                    stage_of[case] = stage
                    scales.append(own)
        return [[case for case in cases if stage_of[case] == stage] for stage in range(len(STAGE_RATIOS))]

    def lead(self, case: Case, stage: int) -> Lead | None:
        """A shape's time is expected on the line between its neighbours'. Past the last, it follows the roofline."""
        problem, layer = case.timed_problem, layer_of(*case.key)
        at = bisect(self._winners[layer], _size(problem), key=lambda each: _size(each.timed_problem))
        if not (neighbours := self._winners[layer][max(0, at - 1) : at + 1]):
            return None
        if is_searched(stage, case.target):
            return Lead(neighbours, None)
        sizes = [round_up(_size(each.timed_problem), FRACTAL_ROWS) for each in neighbours]
        times_us = [each.latency_us for each in neighbours]
        expected_us = float(np.interp(round_up(_size(problem), FRACTAL_ROWS), sizes, times_us))
        if len(neighbours) == 1:
            expected_us *= roofline_us(problem, case.target) / roofline_us(neighbours[0].timed_problem, case.target)
        slack = min(MOST_SLACK, LEAST_SLACK * (self._heaviest_us / max(self._weights_us[layer], 1e-9)) ** 0.5)
        return Lead(neighbours, expected_us * (1 + slack))


def is_searched(stage: int, target: Target) -> bool:
    """Whether a stage gets whole searches. On a device the cost model is less sure, so one search finds less."""
    return stage < (1 if target.simulated else 2)


def layer_of(problem: AnyProblem, target: Target) -> Hashable:
    return operation_of(problem).layer(problem)[0], target


def _size(problem: AnyProblem) -> int:
    return problem.live_rows if isinstance(problem, Problem) else operation_of(problem).layer(problem)[1]


def _scale(problem: AnyProblem) -> int:
    """The size, within the range in which it changes the best tiling."""
    return min(max(_size(problem), FRACTAL_ROWS), MOST_SEARCHED_ROWS * getattr(problem, "groups", 1))
