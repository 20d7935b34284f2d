"""Guard the state that captured code reads outside the model and its arguments.

That state is reached from *roots*: the namespaces, classes and closures that the code has used.
Below a root, only the attributes that the code names are guarded, so a context object is free to
hold anything else.
"""

import functools
import gc
import io
import os
import sys
import types
import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import Field, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.errors import Reason
from graphsplit.guards.caches import LruLinks
from graphsplit.guards.flatten import (
    Attributes,
    Hidden,
    IdentityKey,
    as_key,
    items_of,
    native_base,
    parts_of_function,
)
from graphsplit.guards.guard_set import Guard, GuardChecker, GuardGroup, GuardSet
from graphsplit.utils.tensors import is_ordinary

LRU_CACHE = type(functools.cache(id))
DESCRIPTORS = (property, staticmethod, classmethod, functools.cached_property)
DESCRIPTORS += (functools.partialmethod, functools.singledispatchmethod)  # type: ignore[assignment]
_CODE: Any = (types.FunctionType, types.CodeType, type, types.ModuleType, LRU_CACHE, *DESCRIPTORS)
_CODE += (Field,)  # Walking a dataclass's field would add a dozen guards.
_OLDEST_GENERATION = 2


class GuardRoot(NamedTuple):
    """An object from which outside state is reached."""

    owner: IdentityKey
    label: str
    names: frozenset[Any] | None
    """The keys that are guarded, or None for all."""


def is_code(value: Any) -> bool:
    """Whether it is guarded by identity alone. What code reads inside it has a root of its own."""
    return issubclass(type(value), _CODE) or value is os.environ or value is sys.modules


class NamedGuardSet(GuardSet):
    """A guard set that skips each attribute whose name is not in `attr_names`."""

    def __init__(
        self,
        names: Collection[str],
        *,
        is_reflective: bool,
        known: Collection[int],
        memos: Mapping[int, Collection[Any]],
        hidden: Hidden | None,
    ) -> None:
        """Objects whose ids are in `known` are guarded elsewhere, and are not walked.

        `memos` maps the id of each memo to the keys that are guarded in it.
        """
        self.attr_names, self.is_reflective = names, is_reflective
        self._known, self._memos = known, memos
        super().__init__({}, hidden=hidden)

    def add_root(self, owner: Any, label: str, names: Collection[Any] | None) -> None:
        group = self.new_root(owner, label, names)
        self._add_named(group, self._guarded_keys(group))

    def new_root(self, owner: Any, label: str, names: Collection[Any] | None) -> GuardGroup:
        kind = type(owner)
        if issubclass(kind, type):
            holder: Any = vars(owner)
        elif kind is types.FunctionType:
            holder = parts_of_function(owner)
        elif kind is LRU_CACHE:
            holder = LruLinks(owner)
        elif kind is dict and names is not None:
            holder, owner = owner, None
        else:
            holder, owner = {"": owner}, None
        return self.add_group(owner, holder, Guard(self.groups[0], label, None), names)

    def _guarded_keys(self, group: GuardGroup) -> list[Any]:
        """Return the keys to guard, in an order that is the same for equal holders."""
        if group.names is None:
            return [*group.before]
        keys = [key for key in group.before if key in group.names]
        return sorted(keys) if all(type(key) is str for key in keys) else keys

    def _add_named(self, group: GuardGroup, keys: Iterable[Any]) -> None:
        self.add_guards(group, [(key, group.before[key]) for key in keys], True)

    def _visit_object(self, value: Any, in_object: bool, guard: Any) -> None:
        kind = type(value)
        if issubclass(kind, io.IOBase):
            return  # The tracer reports the use of a file.
        if kind is set and id(value) in self._memos:
            keys = self._memos[id(value)]
            self.mutable.append((guard, as_key(value)))
            self._key.append(frozenset(x for x in value if x in keys))
            return
        if is_code(value) or issubclass(kind, nn.Module):
            self._key.append(IdentityKey(value))
        if not is_code(value) and id(value) not in self._known:
            super()._visit_object(value, in_object, guard)

    def _visit_holder(self, owner: Any, holder: Any, in_object: bool, guard: Any) -> None:
        if holder is owner and id(holder) in self._memos:
            names: Any = self._memos[id(holder)]
        elif _has_attributes(owner, holder) and not self.is_reflective:
            names = self.attr_names
        else:
            return super()._visit_holder(owner, holder, in_object, guard)
        group = self.add_group(owner, holder, guard, names)
        counted = dict(items_of(owner, holder))
        return self._add_named(group, [key for key in self._guarded_keys(group) if key in counted])


def _has_attributes(owner: Any, holder: Any) -> bool:
    if holder is owner or owner is None:
        return False
    if type(holder) is Attributes:
        return native_base(type(owner)) is object
    is_table = issubclass(type(owner), nn.Module) and holder is not vars(owner)
    return type(holder) is dict and not is_table


class _CheckedRoots(NamedTuple):
    checker: GuardChecker
    objects: list[Any]


@dataclass(unsafe_hash=True)
class OutsideState:
    """The outside state that one warm-up run read. Each value of it gets its own recordings."""

    code: tuple[GuardRoot, ...] = ()
    """The roots whose values are functions, classes and modules, and so rarely change."""
    data: tuple[GuardRoot, ...] = ()
    """The other roots. A change in them does not make `code` be walked again."""
    names: frozenset[str] = frozenset()
    is_reflective: bool = False
    known: tuple[IdentityKey, ...] = ()
    memos: tuple[tuple[IdentityKey, frozenset[Any]], ...] = ()
    """The caches that the code fills itself, each with its keys after the warm-up run."""
    if_changed: Reason | None = None
    """The reason to give for a change during a replay. It is set if an op body could make one."""
    hidden: Hidden | None = None
    _parts: dict[bool, _CheckedRoots] = field(default_factory=dict, compare=False, repr=False)

    def key(self) -> Hashable:
        """Return a value that is equal whenever the state is."""
        code = self._current(is_data=False)[0].checker.interned_key if self.code else None
        if not self.data:
            return code
        data, tensors = self._current(is_data=True)
        if not tensors:
            return code, data.checker.interned_key
        with _torch.without_function_modes():
            addresses = [tensor.data_ptr() for tensor in tensors if is_ordinary(tensor)]
        return code, data.checker.interned_key, *addresses

    def values(self) -> list[Any]:
        """Return its objects and tensors, in an order that is the same for equal keys."""
        part, tensors = self._current(is_data=True)
        return [*part.objects, *tensors]

    def tensors(self) -> list[Tensor]:
        return [*filter(is_ordinary, self._current(is_data=True)[1])] if self.data else []

    def release(self) -> None:
        """Drop references to values that may have been replaced. The next call walks again."""
        self._parts = {}

    def snapshot(self) -> GuardSet:
        """Return a guard set of the present state, with whole memos, to diff or restore it."""
        return self._walk((*self.code, *self.data), {})

    def _current(self, *, is_data: bool) -> tuple[_CheckedRoots, list[Tensor]]:
        part = self._parts.get(is_data)
        if part is not None and (tensors := part.checker.check()) is not None:
            return part, tensors
        memos = {id(memo.get()): keys for memo, keys in self.memos}
        found = self._walk(self.data if is_data else self.code, memos)
        part = self._parts[is_data] = _CheckedRoots(GuardChecker(found), found.objects)
        if found.tensors:
            _release_when_collecting(self)
        return part, found.guarded_tensors

    def _walk(self, roots: Iterable[GuardRoot], memos: Mapping[int, Collection[Any]]) -> GuardSet:
        known = {id(each.get()) for each in self.known}
        found = NamedGuardSet(
            self.names,
            is_reflective=self.is_reflective,
            known=known,
            memos=memos,
            hidden=self.hidden,
        )
        with _torch.without_function_modes():
            for owner, label, names in roots:
                found.add_root(owner.get(), label, names)
        return found


_holding_tensors: "weakref.WeakValueDictionary[int, OutsideState]" = weakref.WeakValueDictionary()


def _release_when_collecting(state: OutsideState) -> None:
    """Release the state at each full garbage collection.

    Its guards hold the objects that own its tensors, which the user may drop to free memory.
    """
    _holding_tensors[id(state)] = state
    if _on_collection not in gc.callbacks:
        _torch.never_compile(_on_collection.__code__)
        gc.callbacks.append(_on_collection)


def _on_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "start" and info["generation"] == _OLDEST_GENERATION:
        for reference in _holding_tensors.valuerefs():
            if (state := reference()) is not None:
                state.release()
