"""The ops at which a decoder is split.

Graphs see one flat sequence of tokens. These bodies reshape it to [batch, length] for the call's
`PiecewiseStep` or `FullGraphStep`, which holds the cache and the masks and travels as metadata.

The recurrent ops call the model's own functions, which use flash-linear-attention and causal-conv1d
if those are installed. They update the state in place, so a full graph can hold their decode step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import graphsplit
from graphsplit.transformers import kernels
from graphsplit.transformers.kernels.references import AttentionPrologue
from graphsplit.transformers.steps import as_batch, as_flat

CONVOLUTIONS = ("causal_conv1d_forward", "causal_conv1d_fn")
"""What a gated delta net calls without a cache, in newer and in older releases."""
CHUNKED_RULE, RECURRENT_RULE = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"


def _step() -> Any:
    """Return the call's step, or None in the probe's first run, which only finds the sites."""
    return graphsplit.current_metadata().graphsplit_step


@graphsplit.allow_padding
@graphsplit.split_op("graphsplit::attention")
def attention(
    query: Tensor, key: Tensor | None, value: Tensor | None, sinks: Tensor | None, site: int
) -> Tensor:
    """Write the KV cache and attend, on [tokens, heads, width]. Cross-attention adds no key."""
    return attend(query, key, value, sinks, site)


def attend(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    sinks: Tensor | None,
    site: int,
    prologue: AttentionPrologue | None = None,
) -> Tensor:
    """The body of `attention`, and of the op that a pass puts in its place."""
    if (step := _step()) is None:
        return _attention_like(query, key, value).zero_()
    new = None if key is None or value is None else (key, value)
    return step.attend(site, query, new, sinks, prologue)


@graphsplit.allow_padding
@graphsplit.split_op("graphsplit::causal_conv1d")
def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, site: int
) -> Tensor:
    if (step := _step()) is None:
        return _like(x).zero_()
    return as_flat(_convolve(step, site, as_batch(step, x), weight, bias, activation), x)


@graphsplit.allow_padding
@graphsplit.split_op("graphsplit::gated_delta_rule")
def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, l2norm: bool, site: int
) -> Tensor:
    if (step := _step()) is None:
        return _like(value).zero_()
    batched = [as_batch(step, tensor) for tensor in (query, key, value, g, beta)]
    return as_flat(_apply_delta_rule(step, site, batched, l2norm), value)


@graphsplit.allow_padding
@graphsplit.split_op("graphsplit::mixer")
def mixer(hidden_states: Tensor, site: int) -> Tensor:
    if (step := _step()) is None:
        return _like(hidden_states).zero_()
    return as_flat(_mix(step, site, as_batch(step, hidden_states)), hidden_states)


@graphsplit.split_op("graphsplit::rotary", capturable=False)
def rotary(x: Tensor, positions: Tensor, width: int, site: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines for [tokens] positions, in the dtype of `x`."""
    if (step := _step()) is None:
        return x.new_zeros(len(positions), width), x.new_zeros(len(positions), width)
    cos, sin = step.sites[site].forward(x, positions[None])
    return cos[0], sin[0]


@graphsplit.allow_padding
@torch.library.custom_op("graphsplit::expert_linear", mutates_args=())
def expert_linear(x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    """Multiply each token by its experts' weights. This op is not a split point.

    As one op, it hides the sort by expert, which would look like mixing rows.
    """
    return kernels.for_device("expert_linear", x.device)(x, weight, choices)


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


@attention.register_fake
def _attention_like(query: Tensor, key: Any, value: Any, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], (query if value is None else value).shape[-1])


causal_conv1d.register_fake(lambda x, *_: _like(x))
gated_delta_rule.register_fake(lambda query, key, value, *_: _like(value))
mixer.register_fake(lambda hidden_states, _: _like(hidden_states))
rotary.register_fake(lambda x, _, width, site: tuple(x.new_empty(x.shape[0], width) for _ in "cs"))
expert_linear.register_fake(lambda x, weight, choices: x.new_empty(*choices.shape, weight.shape[1]))


def _convolve(
    step: Any, number: int, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """Run the causal convolution and update its state. Tensors are [batch, length, channels]."""
    site, cache, x = step.sites[number], step.own_cache, x.mT
    if cache is not None and step.length == 1 and cache.has_previous_state(site.layer):
        layer = cache.layers[site.layer]
        if hasattr(layer, "increase_count"):
            layer.increase_count(0)
        update = site.functions.causal_conv1d_update
        return update(x, layer.conv_states[0], weight, bias, activation=activation).mT
    if cache is not None:
        x = cache.update_conv_state(x, site.layer, conv_kernel_size=weight.shape[-1])
    if (
        step.uses_fast_kernels
        and activation in (None, "silu", "swish")
        and kernels.run_on(x.device)
    ):
        kernel = kernels.for_device("causal_conv1d", x.device)
        return kernel(x.mT, weight, bias, step.length, activation is not None)
    convolved = site.functions.causal_conv1d_fn(x, weight, bias, activation=activation)
    return convolved[..., -step.length :].mT


def _apply_delta_rule(step: Any, number: int, inputs: Sequence[Tensor], l2norm: bool) -> Tensor:
    """Run the gated delta rule, and update its recurrent state."""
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


def _mix(step: Any, number: int, hidden_states: Tensor) -> Tensor:
    """Run a whole recurrent layer on the real cache."""
    site = step.sites[number]
    given = {site.cache_name: step.own_cache}
    if site.takes_mask:
        given["attention_mask"] = step.recurrent_mask
    if site.takes_positions:
        given["position_ids"] = step.positions
    return site.module(hidden_states, **site.constants, **given)
