"""Guards on Python values: build them, check them on each call, diff them and restore them.

A `GuardSet` holds every value that it walked, and serves warm-up runs and recordings. For replays
it is reduced to a `GuardChecker`, which is faster and keeps no tensor alive.
"""

import functools
import inspect
import types
import weakref
from collections import deque
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
)
from contextlib import suppress
from contextvars import ContextVar
from itertools import compress
from operator import getitem, is_not, ne
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from graphsplit import _torch
from graphsplit.guards.flatten import (
    CONSTANTS,
    MISSING,
    Attributes,
    FlatInputs,
    Hidden,
    IdentityKey,
    Referent,
    as_key,
    has_hidden_state,
    holders_of,
    items_of,
    native_base,
    per_class,
    safe_lookup,
)
from graphsplit.utils.nesting import is_container
from graphsplit.utils.tensors import is_ordinary, layout_of

# A model may hold a vocabulary, which is worth checking only if captured code reads it.
_LARGE = 4096
_INDIRECT = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)
_INDIRECT += (weakref.ref, *weakref.ProxyTypes, ContextVar)  # type: ignore[assignment]


class GuardGroup(NamedTuple):
    """What the guards on one holder share."""

    holder: Any
    owner: Any
    parent: "Guard | None"
    """The guard whose value is `owner`."""
    before: Any
    """A copy of the holder's items at the time of the walk."""
    names: Collection[Any] | None
    """The keys that are guarded, or None for all."""


class Guard(NamedTuple):
    """The condition that `group.holder[key]` is `value`."""

    group: GuardGroup
    key: Any
    value: Any

    @property
    def chain(self) -> Iterator["Guard"]:
        """This guard and those on its owners, up to the root."""
        guard: Guard | None = self
        while guard is not None:
            yield guard
            guard = guard.group.parent

    @property
    def names(self) -> list[str]:
        """The attributes, variables and string keys that lead here, innermost first."""
        return [guard.key for guard in self.chain if type(guard.key) is str and guard.key]

    @property
    def path(self) -> str:
        is_new_item = self.value is MISSING and self.group.holder is self.group.owner
        steps = [
            f"[{guard.key!r}]"
            if guard.group.holder is guard.group.owner
            else f".{guard.key}".rstrip(".")
            for guard in self.chain
        ]
        return "".join(reversed(steps[is_new_item:])).lstrip(".")


class GuardSet(FlatInputs):
    """A flat list of guards on everything that can be reached from some roots."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        opaque: Collection[int] = (),
        defers: Callable[[Any], bool] | None = None,
        hidden: Hidden | None = None,
    ) -> None:
        """Walk `roots`, but not into the objects whose ids are in `opaque`.

        The objects that `defers` picks are not walked either, and are guarded by identity.
        """
        self.guards: list[Guard] = []
        self.groups: list[GuardGroup] = []
        self.mutable: list[tuple[Guard, Hashable]] = []
        """The sets and arrays, which can change though no holder of theirs does."""
        self.deferred: list[Guard] = []
        self._roots, self._opaque, self._defers = roots, opaque, defers
        self._layouts: list[tuple[Guard, Any]] = []
        self._known_columns: tuple[list[Any], ...] = [], [], [], [], []
        super().__init__(None)
        self._hidden = hidden
        self._visit_holder(None, roots, False, None)

    def _visit_attributes(self, tensor: Tensor, guard: Any) -> None:
        if is_ordinary(tensor):
            self._layouts.append((guard, (tensor.data_ptr(), tensor.shape)))
        self._visit_holder(tensor, vars(tensor), True, guard)

    def _visit_object(self, value: Any, in_object: bool, guard: Any) -> None:
        kind = type(value)
        if self._defers and self._defers(value):
            self.deferred.append(guard)
            self._key += (kind, IdentityKey(value) if kind.__weakrefoffset__ else id(value))
            return
        if _changes_invisibly(kind):
            self.mutable.append((guard, as_key(value)))
        super()._visit_object(value, in_object, guard)

    def _visit_holder(self, owner: Any, holder: Any, in_object: bool, guard: Any) -> None:
        self.add_guards(
            self.add_group(owner, holder, guard, None), items_of(owner, holder), in_object
        )

    def add_group(
        self, owner: Any, holder: Any, parent: Guard | None, names: Collection[Any] | None
    ) -> GuardGroup:
        before = dict(items_of(None, holder)) if isinstance(holder, Mapping) else [*holder]
        self.groups.append(group := GuardGroup(holder, owner, parent, before, names))
        return group

    def add_guards(
        self, group: GuardGroup, items: Iterable[tuple[Any, Any]], in_object: bool
    ) -> None:
        for name, item in [*self._without_hidden(group.owner, group.holder, items)]:
            self.guards.append(guard := Guard(group, name, item))
            self._add_name(name, guard)
            if id(item) not in self._opaque:
                self._visit(item, in_object, guard)
        self._key.append(...)

    @functools.cached_property
    def ids(self) -> set[int]:
        """The ids of its `objects`."""
        return {*map(id, self.objects)}

    @property
    def guarded_tensors(self) -> list[Tensor]:
        """The value of each guard that is on a tensor."""
        return [guard.value for guard in self.guards if issubclass(type(guard.value), Tensor)]

    def current_values(self) -> list[Any]:
        """Return what is now in the place of each guarded value."""
        return [_item(guard.group.holder, guard.key) for guard in self.guards]

    def still_holds_for(self, roots: Mapping[str, Any]) -> bool:
        """Whether a walk of `roots` would give the same guards."""
        ours = self._roots
        are_same = ours.keys() == roots.keys() and all(ours[name] is roots[name] for name in roots)
        return are_same and self.first_change() is None

    def changes(self, *, of_tensors: bool = True) -> Iterator[Guard]:
        """Yield each guard that fails. A new item gives a guard whose value is MISSING."""
        # This runs at each split point of a warm-up run, where a loop in Python is slow.
        holders, keys, values, sized, sizes = self._columns()
        try:
            suspects = [*compress(self.guards, map(is_not, map(getitem, holders, keys), values))]
        except LookupError:
            suspects = self.guards
        for guard in suspects:
            if not _are_equal_constants(_item(guard.group.holder, guard.key), guard.value):
                yield guard
        for guard, layout in self._layouts if of_tensors else ():
            if layout != (guard.value.data_ptr(), guard.value.shape):
                yield guard
        for group in [*compress(self.groups, map(ne, map(len, sized), sizes))]:
            added = [(key, MISSING) for key in _added(group)]
            for item in self._without_hidden(group.owner, group.holder, added):
                yield Guard(group, *item)
        yield from (guard for guard, key in self.mutable if as_key(guard.value) != key)

    def _columns(self) -> tuple[list[Any], ...]:
        holders, keys, values, sized, sizes = self._known_columns
        for group, key, value in self.guards[len(keys) :]:
            holders.append(safe_lookup(group.holder))
            keys.append(key)
            values.append(value)
        for group in self.groups[len(sized) :]:
            sized.append(group.holder)
            sizes.append(len(group.before))
        return self._known_columns

    def hides_part_of(self, owner: Any, holder: Any) -> bool:
        return len([*self._without_hidden(owner, holder, holder.items())]) < len(holder)

    def first_change(self) -> Guard | None:
        return next(self.changes(), None)

    def members_before(self, members: set[Any]) -> list[Any]:
        """Return what a guarded set contained when it was walked."""
        return next(group.before for group in self.groups if group.owner is members)

    def restore(self, changes: Iterable[Guard]) -> None:
        """Undo these changes. The contents of tensors and arrays stay as they are."""
        for guard in [*changes]:
            holder, before = guard.group.holder, guard.group.before
            if isinstance(guard.value, set) and _item(holder, guard.key) is guard.value:
                guard.value.clear()
                guard.value.update(self.members_before(guard.value))
            elif isinstance(holder, list | deque):
                holder.clear()
                holder.extend(before)
            else:
                with suppress(AttributeError, TypeError):  # The holder is read-only.
                    _put(guard)


def is_indirect(value: Any) -> bool:
    """Whether it is a function or a reference, which may lead anywhere."""
    return issubclass(type(value), _INDIRECT)


def is_costly(value: Any) -> bool:
    """Whether a model's guard set defers it. A `ReadSet` walks it if captured code names it."""
    return is_indirect(value) or _is_large(value)


def state_of(function: Any) -> dict[str, Any]:
    """Return the modules and tensors that `function` names, or the object that it belongs to."""
    if inspect.ismethod(function):
        return {"self": function.__self__}
    if isinstance(function, functools.partial):
        return state_of(function.func) | {"args": function.args} | function.keywords
    if not inspect.isfunction(function):
        return {"self": function}
    code, names = function.__code__, function.__globals__
    named = {name: names[name] for name in code.co_names if name in names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            named[name] = cell.cell_contents
    state = {name: x for name, x in named.items() if isinstance(x, Tensor) or modules_in(x)}
    return state | state_of(function.__wrapped__) if hasattr(function, "__wrapped__") else state


def modules_in(value: Any) -> list[nn.Module]:
    """Return `[value]` if it is a module, or its items if it is a container of modules."""
    if isinstance(value, nn.Module):
        return [value]
    found = []
    for item in (value.values() if type(value) is dict else value) if is_container(value) else ():
        if not isinstance(item, nn.Module):
            break
        found.append(item)
    return found


@per_class
def _changes_invisibly(kind: Any) -> bool:
    return kind.__hash__ is None and has_hidden_state(kind)


def _is_large(value: Any) -> bool:
    if issubclass(type(value), tuple | list | dict | set | frozenset | deque | bytearray):
        return len(value) > _LARGE
    return hasattr(type(value), "tobytes") and getattr(value, "size", 0) > _LARGE


def _item(holder: Any, key: Any) -> Any:
    try:
        return safe_lookup(holder)[key]
    except LookupError:
        return MISSING


def _added(group: GuardGroup) -> list[Any]:
    holder, owner, _, before, names = group
    if not isinstance(before, dict):
        return [len(before)] * (len(holder) > len(before))
    if not (keys := holder.keys() - before.keys()):
        return []
    counted = dict(items_of(owner, holder)) if holders_of(owner) else holder
    return [key for key in keys if key in counted and (names is None or key in names)]


def _put(guard: Guard) -> None:
    (holder, owner, *_), key, value = guard
    if isinstance(holder, Referent):
        holder.source.set(value) if value is not MISSING else None
    elif isinstance(holder, types.MappingProxyType):
        delattr(owner, key) if value is MISSING else setattr(owner, key, value)
    elif isinstance(holder, MutableMapping):
        if value is not MISSING:
            holder[key] = value
        elif key in holder:
            del holder[key]


def _are_equal_constants(first: Any, second: Any) -> bool:
    if first is second or (kind := type(first)) is not type(second):
        return first is second
    if kind is tuple:
        return len(first) == len(second) and all(map(_are_equal_constants, first, second))
    return (kind in CONSTANTS and first == second) or (
        kind is float and repr(first) == repr(second)
    )


class GuardChecker:
    """A guard set in the form that every call checks. Its time adds to each replay.

    It keeps none of the tensors alive.
    """

    def __init__(self, found: GuardSet, root: Any = None) -> None:
        """`root` is not kept alive either, so the caller must check its identity and class."""
        self.is_ordinary, self.accelerator = found.is_ordinary, found.accelerator
        self.objects: list[Any] = []
        """The objects that a call takes as inputs, as equal keys do not make them alike."""
        mutable = [(guard.value, key) for guard, key in found.mutable]
        self._arrays = [(value, key) for value, key in mutable if not isinstance(value, set)]
        self._sets = [(value, [*value]) for value, _ in mutable if isinstance(value, set)]
        self._measures: list[tuple[Callable[[Any], Any], list[Any], list[Any]]] = []
        self._measure(type, [x for x in found.objects if x is not root and _can_change_class(x)])
        self._add_groups(found)
        self._add_guards(found, root)
        tensors, seen = found.guarded_tensors, dict[int, int]()
        # torch's check fails for a tensor that it is given twice, as tied weights would be.
        self._is_checked = [
            seen.setdefault(id(tensor), index) == index and is_ordinary(tensor)
            for index, tensor in enumerate(tensors)
        ]
        checked = [*compress(tensors, self._is_checked)]
        self._checks_all = len(checked) == len(tensors)
        self._layouts = (*map(layout_of, checked),)
        self._have_same_layouts = _torch.layout_check(checked)
        self.interned_key: Hashable = _InternedKey.of((found.key, self._layouts))
        """One object shared by all checkers with equal keys, so that a call hashes no key."""

    def _add_groups(self, found: GuardSet) -> None:
        whole, self._versioned, self._last_keys, self._orders = [], [], [], []
        for holder, owner, _, _, names in found.groups[1:]:
            if not isinstance(holder, dict | list | deque | types.MappingProxyType):
                continue
            is_modules = issubclass(type(owner), nn.Module)
            if is_modules and holder and not found.hides_part_of(owner, holder):
                # Modules have most of the guards. One version number covers a whole dict.
                self._versioned.append(holder)
            elif names is None or not all(name in holder for name in names):
                if names is None or not holder or isinstance(owner, type):
                    whole.append(holder)
                else:  # A new key comes last, even if another has gone.
                    self._last_keys.append((holder, next(reversed(holder))))
            is_ordered = type(holder) is not dict if is_modules else holder is owner
            if is_ordered and names is None and isinstance(holder, dict) and len(holder) > 1:
                self._orders.append((holder, [*holder]))
        self._measure(_torch.dict_version, self._versioned)
        self._empty = [holder for holder in whole if not holder]
        self._measure(len, [holder for holder in whole if holder])

    def _measure(self, measure: Callable[[Any], Any], subjects: list[Any]) -> None:
        if subjects:
            self._measures.append((measure, subjects, [*map(measure, subjects)]))

    def _add_guards(self, found: GuardSet, root: Any) -> None:
        self._items, self._attributes, self._tensors, self._tensor_dicts = [], [], [], []
        versioned = {*map(id, self._versioned)}
        for group, key, value in found.guards:
            holder = safe_lookup(group.holder)
            is_covered = id(group.holder) in versioned or type(holder) is tuple
            if issubclass(type(value), Tensor):
                self._tensors.append((holder, key))
                if not is_covered:  # Compare its `__dict__`, so as not to hold the tensor.
                    self._tensor_dicts.append((holder, key, vars(value)))
            elif is_covered or (value is root and root is not None):
                continue
            elif type(holder) is Attributes and value is not MISSING:
                self._attributes.append((*holder.locations[key], value))
            else:
                self._items.append((holder, key, value))

    def check(self) -> list[Tensor] | None:
        """Return the tensors, or None if anything but their addresses and contents has changed."""
        try:
            if not self._have_same_items():
                return None
            if not self._tensors:
                return []
            tensors = [holder[key] for holder, key in self._tensors]
        except (LookupError, AttributeError, ValueError, StopIteration):
            return None
        return tensors if self._are_laid_out_alike(tensors) else None

    def _have_same_items(self) -> bool:
        if any(self._empty):
            return False
        for measure, subjects, wanted in self._measures:
            if [*map(measure, subjects)] != wanted:
                return False
        # Plain loops are quicker here than `map` over the functions of `operator`.
        for holder, key, value in self._items:
            if holder[key] is not value:
                return False
        for owner, name, value in self._attributes:
            if getattr(owner, name) is not value:
                return False
        for holder, key, attributes in self._tensor_dicts:
            if holder[key].__dict__ is not attributes:
                return False
        for holder, key in self._last_keys:
            if next(reversed(holder)) is not key:
                return False
        for members, before in self._sets:
            if len(members) != len(before) or any(map(is_not, members, before)):
                return False
        for holder, keys in self._orders:
            if [*holder] != keys:
                return False
        return not self._arrays or all(as_key(value) == key for value, key in self._arrays)

    def _are_laid_out_alike(self, tensors: list[Tensor]) -> bool:
        checked = tensors if self._checks_all else [*compress(tensors, self._is_checked)]
        if self._have_same_layouts(*checked):
            return True
        if not all(map(is_ordinary, checked)) or (*map(layout_of, checked),) != self._layouts:
            return False
        self._have_same_layouts = _torch.layout_check(checked)  # Only the inference mode is new.
        return True


def _can_change_class(value: Any) -> bool:
    kind = type(value)
    return bool(kind.__dictoffset__) and native_base(kind) is object


class ModuleGuards:
    """A checker for each module that calls are given. It keeps no module alive."""

    def __init__(self, hidden: Hidden | None = None) -> None:
        self.hidden = hidden
        self._checkers = WeakIdKeyDictionary()

    def current(self, module: nn.Module) -> tuple[GuardChecker, list[Tensor]]:
        """Return the module's checker and tensors. It is walked again only if a guard fails."""
        checker = self._checkers.get(module)
        if checker is None or (weights := checker.check()) is None:
            found = GuardSet({"": module}, defers=is_costly, hidden=self.hidden)
            checker = self._checkers[module] = GuardChecker(found, module)
            if self.hidden is not None:
                checker.objects = [x for x in found.objects[1:] if not is_container(x)]
            weights = found.guarded_tensors
        return checker, weights


class _InternedKey:
    """Stands for a large key, and is hashed and compared by identity."""

    _all: ClassVar["weakref.WeakValueDictionary[Hashable, _InternedKey]"] = (
        weakref.WeakValueDictionary()
    )

    @classmethod
    def of(cls, key: Hashable) -> "_InternedKey":
        return cls._all.setdefault(key, cls())
