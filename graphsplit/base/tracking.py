"""Note where each part of a Python value is, to tell later what has changed, or to put it back."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, MutableMapping, Sequence
from functools import cached_property
from operator import getitem, is_
from typing import Any, NamedTuple

from torch import Tensor

from graphsplit.base.contents import Contents, as_key
from graphsplit.base.holders import CONSTANTS, holders_of, items_of
from graphsplit.base.nesting import is_container
from graphsplit.base.tensors import is_ordinary


class Entry(NamedTuple):
    holder: Any
    key: Any
    value: Any
    path: str


class Tracked(Contents):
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

    def has_changed_at(self, path: str) -> Callable[[], bool]:
        """A quick test for the change that `first_change` gave this path."""
        entries = [entry for entry in self.entries if entry.path == path]
        holders = [entry for entry in self.holders if path.startswith(entry.path)]

        def has_changed() -> bool:
            try:
                return any(len(e.holder) != len(e.value) for e in holders) or any(
                    e.holder[e.key] is not e.value for e in entries
                )
            except LookupError:
                return True

        return has_changed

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


def _size(value: Any) -> int:
    return getattr(value, "size", None) or (len(value) if isinstance(value, set) else 0)


def _are_equal_constants(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_are_equal_constants, first, second))
    return first is second or (type(first) in CONSTANTS | {float} and first == second)


def _path(path: str, owner: Any, holder: Sequence[Any] | Mapping[Any, Any], name: Any) -> str:
    return f"{path}[{name!r}]" if holder is owner else f"{path}.{name}".lstrip(".")
