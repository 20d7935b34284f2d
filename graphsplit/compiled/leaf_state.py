"""Check that traced code and split points use the objects between them in eager mode's order.

Dynamo reads state before its graph runs and stores to it afterwards. That is right for a read that
comes before the first call that can change the state, and for a store that comes after the last.
"""

from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from graphsplit import _torch
from graphsplit.guards.guard_set import Guard
from graphsplit.guards.mutations import reachable_from
from graphsplit.guards.read_set import ReadSet

CONTAINERS = (list, dict, set, deque)


class SharedObjects:
    """The objects that one trace has given to its split points, and all that those hold."""

    def __init__(self, reads: _torch.TraceReads) -> None:
        self._reads = reads
        self._objects: dict[int, Any] = {}
        self._guards: list[Guard] = []
        self._named: set[str] = set()
        self._changed: set[str] = set()
        """The attributes that a body may store to, or whose items it may change."""

    def add_call(self, function: Callable[..., Any], objects: Collection[Any]) -> "BodyState":
        """Return the state of a call. Raise ValueError if it would miss a store of the trace's."""
        state = BodyState(function, objects)
        self._named |= state.reads.attr_names
        if self._reads.has_pending_store(self._objects.keys() | state.objects.keys(), self._named):
            raise ValueError("the model changes an object that it takes, before it is called")
        return state

    def note_call(self, state: "BodyState", changes: Collection[Guard]) -> None:
        """Note a call that is now in the graph, and whose fake run made these `changes`."""
        used = state.reads.used
        self._changed |= {*map(_attribute_of, changes), *used.mutations, *used.stores}
        self._objects |= state.objects
        self._guards += state.guards
        self._reads.expose({*state.objects, *(id(guard.value) for guard in state.reads.guards)})

    def stale_read(self) -> str | None:
        """Return an attribute that the trace reads too early, or None."""
        reads = self._reads
        names = {name for key, name in reads.attributes if key in self._objects}
        held = reads.objects
        for guard in self._guards:
            is_held = isinstance(guard.value, CONTAINERS) and id(guard.value) in held
            if (
                is_held
                or (id(guard.group.owner), "__dict__") in reads.attributes
                or guard.key in reads.reloaded
            ):
                names.add(_attribute_of(guard))
        return min(names & self._changed, default=None)


class BodyState:
    """What a body can read, and the part of it that is reached through the body's arguments."""

    def __init__(self, function: Callable[..., Any], objects: Collection[Any]) -> None:
        self.reads = reachable_from(function, values=objects)
        given = ReadSet()
        given.add_names(self.reads.attr_names)
        for each in objects:
            given.add_value(each)
        roots = {*map(id, objects)}
        self.guards = [x for x in given.guards if id([*x.chain][-1].value) in roots]
        values = [*objects, *(guard.value for guard in self.guards)]
        modules = [value for value in values if issubclass(type(value), nn.Module)]
        values += [table for module in modules for table in _torch.module_tables(module)]
        self.objects = {id(value): value for value in values}


def _attribute_of(guard: Guard) -> str:
    """Return the name of the innermost attribute on the way to a guarded value."""
    keys = (each.key for each in guard.chain if each.group.holder is not each.group.owner)
    return str(next(keys, ""))
