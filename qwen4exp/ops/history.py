"""Look back over a request's last few tokens, across batches.

Those rows live in a ring, at their index modulo its length. So nothing is shifted, and a reused
slot needs no clearing: what lies before index 0 is never taken from it.

A call reads all that it needs of a ring before it writes to it. A kernel must keep that order
across its programs: in a prefill, late rows overwrite what early rows read.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen4exp.ops.batch import SCRATCH, Batch


def look_back(
    x: Tensor, ring: Tensor, batch: Batch, taps: int, dilation: int = 1, before_start: int = 0
) -> Tensor:
    """[tokens, width] -> [tokens, taps, width], oldest first and ending in the token's own row.

    `ring` is [slots, at least (taps - 1) * dilation, width], and is brought up to date.
    """
    slots, indices, length = batch.slots, batch.indices, ring.shape[1]
    rows = torch.arange(len(x), device=x.device)
    lags = torch.arange(taps - 1, -1, -1, device=x.device) * dilation

    earlier_rows, earlier_indices = rows[:, None] - lags, indices[:, None] - lags
    nearest = earlier_rows.clamp(min=0)
    is_in_batch = (earlier_rows >= 0) & (slots[nearest] == slots[:, None])
    window = x[nearest].where(
        is_in_batch[..., None], ring[slots[:, None], earlier_indices % length]
    )

    later_rows = rows + length
    is_overwritten = (later_rows < len(x)) & (slots[later_rows.clamp(max=len(x) - 1)] == slots)
    ring[slots.masked_fill(is_overwritten, SCRATCH), indices % length] = x
    return window.masked_fill((earlier_indices < 0)[..., None], before_start)


def causal_conv(x: Tensor, weight: Tensor, ring: Tensor, batch: Batch, dilation: int = 1) -> Tensor:
    """Depthwise, with SiLU, in float32. `x` is [tokens, width] and `weight` [width, 1, taps]."""
    window = look_back(x, ring, batch, weight.shape[-1], dilation)
    return F.silu((window * weight[:, 0].T.float()).sum(1))
