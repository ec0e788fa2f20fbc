"""Winners, and why they won, for the terminal."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from ascmm.records import Listing, Shape, Winner
from ascmm.report import words
from ascmm.report.explaining import Contender, Explanation
from ascmm.report.results import Row, Section, Step, section_of, where_unread
from ascmm.report.words import duration, percent, printable, ratio

_PIPE_COLUMNS = 1000  # in a file or a pipe nothing wraps, so that a shape is one line for grep
_SPARE_COLUMNS = ("roof-\nline", "count", "count x\ntime")  # left out, in this order, where a terminal is narrow


def winners_table(winners: Iterable[Winner], shapes: Iterable[Shape] = ()) -> RenderableType:
    """As a run ends. `shapes` gives the winners their names, counts and models."""
    winners, listings = list(winners), list(map(Listing, shapes))
    targets = dict.fromkeys(winner.target for winner in winners)
    sections = [section_of(each, [w for w in winners if w.target == each], listings) for each in targets]
    return report_table(sections, list_skipped=False)


def report_table(sections: Sequence[Section], *, list_skipped: bool = True) -> RenderableType:
    """For each target, a table a model, and below it the gain at each M."""
    parts: list[RenderableType] = []
    for section in sections:
        parts += [Text(), Text(str(section.target), "bold"), Text(words.source_of_times(section.target))]
        for model, alike in groupby(section.steps, attrgetter("model")):
            steps = list(alike)
            if rows := [_cells(section, step, row) for step in steps for row in step.rows if row.winner]:
                grid = _grid(rows, texts=("name", "MxNxK", "type", "winner", "state"))
                parts += [Text(), Text(printable(model), "bold"), grid]
                parts += [Text(_gain(section, step)) for step in steps if step.m]
        notes = [*_notes(section), *(_skipped(section) if list_skipped else ())]
        parts += _lines([""] * bool(notes) + notes)
    return Group(*parts[1:])


def explanation_table(why: Explanation) -> RenderableType:
    lines = [str(why.target), words.source_of_times(why.target), "", why.summary]
    if why.winner:
        lines += [f"Winner: {why.winner.config}"]
    if pipe := why.bounding_pipe:
        shares = sorted(why.pipe_shares.items(), key=lambda item: -item[1])
        busy = ", ".join(f"{name} {percent(share)}" for name, share in shares if share)
        lines += [f"Bound by {pipe}, which {words.PIPES.get(pipe, 'is busiest')}." + (busy and f" Busy: {busy}.")]
        lines += [words.MOSTLY_IDLE] * (why.pipe_shares.get(pipe, 1) < 0.5)
    rows = [_timing_cells(why, role, timing) for role, timing in why.timings]
    table = [Text(), _grid(rows, texts=("", "differs in"))] if rows else []
    failures = [f"{len(failed)} {status}, such as {failed[-1]}: {reason}" for status, reason, failed in why.failures]
    heading = Text(printable(str(why.problem)), "bold")
    return Group(heading, *_lines(lines), *table, *_lines([""] * bool(failures) + failures))


def show(table: RenderableType) -> None:
    """Print to stdout."""
    Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS).print(table)


def _cells(section: Section, step: Step, row: Row) -> dict[str, str]:
    result = section.results[row.shape.problem]
    winner = result.winner
    return {
        "name": printable(row.shape.name),
        "MxNxK": words.sizes(winner.problem) if step.m else "",
        "type": words.form(winner.problem) if step.m else str(winner.problem),
        "winner": words.brief(winner.config) + " ~" * winner.tied,
        "state": ", ".join(["stale"] * result.stale + ["slower"] * bool(result.slower_us)),
        "count": f"{row.shape.count:,}",
        "time\n(us)": f"{winner.latency_us:.1f}",
        "count x\ntime": f"{row.total_us:.1f}",
        "of\nstep": percent(row.total_us and row.total_us / step.total_us),
        "vs\nvendor": ratio(winner.vendor_us and winner.vendor_us / winner.latency_us),
        "vs\nrule": ratio(winner.baseline_us and winner.baseline_us / winner.latency_us),
        "roof-\nline": percent(result.roofline_share),
    }


def _timing_cells(why: Explanation, role: str, timing: Contender) -> dict[str, str]:
    knobs = why.differences(timing).items()
    return {
        "": role,
        "time\n(us)": f"{timing.latency_us:.2f}",
        "margin": "" if timing is why.winner else f"{why.margin(timing):+.1%}",
        "spread\n(us)": "" if timing.spread_us is None else f"{timing.spread_us:.2f}",
        "samples": str(timing.samples or ""),
        "differs in": printable(" ".join(value if name == "family" else f"{name}={value}" for name, value in knobs)),
    }


def _lines(lines: Iterable[str]) -> list[Text]:
    return [Text(printable(line)) for line in lines]


def _grid(rows: Sequence[dict[str, str]], *, texts: Sequence[str]) -> RenderableType:
    """Without the columns that are empty. Those that are not `texts` are figures."""
    columns = {heading: [row[heading] for row in rows] for heading in rows[0]}
    return _Grid({heading: cells for heading, cells in columns.items() if any(cells)}, columns.keys() - set(texts))


@dataclass(frozen=True)
class _Grid:
    """Columns by heading. Rich takes seconds to lay out thousands of rows, so it does only what must wrap."""

    columns: dict[str, list[str]]
    figures: set[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        padded = {heading: self._padded(heading) for heading in self.columns}
        for spare in _SPARE_COLUMNS:
            if sum(cell_len(cells[0]) + 2 for cells in padded.values()) - 2 > options.max_width:
                padded.pop(spare, None)
        top, bottom, *lines = ("  ".join(cells).rstrip() for cells in zip(*padded.values(), strict=True))
        if max(map(cell_len, [bottom, *lines])) > options.max_width:
            yield self._wrapping(list(padded))
        else:
            yield Segment(f"{top}\n{bottom}\n", Style(bold=True))
            yield Segment("\n".join(["─" * len(bottom), *lines, ""]))

    def _padded(self, heading: str) -> list[str]:
        top, _, bottom = heading.rpartition("\n")
        cells = [top, bottom, *self.columns[heading]]
        width = max(map(cell_len, cells))
        return [cell.rjust(width) if heading in self.figures else set_cell_size(cell, width) for cell in cells]

    def _wrapping(self, headings: list[str]) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for heading in headings:
            if heading in self.figures:
                table.add_column(heading, justify="right", no_wrap=True)
            else:
                table.add_column(heading, overflow="fold", no_wrap=heading == "MxNxK")
        for row in zip(*(self.columns[heading] for heading in headings), strict=True):
            table.add_row(*map(Text, row))  # Text is never read as markup
        return table


def _gain(section: Section, step: Step) -> str:
    gain = step.gain(section.target)
    if not gain.tuned_us:
        return f"M = {step.m:,}: nothing is tuned."
    line = f"M = {step.m:,}: {duration(gain.tuned_us)} a step{' (simulated)' * section.target.simulated}"
    if gain.baseline_us:
        line += f", {ratio(gain.speed_up)} the speed of {gain.baseline} ({duration(gain.baseline_us)})"
    share = f"at least {percent(gain.uncovered)}" if gain.uncovered >= 0.01 else "some"
    return line + (f"; {share} of the step is not covered." if gain.uncovered else ".")


def _notes(section: Section) -> Iterator[str]:
    results = section.results.values()
    if any(result.winner.tied for result in results):
        yield "~ tied with its closest rival, which `ascmm explain M N K` names"
    if stale := sum(result.stale for result in results):
        yield f"{stale:,} stale: the toolchain or the kernel has changed since; tune again."
    if slower := sum(bool(result.slower_us) for result in results):
        yield f"{slower:,} slower than shown, as `ascmm check` found; tune again."


def _skipped(section: Section) -> Iterator[str]:
    for step in section.steps:
        for shape, _, reason in (row for row in step.rows if row.skipped):
            yield f"Not tuned: {' '.join(filter(None, [shape.name, str(shape.problem)]))} ({step.model}): {reason}"
    for each in section.unread:
        yield f"Not read: {where_unread(each.shape)}: {each.skipped}"
