"""The Ascend profiler's kernel_details.csv and op_summary_*.csv, where each row is one kernel call."""

import re
from collections import Counter
from itertools import islice
from math import prod
from operator import itemgetter
from typing import NamedTuple

from ascmm.records import Problem, Shape
from ascmm.shapes.table import find_header, split_rows
from ascmm.shapes.text_file import SkipRow, TextFile, error_at
from ascmm.shapes.values import MAX_DIMENSION, MAX_SHAPES, Defaults, recorded_dtype

MAX_PROFILE_BYTES = 8 * 2**30
_TYPE_COLUMNS = ("optype", "type")
_TIME_COLUMNS = ("duration(us)", "taskduration(us)")
_TENSOR_COLUMNS = [side + part for side in ("input", "output") for part in ("shapes", "datatypes", "formats")]

NO_SHAPES = (
    "no shapes were recorded, as at profiler level 0. Profile again at level 1 or above, with "
    "torch_npu.profiler._ExperimentalConfig(profiler_level=ProfilerLevel.Level1) or msprof --task-time=l1"
)

_MAYBE_MATMUL = re.compile(r"matmul|gemm|^\s*n/a\s*$", re.IGNORECASE)
# Operators that compute one x @ weight, with those two as their first inputs.
_LINEAR = re.compile(r"((fused)?matmul|gemm|(weight)?quant(batch)?matmul)(v\d)?")


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    format: str

    @property
    def is_nz(self) -> bool:
        return "NZ" in self.format

    def matrix(self) -> tuple[int, range, range]:
        """The batch, and the rows and columns that it may have: NZ shows them padded to whole fractals."""
        if self.is_nz and len(self.shape) >= 4:
            *batch, across, down, height, width = self.shape
            return prod(batch), _padded_to(down * height, height), _padded_to(across * width, width)
        *batch, rows, columns = (1, *self.shape)
        return prod(batch), range(rows, rows + 1), range(columns, columns + 1)


def read(file: TextFile, _defaults: Defaults) -> list[Shape] | None:
    """Calls are counted as they stream by, and each different one is worked out once."""
    header = find_header(file.first_lines, [*_TYPE_COLUMNS, *_TIME_COLUMNS, *_TENSOR_COLUMNS])
    columns = set(header.columns)
    if columns.isdisjoint(_TYPE_COLUMNS) or columns.isdisjoint(["inputshapes", *_TIME_COLUMNS]):
        return None
    if "inputshapes" not in header.columns:
        raise error_at(file.path, None, NO_SHAPES)
    if missing := [column for column in _TENSOR_COLUMNS if column not in header.columns]:
        raise error_at(file.path, header.line, f"the profile has no column {missing[0]!r}")
    type_at = next(header.columns.index(column) for column in _TYPE_COLUMNS if column in header.columns)
    tensor_cells = itemgetter(*map(header.columns.index, _TENSOR_COLUMNS))
    width = 1 + max(map(header.columns.index, _TENSOR_COLUMNS))

    calls: Counter[tuple[str, ...]] = Counter()
    first_lines: dict[tuple[str, ...], int] = {}
    lines = islice(file.stream_lines(MAX_PROFILE_BYTES), header.line, None)
    for line, row in split_rows(file, header, lines):
        if len(row) <= type_at or not _MAYBE_MATMUL.search(row[type_at]):
            continue
        if reason := _why_not_linear(row[type_at].strip().lower()):
            file.skip(reason, line)
        elif len(row) < width:
            file.skip("the row is cut short", line)
        else:
            call = (row[type_at].strip(), *tensor_cells(row))
            calls[call] += 1
            first_lines.setdefault(call, line)
            if len(calls) > MAX_SHAPES:
                raise error_at(file.path, line, f"over the limit of {MAX_SHAPES:,} different matmuls")

    shapes = []
    for call, count in calls.items():
        with file.at(first_lines[call], count):
            shapes.append(Shape(_work_out(call[0], _tensors(*call[1:4]), _tensors(*call[4:])), call[0], count))
    return shapes


def _why_not_linear(op: str) -> str:
    if _LINEAR.fullmatch(op):
        return ""
    reasons = {"n/a": NO_SHAPES, "grouped": "grouped: the rows of each expert are not recorded", "batch": "batched"}
    other = "a custom or fused kernel: the roles of its operands are unknown"
    return next((reason for word, reason in reasons.items() if word in op), other)


def _tensors(shapes: str, dtypes: str, formats: str) -> list[_Tensor]:
    columns = [re.sub(r'[\s"]', "", cell).upper().split(";") for cell in (shapes, dtypes, formats)]
    if columns[0][0] in ("", "N/A"):
        raise SkipRow(NO_SHAPES)
    if not all(re.fullmatch(r"(-?\d{1,12}(,-?\d{1,12}){0,8})?", shape) for shape in columns[0]):
        raise SkipRow("inconsistent: its shapes cannot be read")
    return [
        _Tensor(tuple(int(size) for size in shape.split(",") if size), dtype, format)
        for shape, dtype, format in zip(*columns, strict=False)
    ]


def _work_out(op: str, inputs: list[_Tensor], outputs: list[_Tensor]) -> Problem:
    if len(inputs) < 2 or not inputs[1].shape:
        raise SkipRow("inconsistent: it has fewer than two inputs")
    x, weight, y = inputs[0], inputs[1], outputs[0]
    if min(*x.shape, *weight.shape, *y.shape) < 1:
        raise SkipRow("a size is zero, or was not recorded")
    m, n, k, layout = _fit(x, weight, y)
    if max(m, n, k) > MAX_DIMENSION:
        raise SkipRow(f"a size is over the limit of {MAX_DIMENSION:,}")
    dtypes = recorded_dtype(x.dtype), recorded_dtype(y.dtype)
    return Problem(m, n, k, *dtypes, _has_bias(op.lower(), inputs, m, n), "nz" if weight.is_nz else layout)


def _fit(x: _Tensor, weight: _Tensor, y: _Tensor) -> tuple[int, int, int, str]:
    """M, N, K and the weight's layout. The profile records no transposes, so the output's shape decides."""
    (x_batch, *x_sides), (weight_batch, *weight_sides), (y_batch, y_m, y_n) = map(_Tensor.matrix, (x, weight, y))
    if weight_batch > 1:
        raise SkipRow("batched")
    # A square weight fits both ways, and is taken as a linear layer's.
    for x_m, x_k in x_sides, x_sides[::-1]:
        for layout, (weight_n, weight_k) in ("nk", weight_sides), ("kn", weight_sides[::-1]):
            m, n, k = _common(x_m, y_m), _common(weight_n, y_n), _common(x_k, weight_k)
            if m and n and k and x_batch == y_batch:
                return x_batch * m, n, k, layout
    raise SkipRow("inconsistent: no transposition of the inputs gives the output")


def _has_bias(op: str, inputs: list[_Tensor], m: int, n: int) -> bool:
    """Quantised matmuls take scales first, and some profiles leave out the optional inputs not given."""
    if op.startswith("weightquant"):
        candidates = inputs[6:7]
    elif op.startswith("quant"):
        candidates = [tensor for tensor in inputs[3:] if tensor.shape]
        if candidates and (candidates[-1].shape, candidates[-1].dtype) == ((m,), "FLOAT"):
            candidates.pop()  # the scale of each token, which is as long as a bias when M = N
    else:
        candidates = inputs[2:3]
    return any(tensor.shape in ((n,), (1, n)) for tensor in candidates)


def _padded_to(size: int, step: int) -> range:
    return range(size - step + 1, size + 1)


def _common(first: range, second: range) -> int:
    """The largest size that both allow, or 0."""
    size = min(first[-1], second[-1])
    return size if size in first and size in second else 0
