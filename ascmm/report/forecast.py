"""What a table could save of a user's own profile, which needs no NPU: the profile holds the vendor's times."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ascmm.hardware import Target
from ascmm.lookup.table import HOST_US
from ascmm.records import AnyProblem, as_matmul
from ascmm.report.serving import ESTIMATE
from ascmm.report.steps import Row, Step

# Both are from the published timings of benchmarks/fidelity.py.
SIMULATOR_ERROR = 0.31  # as a share of the measured time. Nine timings in ten are within it
IN_A_MODEL_US = 3.7  # what a kernel takes longer in a model's profile than alone


class Forecast(NamedTuple):
    """Times over the whole profile."""

    total_us: float  # of all its kernels
    matmuls_us: float  # of the matmuls that could be read
    most_saved_us: float  # if each of those ran at its roofline
    low_saved_us: float  # what we expect to save is between these two
    high_saved_us: float
    below_roofline: int  # how many were profiled as faster than their roofline


def forecasts_of(steps: Iterable[Step], target: Target) -> dict[str, Forecast]:
    profiles: dict[str, dict[AnyProblem, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for step in steps:
        for row in step.rows:
            if row.shape.origin.profiled_us:
                profiles[step.model][row.shape.problem].append(row)
    forecasts = {}
    for model, problems in profiles.items():
        total_us, *parts = zip(*(_forecast(rows, target) for rows in problems.values()), strict=True)
        forecasts[model] = Forecast(max(total_us), *map(sum, parts))
    return forecasts


def _forecast(rows: list[Row], target: Target) -> Forecast:
    """For one problem. Each of its rows holds the times of all."""
    origin, calls = rows[0].shape.origin, sum(row.shape.count for row in rows)
    sum_us, floor_us = origin.profiled_sum_us or 0, rows[0].roofline_us
    is_below = (origin.profiled_us or 0) < floor_us
    most_us = max(sum_us - calls * floor_us, 0)
    low_us, high_us = (min(sum(ends), most_us) for ends in zip(*(saved_us(row, target) for row in rows), strict=True))
    return Forecast(origin.profile_total_us or sum_us, sum_us, most_us, low_us, high_us, is_below)


def saved_us(row: Row, target: Target) -> tuple[float, float]:
    """The least and the most that we expect to save on all calls of a row.

    The high end takes our time at its word. The low end takes the simulator to be far too fast, and pays for the
    host's work as if no call were in a graph. For experts it is nothing, since a profile does not show their routing.
    """
    winner, service, profiled_us = row.winner, row.service, row.shape.origin.profiled_us
    if not winner or not profiled_us or not (service.is_served or service.not_served == ESTIMATE):
        return 0, 0
    high_us = max(profiled_us - max(winner.latency_us, row.roofline_us), 0)
    simulated_low_us = profiled_us - winner.latency_us / (1 - SIMULATOR_ERROR) - IN_A_MODEL_US
    low_us = (simulated_low_us if target.simulated else min(service.saved_us, high_us)) - HOST_US
    low_us = 0 if as_matmul(winner.problem).groups > 1 else min(max(low_us, 0), high_us)
    return row.shape.count * low_us, row.shape.count * high_us
