"""Between torch's tensors and numpy's arrays. Both go through bytes, since torch knows no bf16 of numpy's."""

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
import torch

from ascmm.dtypes import DTYPES

MATMUL_DTYPES = {getattr(torch, dtype.torch): name for name, dtype in DTYPES.items() if dtype.outputs}


def to_torch(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Shares the memory of a contiguous tensor on the CPU."""
    data = tensor.detach().cpu().resolve_neg().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    return data.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)
