"""What the dispatcher did: `ascmm.stats`."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ascmm.lookup.catalogue import Choice

SOURCES = ("exact", "nearest", "default")


@dataclass(frozen=True)
class Stats:
    """The calls that ran our kernels, by the source of their config, and those that torch ran, by reason."""

    exact: int
    nearest: int
    default: int
    fallbacks: dict[str, int]
    last: Choice | None  # the last that one of our kernels ran with


# A lock would be a fifth of what a fallback adds to torch's call. CPython does not switch threads within `+=` here.
_counts: defaultdict[str, int] = defaultdict(int)
_last: Choice | None = None


def stats() -> Stats:
    """The counts of this process since it began, or since `reset_stats`."""
    counts = Counter(_counts.copy())
    fallbacks = {reason: calls for reason, calls in counts.most_common() if reason not in SOURCES}
    return Stats(counts["exact"], counts["nearest"], counts["default"], fallbacks, _last)


def reset_stats() -> None:
    global _last
    _counts.clear()
    _last = None


def count_launch(choice: Choice) -> None:
    global _last
    _counts[choice.source] += 1
    _last = choice


def count_fallback(reason: str, calls: int = 1) -> None:
    _counts[reason] += calls
