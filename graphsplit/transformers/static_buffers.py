"""Static buffers for the KV cache and recurrent state, and their binding to a `DynamicCache`.

Their addresses stay the same, so the decode graphs of one request serve the next.
"""

import copy
import math
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack
from transformers import Cache, DynamicCache

from graphsplit.transformers.calls import DecoderCall
from graphsplit.transformers.kernels.references import KVSpan
from graphsplit.transformers.sites import AttentionSite, RecurrentSite, RotarySite, Site
from graphsplit.transformers.steps import DecodeAttentionArgs, FullGraphStep, kernel_settings

# A row's slots are a multiple of this. A sliding window moves to the front after so many tokens.
SLOT_MULTIPLE = 256
_LEAST_TOKENS = 1024
_MAX_LAYOUTS = 64
_MAX_KV_HEADS = 1024

GROWS_FROM = "graphsplit_grows_from"
"""An attribute of the masks that are one earlier mask and then ones. It is that earlier mask."""
_NO_MASK = object()

_bindings: ContextVar["list[CacheBinding] | None"] = ContextVar("bindings", default=None)


@dataclass
class LayerGroup:
    """The cache layers that hold the same tokens: those of one window size, or of the encoder."""

    is_cross: bool
    window: int | None
    slots: int
    span: KVSpan
    buffers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The keys and values of each layer."""


@dataclass
class CacheLayout:
    """The views of the static buffers that the calls of one batch size use."""

    sites: Mapping[int, Site]
    """The sites are kept alive, since their id is in this layout's key."""
    decode: FullGraphStep
    groups: list[LayerGroup]
    recurrent: dict[int, Any]
    """For each recurrent layer, a copy of the cache's own whose state is in the buffers."""


def layers_of(cache: Any, *, is_cross: bool) -> list[Any]:
    name = "cross_attention_cache" if is_cross else "self_attention_cache"
    return getattr(cache, name, cache).layers


def state_in(layer: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yield each dict and key where a recurrent layer keeps a tensor."""
    for name, value in vars(layer).items():
        if isinstance(value, dict):
            yield from ((value, key) for key, item in value.items() if isinstance(item, Tensor))
        elif isinstance(value, Tensor) and name not in ("keys", "values"):
            yield vars(layer), name


class StaticBuffers:
    """A flat buffer for each tensor of a cache, which grows when it must and never shrinks.

    Every batch size is a view of the same buffers, so memory follows the largest request.
    """

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}
        self._tokens = {False: _LEAST_TOKENS, True: _LEAST_TOKENS}
        """The capacity in tokens: under False for the decoder, and under True for the encoder."""
        self._layouts: dict[Hashable, CacheLayout] = {}
        self._addresses: set[int] = set()
        self._stream: torch.cuda.Stream | None = None

    def wait_for_last_request(self, device: torch.device) -> None:
        """Have a new request's stream wait for the last one's, which may still read the buffers."""
        if device.type == "cuda":
            last, self._stream = self._stream, torch.cuda.current_stream(device)
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._addresses

    def layout(self, sites: Mapping[int, Site], cache: Any, batch: int, past: int) -> CacheLayout:
        """Return a layout with room for one more token than the `past` ones."""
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
        """Return the slots of a row, and raise the capacity if it is below `needed`.

        Growth records the graph again, so the capacity doubles, and from 2,048 grows in quarters.
        """
        if self._tokens[is_cross] // batch // SLOT_MULTIPLE * SLOT_MULTIPLE < needed:
            power = max(SLOT_MULTIPLE, 2 ** math.ceil(math.log2(needed)))
            step = power if power <= 2048 else power // 8
            self._tokens[is_cross] = batch * step * math.ceil(needed / step)
        return self._tokens[is_cross] // batch // SLOT_MULTIPLE * SLOT_MULTIPLE

    def _view(self, name: Hashable, like: Tensor, *shape: int, dtype: Any = None) -> Tensor:
        name, count = (name, dtype or like.dtype, like.device), math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < count:
            self._layouts.clear()  # They would keep the old buffer alive.
            self._buffers.pop(name, None)
            self._buffers[name] = like.new_zeros(count, dtype=dtype)
        return self._buffers[name][:count].view(shape)

    def _lay_out(
        self, sites: Mapping[int, Site], cache: Any, batch: int, slots: dict[bool, int]
    ) -> CacheLayout:
        groups: dict[Hashable, LayerGroup] = {}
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
            arguments[number] = DecodeAttentionArgs(
                keys, values, group.span, settings, site.updates, bias, source
            )
        layers = [recurrent.get(index) for index in range(max(recurrent, default=-1) + 1)]
        return CacheLayout(
            sites,
            FullGraphStep(batch, arguments, Cache(layers=layers)),
            [*groups.values()],
            recurrent,
        )

    def _group(
        self, is_cross: bool, window: int | None, like: Tensor, batch: int, positions: int
    ) -> LayerGroup:
        span = KVSpan(
            self._view(("position", is_cross), like, dtype=torch.int32),
            self._view(("first", is_cross, window), like, dtype=torch.int32),
            self._view(("is real", is_cross), like, batch, positions, dtype=torch.bool),
            self._view("counters", like, batch * _MAX_KV_HEADS, dtype=torch.int32),
        )
        slots = (
            min(positions, (window // SLOT_MULTIPLE + 2) * SLOT_MULTIPLE) if window else positions
        )
        return LayerGroup(is_cross, window, slots, span)

    def _copy_of(self, layer: Any, index: int) -> Any:
        copied = copy.copy(layer)
        vars(copied).update({n: dict(x) for n, x in vars(layer).items() if isinstance(x, dict)})
        copied.keys = copied.values = None
        for number, (owner, key) in enumerate([*state_in(copied)]):
            owner[key] = self._view(("state", index, number), owner[key], *owner[key].shape)
        return copied


@contextmanager
def binding_caches() -> Iterator[None]:
    """Let caches be bound to static buffers in this block, and release them at its end."""
    bindings: list[CacheBinding] = []
    token = _bindings.set(bindings)
    try:
        yield
    finally:
        _bindings.reset(token)
        for binding in bindings:
            binding.end()


def is_binding_caches() -> bool:
    return _bindings.get() is not None


def binding_for(
    call: DecoderCall, sites: Mapping[int, Site], idle: list[StaticBuffers]
) -> "CacheBinding | None":
    """Return the cache's binding, or None unless this is a decode step that one can serve."""
    bindings = _bindings.get()
    if bindings is None or call.length != 1 or type(call.own_cache) is not DynamicCache:
        return None
    binding = next((each for each in bindings if each.serves(call.cache, idle)), None)
    if binding is None:
        bindings.append(binding := CacheBinding(call, idle))
    return binding if binding.prepare(call, sites) else None


class CacheBinding:
    """Binds one `DynamicCache` to static buffers, for the length of one `generate` call.

    The cache remains transformers' own: only its tensors become views of the buffers. If one of
    them is replaced, as in beam search, the new tensor is copied in. A cache that outlives the call
    gets copies of its own.
    """

    def __init__(self, call: DecoderCall, idle: list[StaticBuffers]) -> None:
        self._cache, self._idle = weakref.ref(call.cache), idle
        self._static = idle.pop() if idle else StaticBuffers()
        self._static.wait_for_last_request(call.device)
        self._layout: CacheLayout | None = None
        self._sites: Mapping[int, Site] = {}
        self._views: list[tuple[dict[Any, Any], Any, Tensor]] = []
        """Each dict and key of the cache that holds a view of a buffer, and that view."""
        self._growing: list[tuple[LayerGroup, list[tuple[int, Tensor]]]] = []
        """For each group that grows, the indices of its views, and their whole buffers."""
        self._is_behind = False
        self._mask_origins: dict[bool, object] = {}
        """What the masks in the buffers have grown from, under True for the encoder's."""
        self._past = self._capacity = 0
        self._firsts: dict[int | None, int] = {}
        self._aliases: dict[int, Tensor] = {}
        """The alias of each of the layout's buffers, by the buffer's id."""
        self._live_aliases: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def serves(self, cache: Any, idle: list[StaticBuffers]) -> bool:
        return self._cache() is cache and self._idle is idle

    @property
    def decode(self) -> FullGraphStep:
        assert self._layout is not None
        return self._layout.decode

    @property
    def length(self) -> int:
        return self._past

    @property
    def has_room(self) -> bool:
        return self._past < self._capacity

    @property
    def has_recurrent_state(self) -> bool:
        return self._layout is not None and bool(self._layout.recurrent)

    def _holds_the_cache(self) -> bool:
        """Whether each of the cache's tensors is still the view that it was given."""
        return all(owner[key] is view for owner, key, view in self._views)

    def _alias(self, buffer: Tensor) -> Tensor:
        """Return the same memory under a new storage object, which dies with its last view."""
        if (alias := self._aliases.get(id(buffer))) is None:
            alias = self._aliases[id(buffer)] = torch.from_dlpack(to_dlpack(buffer))
            self._live_aliases.add(alias.untyped_storage())
        return alias

    def prepare(self, call: DecoderCall, sites: Mapping[int, Site]) -> bool:
        """Bring the buffers up to date with the cache and the masks. Return False if that fails."""
        is_current = sites is self._sites and self.has_room and self._holds_the_cache()
        if not is_current:
            self.catch_up()
            if not _can_bind(call, sites):
                return False
        past = self._past if is_current else _length_of(call.cache, sites)
        masks = [(False, call.mask, past + 1)]
        if call.encoder_states is not None:
            masks.append((True, call.encoder_mask, call.encoder_states.shape[1]))
        has_attention = any(isinstance(site, AttentionSite) for site in sites.values())
        if has_attention and not all(_is_plain(m, call.batch, length) for _, m, length in masks):
            return False
        if not is_current:
            self._load(call, sites, past)
        assert self._layout is not None
        spans = {group.is_cross: group.span for group in self._layout.groups}
        for is_cross, mask, length in masks if spans else ():
            spans[is_cross].position.fill_(length - 1)
            self._copy_mask(spans[is_cross].is_real, mask, length, is_cross)
        return True

    def _copy_mask(self, flags: Tensor, mask: Any, length: int, is_cross: bool) -> None:
        """Bring `flags` up to date. A mask that only grows by real tokens is copied once."""
        origin = getattr(mask, GROWS_FROM, None) if isinstance(mask, Tensor) else _NO_MASK
        if origin is not None and self._mask_origins.get(is_cross) is origin:
            return
        self._mask_origins[is_cross] = origin
        if origin is not None:
            flags.fill_(True)
        if isinstance(mask, Tensor):
            flags[:, :length].copy_(mask)

    def _load(self, call: DecoderCall, sites: Mapping[int, Site], past: int) -> None:
        static, cache = self._static, call.cache
        # The old layout is held weakly, so that outgrown buffers can be freed.
        before = None if self._layout is None else weakref.ref(self._layout)
        self._layout, self._views, self._growing, self._sites = None, [], [], {}
        self._layout = layout = static.layout(sites, cache, call.batch, past)
        if before is None or before() is not layout:
            self._aliases.clear()
        self._past, self._capacity, self._mask_origins = past, 2**31, {}

        def move(owner: dict[Any, Any], key: Any, view: Tensor) -> None:
            source = owner[key]
            owner[key] = view.copy_(source.clone() if static.holds(source) else source)
            self._views.append((owner, key, view))

        for index, copied in layout.recurrent.items():
            places = [*state_in(layers_of(cache, is_cross=False)[index])]
            for (owner, key), (ours, _) in zip(places, state_in(copied), strict=True):
                move(owner, key, self._alias(ours[key]))
        for group in layout.groups:
            whole = []
            for index, buffers in group.buffers.items():
                layer = layers_of(cache, is_cross=group.is_cross)[index]
                held = layer.keys.shape[2]
                for name, buffer in zip(("keys", "values"), buffers, strict=True):
                    move(vars(layer), name, self._alias(buffer).narrow(2, 0, held))
                    whole.append((len(self._views) - 1, self._alias(buffer)))
            if not group.is_cross:
                self._growing.append((group, whole))
                self._firsts[group.window] = first = past - held
                group.span.first.fill_(first)
                capacity = min(first + group.slots, group.span.is_real.shape[1])
                self._capacity = min(self._capacity, capacity)
        self._sites = sites

    def advance(self, *, lengths_only: bool = False) -> None:
        """Extend the cache's views by the token just stored. The device is busy meanwhile.

        With `lengths_only`, it extends only the layers that the cache reads its length from, which
        saves the host two views for each other layer. `catch_up` extends those.
        """
        self._past += 1
        self._is_behind = lengths_only
        self._extend(2 if lengths_only else None)

    def catch_up(self) -> None:
        if self._is_behind:
            self._is_behind = False
            self._extend(None)

    def _extend(self, count: int | None) -> None:
        """Extend the first `count` views of each group."""
        for group, places in self._growing:
            end = self._past - self._firsts[group.window]
            held = min(end, group.window - 1) if group.window else end
            for index, alias in places[:count]:
                owner, name, _ = self._views[index]
                owner[name] = view = alias.narrow(2, end - held, held)
                self._views[index] = owner, name, view
                if group.window:
                    owner["cumulative_length"] = self._past

    def end(self) -> None:
        """Give the cache its own copies, and return the buffers for reuse."""
        if (cache := self._cache()) is not None:
            self.catch_up()
            for layer in {*layers_of(cache, is_cross=False), *layers_of(cache, is_cross=True)}:
                places = [(vars(layer), "keys"), (vars(layer), "values"), *state_in(layer)]
                for owner, key in places:
                    if owner.get(key) is not None and self._static.holds(owner[key]):
                        owner[key] = owner[key].clone(memory_format=torch.contiguous_format)
        self._layout, self._views, self._growing = None, [], []
        self._aliases.clear()
        # A callback may have kept a tensor of the cache, which the next request must not overwrite.
        if not self._live_aliases:
            self._idle.append(self._static)


def _can_bind(call: DecoderCall, sites: Mapping[int, Site]) -> bool:
    """Whether the cache can be bound.

    A one-token prompt is a prefill, and an assistant's cache keeps more than its window, so neither
    can.
    """
    cache, layers = call.cache, layers_of(call.cache, is_cross=False)
    for site in sites.values():
        if isinstance(site, RotarySite):
            continue
        if isinstance(site, AttentionSite) and site.is_cross:
            if not cache.is_updated.get(site.layer):
                return False
            continue
        if site.layer >= len(layers) or getattr(layers[site.layer], "record_past", False):
            return False
        if isinstance(site, AttentionSite):
            held = layers[site.layer].keys
        else:
            held = (
                layers[site.layer].conv_states[0] if cache.has_previous_state(site.layer) else None
            )
        if held is None or not held.numel() or len(held) != call.batch:
            return False
    return True


def _length_of(cache: Any, sites: Mapping[int, Site]) -> int:
    """Return the cache's length, or 0 for a model with no attention.

    Such a model needs no length, and may have it on the device only.
    """
    own = (s.layer for s in sites.values() if isinstance(s, AttentionSite) and not s.is_cross)
    index = next(own, None)
    if index is None:
        return 0
    layer = layers_of(cache, is_cross=False)[index]
    return getattr(layer, "cumulative_length", layer.keys.shape[2])


def _is_plain(mask: Any, batch: int, length: int) -> bool:
    """Whether a mask only marks padding. Among prepared masks, None is the plain causal one."""
    if isinstance(mask, dict):
        return all(each is None for each in mask.values())
    return mask is None or mask.shape == (batch, length)
