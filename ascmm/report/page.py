"""The report as one HTML page that needs no other file."""

import inspect
import time
from collections import Counter
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ascmm.db.files import publish, refuse_to_replace
from ascmm.db.store import Store
from ascmm.records import Problem, Provenance, Target
from ascmm.report import charts, words
from ascmm.report.history import last_run, search_of
from ascmm.report.results import Result, Saving, saving, stored_results, typical


def write_page(db: Path | str, output: Path | str) -> None:
    with Store(db, read_only=True) as store:
        refuse_to_replace(output, [store.path])
        results = stored_results(store)
        targets = sorted(store.targets(), key=lambda target: (target.simulated, target.soc, -target.cores))
        sections = [
            _section(store, target, [result for result in results if result.winner.target == target])
            for target in targets
        ]
    template = _environment().get_template("page.html")
    publish(Path(output), template.render(database=store.path.name, written_ns=time.time_ns(), sections=sections))


def _section(store: Store, target: Target, results: list[Result]) -> dict[str, Any]:
    """All that the page says of one target. Nothing is summed or ranked across targets."""
    winners = [result.winner for result in results]
    matmuls = [result for result in results if isinstance(result.winner.problem, Problem)]
    won = {winner.problem for winner in winners}
    shapes = store.shapes(target)
    search = search_of(store, target, winners)
    return {
        "target": target,
        "results": results,
        "names": {shape.problem: shape.name for shape in shapes},
        "unwon": [shape for shape in shapes if shape.problem not in won],
        "saving": saving(results),
        "vendor_saving": saving(results, "vendor_us"),
        "passes": _savings_by_m(matmuls),
        "over_hand_rule": typical(result.over_hand_rule for result in results),
        "over_vendor": typical(result.over_vendor for result in results),
        "roofline_share": typical(result.roofline_share for result in results),
        "toolchains": Counter(_toolchain(winner.provenance) for winner in winners).most_common(),
        "last_run": last_run(store, target, winners),
        "search": search,
        "latency_chart": matmuls and charts.latency_against_m(matmuls, target),
        "roofline_chart": matmuls and charts.roofline(matmuls, target),
        "progress_chart": len(search.progress) and charts.search_progress(search.progress, target),
    }


def _savings_by_m(results: list[Result]) -> dict[int, Saving]:
    def m(result: Result) -> int:
        return result.winner.problem.m

    return {rows: total for rows, alike in groupby(sorted(results, key=m), m) if (total := saving(alike))}


def _toolchain(provenance: Provenance) -> str:
    versions = asdict(replace(provenance, kernel=""))
    return ", ".join(f"{part} {version}" for part, version in versions.items() if version)


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("ascmm.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= dict(inspect.getmembers(words, inspect.isfunction))
    environment.filters |= {
        "signed_percent": "{:+.1%}".format,
        "number": "{:,}".format,
        "tenths": "{:,.1f}".format,
        "moment": lambda at_ns: time.strftime("%a %d %b %Y, %H:%M %Z", time.localtime(at_ns / 1e9)),
    }
    return environment
