"""The Ascend profiler's kernel_details.csv, op_summary_*.csv and database, where each row is one kernel call."""

import re
import sqlite3
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from itertools import islice, product
from math import prod
from operator import itemgetter
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ascmm.operations.reach import NOT_A_MATMUL
from ascmm.problems import SIZE_FIELDS, AnyProblem, Origin, Problem, Shape
from ascmm.schemes import find_scheme
from ascmm.shapes.coverage import Coverage, Portion
from ascmm.shapes.entries import Defaults
from ascmm.shapes.table import Header, find_header, split_rows
from ascmm.shapes.text_file import SkipRow, TextFile
from ascmm.shapes.values import MAX_DIMENSION, MAX_SHAPES, parse_name, recorded_dtype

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

NO_SHAPES = (
    "no shapes were recorded, as at profiler level 0. Profile again at level 1 or above, with "
    "torch_npu.profiler._ExperimentalConfig(profiler_level=ProfilerLevel.Level1) or msprof --task-time=l1"
)

# torch_npu names a kernel after its call, its launcher and its operator: aclnnMm_MatMulCommon_MatMulV2.
_CALLERS = re.compile(r"^aclnn[a-z\d]+_([a-z\d]+_)?(?=[a-z]*(matmul|gemm))")
# A compiled kernel's name goes on with its formats, dtypes and flags: MatMulV2_ND_ND_FP16_FP16_false_true_all.
_DETAIL = (
    r"nd|nz|fractal|format|dt|b?f(p|loat)?\d+|float|half|u?int\d+"
    r"|true|false|trans|high|all(?!_?[a-z])|[\da-f]{8}|\d"  # flags, a hash or a tiling key
)
# Operators that compute x @ weight and no more, with those two as their first inputs.
_MATMUL = re.compile(
    r"(aclnn_?)?(?P<kind>((fused|weight|quant|grouped|transpose|batch)_?)*)(mat_?mul|gemm|b?mm)"
    r"(_?(common|v\d+|weight_?nz)|nd)*"
    rf"(?P<suffix>((?<=\d)_[a-z]+)?_({_DETAIL}).*)?"
)
# Kernels that multiply by a weight among other work, or whose type was not recorded.
_MAY_MULTIPLY = re.compile(r"mat_?mul|gemm|^(mla_?pr|ffn$|dispatch_?(ffn|gmm)|n/a$)")
_WITH_SWIGLU = re.compile(r"grouped_?matmul_?swiglu_?quant(_?(v\d+|weight_?nz|tensor_?list))*")
_TRANSPOSES = re.compile(r"_(true|false)_(true|false)")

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
        if (key := (op, *tensors) if _may_be_matmul(op) else (op,)) not in alike:
            alike[key] = line, array("d")
            if len(alike) > MAX_SHAPES:
                raise file.error(f"over the limit of {MAX_SHAPES:,} different calls", line)
        alike[key][1].append(_duration_us(time))

    shapes, work = [], []
    times_us: dict[AnyProblem, array[float]] = defaultdict(lambda: array("d"))
    for (op, *tensors), (line, own_us) in alike.items():
        name, sum_us = parse_name(op), sum(own_us)
        if not _may_be_matmul(op):
            work.append(Portion(name, sum_us, why_not=NOT_A_MATMUL))
            continue
        try:
            problem = _problem_of(op, tensors)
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


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    format: str

    @property
    def is_nz(self) -> bool:
        return "NZ" in self.format

    def layout(self, is_transposed: bool) -> str:
        """Of a weight, which is [K, N] unless it is transposed."""
        return (("kn_nz", "nz") if self.is_nz else ("kn", "nk"))[is_transposed]

    @property
    def batch(self) -> int:
        return prod(self.shape[: -4 if self.is_nz and len(self.shape) >= 4 else -2])

    def sides(self, transposed: bool = False) -> list[range]:
        """The sizes that its rows and its columns may have. NZ has several, since it pads them to whole fractals."""
        if self.is_nz and len(self.shape) >= 4:
            across, down, height, width = self.shape[-4:]
        else:
            (down, across), height, width = (1, *self.shape)[-2:], 1, 1
        sides = [range((count - 1) * size + 1, count * size + 1) for count, size in ((down, height), (across, width))]
        return sides[::-1] if transposed else sides

    def swap_outer_axes(self) -> "_Tensor":
        return self._replace(shape=self.shape[1::-1] + self.shape[2:])


@lru_cache(maxsize=1024)
def _may_be_matmul(op: str) -> bool:
    op = _bare(op)
    return bool(_MAY_MULTIPLY.search(op) or _MATMUL.fullmatch(op))


def _problem_of(op: str, cells: Sequence[str]) -> Problem:
    """`cells` are the shapes, dtypes and formats of the inputs, and then those of the outputs."""
    has_swiglu = _WITH_SWIGLU.fullmatch(_bare(op))
    if not (parts := _MATMUL.fullmatch("groupedmatmul" if has_swiglu else _bare(op))):
        unknown = "a custom or fused kernel: the roles of its operands are unknown"
        raise SkipRow(NO_SHAPES if _bare(op) == "n/a" else unknown)
    if not cells:
        raise SkipRow("the row is cut short")
    kind, inputs, y = parts["kind"], _tensors(*cells[:3]), _tensors(*cells[3:])[0]
    if has_swiglu:  # Its output is half as wide as its product. Versions of the operator order their inputs differently
        weights = [tensor for tensor in inputs[1:] if len(tensor.shape) in (3, 5) and tensor.dtype.startswith("INT")]
        inputs, y = inputs[:1] + weights[:1], y._replace(shape=(*y.shape[:-1], 2 * y.shape[-1]))
    x, weight, y = _operands(kind, inputs, y)
    dtype, weight_dtype, out_dtype = (recorded_dtype(tensor.dtype) for tensor in (x, weight, y))

    # A square operand fits both ways. Then the kernel's flags decide, or else the way in which servers store it.
    usual = False, weight.batch == 1 and not (weight.is_nz and find_scheme(dtype, weight_dtype).is_exact)
    flags = _TRANSPOSES.search(parts["suffix"] or "")
    likely = (flags[1] == "true", flags[2] == "true") if flags else usual
    m, n, k, x_transposed, weight_transposed = _fit(x, weight, y, likely)
    groups, batch = (weight.batch, 1) if "grouped" in kind else (1, weight.batch)
    if batch == 1:
        m *= x.batch
    elif batch != x.batch:
        raise SkipRow("batched, with an operand that is broadcast")

    bias, token_scale = _bias_and_token_scale(kind, inputs, m, n)
    return Problem(
        *(m, n, k, dtype, out_dtype, bias, weight.layout(weight_transposed)),
        x_layout="km" if x_transposed else "mk",
        weight_dtype=weight_dtype,
        token_scale=token_scale,
        groups=groups,
        batch=batch,
        epilogue="swiglu_quant" if has_swiglu else "none",
    )


def _bare(op: str) -> str:
    """The operator alone, in lower case."""
    return _CALLERS.sub("", re.sub(r"[\s-]", "_", op.lower()))


def _tensors(shapes: str, dtypes: str, formats: str) -> list[_Tensor]:
    columns = [re.sub(r'[\s"]', "", cell).upper().split(";") for cell in (shapes, dtypes, formats)]
    if columns[0][0] in ("", "N/A"):
        raise SkipRow(NO_SHAPES)
    if not all(re.fullmatch(r"(-?\d{1,12}(,-?\d{1,12}){0,8})?", shape) for shape in columns[0]):
        raise SkipRow("inconsistent: its shapes cannot be read")
    return [
        _Tensor(tuple(int(size) for size in shape.split(",") if size), dtype.removeprefix("DT_"), format)
        for shape, dtype, format in zip(*columns, strict=False)
    ]


def _operands(kind: str, inputs: list[_Tensor], y: _Tensor) -> tuple[_Tensor, _Tensor, _Tensor]:
    """x, the weight and y, each with its batch first and its elements unpacked."""
    if len(inputs) < 2 or not inputs[1].shape:
        raise SkipRow("inconsistent: it has fewer than two inputs")
    x, weight = inputs[:2]
    if min(*x.shape, *weight.shape, *y.shape) < 1:
        raise SkipRow("a size is zero, or was not recorded")
    if "grouped" in kind and len(weight.shape) != (5 if weight.is_nz and len(weight.shape) > 3 else 3):
        raise SkipRow("grouped, but not as one weight of [experts, K, N]")
    if weight.dtype == "INT32" != x.dtype:  # torch has no int4, so eight of them travel as one int32
        weight = _Tensor((*weight.shape[:-1], 8 * weight.shape[-1]), "INT4", weight.format)
    if "transpose" in kind:  # y is [M, batch, N], and x may be so too
        y = y.swap_outer_axes()
        x = x if x.shape[:2] == y.shape[:2] else x.swap_outer_axes()
    return x, weight, y


def _fit(x: _Tensor, weight: _Tensor, y: _Tensor, likely: tuple[bool, bool]) -> tuple[int, int, int, bool, bool]:
    """M, N, K, and whether x and the weight are transposed. The profile does not say, so y's shape decides."""
    y_m, y_n = y.sides()
    for x_transposed, weight_transposed in product(*((first, not first) for first in likely)):
        (x_m, x_k), (weight_k, weight_n) = x.sides(x_transposed), weight.sides(weight_transposed)
        m, n, k = _common(x_m, y_m), _common(weight_n, y_n), _common(x_k, weight_k)
        if m and n and k and y.batch in (x.batch, weight.batch * (x.batch == 1)):
            return m, n, k, x_transposed, weight_transposed
    raise SkipRow("inconsistent: no transposition of the inputs gives the output")


def _bias_and_token_scale(kind: str, inputs: list[_Tensor], m: int, n: int) -> tuple[bool, bool]:
    """Found by their sizes, because the optional inputs have no fixed position in a profile."""
    if "weight" in kind:
        return any(tensor.shape[-1:] == (n,) for tensor in inputs[6:7]), False
    if inputs[0].dtype not in ("INT8", "INT4") and "quant" not in kind:
        return any(tensor.shape[-1:] == (n,) and tensor.dtype != "INT64" for tensor in inputs[2:3]), False

    extras = [tensor for tensor in inputs[2:] if tensor.shape and (tensor.dtype != "INT64" or "grouped" not in kind)]
    scales = [tensor for tensor in extras if tensor.dtype != "INT32"]
    # There is no scale per token without one for the weight, so a lone scale is the weight's, even when M = N.
    per_token = [each for each in scales if each.dtype == "FLOAT" and prod(each.shape) == m and each.shape[1:] != (n,)]
    token_scale = len(scales) > 1 and bool(per_token)
    if token_scale:
        scales.remove(per_token[-1])
    int_bias = any(tensor.dtype == "INT32" and tensor.shape[-1] == n for tensor in extras)
    return int_bias or (len(scales) > 1 and scales[-1].shape[-1] == n and inputs[1].dtype == "INT8"), token_scale


def _common(first: range, second: range) -> int:
    """The largest size that both allow, or 0."""
    size = min(first[-1], second[-1])
    return size if size in first and size in second else 0
