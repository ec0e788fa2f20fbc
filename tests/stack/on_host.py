"""Operators that the stand-in for CANN lacks, run by torch's CPU kernels. The device's memory is the host's.

Each call becomes a task on the stand-in's stream, so it is captured and replayed like any other.
"""

import ctypes
import re
from contextlib import contextmanager
from functools import cache, partial

import torch
import torch_npu
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.standin import device as board
from tests.standin.acl import operators, runtime

NPU = "PrivateUse1"
# What has to stay torch_npu's own: the matmuls, and whatever deals with storage and formats.
TORCH_NPUS_OWN = re.compile(
    r"(mm|addmm|bmm|linear|matmul|clone|contiguous|copy_|_copy_from\w*|_to_copy|to|(new_)?empty\w*|resize\w*|set_"
    r"|as_strided_|(un)?squeeze_|_local_scalar_dense|record_stream|is_\w+|_?pin_memory|_has_compatible\w+)(\.\w+)?"
)


def on_host(function, written=None):
    """A function of CPU tensors as an NPU kernel.

    One that works in place comes with `written`, which takes the same arguments and gives what the kernel returns.
    """

    def kernel(*arguments, **options):
        stream = torch.npu.current_stream().npu_stream  # asking for it empties torch_npu's queue
        runtime.finish_backlog()
        with _undisturbed():
            views = tree_map(_host_view, (arguments, options))
            run = partial(_call, function, *views)
            if written:
                board.submit(stream, run)
                return written(*arguments, **options)
            # A capture needs only the shapes, and nothing has written its inputs yet.
            is_captured = stream in board.captures
            first = _call(function, *tree_map_only(Tensor, torch.zeros_like, views)) if is_captured else run()
            outputs = tree_map_only(Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype, device="npu"), first)
            targets = tree_map(_host_view, outputs)
            board.submit(stream, partial(_call, _store, (targets, run if is_captured else lambda: first), {}))
        return outputs

    return kernel


def operator(name, written=None):
    """Registers the decorated function as the NPU kernel of this op."""

    def register(function):
        namespace, op = name.split("::")
        _library(namespace).impl(op, on_host(function, written), NPU, allow_override=True)
        return function

    return register


def take_over_aten():
    for name in torch._C._dispatch_get_registrations_for_dispatch_key(NPU):
        namespace, op = name.split("::")
        packet, _, overload = op.partition(".")
        if namespace == "aten" and not TORCH_NPUS_OWN.fullmatch(op) and hasattr(torch.ops.aten, packet):
            function = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not function.is_view:
                written = partial(_written, function._schema) if function._schema.is_mutable else None
                kernel = on_host(partial(_with_cpus_generator, function), written)
                if "out" in overload:
                    kernel = partial(_sizing_out, function, kernel)
                _library("aten").impl(op, kernel, NPU, allow_override=True)


def _with_cpus_generator(op, *arguments, generator=None, **options):
    return op(*arguments, **options, **({"generator": None} if generator else {}))


def _written(schema, *arguments, **options):
    values = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | options
    written = [values[each.name] for each in schema.arguments if each.is_write][: len(schema.returns)]
    return tuple(written) if len(written) > 1 else next(iter(written), None)


def _sizing_out(op, kernel, *arguments, **options):
    """torch's factories, such as `arange`, pass an empty `out` and leave it to the kernel to resize it."""
    if isinstance(out := options.get("out"), Tensor) and not out.numel():
        with _undisturbed():
            shape = _call(op, *tree_map(_host_view, (arguments, options))).shape
        out.resize_(shape)
    return kernel(*arguments, **options)


def _host_view(value):
    """It does not keep the tensor alive: like a device's, our graphs hold only addresses."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, Tensor) or value.is_cpu:
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    memory = torch.frombuffer((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()), dtype=torch.uint8)
    if value.dim() < 2 or torch_npu.get_npu_format(value) != operators.FRACTAL_NZ:
        elements = memory[: len(memory) // value.itemsize * value.itemsize].view(value.dtype)
        return elements.as_strided(value.shape, value.stride(), value.storage_offset())
    return _Blocked(memory.view(value.dtype), value.shape)


class _Blocked:
    """A tensor in FRACTAL_NZ. It has no plain view, so each run of a task reads it anew."""

    def __init__(self, elements, shape):
        self.blocks = elements.view(*shape[:-2], -1, -(-shape[-2] // 16), 16, 32 // elements.itemsize)
        self.shape = shape

    def read(self):
        return operators.unblocked(self.blocks)[..., : self.shape[-2], : self.shape[-1]]


def _call(function, arguments, options):
    with _undisturbed():
        arguments, options = tree_map_only(_Blocked, _Blocked.read, (arguments, options))
        return function(*arguments, **options)


def _store(targets, compute):
    for target, value in zip(tree_leaves(targets), tree_leaves(compute()), strict=True):
        if isinstance(target, Tensor):
            target.copy_(value)


@contextmanager
def _undisturbed():
    """The caller's modes, such as a default device, are not meant for the device's own arithmetic."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


@cache
def _library(namespace):
    return torch.library.Library(namespace, "IMPL")
