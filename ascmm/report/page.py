"""The report as one HTML page that needs no other file.

Every figure is worked out here, and goes into the page as JSON. Its script draws only the rows that are in view,
which keeps it quick however many shapes there are.
"""

import time
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ascmm.db.files import publish, refuse_to_replace
from ascmm.db.rows import parse_config
from ascmm.db.store import Store
from ascmm.hardware import Target
from ascmm.problems import AnyProblem, Problem
from ascmm.records import Provenance, Winner
from ascmm.report import charts, words
from ascmm.report.explaining import Explainer, Explanation, Failure
from ascmm.report.forecast import outlook, saved_us
from ascmm.report.history import Change, latest_run, periods_of, trials_and_failures
from ascmm.report.results import Section, stored_sections
from ascmm.report.steps import Row, where_unread


class _Numbering(dict[Any, int]):
    """Numbers each key as it is first asked for, so that the page holds it once."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


def write_page(db: Path | str, output: Path | str) -> None:
    configs = _Numbering({None: 0})
    with Store(db, read_only=True) as store:
        refuse_to_replace(output, [store.path])
        targets = [_target(store, section, configs) for section in stored_sections(store)]
    report = {"targets": targets, "configs": list(configs), "pipes": words.PIPES, "baselines": words.BASELINES}
    report |= {"mostly_idle": words.MOSTLY_IDLE, "reasons": words.REASONS}
    environment = Environment(loader=PackageLoader("ascmm.report"), autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template = environment.get_template("page.html")
    publish(Path(output), template.render(database=store.path.name, written=_moment(time.time_ns()), report=report))


def _target(store: Store, section: Section, configs: _Numbering) -> dict[str, Any]:
    target, results, places = section.target, section.results, _Numbering()  # each problem's place in `shapes`
    steps = [
        {"model": step.model, "m": step.m, "total_us": step.total_us, "unread_rows": step.unread_rows}
        | step.gain()._asdict()
        | {"partial": step.is_partial, "rows": [_row(row, places, target) for row in step.rows]}
        for step in section.steps
    ]
    profiles = [(model, outlook(each, target)) for model, each in section.forecasts.items()]
    periods = [
        {"name": f"{first:%a %d %b} to {last:%a %d %b %Y}", "changes": [_change(c, places, configs) for c in changes]}
        for first, last, changes in periods_of(store, target)
    ]
    run, withdrawn = latest_run(store, target), section.withdrawn
    trials, failed = trials_and_failures(store, target)
    failures = [_failure(each, places) for each in failed]
    explainer, shapes, searches = Explainer(store, target), [], []
    for problem in places:
        result = results.get(problem)
        why = explainer.explain(problem, result.winner if result else None)
        figures = _figures(result, result.winner) if result and result.winner else {"withdrawn": problem in withdrawn}
        shapes.append(_shape(problem) | _why(why, configs) | figures)
        if result:
            searches.append([row.latency_us if row.status == "ok" else None for row in why.trials.values()])
    return {
        "label": str(target),
        "group": str(replace(target, cores=0)),  # equal where only the core count differs
        "cores": target.cores,
        "simulated": target.simulated,
        "source": words.source_of_times(target),
        "verdict": section.verdict,
        "profiles": profiles,
        "shapes": shapes,
        "steps": steps,
        "unread": [(where_unread(each.shape), each.skipped) for each in section.unread],
        "periods": periods,
        "run": run and f"The latest run began on {_moment(run[0])}{'' if run[1] else ' and has not finished'}.",
        "trials": trials,
        "failures": failures,
        "toolchains": Counter(_toolchain(winner.provenance) for winner in section.winners).most_common(),
        "charts": charts.charts_of(results.values(), searches, target),
    }


def _row(row: Row, places: _Numbering, target: Target) -> tuple[Any, ...]:
    shape, service = row.shape, row.service
    profiled = row.profiled_us and (row.profiled_us, row.roofline_us, *saved_us(row, target))
    listed = places[shape.problem], shape.name, shape.count, row.skipped
    return *listed, round(row.total_us, 4), service.served, service.not_served, profiled


def _shape(problem: AnyProblem) -> dict[str, Any]:
    sizes = {axis: getattr(problem, axis) for axis in "mnk"} if isinstance(problem, Problem) else dict(problem.sizes)
    return {"size": words.sizes(problem), "form": words.form(problem), "sizes": sizes}


def _figures(result: Row, winner: Winner) -> dict[str, Any]:
    baseline = words.VENDORS_OP if winner.vendor_us else words.baseline_name(winner.problem)
    figures = {"us": winner.latency_us, "brief": words.brief(winner.config), "tied": winner.tied}
    figures |= {"baseline": baseline, "baseline_us": winner.vendor_us or winner.baseline_us}
    figures |= {"note": result.note, **result.service.to_dict()}
    return figures | {"roofline": result.roofline_share, "stale": result.stale, "slower_us": result.slower_us}


def _why(why: Explanation, configs: _Numbering) -> dict[str, Any]:
    return {
        "summary": why.summary if why.winner or why.trials else "",
        "timings": [
            (name, configs[config], round(latency_us, 4), spread_us and round(spread_us, 3), samples)
            for name, config, latency_us, spread_us, samples, *_ in why.contenders
        ],
        "pipe": why.bounding_pipe,
        "pipes": {pipe: round(share, 3) for pipe, share in why.pipe_shares.items() if share},
        "failures": [(status, len(failed), reason, configs[failed[-1]]) for status, reason, failed in why.failures],
    }


def _failure(failure: Failure, places: _Numbering) -> dict[str, Any]:
    counts = {"trials": len(failure.subjects), "shapes": len(set(failure.subjects))}
    return {"status": failure.status, "reason": failure.reason, "problem": places[failure.subjects[-1]], **counts}


def _change(change: Change, places: _Numbering, configs: _Numbering) -> dict[str, Any]:
    old, new = (each and (configs[parse_config(each.json)], each.latency_us) for each in (change.old, change.new))
    brief = change.new and words.brief(parse_config(change.new.json))
    return {"shape": places[change.problem], "kind": change.kind, "old": old, "new": new, "brief": brief}


def _toolchain(provenance: Provenance) -> str:
    versions = asdict(replace(provenance, kernel="", live_rows=""))
    return ", ".join(f"{part} {version}" for part, version in versions.items() if version)


def _moment(at_ns: int) -> str:
    return time.strftime("%a %d %b %Y, %H:%M %Z", time.localtime(at_ns / 1e9))
