"""The page's charts, as inline SVG. Users' names stay out of them: the page writes the legends."""

import io
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ascmm import hardware
from ascmm.hardware import Target
from ascmm.operations.matmul import MATMUL, compute_us
from ascmm.problems import Problem, Shape, as_matmul
from ascmm.records import Winner
from ascmm.report.results import Row
from ascmm.report.words import form

_COLOURS = ("#1f86c9", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # after Okabe and Ito
_GREY = "#b4bac4"


class Chart(NamedTuple):
    title: str
    note: str
    svg: str
    legend: list[tuple[str, str]]  # colour, label


def charts_of(results: Iterable[Row], searches: Sequence[Sequence[float | None]], target: Target) -> list[Chart]:
    """`searches` has a list for each winner: the time of each config that was tried, or None if it failed."""
    shapes = {row.winner: row.shape for row in results if row.winner and isinstance(row.shape.problem, Problem)}
    charts = [latency_against_m(shapes, target), roofline(shapes, target)] if shapes else []
    # By the configs tried: three quantiles over the shapes, of the best time so far / the best time found.
    so_far = pd.DataFrame(searches, dtype=float).rename(columns=lambda place: place + 1).T.ffill().cummin()
    gaps = (so_far / so_far.min()).T.quantile([0.1, 0.5, 0.9]).T.dropna()
    return [*charts, search_progress(gaps, target)] if len(gaps) else charts


def latency_against_m(shapes: dict[Winner, Shape], target: Target) -> Chart:
    """A line for each of the layers that take the most time, and a dot for every other shape."""
    layers: dict[Hashable, list[Winner]] = {}
    for winner in sorted(shapes, key=lambda winner: _matmul(winner).m):
        layers.setdefault(MATMUL.layer(_matmul(winner))[0], []).append(winner)
    ranked = sorted(layers.values(), key=lambda layer: -sum(shapes[each].count * each.latency_us for each in layer))
    axes = _axes(target, "M (rows of x)", "latency (us)")
    legend = []
    for colour, layer in zip(_COLOURS, ranked, strict=False):
        rows, problem = [_matmul(winner).m for winner in layer], _matmul(layer[0])
        axes.plot(rows, [winner.latency_us for winner in layer], "o-", color=colour, markersize=3.5)
        axes.plot(rows, [each.baseline_us or np.nan for each in layer], "_:", color=colour, linewidth=1, markersize=6)
        legend.append((colour, f"{shapes[layer[0]].name} N={problem.n} K={problem.k} {form(problem)}"))
    if others := [(_matmul(winner).m, winner.latency_us) for layer in ranked[len(_COLOURS) :] for winner in layer]:
        axes.plot(*np.transpose(others), ".", color=_GREY, markersize=3, zorder=1.8)
        legend.append((_GREY, "other layers"))
    _log_scales(axes, x_base=2)
    return Chart("Latency against M", "The costliest layers. Dotted: the hand rule.", _svg(axes), legend)


def roofline(winners: Iterable[Winner], target: Target) -> Chart:
    """Each winner under the roof of its element size."""
    by_size: dict[int, list[Winner]] = {}
    for winner in winners:
        by_size.setdefault(_matmul(winner).element_bytes, []).append(winner)
    axes = _axes(target, "operations per byte of least traffic", "TOP/s")
    memory_tb_s = hardware.chip(target.soc).hbm_gb_s / 1e3
    legend = []
    for colour, alike in zip(_COLOURS, by_size.values(), strict=False):
        problems = [_matmul(winner) for winner in alike]
        peak = 2 / compute_us(Problem(1, 1, 1, problems[0].dtype), target) / 1e6  # a multiplication and an addition
        operations = np.array([peak * 1e6 * compute_us(problem, target) for problem in problems])
        intensity = operations / [problem.least_traffic_bytes for problem in problems]
        tera_ops_s = operations / [winner.latency_us for winner in alike] / 1e6
        ridge = peak / memory_tb_s
        span = np.array([min(intensity.min(), ridge) / 2, ridge, max(intensity.max(), ridge) * 2])
        axes.plot(span, np.minimum(peak, span * memory_tb_s), color=colour, linewidth=1)
        axes.plot(intensity, tera_ops_s, "o", color=colour, markersize=4, alpha=0.6, markeredgewidth=0)
        dtypes = ", ".join(sorted({problem.dtype for problem in problems}))
        legend.append((colour, f"{dtypes}: peak {peak:.0f} TOP/s, memory {memory_tb_s:g} TB/s"))
    _log_scales(axes, x_base=10)
    return Chart("Roofline", "A dot is a winner; the line is what the chip allows.", _svg(axes), legend)


def search_progress(progress: pd.DataFrame, target: Target) -> Chart:
    axes = _axes(target, "configs tried", "time above the best found")
    low, median, high = progress.to_numpy().T - 1
    axes.fill_between(progress.index, low, high, step="post", color=_COLOURS[5], alpha=0.3, linewidth=0)
    axes.step(progress.index, median, "o-", where="post", color=_COLOURS[0], markersize=3, markevery=[0, -1])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_yscale("symlog", linthresh=0.01, linscale=0.4)  # the last few per cent matter most
    axes.set_ylim(-0.002, max(0.1, 1.3 * high.max()))
    axes.yaxis.set_major_formatter("{x:,.0%}")
    legend = [(_COLOURS[0], "the median shape"), (_COLOURS[5], "the middle 80% of shapes")]
    return Chart("Search progress", "Where the curve still falls at its end, more trials will pay.", _svg(axes), legend)


def _axes(target: Target, x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.6, 3.2), layout="constrained").subplots()
    axes.set_xlabel(x_label)
    axes.set_ylabel(f"{'simulated' if target.simulated else 'measured'} {y_label}")
    axes.spines[:].set_visible(False)
    axes.tick_params(which="both", length=0, labelsize=9)
    axes.grid(color=_GREY, alpha=0.3)  # on either theme; the page colours the text
    axes.set_axisbelow(True)
    return axes


def _log_scales(axes: Axes, *, x_base: int) -> None:
    axes.set_xscale("log", base=x_base)
    axes.set_yscale("log")
    axes.minorticks_off()
    low, high = axes.get_ylim()
    if high < 300 * low:  # too few powers of ten to read a value off
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.10g}")


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ascmm"}):
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _matmul(winner: Winner) -> Problem:
    return as_matmul(winner.timed_problem)
