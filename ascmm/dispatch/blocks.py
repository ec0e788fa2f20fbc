"""The memory that a packed weight shares with its views."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ascmm.dispatch.routing import warn_once
from ascmm.runtime.layouts import from_blocks, to_blocks

_lending = threading.RLock()


def is_aliased(tensor: Tensor) -> bool:
    """Whether another tensor, or an array made from one, holds this tensor's memory."""
    own_holds = 2  # the tensor's, and that of the storage object which is asked
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > own_holds


class Memory:
    """The values of a packed weight: `blocks`, and at times a `plain` copy on loan.

    A borrower may write to the plain copy unseen. So it holds the true values until the last borrower lets go,
    and `blocks` is refreshed from it before each use.
    """

    def __init__(self, blocks: Tensor, packing: str = "nz", plain: Tensor | None = None) -> None:
        self.blocks, self.packing, self.plain = blocks, packing, plain

    def lend(self, extent: tuple[int, ...]) -> Tensor:
        with _lending, _disable_current_modes(), torch.inference_mode(False):
            if self.plain is None:
                self.plain = from_blocks(self.blocks, extent[-2], extent[-1], self.packing)
            return self.plain.data

    def refresh(self) -> Tensor:
        """The blocks, brought up to date. Ends a loan that nobody holds any more."""
        with _lending, _disable_current_modes(), torch.inference_mode():
            if self.plain is not None:
                still_held = is_aliased(self.plain)
                self.blocks.data.copy_(to_blocks(self.plain, self.packing))
                if still_held:
                    warn_once(
                        "A packed weight is packed again on every call, while a tensor or array from its "
                        "state_dict(), .data or numpy() is alive. Clone what you keep."
                    )
                else:
                    self.plain = None
            return self.blocks

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self.refresh(), self.packing)
