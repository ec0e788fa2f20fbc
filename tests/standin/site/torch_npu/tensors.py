"""Runs every operator on NPU tensors with torch's CPU kernels, and tells the device that a task ran.

torch gives a device written in Python one index, so a tensor says "npu:0" whichever device it was made on.
"""

import math
import weakref
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from ascmm.hardware import chip
from tests.standin import device as board
from tests.standin import rules
from torch_npu import npu

NPU = torch.device("npu", 0)
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten
ND, FRACTAL_NZ = 2, 29
VENDOR_MATMULS = aten.mm, aten.addmm, aten.bmm


def on_device(host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), NPU, memory.nbytes())
    storage.host = memory
    for graph in npu.capturing:
        graph.storages.append(storage)
    board.allocations[memory.data_ptr()] = memory.nbytes()
    weakref.finalize(storage, board.allocations.pop, memory.data_ptr(), None)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    geometry = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNELS, tensor, storage, *geometry)


def on_host(tensor):
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    values = torch.empty(0, dtype=tensor.dtype).set_(storage.host)
    if get_npu_format(tensor) == FRACTAL_NZ:
        places, _ = _places_in_nz(storage.base_shape, storage.base_dtype)
        values = values.view(storage.base_dtype)[places].flatten().view(tensor.dtype)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def get_npu_format(tensor):
    return getattr(tensor.untyped_storage(), "npu_format", ND)


def is_nz(tensor):
    return get_npu_format(tensor) == FRACTAL_NZ


def npu_format_cast(tensor, acl_format):
    """As in torch_npu, the result has the plain strides over other memory. Here, writes to it are lost."""
    plain = on_host(tensor).contiguous()
    memory = plain.clone()
    if acl_format == FRACTAL_NZ:
        places, size = _places_in_nz(plain.shape, plain.dtype)
        memory = plain.new_zeros(size).index_put_([places], plain)
    cast = on_device(memory.as_strided(plain.shape, plain.stride()))
    vars(cast.untyped_storage()).update(npu_format=acl_format, base_shape=plain.shape, base_dtype=plain.dtype)
    return cast


def as_cast(storage):
    """Stands for the tensor that was cast to this storage's format, of which only the shape and type are asked."""
    return torch.empty(storage.base_shape, dtype=storage.base_dtype, device="meta")


def _places_in_nz(shape, dtype):
    """Where each element of [..., H, W] lies in [..., W / C0, H / 16, 16, C0], and the size of that."""
    *stack, height, width = shape
    c0 = 32 if dtype.itemsize == 1 else 16
    padded_height, padded_width = height + -height % 16, width + -width % c0
    row, column = torch.arange(height)[:, None], torch.arange(width)
    starts = torch.arange(math.prod(stack)).view(*stack, 1, 1) * padded_height * padded_width
    return starts + (column // c0 * padded_height + row) * c0 + column % c0, len(
        starts.flatten()
    ) * padded_height * padded_width


def _copy(target, source, non_blocking=False):
    on_host(target).copy_(on_host(source))
    if target.is_cpu or source.is_cpu:
        if npu.is_current_stream_capturing():
            raise RuntimeError("copy_between_host_and_device: aclrtSynchronizeStream, error code is 107030")
        board.record("torch.copy", to=target.device.type)
        if code := board.wait():
            raise RuntimeError(f"copy_between_host_and_device: aclrtSynchronizeStream, error code is {code}")
    else:
        board.run_operator("Cast")
    return target


def _sum(tensor, dtype=None):
    if tensor.nbytes < chip(board.options.soc).l2_mib << 20:
        total = on_host(tensor).sum(dtype=dtype)
    else:  # only a cache flush reads this much, and it has no use for the result
        total = torch.zeros((), dtype=tensor.dtype)
        board.in_l2.clear()
    board.run_operator("MemSet")
    board.run_operator("ReduceSum")
    return on_device(total)


def _any_operator(operator, *args, **kwargs):
    if operator.is_view:
        return operator.redispatch(CPU_KERNELS, *args, **kwargs)
    if operator.overloadpacket in VENDOR_MATMULS:
        rules.check_matmul(args[-1], is_nz(args[-1]))
    originals = {}

    def lend(tensor):
        host = on_host(tensor)
        originals[id(host)] = tensor
        return host

    args, kwargs = tree_map_only(torch.Tensor, lend, (args, kwargs))
    # By its packet, since a tensor that wraps a number arrives here as the number.
    result = operator.overloadpacket(*args, **tree_map_only(torch.device, lambda _: torch.device("cpu"), kwargs))
    if operator.overloadpacket in VENDOR_MATMULS:
        board.run_vendor_matmul(result.view(torch.uint8).numpy().reshape(-1))
    elif operator.overloadpacket not in (aten.empty, aten.empty_strided):
        board.run_operator(operator.overloadpacket.__name__.strip("_").title())
    return tree_map_only(
        torch.Tensor, lambda host: originals[id(host)] if id(host) in originals else on_device(host), result
    )


_every_namespace, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every_namespace.fallback(_any_operator, "PrivateUse1")
_aten.impl("copy_", _copy, "PrivateUse1")
_aten.impl("abs", partial(_any_operator, aten.abs.default), "PrivateUse1")  # torch's own would resize an empty output
_aten.impl("arange", partial(_any_operator, aten.arange.default), "PrivateUse1")  # likewise
_aten.impl("addmm_", partial(_any_operator, aten.addmm_.default), "PrivateUse1")  # a reference's, not a layer's
_aten.impl("sum", _sum, "PrivateUse1")
torch.library.define("npu::get_npu_format", "(Tensor self) -> int")
torch.library.impl("npu::get_npu_format", "PrivateUse1", get_npu_format)
