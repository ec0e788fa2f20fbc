"""Runs every operator on NPU tensors with torch's CPU kernels, and tells the device that a task ran.

torch gives a device written in Python one index, so a tensor says "npu:0" whichever device it was made on.
"""

import weakref

import torch
from torch.utils._pytree import tree_map_only

from ascmm.hardware import chip
from tests.standin import device as board

NPU = torch.device("npu", 0)
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten


def _on_device(host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), NPU, memory.nbytes())
    storage.host = memory
    board.allocations[memory.data_ptr()] = memory.nbytes()
    weakref.finalize(storage, board.allocations.pop, memory.data_ptr(), None)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    geometry = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNELS, tensor, storage, *geometry)


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *geometry)


def _copy(target, source, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    if target.is_cpu or source.is_cpu:
        board.record("torch.copy", to=target.device.type)
        if code := board.wait():
            raise RuntimeError(f"copy_between_host_and_device: aclrtSynchronizeStream, error code is {code}")
    else:
        board.run_operator("Cast")
    return target


def _sum(tensor, dtype=None):
    if tensor.nbytes < chip(board.options.soc).l2_mib << 20:
        total = _on_host(tensor).sum(dtype=dtype)
    else:  # only a cache flush reads this much, and it has no use for the result
        total = torch.zeros((), dtype=tensor.dtype)
        board.in_l2.clear()
    board.run_operator("MemSet")
    board.run_operator("ReduceSum")
    return _on_device(total)


def _any_operator(operator, *args, **kwargs):
    if operator.is_view:
        return operator.redispatch(CPU_KERNELS, *args, **kwargs)
    originals = {}

    def lend(tensor):
        host = _on_host(tensor)
        originals[id(host)] = tensor
        return host

    args, kwargs = tree_map_only(torch.Tensor, lend, (args, kwargs))
    # By its packet, since a tensor that wraps a number arrives here as the number.
    result = operator.overloadpacket(*args, **tree_map_only(torch.device, lambda _: torch.device("cpu"), kwargs))
    if operator.overloadpacket in (aten.mm, aten.addmm):
        board.run_vendor_matmul(result.view(torch.uint8).numpy().reshape(-1))
    elif operator.overloadpacket not in (aten.empty, aten.empty_strided):
        board.run_operator(operator.overloadpacket.__name__.strip("_").title())
    return tree_map_only(
        torch.Tensor, lambda host: originals[id(host)] if id(host) in originals else _on_device(host), result
    )


_every_namespace, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every_namespace.fallback(_any_operator, "PrivateUse1")
_aten.impl("copy_", _copy, "PrivateUse1")
_aten.impl("sum", _sum, "PrivateUse1")
