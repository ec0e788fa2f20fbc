"""How a grouped matmul's rows fall to its experts when it is timed, and when it is checked."""

from bisect import bisect
from functools import lru_cache
from itertools import accumulate
from random import Random

Counts = tuple[int, ...]  # the rows of each expert

MOST_GROUPS = 1024
SKEW = 0.5  # the r-th most popular expert has a popularity of r ** -SKEW
DRAWS_PER_EXPERT = 16  # chance matters only among few rows, so the rest are shared out in proportion


@lru_cache(maxsize=256)
def skewed_counts(m: int, groups: int) -> Counts:
    """The routing that is timed. Of 128 experts, the busiest gets 6 times the mean, and the idlest half of it."""
    generator = Random(0)
    ranks = sorted(range(1, groups + 1), key=lambda _: generator.random())
    totals = list(accumulate(rank**-SKEW for rank in ranks))
    drawn = min(m, DRAWS_PER_EXPERT * groups)
    counts = _differences([round((m - drawn) * total / totals[-1]) for total in totals])
    for _ in range(drawn):
        counts[bisect(totals, generator.random() * totals[-1], hi=groups - 1)] += 1
    return tuple(counts)


def even_counts(m: int, groups: int) -> Counts:
    return tuple(_differences([m * (index + 1) // groups for index in range(groups)]))


def edge_counts(m: int, groups: int) -> list[Counts]:
    """The other routings that a winner must get right: three experts among empty ones, and all rows in the last."""
    sparse = [0] * groups
    for quarter, rows in enumerate((m // 3, min(1, m - m // 3), max(0, m - m // 3 - 1)), 1):
        sparse[(groups - 1) * quarter // 4] += rows
    return [tuple(sparse), (*[0] * (groups - 1), m)]


def busy_experts(m: int, groups: int) -> int:
    """Those that get rows in the routing that is timed."""
    return sum(map(bool, skewed_counts(m, groups))) if m > 0 and 1 < groups <= MOST_GROUPS else 1


def _differences(totals: list[int]) -> list[int]:
    return [total - before for before, total in zip([0, *totals], totals, strict=False)]
