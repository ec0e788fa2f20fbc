"""The report as one HTML page that needs no other file.

Every figure is worked out here, and goes into the page as JSON. Its script draws only the rows that are in view,
which keeps it quick however many shapes there are.
"""

from collections import Counter
from dataclasses import asdict, replace
from datetime import datetime, time, timedelta
from functools import cache
from pathlib import Path
from time import localtime, strftime, time_ns
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ascmm.db.files import publish, refuse_to_replace
from ascmm.db.merging import winners_from_history
from ascmm.db.rows import parse_config, row_id
from ascmm.db.store import Store
from ascmm.db.verdicts import END_OF_TIME_NS
from ascmm.hardware import Target
from ascmm.problems import AnyProblem, Problem
from ascmm.records import Provenance
from ascmm.report import charts, words
from ascmm.report.explaining import Explanation, TrialLog, group_failures
from ascmm.report.forecast import forecasts_of, outlook, saved_us
from ascmm.report.results import Row, Section, problems_by_id, query, stored_sections, where_unread

NIGHTS = 7  # the most that a page offers
LEAST_CHANGE = 0.02  # a smaller change in a winner's time is not shown
KINDS = ("withdrawn", "replaced", "timed again", "new")  # of change, in the order that they deserve attention

_MOMENTS = "SELECT at_ns FROM winner_history WHERE target_id = ?"
_TRIAL_COUNT = "SELECT count(*) FROM trials WHERE target_id = ?"
_FAILED = """SELECT status, reason, problem_id FROM trials WHERE target_id = ? AND status != 'ok'
             ORDER BY problem_id, at_ns"""
_LATEST_RUN = """SELECT started_ns, ended_ns FROM runs WHERE id IN (SELECT run_id FROM shapes WHERE target_id = ?)
                 ORDER BY started_ns DESC LIMIT 1"""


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
    publish(Path(output), template.render(database=store.path.name, written=_moment(time_ns()), report=report))


def _target(store: Store, section: Section, configs: _Numbering) -> dict[str, Any]:
    target, results, places = section.target, section.results, _Numbering()  # each problem's place in `shapes`
    steps = [
        {"model": step.model, "m": step.m, "total_us": step.total_us, "unread_rows": step.unread_rows}
        | step.gain()._asdict()
        | {"partial": step.is_partial, "rows": [_row(row, places, target) for row in step.rows]}
        for step in section.steps
    ]
    profiles = [(model, outlook(each, target)) for model, each in forecasts_of(section).items()]
    periods = _periods(store, target, places, configs)
    problems, failed = problems_by_id(store), query(store, _FAILED, target)
    failures = [
        {"status": status, "reason": reason, "problem": places[own[-1]], "trials": len(own), "shapes": len(set(own))}
        for status, reason, own in group_failures((status, reason, problems.get(key)) for status, reason, key in failed)
    ]
    log, shapes, searches = TrialLog(store, target), [], []
    for problem in places:
        result = results.get(problem)
        why = Explanation(log, problem, result.winner if result else None)
        figures = _figures(result) if result else {"withdrawn": problem in section.withdrawn}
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
        "run": next((_run(*each) for each in query(store, _LATEST_RUN, target)), None),
        "trials": query(store, _TRIAL_COUNT, target)[0][0],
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


def _figures(result: Row) -> dict[str, Any]:
    winner = result.winner
    assert winner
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


def _periods(store: Store, target: Target, places: _Numbering, configs: _Numbering) -> list[dict[str, Any]]:
    """The latest nights in which a winner changed, newest first, and then all of those together.

    A night runs from noon to noon in local time, so that its commands count together.
    """
    problems, day = problems_by_id(store), timedelta(days=1)
    moments = (datetime.fromtimestamp(at_ns // 10**9) for [at_ns] in query(store, _MOMENTS, target))
    evenings = sorted({(moment - day / 2).date() for moment in moments})

    @cache
    def winners_before(place: int) -> dict[AnyProblem, Any]:
        noon_ns = int(datetime.combine(evenings[place], time(12)).timestamp()) * 10**9 if evenings[place:] else None
        with store.reading() as connection:
            rows = winners_from_history(connection, noon_ns or END_OF_TIME_NS).values()
        return {problems[row.problem_id]: row for row in rows if row.target_id == row_id(target)}

    def period(first: int, last: int) -> dict[str, Any]:
        old, new = winners_before(first), winners_before(last + 1)
        found = {each: _change(old.get(each), new.get(each), configs) for each in new | old}
        changes = [change | {"shape": places[problem]} for problem, change in found.items() if change]
        changes.sort(key=lambda change: (KINDS.index(change["kind"]), -abs(change["growth"])))
        return {"name": f"{evenings[first]:%a %d %b} to {evenings[last] + day:%a %d %b %Y}", "changes": changes}

    shown = range(len(evenings))[-NIGHTS:]
    nights = [night for place in reversed(shown) if (night := period(place, place))["changes"]]
    return [*nights, period(shown[0], shown[-1])] if len(nights) > 1 else nights


def _change(old: Any, new: Any, configs: _Numbering) -> dict[str, Any] | None:
    """Between two rows of `winner_history`, one of which may be missing. None if only noise moved the time."""
    kind, growth = "new" if new else "withdrawn", 0.0
    if old and new:
        kind = "timed again" if new.config_id == old.config_id else "replaced"
        growth = new.latency_us / old.latency_us - 1
        if kind == "timed again" and abs(growth) <= max(LEAST_CHANGE, new.spread_us / old.latency_us):
            return None
    was, now = (each and (configs[parse_config(each.json)], each.latency_us) for each in (old, new))
    brief = new and words.brief(parse_config(new.json))
    return {"kind": kind, "growth": growth, "old": was, "new": now, "brief": brief}


def _run(started_ns: int, ended_ns: int | None) -> str:
    return f"The latest run began on {_moment(started_ns)}{'' if ended_ns else ' and has not finished'}."


def _toolchain(provenance: Provenance) -> str:
    versions = asdict(replace(provenance, kernel="", live_rows=""))
    return ", ".join(f"{part} {version}" for part, version in versions.items() if version)


def _moment(at_ns: int) -> str:
    return strftime("%a %d %b %Y, %H:%M %Z", localtime(at_ns / 1e9))
