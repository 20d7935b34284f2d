"""Flatten any Python value into a key, its tensors and its other objects.

The walk goes through *holders*: the sequences and mappings in which a value keeps its parts. A
tuple, list or dict is a container, and its own holder. Anything else with parts is an object, whose
holders are its `__dict__`, slots or cells; that includes closures, partials, bound methods, weak
references and context variables. Finding them runs no code of the value's own class, since a proxy
or a lazy module could do anything.
"""

import enum
import functools
import gc
import io
import itertools
import logging
import numbers
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.utils.nesting import is_container, leaves
from graphsplit.utils.source import is_user_file
from graphsplit.utils.tensors import SYMBOLIC, is_ordinary

_T = TypeVar("_T")

CONSTANTS = frozenset({types.NoneType, bool, int, str, bytes, range, types.EllipsisType}) | {
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)
}
"""The immutable types that are compared with `==`. Floats are compared by `repr` instead."""
SCALARS = CONSTANTS | {float}
MISSING: Any = type("Missing", (), {"__slots__": (), "__repr__": lambda _: "<missing>"})()
"""The value of an empty slot, cell or context variable."""

Hidden = frozenset[tuple[type, str]]
"""Attributes that a walk leaves out, each with the exact class of its owner."""

_LEAVES: Any = (type, types.ModuleType, logging.Handler, threading.Thread, io.IOBase)
_LEAVES += SYMBOLIC
_NO_OWNERS = (*_LEAVES, logging.Logger, types.NoneType)
_PRIVATE_PACKAGES = ("torch._", "triton", "loguru", "structlog", "typing")
_VIEWS: Any = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_PROXIES = (weakref.ProxyType, weakref.CallableProxyType)
_FIELDS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    defaultdict: ("default_factory",),
    deque: ("maxlen",),
    threading.local: ("__dict__",),
}
_TRANSPARENT = {object, tuple, list, dict, OrderedDict, types.SimpleNamespace, *_FIELDS}
_TRANSPARENT |= {types.FunctionType, weakref.ref, *_VIEWS, *_PROXIES}
_NATIVE_MODULES = ("torch._C", "pybind11")
_HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Transparent(property):
    """A descriptor that graphsplit puts on a class for a while. It changes no result."""


def per_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Memoize a function of a class, without keeping the class alive."""
    known: dict[int, _T] = {}

    @functools.wraps(function)
    def cached(kind: Any) -> _T:
        if id(kind) not in known:
            known[id(kind)] = function(kind)
            weakref.finalize(kind, known.pop, id(kind), None)
        return known[id(kind)]

    return cached


class Attributes(MutableMapping[str, Any]):
    """A holder of values that are in no dict, such as slots and cells, each at (object, name)."""

    def __init__(self, locations: dict[str, tuple[Any, str]]) -> None:
        self.locations = locations

    @classmethod
    def of(cls, owner: Any, names: Iterable[str]) -> "Attributes":
        return cls({name: (owner, name) for name in names})

    def __getitem__(self, name: str) -> Any:
        location = self.locations[name]
        try:
            return getattr(*location)
        except (AttributeError, ValueError):
            return MISSING

    def __setitem__(self, name: str, value: Any) -> None:
        if value is MISSING:
            del self[name]
        else:
            object.__setattr__(*self.locations[name], value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(*self.locations[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.locations)

    def __len__(self) -> int:
        return len(self.locations)


class Referent(Mapping[str, Any]):
    """A holder of the one value that a weak reference or a context variable gives at present."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __getitem__(self, _: str) -> Any:
        if isinstance(self.source, weakref.ref):
            return weakref.ref.__call__(self.source)
        try:
            return self.source.get()
        except LookupError:
            return MISSING

    def __iter__(self) -> Iterator[str]:
        yield ""

    def __len__(self) -> int:
        return 1


class _DictItems:
    """Reads a subclass of dict without its `__getitem__`, which could run code or add the item."""

    def __init__(self, items: dict[Any, Any]) -> None:
        self._items = items

    def __getitem__(self, key: Any) -> Any:
        return dict.get(self._items, key, MISSING)


def safe_lookup(holder: Any) -> Any:
    """Return the holder in a form that can be indexed without side effects."""
    is_subclass = type(holder) not in (dict, OrderedDict) and isinstance(holder, dict)
    return _DictItems(holder) if is_subclass else holder


def holders_of(value: Any) -> list[Any] | None:
    """Return the value's holders, or None if it has no parts."""
    return _finder(type(value))(value)


def objects_in(arguments: Any) -> list[Any]:
    """Return the arguments that have parts, other than tensors and containers."""
    return [x for x in leaves(arguments) if not isinstance(x, Tensor) and holders_of(x) is not None]


def items_of(owner: Any, holder: Any) -> Iterable[tuple[Any, Any]]:
    """Return the holder's keys and values, without the bookkeeping of torch's own objects."""
    if isinstance(holder, dict):
        if issubclass(type(owner), nn.Module) and holder is vars(owner):
            return [item for item in holder.items() if item[0] not in _torch.MODULE_BOOKKEEPING]
        if issubclass(type(owner), Tensor):
            return [item for item in holder.items() if not _torch.is_tensor_mark(owner, item[0])]
        return (OrderedDict if isinstance(holder, OrderedDict) else dict).items(holder)
    return holder.items() if isinstance(holder, Mapping) else enumerate(holder)


def parts_of_function(function: types.FunctionType) -> Attributes:
    locations: dict[str, tuple[Any, str]] = {
        name: (function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")
    }
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return Attributes(locations | {name: (cell, "cell_contents") for name, cell in cells})


@per_class
def native_base(kind: type) -> type:
    """Return the nearest base class that is not written in Python."""
    flags = _HEAP_TYPE | IMMUTABLE_TYPE
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & flags != _HEAP_TYPE or base.__module__.startswith(_NATIVE_MODULES)
    )


@per_class
def has_hidden_state(kind: type) -> bool:
    """Whether an instance has state that its holders do not show, as a subclass of `float` has."""
    if kind.__module__ == "torch.return_types":  # What `topk` and its like return.
        return False
    return native_base(kind) not in _TRANSPARENT or issubclass(kind, enum.Enum)


@per_class
def _finder(kind: Any) -> Callable[[Any], list[Any] | None]:
    """Return the function that finds the holders of this class's instances."""
    if kind in (tuple, list, dict):
        return lambda value: [value]
    if issubclass(kind, nn.Module):
        return lambda module: [vars(module), *_torch.module_tables(module)]
    if issubclass(kind, Tensor):
        return lambda tensor: [vars(tensor)]
    if issubclass(kind, _LEAVES) or str(kind.__module__).startswith(_PRIVATE_PACKAGES):
        return lambda _: None
    if issubclass(kind, logging.Logger):
        return lambda logger: [Attributes.of(logger, ("level", "parent"))]
    if kind is types.FunctionType:
        return _holders_of_function
    if kind is types.BuiltinMethodType:
        return lambda f: None if isinstance(f.__self__, _NO_OWNERS) else [[f.__self__]]
    if kind in _VIEWS:
        return lambda view: [gc.get_referents(view)]
    if kind in _PROXIES:
        return _holders_of_proxy
    if issubclass(kind, weakref.ref | ContextVar):
        return lambda source: [Referent(source)]

    is_own_holder = issubclass(kind, tuple | list | dict | deque)
    is_set = issubclass(kind, set | frozenset)
    has_dict = bool(kind.__dictoffset__) and not issubclass(kind, threading.local)
    fields = [name for base in kind.__mro__ for name in (*_FIELDS.get(base, ()), *_slots(base))]
    is_array = kind.__module__ == "numpy" and kind.__name__ == "ndarray"

    def find(value: Any) -> list[Any] | None:
        holders: list[Any] = [value] if is_own_holder else []
        if is_set or (is_array and value.dtype.hasobject):
            holders.append((*(value if is_set else value.flat),))
        if has_dict:
            with suppress(AttributeError):  # A native class may hide its `__dict__`.
                holders.append(object.__getattribute__(value, "__dict__"))
        if fields:
            holders.append(Attributes.of(value, fields))
        return holders or None

    return find


def _slots(kind: type) -> list[str]:
    members = vars(kind) if "__slots__" in vars(kind) else {}
    return [name for name, x in members.items() if isinstance(x, types.MemberDescriptorType)]


def _holders_of_function(function: types.FunctionType) -> list[Any] | None:
    is_library_code = not (is_user_file(function.__code__.co_filename) or function.__closure__)
    if is_library_code:
        return None
    return [parts_of_function(function), {"__globals__": id(function.__globals__)}, vars(function)]


def _holders_of_proxy(proxy: Any) -> list[Any] | None:
    with suppress(ReferenceError, AttributeError):
        return [Referent(weakref.ref(proxy.__repr__.__self__))]
    return None


class ModuleContents(Protocol):
    is_ordinary: bool
    accelerator: torch.device | None
    objects: list[Any]

    @property
    def interned_key(self) -> Hashable: ...


class KnownModules(Protocol):
    hidden: Hidden | None

    def current(self, module: nn.Module) -> tuple[ModuleContents, list[Tensor]]:
        """Return what a walk of the module would find now, and its tensors."""


class FlatInputs:
    """A flattened value. Its key holds objects weakly wherever Python allows."""

    def __init__(
        self, value: Any, modules: KnownModules | None = None, *, known: Sequence[Any] = ()
    ) -> None:
        """Walk `value`. A module in `modules` is not walked again while its guards hold.

        Nor is one of the `known` objects, whose position among them is its key.
        """
        self.tensors: list[Tensor] = []
        self.static: set[int] = set()
        """The positions in `tensors` of static inputs: those inside an object, or so marked."""
        self.weights: list[Tensor] = []
        """The tensors of the known modules. Their layouts are in the key."""
        self.objects: list[Any] = []
        """The other values that have an identity. Equal keys give them in the same order."""
        self.is_ordinary = True
        self.accelerator: torch.device | None = None
        """The device of the first tensor that is not on the CPU."""
        self._modules = modules
        self._hidden = None if modules is None else modules.hidden
        self._seen = {id(each): ~index for index, each in enumerate(known)} if known else {}
        self._key: list[Any] = []
        self._visit(value, False, None)

    @property
    def key(self) -> Hashable:
        return tuple(self._key)

    @property
    def non_static(self) -> list[int]:
        """The positions in `tensors` that are not in `static`."""
        return [index for index in range(len(self.tensors)) if index not in self.static]

    @property
    def all_static(self) -> list[int]:
        """The positions in `tensors + weights` of the static inputs, which are never copied."""
        count = len(self.tensors)
        return [*self.static, *range(count, count + len(self.weights))]

    def _visit(self, value: Any, in_object: bool, guard: Any) -> None:
        kind, key = type(value), self._key
        if kind in CONSTANTS:
            key += (kind, value)
        elif kind is float:
            key += (kind, repr(value))  # NaN equals itself here, and -0.0 differs from 0.0.
        elif kind is tuple and SCALARS.issuperset(kinds := (*map(type, value),)):
            # It cannot change, so its items need no guards of their own.
            key += (kinds, repr(value) if float in kinds else value)
        elif issubclass(kind, Tensor):
            self._visit_tensor(value, in_object, guard)
        elif id(value) in self._seen:
            key += (id, self._seen[id(value)])
        else:
            if kind is not tuple:
                self._seen[id(value)] = len(self._seen)
                self.objects.append(value)
            self._visit_object(value, in_object, guard)

    def _visit_tensor(self, tensor: Tensor, in_object: bool, guard: Any) -> None:
        position = self._seen.setdefault(id(tensor), len(self.tensors))
        self._key += (Tensor, position)
        if in_object or _torch.is_marked_static(tensor):
            self.static.add(position)
        if position == len(self.tensors):
            self.tensors.append(tensor)
            self.is_ordinary &= is_ordinary(tensor)
            self.accelerator = self.accelerator or accelerator_of([tensor])
            self._visit_attributes(tensor, guard)

    def _visit_attributes(self, tensor: Tensor, guard: Any) -> None:
        if (attributes := vars(tensor)) and items_of(tensor, attributes):
            self._visit_holder(tensor, attributes, True, guard)

    def _visit_object(self, value: Any, in_object: bool, guard: Any) -> None:
        kind, key = type(value), self._key
        key.append(kind)
        if self._modules is not None and issubclass(kind, nn.Module):
            contents, weights = self._modules.current(value)
            self.weights += weights
            self.is_ordinary &= contents.is_ordinary
            self.accelerator = self.accelerator or contents.accelerator
            key.append(contents.interned_key)
            if contents.objects:
                self._add_objects(contents.objects)
            return
        holders = holders_of(value)
        if holders is None or has_hidden_state(kind):
            key.append(as_key(value))
        in_object = in_object or not is_container(value)
        for holder in holders or ():
            self._visit_holder(value, holder, in_object, guard)

    def _add_objects(self, objects: list[Any]) -> None:
        """Add the objects inside a known module. The key says which of them have come before."""
        ids, seen = [*map(id, objects)], self._seen
        if not seen.keys().isdisjoint(ids):
            self._key += map(seen.get, ids)
        seen.update(zip(ids, itertools.count(len(seen))))
        self.objects += objects

    def _without_hidden(
        self, owner: Any, holder: Any, items: Iterable[tuple[Any, Any]]
    ) -> Iterable[tuple[Any, Any]]:
        if not self._hidden or holder is owner:
            return items
        return [item for item in items if (type(owner), item[0]) not in self._hidden]

    def _visit_holder(self, owner: Any, holder: Any, in_object: bool, guard: Any) -> None:
        for name, item in self._without_hidden(owner, holder, items_of(owner, holder)):
            self._add_name(name, guard)
            self._visit(item, in_object, guard)
        self._key.append(...)

    def _add_name(self, name: Any, guard: Any) -> None:
        if type(name) is str or type(name) is int:
            self._key.append(name)
        else:  # As keys of a dict, 1.0 and True equal 1.
            self._visit(name, True, guard)


def accelerator_of(tensors: Sequence[Tensor]) -> torch.device | None:
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), None)


def as_key(value: Any) -> Hashable:
    """Return a key for what no holder shows: a number's value, an array's bytes or an identity."""
    kind = type(value)
    base: Any = native_base(kind)
    if base in (set, frozenset):
        return (*_members(value),)
    if issubclass(kind, enum.Enum):
        return IdentityKey(value)
    if base in (int, str, bytes) or issubclass(kind, numbers.Number):
        return base.__repr__(value)
    if hasattr(kind, "tobytes") or base is bytearray:
        data = bytes(value) if base is bytearray else value.tobytes()
        return *(getattr(value, name, None) for name in ("shape", "dtype", "typecode")), data
    if (base if has_hidden_state(kind) else kind).__eq__ is object.__eq__:
        return IdentityKey(value)
    return repr(value) if kind.__hash__ is None else value


def _members(values: Iterable[Any]) -> Iterable[Any]:
    return ((type(x), x if type(x) in CONSTANTS or type(x) is tuple else as_key(x)) for x in values)


class IdentityKey:
    """A key that is equal only for the same object. It is weak where Python allows."""

    __slots__ = ("get", "number")

    def __init__(self, value: Any) -> None:
        self.number = id(value)
        self.get: Any = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self.number

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, IdentityKey)
            and self.number == other.number
            and self.get() is other.get()
        )
