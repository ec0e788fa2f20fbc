"""From a kernel call in a profile, which has only a name and its tensors, to the matmul that it computes."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from ascmm.problems import Problem
from ascmm.schemes import find_scheme
from ascmm.shapes.text_file import SkipRow
from ascmm.shapes.values import recorded_dtype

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
def may_be_matmul(op: str) -> bool:
    op = _bare(op)
    return bool(_MAY_MULTIPLY.search(op) or _MATMUL.fullmatch(op))


def problem_of(op: str, cells: Sequence[str]) -> Problem:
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
