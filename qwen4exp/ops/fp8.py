"""8-bit floats, in the e4m3 format: casts to them, and matrices with a scale for each block."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
BLOCK = 128
"""The rows, and the columns, that share a scale."""


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturates to FP8, as the kernels' casts do. torch's own would overflow to NaN."""
    largest = torch.finfo(FP8).max
    return (x.clamp(-largest, largest) if dtype == FP8 else x).to(dtype)


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def dequantized(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., rows, cols], and [..., blocks(rows), blocks(cols)]. The last blocks may be short."""
    rows, cols = weight.shape[-2:]
    factors = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
    return (weight.float() * factors[..., :rows, :cols]).to(dtype)
