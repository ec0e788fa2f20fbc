"""`ascmm.record`: the linear shapes that a model runs, as a file to tune."""

import io
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ascmm.db.files import publish, refuse_to_replace
from ascmm.dispatch.calls import LINEAR, Options, Tensors, inputs_of, present
from ascmm.dispatch.ops import FLOATS, OPS, op_arguments
from ascmm.errors import InputError
from ascmm.problems import Problem, Shape
from ascmm.runtime.tensors import DTYPE_NAMES
from ascmm.schemes import X_DTYPES
from ascmm.shapes import write_shapes

log = logging.getLogger(__name__)

NAMES = {dtype: name for dtype, name in DTYPE_NAMES.items() if name in (*X_DTYPES, "int32", "fp64")}  # those recorded
OUR_OPS = {getattr(torch.ops.ascmm, op): op for op in OPS}

Call = tuple[Tensors, Options]
Found = Iterator[Problem]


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
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            self.counts.update(attention_problems(result[0], *args, **kwargs))
        elif call := as_our_call(func, args, kwargs):
            self.counts.update(_problems(result if isinstance(result, Tensor) else result[0], *call))
        return result


def as_our_call(func: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
    """The call of ours that computes the same as this call of a torch function, if there is one."""
    func = getattr(func, "overloadpacket", func)
    if func in OUR_OPS:
        return op_arguments(OUR_OPS[func], *args, **kwargs)[:2]
    return _READERS[func](*args, **kwargs) if func in _READERS else None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **_: Any) -> Call:
    return present(x=input, weight=weight, bias=bias), LINEAR


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, **options: Any) -> Call | None:
    """Where it applies a bias and a [K, N] weight, as in GPT-2's layers, and does nothing else."""
    unscaled = not more and all(name in ("alpha", "beta") and value == 1 for name, value in options.items())
    is_layer = unscaled and isinstance(mat2, torch.nn.Parameter) and input.dim() == 1 and mat1.dim() == 2
    return _linear(mat1, mat2.t(), input) if is_layer else None


def _grouped_mm(*args: Any, offs: Any = None, **options: Any) -> Call | None:
    """Where it applies an [E, K, N] weight, as in transformers' experts, and does nothing else."""
    if len(args) != 2 or offs is None or any(value is not None for value in options.values()):
        return None
    x, weight = args
    if (x.dim(), weight.dim()) != (2, 3) or x.dtype not in FLOATS or x.dtype is not weight.dtype:
        return None
    return {"x": x, "weight": weight.mT, "counts": offs.long()}, Options("grouped_linear", cumulative=True)


_READERS: dict[Any, Any] = {
    functional.linear: _linear,
    torch.ops.aten.linear: _linear,
    torch.addmm: _addmm,
    torch._grouped_mm: _grouped_mm,
}


def _problems(y: Tensor, tensors: Tensors, options: Options) -> Found:
    """None, or one. The dtype of torch's own functions is the output's, as autocast may have changed the operands'."""
    inputs, dtype = inputs_of(tensors, options), NAMES.get(y.dtype)
    if dtype and y.numel() and len(inputs.weight.shape) > 1 and 0 not in inputs.weight.shape:
        problem = inputs.problem()
        yield replace(problem, dtype=dtype, weight_dtype="", out_dtype=dtype) if options.is_like_torch() else problem


def attention_problems(y: Tensor, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Found:
    """The projections inside `nn.MultiheadAttention`, whose own calls a mode does not see."""
    in_bias, out_weight, out_bias = args[3], args[8], args[9]
    if kwargs["use_separate_proj_weight"] or key is not value:
        parts = [(query, 1), (key, 1), (value, 1)]
    else:
        parts = [(query, 3)] if query is key else [(query, 1), (key, 2)]
    for x, fused in parts:
        if x.numel() and y.dtype in NAMES:
            k = x.shape[-1]
            yield Problem(x.numel() // k, fused * query.shape[-1], k, NAMES[y.dtype], bias=in_bias is not None)
    yield from _problems(y, *_linear(y.contiguous(), out_weight, out_bias))
