"""Delimited text as tools and spreadsheets save it: finds the header, and gives the rows below it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ascmm.shapes.entries import error_at
from ascmm.shapes.text_file import TextFile

DELIMITERS = ",;\t "
COMMENT = re.compile(r"#(?![,;\t]|N/A|[A-Z/0]+[!?])")  # not a column of row numbers, or a formula's #REF!


@dataclass(frozen=True, slots=True)
class Header:
    line: int
    delimiter: str
    columns: list[str]  # each as `column_name` gives it


def column_name(cell: str) -> str:
    """One spelling for `OP Type`, `op_type` and ` "Op-Type"`."""
    return re.sub(r"""[\s_"'\ufeff-]""", "", cell.lower())


def find_header(lines: dict[int, str], known: set[str]) -> Header:
    """Of these numbered lines, the one that names the most known columns. Above it is only a title."""
    candidates = (
        Header(number, delimiter, _columns(line, delimiter))
        for number, line in lines.items()
        for delimiter in DELIMITERS
    )

    def score(header: Header) -> tuple[int, int]:
        return len(known.intersection(header.columns)), -len(set(header.columns) - known)

    return max(candidates, key=score, default=Header(0, ",", []))


def _columns(line: str, delimiter: str) -> list[str]:
    [cells] = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [column_name(cell) for cell in cells]


def read_rows(file: TextFile, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header as it stands, with the number of its first line."""
    lines = islice(file.lines(), header.line, None)
    # Without `strict`, a quote that is never closed would silently swallow the rest of the file.
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in reader:
            yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise error_at(file.path, line, f"cannot split the row; check its quotes ({error})") from None


def read_records(file: TextFile, header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's filled cells, by column. Blank rows, comments and repeated headers are left out."""
    width = len(header.columns)
    for line, row in read_rows(file, header):
        cells = [cell.strip() for cell in row]
        record = {column: cell for column, cell in zip(header.columns, cells, strict=False) if cell}
        if not any(cells) or COMMENT.match(cells[0]):
            continue
        if any(cells[width:]):
            message = f"the row has {len(cells)} cells, but the header has {width}"
            raise error_at(file.path, line, f"{message}; quote a cell that holds {header.delimiter!r}")
        if any(column_name(cell) != column for column, cell in record.items()):
            yield line, record
