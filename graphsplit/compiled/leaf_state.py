"""Check that traced code and split points use the objects between them in eager mode's order.

Dynamo reads state before its graph runs and stores to it afterwards. That is right for a read that
comes before the first call that can change the state, and for a store that comes after the last.
"""

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn

from graphsplit import _torch
from graphsplit.guards.bytecode import ITEM, names_in
from graphsplit.guards.flatten import CONSTANTS
from graphsplit.guards.guard_set import Guard
from graphsplit.guards.mutations import reachable_from
from graphsplit.guards.origins import Origin, origin_of
from graphsplit.guards.read_set import ReadSet

CONTAINERS = (list, dict, set, deque)


class BodyState:
    """What a body can read, and the part of it that is reached through the body's arguments."""

    def __init__(self, function: Callable[..., Any], objects: Collection[Any]) -> None:
        self.reads = reachable_from(function, values=objects)
        given = ReadSet()
        given.add_names(self.reads.attr_names)
        for each in objects:
            given.add_value(each)
        roots = {*map(id, objects)}
        self.guards = [x for x in given.guards if any(id(y.group.owner) in roots for y in x.chain)]
        values = [*objects, *(guard.value for guard in self.guards)]
        modules = [value for value in values if issubclass(type(value), nn.Module)]
        values += [table for module in modules for table in _torch.module_tables(module)]
        self.objects = {id(value): value for value in values if type(value) not in CONSTANTS}
        self.set_by_name = {id(x) for x in objects if self._sets_by_name(function, type(x))}
        """The ids of the arguments whose attributes it may set under names that it computes."""

    def _sets_by_name(self, function: Callable[..., Any], kind: type) -> bool:
        methods = (member for base in kind.__mro__ for member in vars(base).values())
        codes = (x.__code__ for x in (function, *methods) if inspect.isfunction(x))
        return any(
            "setattr" in code.co_names
            and origin_of(code.co_filename) is Origin.USER
            and self.reads.has_code(code)
            and names_in(code).is_reflective
            for code in codes
        )


class SharedObjects:
    """The objects that one trace has given to its split points, and all that those hold."""

    def __init__(self, reads: _torch.TraceReads) -> None:
        self._reads = reads
        self._objects: dict[int, Any] = {}
        self._guards: list[Guard] = []
        self._named: set[str] = set()
        self._changed: defaultdict[str, set[str | None]] = defaultdict(set)
        """The attributes that a body may change, each with its classes. None stands for any."""
        self._set_by_name: set[int] = set()

    def check_stores(self, state: BodyState) -> None:
        """Raise ValueError if a call with this state would miss a store of the trace's."""
        self._named |= state.reads.attr_names
        if self._reads.has_pending_store(self._objects.keys() | state.objects.keys(), self._named):
            raise ValueError("the model changes an object that it takes, before it is called")

    def note_call(self, state: BodyState, changes: Collection[Guard]) -> None:
        """Note a call that is now in the graph, and whose fake run made these `changes`."""
        for name, classes in state.reads.used.targets.items():
            self._changed[name] |= {None if kind == ITEM else kind for kind in classes}
        # A container can be changed under any other name, and in a branch that has not yet run.
        containers = [
            guard
            for guard in state.guards
            if isinstance(guard.value, CONTAINERS) and guard.key not in _torch.MODULE_BOOKKEEPING
        ]
        for owner, name in map(_attribute_of, (*changes, *containers)):
            self._changed[name].add(type(owner).__name__)
        self._set_by_name |= state.set_by_name
        self._objects |= state.objects
        self._guards += state.guards
        self._reads.expose({*state.objects, *(id(guard.value) for guard in state.reads.guards)})

    def stale_read(self) -> str | None:
        """Return an attribute that the trace reads too early, or None."""
        stale = (
            f"{type(owner).__name__}.{name}"
            for owner, name in self._late_reads()
            if id(owner) in self._set_by_name
            or self._changed[name] & {None, *(kind.__name__ for kind in type(owner).__mro__)}
        )
        return min(stale, default=None)

    def _late_reads(self) -> Iterator[tuple[Any, str]]:
        """Yield each object and attribute that the trace uses after a split point has had it."""
        reads, objects = self._reads, self._objects
        yield from ((objects[key], name) for key, name in reads.attributes if key in objects)
        held = reads.objects
        for guard in self._guards:
            if (
                (isinstance(guard.value, CONTAINERS) and id(guard.value) in held)
                or (id(guard.group.owner), "__dict__") in reads.attributes
                or guard.key in reads.reloaded
            ):
                yield _attribute_of(guard)


def _attribute_of(guard: Guard) -> tuple[Any, str]:
    """Return the innermost object and attribute on the way to a guarded value."""
    for each in guard.chain:
        if each.group.holder is not each.group.owner:
            return each.group.owner, str(each.key)
    return None, ""
