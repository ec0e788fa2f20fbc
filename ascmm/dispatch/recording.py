"""`ascmm.record`: the linear shapes that a model runs, as a file to tune."""

import io
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ascmm.db.files import publish, refuse_to_replace
from ascmm.dispatch.calls import inputs_of
from ascmm.dispatch.ops import FLOATS, OPS, op_arguments
from ascmm.errors import InputError
from ascmm.problems import Problem, Shape
from ascmm.runtime.operands import MatmulInputs
from ascmm.runtime.tensors import DTYPE_NAMES
from ascmm.schemes import X_DTYPES
from ascmm.shapes import write_shapes

log = logging.getLogger(__name__)

NAMES = {dtype: name for dtype, name in DTYPE_NAMES.items() if name in (*X_DTYPES, "int32", "fp64")}  # those recorded


@contextmanager
def record(path: Path | str) -> Iterator[Counter[Problem]]:
    """Write the shapes of this thread's linear calls to a CSV file, with their counts, when the block ends.

    It works on any device, `meta` included, patched or not. Yields the counts so far. If the block raises, or the
    disk is full, an earlier list stays as it was.
    """
    refuse_to_replace(path)
    try:
        Path(path).open("a").close()  # fail before the model runs, and keep an old list until there is a new one
    except OSError as error:
        raise InputError(f"{path}: cannot write the shapes: {error.strerror}") from error
    recorder = _Recorder()
    try:
        with torch.compiler.set_stance("force_eager"), recorder:  # a compiled graph would hide its calls
            yield recorder.counts
    except BaseException:
        if recorder.counts and not Path(path).stat().st_size:  # a part may not replace a list
            _write(Path(path), recorder.counts)
        raise
    if recorder.counts:
        _write(Path(path), recorder.counts)
    else:
        log.warning("%s: no linear layer ran, so nothing was written.", path)


def _write(path: Path, counts: Counter[Problem]) -> None:
    write_shapes((Shape(problem, count=count) for problem, count in counts.items()), text := io.StringIO())
    publish(path, text.getvalue())


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self.counts: Counter[Problem] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if read := _READERS.get(getattr(func, "overloadpacket", func)):
            self.counts.update(filter(None, read(result, *args, **(kwargs or {}))))
        return result


Found = Iterator[Problem | None]


def _problem(y: Tensor, inputs: MatmulInputs, is_like_torch: bool = True) -> Problem | None:
    """The dtype of torch's own functions is the output's, since autocast may have changed the operands'."""
    if len(inputs.weight.shape) < 2 or not y.numel() or 0 in inputs.weight.shape or y.dtype not in NAMES:
        return None
    problem = inputs.problem()
    return (
        replace(problem, dtype=NAMES[y.dtype], weight_dtype="", out_dtype=NAMES[y.dtype]) if is_like_torch else problem
    )


def _linear(y: Tensor, /, input: Any = None, weight: Any = None, bias: Any = None, *_: Any, **__: Any) -> Found:
    yield _problem(y, MatmulInputs(input, weight, bias))


def _our_op(op: str, result: Any, /, *values: Any, **named: Any) -> Found:
    tensors, options, _ = op_arguments(op, *values, **named)
    yield _problem(
        result if isinstance(result, Tensor) else result[0], inputs_of(tensors, options), options.is_like_torch()
    )


def is_linear_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, **options: Any) -> bool:
    """Whether `torch.addmm` applies a bias and a [K, N] weight, as in GPT-2's layers, and does nothing else."""
    unscaled = not more and all(name in ("alpha", "beta") and value == 1 for name, value in options.items())
    return unscaled and isinstance(mat2, torch.nn.Parameter) and input.dim() == 1 and mat1.dim() == 2


def _addmm(y: Tensor, /, input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, **options: Any) -> Found:
    if is_linear_addmm(input, mat1, mat2, *more, **options):
        yield _problem(y, MatmulInputs(mat1, mat2.t(), input))


def is_experts_mm(x: Any = None, weight: Any = None, *more: Any, offs: Any = None, **options: Any) -> bool:
    """Whether `torch._grouped_mm` applies an [E, K, N] weight, as in transformers' experts, and does nothing else."""
    is_plain = not more and offs is not None and all(value is None for value in options.values())
    return is_plain and x.dim() == 2 and weight.dim() == 3 and x.dtype in FLOATS and x.dtype is weight.dtype


def _grouped_mm(y: Tensor, /, *args: Any, **options: Any) -> Found:
    if is_experts_mm(*args, **options):
        yield _problem(y, MatmulInputs(args[0], args[1].mT, counts=options["offs"]))


def attention_problems(result: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Found:
    """The projections inside `nn.MultiheadAttention`, whose own calls a mode does not see."""
    y, in_bias, out_weight, out_bias = result[0], args[3], args[8], args[9]
    width = query.shape[-1]
    if kwargs["use_separate_proj_weight"] or key is not value:
        parts = [(query, 1), (key, 1), (value, 1)]
    else:
        parts = [(query, 3)] if query is key else [(query, 1), (key, 2)]
    for x, fused in parts:
        if x.numel() and y.dtype in NAMES:
            k = x.shape[-1]
            yield Problem(x.numel() // k, fused * width, k, NAMES[y.dtype], bias=in_bias is not None)
    yield _problem(y, MatmulInputs(y.contiguous(), out_weight, out_bias))


_READERS: dict[Any, Any] = {
    functional.linear: _linear,
    torch.ops.aten.linear: _linear,
    **{getattr(torch.ops.ascmm, op): partial(_our_op, op) for op in OPS},
    torch.addmm: _addmm,
    torch._grouped_mm: _grouped_mm,
    functional.multi_head_attention_forward: attention_problems,
}
