"""The files of PyTorch's TunableOp and CATLASS's msTuner, and AITER's lists of experts. Its others are plain CSV."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain

from ascmm.dtypes import parse_dtype
from ascmm.problems import Problem, Shape
from ascmm.shapes.entries import Defaults
from ascmm.shapes.table import Cells, find_header, read_table
from ascmm.shapes.text_file import SkipRow, TextFile
from ascmm.shapes.values import parse_flag, parse_size, recorded_dtype

_TUNABLEOP_CELL = re.compile(r'(^[ "]*|[,;\t]"?)(Validator\b|[a-z]+TunableOp_)', re.MULTILINE | re.IGNORECASE)
# Two cells in either order, as in GemmAndBiasTunableOp_Half_TN,tn_4096_16_1024_ld_1024_1024_4096
_TUNABLEOP_ROW = re.compile(
    r"(?=[^#]*?\b(?P<op>[a-z]+)TunableOp_(?P<dtypes>[\w:<>]+)_[nt]{2}\b)"
    r".*?\b(?P<weight>[nt])(?P<x>[nt])_(?P<n>[-\d.]+)_(?P<m>[-\d.]+)_(?P<k>[-\d.]+)(?P<options>\w*)",
    re.IGNORECASE,
)
_BETWEEN_DTYPES = re.compile(r"_(?!e\d|x2)")  # Float8_e4m3fn_Float8_e4m3fn_BFloat16 is three

_AITER_SIZES = ("token", "modeldim", "interdim", "expert", "topk")

_MSTUNER_COLUMNS = {*"mnkabc", "description"}
# CATLASS's A is [M, K] and its B is [K, N], so a column-major B is a weight stored as [N, K].
# zN is what torch_npu calls FRACTAL_NZ, and nZ is that of the transpose.
_CATLASS_LAYOUTS = {"row": "kn", "column": "nk", "zn": "kn_nz", "nz": "nz"}


def read_tunableop(file: TextFile, _defaults: Defaults) -> list[Shape] | None:
    if not _TUNABLEOP_CELL.search(file.head):
        return None
    shapes = []
    for line, text in enumerate(file.lines(), start=1):
        text = text.strip('\ufeff \t\n",;')
        if row := _TUNABLEOP_ROW.match(text):
            with file.at(line):
                shapes.append(Shape(_tunableop_problem(row)))
        elif text and not text.lower().startswith(("validator", "#")):
            file.skip("not a TunableOp row", line)
    return shapes


def _tunableop_problem(row: re.Match[str]) -> Problem:
    """BLAS is column-major and takes the weight first: that is N, then M, then K, and `t` is a weight [N, K]."""
    op, options = row["op"].lower(), row["options"].lower()
    if op not in ("gemm", "gemmandbias", "scaledgemm", "gemmstridedbatched"):
        raise SkipRow("an unknown operator")
    m, n, k = (parse_size(row[size], size) for size in "mnk")
    dtypes = [recorded_dtype(dtype) for dtype in _BETWEEN_DTYPES.split(row["dtypes"])]
    bias = op == "gemmandbias" or ("_bias_" in options and "_bias_none" not in options)
    layout = "nk" if row["weight"].lower() == "t" else "kn"
    batch = re.match(r"_b_(\d+)", options)
    if "batched" in op and not batch:
        raise SkipRow("batched, with no batch size")
    return Problem(
        *(m, n, k, dtypes[len(dtypes) // 2], dtypes[-1], bias, layout),
        x_layout="km" if row["x"].lower() == "t" else "mk",
        weight_dtype=dtypes[0],
        token_scale="_rw_1" in options,  # row-wise scales
        batch=parse_size(batch[1], "the batch") if batch else 1,
    )


def read_aiter_experts(file: TextFile, defaults: Defaults) -> Iterable[Shape] | None:
    header = find_header(file.first_lines, _AITER_SIZES)
    layers = read_table(file, header, partial(_aiter_experts, defaults))
    return chain.from_iterable(layers) if set(header.columns).issuperset(_AITER_SIZES) else None


def _aiter_experts(defaults: Defaults, row: Cells) -> tuple[Shape, Shape]:
    """A row is a layer of experts, which is two grouped matmuls."""
    tokens, hidden, width, experts, top_k = (parse_size(row[size], size) for size in _AITER_SIZES)
    m, token_scale = parse_size(str(tokens * top_k), "token x topk"), row["qtype"].lower().endswith("per_token")
    out_dtype = recorded_dtype(row["dtype"] or defaults["dtype"])
    dtype, weight_dtype = (recorded_dtype(row[column] or out_dtype) for column in ("qdtypea", "qdtypew"))
    down = Problem(m, hidden, width, dtype, out_dtype, layout=defaults["layout"], groups=experts)
    down = replace(down, weight_dtype=weight_dtype, token_scale=token_scale)
    is_gated = parse_flag(row["useg1u1"] or "1", "use_g1u1")
    return Shape(replace(down, n=width * (1 + is_gated), k=hidden), "expert_gate_up"), Shape(down, "expert_down")


def read_mstuner(file: TextFile, defaults: Defaults) -> Iterable[Shape] | None:
    """A row is a candidate kernel and not a call, so each shape counts once."""
    header = find_header(file.first_lines, _MSTUNER_COLUMNS)
    problems = read_table(file, header, partial(_mstuner_problem, defaults))
    return map(Shape, dict.fromkeys(problems)) if _MSTUNER_COLUMNS.issubset(header.columns) else None


def _mstuner_problem(defaults: Defaults, row: Cells) -> Problem:
    """An operand is written as `fp16:row`, or as `fp16:padding_row_major`."""
    description = row["description"].lower()
    groups = row["groupcount"] if "grouped" in description else "1"
    if not groups or "slice_k" in description:
        raise SkipRow("grouped along K, or with no group_count")
    m, n, k = (parse_size(row[size], size) for size in "mnk")
    dtype, weight_dtype, out_dtype = (parse_dtype(row[operand].partition(":")[0]) for operand in "abc")
    x_order, order = (re.sub(r"padding|major|_", "", row[operand].partition(":")[2].lower()) for operand in "ab")
    return Problem(
        *(m, n, k, dtype, out_dtype),
        layout=_CATLASS_LAYOUTS.get(order) or defaults["layout"],
        x_layout="km" if x_order == "column" else "mk",
        weight_dtype=weight_dtype,
        token_scale="per_token" in description,
        groups=parse_size(groups, "group_count"),
        batch=parse_size(row["batchcount"] or "1", "batch_count"),
    )
