"""`ascmm.record`: the linear shapes that a model runs, as a file to tune."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ascmm.db.files import refuse_to_replace
from ascmm.dispatch import batched, grouped, quantised  # noqa: F401  (they define the ops)
from ascmm.dispatch.linear import FLOATS
from ascmm.dispatch.operands import Weight, linear_problem, present
from ascmm.errors import InputError
from ascmm.records import Problem, Shape
from ascmm.runtime.tensors import DTYPE_NAMES
from ascmm.shapes import write_shapes

log = logging.getLogger(__name__)

NAMES = DTYPE_NAMES | {torch.float64: "fp64"}


@contextmanager
def record(path: Path | str) -> Iterator[Counter[Problem]]:
    """Write the shapes of this thread's linear calls to a CSV file, with their counts, when the block ends.

    It works on any device, `meta` included, patched or not. Yields the counts so far.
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
    finally:
        if recorder.counts:
            with Path(path).open("w", encoding="utf-8") as file:
                write_shapes((Shape(problem, count=n) for problem, n in recorder.counts.items()), file)
        else:
            log.warning("%s: no linear layer ran, so nothing was written.", path)


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self.counts: Counter[Problem] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if read := _READERS.get(getattr(func, "overloadpacket", func)):
            self.counts.update(filter(None, read(result, *args, **(kwargs or {}))))
        return result


def _problem(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, token_scale: Any = None) -> Problem | None:
    """A linear layer's dtype is the output's, since autocast may have changed the operands'."""
    dtype = x.dtype if weight.dtype is torch.int8 or weight.dim() == 3 else y.dtype
    if weight.dim() < 2 or not y.numel() or not weight.numel() or dtype not in NAMES:
        return None
    tensors = present(x=x, bias=bias, token_scale=token_scale)
    return linear_problem(Weight.of(weight), tensors, NAMES[dtype], NAMES[y.dtype])


Found = Iterator[Problem | None]


def _linear(y: Tensor, /, input: Any = None, weight: Any = None, bias: Any = None, *_: Any, **named: Any) -> Found:
    yield _problem(y, named.get("x", input), weight, bias)


def _quant_linear(
    y: Tensor, x: Tensor, weight: Tensor, scale: Any, bias: Any, *_: Any, token_scale: Any = None, **__: Any
) -> Found:
    yield _problem(y, x, weight, bias, token_scale)


def _grouped_linear(
    y: Tensor, x: Tensor, weight: Tensor, counts: Any, bias: Any, scale: Any, token_scale: Any, *_: Any, **__: Any
) -> Found:
    yield _problem(y, x, weight, bias, token_scale)


def _bmm(y: Tensor, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Found:
    if a.numel() and b.numel() and y.dtype in FLOATS:
        yield batched.problem_of(a, b)


def is_linear_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, **options: Any) -> bool:
    """Whether `torch.addmm` applies a bias and a [K, N] weight, as in GPT-2's layers, and does nothing else."""
    unscaled = not more and all(name in ("alpha", "beta") and value == 1 for name, value in options.items())
    return unscaled and isinstance(mat2, torch.nn.Parameter) and input.dim() == 1 and mat1.dim() == 2


def _addmm(y: Tensor, /, input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, **options: Any) -> Found:
    if is_linear_addmm(input, mat1, mat2, *more, **options):
        yield _problem(y, mat1, mat2.t(), input)


def is_experts_mm(x: Any = None, weight: Any = None, *more: Any, offs: Any = None, **options: Any) -> bool:
    """Whether `torch._grouped_mm` applies an [E, K, N] weight, as in transformers' experts, and does nothing else."""
    is_plain = not more and offs is not None and all(value is None for value in options.values())
    return is_plain and x.dim() == 2 and weight.dim() == 3 and x.dtype in FLOATS and x.dtype is weight.dtype


def _grouped_mm(y: Tensor, /, *args: Any, **options: Any) -> Found:
    if is_experts_mm(*args, **options):
        yield _problem(y, args[0], args[1].mT, None)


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
    yield _problem(y, y.contiguous(), out_weight, out_bias)


_READERS: dict[Any, Any] = {
    functional.linear: _linear,
    torch.ops.aten.linear: _linear,
    torch.ops.ascmm.linear: _linear,
    torch.ops.ascmm.quant_linear: _quant_linear,
    torch.ops.ascmm.grouped_linear: _grouped_linear,
    torch.ops.ascmm.bmm: _bmm,
    torch.addmm: _addmm,
    torch._grouped_mm: _grouped_mm,
    functional.multi_head_attention_forward: attention_problems,
}
