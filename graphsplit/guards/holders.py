"""Where a Python value keeps its parts. A *holder* is a sequence or a mapping of them.

Tuples, lists and dicts are containers. Anything else with parts is an object, and that includes
closures, partials, bound methods, weak references and context variables. No code of the value's own
class runs here, since a proxy or a lazy module could do anything.
"""

import enum
import functools
import gc
import io
import logging
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.base.source import is_users
from graphsplit.base.tensors import SYMBOLIC

_T = TypeVar("_T")

CONSTANTS = frozenset({types.NoneType, bool, int, str, bytes, range, types.EllipsisType}) | {
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)
}
MISSING: Any = type("Missing", (), {"__slots__": (), "__repr__": lambda _: "<missing>"})()
"""The value of an empty slot, cell or context variable."""

_WHOLE: Any = (type, types.ModuleType, logging.Handler, threading.Thread, io.IOBase)
_WHOLE += SYMBOLIC
_NO_OWNERS = (*_WHOLE, logging.Logger, types.NoneType)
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


def per_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Cache what a function says of each class, without keeping the class alive."""
    known: dict[int, _T] = {}

    @functools.wraps(function)
    def cached(kind: Any) -> _T:
        if id(kind) not in known:
            known[id(kind)] = function(kind)
            weakref.finalize(kind, known.pop, id(kind), None)
        return known[id(kind)]

    return cached


class Attributes(MutableMapping[str, Any]):
    """Values that are in no dict, such as slots and cells. Each place is an object and a name."""

    def __init__(self, places: dict[str, tuple[Any, str]]) -> None:
        self.places = places

    @classmethod
    def of(cls, owner: Any, names: Iterable[str]) -> "Attributes":
        return cls({name: (owner, name) for name in names})

    def __getitem__(self, name: str) -> Any:
        place = self.places[name]
        try:
            return getattr(*place)
        except (AttributeError, ValueError):
            return MISSING

    def __setitem__(self, name: str, value: Any) -> None:
        if value is MISSING:
            del self[name]
        else:
            object.__setattr__(*self.places[name], value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(*self.places[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


class Target(Mapping[str, Any]):
    """The one value that a weak reference or a context variable gives at present."""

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
    """Looking up a key in a subclass of dict could run its code, or add the item."""

    def __init__(self, items: dict[Any, Any]) -> None:
        self._items = items

    def __getitem__(self, key: Any) -> Any:
        return dict.get(self._items, key, MISSING)


def without_defaults(holder: Any) -> Any:
    is_subclass = type(holder) not in (dict, OrderedDict) and isinstance(holder, dict)
    return _DictItems(holder) if is_subclass else holder


def holders_of(value: Any) -> list[Any] | None:
    """Returns None for a value with no parts."""
    return _finder(type(value))(value)


def items_of(owner: Any, holder: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(holder, dict):
        if issubclass(type(owner), nn.Module) and holder is vars(owner):
            return [item for item in holder.items() if item[0] not in _torch.MODULE_BOOKKEEPING]
        if issubclass(type(owner), Tensor):
            return [item for item in holder.items() if not _torch.is_tensor_mark(owner, item[0])]
        return (OrderedDict if isinstance(holder, OrderedDict) else dict).items(holder)
    return holder.items() if isinstance(holder, Mapping) else enumerate(holder)


def parts_of_function(function: types.FunctionType) -> Attributes:
    places: dict[str, tuple[Any, str]] = {
        name: (function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")
    }
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return Attributes(places | {name: (cell, "cell_contents") for name, cell in cells})


@per_class
def native_base(kind: type) -> type:
    """The nearest base class that is not written in Python."""
    flags = _HEAP_TYPE | IMMUTABLE_TYPE
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & flags != _HEAP_TYPE or base.__module__.startswith(_NATIVE_MODULES)
    )


@per_class
def has_hidden_state(kind: type) -> bool:
    """Whether an instance has more to it than its holders show, as a subclass of `float` has."""
    return native_base(kind) not in _TRANSPARENT or issubclass(kind, enum.Enum)


@per_class
def _finder(kind: Any) -> Callable[[Any], list[Any] | None]:
    if kind in (tuple, list, dict):
        return lambda value: [value]
    if issubclass(kind, nn.Module):
        return lambda module: [vars(module), *_torch.module_tables(module)]
    if issubclass(kind, Tensor):
        return lambda tensor: [vars(tensor)]
    if issubclass(kind, _WHOLE) or str(kind.__module__).startswith(_PRIVATE_PACKAGES):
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
        return lambda source: [Target(source)]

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
            with suppress(AttributeError):  # A native class may keep it to itself.
                holders.append(object.__getattribute__(value, "__dict__"))
        if fields:
            holders.append(Attributes.of(value, fields))
        return holders or None

    return find


def _slots(kind: type) -> list[str]:
    members = vars(kind) if "__slots__" in vars(kind) else {}
    return [name for name, x in members.items() if isinstance(x, types.MemberDescriptorType)]


def _holders_of_function(function: types.FunctionType) -> list[Any] | None:
    is_library_code = not (is_users(function.__code__.co_filename) or function.__closure__)
    if is_library_code:
        return None
    return [parts_of_function(function), {"__globals__": id(function.__globals__)}, vars(function)]


def _holders_of_proxy(proxy: Any) -> list[Any] | None:
    with suppress(ReferenceError, AttributeError):
        return [Target(weakref.ref(proxy.__repr__.__self__))]
    return None
