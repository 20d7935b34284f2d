"""RMS norms. Each computes in float32 and rounds once."""

import torch
from torch import Tensor


def rms(x: Tensor, eps: float) -> Tensor:
    """Return `x / sqrt(mean(x^2) + eps)` over the last dim, in float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return `rms(x) * (1 + weight)`, over the last dim.

    A weight as wide as several streams gives each stream its own slice.
    """
    return (rms(x, eps) * (1 + weight.float().view(-1, x.shape[-1]))).to(x.dtype)
