"""The Ascend profiler's kernel_details.csv and op_summary_*.csv, where each row is one kernel call."""

import re
import sys
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter

from ascmm.records import Shape
from ascmm.shapes.ascend_operators import NO_SHAPES, may_be_matmul, work_out
from ascmm.shapes.coverage import NOT_A_MATMUL, Coverage, Portion
from ascmm.shapes.table import Header, find_header, split_rows
from ascmm.shapes.text_file import SkipRow, TextFile, error_at
from ascmm.shapes.values import MAX_SHAPES, Defaults, parse_name

MAX_PROFILE_BYTES = 8 * 2**30
_TYPE_COLUMNS = ("optype", "type")
_TIME_COLUMNS = ("duration(us)", "taskduration(us)")
_TENSOR_COLUMNS = [side + part for side in ("input", "output") for part in ("shapes", "datatypes", "formats")]

Call = tuple[str, ...]  # an operator's type, and for a matmul the cells of `_TENSOR_COLUMNS`


def read(file: TextFile, _defaults: Defaults) -> list[Shape] | None:
    header = find_header(file.first_lines, [*_TYPE_COLUMNS, *_TIME_COLUMNS, *_TENSOR_COLUMNS])
    columns = set(header.columns)
    if columns.isdisjoint(_TYPE_COLUMNS) or columns.isdisjoint(["inputshapes", *_TIME_COLUMNS]):
        return None
    if "inputshapes" not in columns:
        raise error_at(file.path, None, NO_SHAPES)
    if missing := [column for column in _TENSOR_COLUMNS if column not in columns]:
        raise error_at(file.path, header.line, f"the profile has no column {missing[0]!r}")

    shapes, work = [], []
    for (op, *tensors), calls in _total_calls(file, header).items():
        name = parse_name(op)
        if not may_be_matmul(op):
            work.append(Portion(name, calls.time_us, why_not=NOT_A_MATMUL))
            continue
        try:
            shapes.append(Shape(work_out(op, tensors), name, calls.count))
            work.append(Portion(name, calls.time_us, shapes[-1].problem))
        except SkipRow as reason:
            file.skip(str(reason), calls.first_line, calls.count)
            work.append(Portion(name, calls.time_us, why_not=str(reason)))
    if any(each.amount for each in work):
        file.coverage.append(Coverage(str(file.path), "the kernel time", work))
    return shapes


@dataclass(slots=True)
class _Calls:
    first_line: int
    count: int = 0
    time_us: float = 0.0


def _total_calls(file: TextFile, header: Header) -> dict[Call, _Calls]:
    """Equal calls are added up as they stream by, so that each is worked out once."""
    type_at, time_at = (_position(header, columns) for columns in (_TYPE_COLUMNS, _TIME_COLUMNS))
    tensor_cells = itemgetter(*map(header.columns.index, _TENSOR_COLUMNS))
    width = 1 + max(map(header.columns.index, _TENSOR_COLUMNS))
    totals: dict[Call, _Calls] = {}
    for line, row in split_rows(file, header, islice(file.stream_lines(MAX_PROFILE_BYTES), header.line, None)):
        if len(row) <= type_at or not (op := row[type_at].strip()):
            continue
        call = (op, *tensor_cells(row)) if len(row) >= width and may_be_matmul(op) else (op,)
        if (calls := totals.get(call)) is None:
            calls = totals[call] = _Calls(line)
            if len(totals) > MAX_SHAPES:
                raise error_at(file.path, line, f"over the limit of {MAX_SHAPES:,} different calls")
        calls.count += 1
        if time_at < len(row):
            calls.time_us += _duration_us(row[time_at])
    return totals


def _position(header: Header, names: tuple[str, ...]) -> int:
    """Past the end of any row, if the header has none of these."""
    return next((header.columns.index(name) for name in names if name in header.columns), sys.maxsize)


def _duration_us(cell: str) -> float:
    """0 for a cell such as N/A. A spreadsheet may have saved it with a decimal comma, or with thousands marked."""
    try:
        duration = float(cell)
    except ValueError:
        number = re.fullmatch(r"(\d[\d.,]*?)(?:[.,](\d+))?", re.sub(r"[\s']", "", cell))
        duration = float(f"{re.sub('[.,]', '', number[1])}.{number[2] or 0}") if number else 0.0
    return duration if 0 < duration < 1e15 else 0.0
