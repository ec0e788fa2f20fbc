"""The cube's NZ layout, and the memory that a packed weight shares with its views."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ascmm.dispatch.routing import warn_once
from ascmm.errors import InputError
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS

_lending = threading.RLock()


def to_blocks(weight: Tensor) -> Tensor:
    """[N, K] to [ceil(K / C0), N rounded up to 16, C0], padded with zeros; C0 is 32 bytes of elements."""
    (n, k), c0 = weight.shape, BLOCK_BYTES // weight.element_size()
    padded = torch.nn.functional.pad(weight, (0, -k % c0, 0, -n % FRACTAL_ROWS))
    return padded.unflatten(1, (-1, c0)).transpose(0, 1).clone(memory_format=torch.contiguous_format)


def from_blocks(blocks: Tensor, n: int, k: int) -> Tensor:
    return blocks.transpose(0, 1).flatten(1)[:n, :k].clone(memory_format=torch.contiguous_format)


def check_blocks(blocks: Tensor, n: int, x: Tensor) -> None:
    """Refuse an op's `packed_n` unless its weight is the NZ form of that many rows. A kernel would read past it."""
    k, c0 = x.shape[-1] if x.dim() else 0, BLOCK_BYTES // blocks.element_size()
    if n < 0 or blocks.shape != ((k + c0 - 1) // c0, n + -n % FRACTAL_ROWS, c0) or not blocks.is_contiguous():
        raise InputError(f"packed_n={n} goes with the contiguous NZ form of [{n}, {k}], not {list(blocks.shape)}")


def is_aliased(tensor: Tensor) -> bool:
    """Whether another tensor, or an array made from one, holds this tensor's memory."""
    own_holds = 2  # the tensor's, and that of the storage object which is asked
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > own_holds


class Memory:
    """The values of a packed weight: `blocks`, and at times a `plain` copy on loan.

    A borrower may write to the plain copy unseen. So it holds the true values until the last borrower lets go,
    and `blocks` is refreshed from it before each use.
    """

    def __init__(self, blocks: Tensor, plain: Tensor | None = None) -> None:
        self.blocks, self.plain = blocks, plain

    def lend(self, n: int, k: int) -> Tensor:
        with _lending, _disable_current_modes(), torch.inference_mode(False):
            if self.plain is None:
                self.plain = from_blocks(self.blocks, n, k)
            return self.plain.data

    def refresh(self) -> Tensor:
        """The blocks, brought up to date. Ends a loan that nobody holds any more."""
        with _lending, _disable_current_modes(), torch.inference_mode():
            if self.plain is not None:
                still_held = is_aliased(self.plain)
                self.blocks.data.copy_(to_blocks(self.plain))
                if still_held:
                    warn_once(
                        "A packed weight is packed again on every call, while a tensor or array from its "
                        "state_dict(), .data or numpy() is alive. Clone what you keep."
                    )
                else:
                    self.plain = None
            return self.blocks

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self.refresh(),)
