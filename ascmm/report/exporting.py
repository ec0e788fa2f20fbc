"""Publishes the winners: as a snapshot for servers, or as CSV or JSON for other tools."""

import csv
import io
import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ascmm.db.files import publish, refuse_to_replace
from ascmm.db.store import Store
from ascmm.records import Problem, Provenance, Target
from ascmm.report.results import Result, stored_results
from ascmm.shapes.table import as_text

_FIGURES = ("config", "latency_us", "spread_us", "baseline_us", "vendor_us", "bounding_pipe", "tied")
_COLUMNS = [
    "name",
    *(field.name for field in fields(Problem)),
    "count",
    *(field.name for field in fields(Target)),
    "simulated",
    *_FIGURES,
    "roofline_us",
    "stale",
    "slower_us",
    *(field.name for field in fields(Provenance)),
]


def export(db: Path | str, output: Path | str) -> int:
    """Write the winners to `output`, in the format that its name asks for, and say how many.

    A reader of `output` sees the old file or the new one, never a part.
    """
    output = Path(output)
    to_text = {".csv": _to_csv, ".json": to_json}.get(output.suffix.lower())
    with Store(db, read_only=True) as store:
        refuse_to_replace(output, [store.path], snapshot=not to_text)
        results = stored_results(store)
        publish(output, to_text(results) if to_text else store.snapshot())
    return len(results)


def to_json(results: list[Result]) -> str:
    return json.dumps({"results": [_record(result) for result in results]}, indent=2) + "\n"


def _to_csv(results: list[Result]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_COLUMNS, *(map(_cell, _record(result).values()) for result in results)])
    return text.getvalue()


def _record(result: Result) -> dict[str, Any]:
    winner = result.winner
    values = asdict(winner.problem) | asdict(winner.target) | asdict(winner.provenance)
    values |= {name: getattr(winner, name) for name in _FIGURES}
    values |= {name: getattr(result, name) for name in ("name", "count", "roofline_us", "stale", "slower_us")}
    values["simulated"] = winner.target.simulated
    return {name: values[name] for name in _COLUMNS}


def _cell(value: Any) -> Any:
    if isinstance(value, dict | bool):
        return json.dumps(value)
    return as_text(value) if isinstance(value, str) else value
