"""Delimited text as tools and spreadsheets save it: finds the header, and gives the rows below it."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ascmm.shapes.entries import Skip, error_at
from ascmm.shapes.text_file import TextFile

DELIMITERS = ",;\t| "
COMMENT = re.compile(r"#(?![,;\t]|N/A|[A-Z/0]+[!?])")  # not a column of row numbers, or a formula's #REF!
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Header:
    line: int
    delimiter: str
    columns: list[str]  # each as `column_name` gives it


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")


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


def split_rows(path: Path, header: Header, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """The lines below the header as rows of cells, each with the number of its first line."""
    # Without `strict`, a quote that is never closed would silently swallow the rest of the file.
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in reader:
            yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise error_at(path, line, f"cannot split the row; check its quotes ({error})") from None


def read_records(file: TextFile, header: Header) -> Iterator[Record | Skip]:
    """The rows that hold data: not blank rows, Markdown's rules and fences, comments or repeated headers."""
    width = len(header.columns)
    for line, row in split_rows(file.path, header, file.lines(after=header.line)):
        cells = [cell.strip() for cell in row]
        if not "".join(cells).strip("-=:`") or _repeats(header, cells):
            continue
        if COMMENT.match(cells[0]):
            if len(cells) == width > 1 and any(cells[1:]):  # it may be meant as data, with the name `#1`
                yield Skip("commented out with #", line)
        elif _TOTAL.fullmatch(cells[0]):
            yield Skip("a row of totals", line)
        elif any(cells[width:]):
            message = f"the row has {len(cells)} cells, but the header has {width}"
            raise error_at(file.path, line, f"{message}; quote a cell that holds {header.delimiter!r}")
        else:
            yield Record(line, dict(zip(header.columns, cells, strict=False)))


def _repeats(header: Header, cells: list[str]) -> bool:
    return all(column_name(cell) == column for cell, column in zip(cells, header.columns, strict=False))
