"""PyTorch TunableOp's files, of results and of untuned GEMMs alike. A row starts as

    GemmAndBiasTunableOp_Half_TN,tn_4096_16_1024_ld_1024_1024_4096

BLAS is column-major and takes the weight first: that is N, then M, then K, and `t` is a weight [N, K].
"""

import re
from collections.abc import Iterator

from ascmm.errors import InputError
from ascmm.records import Problem, Shape
from ascmm.shapes.dtypes import parse_dtype
from ascmm.shapes.entries import Skip, located
from ascmm.shapes.text_file import TextFile
from ascmm.shapes.values import parse_size

_FIRST_CELL = re.compile(r'^[ \t"]*(Validator\b|[a-z]+TunableOp_)', re.MULTILINE | re.IGNORECASE)
_ROW = re.compile(
    r"(?P<op>[a-z]+)TunableOp_(?P<dtypes>[\w:<>]+)_[nt]{2}\W+"
    r"(?P<weight>[nt])[nt]_(?P<n>[-\d.]+)_(?P<m>[-\d.]+)_(?P<k>[-\d.]+)(?P<options>\w*)",
    re.IGNORECASE,
)
_BETWEEN_DTYPES = re.compile(r"_(?!e\d|x2)")  # Float8_e4m3fn_Float8_e4m3fn_BFloat16 is three


def matches(head: str) -> bool:
    return bool(_FIRST_CELL.search(head))


def read(file: TextFile) -> Iterator[Shape | Skip]:
    for line, text in enumerate(file.lines(), start=1):
        text = text.strip('\ufeff \t\n",;')
        if row := _ROW.match(text):
            with located(file.path, line):
                yield _read_row(row, line)
        elif text and not text.lower().startswith(("validator", "#")):
            yield Skip("not a TunableOp row", line)


def _read_row(row: re.Match[str], line: int) -> Shape | Skip:
    op, options = row["op"].lower(), row["options"].lower()
    if "batched" in op:
        return Skip("batched", line)
    if op not in ("gemm", "gemmandbias", "scaledgemm"):
        return Skip("an unknown operator", line)
    m, n, k = (parse_size(row[size], size) for size in "mnk")
    try:
        dtypes = [parse_dtype(dtype) for dtype in _BETWEEN_DTYPES.split(row["dtypes"])]
    except InputError:
        return Skip("an unknown dtype", line)
    bias = op == "gemmandbias" or ("_bias_" in options and "_bias_none" not in options)
    layout = "nk" if row["weight"].lower() == "t" else "kn"
    return Shape(Problem(m, n, k, dtypes[0], dtypes[-1], bias, layout))
