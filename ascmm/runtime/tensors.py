"""Between torch's tensors and numpy's arrays. Both go through bytes, since torch knows no bf16 of numpy's."""

import sys

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
import torch

from ascmm.dtypes import DTYPES
from ascmm.schemes import SCALES, X_DTYPES


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, DTYPES[name].torch)


MATMUL_DTYPES = {torch_dtype(name): name for name in X_DTYPES}
DTYPE_NAMES = MATMUL_DTYPES | {torch.int32: "int32"}  # with those of outputs
SCALE_DTYPES = tuple(torch_dtype(name.replace("uint", "int")) for name in SCALES)  # torch_npu packs into int64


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
