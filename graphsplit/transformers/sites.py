"""The call sites of our split ops, as the probe records them. Each has a number in its model."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

FULL, SLIDING, BIDIRECTIONAL = "full_attention", "sliding_attention", "bidirectional"
"""The kinds of mask. The first two are transformers' names of layer types."""


@dataclass(frozen=True)
class AttentionSite:
    """What the probe has found at one call of the attention function."""

    module: Any
    """The user's own module, which is passed to `function`."""
    function: Callable[..., Any]
    layer: int
    """The index of its layer in the cache."""
    is_cross: bool
    updates: bool
    """Whether it writes the cache. If not, it reads what another layer has stored."""
    mask: str | None
    constants: dict[str, Any]
    takes_positions: bool
    bias_from: Any
    """The module whose `compute_bias` gives its relative position bias."""
    has_zero_bias: bool
    is_plain: bool
    """Whether it is torch's plain causal attention, at a head size that FlashAttention supports."""


@dataclass(frozen=True)
class DeltaRuleSite:
    """A gated delta net, which is split at its convolution and at its delta rule."""

    layer: int
    functions: ModuleType
    """The model's own Python module, which has its convolution and its delta rule."""


@dataclass(frozen=True)
class MixerSite:
    """Any other layer with a recurrent state, such as Mamba-2's. The whole layer runs in one op."""

    layer: int
    module: nn.Module
    constants: dict[str, Any]
    cache_name: str
    takes_mask: bool
    takes_positions: bool


@dataclass(frozen=True)
class RotarySite:
    """A RoPE module whose frequencies follow the longest position, which it reads on the host."""

    forward: Callable[..., Any]


Site = AttentionSite | DeltaRuleSite | MixerSite | RotarySite
RecurrentSite = DeltaRuleSite | MixerSite
