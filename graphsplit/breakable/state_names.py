"""Name the Python state that a call changes, and find the code that reads it.

State that only bodies touch can be left out of the key, and may then change on every call.
"""

import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.guards.bytecode import CONSTRUCTORS, names_in
from graphsplit.guards.flatten import Hidden, holders_of, items_of, native_base
from graphsplit.guards.guard_set import Guard, GuardSet, is_costly
from graphsplit.guards.origins import Origin, is_library_name, origin_of
from graphsplit.guards.outside_state import is_code
from graphsplit.guards.read_set import functions_behind

_PLAIN = (object, types.SimpleNamespace)
# Nearly all code takes these from tensors, so the name alone says little.
_OF_TENSORS = {"dtype", "device", "shape"}
_COPIES = {"copy", "deepcopy", "replace"}
_LISTS_BUFFERS = {"buffers", "named_buffers", "state_dict", "get_buffer", "_buffers"}


class StateName(NamedTuple):
    """An attribute of each instance of `owner`. With no owner, a global or a closure's variable."""

    owner: type | None
    name: str


def name_of(guard: Guard) -> StateName | None:
    """Return the nearest name by which code reaches the guarded value.

    There is none for a list or dict that is itself an argument, for a function, nor for a module's
    parameters, children and hooks, which code can reach by iterating over them.
    """
    for (holder, owner, *_), key, value in [*guard.chain][:-1]:
        is_table = isinstance(owner, nn.Module) and holder is not vars(owner)
        if is_table and not _torch.is_buffer_table(owner, holder):
            return None
        if holder is not owner and type(key) is str and key and not isinstance(owner, Tensor):
            if callable(value) or not key.isidentifier():
                return None
            if owner is None or isinstance(owner, type | types.FunctionType):
                return StateName(None, key)
            if _is_read_by_name(type(owner), key):
                return StateName(type(owner), key)
    return None


def _is_read_by_name(kind: type, name: str) -> bool:
    """Whether only code that the tracer follows reads the attribute, and no library's methods."""
    bases = (base for base in kind.__mro__ if is_library_name(str(base.__module__)))
    methods = (f for base in bases for x in vars(base).values() for f in functions_behind(x))
    return native_base(kind) in _PLAIN and not any(name in f.__code__.co_names for f in methods)


def names_of_attributes(value: Any) -> set[StateName]:
    """Return the names of a plain object's data."""
    if isinstance(value, nn.Module) or is_code(value):
        return set()
    holders = (holder for holder in holders_of(value) or () if holder is not value)
    items = (item for holder in holders for item in items_of(value, holder))
    names = (name for name, x in items if type(name) is str and not callable(x))
    return {StateName(type(value), name) for name in names if _is_read_by_name(type(value), name)}


def hidden_attributes(names: Iterable[StateName]) -> Hidden:
    return frozenset((owner, name) for owner, name in names if owner is not None)


def could_read(code: types.CodeType, names: Collection[StateName]) -> bool:
    """Whether any call of `code` could touch one of the `names`."""
    if code.co_name in CONSTRUCTORS or origin_of(code.co_filename) is Origin.LIBRARY:
        return False
    used = names_in(code)
    if _is_reflective(code) or _lists_buffers(code):
        return True
    return any(x in used.of_self or x in used.of_others or x in used.globals for _, x in names)


def read_by(frame: types.FrameType, names: Collection[StateName]) -> list[StateName]:
    """Return the `names` that the call which `frame` begins could touch."""
    used, variables = names_in(frame.f_code), frame.f_locals
    near: list[Any] = []
    if _is_reflective(frame.f_code):
        near += variables.values()
        for value in variables.values():
            parts = (x for holder in holders_of(value) or () for x in items_of(value, holder))
            near += [part for key, part in parts if type(key) is str and key in used.attributes]

    def is_read(owner: type | None, name: str) -> bool:
        if name in used.of_others or name in used.globals:
            return name not in _OF_TENSORS or owner is None or _could_reach(frame, owner)
        if owner and issubclass(owner, nn.Module) and _lists_buffers(frame.f_code):
            return True
        if name in used.of_self and (owner is None or type(variables.get("self")) is owner):
            return True
        return any(type(x) is owner or (type(x) is str and x == name) for x in near)

    return [each for each in names if is_read(*each)]


def _could_reach(frame: types.FrameType, kind: type) -> bool:
    """Whether the frame's variables lead to an instance of `kind`, other than through functions."""
    named = {name: frame.f_globals.get(name) for name in names_in(frame.f_code).globals}
    found = GuardSet(named | dict(frame.f_locals), defers=is_costly)
    return any(type(each) is kind for each in found.objects)


def _lists_buffers(code: types.CodeType) -> bool:
    is_users = origin_of(code.co_filename) is Origin.USER
    return is_users and not _LISTS_BUFFERS.isdisjoint(names_in(code).attributes)


def _is_reflective(code: types.CodeType) -> bool:
    """Whether it is the user's code, and can read an attribute that it does not name."""
    used = names_in(code)
    copies = not _COPIES.isdisjoint(used.attributes | used.globals)
    return origin_of(code.co_filename) is Origin.USER and (used.is_reflective or copies)
