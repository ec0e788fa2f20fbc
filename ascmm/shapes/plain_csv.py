"""Any table with m, n and k columns, AITER's among them; and the table that `ascmm shapes` writes."""

import csv
import difflib
import io
import logging
import re
from collections.abc import Iterable, Iterator
from functools import partial
from reprlib import repr as brief
from typing import IO

from ascmm.errors import InputError
from ascmm.problems import OPTION_FIELDS, Shape
from ascmm.shapes.entries import CALL_FIELDS, COLUMNS, PARSERS, TIME_FIELDS, Defaults, Sweep
from ascmm.shapes.table import Cells, Header, as_text, column_name, find_header, from_text, read_table
from ascmm.shapes.text_file import YAML_LINE, SkipRow, TextFile
from ascmm.shapes.values import TIMES, split_shape

log = logging.getLogger(__name__)

_WRITTEN = (*"mnk", *OPTION_FIELDS, *CALL_FIELDS)
_OTHER_WORDS = ("type", "group", "match", "patch")  # close to a field's name, but no misspelling of it
_BLAS_COLUMNS = {"transa", "transb", "lda", "atype"}
COLUMN_MAJOR = (
    "They are column-major, and are not read. Give TunableOp's file, or a CSV in which m and n are swapped, "
    "as are transA and transB"
)
_BARE_SHAPE = re.compile(rf'"?[-\d.]+({TIMES}[-\d.]+)+"?')


def write_shapes(shapes: Iterable[Shape], stream: IO[str]) -> None:
    """Write a header and a row for each shape. `read_shapes` reads it back, also when several are joined."""
    shapes = list(shapes)
    times = TIME_FIELDS if any(shape.origin.profiled_us for shape in shapes) else ()
    writer = csv.DictWriter(stream, [*_WRITTEN, *times], lineterminator="\n", extrasaction="ignore")
    writer.writeheader()
    for shape in shapes:
        row = shape.problem.to_dict() | {field: getattr(shape, field) for field in CALL_FIELDS}
        row |= {field: (time_us := getattr(shape.origin, field)) and f"{time_us:.12g}" for field in times}
        row["name"] = as_text(shape.name)
        writer.writerow({field: str(cell).lower() if isinstance(cell, bool) else cell for field, cell in row.items()})


def text_to_append(shapes: Iterable[Shape], first_line: str) -> str:
    """What adds these shapes to a file of `write_shapes` that starts with this line, or that is empty."""
    text = io.StringIO()
    write_shapes(shapes, text)
    header, _, rows = text.getvalue().partition("\n")
    return rows if header == first_line.rstrip() else text.getvalue()


def read(file: TextFile, defaults: Defaults) -> Iterator[Sweep] | None:
    if not (header := _header(file)):
        return None
    if _BLAS_COLUMNS.issubset(header.columns):
        raise file.error(f"these are results of hipblaslt-bench or rocblas-bench. {COLUMN_MAJOR}", header.line)
    with file.at(header.line):
        columns = _choose_columns(header.columns, defaults)
    if ignored := [column for column in header.columns if column and column not in columns.values()]:
        log.info("%s: ignored the columns %s", file.path, brief(ignored))
    # A header further down may add columns.
    columns = {field: column_name(field) for field in _WRITTEN if column_name(field) not in header.columns} | columns
    return read_table(file, header, partial(_entry, columns, defaults))


def _header(file: TextFile) -> Header | None:
    if _names_sizes(header := find_header(file.first_lines, COLUMNS)):
        return header
    for number, line in list(file.first_lines.items())[:2]:  # the first may be a title
        if YAML_LINE.match(line):
            return None
        if _BARE_SHAPE.fullmatch(line.strip()):
            return Header(number - 1, ",", ["shape"])
    # numpy.savetxt writes its header as a comment.
    above = list(enumerate(file.head.split("\n"), start=1))[: min(file.first_lines) - 1][-100:]
    header = find_header({number: line.strip().lstrip("#") for number, line in above}, COLUMNS)
    return header if _names_sizes(header) else None


def _names_sizes(header: Header) -> bool:
    """Two of the three sizes make a header, so that the third can be reported as missing."""
    fields = {COLUMNS.get(column) for column in header.columns}
    return "shape" in fields or len(fields & set("mnk")) >= 2


def _entry(columns: dict[str, str], defaults: Defaults, row: Cells) -> Sweep:
    cells = {field: from_text(row[column]) for field, column in columns.items() if row[column]}
    if row["operation"] and cells.keys().isdisjoint(["n", "shape"]):  # a user's kernel, in an export
        raise SkipRow("not a matmul")
    if "shape" in cells:
        cells |= split_shape(cells.pop("shape"))
    return defaults.expand(**{field: PARSERS[field](cell) for field, cell in cells.items()})


def _choose_columns(present: list[str], defaults: Defaults) -> dict[str, str]:
    """The column to read for each field."""
    columns: dict[str, str] = {}
    for column, field in COLUMNS.items():
        if present.count(column) > 1:
            raise InputError(f"the header has the column {column!r} twice")
        if column in present:
            columns.setdefault(field, column)

    if "dtype" not in columns and columns.get("weight_dtype") == "qdtypew":  # AITER quantises both operands alike
        columns["dtype"] = columns.pop("weight_dtype")
    if columns.keys() >= set("mnk"):
        columns.pop("shape", None)
    for size in "nk" if "m" in defaults else "nkm":
        if size not in columns and "shape" not in columns:
            raise InputError(f"the header has no column {size!r}" + "; add one, or give --m" * (size == "m"))

    # Other columns are welcome, but a misspelt one would silently give every row the default.
    for field in [field for field in PARSERS if field not in (*columns, *"mnk", "name", *TIME_FIELDS)]:
        for column in present:
            if column not in COLUMNS and _is_misspelling(column, column_name(field)):
                raise InputError(f"unknown column {column!r}; did you mean {field!r}? If not, rename it")
    return columns


def _is_misspelling(word: str, right: str) -> bool:
    """Letters swapped, or one added, dropped or changed."""
    cutoff = 0.8 if word.isascii() else 0.75  # GBK can join a no-break space and a first letter into one character
    close = abs(len(word) - len(right)) <= 1 and difflib.get_close_matches(word, [right], cutoff=cutoff)
    return word not in _OTHER_WORDS and (bool(close) or sorted(word) == sorted(right))
