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
from ascmm.report.steps import Row, Step, where_unread
from ascmm.report.words import duration, percent, printable, ratio

_PIPE_COLUMNS = 1000  # in a file or a pipe nothing wraps, so that a shape is one line for grep
# These are left out, in this order, where a terminal is narrow.
_SPARE_COLUMNS = ("roof-\nline", "count", "count x\ntime", "vs\nrule")


def report_table(sections: Sequence[Section], *, list_skipped: bool = True) -> RenderableType:
    """For each target, a table a model, and below it the gain at each M or over the whole profile."""
    parts: list[RenderableType] = []
    for section in sections:
        parts += [Text(), Text(str(section.target), "bold")]
        parts += _lines(filter(None, [words.verdict(section), words.source_of_times(section.target)]))
        for model, alike in groupby(section.steps, attrgetter("model")):
            parts += _model_table(section, model, list(alike))
        if notes := [*_notes(section), *(_skipped(section) if list_skipped else ())]:
            parts += _lines(["", *notes])
    return Group(*parts[1:])


def _model_table(section: Section, model: str, steps: list[Step]) -> list[RenderableType]:
    forecast = section.forecasts.get(model)
    shown = [(step, row) for step in steps for row in step.rows if row.winner or row.service.is_served]
    if not shown and not forecast:
        return []
    if forecast:  # a profile counts the calls of all its steps together, so it has one answer
        rows = [_layer_cells(section, step, row) | _profile_cells(row) for step, row in shown]
        gains = words.outlook(forecast, section.target)
    else:
        rows = [_layer_cells(section, step, row) | _step_cells(step, row) for step, row in shown]
        gains = [f"M = {step.m:,}: {_gain(step, section.target.simulated)}." for step in steps if step.m]
    table = [_grid(rows, texts=("name", "MxNxK", "type", "winner", "state", "served"))] if rows else []
    return [Text(), Text(printable(model), "bold"), *table, *_lines(gains)]


def explanation_tables(explanations: Iterable[Explanation]) -> RenderableType:
    return Group(*[part for why in explanations for part in (Text(), _explanation(why))][1:])


def _explanation(why: Explanation) -> RenderableType:
    lines = [str(why.target), words.source_of_times(why.target), "", why.summary]
    if why.winner:
        lines.append(f"Winner: {why.winner.config}")
    if why.note:
        lines.append(f"It was {why.note}.")
    if pipe := why.bounding_pipe:
        shares = sorted(why.pipe_shares.items(), key=lambda item: -item[1])
        busy = ", ".join(f"{name} {percent(share)}" for name, share in shares if share)
        lines += [f"Bound by {pipe}, which {words.PIPES.get(pipe, 'is busiest')}." + (busy and f" Busy: {busy}.")]
        if why.pipe_shares.get(pipe, 1) < 0.5:
            lines.append(words.MOSTLY_IDLE)
    rows = [_timing_cells(why, role, timing) for role, timing in why.timings]
    table = [Text(), _grid(rows, texts=("", "differs in"))] if rows else []
    failures = [f"{len(failed)} {status}, such as {failed[-1]}: {reason}" for status, reason, failed in why.failures]
    heading = Text(printable(str(why.problem)), "bold")
    return Group(heading, *_lines(lines), *table, *_lines(failures and ["", *failures]))


def show(table: RenderableType) -> None:
    """Print to stdout."""
    Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS).print(table)


def _layer_cells(section: Section, step: Step, row: Row) -> dict[str, str]:
    problem, winner, service = row.shape.problem, row.winner, row.service
    served = service.served if service.is_served else f"no: {service.not_served}"
    state = []
    if winner and section.results[problem].stale and service.not_served != "stale":  # which would say it twice
        state.append("stale")
    if winner and section.results[problem].slower_us:
        state.append("slower")
    return {
        "name": printable(row.shape.name),
        "MxNxK": words.sizes(problem) if step.m else "",
        "type": words.form(problem) if step.m else printable(str(problem)),
        "winner": words.brief(winner.config) + " ~" * winner.tied if winner else "borrowed",
        "state": ", ".join(state),
        "served": served if step.m else "",
        "count": f"{row.shape.count:,}",
    }


def _step_cells(step: Step, row: Row) -> dict[str, str]:
    if not (winner := row.winner):
        return {}
    return {
        "time\n(us)": f"{winner.latency_us:.1f}",
        "count x\ntime": f"{row.total_us:.1f}",
        "of\nstep": percent(step.share(row)) if step.m else "",
        "vs\nvendor": ratio(winner.vendor_us, winner.latency_us),
        "vs\nrule": ratio(winner.baseline_us, winner.latency_us),
        "roof-\nline": percent(row.roofline_us / winner.latency_us or None),
    }


def _profile_cells(row: Row) -> dict[str, str]:
    winner, profiled_us = row.winner, row.shape.origin.profiled_us
    return {
        "profiled\n(us)": f"{profiled_us:.1f}" if profiled_us else "",
        "roofline\n(us)": f"{row.roofline_us:.1f}",
        "time\n(us)": f"{winner.latency_us:.1f}" if winner else "",
        "vs\nvendor": ratio(winner.vendor_us, winner.latency_us) if winner else "",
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
    """A table without its empty columns. `texts` are aligned to the left, and the figures to the right."""
    columns = {heading: [row.get(heading, "") for row in rows] for heading in max(rows, key=len)}
    return _Grid({heading: cells for heading, cells in columns.items() if any(cells)}, columns.keys() - set(texts))


@dataclass(frozen=True)
class _Grid:
    """Rich takes seconds to lay out thousands of rows, so we pad them here, and give it only tables that wrap."""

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
    if any(result.winner.tied for result in results):
        yield "~ tied with its closest rival, which `ascmm explain` names"
    if any(result.winner.baseline_us for result in results):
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
    yield from (f"{result.winner.problem}: {result.note}" for result in results if result.note)


def _skipped(section: Section) -> Iterator[str]:
    for step in section.steps:
        for shape, _, reason, *_ in (row for row in step.rows if row.skipped):
            yield f"Not tuned: {' '.join(filter(None, [shape.name, str(shape.problem)]))} ({step.model}): {reason}"
    for each in section.unread:
        yield f"Not read: {where_unread(each.shape)}: {each.skipped}"
