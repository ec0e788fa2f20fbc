"""`ascmm.pack`: a weight stored in the cube's NZ form, which still behaves as an [N, K] tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from ascmm.dispatch.routing import DTYPES
from ascmm.errors import InputError
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # size, stride and offset in the plain [N, K] weight


def pack(weight: Tensor) -> "PackedWeight":
    """A copy of an [N, K] weight in the NZ layout, for `linear` and `quant_linear`.

    It is a snapshot: later changes to `weight` do not reach it, and no gradient flows back to `weight`.
    """
    if weight.dim() != 2 or weight.dtype not in DTYPES or not weight.numel():
        raise InputError(
            f"pack takes an [N, K] weight of {', '.join(DTYPES.values())}, not {list(weight.shape)} of {weight.dtype}"
        )
    n, k = weight.shape
    return PackedWeight(to_blocks(weight.detach()), (n, k), ((n, k), (k, 1), 0))


def to_blocks(weight: Tensor) -> Tensor:
    """[N, K] to [ceil(K / C0), N rounded up to 16, C0], padded with zeros; C0 is 32 bytes of elements."""
    (n, k), c0 = weight.shape, BLOCK_BYTES // weight.element_size()
    padded = torch.nn.functional.pad(weight, (0, -k % c0, 0, -n % FRACTAL_ROWS))
    return padded.unflatten(1, (-1, c0)).transpose(0, 1).clone(memory_format=torch.contiguous_format)


def from_blocks(blocks: Tensor, n: int, k: int) -> Tensor:
    return blocks.transpose(0, 1).flatten(1)[:n, :k].clone(memory_format=torch.contiguous_format)


class PackedWeight(Tensor):
    """A packed weight, or a view of one. `blocks` is the only copy of its values.

    Our ops read `blocks` in place. Any other op works on a passing plain copy, and what it writes is packed
    again: correct, and slow.
    """

    blocks: Tensor
    extent: tuple[int, int]  # N and K of the whole weight
    geometry: Geometry

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, blocks: Tensor, extent: tuple[int, int], geometry: Geometry) -> "PackedWeight":
        self = Tensor._make_wrapper_subclass(cls, *geometry, dtype=blocks.dtype, device=blocks.device)
        self.blocks, self.extent, self.geometry = blocks, extent, geometry
        return self

    def unpack(self) -> Tensor:
        """A plain copy."""
        return from_blocks(self.blocks, *self.extent).as_strided(*self.geometry)

    @property
    def is_whole(self) -> bool:
        return self.geometry == (self.extent, (self.extent[1], 1), 0)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.namespace == "ascmm":
            x, weight, *rest = args
            if isinstance(weight, cls) and weight.is_whole and x.shape[-1:] == weight.shape[1:]:
                return func(x, weight.blocks, *rest, packed_n=weight.extent[0])
        if func.is_view:
            return return_and_correct_aliasing(func, args, kwargs, args[0]._view(func, args[1:], kwargs))
        if torch.Tag.inplace_view in func.tags:
            raise InputError(f"{func} would reshape a packed weight in place; call ascmm.unpatch first")
        return _run_unpacked(func, args, kwargs)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A view shares the blocks, so that a write through it lands. An empty twin finds its geometry."""

        def wrap(view: Tensor) -> Tensor:
            if view.dtype != self.dtype:
                raise InputError("a packed weight has no view of another dtype; unpack() it first")
            geometry = tuple(view.shape), view.stride(), int(view.storage_offset())
            with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
                return PackedWeight(self.blocks, self.extent, geometry)

        twin = torch.empty(self.extent, dtype=self.dtype, device="meta").as_strided(*self.geometry)
        return tree_map_only(Tensor, wrap, func(twin, *args, **kwargs))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """What `Module.to` assigns. Values of the same kind are packed; others make the weight plain."""
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            replace_in_place(self, value)
        elif value is not self:
            self.detach().copy_(value.detach())

    # These would reach for memory that the wrapper does not have.

    def numpy(self, *, force: bool = False) -> Any:
        return self.unpack().numpy(force=force)

    def tolist(self) -> Any:
        return self.unpack().tolist()

    def share_memory_(self) -> "PackedWeight":
        self.blocks.share_memory_()
        return self

    # What torch.compile asks of a tensor subclass.

    def _stable_hash_for_caching(self) -> str:
        return repr((self.extent, self.geometry, self.dtype, self.device, self.requires_grad))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["blocks"], (self.extent, self.geometry)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], meta: Any, size: Any, stride: Any) -> "PackedWeight":
        return PackedWeight(inner["blocks"], *meta)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = PackedWeight(self.blocks.clone(), self.extent, self.geometry)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, dtype={self.dtype}, device={self.device})"


def replace_in_place(parameter: Tensor, value: Tensor) -> None:
    """Make the same object packed or plain, so that ties and optimisers keep their hold on it.

    Raises RuntimeError where torch has another hold on it, such as a view or a compiled graph.
    """
    new = torch.nn.Parameter(value.detach(), parameter.requires_grad)
    own = {"blocks", "extent", "geometry", "_is_param"}
    vars(new).update({name: each for name, each in vars(parameter).items() if name not in own})
    if parameter.grad is not None and parameter.shape == new.shape:
        new.grad = parameter.grad.to(new.device, new.dtype)
    torch.utils.swap_tensors(parameter, new)


def _run_unpacked(func: Any, args: Any, kwargs: Any) -> Any:
    plain: dict[int, Tensor] = {}  # one copy for all views of a weight, since they may overlap

    def unpack(packed: PackedWeight) -> Tensor:
        if id(packed.blocks) not in plain:
            plain[id(packed.blocks)] = from_blocks(packed.blocks, *packed.extent)
        return plain[id(packed.blocks)].as_strided(*packed.geometry)

    plain_args, plain_kwargs = tree_map_only(PackedWeight, unpack, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in func._schema.arguments if each.is_write]
    for each in tree_leaves(written):
        if isinstance(each, PackedWeight):
            each.blocks.copy_(to_blocks(plain[id(each.blocks)]))
    return return_and_correct_aliasing(func, args, kwargs, result) if written else result
