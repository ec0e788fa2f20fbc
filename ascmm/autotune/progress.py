"""How long a run will take: a guess before it starts, and its own pace once it has."""

import logging
import math
import time
from collections.abc import Callable, Mapping

from ascmm.autotune.outcome import Case, Estimate, Untuned
from ascmm.operations import roofline_us
from ascmm.problems import Problem
from ascmm.records import Winner

log = logging.getLogger(__name__)

LARGE_SHAPE_US = 1000  # a trial of a shape with this roofline time costs the host twice what a small one does
EXPERT_S = 0.005  # more, for each expert that has rows: the simulator shares no steps between experts of unlike heights

Progress = Callable[[int, int, str], None]  # shapes ended, shapes in this round, a line about the last


def log_progress(ended: int, total: int, line: str) -> None:
    log.info("[%d/%d] %s", ended, total, line)


def estimate(trials: Mapping[Case, int], workers: int) -> Estimate:
    return Estimate(sum(trials.values()), sum(count * _trial_s(case) / workers for case, count in trials.items()))


def in_words(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{math.ceil(seconds)} s"


class Countdown:
    """Reports each shape as it ends, with the time left. The first shapes get the most trials, so it counts those."""

    def __init__(self, trials: Mapping[Case, int], deadline: float, progress: Progress) -> None:
        self._left = {case: count * _trial_s(case) for case, count in trials.items()}
        self._deadline, self._progress, self._started = deadline, progress, time.monotonic()
        self._shapes, self._done, self._total = len(trials), 0.0, sum(self._left.values())

    def end(self, case: Case, result: Winner | Untuned) -> None:
        """A shape that gets a second look ends twice."""
        self._done, now = self._done + self._left.pop(case, 0), time.monotonic()
        left_s = min((now - self._started) * (self._total / self._done - 1), self._deadline - now)
        left = f"{in_words(left_s)} left; " if left_s >= 10 else ""
        self._progress(self._shapes - len(self._left), self._shapes, f"{left}{case}: {_in_brief(result)}")


def _trial_s(case: Case) -> float:
    problem, target = case.timed_problem, case.target
    experts = min(problem.groups, problem.live_rows) - 1 if isinstance(problem, Problem) else 0
    return target.traits.trial_s * (1 + roofline_us(problem, target) / LARGE_SHAPE_US) + experts * EXPERT_S


def _in_brief(result: Winner | Untuned) -> str:
    if isinstance(result, Untuned):
        return "no winner"
    kind = "simulated" if result.target.simulated else "measured"
    return f"{result.config.family}, {result.latency_us:.1f} us {kind}"
