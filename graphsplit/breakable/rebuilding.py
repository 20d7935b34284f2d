"""Make new containers and objects of one form, around other tensors."""

import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

from graphsplit.base.holders import CONSTANTS, holders_of, items_of
from graphsplit.base.nesting import is_container, tuple_like

Builder = Callable[[Sequence[Any]], Any]

# The state of other built-in classes is out of reach.
_BASES = (OrderedDict, dict, list, types.SimpleNamespace, object)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def builder(value: Any, positions: Mapping[int, int], shared: Collection[int] = ()) -> Builder:
    """A function from a list to a copy of `value`. Raises ValueError if there can be none.

    What has its id in `positions` is taken from the list, and what has it in `shared` is kept.
    """
    ancestors: set[int] = set()

    def plan(value: Any) -> Builder:
        kind = type(value)
        if id(value) in positions:
            return itemgetter(positions[id(value)])
        if kind in CONSTANTS or isinstance(value, float | complex | type | enum.Enum):
            return lambda _: value
        if id(value) in shared and not is_container(value):
            return lambda _: value
        holders = holders_of(value)
        base: Any = next(base for base in kind.__mro__ if not _is_written_in_python(base))
        if holders is None or id(value) in ancestors or base not in (*_BASES, tuple, kind):
            raise ValueError(f"a {kind.__name__}")
        ancestors.add(id(value))
        parts = [[(name, plan(item)) for name, item in items_of(value, h)] for h in holders]
        ancestors.remove(id(value))
        if isinstance(value, tuple):
            return lambda values: tuple_like(kind, [build(values) for _, build in parts[0]])
        if base not in _BASES:
            raise ValueError(f"a {kind.__name__}")
        items = parts.pop(0) if holders[0] is value else []
        return _object_builder(kind, base, items, [part for holder in parts for part in holder])

    return plan(value)


def _is_written_in_python(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _object_builder(
    kind: type, base: Any, items: list[tuple[Any, Builder]], attributes: list[tuple[str, Builder]]
) -> Builder:
    def build_object(values: Sequence[Any]) -> Any:
        # The class's own hooks have had their effect on the original.
        new = base.__new__(kind)
        for name, build in items:
            if base is list:
                list.append(new, build(values))
            else:
                base.__setitem__(new, name, build(values))
        for name, build in attributes:
            base.__setattr__(new, name, build(values))
        return new

    return build_object
