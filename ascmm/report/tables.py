"""Winners as tables for the terminal."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from ascmm.records import Problem, Shape, Winner
from ascmm.report.results import Result, results_of, saving
from ascmm.report.words import brief, duration, form, percent, ratio, sizes, source_of_times

_PIPE_COLUMNS = 1000  # in a file or a pipe nothing wraps, so that a shape is one line for grep


def winners_table(winners: Iterable[Winner], shapes: Iterable[Shape] = ()) -> RenderableType:
    """One table a target, in the order given. `shapes` gives the winners their names and counts."""
    return results_table(results_of(winners, shapes))


def results_table(results: Sequence[Result]) -> RenderableType:
    parts: list[RenderableType] = []
    for target in dict.fromkeys(result.winner.target for result in results):
        own = [result for result in results if result.winner.target == target]
        parts += [Text(), Text(str(target), "bold"), Text(source_of_times(target))]
        parts += [_table(own), *map(Text, _notes(own))]
    return Group(*parts[1:])


def show(table: RenderableType) -> None:
    """Print to stdout."""
    Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS).print(table)


def _table(results: Sequence[Result]) -> RenderableType:
    only_matmuls = all(isinstance(result.winner.problem, Problem) for result in results)
    words: dict[str, Callable[[Result], str]] = {
        "name": lambda result: "".join(c if c.isprintable() else " " for c in result.name),
        "MxNxK" if only_matmuls else "shape": lambda result: sizes(result.winner.problem),
        "type": lambda result: form(result.winner.problem),
        "winner": lambda result: brief(result.winner.config) + " ~" * result.winner.tied,
        "state": lambda result: ", ".join(["stale"] * result.stale + ["slower"] * bool(result.slower_us)),
    }
    figures: dict[str, Callable[[Result], str]] = {
        "time\n(us)": lambda result: f"{result.winner.latency_us:.1f}",
        "vs\nrule": lambda result: ratio(result.over_hand_rule),
        "vs\nvendor": lambda result: ratio(result.over_vendor),
        "roof-\nline": lambda result: percent(result.roofline_share),
    }
    columns = {heading: list(map(cell, results)) for heading, cell in (words | figures).items()}
    return _Grid({heading: cells for heading, cells in columns.items() if any(cells)}, set(figures))


@dataclass(frozen=True)
class _Grid:
    """Columns by heading. Rich takes seconds to lay out thousands of rows, so it does only what must wrap."""

    columns: dict[str, list[str]]
    figures: set[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        padded = [self._padded(heading) for heading in self.columns]
        top, bottom, *lines = map("  ".join, zip(*padded, strict=True))
        if len(bottom) > options.max_width:
            yield self._wrapping()
        else:
            yield Segment(f"{top}\n{bottom}\n", Style(bold=True))
            yield Segment("\n".join(["─" * len(bottom), *lines, ""]))

    def _padded(self, heading: str) -> list[str]:
        top, _, bottom = heading.rpartition("\n")
        cells = [top, bottom, *self.columns[heading]]
        width = max(map(cell_len, cells))
        return [cell.rjust(width) if heading in self.figures else set_cell_size(cell, width) for cell in cells]

    def _wrapping(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for heading in self.columns:
            if heading in self.figures:
                table.add_column(heading, justify="right", no_wrap=True)
            else:
                table.add_column(heading, overflow="fold", no_wrap=heading == "MxNxK")
        for row in zip(*self.columns.values(), strict=True):
            table.add_row(*map(Text, row))  # Text is never read as markup
        return table


def _notes(results: Sequence[Result]) -> Iterable[str]:
    if any(result.winner.tied for result in results):
        yield "~ tied with its closest rival"
    if stale := sum(result.stale for result in results):
        yield f"{stale:,} stale: the toolchain or the kernel has changed since; tune again."
    if slower := sum(bool(result.slower_us) for result in results):
        yield f"{slower:,} slower than shown, as `ascmm check` found; tune again."
    label = "Simulated total" if results[0].winner.target.simulated else "Total"
    for rival, against in (("the hand rule", "baseline_us"), ("the vendor", "vendor_us")):
        if total := saving(results, against):
            before, tuned = duration(total.before_us), duration(total.tuned_us)
            change = f"{total.share:.0%} saved" if total.share >= 0 else f"{-total.share:.0%} lost"
            yield f"{label} by count: {tuned}; {rival} takes {before} ({change})."
