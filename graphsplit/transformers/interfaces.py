"""What the patched decoder's layers call: our interface functions, and a stateless cache.

This is the code that is traced and captured. While the probe runs, it reports each call to a
`SiteObserver`, so that the checks cost nothing afterwards.
"""

import functools
import inspect
import types
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    EncoderDecoderCache,
    masking_utils,
)
from transformers.integrations.moe import ExpertsInterface

from graphsplit.transformers import internals, ops
from graphsplit.transformers.calls import CACHE_NAMES
from graphsplit.transformers.errors import UnsupportedError
from graphsplit.transformers.sites import BIDIRECTIONAL, FULL, SLIDING

NAME = "graphsplit"
observer: ContextVar[Any] = ContextVar("observer", default=None)


def _observer() -> Any:
    return None if torch.compiler.is_dynamo_compiling() else observer.get()


class _EmptyLayer:
    """A cache layer with keys of zero width, for cross-attention to read."""

    is_compileable = is_sliding = False

    def __init__(self, like: Tensor) -> None:
        self.keys = self.values = like.new_empty(1, 1, 1, 0)


class StatelessCache(Cache):  # type: ignore[misc]
    """A cache that stores nothing: the real one is updated in the op that follows."""

    def __init__(
        self, layers: int, like: Tensor, slots: Tensor | None, real: Tensor | None
    ) -> None:
        super().__init__(layers=[_EmptyLayer(like)] * layers)
        self.slots, self.real_tokens = slots, real

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if probing := _observer():
            probing.on_cache_update(key, value, layer_idx)
        return key, value

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        """Return offsets that give each token's own slot when a model adds `arange(length)`."""
        if probing := _observer():
            probing.reads_length = True
        assert self.slots is not None
        return self.slots[0] - torch.arange(self.slots.shape[1], device=self.slots.device)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


class StatelessEncoderDecoderCache(EncoderDecoderCache):  # type: ignore[misc]
    """The stateless cache of a decoder whose cross-attention already has its keys."""

    def __init__(self, cache: StatelessCache) -> None:
        self.self_attention_cache = self.cross_attention_cache = cache
        self.is_updated = dict.fromkeys(range(len(cache.layers)), True)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0


def _mask(mask_function: Any, config: Any, local_size: int | None = None, **given: Any) -> str:
    """Return the name of the mask's kind, which the model routes to its layers as the mask."""
    if mask_function is masking_utils.causal_mask_function:
        return FULL
    if mask_function is masking_utils.bidirectional_mask_function:
        return BIDIRECTIONAL
    # transformers forbids the skip once a model has laid a mask of its own over the window.
    is_window = local_size is not None and local_size == getattr(config, "sliding_window", None)
    is_chunked = getattr(config, "attention_chunk_size", None) is not None
    if is_window and given.get("allow_is_causal_skip") and not is_chunked:
        return SLIDING
    raise UnsupportedError("its attention mask is neither causal nor a sliding window.")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if probing := _observer():
        probing.on_attention(module, key, value, attention_mask, kwargs)
    new = [x[0].transpose(0, 1) if x.shape[-1] else None for x in (key, value)]
    sinks = kwargs.get("s_aux")
    return ops.attention(query[0].transpose(0, 1), *new, sinks, module.graphsplit_site)[None], None


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    result = run_experts(module, hidden_states, top_k_index, top_k_weights)
    if probing := _observer():
        return probing.on_experts(module, (hidden_states, top_k_index, top_k_weights), result)
    return result


def run_experts(module: Any, hidden_states: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Run a mixture of experts as two grouped matrix products."""

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        weight = weight.mT if module.is_transposed else weight
        product = ops.expert_linear(x.to(weight.dtype), weight, choices)
        if module.has_bias:
            product = product + getattr(module, f"{name}_bias")[choices]
        return product.flatten(0, 1)

    top_k = choices.shape[1]
    rows = hidden_states[:, None].expand(-1, top_k, -1)
    inner = internals.activate(
        module, project(rows, "gate_up_proj" if module.has_gate else "up_proj")
    )
    results = project(inner.unflatten(0, (-1, top_k)), "down_proj")
    results = internals.normalise(module, results, choices.flatten()).unflatten(0, (-1, top_k))
    return (results * weights[..., None]).sum(1).to(hidden_states.dtype)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
ExpertsInterface.register(NAME, _experts)


def _subclass(original: type, **members: Any) -> type:
    return type(original.__name__, (original,), {"__module__": original.__module__, **members})


@functools.cache
def with_deferred_bias(original: type) -> type:
    """Return a subclass whose `compute_bias` returns the number of its module's call site.

    A relative position bias has a column for each key, so it is computed in the op. The model
    passes the number from layer to layer in its place.
    """
    return _subclass(original, compute_bias=lambda self, *args, **kwargs: self.graphsplit_site)


def _conv1d_fn(
    x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **rest: Any
) -> Any:
    convolved = ops.causal_conv1d(x[0].T, weight, bias, activation, rest["graphsplit_site"])
    return convolved[None].mT


def _conv1d_forward(conv1d: Any, x: Tensor, cache: None, layer_idx: int, **rest: Any) -> Tensor:
    return _conv1d_fn(x, conv1d.weight.squeeze(1), conv1d.bias, **rest)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **rest: Any
) -> Any:
    l2norm, site = rest.get("use_qk_l2norm_in_kernel", False), rest["graphsplit_site"]
    return ops.gated_delta_rule(query[0], key[0], value[0], g[0], beta[0], l2norm, site)[None], None


@functools.cache
def split_at_delta_rule(original: Any) -> type:
    """Return a subclass of a gated delta net that calls our ops.

    The original `forward` runs as it does with no cache, and finds the ops under the usual names.
    """
    own = inspect.unwrap(original.forward)
    names: dict[str, Any] = own.__globals__ | {ops.CHUNKED_RULE: _delta_rule}
    newer, older = ops.CONVOLUTIONS
    names[newer], names[older] = _conv1d_forward, _conv1d_fn
    del names["__name__"]  # Otherwise Dynamo would look the names up in the original's module.
    rebound = types.FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)

    def forward(self: Any, hidden_states: Tensor, **given: Any) -> Tensor:
        (cache,) = [given[name] for name in CACHE_NAMES if name in given]
        if probing := _observer():
            probing.on_delta_rule(self, inspect.getmodule(own))
        real, site = cache.real_tokens, self.graphsplit_site
        return rebound(self, hidden_states, attention_mask=real, graphsplit_site=site)

    return _subclass(original, forward=forward)


class RotaryStub(nn.Module):
    """The replacement for a RoPE module whose frequencies change with the length."""

    def __init__(self, site: int, width: int) -> None:
        super().__init__()
        self.graphsplit_site, self.width = site, width

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        if probing := _observer():
            probing.on_rotary(self)
        cos, sin = ops.rotary(x[0], position_ids[0], self.width, self.graphsplit_site)
        return cos[None], sin[None]


class MixerStub(nn.Module):
    """The replacement for a layer with a recurrent state, all of which runs in the op."""

    def __init__(self, site: int, module: nn.Module) -> None:
        super().__init__()
        # The layer around it may read these.
        vars(self).update({n: x for n, x in vars(module).items() if isinstance(x, int | str)})
        self.graphsplit_site = site

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if probing := _observer():
            probing.on_mixer(self, args, kwargs)
        return ops.mixer(hidden_states[0], self.graphsplit_site)[None]
