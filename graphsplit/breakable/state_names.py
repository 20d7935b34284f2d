"""Name the Python state that a call changes, and find the code that reads it.

State that only bodies touch can be left out of the key, and may then change on every call.
"""

import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.analysis.attribute_traps import can_trap
from graphsplit.guards.bytecode import CONSTRUCTORS, names_in
from graphsplit.guards.flatten import Hidden, holders_of, items_of, native_base
from graphsplit.guards.guard_set import Guard
from graphsplit.guards.origins import Origin, is_library_name, origin_of
from graphsplit.guards.outside_state import is_code
from graphsplit.guards.read_set import functions_behind, names_held_by

_PLAIN = (object, types.SimpleNamespace)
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
    """Whether a call of `code` could touch one of the `names` in a way that no trap sees."""
    if origin_of(code.co_filename) is Origin.LIBRARY:
        return False
    used = names_in(code)
    if _is_reflective(code) or _lists_buffers(code) or not all(map(is_trapped, names)):
        return True
    return any(name in used.stores for _, name in names)


def is_trapped(state: StateName) -> bool:
    return state.owner is not None and can_trap(state.owner)


def read_by(frame: types.FrameType, names: Collection[StateName]) -> list[StateName]:
    """Return the `names` that the call which `frame` begins could touch in such a way."""
    code, variables = frame.f_code, frame.f_locals
    used, near = names_in(code), list[Any]()
    if _is_reflective(code):
        near += variables.values()
        for value in variables.values():
            parts = (x for holder in holders_of(value) or () for x in items_of(value, holder))
            near += [part for key, part in parts if type(key) is str and key in used.attributes]
    getters = (*variables.values(), *map(frame.f_globals.get, used.globals))
    named = used.of_others.union(used.globals, *map(names_held_by, getters))

    def is_read(state: StateName) -> bool:
        owner, name = state
        if not is_trapped(state):
            is_set_up = code.co_name in CONSTRUCTORS and name not in named
            if name in named or (name in used.of_self and not is_set_up):
                return True
        elif name in used.stores and type(variables.get("self")) is owner:
            return True  # A module keeps its buffers where no trap sees a store.
        elif owner and issubclass(owner, nn.Module) and _lists_buffers(code):
            return True
        return any(type(x) is owner or (type(x) is str and x == name) for x in near)

    return [*filter(is_read, names)]


def _lists_buffers(code: types.CodeType) -> bool:
    is_users = origin_of(code.co_filename) is Origin.USER
    return is_users and not _LISTS_BUFFERS.isdisjoint(names_in(code).attributes)


def _is_reflective(code: types.CodeType) -> bool:
    """Whether it is the user's code, and can read an attribute that it does not name."""
    used = names_in(code)
    copies = not _COPIES.isdisjoint(used.attributes | used.globals)
    return origin_of(code.co_filename) is Origin.USER and (used.is_reflective or copies)
