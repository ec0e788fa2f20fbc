"""Publishes the winners: as a snapshot for servers, or as CSV or JSON for other tools."""

import csv
import io
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ascmm.db.files import publish, refuse_to_replace
from ascmm.db.store import Store
from ascmm.hardware import make_target
from ascmm.problems import BASIC_FIELDS, Problem, Shape
from ascmm.records import Config, Provenance, Winner
from ascmm.report.forecast import forecasts_of
from ascmm.report.results import Row, Section, Step, stored_sections
from ascmm.report.words import VENDORS_OP
from ascmm.shapes.table import as_text

_FIGURES = ("config", "latency_us", "spread_us", "baseline_us", "vendor_us", "bounding_pipe", "tied")
# With no winner to export, this one gives the CSV its header.
_ANY_RESULT = Row(Shape(Problem(1, 1, 1)), Winner(Problem(1, 1, 1), make_target(), Config(), Provenance(), 1))


def export(db: Path | str, output: Path | str) -> int:
    """Write the winners to `output`, in the format that its name asks for, and say how many.

    A reader of `output` sees the old file or the new one, never a part.
    """
    output = Path(output)
    to_text = {".csv": _to_csv, ".json": to_json}.get(output.suffix.lower())
    with Store(db, read_only=True) as store:
        refuse_to_replace(output, [store.path], snapshot=not to_text)
        sections = stored_sections(store)
        publish(output, to_text(sections) if to_text else store.snapshot())
    return sum(len(section.results) for section in sections)


def to_json(sections: list[Section]) -> str:
    steps = [_step(section, step) for section in sections for step in section.steps]
    profiles = [
        {"model": model, **section.target.to_dict(), **forecast._asdict()}
        for section in sections
        for model, forecast in forecasts_of(section).items()
    ]
    return json.dumps({"results": _records(sections), "steps": steps, "profiles": profiles}, indent=2) + "\n"


def _step(section: Section, step: Step) -> dict[str, Any]:
    shapes = [
        {"name": shape.name, "count": shape.count, **shape.problem.to_dict(), **service.to_dict()}
        | {"latency_us": winner and winner.latency_us, "profiled_us": shape.origin.profiled_us, "skipped": why or None}
        for shape, winner, why, service, *_ in step.rows
    ]
    gain = step.gain()
    figures = {"baseline": VENDORS_OP if gain.baseline_us else "", **gain._asdict()}
    return {"model": step.model, "m": step.m or None, **section.target.to_dict(), **figures, "shapes": shapes}


def _records(sections: list[Section]) -> list[dict[str, Any]]:
    by_target = sorted(sections, key=lambda section: section.target)
    return [_record(result) for section in by_target for result in section.results.values()]


def _to_csv(sections: list[Section]) -> str:
    records, text = _records(sections), io.StringIO()
    columns = dict.fromkeys(name for record in records or [_record(_ANY_RESULT)] for name in record)
    csv.writer(text).writerows([columns, *([_cell(record.get(name)) for name in columns] for record in records)])
    return text.getvalue()


def _record(result: Row) -> dict[str, Any]:
    winner = result.winner
    assert winner
    return {
        "name": result.shape.name,
        **dict.fromkeys(BASIC_FIELDS),  # null for a kernel that is no matmul
        **winner.problem.to_dict(),
        "count": result.shape.count,
        **winner.target.to_dict(),
        **{name: getattr(winner, name) for name in _FIGURES},
        "roofline_us": result.roofline_us or None,
        **{name: getattr(result, name) for name in ("stale", "slower_us", "profiled_us")},
        **result.service.to_dict(),
        "note": result.note or None,
        **asdict(winner.provenance),
    }


def _cell(value: Any) -> Any:
    if isinstance(value, dict | bool):
        return json.dumps(value)
    return as_text(value) if isinstance(value, str) else value
