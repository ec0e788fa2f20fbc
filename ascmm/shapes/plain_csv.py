"""Any table with m, n and k columns, AITER's among them; and the table that `ascmm shapes` writes."""

import csv
import difflib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from reprlib import repr as brief
from typing import IO

from ascmm.errors import InputError
from ascmm.records import Shape
from ascmm.shapes.entries import Defaults, Skip, located
from ascmm.shapes.spreadsheet import as_text, from_text
from ascmm.shapes.table import Header, column_name, read_records
from ascmm.shapes.text_file import TextFile
from ascmm.shapes.values import FIELDS, parse_size, split_shape

log = logging.getLogger(__name__)

# Each column that is read, and the field that it fills. Of two columns for one field, the earlier counts.
COLUMNS = {column_name(field): field for field in FIELDS} | {
    "shape": "shape",
    "mxnxk": "shape",
    "qdtypea": "dtype",
    "qdtypew": "dtype",
    "indtype": "dtype",
    "inputdtype": "dtype",
    "datatype": "dtype",
    "precision": "dtype",
    "outputdtype": "out_dtype",
    "hasbias": "bias",
    "calls": "count",
    "b": "batch",
    "batchcount": "batch",
}


def write_shapes(shapes: Iterable[Shape], stream: IO[str]) -> None:
    """Write a header and a row for each shape. `read_shapes` reads it back, also when several are joined."""
    writer = csv.DictWriter(stream, list(FIELDS), lineterminator="\n")
    writer.writeheader()
    for shape in shapes:
        text = {"bias": str(shape.problem.bias).lower(), "name": as_text(shape.name)}
        writer.writerow(asdict(shape.problem) | text | {"count": shape.count})


def matches(header: Header) -> bool:
    """Two of the three sizes make a header, so that the third can be reported as missing."""
    fields = {COLUMNS.get(column) for column in header.columns}
    return "shape" in fields or len(fields & set("mnk")) >= 2


def read(file: TextFile, header: Header, defaults: Defaults) -> Iterator[Shape | Skip]:
    with located(file.path, header.line):
        columns = _choose_columns(header.columns, defaults)
    if ignored := [column for column in header.columns if column and column not in columns.values()]:
        log.info("%s: ignored the columns %s", file.path, brief(ignored))
    for record in read_records(file, header):
        if isinstance(record, Skip):
            yield record
            continue
        cells = {field: from_text(record[column]) for field, column in columns.items() if record[column]}
        with located(file.path, record.line):
            if "batch" in cells and parse_size(cells.pop("batch"), "the batch") > 1:
                yield Skip("batched", record.line)
                continue
            if "shape" in cells:
                cells |= split_shape(cells.pop("shape"))
            yield from defaults.expand(**{field: FIELDS[field](cell) for field, cell in cells.items()})


def _choose_columns(present: list[str], defaults: Defaults) -> dict[str, str]:
    """The column to read for each field."""
    columns: dict[str, str] = {}
    for column, field in COLUMNS.items():
        if present.count(column) > 1:
            raise InputError(f"the header has the column {column!r} twice")
        if column in present:
            columns.setdefault(field, column)

    if columns.keys() >= set("mnk"):
        columns.pop("shape", None)
    for size in "nk" if defaults.m else "nkm":
        if size not in columns and "shape" not in columns:
            raise InputError(f"the header has no column {size!r}" + "; add one, or give --m" * (size == "m"))

    # Other columns are welcome, but a misspelt one would silently give every row the default.
    for field in ("dtype", "out_dtype", "count", "bias", "layout"):
        for column in present:
            if field not in columns and column not in COLUMNS and _is_misspelling(column, column_name(field)):
                raise InputError(f"unknown column {column!r}; did you mean {field!r}? If not, rename it")
    return columns


def _is_misspelling(word: str, right: str) -> bool:
    """Letters swapped, or one added, dropped or changed."""
    close = abs(len(word) - len(right)) <= 1 and difflib.get_close_matches(word, [right], cutoff=0.8)
    return word != "type" and (bool(close) or sorted(word) == sorted(right))
