"""What a graph would freeze of a Python value: a key for its structure and scalars, and its tensors.

Tuples, lists and dicts are containers. Anything else with attributes is an object, whose tensors
are used where they are. Functions, classes and the like count by identity.
"""

import enum
import functools
import logging
import types
from collections import deque
from collections.abc import Collection, Hashable, Iterator, Mapping, MutableMapping, Sequence
from operator import getitem, is_not
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from graphsplit import _torch
from graphsplit.tensors import SYMBOLIC, is_container, is_ordinary, layout_of

CONSTANTS = frozenset({types.NoneType, bool, int, str, bytes, range, types.EllipsisType}) | {
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)
}
_BY_IDENTITY = (types.ModuleType, enum.Enum, logging.Logger, *SYMBOLIC)
# A model may hold a vocabulary, which is not worth reading on every call.
MAX_MODEL_CONTAINER = 4096


class Entry(NamedTuple):
    holder: Any
    key: Any
    value: Any
    path: str


class Contents:
    def __init__(self, value: Any, snapshots: WeakIdKeyDictionary | None = None) -> None:
        """With `snapshots`, a module is not walked again while its snapshot there still holds."""
        self.tensors: list[Tensor] = []
        self.pinned: set[int] = set()
        """The positions in `tensors` of those that are in an object, or marked as static."""
        self.weights: list[Tensor] = []
        """The tensors of the modules that have a snapshot. Their layouts are in the key."""
        self.objects: list[Any] = []
        self.is_ordinary = True
        self._snapshots = snapshots
        self._seen: dict[int, int] = {}
        self._key: list[Hashable] = []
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
        elif isinstance(value, Tensor):
            position = self._seen.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
                self.is_ordinary &= is_ordinary(value)
            if in_object or _torch.is_marked_static(value):
                self.pinned.add(position)
            key += (Tensor, position)
        elif id(value) in self._seen:
            key += (id, self._seen[id(value)])
        elif self._snapshots is not None and isinstance(value, nn.Module):
            snapshot, weights = _current_snapshot(value, self._snapshots)
            self._seen[id(value)] = len(self._seen)
            self.weights += weights
            self.is_ordinary &= snapshot.is_ordinary
            key.append(snapshot.key)
        elif (holders := holders_of(value)) is None:
            key += (kind, _as_key(value))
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
        self._limit, self._opaque = limit, opaque
        super().__init__(None)
        self._visit_holder(None, roots, False, "")
        self.key = tuple(self._key)
        self._places = {id(t): (t.data_ptr(), t.shape) for t in self.tensors if is_ordinary(t)}

    def _visit_holder(self, owner: Any, holder: Any, in_object: bool, path: str) -> None:
        self._key.append(len(holder))
        copy = dict(holder) if isinstance(holder, Mapping) else list(holder)
        self.holders.append(Entry(holder, owner, copy, path))
        if self._limit is not None and len(holder) > self._limit:
            return
        for name, item in items_of(owner, holder):
            item_path = _path(path, owner, holder, name)
            self.entries.append(Entry(holder, name, item, item_path))
            self._key.append(name)
            if id(item) not in self._opaque:
                self._visit(item, in_object, item_path)

    @property
    def ids(self) -> set[int]:
        """Of the objects in it, other than tensors and containers."""
        values = (entry.value for entry in self.entries)
        return {id(v) for v in values if not isinstance(v, Tensor) and not is_container(v)}

    def first_change(self) -> str | None:
        """The path of something that is no longer as it was."""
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
        return None

    def restore(self) -> None:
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


class _ModuleKey:
    """Equal keys are one object, so that a call hashes and compares none of their contents."""

    _all: "WeakValueDictionary[Hashable, _ModuleKey]" = WeakValueDictionary()

    @classmethod
    def of(cls, contents: Hashable) -> "_ModuleKey":
        return cls._all.setdefault(contents, cls())


class _Snapshot:
    """A module's contents as flat lists, which are checked some fifty times faster than walked."""

    def __init__(self, module: nn.Module) -> None:
        found = Tracked({"": module}, MAX_MODEL_CONTAINER)
        entries = found.entries[1:]
        tensors = [entry for entry in entries if isinstance(entry.value, Tensor)]
        others = [e for e in entries if not isinstance(e.value, Tensor) and e.value is not module]
        self._tensor_places = [e.holder for e in tensors], [e.key for e in tensors]
        self._other_places = [e.holder for e in others], [e.key for e in others]
        self._values = [entry.value for entry in others]
        # What a module gains matters only if it is a child, or a hook.
        self._sized = [
            holder
            for holder, owner, _, _ in found.holders[1:]
            if not isinstance(owner, nn.Module) or _torch.is_child_or_hook_table(owner, holder)
        ]
        self._sizes = list(map(len, self._sized))
        self._hooks_made = RemovableHandle.next_id
        self._structure = found.key
        self.is_ordinary = found.is_ordinary
        self._note_layouts([entry.value for entry in tensors])

    def weights(self) -> list[Tensor] | None:
        """None if the module has changed in more than its tensors' addresses and layouts."""
        try:
            if (
                self._hooks_made != RemovableHandle.next_id
                or any(map(is_not, map(getitem, *self._other_places), self._values))
                or list(map(len, self._sized)) != self._sizes
            ):
                return None
            weights = list(map(getitem, *self._tensor_places))
        except LookupError:
            return None
        if not self._have_same_layouts(*weights):
            if not all(isinstance(w, Tensor) and is_ordinary(w) for w in weights):
                return weights if not self.is_ordinary else None
            self._note_layouts(weights)
        return weights

    def _note_layouts(self, weights: list[Tensor]) -> None:
        checked = weights if self.is_ordinary else []
        self._have_same_layouts = _torch.layout_check(checked)
        self.key = _ModuleKey.of((self._structure, tuple(map(layout_of, checked))))


def _current_snapshot(
    module: nn.Module, snapshots: WeakIdKeyDictionary
) -> tuple[_Snapshot, list[Tensor]]:
    snapshot = snapshots.get(module)
    if snapshot is None or (weights := snapshot.weights()) is None:
        snapshot = snapshots[module] = _Snapshot(module)
        weights = snapshot.weights()
    return snapshot, weights or []


def holders_of(value: Any) -> list[Any] | None:
    """The sequences and mappings that hold the parts of `value`. None if it has no parts."""
    if is_container(value):
        return [value]
    if isinstance(value, nn.Module):
        return [vars(value), *_torch.module_tables(value)]
    if callable(value) or isinstance(value, _BY_IDENTITY):
        return None
    holders: list[Any] = [value] if isinstance(value, dict | list | deque) else []
    if hasattr(value, "__dict__"):
        holders.append(vars(value))
    if slot_names(type(value)):
        holders.append(_Slots(value))
    return holders or None


def items_of(owner: Any, holder: Any) -> Any:
    if isinstance(owner, nn.Module) and holder is vars(owner):
        return [item for item in holder.items() if item[0] not in _torch.MODULE_BOOKKEEPING]
    return holder.items() if isinstance(holder, Mapping) else enumerate(holder)


@functools.cache
def slot_names(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


class _Slots(MutableMapping[str, Any]):
    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self._owner, name)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in slot_names(type(self._owner)) if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _as_key(value: Any) -> Hashable:
    if isinstance(value, float | complex):
        return repr(value)  # NaN equals itself here, and -0.0 differs from 0.0.
    if isinstance(value, Hashable):
        return value
    if isinstance(value, set):
        return frozenset(value)
    return (repr(value), value.tobytes()) if hasattr(value, "tobytes") else repr(value)


def _are_equal_constants(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_are_equal_constants, first, second))
    return first is second or (type(first) in CONSTANTS | {float} and first == second)


def _path(path: str, owner: Any, holder: Sequence[Any] | Mapping[Any, Any], name: Any) -> str:
    return f"{path}[{name!r}]" if holder is owner else f"{path}.{name}".lstrip(".")
