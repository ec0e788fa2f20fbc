"""What the dispatcher did: `ascmm.stats`."""

import threading
from collections import Counter
from dataclasses import dataclass

from ascmm.dispatch.catalogue import Choice

SOURCES = ("exact", "nearest", "default")


@dataclass(frozen=True)
class Stats:
    """The calls that ran our kernels, by the source of their config, and those that torch ran, by reason."""

    exact: int
    nearest: int
    default: int
    fallbacks: dict[str, int]
    last: Choice | None  # the last that one of our kernels ran with


_lock = threading.Lock()
_counts: Counter[str] = Counter()
_last: Choice | None = None


def stats() -> Stats:
    """The counts of this process since it began, or since `reset_stats`."""
    with _lock:
        fallbacks = {reason: calls for reason, calls in _counts.most_common() if reason not in SOURCES}
        return Stats(_counts["exact"], _counts["nearest"], _counts["default"], fallbacks, _last)


def reset_stats() -> None:
    global _last
    with _lock:
        _counts.clear()
        _last = None


def count_launch(choice: Choice) -> None:
    global _last
    with _lock:
        _counts[choice.source] += 1
        _last = choice


def count_fallback(reason: str, calls: int = 1) -> None:
    with _lock:
        _counts[reason] += calls
