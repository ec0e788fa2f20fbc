"""Hooks on the matmul ops of torch and torch_npu, for any server.

A hook replaces the NPU kernel of an op, and falls back to the kernel that it replaced. The op itself stays, so traced
graphs, fusion passes and compile caches are the same with and without it. Hooks go by what the installed packages
have, not by their versions.
"""

import inspect
import re
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ascmm.dispatch.counting import count_fallback
from ascmm.dispatch.first_use import this_thread
from ascmm.dispatch.ops import try_kernel
from ascmm.errors import InputError
from ascmm.hardware import Target
from ascmm.lookup.catalogue import Catalogue
from ascmm.lookup.table import Table
from ascmm.operations.reach import UNSUPPORTED, Detour
from ascmm.problems import Problem
from ascmm.servers import log
from ascmm.servers.calls import READERS, Reader, ServerCall
from ascmm.servers.census import Census

NPU = "PrivateUse1"
FUSED = "fused"  # the kind of the hooks that only count
# Any other op of the vendor's that multiplies by a weight does more: an activation, a collective, attention's inputs.
FUSED_OP = re.compile(r"(npu|_C_ascend)::(?!\w*(backward|grad))\w*(matmul|_mm|gmm|mla_pr|ffn|mega_moe)\w*")
WEIGHT_ARGUMENT = re.compile(r"\w*weight(\d|_dq|_uq_qr|_uk|_dkv_kr)?|w(dqkv|uq|uk)?|x2|mat2|other|tensor_b")


class Hooks:
    """They last as long as this object. Without a table, every call is a miss and stays with the server."""

    def __init__(self, table: Table | None, census: Census | None = None) -> None:
        self.table, self.census = table, census
        self.only_watches = False  # and neither launches nor checks a kernel
        self._libraries: dict[str, dict[str, torch.library.Library]] = {}  # by kind, and by op

    @property
    def kinds(self) -> list[str]:
        return list(self._libraries)

    def install(self) -> None:
        """Hook each op that fits and has no hook yet. A server may load more ops at any time."""
        for kind, readers in READERS.items():
            for op, read in readers.items():
                if reason := why_unfit(op, read):
                    log.warning("ascmm leaves the %s matmuls of %s to the server: %s", kind, op, reason)
                else:
                    self._hook(kind, op, read)
        for op in set(fused_ops() if self.census else ()).difference(*READERS.values()):
            self._hook(FUSED, op, partial(_leave, f"fused in {op.partition('::')[2]}"))

    def remove(self, *kinds: str) -> None:
        for kind in kinds:
            for library in self._libraries.pop(kind).values():
                library._destroy()

    def _hook(self, kind: str, op: str, read: Reader) -> None:
        if op in (libraries := self._libraries.setdefault(kind, {})):
            return
        theirs = torch.library.get_kernel(op, NPU).call_boxed

        def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
            nonlocal read
            try:
                if this_thread.is_checking:
                    result = None
                elif self.census:
                    call = read(*arguments, **options)
                    with self.census.noting(kind, _weights(op, arguments, options), call):
                        result = self._try(call)
                else:
                    result = self._try(read(*arguments, **options))
            except Exception as error:  # such as too little memory. We write no input, so the op can still run
                log.warning("ascmm leaves %s to the server from now on: %r", op, error)
                result, read = None, partial(_leave, "an error in ascmm")
            return theirs(keys, *arguments, **options) if result is None else result

        namespace, name = op.split("::")
        libraries[op] = torch.library.Library(namespace, "IMPL")
        libraries[op].impl(name, kernel, NPU, with_keyset=True, allow_override=True)

    def _try(self, call: ServerCall | str) -> Any:
        """The op's result; or None, where none of our kernels ran. Counts either."""
        if isinstance(call, str):
            return count_fallback(call)
        if self.only_watches:
            return count_fallback("before the warm-up" if call.problem() else UNSUPPORTED)
        tensors, options, as_result, detour = call
        try:
            if detour and self.table and _eats_gain(detour, self.table.catalogue, self.table.target, call.problem()):
                return count_fallback(detour.reason)
            y = try_kernel(tensors, options, self.table)
        except InputError:  # the op takes more types and shapes than we do, and has its own errors for the rest
            return count_fallback(UNSUPPORTED)
        return as_result(y) if as_result and y is not None else y


def why_unfit(op: str, read: Reader) -> str:
    """Why a reader could misread the calls of this op, as it is installed here; "" if it fits."""
    if op not in torch._C._dispatch_get_all_op_names() or not torch._C._dispatch_has_kernel_for_dispatch_key(op, NPU):
        return "there is no such op for the NPU"
    arguments, parameters = _arguments(op), inspect.signature(read).parameters.values()
    theirs = [each for each in arguments if not each.kwarg_only]
    ours = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    # An optional one is left out of a call if it has the op's default. All of ours are 0, empty or None.
    optional = ((a, b) for a, b in zip(theirs, ours, strict=False) if b.default is not b.empty)
    if len(theirs) != len(ours) or any(a.name != b.name or a.default_value for a, b in optional):
        return "it takes other positional arguments"
    defaults = {each.name: each.default_value for each in arguments if each.kwarg_only and each.has_default_value()}
    if any(each.kwarg_only for each in arguments) and not any(each.kind is each.VAR_KEYWORD for each in parameters):
        return "it takes keyword arguments"
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and defaults.get(each.name, each) != each.default:
            return f"it has no argument {each.name} with the default {each.default}"
    return ""


def fused_ops() -> list[str]:
    ops = filter(FUSED_OP.fullmatch, torch._C._dispatch_get_registrations_for_dispatch_key(NPU))
    return [op for op in ops if any(WEIGHT_ARGUMENT.fullmatch(each.name) for each in _arguments(op))]


def _arguments(op: str) -> list[torch.Argument]:
    return torch._C._get_schema(op, "").arguments


def _weights(op: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Tensor]:
    named = dict(zip((each.name for each in _arguments(op)), arguments, strict=False)) | options
    values = [value for name, value in named.items() if WEIGHT_ARGUMENT.fullmatch(name)]
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]  # a flag may have such a name too


def _leave(reason: str, /, *_: Any, **__: Any) -> str:
    return reason


@lru_cache(4096)
def _eats_gain(detour: Detour, catalogue: Catalogue, target: Target, problem: Problem | None) -> bool:
    gain_us = catalogue.glance(problem, target).gain_us if problem else 0
    return 0 < gain_us <= detour.time_us(target.soc)
