"""What a table could save of a user's own profile, which needs no NPU: the profile holds the vendor's times."""

from collections import defaultdict
from typing import NamedTuple

from ascmm.hardware import Target
from ascmm.lookup.table import HOST_US
from ascmm.problems import AnyProblem, as_matmul
from ascmm.report.results import Row, Section
from ascmm.report.serving import ESTIMATE, detour_of
from ascmm.report.words import duration, percent

# Both are from the published timings of benchmarks/fidelity.py.
SIMULATOR_ERROR = 0.31  # as a share of the measured time. Nine timings in ten are within it
IN_A_MODEL_US = 3.7  # how much longer a kernel takes inside a model than alone


class Forecast(NamedTuple):
    """Times over the whole profile."""

    total_us: float  # of all its kernels
    matmuls_us: float
    unread_us: float  # the part of that in fused kernels, and in rows that could not be read
    most_saved_us: float  # if each of the other matmuls ran at its roofline
    low_saved_us: float  # what we expect to save is between these two
    high_saved_us: float
    below_roofline: int  # how many were profiled as faster than their roofline


def forecasts_of(section: Section) -> dict[str, Forecast]:
    """For each model that is a profile. Where operators share a problem, each of their rows has the times of all."""
    profiles: dict[str, dict[AnyProblem, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for step in section.steps:
        for row in filter(lambda row: row.profiled_us, step.rows):
            profiles[step.model][row.shape.problem].append(row)
    return {model: _forecast(list(rows.values()), section) for model, rows in profiles.items()}


def _forecast(by_problem: list[list[Row]], section: Section) -> Forecast:
    read_us = most_us = low_us = high_us = 0.0
    below_roofline = 0
    for alike in by_problem:
        origin, roofline_us = alike[0].shape.origin, alike[0].roofline_us
        sum_us, calls = origin.profiled_sum_us or 0, sum(row.shape.count for row in alike)
        room_us = max(sum_us - calls * roofline_us, 0)
        lows_us, highs_us = zip(*(saved_us(row, section.target) for row in alike), strict=True)
        read_us += sum_us
        most_us += room_us
        low_us += min(sum(lows_us), room_us)
        high_us += min(sum(highs_us), room_us)
        below_roofline += (origin.profiled_us or 0) < roofline_us
    origin = by_problem[0][0].shape.origin
    unread = (each.shape.origin for each in section.unread if each.shape.origin.source == origin.source)
    unread_us, total_us = sum(each.profiled_sum_us or 0 for each in unread), origin.profile_total_us or read_us
    return Forecast(total_us, read_us + unread_us, unread_us, most_us, low_us, high_us, below_roofline)


def saved_us(row: Row, target: Target) -> tuple[float, float]:
    """The least and the most that we expect to save on all calls of a row.

    The high end takes our time at its word. The low end takes the simulator to be far too fast, and pays for the
    host's work as if no call were in a graph. For experts it is nothing, since a profile does not show their routing.
    """
    winner, service, profiled_us = row.winner, row.service, row.profiled_us
    is_estimate = service.not_served == ESTIMATE and target.cache == "cold"
    if not winner or not profiled_us or not (service.is_served or is_estimate):
        return 0, 0
    if detour := detour_of(row.shape):
        profiled_us -= detour.time_us(target.soc)
    high_us = max(profiled_us - max(winner.latency_us, row.roofline_us), 0)
    simulated_low_us = profiled_us - winner.latency_us / (1 - SIMULATOR_ERROR) - IN_A_MODEL_US
    low_us = (simulated_low_us if target.simulated else min(service.saved_us, high_us)) - HOST_US
    low_us = 0 if as_matmul(winner.problem).groups > 1 else min(max(low_us, 0), high_us)
    return row.shape.count * low_us, row.shape.count * high_us


def outlook(forecast: Forecast, target: Target) -> list[str]:
    """The answer for a profile, and then what it rests on."""

    def part(time_us: float) -> str:
        return percent(time_us / forecast.total_us, 1)

    low, high, most = forecast.low_saved_us, forecast.high_saved_us, forecast.most_saved_us
    saving = f"{part(low)} to {part(high)} ({duration(low)} to {duration(high)})" if high else "none"
    lines = [
        f"{'Estimated' if target.simulated else 'Expected'} saving: {saving} of this profile's kernel time.",
        f"Matmuls take {part(forecast.matmuls_us)} of its {duration(forecast.total_us)}.",
        f"No kernel could save more than {part(most)} ({duration(most)}).",
    ]
    if forecast.unread_us:
        lines.append(
            f"{part(forecast.unread_us)} of the profile is matmuls that are fused or could not be read. "
            "They add nothing to these savings."
        )
    if forecast.below_roofline:
        lines.append(
            f"{forecast.below_roofline:,} of its matmuls beat the roofline and add nothing to these savings: "
            "their experts had few rows, their weights were in L2, or the chip is another."
        )
    if target.cache != "cold":
        lines.append("Times with a warm L2 give no estimate, since a server's weights are not in L2.")
    return [*lines, f"This holds only if the profile is from an {target.soc}; name its chip with --soc."]
