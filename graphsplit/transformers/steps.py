"""The state of one call that the split ops use: for piecewise graphs, or for one full graph."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, masking_utils

from graphsplit.adapters import attention_without_cudnn, left_padded_attention
from graphsplit.transformers import internals, kernels
from graphsplit.transformers.calls import DecoderCall, cache_name_of
from graphsplit.transformers.kernels.references import AttentionPrologue, KVSpan
from graphsplit.transformers.sites import BIDIRECTIONAL, SLIDING, AttentionSite, MixerSite, Site

# The kernel follows `scaling` and `softcap`, and takes the window from the kind of mask.
KNOWN_CONSTANTS = {"scaling", "softcap", "sliding_window", "dropout", "is_causal", "use_cache"}


def as_batch(step: Any, flat: Tensor) -> Tensor:
    """Reshape flat tokens to [batch, length], without the padding rows of a full graph."""
    count = step.batch * step.length
    real = flat if len(flat) == count else flat[:count]
    return real.view(step.batch, step.length, *flat.shape[1:])


def as_flat(batched: Tensor, like: Tensor) -> Tensor:
    """Undo `as_batch`, for a result with the rows and the dtype of `like`."""
    flat = batched.flatten(0, 1).to(like.dtype).contiguous()
    padding = len(like) - len(flat)
    return F.pad(flat, [0, 0] * (flat.dim() - 1) + [0, padding]) if padding else flat


class _WithoutCudnn(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.scaled_dot_product_attention:
            function = attention_without_cudnn
        return function(*args, **kwargs or {})


def avoiding_cudnn(device: torch.device) -> AbstractContextManager[Any]:
    """Keep attention off cuDNN. Unlike `sdpa_kernel`, this affects only the calling thread."""
    is_possible = device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled()
    return _WithoutCudnn() if is_possible else nullcontext()


def _bounds_of_prompts(call: DecoderCall, like: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the bounds for `left_padded_attention`, if this is a first prefill that it serves."""
    mask, shape = call.mask, (call.batch, call.length)
    if (
        call.length == 1
        or like.dtype not in (torch.float16, torch.bfloat16)
        or not (kernels.run_on(call.device) and torch.backends.cuda.flash_sdp_enabled())
        or torch.is_autocast_enabled("cuda")
        or type(call.cache) is not DynamicCache
        or call.cache.get_seq_length()
        or not (mask is None or (isinstance(mask, Tensor) and mask.shape == shape))
    ):
        return None
    is_real = np.ones(shape, bool) if mask is None else mask.cpu().bool().numpy()
    if (is_real[:, :-1] > is_real[:, 1:]).any():
        return None
    real = is_real.sum(1)
    starts = np.append(0, np.stack([call.length - real, real], 1).cumsum())
    both = np.append(starts, np.stack([0 * real, real], 1)).astype(np.int32)
    on_device = torch.from_numpy(both).to(call.device)
    return on_device[: len(starts)], on_device[len(starts) :]


class PiecewiseStep:
    """A piecewise call: transformers' own cache, masks and attention run between its graphs."""

    def __init__(
        self,
        call: DecoderCall,
        sites: Mapping[int, Site],
        config: Any,
        like: Tensor,
        fast_kernels: bool,
    ) -> None:
        """Prepare the step. Masks are made here, before the cache has grown.

        `like` has the model's dtype. With `fast_kernels`, ours may replace the model's functions.
        """
        self.uses_fast_kernels = fast_kernels
        self.batch, self.length, self.sites = call.batch, call.length, sites
        self.own_cache = call.own_cache
        self.positions = call.tokens.get("position_ids")
        self._call, self._config = call, config
        self._embeds = like.new_empty(call.batch, call.length, 0)
        self._backends = avoiding_cudnn(call.device)
        attention = [site for site in sites.values() if isinstance(site, AttentionSite)]
        is_plain = fast_kernels and all(site.is_plain for site in attention)
        self._bounds = _bounds_of_prompts(call, like) if is_plain and attention else None
        kinds = set() if self._bounds else {site.mask for site in attention}
        self._masks = {kind: self._mask(kind) for kind in kinds}
        self._shared: dict[int, Any] = {site.layer: None for site in attention if not site.updates}
        self._biases: dict[Any, Tensor] = {}
        if any(site.bias_from for site in attention):
            # Adding copies a static cache's length, which its update changes in place.
            self._past = call.cache.get_seq_length() + 0 if call.cache is not None else 0
        if any(isinstance(site, MixerSite) for site in sites.values()):
            self.recurrent_mask = self._mask("linear_attention")
        for site in attention:
            if site.is_cross and not call.cache.is_updated.get(site.layer):
                self._project_encoder_states(site.module, like)

    def _project_encoder_states(self, module: Any, like: Tensor) -> None:
        """Have the module cache the encoder's keys and values, which it does when it attends.

        The encoder's states can have any length, so no graph can project them.
        """
        call = self._call
        query = like.new_zeros(call.batch, 1, self._config.hidden_size)
        given = {"key_value_states": call.encoder_states, str(cache_name_of(module)): call.cache}
        with self._backends:
            module.forward(query, **given)

    def _mask(self, kind: str | None) -> Any:
        call, config, embeds = self._call, self._config, self._embeds
        if kind is None:
            return None
        if kind == BIDIRECTIONAL:
            create = masking_utils.create_bidirectional_mask
            return create(config, embeds, call.encoder_mask, call.encoder_states)
        if isinstance(call.mask, dict):
            return call.mask[kind]
        create = masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING[kind]
        return create(config, embeds, call.mask, call.own_cache, position_ids=self._text_positions)

    @property
    def _text_positions(self) -> Tensor | None:
        """The positions of the text, without the three rows that multimodal RoPE adds."""
        positions = self.positions
        return positions[0] if positions is not None and positions.dim() == 3 else positions

    def attend(
        self,
        number: int,
        query: Tensor,
        new: tuple[Tensor, Tensor] | None,
        sinks: Tensor | None,
        prologue: AttentionPrologue | None,
    ) -> Tensor:
        """Write the KV cache and attend. Tensors are [tokens, heads, width]."""
        if prologue is not None:
            query, key = prologue(query, None if new is None else new[0])
            new = new and (key, new[1])
        new = new and (as_batch(self, new[0]), as_batch(self, new[1]))
        return as_flat(self._attend(self.sites[number], as_batch(self, query), new, sinks), query)

    def _attend(self, site: Any, query: Tensor, new: Any, sinks: Tensor | None) -> Tensor:
        keys, values = self._keys_and_values(site, new)
        if self._bounds and new:
            settings = kernel_settings(site, query.shape[-1])
            return left_padded_attention(
                query, new[0], new[1], self._bounds, settings["scale"], settings["window"]
            )
        return self.call_attention(site, query.transpose(1, 2), keys, values, sinks)

    def _keys_and_values(self, site: AttentionSite, new: Any) -> tuple[Tensor, Tensor]:
        if site.is_cross:
            layer = self._call.cache.cross_attention_cache.layers[site.layer]
            return layer.keys, layer.values
        both = new[0].transpose(1, 2), new[1].transpose(1, 2)
        if self.own_cache is None:
            return both
        if not site.updates:
            return self._shared[site.layer]
        both = self.own_cache.update(*both, site.layer)
        if site.layer in self._shared:
            self._shared[site.layer] = both
        return both

    def call_attention(
        self, site: AttentionSite, query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        given = dict(site.constants)
        if site.takes_positions:
            given["position_ids"] = self._text_positions
        if sinks is not None:
            given["s_aux"] = sinks
        if site.has_zero_bias:
            given["position_bias"] = query.new_zeros(1, *query.shape[1:3], keys.shape[2])
        elif site.bias_from is not None:
            given["position_bias"] = self.bias(site, keys.shape[2])
        with self._backends:
            return site.function(site.module, query, keys, values, self._masks[site.mask], **given)[
                0
            ]

    def bias(self, site: AttentionSite, keys: int) -> Tensor:
        if (source := site.bias_from) not in self._biases:
            self._biases[source] = source.compute_bias(
                self.length, keys, device=self._call.device, past_seen_tokens=self._past
            )
        return self._biases[source]


def kernel_settings(site: AttentionSite, key_width: int) -> dict[str, Any]:
    """Return the keywords with which `decode_attention` computes what the site's function does."""
    config, scale = site.module.config, site.constants.get("scaling")
    is_sdpa = internals.attention_name(config) == "sdpa"  # It ignores a soft cap.
    return {
        "scale": key_width**-0.5 if scale is None else float(scale),
        "softcap": None if is_sdpa else site.constants.get("softcap"),
        "window": config.sliding_window if site.mask == SLIDING else None,
    }


@dataclass(frozen=True)
class DecodeAttentionArgs:
    """The arguments of the decode kernel at one attention site."""

    keys: Tensor
    values: Tensor
    span: KVSpan
    settings: dict[str, Any]
    updates: bool
    bias: Tensor | None
    computes_bias: Any
    """The module that fills `bias`, at the first site that reads it."""


class FullGraphStep(nn.Module):
    """A decode step that is one graph: its ops read static buffers, and lengths on the device.

    It is a module, so that each call checks it from a flat list, and its tensors are static inputs.
    """

    length, uses_fast_kernels = 1, True
    recurrent_mask = positions = None

    def __init__(self, batch: int, sites: dict[int, Any], own_cache: Any) -> None:
        """`own_cache` holds only the recurrent layers."""
        super().__init__()
        self.batch, self.sites, self.own_cache = batch, sites, own_cache

    def attend(
        self,
        number: int,
        query: Tensor,
        new: tuple[Tensor, Tensor] | None,
        sinks: Tensor | None,
        prologue: AttentionPrologue | None,
    ) -> Tensor:
        """Write the KV cache and attend. Tensors are [rows, heads, width], with padding rows."""
        site = self.sites[number]
        if site.computes_bias is not None:
            bias = site.computes_bias.compute_bias(
                1, site.keys.shape[2], device=query.device, past_seen_tokens=site.span.position
            )
            site.bias.copy_(bias[0, :, 0])
        kernel = kernels.for_device("decode_attention", query.device)
        stored = site.keys, site.values, site.span
        extras = {"sinks": sinks, "bias": site.bias, "prologue": prologue}
        return kernel(query, new if site.updates else None, *stored, **extras, **site.settings)
