"""Winners, and why they won, for the terminal."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from ascmm.report import words
from ascmm.report.explaining import Contender, Explanation
from ascmm.report.forecast import Forecast, forecasts_of, outlook
from ascmm.report.results import WITHDRAWN, Row, Section, Step, where_unread
from ascmm.report.words import duration, percent, printable, ratio

_PIPE_COLUMNS = 1000  # in a file or a pipe nothing wraps, so that a shape is one line for grep
_TEXT_COLUMNS = {"", "name", "MxNxK", "type", "winner", "state", "served", "differs in"}  # the others hold figures
# These are left out, in this order, where a terminal is narrow.
_SPARE_COLUMNS = ("roof-\nline", "count", "count x\ntime", "vs\nrule")


def report_table(sections: Sequence[Section], *, list_skipped: bool = True) -> Group:
    """For each target, a table a model, and below it the gain at each M or over the whole profile."""
    return _joined(_section(section, list_skipped) for section in sections)


def explanation_tables(explanations: Iterable[Explanation]) -> Group:
    return _joined(map(_explanation, explanations))


def _joined(blocks: Iterable[Iterable[RenderableType]]) -> Group:
    """With a blank line between them. A string is shown as it is, and never read as markup."""
    parts = [part for block in blocks for part in ("", *block)][1:]
    return Group(*(Text(printable(part)) if isinstance(part, str) else part for part in parts))


def _section(section: Section, list_skipped: bool) -> Iterator[RenderableType]:
    yield Text(str(section.target), "bold")
    yield from filter(None, [section.verdict, words.source_of_times(section.target)])
    forecasts = forecasts_of(section)
    for model, steps in groupby(section.steps, lambda step: step.model):
        yield from _model(section, model, list(steps), forecasts.get(model))
    if notes := [*_notes(section), *(_skipped(section) if list_skipped else ())]:
        yield from ["", *notes]


def _model(section: Section, model: str, steps: list[Step], forecast: Forecast | None) -> Iterator[RenderableType]:
    shown = ((step, row) for step in steps for row in step.rows if row.winner or row.service.is_served)
    rows = [_layer_cells(step, row, is_profile=bool(forecast)) for step, row in shown]
    if rows or forecast:
        yield from ("", Text(printable(model), "bold"))
    if rows:
        yield _Grid(rows)
    if forecast:  # a profile counts the calls of all its steps together, so it has one answer
        yield from outlook(forecast, section.target)
    elif rows:
        yield from (f"M = {step.m:,}: {_gain(step, section.target.simulated)}." for step in steps if step.m)


def _explanation(why: Explanation) -> Iterator[RenderableType]:
    yield Text(printable(str(why.problem)), "bold")
    yield from [str(why.target), words.source_of_times(why.target), "", why.summary]
    if why.winner:
        yield f"Winner: {why.winner.config}"
    if why.note:
        yield f"It was {why.note}."
    if pipe := why.bounding_pipe:
        shares = sorted(why.pipe_shares.items(), key=lambda item: -item[1])
        busy = ", ".join(f"{name} {percent(share)}" for name, share in shares if share)
        yield f"Bound by {pipe}, which {words.PIPES.get(pipe, 'is busiest')}." + (busy and f" Busy: {busy}.")
        if why.pipe_shares.get(pipe, 1) < 0.5:
            yield words.MOSTLY_IDLE
    if why.winner:
        yield from ("", _Grid(list(map(_contender_cells, why.contenders))))
    if failures := [f"{len(failed)} {status}, such as {failed[-1]}: {text}" for status, text, failed in why.failures]:
        yield from ["", *failures]


def show(table: RenderableType) -> None:
    """Print to stdout."""
    Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS).print(table)


def _layer_cells(step: Step, row: Row, *, is_profile: bool) -> dict[str, str]:
    problem, winner, service = row.shape.problem, row.winner, row.service
    state = {"stale": row.stale and service.not_served != "stale", "slower": row.slower_us}  # not `stale` twice
    timed = None if is_profile else winner  # a profile's rows make up no step
    return {
        "name": row.shape.name,
        "MxNxK": words.sizes(problem) if step.m else "",
        "type": words.form(problem) if step.m else str(problem),
        "winner": words.brief(winner.config) + " ~" * winner.tied if winner else "borrowed",
        "state": ", ".join(word for word in state if state[word]),
        "served": "" if not step.m else service.served if service.is_served else f"no: {service.not_served}",
        "count": f"{row.shape.count:,}",
        "profiled\n(us)": f"{row.profiled_us:.1f}" if row.profiled_us else "",
        "roofline\n(us)": f"{row.roofline_us:.1f}" if is_profile else "",
        "time\n(us)": f"{winner.latency_us:.1f}" if winner else "",
        "count x\ntime": f"{row.total_us:.1f}" if timed else "",
        "of\nstep": percent(row.total_us and row.total_us / step.total_us) if timed and step.m else "",
        "vs\nvendor": ratio(winner.vendor_us, winner.latency_us) if winner else "",
        "vs\nrule": ratio(timed.baseline_us, timed.latency_us) if timed else "",
        "roof-\nline": percent(row.roofline_share) if timed else "",
    }


def _contender_cells(each: Contender) -> dict[str, str]:
    return {
        "": each.name,
        "time\n(us)": f"{each.latency_us:.2f}",
        "margin": "" if each.name == "winner" else f"{each.margin:+.1%}",
        "spread\n(us)": "" if each.spread_us is None else f"{each.spread_us:.2f}",
        "samples": str(each.samples or ""),
        "differs in": " ".join(f"{name}={value}".removeprefix("family=") for name, value in each.differs.items()),
    }


class _Grid:
    """A table without its empty columns.

    Rich takes seconds to lay out thousands of rows, so we pad them here, and give it only tables that must wrap.
    """

    def __init__(self, rows: Sequence[dict[str, str]]) -> None:
        columns = {heading: [printable(row[heading]) for row in rows] for heading in rows[0]}
        self._columns = {heading: cells for heading, cells in columns.items() if any(cells)}

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        padded = {heading: self._padded(heading) for heading in self._columns}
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
        cells = [top, bottom, *self._columns[heading]]
        width = max(map(cell_len, cells))
        return [set_cell_size(cell, width) if heading in _TEXT_COLUMNS else cell.rjust(width) for cell in cells]

    def _wrapping(self, headings: list[str]) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for heading in headings:
            if heading in _TEXT_COLUMNS:
                table.add_column(heading, overflow="fold", no_wrap=heading == "MxNxK")
            else:
                table.add_column(heading, justify="right", no_wrap=True)
        for row in zip(*(self._columns[heading] for heading in headings), strict=True):
            table.add_row(*map(Text, row))  # Text is never read as markup
        return table


def _gain(step: Step, simulated: bool) -> str:
    gain = step.gain()
    if not gain.tuned_us:
        return "nothing is tuned"
    at_least, at_most = ("at least ", "at most ") if gain.untimed_us else ("", "")
    time = at_least + duration((gain.baseline_us or gain.tuned_us) + gain.untimed_us)
    if not gain.saved_us:
        return f"a server saves nothing; the matmuls take {time} a step" + (" (simulated)" if simulated else "")
    speed = f"{at_most}{gain.speed_up:.2f}x the speed of {words.VENDORS_OP}"
    left = f"; {percent(gain.uncovered)} of the step is not served" if gain.uncovered else ""
    return f"a server saves {duration(gain.saved_us)} of {time} a step, {speed}{left}"


def _notes(section: Section) -> Iterator[str]:
    results = section.results.values()
    if any(winner.tied for winner in section.winners):
        yield "~ tied with its closest rival, which `ascmm explain` names"
    if any(winner.baseline_us for winner in section.winners):
        yield "vs rule: against a fixed tiling that no server runs, so it is no gain."
    services = (row.service for step in section.steps if step.m for row in step.rows if row.winner)
    for reason in dict.fromkeys(service.not_served for service in services if service.not_served):
        yield f"{reason}: {words.REASONS.get(reason, 'see the log of the server')}."
    if stale := sum(result.stale for result in results):
        yield f"{stale:,} stale: the toolchain or the kernel has changed since; tune again."
    if slower := sum(bool(result.slower_us) for result in results):
        yield f"{slower:,} slower than shown, as `ascmm check` found; tune again."
    if withdrawn := len(section.withdrawn):
        yield f"{withdrawn:,} withdrawn: {WITHDRAWN}; tune again."
    yield from (f"{result.shape.problem}: {result.note}" for result in results if result.note)


def _skipped(section: Section) -> Iterator[str]:
    for step in section.steps:
        for shape, _, reason, *_ in (row for row in step.rows if row.skipped):
            yield f"Not tuned: {' '.join(filter(None, [shape.name, str(shape.problem)]))} ({step.model}): {reason}"
    for each in section.unread:
        yield f"Not read: {where_unread(each.shape)}: {each.skipped}"
