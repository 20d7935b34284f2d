"""Attention that avoids cuDNN, which plans anew for each length, at some 40 ms a plan.

torch's switch for that backend holds for the whole process, so this picks a kernel by name.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

_ALIGNMENT = 16


def attention_without_cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`, by flash or memory-efficient attention where they apply."""
    aten = torch.ops.aten
    # torch pads other head sizes, and casts under autocast, before it calls a kernel.
    if query.is_cuda and not query.shape[-1] % 8 and not torch.is_autocast_enabled("cuda"):
        given = cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
        if cuda.can_use_flash_attention(given):
            flash = aten._scaled_dot_product_flash_attention.default
            return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if cuda.can_use_efficient_attention(given):
            bias = None if attn_mask is None else _as_bias(attn_mask, query, key.shape[-2])
            efficient = aten._scaled_dot_product_efficient_attention.default
            return efficient(query, key, value, bias, False, dropout_p, is_causal, scale=scale)[0]
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def left_padded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: tuple[Tensor, Tensor],
    scale: float,
    window: int | None,
) -> Tensor:
    """Causal flash attention on [batch, length, heads, width], with no mask or repeated KV head.

    A row is two sequences: its padding, which attends to nothing and gets zeros, and its tokens.
    `bounds` has their starts in the flat batch followed by its end, and their numbers of keys.
    """
    (starts, keys), length = bounds, query.shape[1]
    flat = (x.flatten(0, 1) for x in (query, key, value))
    result = torch.ops.aten._flash_attention_forward.default(
        *(*flat, starts, starts, length, length, 0.0, True, False),
        scale=scale,
        window_size_left=window and window - 1,
        window_size_right=window and 0,
        seqused_k=keys,
    )[0]
    return result.view(query.shape)


def _as_bias(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """The memory-efficient kernel adds its mask to the scores, and needs its rows aligned."""
    bias = query.new_zeros(*mask.shape[:-1], keys + -keys % _ALIGNMENT)[..., :keys]
    if mask.dtype == torch.bool:
        bias.masked_fill_(~mask, -torch.inf)
    else:
        bias.copy_(mask)
    return bias.expand(*query.shape[:-1], keys)
