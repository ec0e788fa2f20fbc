"""Delimited text as tools and spreadsheets save it: finds the header, and gives the rows below it."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from ascmm.shapes.entries import error_at
from ascmm.shapes.text_file import TextFile

DELIMITERS = ",;\t "
HEADER_WITHIN_LINES = 100
COMMENT = re.compile(r"\s*#(?![,;\t])")  # a lone # heads a column of row numbers


@dataclass(frozen=True, slots=True)
class Header:
    line: int
    delimiter: str
    columns: list[str]  # each as `column_name` gives it


def column_name(cell: str) -> str:
    """One spelling for `OP Type`, `op_type` and ` "Op-Type"`."""
    return re.sub(r"""[\s_"'\ufeff-]""", "", cell.lower())


def find_header(head: str, known: Collection[str]) -> Header | None:
    """The line that names the most known columns. What stands above it is a title."""
    candidates = [
        Header(number, delimiter, _columns(line, delimiter))
        for number, line in enumerate(head.split("\n")[:HEADER_WITHIN_LINES], start=1)
        if not COMMENT.match(line)
        for delimiter in DELIMITERS
    ]
    return max(candidates, key=lambda header: len(set(known) & set(header.columns)), default=None)


def read_rows(file: TextFile, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the number of its first line."""
    lines = islice(file.lines(), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in reader:
            yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise error_at(file.path, line, f"cannot split the row; check its quotes ({error})") from None


def _columns(line: str, delimiter: str) -> list[str]:
    cells = next(
        csv.reader(
            [line[: csv.field_size_limit()].replace("\0", "")], delimiter=delimiter, skipinitialspace=True
        ),
        [],
    )
    return [column_name(cell) for cell in cells]
