"""Keep attention over the tokens inside a padded graph, by masking its padding keys.

An encoder has little else that mixes rows, and a cut in each layer would cost more than the layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphsplit.padding.symbols import TokenSymbols

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# torch's fused kernels copy a mask whose rows do not start at a multiple of this.
_MASK_ALIGNMENT = 16


def axis_of_keys(tokens: TokenSymbols, function: Any, args: Any, kwargs: Any) -> int | None:
    """Return the axis that counts the keys, if `attention_over_real_keys` can make this call."""
    if function is not F.scaled_dot_product_attention:
        return None
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    tensors = [given[name] for name in _PARAMETERS[:3]]
    if tokens.are_in([given.get("scale"), *(tensor.shape[-1] for tensor in tensors)]):
        return None
    queries, keys = (tokens.axis_of(tensor.shape[-2]) for tensor in tensors[:2])
    is_causal = given.get("is_causal", False)
    return keys if is_causal is False or (is_causal is True and queries == keys) else None


def empty_length(device: torch.device) -> Tensor:
    return torch.empty((), dtype=torch.int32, device=device)


def set_length(length: Tensor, size: int) -> None:
    """Put a size on the device. Between graphs this gets the real size, and not the bucket."""
    length.fill_(size)


def attention_over_real_keys(
    length: Tensor,
    order: Sequence[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention` over the first `length` keys alone.

    The result has its dims in this memory `order`. A mask can select a kernel with another layout,
    on which the model's next `view` would fail.
    """
    is_real = torch.arange(key.shape[-2], device=key.device) < length
    # A weight of zero would not keep out a NaN. Uncompiled, each scalar operand costs a kernel.
    zero = key.new_zeros(())
    key, value = (torch.where(is_real[:, None], x, zero) for x in (key, value))
    if not is_causal:
        attn_mask = _bias(attn_mask, is_real, query)
    result = F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )
    return result.permute(*order).contiguous().movedim(tuple(range(len(order))), tuple(order))


def _bias(mask: Tensor | None, is_real: Tensor, query: Tensor) -> Tensor:
    """Return `mask` as numbers to add to the scores, with the padding keys masked too.

    Its rows are aligned at every size. Otherwise a trace would hold for aligned sizes or for the
    others, and so not at both a real count and its bucket.
    """
    if mask is None or mask.dtype is torch.bool:
        # The logarithms of True and False are 0 and minus infinity.
        bias, like = (is_real.unsqueeze(0) if mask is None else is_real & mask).log(), query
    else:
        bias, like = torch.where(is_real, mask, -torch.inf), mask
    count = is_real.shape[0]
    width = (count // _MASK_ALIGNMENT + 1) * _MASK_ALIGNMENT
    aligned = like.new_empty(*[1] * (query.dim() - bias.dim()), *bias.shape[:-1], width)
    return aligned.narrow(-1, 0, count).copy_(bias)
