"""Between torch's tensors and numpy's arrays. Both go through bytes, since torch knows no bf16 of numpy's."""

import sys

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
import torch

from ascmm.dtypes import DTYPES
from ascmm.schemes import SCALES


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, DTYPES[name].torch)


def scale_dtype(name: str) -> torch.dtype:
    """torch_npu packs scales into int64."""
    return torch.int64 if name == "uint64" else torch_dtype(name)


DTYPE_NAMES = {torch_dtype(each.stored_as): each.stored_as for each in DTYPES.values()} | {torch.float64: "fp64"}
SCALE_DTYPES = tuple(map(scale_dtype, SCALES))


def npu_format(tensor: torch.Tensor) -> int:
    """torch_npu's number for the order of a tensor's memory. Any other device's is row-major, which is 0."""
    return sys.modules["torch_npu"].get_npu_format(tensor) if getattr(tensor, "is_npu", False) else 0


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device goes into a graph, so that the host can neither wait for it nor upload to it."""
    return device.type == "npu" and sys.modules["torch_npu"].npu.is_current_stream_capturing()


def span(tensor: torch.Tensor) -> int:
    """The elements from a tensor's first to its last, with all that lie between."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """What a kernel finds behind the tensor's address."""
    return tensor.detach().as_strided([span(tensor)], [1])


def to_torch(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Shares the memory of a contiguous tensor on the CPU."""
    data = tensor.detach().cpu().resolve_neg().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    return data.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)
