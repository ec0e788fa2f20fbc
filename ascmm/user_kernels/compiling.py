"""A call of a tunable kernel as a torch op, which is how `torch.compile` keeps it in a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# An op takes only tensors and numbers, so it gets an index into this list. Each entry has a kernel, the kind of each
# argument, the keywords, and the constant arguments.
_calls: list[tuple[Any, Sequence[str], Sequence[str], Sequence[Any]]] = []


def trace(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], only_read: Sequence[str]) -> None:
    """`only_read` names the arrays that the kernel leaves alone, and gives the places of those passed by position."""
    values = [*args, *kwargs.values()]
    names = [*map(str, range(len(args))), *kwargs]
    kinds = [_kind(value, name in only_read) for name, value in zip(names, values, strict=True)]
    written, read, integers, floats, constants = (
        [value for value, kind in zip(values, kinds, strict=True) if kind == wanted]
        for wanted in ("written", "read", "int", "float", "constant")
    )
    _launch(_remember(kernel, tuple(kinds), tuple(kwargs), *constants), written, read, integers, floats)


def _kind(value: Any, is_read: bool) -> str:
    if isinstance(value, Tensor):
        return "read" if is_read else "written"
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        return "int"
    return "float" if isinstance(value, float) else "constant"


@torch.compiler.assume_constant_result
def _remember(kernel: Any, kinds: Sequence[str], keywords: Sequence[str], *constants: Any) -> int:
    _calls.append((kernel, kinds, keywords, constants))
    return len(_calls) - 1


@torch.library.custom_op("ascmm::user_kernel", mutates_args=["written"])
def _launch(number: int, written: list[Tensor], read: list[Tensor], integers: list[int], floats: list[float]) -> None:
    kernel, kinds, keywords, constants = _calls[number]
    lists: dict[str, Any] = {"written": written, "read": read, "int": integers, "float": floats, "constant": constants}
    remaining = {kind: iter(values) for kind, values in lists.items()}
    values = [next(remaining[kind]) for kind in kinds]
    positional = len(values) - len(keywords)
    kernel.launch(tuple(values[:positional]), dict(zip(keywords, values[positional:], strict=True)))
