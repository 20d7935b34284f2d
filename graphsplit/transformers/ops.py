"""The ops at which a decoder stack is cut.

Graphs see one flat sequence of tokens. These bodies give it its [batch, length] back, and hand it
to the call's `Step` or `Decode`, which has the cache and the masks and travels as metadata.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from graphsplit.transformers import kernels, recurrent


def _step() -> Any:
    """None in the probe's first run, which only finds the sites."""
    return graphsplit.current_metadata().graphsplit_step


def _batched(step: Any, flat: Tensor) -> Tensor:
    """In a full graph, padding rows follow the real ones."""
    count = step.batch * step.length
    real = flat if len(flat) == count else flat[:count]
    return real.view(step.batch, step.length, *flat.shape[1:])


def _flat(batched: Tensor, like: Tensor) -> Tensor:
    flat = batched.flatten(0, 1).to(like.dtype).contiguous()
    padding = len(like) - len(flat)
    return F.pad(flat, [0, 0] * (flat.dim() - 1) + [0, padding]) if padding else flat


@graphsplit.allow_padding
@graphsplit.split_op("graphsplit::attention")
def attention(
    query: Tensor, key: Tensor | None, value: Tensor | None, sinks: Tensor | None, site: int
) -> Tensor:
    """The cache update and attention, on [tokens, heads, width]. Cross-attention adds no key."""
    if (step := _step()) is None:
        return _attention_like(query, key, value).zero_()
    new = None if key is None or value is None else (_batched(step, key), _batched(step, value))
    return _flat(step.attend(site, _batched(step, query), new, sinks), query)


@graphsplit.allow_padding
@graphsplit.split_op("graphsplit::causal_conv1d")
def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, site: int
) -> Tensor:
    if (step := _step()) is None:
        return _like(x).zero_()
    return _flat(recurrent.convolve(step, site, _batched(step, x), weight, bias, activation), x)


@graphsplit.allow_padding
@graphsplit.split_op("graphsplit::gated_delta_rule")
def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, l2norm: bool, site: int
) -> Tensor:
    if (step := _step()) is None:
        return _like(value).zero_()
    batched = [_batched(step, tensor) for tensor in (query, key, value, g, beta)]
    return _flat(recurrent.apply_delta_rule(step, site, batched, l2norm), value)


@graphsplit.allow_padding
@graphsplit.split_op("graphsplit::mixer")
def mixer(hidden_states: Tensor, site: int) -> Tensor:
    if (step := _step()) is None:
        return _like(hidden_states).zero_()
    return _flat(recurrent.mix(step, site, _batched(step, hidden_states)), hidden_states)


@graphsplit.split_op("graphsplit::rotary", capturable=False)
def rotary(x: Tensor, positions: Tensor, width: int, site: int) -> tuple[Tensor, Tensor]:
    """The cosines and sines for [tokens] positions. `x` gives them their dtype."""
    if (step := _step()) is None:
        return x.new_zeros(len(positions), width), x.new_zeros(len(positions), width)
    cos, sin = step.sites[site].forward(x, positions[None])
    return cos[0], sin[0]


@graphsplit.allow_padding
@torch.library.custom_op("graphsplit::expert_linear", mutates_args=())
def expert_linear(x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    """This is no cut. As one op, it hides the sort by expert, which would look like mixing rows."""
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
