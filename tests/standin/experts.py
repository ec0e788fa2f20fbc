"""The arithmetic of the vendor's ops for W4A8 experts and for SwiGLU, on CPU tensors. A weight is [E, K, N]."""

import torch
from torch.nn import functional as F


def unpacked(words):
    """Eight int4 lie in each int32, the first in the lowest bits."""
    values = words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15
    return (values - 16 * (values > 7)).flatten(-2)


def dequantised(x, weight, scale, token_scale, totals, assist=None, halves=torch.float64):
    """The rows that no expert gets are zeros.

    For int4 weights, x is split into two int4 that stand for x - 8, and `assist` makes up for the 8. The chip rounds
    each one's product to fp16; that is left to `halves`, as it could tip a token over.
    """
    if scale.dtype is torch.int64:
        scale = (scale >> 13 << 13).int().view(torch.float32)
    y, ends = torch.zeros(len(x), scale.shape[-1], dtype=torch.float64), totals.tolist()
    for expert, rows in enumerate(map(slice, [0, *ends], ends)):
        if assist is None:
            y[rows] = x[rows].double() @ weight[expert].double() * scale[expert]
            continue
        values = unpacked(weight[expert]).double()
        steps = scale[expert].reshape(-1, values.shape[1])  # a row for each group of K
        scaled = values * steps.repeat_interleave(len(values) // len(steps), 0)
        high, low = ((part.double() @ scaled).to(halves).double() for part in (x[rows] >> 4, (x[rows] & 15) - 8))
        y[rows] = 16 * high + low + assist[expert]
    return y * token_scale[:, None]


def swiglu_quant(y, limit=0.0):
    gate, up = y.float().chunk(2, -1)
    if limit > 0:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return quantise_rows(F.silu(gate) * up)


def quantise_rows(x):
    scale = x.float().abs().amax(-1) / 127
    return (x / scale[..., None]).nan_to_num().round().to(torch.int8), scale
