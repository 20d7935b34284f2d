"""Rebuild a value's containers and objects around other tensors."""

import enum
import numbers
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from graphsplit.guards.flatten import CONSTANTS, MISSING, holders_of, items_of, native_base
from graphsplit.utils.nesting import tuple_like

Builder = Callable[[Sequence[Any]], Any]
_Constructor = Callable[[Sequence[Any], dict[int, Any]], Any]
"""A function of the list of values and of the copies made so far, by their originals' ids."""

# The state of other built-in classes is out of reach.
_BASES = (OrderedDict, dict, list, types.SimpleNamespace, object)
_IMMUTABLE = (numbers.Number, str, bytes, type, enum.Enum)


def builder(
    value: Any,
    positions: Mapping[int, int],
    shared: Collection[int] = (),
    bare: Collection[int] = (),
) -> Builder:
    """Return a function from a list of values to a copy of `value`, or raise ValueError.

    A part whose id is in `positions` is taken from the list, and one whose id is in `shared` is
    reused. The tensors whose ids are in `bare` come from the list without attributes, and get
    copies of the original's.
    """
    constructors: dict[int, _Constructor | None] = {}

    def plan(value: Any) -> _Constructor:
        kind, number = type(value), id(value)
        if number in positions and not (number in bare and items_of(value, vars(value))):
            take = itemgetter(positions[number])
            return lambda values, _: take(values)
        if kind in CONSTANTS or issubclass(kind, _IMMUTABLE):
            return lambda *_: value
        if number in shared and number not in positions:
            return lambda *_: value
        if number not in constructors:
            constructors[number] = None
            constructors[number] = _once(number, plan_parts(value))
        if (construct := constructors[number]) is None:
            raise ValueError(f"a {kind.__name__} that holds itself")
        return construct

    def plan_parts(value: Any) -> _Constructor:
        kind, holders = type(value), holders_of(value)
        base: Any = native_base(kind)
        is_tensor = isinstance(value, Tensor)
        if holders is None or not (base in _BASES or isinstance(value, tuple) or is_tensor):
            raise ValueError(f"a {kind.__name__}")
        parts = [
            [(name, plan(item)) for name, item in items_of(value, holder) if item is not MISSING]
            for holder in holders
        ]
        items = parts.pop(0) if holders[0] is value else []
        attributes = [part for holder in parts for part in holder]
        position = positions[id(value)] if is_tensor else None
        return _object_constructor(kind, base, position, items, attributes)

    construct = plan(value)
    return lambda values: construct(values, {})


def _once(number: int, construct: _Constructor) -> _Constructor:
    def make(values: Sequence[Any], made: dict[int, Any]) -> Any:
        if number not in made:
            made[number] = construct(values, made)
        return made[number]

    return make


def _object_constructor(
    kind: type,
    base: Any,
    position: int | None,
    items: list[tuple[Any, _Constructor]],
    attributes: list[tuple[str, _Constructor]],
) -> _Constructor:
    is_tuple = issubclass(kind, tuple)

    def make(values: Sequence[Any], made: dict[int, Any]) -> Any:
        # Bypass the class's own hooks, which have already had their effect on the original.
        if position is not None:
            new = values[position]
        elif is_tuple:
            new = tuple_like(kind, [construct(values, made) for _, construct in items])
        else:
            new = base.__new__(kind)
            for name, construct in items:
                if base is list:
                    list.append(new, construct(values, made))
                else:
                    base.__setitem__(new, name, construct(values, made))
        for name, construct in attributes:
            base.__setattr__(new, name, construct(values, made))
        return new

    return make
