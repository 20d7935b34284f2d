"""What the probe has learnt of each place where the stack is cut."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

FULL, SLIDING, BIDIRECTIONAL = "full_attention", "sliding_attention", "bidirectional"
"""The kinds of mask. The first two are transformers' names of layer types."""


@dataclass(frozen=True)
class AttentionSite:
    module: Any
    """The user's own, which `function` is given."""
    function: Callable[..., Any]
    layer: int
    """Of the cache."""
    is_cross: bool
    updates: bool
    """False if it reads what another layer has stored."""
    mask: str | None
    constants: dict[str, Any]
    takes_positions: bool
    bias_from: Any
    """The module whose `compute_bias` gives its relative position bias."""
    has_zero_bias: bool
    is_plain: bool
    """It is torch's causal attention with nothing added, at a head size that suits flash."""


@dataclass(frozen=True)
class DeltaRuleSite:
    layer: int
    functions: ModuleType
    """The model's own Python module, which has its convolution and its delta rule."""


@dataclass(frozen=True)
class MixerSite:
    """Any other layer with a recurrent state, such as Mamba-2's. It runs whole."""

    layer: int
    module: nn.Module
    constants: dict[str, Any]
    cache_name: str
    takes_mask: bool
    takes_positions: bool


@dataclass(frozen=True)
class RotarySite:
    """RoPE whose frequencies follow the longest position, which it reads on the host."""

    forward: Callable[..., Any]


Site = AttentionSite | DeltaRuleSite | MixerSite | RotarySite
RecurrentSite = DeltaRuleSite | MixerSite
