"""Walk the nested tuples, lists, dicts and slices that calls take and return.

An `ArgumentTemplate` holds a call's arguments, with numbered slots in place of the values that
change.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.immutable_collections import immutable_dict, immutable_list

_COMMON_LEAVES = frozenset({Tensor, torch.nn.Parameter, int, float, bool, type(None)})
# Other subclasses have state and behaviour of their own, so they are leaves.
_LISTS, _DICTS = (list, immutable_list), (dict, immutable_dict)


def is_container(value: Any) -> bool:
    return isinstance(value, tuple) or type(value) in _LISTS or type(value) in _DICTS


def tuple_like(kind: Any, items: list[Any]) -> Any:
    """Return `items` as the tuple subclass `kind`, such as a namedtuple."""
    if hasattr(kind, "n_fields"):  # What `topk` and its like return.
        return kind(items)
    return tuple.__new__(kind, items)


def leaves(value: Any) -> list[Any]:
    """Return the values inside nested tuples, lists, dicts and slices, in order."""
    found: list[Any] = []
    _add_leaves((value,), found)
    return found


def _add_leaves(values: Iterable[Any], found: list[Any]) -> None:
    for value in values:
        if type(value) in _COMMON_LEAVES:
            found.append(value)
        elif isinstance(value, tuple) or type(value) in _LISTS:
            _add_leaves(value, found)
        elif type(value) in _DICTS:
            _add_leaves(value.values(), found)
        elif type(value) is slice:
            _add_leaves((value.start, value.stop, value.step), found)
        else:
            found.append(value)


def flat_arguments(args: Any, kwargs: Any) -> list[Any]:
    """Return the leaves of the arguments. Unlike `leaves`, this keeps a `torch.Size` whole."""
    flat: list[Any] = []
    map_leaves(flat.append, (args, kwargs))
    return flat


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Map as `fx.node.map_aggregate` does, but keep lists mutable and a `torch.Size` whole."""
    if type(value) in _COMMON_LEAVES or isinstance(value, torch.Size):
        return function(value)
    if type(value) is tuple:
        return tuple([map_leaves(function, item) for item in value])
    if isinstance(value, tuple):
        like = tuple_like(type(value), [map_leaves(function, item) for item in value])
        if hasattr(value, "__dict__"):
            vars(like).update(vars(value))
        return like
    if type(value) in _LISTS:
        return [map_leaves(function, item) for item in value]
    if type(value) in _DICTS:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def map_distinct_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Map as `map_leaves` does, but an object that occurs twice is mapped once, and stays one."""
    mapped: dict[int, Any] = {}

    def once(leaf: Any) -> Any:
        if id(leaf) not in mapped:
            mapped[id(leaf)] = function(leaf)
        return mapped[id(leaf)]

    return map_leaves(once, value)


def outline(value: Any) -> Any:
    """Return a summary of `value` that changes if any list or dict in it is mutated."""
    if isinstance(value, dict):
        return [(key, outline(item)) for key, item in value.items()]
    return [*map(outline, value)] if isinstance(value, list | tuple) else id(value)


def tensors_in(value: Any) -> list[Tensor]:
    if type(value) is Tensor:
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


@dataclass(frozen=True, slots=True)
class Slot:
    """A placeholder for the value at `index` in a list of slots."""

    index: int


class ArgumentTemplate:
    """A call's arguments, some of which are slots."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = list(args), dict(kwargs)
        self._positional = [(i, arg) for i, arg in enumerate(args) if _is_variable(arg)]
        self._named = [(name, arg) for name, arg in kwargs.items() if _is_variable(arg)]
        self.slots = tuple(a.index for a in leaves((args, kwargs)) if isinstance(a, Slot))
        self.constant = None if self._positional or self._named else (self._args, self._kwargs)
        """The args and kwargs, if there is nothing to fill in. Reading this saves a call."""

    def tensors(self) -> list[Tensor]:
        return tensors_in((self._args, self._kwargs))

    def mapped(self, function: Callable[[Any], Any]) -> "ArgumentTemplate":
        return ArgumentTemplate(*map_distinct_leaves(function, (self._args, self._kwargs)))

    def filled(self, slots: list[Any] | dict[int, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the args and kwargs, with each `Slot` replaced by its value."""
        args, kwargs = self._args, self._kwargs
        if self._positional:
            args = args.copy()
            for position, arg in self._positional:
                args[position] = slots[arg.index] if type(arg) is Slot else _fill(arg, slots)
        if self._named:
            kwargs = kwargs.copy()
            for name, arg in self._named:
                kwargs[name] = slots[arg.index] if type(arg) is Slot else _fill(arg, slots)
        return args, kwargs


def _is_variable(argument: Any) -> bool:
    # Lists and dicts are rebuilt even without a slot, since a body may change them.
    is_mutable = is_container(argument) and not isinstance(argument, tuple)
    return is_mutable or any(type(a) is Slot for a in leaves(argument))


def _fill(argument: Any, slots: list[Any] | dict[int, Any]) -> Any:
    return map_leaves(lambda leaf: slots[leaf.index] if type(leaf) is Slot else leaf, argument)
