"""What a graph would freeze of a Python value: its structure and scalars, and its tensors."""

from collections import deque
from collections.abc import Collection, Hashable, Mapping, MutableMapping, Sequence
from functools import cached_property
from operator import getitem, is_
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.base.holders import CONSTANTS, holders_of, items_of
from graphsplit.base.tensors import is_container, is_ordinary

if TYPE_CHECKING:
    from graphsplit.base.snapshots import Snapshots


class Entry(NamedTuple):
    holder: Any
    key: Any
    value: Any
    path: str


class Contents:
    def __init__(self, value: Any, snapshots: "Snapshots | None" = None) -> None:
        """With `snapshots`, a module is not walked again while its snapshot there still holds."""
        self.tensors: list[Tensor] = []
        self.pinned: set[int] = set()
        """The positions in `tensors` of those that are in an object, or marked as static."""
        self.weights: list[Tensor] = []
        """The tensors of the modules that have a snapshot. Their layouts are in the key."""
        self.objects: list[Any] = []
        self.is_ordinary = True
        self.accelerator: torch.device | None = None
        """The device of the first tensor that is not on the CPU."""
        self._snapshots = snapshots
        self._seen: dict[int, int] = {}
        self._key: list[Any] = []
        self._visit(value, False, "")
        self.key: Hashable = tuple(self._key)

    @property
    def loose(self) -> list[int]:
        return [index for index in range(len(self.tensors)) if index not in self.pinned]

    @property
    def bound(self) -> list[int]:
        """The positions in `tensors + weights` of those that are never copied."""
        count = len(self.tensors)
        return [*self.pinned, *range(count, count + len(self.weights))]

    def _visit(self, value: Any, in_object: bool, path: str) -> None:
        kind, key = type(value), self._key
        if kind in CONSTANTS:
            key += (kind, value)
        elif kind is tuple and CONSTANTS.issuperset(kinds := (*map(type, value),)):
            key += (kinds, value)  # It cannot change, so a snapshot need not check its items.
        elif isinstance(value, Tensor):
            position = self._seen.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
                self.is_ordinary &= is_ordinary(value)
                self.accelerator = self.accelerator or accelerator_of([value])
            if in_object or _torch.is_marked_static(value):
                self.pinned.add(position)
            key += (Tensor, position)
        elif id(value) in self._seen:
            key += (id, self._seen[id(value)])
        elif self._snapshots is not None and isinstance(value, nn.Module):
            snapshot, weights = self._snapshots.current(value)
            self._seen[id(value)] = len(self._seen)
            self.weights += weights
            self.is_ordinary &= snapshot.is_ordinary
            self.accelerator = self.accelerator or snapshot.accelerator
            key.append(snapshot.key)
        elif (holders := holders_of(value)) is None:
            key += (kind, as_key(value))
        else:
            if not isinstance(value, tuple):
                self._seen[id(value)] = len(self._seen)
            if not is_container(value):
                self.objects.append(value)
                in_object = True
            key.append(kind)
            for holder in holders:
                self._visit_holder(value, holder, in_object, path)

    def _visit_holder(self, owner: Any, holder: Any, in_object: bool, path: str) -> None:
        self._key.append(len(holder))
        for name, item in items_of(owner, holder):
            self._key.append(name)
            self._visit(item, in_object, path)


class Tracked(Contents):
    """Also notes where each value was, to tell later what has changed."""

    def __init__(
        self, roots: Mapping[str, Any], limit: int | None = None, *, opaque: Collection[int] = ()
    ) -> None:
        """Objects whose ids are `opaque` are not looked into, nor containers over the `limit`."""
        self.entries: list[Entry] = []
        self.holders: list[Entry] = []
        """The `value` of each is a copy of the holder, and the `key` its owner."""
        self.mutable: list[tuple[Entry, Hashable]] = []
        """Sets and arrays, which have no parts to compare but can change."""
        self._roots, self._limit, self._opaque = roots, limit, opaque
        super().__init__(None)
        self._visit_holder(None, roots, False, "")
        self.key = tuple(self._key)
        self._places = {id(t): (t.data_ptr(), t.shape) for t in self.tensors if is_ordinary(t)}

    def _visit_holder(self, owner: Any, holder: Any, in_object: bool, path: str) -> None:
        self._key.append(len(holder))
        copy = dict(holder) if hasattr(holder, "items") else list(holder)
        self.holders.append(Entry(holder, owner, copy, path))
        if not copy or (self._limit is not None and len(holder) > self._limit):
            return
        for name, item in items_of(owner, holder):
            item_path = _path(path, owner, holder, name)
            self.entries.append(Entry(holder, name, item, item_path))
            self._key.append(name)
            is_mutable = type(item).__hash__ is None and holders_of(item) is None
            if is_mutable and (self._limit is None or _size(item) <= self._limit):
                self.mutable.append((self.entries[-1], as_key(item)))
            if id(item) not in self._opaque:
                self._visit(item, in_object, item_path)

    @cached_property
    def ids(self) -> set[int]:
        """Of the objects in it, other than tensors and containers."""
        values = (entry.value for entry in self.entries)
        return {id(v) for v in values if not isinstance(v, Tensor) and not is_container(v)}

    def still_holds_for(self, roots: Mapping[str, Any]) -> bool:
        """Whether tracking those would find the very same."""
        ours = self._roots
        are_same = ours.keys() == roots.keys() and all(ours[name] is roots[name] for name in roots)
        return are_same and self._is_untouched()

    @cached_property
    def _columns(self) -> tuple[list[Any], ...]:
        holders, names, values = ([entry[i] for entry in self.entries] for i in range(3))
        sized, sizes = [e.holder for e in self.holders], [len(e.value) for e in self.holders]
        return holders, names, values, sized, sizes

    def _is_untouched(self) -> bool:
        """The usual case, told without a loop in Python."""
        holders, names, values, sized, sizes = self._columns
        places = self._places
        try:
            are_same = all(map(is_, map(getitem, holders, names), values))
        except LookupError:
            return False
        return (
            are_same
            and [*map(len, sized)] == sizes
            and all(
                places[id(t)] == (t.data_ptr(), t.shape) for t in self.tensors if id(t) in places
            )
            and all(as_key(entry.value) == key for entry, key in self.mutable)
        )

    def first_change(self) -> str | None:
        """The path of something that is no longer as it was."""
        if self._is_untouched():
            return None
        for holder, name, before, path in self.entries:
            try:
                now = holder[name]
            except LookupError:
                return path
            if isinstance(before, Tensor) and now is before:
                place = self._places.get(id(now))
                if place is not None and place != (now.data_ptr(), now.shape):
                    return path
            elif now is not before and not _are_equal_constants(now, before):
                return path
        for holder, owner, before, path in self.holders:
            if len(holder) != len(before):
                added = [n for n in holder if n not in before] if isinstance(before, dict) else []
                return _path(path, owner, holder, added[0]) if added else path
        return next((e.path for e, key in self.mutable if as_key(e.value) != key), None)

    def restore(self) -> None:
        if self.first_change() is None:
            return
        for holder, _, before, _ in self.holders:
            if isinstance(holder, list | deque):
                holder.clear()
                holder.extend(before)
            elif isinstance(holder, MutableMapping):
                for name in [name for name in holder if name not in before]:
                    del holder[name]
                for name, value in before.items():
                    if name not in holder or holder[name] is not value:
                        holder[name] = value


def accelerator_of(tensors: Sequence[Tensor]) -> torch.device | None:
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), None)


def _size(value: Any) -> int:
    return getattr(value, "size", None) or (len(value) if isinstance(value, set) else 0)


def as_key(value: Any) -> Hashable:
    if isinstance(value, float | complex):
        return repr(value)  # NaN equals itself here, and -0.0 differs from 0.0.
    if isinstance(value, Hashable):
        return value
    if isinstance(value, set):
        return frozenset(value)
    if hasattr(value, "tobytes"):
        return getattr(value, "shape", None), getattr(value, "dtype", None), value.tobytes()
    return repr(value)


def _are_equal_constants(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_are_equal_constants, first, second))
    return first is second or (type(first) in CONSTANTS | {float} and first == second)


def _path(path: str, owner: Any, holder: Sequence[Any] | Mapping[Any, Any], name: Any) -> str:
    return f"{path}[{name!r}]" if holder is owner else f"{path}.{name}".lstrip(".")
