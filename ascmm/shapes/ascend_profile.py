"""The Ascend profiler's kernel_details.csv, op_summary_*.csv and database, where each row is one kernel call."""

import re
import sqlite3
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from pathlib import Path
from statistics import median

from ascmm.operations.reach import NOT_A_MATMUL
from ascmm.problems import SIZE_FIELDS, AnyProblem, Origin, Shape
from ascmm.shapes.coverage import Coverage, Portion
from ascmm.shapes.entries import Defaults
from ascmm.shapes.profiled_kernels import NO_SHAPES, may_be_matmul, problem_of
from ascmm.shapes.table import Header, find_header, split_rows
from ascmm.shapes.text_file import SkipRow, TextFile
from ascmm.shapes.values import MAX_DIMENSION, MAX_SHAPES, parse_name

MAX_PROFILE_BYTES = 8 * 2**30
_TYPE_COLUMNS = ("optype", "type")
_TIME_COLUMNS = ("duration(us)", "taskduration(us)")
_TENSOR_COLUMNS = [side + part for side in ("input", "output") for part in ("shapes", "datatypes", "formats")]
# What a profile's folder may hold, best first. They all describe the same calls.
_PROFILE_FILES = ("kernel_details.csv", "op_summary*.csv", "ascend_pytorch_profiler*.db", "msprof*.db")
_TEXTS = ", ".join(
    f"coalesce((SELECT CAST(value AS TEXT) FROM STRING_IDS WHERE id = {column}), 'N/A')"
    for column in ("optype", *_TENSOR_COLUMNS)
)
_TASKS = f"""SELECT CAST((endNs - startNs) / 1000.0 AS TEXT), {_TEXTS}
             FROM COMPUTE_TASK_INFO LEFT JOIN TASK USING (globalTaskId)"""

KernelCall = tuple[int, str, str, Sequence[str]]  # its line, its time, its operator, the cells of `_TENSOR_COLUMNS`


def find_profiles(folder: Path) -> list[Path]:
    """One for each rank or run that the folder holds."""
    for name in _PROFILE_FILES:
        if found := sorted(path for depth in range(4) for path in folder.glob("*/" * depth + name)):
            return found
    return []


def read_database(file: TextFile) -> list[Shape]:
    try:
        with closing(sqlite3.connect(f"{file.path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            rows = enumerate(database.execute(_TASKS), start=1)
            return _shapes(file, ((row, time or "", op, tensors) for row, (time, op, *tensors) in rows))
    except sqlite3.Error as error:
        message = f"this database is no whole Ascend profile with shapes ({error}); give kernel_details.csv of level 1"
        raise file.error(message) from None


def read(file: TextFile, _defaults: Defaults) -> list[Shape] | None:
    header = find_header(file.first_lines, [*_TYPE_COLUMNS, *_TIME_COLUMNS, *_TENSOR_COLUMNS])
    columns = set(header.columns)
    if columns.isdisjoint(_TYPE_COLUMNS) or columns.isdisjoint(["inputshapes", *_TIME_COLUMNS]):
        return None
    if "inputshapes" not in columns:
        raise file.error(NO_SHAPES)
    if missing := [column for column in _TENSOR_COLUMNS if column not in columns]:
        raise file.error(f"the profile has no column {missing[0]!r}", header.line)
    return _shapes(file, _calls(file, header))


def _calls(file: TextFile, header: Header) -> Iterator[KernelCall]:
    """Not by `read_table`, which is too slow for millions of rows."""
    type_at, time_at = (_position(header, columns) for columns in (_TYPE_COLUMNS, _TIME_COLUMNS))
    tensors_at = [header.columns.index(column) for column in _TENSOR_COLUMNS]
    tensors_of, last = itemgetter(*tensors_at), max(tensors_at)
    for line, row in split_rows(file, header, islice(file.stream_lines(MAX_PROFILE_BYTES), header.line, None)):
        if type_at < len(row) and (op := row[type_at].strip()):
            yield line, row[time_at] if time_at < len(row) else "", op, tensors_of(row) if last < len(row) else ()


def _shapes(file: TextFile, calls: Iterable[KernelCall]) -> list[Shape]:
    # Equal calls are gathered as they stream by, so that each is worked out once.
    alike: dict[tuple[str, ...], tuple[int, array[float]]] = {}  # the line of the first, and the times of all
    for line, time, op, tensors in calls:
        if (key := (op, *tensors) if may_be_matmul(op) else (op,)) not in alike:
            alike[key] = line, array("d")
            if len(alike) > MAX_SHAPES:
                raise file.error(f"over the limit of {MAX_SHAPES:,} different calls", line)
        alike[key][1].append(_duration_us(time))

    shapes, work = [], []
    times_us: dict[AnyProblem, array[float]] = defaultdict(lambda: array("d"))
    for (op, *tensors), (line, own_us) in alike.items():
        name, sum_us = parse_name(op), sum(own_us)
        if not may_be_matmul(op):
            work.append(Portion(name, sum_us, why_not=NOT_A_MATMUL))
            continue
        try:
            problem = problem_of(op, tensors)
            if max(getattr(problem, size) for size in SIZE_FIELDS) > MAX_DIMENSION:
                raise SkipRow(f"a size is over the limit of {MAX_DIMENSION:,}")
        except SkipRow as reason:
            file.skip(str(reason), line, len(own_us), sum_us)
            work.append(Portion(name, sum_us, why_not=str(reason)))
        else:
            shapes.append(Shape(problem, name, len(own_us)))
            work.append(Portion(name, sum_us, problem))
            times_us[problem].extend(filter(None, own_us))
    if work and not shapes and not file.skipped:
        raise file.error("this profile holds no matmul, so there is nothing to tune")
    if total_us := sum(each.amount for each in work):
        file.coverage.append(Coverage(str(file.path), "the kernel time", work))
    origins = {
        problem: Origin(profiled_us=median(times), profiled_sum_us=sum(times), profile_total_us=total_us)
        for problem, times in times_us.items()
        if times
    }
    return [replace(shape, origin=origins.get(shape.problem, Origin())) for shape in shapes]


def _position(header: Header, names: tuple[str, ...]) -> int:
    """Of the first of these columns that the header has; if it has none, past the end of any row."""
    return next((header.columns.index(name) for name in names if name in header.columns), sys.maxsize)


def _duration_us(cell: str) -> float:
    """0 for a cell such as N/A. A spreadsheet may have saved it with a decimal comma, or with thousands marked."""
    try:
        duration = float(cell)
    except ValueError:
        number = re.fullmatch(r"(\d[\d.,]*?)(?:[.,](\d+))?", re.sub(r"[\s']", "", cell))
        duration = float(f"{re.sub('[.,]', '', number[1])}.{number[2] or 0}") if number else 0.0
    return duration if 0 < duration < 1e15 else 0.0
