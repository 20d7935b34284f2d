"""The kernels' references, in plain torch. None of them synchronizes with the device."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class KVSpan:
    """The slots of a KV buffer that hold tokens. Every field is on the device."""

    position: Tensor
    """The position of the newest token, 0-d."""
    first: Tensor
    """The position of the token in slot 0, 0-d."""
    is_real: Tensor
    """A [batch, positions] mask that is False for the padding of a batch."""
    counters: Tensor
    """At least batch * KV heads int32 zeros, which the kernel uses and leaves as zeros."""


class AttentionPrologue(Protocol):
    """What a pass has moved into attention from before it: work on each query and key head."""

    def __call__(self, query: Tensor, key: Tensor | None) -> tuple[Tensor, Any]:
        """Do that work apart from attention, on [tokens, heads, width]."""

    def for_kernel(self) -> tuple[Any, Any, Any]:
        """Return a device function like the kernel's `_load_heads`, and its `extras`.

        The extras are those for the queries, and then those for the keys.
        """


def decode_attention(
    query: Tensor,
    new: tuple[Tensor, Tensor] | None,
    keys: Tensor,
    values: Tensor,
    span: KVSpan,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    prologue: AttentionPrologue | None = None,
) -> Tensor:
    """Store each row's `new` key and value, and attend to the last `window` tokens.

    query: [rows, heads, key width]; new: [rows, KV heads, width] twice;
    keys, values: [batch, KV heads, slots, width]; sinks: [heads]; bias: [heads, slots].
    The result is [rows, heads, value width]. Rows past the batch are padding, and get zeros.
    """
    rows, (batch, kv_heads, slots, _) = len(query), keys.shape
    if prologue is not None:
        query, key = prologue(query, None if new is None else new[0])
        new = new and (key, new[1])
    if new is not None:
        slot = (span.position - span.first).view(1).long()
        keys.index_copy_(2, slot, new[0][:batch, :, None])
        values.index_copy_(2, slot, new[1][:batch, :, None])
    positions = span.first + torch.arange(slots, device=keys.device)
    is_visible = positions <= span.position
    if window is not None:
        is_visible &= positions > span.position - window
    is_visible = is_visible & span.is_real.index_select(1, positions.minimum(span.position))

    grouped = query[:batch].unflatten(1, (kv_heads, -1)).float()
    scores = (grouped @ keys.float().mT).flatten(1, 2) * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias
    scores = scores.where(is_visible[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().expand(batch, -1)[..., None]], -1)
    # The other slots may hold NaN, and a row of padding alone has NaN for weights.
    weights = scores.softmax(-1)[..., :slots].where(is_visible[:, None], 0)
    visible_values = values.float().where(is_visible[:, None, :, None], 0)
    result = (weights.unflatten(1, (kv_heads, -1)) @ visible_values).flatten(1, 2)
    return F.pad(result.to(query.dtype), (0, 0, 0, 0, 0, rows - batch))


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, length: int, silu: bool
) -> Tensor:
    """Convolve each channel over the tokens so far, and return the last `length` of them.

    x: [batch, tokens, channels]; weight: [channels, taps]; bias: [channels].
    """
    padded = F.pad(x.mT, (weight.shape[1] - 1, 0))
    result = F.conv1d(padded, weight[:, None], bias, groups=len(weight)).mT[:, -length:]
    return (F.silu(result) if silu else result).contiguous()


def expert_linear(x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    """Multiply each of a token's rows by the weight of the expert that it has chosen.

    x: [tokens, top-k, in]; weight: [experts, out, in]; choices: [tokens, top-k].
    The result is [tokens, top-k, out].
    """
    result = x.new_zeros(*choices.shape, weight.shape[1])
    for expert, expert_weight in enumerate(weight):
        result = (x @ expert_weight.T).where((choices == expert)[..., None], result)
    return result.contiguous()
