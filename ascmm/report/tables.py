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

from ascmm.report import words
from ascmm.report.explaining import Contender, Explanation
from ascmm.report.results import WITHDRAWN, Section
from ascmm.report.serving import Service
from ascmm.report.steps import Row, Step, where_unread
from ascmm.report.words import duration, percent, printable, ratio

_PIPE_COLUMNS = 1000  # in a file or a pipe nothing wraps, so that a shape is one line for grep
_SPARE_COLUMNS = (
    "roof-\nline",
    "count",
    "count x\ntime",
    "vs\nrule",
)  # left out, in this order, where a terminal is narrow


def report_table(sections: Sequence[Section], *, list_skipped: bool = True) -> RenderableType:
    """For each target, a table a model, and below it the gain at each M or over the whole profile."""
    parts: list[RenderableType] = []
    for section in sections:
        parts += [Text(), Text(str(section.target), "bold")]
        parts += _lines(filter(None, [words.verdict(section), words.source_of_times(section.target)]))
        for model, alike in groupby(section.steps, attrgetter("model")):
            steps = list(alike)
            shown = [(step, row) for step in steps for row in step.rows if row.winner or row.service.is_served]
            rows = [_cells(section, step, row) for step, row in shown]
            if rows or model in section.forecasts:
                parts += [Text(), Text(printable(model), "bold")]
                parts += [_grid(rows, texts=("name", "MxNxK", "type", "winner", "state", "served"))] if rows else []
                parts += _lines(_gains(section, steps))
        notes = [*_notes(section), *(_skipped(section) if list_skipped else ())]
        parts += _lines([""] * bool(notes) + notes)
    return Group(*parts[1:])


def explanation_tables(explanations: Iterable[Explanation]) -> RenderableType:
    return Group(*[part for why in explanations for part in (Text(), _explanation(why))][1:])


def _explanation(why: Explanation) -> RenderableType:
    lines = [str(why.target), words.source_of_times(why.target), "", why.summary]
    if why.winner:
        lines += [f"Winner: {why.winner.config}", *[f"It was {why.note}."] * bool(why.note)]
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
    problem, profiled_us = row.shape.problem, row.shape.origin.profiled_us
    cells = {
        "name": printable(row.shape.name),
        "MxNxK": words.sizes(problem) if step.m else "",
        "type": words.form(problem) if step.m else printable(str(problem)),
        "winner": "borrowed",
        "state": "",
        "served": _served(row.service) if step.m else "",
        "count": f"{row.shape.count:,}",
        "profiled\n(us)": f"{profiled_us:.1f}" if profiled_us else "",
        "roofline\n(us)": f"{row.roofline_us:.1f}" if profiled_us else "",
    }
    if not (winner := row.winner):
        return cells
    result = section.results[problem]
    is_stale = result.stale and row.service.not_served != "stale"  # which says so already
    return cells | {
        "winner": words.brief(winner.config) + " ~" * winner.tied,
        "state": ", ".join(["stale"] * is_stale + ["slower"] * bool(result.slower_us)),
        "time\n(us)": f"{winner.latency_us:.1f}",
        "count x\ntime": "" if profiled_us else f"{row.total_us:.1f}",
        "of\nstep": percent(step.share(row)) if step.m and not profiled_us else "",
        "vs\nvendor": ratio(winner.vendor_us and winner.vendor_us / winner.latency_us),
        "vs\nrule": "" if profiled_us else ratio(winner.baseline_us and winner.baseline_us / winner.latency_us),
        "roof-\nline": "" if profiled_us else percent(result.roofline_share),
    }


def _served(service: Service) -> str:
    return service.served if service.is_served else f"no: {service.not_served}"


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
    columns = {heading: [row.get(heading, "") for row in rows] for heading in max(rows, key=len)}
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


def _gains(section: Section, steps: list[Step]) -> list[str]:
    """A profile counts the calls of all its steps together, so it has one answer."""
    if forecast := section.forecasts.get(steps[0].model):
        return words.outlook(forecast, section.target)
    return [f"M = {step.m:,}: {_gain(step, section.target.simulated)}." for step in steps if step.m]


def _gain(step: Step, simulated: bool) -> str:
    gain = step.gain()
    at_least, at_most = ("at least ", "at most ") if gain.untimed_us else ("", "")
    if not gain.tuned_us:
        return "nothing is tuned"
    if not gain.baseline_us or not gain.saved_us:
        time = duration((gain.baseline_us or gain.tuned_us) + gain.untimed_us)
        return f"a server saves nothing; the matmuls take {at_least}{time} a step{' (simulated)' * simulated}"
    line = (
        f"a server saves {duration(gain.saved_us)} of {at_least}{duration(gain.baseline_us + gain.untimed_us)} a step"
    )
    line += f", {at_most}{ratio(gain.speed_up)} the speed of {words.VENDORS_OP}"
    return line + f"; {percent(gain.uncovered)} of the step is not served" * bool(gain.uncovered)


def _notes(section: Section) -> Iterator[str]:
    results = section.results.values()
    if any(result.winner.tied for result in results):
        yield "~ tied with its closest rival, which `ascmm explain` names"
    services = (row.service for step in section.steps if step.m for row in step.rows if row.winner)
    for reason in dict.fromkeys(service.not_served for service in services if service.not_served):
        yield f"{reason}: {words.REASONS.get(reason, 'see the log of the server')}."
    if stale := sum(result.stale for result in results):
        yield f"{stale:,} stale: the toolchain or the kernel has changed since; tune again."
    if slower := sum(bool(result.slower_us) for result in results):
        yield f"{slower:,} slower than shown, as `ascmm check` found; tune again."
    if withdrawn := len(section.withdrawn):
        yield f"{withdrawn:,} withdrawn: {WITHDRAWN}; tune again."
    yield from (f"{result.winner.problem}: {result.note}" for result in results if result.note)


def _skipped(section: Section) -> Iterator[str]:
    for step in section.steps:
        for shape, _, reason, *_ in (row for row in step.rows if row.skipped):
            yield f"Not tuned: {' '.join(filter(None, [shape.name, str(shape.problem)]))} ({step.model}): {reason}"
    for each in section.unread:
        yield f"Not read: {where_unread(each.shape)}: {each.skipped}"
