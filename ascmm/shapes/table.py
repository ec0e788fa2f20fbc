"""Delimited text as tools and spreadsheets save it: finds the header, and gives the rows below it."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, TypeVar

from ascmm.errors import InputError
from ascmm.shapes.text_file import COMMENT, YAML_LINE, SkipRow, TextFile

T = TypeVar("T")
Cells = dict[str, str]  # of one row, by `column_name`. A column that the table lacks is empty

DELIMITERS = ",;\t| "
_TOTAL = re.compile(r"((grand |sub)?totals?|合计|总计|小计|汇总)[:\N{FULLWIDTH COLON}]?", re.IGNORECASE)
# The apostrophe is escaped too, so that `from_text` undoes `as_text` for every string.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@']")


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]  # each as `column_name` gives it


def as_text(text: str) -> str:
    """The cell to write so that a spreadsheet does not run this text as a formula: `'=cmd()` for `=cmd()`."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_text(cell: str) -> str:
    """The text that `as_text` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def column_name(cell: str) -> str:
    """One spelling for `OP Type`, `op_type` and ` "Op-Type"`."""
    return re.sub(r"""[\s_"'\ufeff-]""", "", unicodedata.normalize("NFKC", cell).lower())


def find_header(lines: dict[int, str], known: Collection[str]) -> Header:
    """Of these numbered lines, the one that names the most known columns. The lines above it are a title."""
    candidates = [
        Header(number, delimiter, _columns(line, delimiter))
        for number, line in lines.items()
        if not YAML_LINE.match(line)
        for delimiter in DELIMITERS
    ]

    def score(header: Header) -> tuple[int, int]:
        return len(set(header.columns).intersection(known)), -len(set(header.columns).difference(known))

    best = max(candidates, key=score, default=Header(0, ",", []))
    # Where an old file and a newer one were joined, the first header has only some of the best one's columns.
    shorter = (each for each in candidates if len(set(each.columns)) >= 3 and set(each.columns) <= set(best.columns))
    return next((each for each in shorter if each.line < best.line), best)


def _columns(line: str, delimiter: str) -> list[str]:
    [cells] = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [column_name(cell) for cell in cells]


def split_rows(file: TextFile, header: Header, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """The lines below the header as rows of cells, each with the number of its first line."""
    # Without `strict`, a quote that is never closed would silently swallow the rest of the file.
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in reader:
            yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise file.error(f"cannot split the row; check its quotes ({error})", line) from None


def read_table(file: TextFile, header: Header, read_row: Callable[[Cells], T]) -> Iterator[T]:
    """What `read_row` makes of each row. It may raise SkipRow, or an InputError, which gets the row's line."""
    columns = header.columns
    for line, row in split_rows(file, header, file.lines(after=header.line)):
        cells = [cell.strip() for cell in row]
        if not "".join(cells).strip("-=:`"):  # blank, or a rule or a fence of Markdown
            continue
        if column_name(cells[0]) in columns and set(columns) - {""} <= set(names := list(map(column_name, cells))):
            columns = names  # a header again, as where files are joined
            continue
        named = defaultdict(str, zip(columns, cells, strict=False))
        # Our exports start each row with its name, which may be anything.
        is_exported = columns[0] == "name" and named["outdtype"] and named["layout"]
        if COMMENT.match(cells[0]) and not is_exported:
            if len(cells) == len(columns) > 1 and any(cells[1:]):  # it may be meant as data, with the name `#1`
                file.skip("commented out with #", line)
            continue
        with file.at(line):
            if _TOTAL.fullmatch(cells[0]) and not (columns[0] == "name" and named["dtype"]):
                raise SkipRow("a row of totals")
            widths = f"the row has {len(cells)} cells, but the header has {len(columns)}"
            if any(cells[len(columns) :]):
                raise InputError(f"{widths}; quote a cell that holds {header.delimiter!r}")
            # In GBK, the second byte of a character can be that of a bar. So a misread accent can join two cells.
            if header.delimiter == "|" and len(cells) < len(columns) and not "".join(cells).isascii():
                raise InputError(f"{widths}; add those that it lacks, and save the file as UTF-8")
            yield read_row(named)
