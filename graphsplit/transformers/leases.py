"""Lend storage that stays put to a `DynamicCache`, for the length of one `generate` call.

The cache remains transformers' own: only its tensors become views of the storage. Whatever replaces
one of them, as beam search does, is noticed and copied in again. A cache that outlives the call
gets copies of its own.
"""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from graphsplit.transformers.calls import Call
from graphsplit.transformers.decode import Decode
from graphsplit.transformers.sites import AttentionSite, RotarySite, Site
from graphsplit.transformers.storage import Group, Layout, Storage, layers_of, state_in

_leases: ContextVar["list[Lease] | None"] = ContextVar("leases", default=None)


@contextmanager
def lending() -> Iterator[None]:
    leases: list[Lease] = []
    token = _leases.set(leases)
    try:
        yield
    finally:
        _leases.reset(token)
        for lease in leases:
            lease.end()


def is_lending() -> bool:
    return _leases.get() is not None


def lease_for(call: Call, sites: Mapping[int, Site], idle: list[Storage]) -> "Lease | None":
    """None unless the call is a decode step of `generate` that the storage can serve."""
    leases = _leases.get()
    if leases is None or call.length != 1 or type(call.own_cache) is not DynamicCache:
        return None
    lease = next((each for each in leases if each.serves(call.cache, idle)), None)
    if lease is None:
        leases.append(lease := Lease(call, idle))
    return lease if lease.prepare(call, sites) else None


class Lease:
    def __init__(self, call: Call, idle: list[Storage]) -> None:
        self._cache, self._idle = weakref.ref(call.cache), idle
        self._storage = idle.pop() if idle else Storage()
        self._storage.hand_over(call.device)
        self._layout: Layout | None = None
        self._sites: Mapping[int, Site] = {}
        self._lent: list[tuple[dict[Any, Any], Any, Tensor]] = []
        """The places in the cache that hold a view of the storage, and that view."""
        self._past = self._end_of_room = 0
        self._firsts: dict[int | None, int] = {}
        self._aliases: dict[int, Tensor] = {}
        """By the id of a buffer of the layout."""
        self._loans: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def serves(self, cache: Any, idle: list[Storage]) -> bool:
        return self._cache() is cache and self._idle is idle

    @property
    def decode(self) -> Decode:
        assert self._layout is not None
        return self._layout.decode

    def _alias(self, buffer: Tensor) -> Tensor:
        """The same memory under a storage object of its own, which dies with its last view."""
        if (alias := self._aliases.get(id(buffer))) is None:
            alias = self._aliases[id(buffer)] = torch.from_dlpack(buffer)
            self._loans.add(alias.untyped_storage())
        return alias

    def prepare(self, call: Call, sites: Mapping[int, Site]) -> bool:
        """Bring the storage up to date with the cache and the masks, if that can be done."""
        is_current = (
            sites is self._sites
            and self._past < self._end_of_room
            and all(holder[key] is view for holder, key, view in self._lent)
        )
        if not is_current and not _can_lend(call, sites):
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
            flags = spans[is_cross].is_real[:, :length]
            flags.copy_(mask) if isinstance(mask, Tensor) else flags.fill_(True)
        return True

    def _load(self, call: Call, sites: Mapping[int, Site], past: int) -> None:
        storage, cache = self._storage, call.cache
        # It is held weakly, since outgrown buffers must be free to go.
        before = None if self._layout is None else weakref.ref(self._layout)
        self._layout, self._lent, self._sites = None, [], {}
        self._layout = layout = storage.layout(sites, cache, call.batch, past)
        if before is None or before() is not layout:
            self._aliases.clear()
        self._past, self._end_of_room = past, 2**31

        def move(holder: dict[Any, Any], key: Any, view: Tensor) -> None:
            source = holder[key]
            holder[key] = view.copy_(source.clone() if storage.holds(source) else source)
            self._lent.append((holder, key, view))

        # Those that grow come last, since each step lends them anew.
        for index, copied in layout.recurrent.items():
            places = [*state_in(layers_of(cache, is_cross=False)[index])]
            for (holder, key), (ours, _) in zip(places, state_in(copied), strict=True):
                move(holder, key, self._alias(ours[key]))
        for group in sorted(layout.groups, key=lambda group: not group.is_cross):
            for index, buffers in group.buffers.items():
                layer = layers_of(cache, is_cross=group.is_cross)[index]
                held = layer.keys.shape[2]
                for name, buffer in zip(("keys", "values"), buffers, strict=True):
                    move(vars(layer), name, self._alias(buffer)[:, :, :held])
            if not group.is_cross:
                self._firsts[group.window] = first = past - held
                group.span.first.fill_(first)
                room = min(first + group.slots, group.span.is_real.shape[1])
                self._end_of_room = min(self._end_of_room, room)
        self._sites = sites

    def advance(self) -> None:
        """Show the cache the token that the step has stored. The device is busy meanwhile."""
        assert self._layout is not None
        self._past += 1
        groups = [group for group in self._layout.groups if not group.is_cross]
        grown = [place for group in groups for place in self._grow(group)]
        self._lent[len(self._lent) - len(grown) :] = grown

    def _grow(self, group: Group) -> Iterator[tuple[dict[Any, Any], Any, Tensor]]:
        layers = layers_of(self._cache(), is_cross=False)
        end = self._past - self._firsts[group.window]
        held = min(end, group.window - 1) if group.window else end
        for index, buffers in group.buffers.items():
            holder = vars(layers[index])
            if group.window:
                holder["cumulative_length"] = self._past
            for name, buffer in zip(("keys", "values"), buffers, strict=True):
                holder[name] = self._alias(buffer).narrow(2, end - held, held)
                yield holder, name, holder[name]

    def end(self) -> None:
        if (cache := self._cache()) is not None:
            for layer in {*layers_of(cache, is_cross=False), *layers_of(cache, is_cross=True)}:
                places = [(vars(layer), "keys"), (vars(layer), "values"), *state_in(layer)]
                for holder, key in places:
                    if holder.get(key) is not None and self._storage.holds(holder[key]):
                        holder[key] = holder[key].clone(memory_format=torch.contiguous_format)
        self._layout, self._lent = None, []
        self._aliases.clear()
        # A callback may have kept a tensor of the cache, which the next request must not overwrite.
        if not self._loans:
            self._idle.append(self._storage)


def _can_lend(call: Call, sites: Mapping[int, Site]) -> bool:
    """A one-token prompt is a prefill, and an assistant's cache keeps more than its window."""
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
    """A model with no attention needs no length, and may have it on the device only."""
    own = (s.layer for s in sites.values() if isinstance(s, AttentionSite) and not s.is_cross)
    index = next(own, None)
    if index is None:
        return 0
    layer = layers_of(cache, is_cross=False)[index]
    return getattr(layer, "cumulative_length", layer.keys.shape[2])


def _is_plain(mask: Any, batch: int, length: int) -> bool:
    """Whether it only marks padding. Of prepared masks, None means the plain causal one."""
    if isinstance(mask, dict):
        return all(each is None for each in mask.values())
    return mask is None or mask.shape == (batch, length)
