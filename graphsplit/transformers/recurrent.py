"""The bodies of the cuts in layers that keep a recurrent state.

They call the model's own functions, which use flash-linear-attention and causal-conv1d if those are
installed. The state is updated in place, so a full graph can hold a decode step of them.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from graphsplit.transformers import kernels

CONVOLUTIONS = ("causal_conv1d_forward", "causal_conv1d_fn")
"""What a gated delta net calls without a cache, in newer and in older releases."""
CHUNKED_RULE, RECURRENT_RULE = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"


def convolve(
    step: Any, number: int, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """The input and the result are [batch, length, channels]."""
    site, cache, x = step.sites[number], step.own_cache, x.mT
    if cache is not None and step.length == 1 and cache.has_previous_state(site.layer):
        layer = cache.layers[site.layer]
        if hasattr(layer, "increase_count"):
            layer.increase_count(0)
        update = site.functions.causal_conv1d_update
        return update(x, layer.conv_states[0], weight, bias, activation=activation).mT
    if cache is not None:
        x = cache.update_conv_state(x, site.layer, conv_kernel_size=weight.shape[-1])
    if step.takes_shortcuts and activation in (None, "silu", "swish") and kernels.run_on(x.device):
        kernel = kernels.for_device("causal_conv1d", x.device)
        return kernel(x.mT, weight, bias, step.length, activation is not None)
    convolved = site.functions.causal_conv1d_fn(x, weight, bias, activation=activation)
    return convolved[..., -step.length :].mT


def apply_delta_rule(step: Any, number: int, inputs: Sequence[Tensor], l2norm: bool) -> Tensor:
    site, cache = step.sites[number], step.own_cache
    query, key, value, g, beta = inputs
    # A cache that was reset holds zeros, which is the same as no state.
    state = None if cache is None else cache.layers[site.layer].recurrent_states[0]
    name = RECURRENT_RULE if state is not None and step.length == 1 else CHUNKED_RULE
    result, state = getattr(site.functions, name)(
        query,
        key,
        value,
        g=g,
        beta=beta,
        initial_state=state,
        output_final_state=cache is not None,
        use_qk_l2norm_in_kernel=l2norm,
    )
    if cache is not None:
        cache.update_recurrent_state(state, site.layer)
    return result


def mix(step: Any, number: int, hidden_states: Tensor) -> Tensor:
    site = step.sites[number]
    given = {site.cache_name: step.own_cache}
    if site.takes_mask:
        given["attention_mask"] = step.recurrent_mask
    if site.takes_positions:
        given["position_ids"] = step.positions
    return site.module(hidden_states, **site.constants, **given)
