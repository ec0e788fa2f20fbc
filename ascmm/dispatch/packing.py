"""`ascmm.pack` and `pack_int4`: a weight stored as a kernel reads it, which still behaves as an [N, K] tensor."""

import copy
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from ascmm.dispatch.blocks import Memory
from ascmm.errors import InputError
from ascmm.runtime.layouts import from_blocks, to_blocks
from ascmm.runtime.tensors import MATMUL_DTYPES

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # size, stride and offset in the plain [N, K] weight

NO_MEMORY = "a packed weight has no [N, K] memory of its own; use its .data, or call ascmm.unpatch"


def pack(weight: Tensor, layout: str = "nz") -> "PackedWeight":
    """A copy of an [N, K] weight in the layout `nz` or `kn_nz`. A stack of experts, [E, N, K], takes `kn_nz`.

    It is a snapshot: later changes to `weight` do not reach it, and no gradient flows back to `weight`.
    """
    if layout == "nz":
        _check("pack", weight, "[N, K]", (2,), list(MATMUL_DTYPES))
    elif layout == "kn_nz":
        _check("pack to kn_nz", weight, "[N, K] or [E, N, K]", (2, 3), [torch.float16, torch.bfloat16, torch.int8])
    else:
        raise InputError(f"layout is nz or kn_nz, not {layout!r}")
    return _pack(weight, layout)


def pack_int4(weight: Tensor, layout: str = "nk") -> "PackedWeight":
    """A copy of an int8 [N, K] weight of -8 to 7, with two values to a byte along K (`nk`) or N (`kn`)."""
    if layout not in ("nk", "kn"):
        raise InputError(f"layout is nk or kn, not {layout!r}")
    _check("pack_int4", weight, "[N, K]", (2,), [torch.int8])
    return _pack(weight, f"int4_{layout}")


def _check(function: str, weight: Tensor, shape: str, ranks: tuple[int, ...], dtypes: list[torch.dtype]) -> None:
    if not isinstance(weight, Tensor) or weight.is_nested or weight.layout is not torch.strided:
        raise InputError(f"{function} takes an {shape} weight as a dense torch tensor")
    if weight.dim() not in ranks or weight.dtype not in dtypes or not weight.numel():
        names = ", ".join(MATMUL_DTYPES[dtype] for dtype in dtypes)
        raise InputError(f"{function} takes an {shape} weight of {names}, not {list(weight.shape)} of {weight.dtype}")


def _pack(weight: Tensor, packing: str) -> "PackedWeight":
    plain, extent = weight.unpack() if isinstance(weight, PackedWeight) else weight.detach(), tuple(weight.shape)
    return PackedWeight(Memory(to_blocks(plain, packing), packing), extent, _whole(extent))


def _whole(extent: tuple[int, ...]) -> Geometry:
    return extent, tuple(prod(extent[axis + 1 :]) for axis in range(len(extent))), 0


class Loan(Tensor):
    """The `.data` of a packed weight, plain but for its type: by that, `torch.export.save` tells what to pickle."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def detach(self) -> Tensor:
        return super().detach().as_subclass(Loan)  # as `nn.Parameter` asks of a subclass

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.data.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = copy.deepcopy(self.data, memo).requires_grad_(self.requires_grad)
        return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin


class PackedWeight(Tensor):
    """A packed weight, or a view of one.

    Our ops read `blocks` in place. Any other op works on a passing plain copy, and what it writes is packed
    again: correct, and slow. Whatever asks for the memory itself gets a plain copy on loan.
    """

    memory: Memory
    extent: tuple[int, ...]  # the shape of the whole weight
    geometry: Geometry
    is_whole: bool
    _has_plain_views = False

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, memory: Memory, extent: tuple[int, ...], geometry: Geometry) -> "PackedWeight":
        self = Tensor._make_wrapper_subclass(cls, *geometry, dtype=memory.blocks.dtype, device=memory.blocks.device)
        self._point_at(memory, extent, geometry)
        return self

    def _point_at(self, memory: Memory, extent: tuple[int, ...], geometry: Geometry) -> None:
        # The wrapper's own storage is a null pointer. Without this, C++ code that takes it would crash the process.
        torch._C._set_throw_on_mutable_data_ptr(self)
        self.memory, self.extent, self.geometry = memory, extent, geometry
        self.is_whole = geometry == _whole(extent)

    @property
    def blocks(self) -> Tensor:
        memory = self.memory
        return memory.blocks if memory.plain is None else memory.refresh()

    @property
    def packing(self) -> str:
        return self.memory.packing

    def unpack(self) -> Tensor:
        """A plain copy."""
        return self._unpack_whole().as_strided(*self.geometry)

    def _unpack_whole(self) -> Tensor:
        return from_blocks(self.blocks, self.extent[-2], self.extent[-1], self.packing)

    def lend(self) -> Tensor:
        """What `detach` gives of a plain weight: a plain tensor that shares its writes and its version counter."""
        alias: Any = self.detach()
        alias._has_plain_views = True
        return alias.detach()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.namespace == "ascmm" and "packed_n" in str(func._schema) and not kwargs.get("packed_n"):
            x, weight, *rest = args
            if isinstance(weight, cls) and weight.is_whole and x.shape[-1:] == weight.shape[-1:]:
                return func(
                    x, weight.blocks, *rest, **kwargs | {"packed_n": weight.extent[-2], "packing": weight.packing}
                )
        if func.is_view:
            # In inference mode, ops such as `reshape` and `to` arrive whole. Only their parts tell a view from a copy.
            if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
                return func.decompose(*args, **kwargs)
            if args[0]._has_plain_views:
                return args[0]._borrow()
            return return_and_correct_aliasing(func, args, kwargs, args[0]._view(func, args[1:], kwargs))
        if torch.Tag.inplace_view in func.tags:
            raise InputError(f"{func} would reshape a packed weight in place; call ascmm.unpatch first")
        return _run_unpacked(func, args, kwargs)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A view shares the memory, so that a write through it lands. An empty twin finds its geometry."""

        def wrap(view: Tensor) -> Tensor:
            if view.dtype != self.dtype or view.is_neg():
                raise InputError("a packed weight has no view that reinterprets its values; take one of its .data")
            geometry = tuple(view.shape), view.stride(), int(view.storage_offset())
            with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
                return PackedWeight(self.memory, self.extent, geometry)

        twin = torch.empty(self.extent, dtype=self.dtype, device="meta").as_strided(*self.geometry)
        return tree_map_only(Tensor, wrap, func(twin, *args, **kwargs))

    def _borrow(self) -> Tensor:
        with torch.inference_mode(False):
            return self.memory.lend(self.extent).as_strided(*self.geometry).data

    @property
    def data(self) -> Tensor:
        with torch.inference_mode(False):
            return Tensor._make_subclass(Loan, self._borrow())

    @data.setter
    def data(self, value: Tensor) -> None:
        """As in torch, the weight leaves its old memory to its aliases, and shares that of `value`."""
        if not isinstance(value, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        value = value._borrow() if isinstance(value, PackedWeight) else value.data
        same_kind = (value.shape, value.dtype, value.device) == (self.extent, self.dtype, self.device)
        if self.is_whole and same_kind and fills_its_memory(value):
            self.memory = Memory(to_blocks(value, self.packing), self.packing, plain=value)
        else:
            replace_in_place(self, value)

    # `Module.to` gives a tensor subclass a new body, which would drop its hooks. So a weight with hooks is plain.

    def register_hook(self, hook: Any) -> Any:
        return Tensor.register_hook(self._plain_if_leaf(), hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return Tensor.register_post_accumulate_grad_hook(self._plain_if_leaf(), hook)

    def _plain_if_leaf(self) -> Tensor:
        if self.is_leaf and self.requires_grad:
            replace_in_place(self, self.lend())
        return self

    # These would reach for memory that the wrapper does not have.

    def numpy(self, *, force: bool = False) -> Any:
        return self.data.requires_grad_(self.requires_grad).numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self.data.requires_grad_(self.requires_grad).__dlpack__(**options)

    def data_ptr(self) -> int:
        raise InputError(NO_MEMORY)

    const_data_ptr = data_ptr

    def tolist(self) -> Any:
        return self.unpack().tolist()

    def share_memory_(self) -> "PackedWeight":
        self.blocks.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.blocks.is_shared()

    # What torch.compile asks of a tensor subclass.

    def _stable_hash_for_caching(self) -> str:
        return repr((self.packing, self.extent, self.geometry, self.dtype, self.device, self.requires_grad))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["blocks"], (self.packing, self.extent, self.geometry)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], meta: Any, size: Any, stride: Any) -> "PackedWeight":
        *packing, extent, geometry = meta  # a graph of the first release names no packing
        return PackedWeight(Memory(inner["blocks"], *packing), extent, geometry)

    # Copies and pickles.

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = vars(self) | {"requires_grad": self.requires_grad}
        return PackedWeight, (self.memory, self.extent, self.geometry), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "blocks" in state:  # as the first release pickled it
            self._point_at(Memory(state.pop("blocks")), state["extent"], state["geometry"])
        for name, value in state.items():
            setattr(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(_pack(self, self.packing), self.requires_grad)
        if not self.is_leaf:
            raise InputError("only a leaf tensor can be deep-copied; detach() it first")
        twin = PackedWeight(copy.deepcopy(self.memory, memo), self.extent, self.geometry)
        twin.requires_grad, twin.grad = self.requires_grad, copy.deepcopy(self.grad, memo)
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, {self.packing}, dtype={self.dtype}, device={self.device})"


def _can_share_body(tensor: Tensor, other: Tensor) -> bool:
    """torch asks this before `tensor.data = other`, which would give a plain tensor the wrapper's null pointer."""
    if isinstance(other, PackedWeight) and not isinstance(tensor, PackedWeight):
        raise InputError("a packed weight cannot become the .data of a plain tensor; assign its .data")
    return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, other)


# `__torch_dispatch__` never sees that question. Only calls with a tensor subclass or under a mode have this key.
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("_has_compatible_shallow_copy_type", _can_share_body, "PythonTLSSnapshot")


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether a plain tensor is all of its storage, in row-major order."""
    return type(tensor) is Tensor and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def replace_in_place(weight: Tensor, value: Tensor) -> None:
    """Make the same object packed or plain, so that ties and optimisers keep their hold on it.

    Raises `InputError` where torch has another hold on it.
    """
    new = nn.Parameter(value.detach(), False) if isinstance(weight, nn.Parameter) else value.detach()
    new.requires_grad = weight.requires_grad
    own = {"memory", "extent", "geometry", "is_whole", "_is_param"}
    vars(new).update({name: each for name, each in vars(weight).items() if name not in own})
    if weight.grad is not None and weight.shape == new.shape:
        new.grad = weight.grad.to(new.device, new.dtype)
    if not new.is_inference() and not weight.is_inference():
        torch._C._autograd._unsafe_set_version_counter((new,), (weight._version,))
    try:
        torch.utils.swap_tensors(weight, new)
    except RuntimeError as error:
        holders = "a view, a compiled graph, or an output made outside torch.no_grad()"
        raise InputError(
            f"A weight of {list(weight.shape)} keeps its layout, since it is in use by {holders}"
        ) from error


def _run_unpacked(func: Any, args: Any, kwargs: Any) -> Any:
    plain: dict[Memory, Tensor] = {}  # one copy for all views of a weight, since they may overlap

    def unpack(packed: PackedWeight) -> Tensor:
        memory = packed.memory
        if memory not in plain:
            on_loan = memory.plain is not None
            plain[memory] = memory.lend(packed.extent) if on_loan else packed._unpack_whole()
        return plain[memory].as_strided(*packed.geometry)

    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in func._schema.arguments if each.is_write]
    plain_args, plain_kwargs = tree_map_only(PackedWeight, unpack, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    for before, after in zip(tree_leaves((args, kwargs)), tree_leaves((plain_args, plain_kwargs)), strict=True):
        if isinstance(before, PackedWeight) and any(before is each for each in tree_leaves(written)):
            if after.shape != before.shape:
                raise InputError(f"{func} would resize a packed weight; call ascmm.unpatch first")
            before.memory.blocks.copy_(to_blocks(plain[before.memory], before.packing))
    return return_and_correct_aliasing(func, args, kwargs, result) if written else result
