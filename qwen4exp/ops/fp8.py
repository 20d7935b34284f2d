"""8-bit floats, in the e4m3 format: casts to them, and matrices with a scale for each block."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
BLOCK = 128
"""The number of rows, and of columns, that share a scale."""


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to `dtype`. FP8 saturates, as in the kernels, where torch's own cast would give NaN."""
    largest = torch.finfo(FP8).max
    return (x.clamp(-largest, largest) if dtype == FP8 else x).to(dtype)


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def dequantized(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply a [..., rows, cols] weight by its block scales. The last blocks may be short.

    `scales` is [..., blocks(rows), blocks(cols)].
    """
    rows, cols = weight.shape[-2:]
    factors = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
    return (weight.float() * factors[..., :rows, :cols]).to(dtype)
