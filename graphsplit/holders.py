"""Where a Python value keeps its parts.

Tuples, lists and dicts are containers. Anything else with attributes is an object. Functions,
classes and the like have no parts.
"""

import enum
import functools
import logging
import types
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from graphsplit import _torch
from graphsplit.tensors import SYMBOLIC, is_container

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
    return holder.items() if isinstance(holder, Mapping) else enumerate(holder)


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
