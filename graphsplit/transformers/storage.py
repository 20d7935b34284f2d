"""Memory that stays put, so that the decode graphs of one request serve the next."""

import copy
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from graphsplit.transformers.decode import Attention, Decode, kernel_settings
from graphsplit.transformers.kernels.references import Span
from graphsplit.transformers.sites import AttentionSite, RecurrentSite, Site

# A row's slots come in these steps. A sliding window moves to the front after so many tokens.
STEP = 256
_LEAST_TOKENS = 1024
_MAX_LAYOUTS = 64
_MAX_KV_HEADS = 1024


@dataclass
class Group:
    """The layers of a cache that hold the same tokens: all of one window, or of the encoder."""

    is_cross: bool
    window: int | None
    slots: int
    span: Span
    buffers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The keys and values of each layer."""


@dataclass
class Layout:
    """The storage, as the calls of one batch size see it."""

    sites: Mapping[int, Site]
    """Their id is in this layout's key."""
    decode: Decode
    groups: list[Group]
    recurrent: dict[int, Any]
    """By layer, a copy of the cache's own whose state is in the storage."""


def layers_of(cache: Any, *, is_cross: bool) -> list[Any]:
    name = "cross_attention_cache" if is_cross else "self_attention_cache"
    return getattr(cache, name, cache).layers


def state_in(layer: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where a recurrent layer keeps its tensors."""
    for name, value in vars(layer).items():
        if isinstance(value, dict):
            yield from ((value, key) for key, item in value.items() if isinstance(item, Tensor))
        elif isinstance(value, Tensor) and name not in ("keys", "values"):
            yield vars(layer), name


class Storage:
    """A flat buffer for each tensor of a cache, which grows when it must and never shrinks.

    Every batch size is a view of the same buffers, so memory follows the largest request.
    """

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}
        self._tokens = {False: _LEAST_TOKENS, True: _LEAST_TOKENS}
        """How many there is room for: of the decoder, and of the encoder."""
        self._layouts: dict[Hashable, Layout] = {}
        self._addresses: set[int] = set()
        self._stream: torch.cuda.Stream | None = None

    def hand_over(self, device: torch.device) -> None:
        """Have a new request's stream wait for the last one's, which may still read the buffers."""
        if device.type == "cuda":
            last, self._stream = self._stream, torch.cuda.current_stream(device)
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._addresses

    def layout(self, sites: Mapping[int, Site], cache: Any, batch: int, past: int) -> Layout:
        """It has room for one more token than the `past` ones."""
        slots = {False: self._slots(batch, past + 1, is_cross=False)}
        if hasattr(cache, "cross_attention_cache"):
            encoded = cache.cross_attention_cache.get_seq_length()
            slots[True] = self._slots(batch, encoded, is_cross=True)
        windows = [getattr(x, "sliding_window", None) for x in layers_of(cache, is_cross=False)]
        key = id(sites), batch, *slots.values(), *windows
        if key not in self._layouts:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            # A later request may write to the buffers outside inference mode.
            with torch.inference_mode(False), torch.no_grad():
                layout = self._lay_out(sites, cache, batch, slots)
            self._layouts[key] = layout
            self._addresses = {buffer.data_ptr() for buffer in self._buffers.values()}
        return self._layouts[key]

    def _slots(self, batch: int, needed: int, *, is_cross: bool) -> int:
        """Growing records the graph anew, so it goes in doublings, and from 2,048 in quarters."""
        if self._tokens[is_cross] // batch // STEP * STEP < needed:
            power = max(STEP, 2 ** math.ceil(math.log2(needed)))
            step = power if power <= 2048 else power // 8
            self._tokens[is_cross] = batch * step * math.ceil(needed / step)
        return self._tokens[is_cross] // batch // STEP * STEP

    def _view(self, name: Hashable, like: Tensor, *shape: int, dtype: Any = None) -> Tensor:
        name, count = (name, dtype or like.dtype, like.device), math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < count:
            self._layouts.clear()  # They would keep the old buffer alive.
            self._buffers.pop(name, None)
            self._buffers[name] = like.new_zeros(count, dtype=dtype)
        return self._buffers[name][:count].view(shape)

    def _lay_out(
        self, sites: Mapping[int, Site], cache: Any, batch: int, slots: dict[bool, int]
    ) -> Layout:
        groups: dict[Hashable, Group] = {}
        recurrent: dict[int, Any] = {}
        biases: dict[Any, Tensor] = {}
        arguments: dict[int, Any] = {}
        for number, site in sites.items():
            if isinstance(site, RecurrentSite):
                layer = layers_of(cache, is_cross=False)[site.layer]
                recurrent[site.layer] = self._copy_of(layer, site.layer)
            if not isinstance(site, AttentionSite):
                arguments[number] = site
                continue
            layer = layers_of(cache, is_cross=site.is_cross)[site.layer]
            kind = site.is_cross, getattr(layer, "sliding_window", None)
            if kind not in groups:
                groups[kind] = self._group(*kind, layer.keys, batch, slots[site.is_cross])
            group = groups[kind]
            keys, values = (
                self._view((kind, site.layer, i), x, batch, x.shape[1], group.slots, x.shape[3])
                for i, x in enumerate((layer.keys, layer.values))
            )
            group.buffers[site.layer] = keys, values
            source = None if site.bias_from in biases else site.bias_from
            if source is not None:
                biases[source] = self._view(("bias", number), keys, keys.shape[1], group.slots)
            settings = kernel_settings(site, keys.shape[3])
            settings["window"] = min(filter(None, [settings["window"], group.window]), default=None)
            bias = biases.get(site.bias_from)
            arguments[number] = Attention(
                keys, values, group.span, settings, site.updates, bias, source
            )
        layers = [recurrent.get(index) for index in range(max(recurrent, default=-1) + 1)]
        return Layout(
            sites, Decode(batch, arguments, Cache(layers=layers)), [*groups.values()], recurrent
        )

    def _group(
        self, is_cross: bool, window: int | None, like: Tensor, batch: int, positions: int
    ) -> Group:
        span = Span(
            self._view(("position", is_cross), like, dtype=torch.int32),
            self._view(("first", is_cross, window), like, dtype=torch.int32),
            self._view(("is real", is_cross), like, batch, positions, dtype=torch.bool),
            self._view("counters", like, batch * _MAX_KV_HEADS, dtype=torch.int32),
        )
        slots = min(positions, (window // STEP + 2) * STEP) if window else positions
        return Group(is_cross, window, slots, span)

    def _copy_of(self, layer: Any, index: int) -> Any:
        copied = copy.copy(layer)
        vars(copied).update({n: dict(x) for n, x in vars(layer).items() if isinstance(x, dict)})
        copied.keys = copied.values = None
        for number, (holder, key) in enumerate([*state_in(copied)]):
            holder[key] = self._view(("state", index, number), holder[key], *holder[key].shape)
        return copied
