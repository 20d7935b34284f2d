"""Where a Python value keeps its parts.

Tuples, lists and dicts are containers. Anything else with attributes is an object. Functions,
classes and the like have no parts.
"""

import enum
import functools
import inspect
import itertools
import logging
import types
from collections import deque
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.base.nesting import is_container
from graphsplit.base.tensors import SYMBOLIC

CONSTANTS = frozenset({types.NoneType, bool, int, str, bytes, range, types.EllipsisType}) | {
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)
}
_BY_IDENTITY = (type, types.ModuleType, enum.Enum, logging.Logger, *SYMBOLIC)


def holders_of(value: Any) -> list[Any] | None:
    """The sequences and mappings that hold the parts of `value`. None if it has no parts."""
    if is_container(value):
        return [value]
    if isinstance(value, nn.Module):
        return [vars(value), *_torch.module_tables(value)]
    if isinstance(value, _BY_IDENTITY) or (callable(value) and _is_library_code(value)):
        return None
    holders: list[Any] = [value] if isinstance(value, dict | list | deque) else []
    if hasattr(value, "__dict__"):
        holders.append(vars(value))
    if _slot_names(value.__class__):
        holders.append(_Slots(value))
    return holders or None


def _is_library_code(value: Any) -> bool:
    """A function, an op or a kernel, as opposed to a user's object that can be called."""
    return type(value).__module__.partition(".")[0] in ("builtins", "functools", "torch", "triton")


def items_of(owner: Any, holder: Any) -> Any:
    if isinstance(owner, nn.Module) and holder is vars(owner):
        return [item for item in holder.items() if item[0] not in _torch.MODULE_BOOKKEEPING]
    return holder.items() if hasattr(holder, "items") else enumerate(holder)


@functools.cache
def _slot_names(kind: Any) -> list[str]:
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
        return (name for name in _slot_names(self._owner.__class__) if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def state_of(function: Any) -> dict[str, Any]:
    """The modules and tensors that `function` names, or the object that it is or belongs to."""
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
    """`value` if it is a module, or its items if it is a container of modules."""
    if isinstance(value, nn.Module):
        return [value]
    items = (value.values() if type(value) is dict else value) if is_container(value) else ()
    return list(itertools.takewhile(lambda item: isinstance(item, nn.Module), items))
