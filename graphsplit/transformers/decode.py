"""A decode step as one graph: its cuts read lengths on the device, and storage that stays put."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from graphsplit.transformers import internals, kernels
from graphsplit.transformers.kernels.references import Span
from graphsplit.transformers.sites import SLIDING, AttentionSite

# The kernel follows `scaling` and `softcap`, and takes the window from the kind of mask.
KNOWN_CONSTANTS = {"scaling", "softcap", "sliding_window", "dropout", "is_causal", "use_cache"}


def kernel_settings(site: AttentionSite, key_width: int) -> dict[str, Any]:
    """The keywords with which `decode_attention` computes what the site's function does."""
    config, scale = site.module.config, site.constants.get("scaling")
    is_sdpa = internals.attention_name(config) == "sdpa"  # It ignores a soft cap.
    return {
        "scale": key_width**-0.5 if scale is None else float(scale),
        "softcap": None if is_sdpa else site.constants.get("softcap"),
        "window": config.sliding_window if site.mask == SLIDING else None,
    }


@dataclass(frozen=True)
class Attention:
    """One site's arguments for the kernel."""

    keys: Tensor
    values: Tensor
    span: Span
    settings: dict[str, Any]
    updates: bool
    bias: Tensor | None
    computes_bias: Any
    """The module that fills `bias`, at the first site that reads it."""


class Decode(nn.Module):
    """As a module, it is checked from a flat list on each call, and its tensors are bound."""

    length, takes_shortcuts = 1, True
    recurrent_mask = positions = None

    def __init__(self, batch: int, sites: dict[int, Any], own_cache: Any) -> None:
        """`own_cache` has the recurrent layers alone."""
        super().__init__()
        self.batch, self.sites, self.own_cache = batch, sites, own_cache

    def attend(
        self, number: int, query: Tensor, new: tuple[Tensor, Tensor] | None, sinks: Tensor | None
    ) -> Tensor:
        """Tensors are [batch, 1, heads, width]."""
        site = self.sites[number]
        if site.computes_bias is not None:
            bias = site.computes_bias.compute_bias(
                1, site.keys.shape[2], device=query.device, past_seen_tokens=site.span.position
            )
            site.bias.copy_(bias[0, :, 0])
        new = (new[0][:, 0], new[1][:, 0]) if new and site.updates else None
        kernel = kernels.for_device("decode_attention", query.device)
        stored = site.keys, site.values, site.span
        return kernel(query[:, 0], new, *stored, sinks=sinks, bias=site.bias, **site.settings)[
            :, None
        ]
