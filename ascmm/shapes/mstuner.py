"""The results of CATLASS's msTuner, where each row is one candidate kernel."""

from collections.abc import Iterator

from ascmm.records import Problem, Shape
from ascmm.shapes.dtypes import parse_dtype
from ascmm.shapes.entries import Defaults, Skip, located
from ascmm.shapes.table import Header, Record, read_records
from ascmm.shapes.text_file import TextFile
from ascmm.shapes.values import parse_size

# CATLASS's B is [K, N], so a column-major B is a weight stored as [N, K].
_LAYOUTS = {"row": "kn", "padding_row_major": "kn", "column": "nk", "padding_column_major": "nk"}
_LAYOUTS |= {"zn": "nz", "nz": "nz"}


def matches(header: Header) -> bool:
    return set(header.columns) >= {*"mnkabc", "description"}


def read(file: TextFile, header: Header, defaults: Defaults) -> Iterator[Shape | Skip]:
    """Many candidates for one shape are not many calls, so each shape counts once."""
    seen = set()
    for record in read_records(file, header):
        if isinstance(record, Skip):
            yield record
        elif "grouped" in record["description"].lower():
            yield Skip("grouped", record.line)
        else:
            with located(file.path, record.line):
                problem = _read_problem(record, defaults)
            if problem not in seen:
                seen.add(problem)
                yield Shape(problem)


def _read_problem(record: Record, defaults: Defaults) -> Problem:
    """An operand is written as `fp16:row`."""
    m, n, k = (parse_size(record[size], size) for size in "mnk")
    dtype, out_dtype = (parse_dtype(record[operand].partition(":")[0]) for operand in "ac")
    layout = _LAYOUTS.get(record["b"].partition(":")[2].lower(), defaults.layout)
    return Problem(m, n, k, dtype, out_dtype, layout=layout)
