"""RMS norms. Each computes in float32 and rounds once."""

import torch
from torch import Tensor


def rms(x: Tensor, eps: float) -> Tensor:
    """In float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last dim. A weight as wide as several streams gives each stream its own slice."""
    return (rms(x, eps) * (1 + weight.float().view(-1, x.shape[-1]))).to(x.dtype)
