"""Any table with m, n and k columns, AITER's among them; and the table that `ascmm shapes` writes."""

import csv
import difflib
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TextIO

from ascmm.errors import InputError
from ascmm.records import Shape
from ascmm.shapes.entries import Defaults, Skip, located
from ascmm.shapes.spreadsheet import as_text, from_text
from ascmm.shapes.table import COMMENT, Header, column_name, read_rows
from ascmm.shapes.text_file import TextFile
from ascmm.shapes.values import FIELDS, parse_size, split_shape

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


def write_shapes(shapes: Iterable[Shape], stream: TextIO) -> None:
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
        positions = _find_columns(header.columns, defaults)
    for line, row in read_records(file, header):
        cells = {field: from_text(row[position]) for field, position in positions.items() if row[position]}
        with located(file.path, line):
            if parse_size(cells.pop("batch", "1"), "the batch") > 1:
                yield Skip("batched", line)
                continue
            shape = cells.pop("shape", "")
            cells |= split_shape(shape) if shape else {}
            yield from defaults.expand(**{field: FIELDS[field](cell) for field, cell in cells.items()})


def read_records(file: TextFile, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold data, as stripped cells, at least one for each column."""
    width = max(position for position, column in enumerate(header.columns, start=1) if column)
    for line, row in read_rows(file, header):
        cells = [cell.strip() for cell in row] + [""] * (width - len(row))
        if not any(cells) or COMMENT.match(cells[0]) or _repeats(header, cells[:width]):
            continue
        if any(cells[len(header.columns) :]):
            with located(file.path, line):
                raise InputError(f"the row has {len(row)} cells, but the header has {width}")
        yield line, cells


def _repeats(header: Header, cells: list[str]) -> bool:
    return all(column_name(cell) == column for cell, column in zip(cells, header.columns, strict=False))


def _find_columns(columns: list[str], defaults: Defaults) -> dict[str, int]:
    positions: dict[str, int] = {}
    for column, field in COLUMNS.items():
        if columns.count(column) > 1:
            raise InputError(f"the header has the column {column!r} twice")
        if column in columns:
            positions.setdefault(field, columns.index(column))

    if positions.keys() >= set("mnk"):
        positions.pop("shape", None)
    for size in "nk" if defaults.m else "mnk":
        if size not in positions and "shape" not in positions:
            raise InputError(f"the header has no column {size!r}" + "; add one, or give --m" * (size == "m"))

    # Other columns are welcome, but a misspelt one would silently give every row the default.
    for field in FIELDS.keys() - positions.keys() - set("mnk") - {"name"}:
        for column in columns:
            if column not in COLUMNS and _is_misspelling(column, column_name(field)):
                raise InputError(f"unknown column {column!r}; did you mean {field!r}? If not, rename it")
    return positions


def _is_misspelling(word: str, right: str) -> bool:
    """Letters swapped, or one added, dropped or changed."""
    close = abs(len(word) - len(right)) <= 1 and difflib.get_close_matches(word, [right], cutoff=0.8)
    return word != "type" and (bool(close) or sorted(word) == sorted(right))
