"""`ascmm.pack`: a weight stored in the cube's NZ form, which still behaves as an [N, K] tensor."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from ascmm.backends.tensors import MATMUL_DTYPES
from ascmm.dispatch.blocks import Memory, from_blocks, to_blocks
from ascmm.errors import InputError

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # size, stride and offset in the plain [N, K] weight

NO_MEMORY = "a packed weight has no [N, K] memory of its own; use its .data, or call ascmm.unpatch"


def pack(weight: Tensor) -> "PackedWeight":
    """A copy of an [N, K] weight in the NZ layout, for `linear` and `quant_linear`.

    It is a snapshot: later changes to `weight` do not reach it, and no gradient flows back to `weight`.
    """
    if not isinstance(weight, Tensor) or weight.is_nested or weight.layout is not torch.strided:
        raise InputError("pack takes an [N, K] weight as a dense torch tensor")
    if weight.dim() != 2 or weight.dtype not in MATMUL_DTYPES or not weight.numel():
        dtypes = ", ".join(MATMUL_DTYPES.values())
        raise InputError(f"pack takes an [N, K] weight of {dtypes}, not {list(weight.shape)} of {weight.dtype}")
    n, k = weight.shape
    return PackedWeight(Memory(to_blocks(weight.detach())), (n, k), ((n, k), (k, 1), 0))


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
    extent: tuple[int, int]  # N and K of the whole weight
    geometry: Geometry
    is_whole: bool
    _has_plain_views = False

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, memory: Memory, extent: tuple[int, int], geometry: Geometry) -> "PackedWeight":
        self = Tensor._make_wrapper_subclass(cls, *geometry, dtype=memory.blocks.dtype, device=memory.blocks.device)
        self._point_at(memory, extent, geometry)
        return self

    def _point_at(self, memory: Memory, extent: tuple[int, int], geometry: Geometry) -> None:
        # The wrapper's own storage is a null pointer. Without this, C++ code that takes it would crash the process.
        torch._C._set_throw_on_mutable_data_ptr(self)
        self.memory, self.extent, self.geometry = memory, extent, geometry
        self.is_whole = geometry == (extent, (extent[1], 1), 0)

    @property
    def blocks(self) -> Tensor:
        memory = self.memory
        return memory.blocks if memory.plain is None else memory.refresh()

    def unpack(self) -> Tensor:
        """A plain copy."""
        return from_blocks(self.blocks, *self.extent).as_strided(*self.geometry)

    def lend(self) -> Tensor:
        """What `detach` gives of a plain weight: a plain tensor that shares its writes and its version counter."""
        alias: Any = self.detach()
        alias._has_plain_views = True
        return alias.detach()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.namespace == "ascmm" and not kwargs.get("packed_n"):
            x, weight, *rest = args
            if isinstance(weight, cls) and weight.is_whole and x.shape[-1:] == weight.shape[1:]:
                return func(x, weight.blocks, *rest, packed_n=weight.extent[0])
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
            return self.memory.lend(*self.extent).as_strided(*self.geometry).data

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
            self.memory = Memory(to_blocks(value), plain=value)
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
        return repr((self.extent, self.geometry, self.dtype, self.device, self.requires_grad))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["blocks"], (self.extent, self.geometry)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], meta: Any, size: Any, stride: Any) -> "PackedWeight":
        return PackedWeight(Memory(inner["blocks"]), *meta)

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
            return nn.Parameter(pack(self), self.requires_grad)
        if not self.is_leaf:
            raise InputError("only a leaf tensor can be deep-copied; detach() it first")
        twin = PackedWeight(copy.deepcopy(self.memory, memo), self.extent, self.geometry)
        twin.requires_grad, twin.grad = self.requires_grad, copy.deepcopy(self.grad, memo)
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, dtype={self.dtype}, device={self.device})"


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
            plain[memory] = memory.lend(*packed.extent) if on_loan else from_blocks(memory.blocks, *packed.extent)
        return plain[memory].as_strided(*packed.geometry)

    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in func._schema.arguments if each.is_write]
    plain_args, plain_kwargs = tree_map_only(PackedWeight, unpack, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    for before, after in zip(tree_leaves((args, kwargs)), tree_leaves((plain_args, plain_kwargs)), strict=True):
        if isinstance(before, PackedWeight) and any(before is each for each in tree_leaves(written)):
            if after.shape != before.shape:
                raise InputError(f"{func} would resize a packed weight; call ascmm.unpatch first")
            before.memory.blocks.copy_(to_blocks(plain[before.memory]))
    return return_and_correct_aliasing(func, args, kwargs, result) if written else result
