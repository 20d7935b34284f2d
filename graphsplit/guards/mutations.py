"""Check the mutations of Python state that a run has made, or that its code could make.

A replay repeats none of the stores that captured code makes. Dynamo makes them after the whole
graph, and does its reads before it. Either way, a store to state that an op body shares with the
code around it would happen out of order.
"""

import functools
import types
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from graphsplit import _torch
from graphsplit.errors import Reason
from graphsplit.guards.bytecode import ITEM
from graphsplit.guards.caches import entries_of
from graphsplit.guards.flatten import (
    MISSING,
    SCALARS,
    Attributes,
    FlatInputs,
    Referent,
    Transparent,
)
from graphsplit.guards.guard_set import Guard, GuardGroup, GuardSet
from graphsplit.guards.outside_state import OutsideState, is_code
from graphsplit.guards.read_set import ReadSet, functions_behind, position_of

KEEP_IN_TENSORS = (
    'name the method or module class that uses this state in the "split_ops" option, or copy into '
    "tensors that are allocated once."
)
# Followed without end, names lead from a large module to all the code in the process.
_MAX_UNSEEN_FUNCTIONS = 500
_MUTABLE = (list, dict, set, deque, ContextVar)
PASS_TO_THE_OP = (
    'pass the value to the op as an argument, return it in a tensor, or name in "split_ops" a '
    "module class or method that holds both sides."
)


def changed(path: str, source: str | None) -> Reason:
    return Reason(f"it changes `{path}`, which a replay would not do.", KEEP_IN_TENSORS, source)


def shared_with_a_body(guard: Guard, source: str | None) -> Reason:
    cause = f"`{guard.path}` is changed on one side of a split point, and read on the other."
    return Reason(cause, PASS_TO_THE_OP, source)


def drawn_from(guard: Guard, source: str | None) -> Reason:
    cause = f"it draws from `{guard.path}`, which a replay would not do."
    return Reason(cause, "draw outside the model, and pass the result as a tensor.", source)


def changes_in(state: GuardSet, *, of_tensors: bool = True) -> list[Guard]:
    """Return the failed guards that the user caused. Patching a split point fails some too."""
    return [
        guard
        for guard in state.changes(of_tensors=of_tensors)
        if guard.key != "__code__"
        and not any(isinstance(x, Transparent) for x in (guard.value, _on_class(guard)))
        and not isinstance(guard.group.owner, functools.partial)
        and not isinstance(guard.value is MISSING and _current_value(guard), types.ModuleType)
    ]


def holds_tensors(guards: list[Guard]) -> bool:
    """Whether the new values behind these failed guards contain any tensor."""
    now = [
        _current_value(guard) if hasattr(guard.group.holder, "get") else guard.group.holder
        for guard in guards
    ]
    return bool(FlatInputs(now).tensors)


class MutationCheck:
    """Follows the state through one warm-up run, and finds what would make a recording wrong."""

    def __init__(self, captured: ReadSet, bodies: ReadSet) -> None:
        self._captured, self._bodies = captured, bodies
        self._at_split_points: dict[str, Guard] = {}
        self._changed_at: list[tuple[str, str | None]] = []
        """The path of each of those guards, with the line of a split point that it failed at."""
        self._set_by_the_model: list[Any] = []
        """The values that the model had put in context variables, at any split point."""
        self.hazards: list[Reason] = []
        self.shared_at: dict[str | None, Reason] = {}
        """The hazard of each line that calls a split point while the model has changed state."""
        self.changed: list[tuple[Guard, Reason]] = []
        """Each guard on state that calls change, or that a body could, with its hazard."""
        self.unread: list[Guard] = []
        """The guards on keyed state that a body could change, and that no captured code names."""
        self._trusts_bodies = True
        self.grown: list[Guard] = []
        self.growth: Reason | None = None
        """A reason that is set if the run added to a memo, which a later run may not do."""
        self.has_cached_tensors = False

    def distrust(self, functions: Collection[Any]) -> None:
        """Count the stores that these bodies could make on a later call, in branches not taken."""
        bodies, self._trusts_bodies = self._bodies, False
        # A module's method is not taken to call the `forward` that calls it.
        callers = (
            x for x, _ in self._captured.functions() if x.__name__ in ("forward", "__call__")
        )
        bodies.never_run |= {*map(id, callers)} - {*map(id, functions)}
        seen = dict(bodies.used.targets)
        changes = bodies.used.stores, bodies.used.mutations
        try:
            bodies.assume_runs(*functions, limit=_MAX_UNSEEN_FUNCTIONS)
        except Exception:  # The caller gives up these cuts, so half a search must blame nothing.
            (bodies.used.stores, bodies.used.mutations), bodies.used.targets = changes, seen
            raise
        # Code that is found by its name alone may be any, so only its stores to `self` count.
        for name, targets in bodies.used.targets.items():
            bodies.used.targets[name] = seen.get(name, set()) | targets - {None, ITEM}

    def at_split_point(self, source: str | None) -> None:
        if not self._at_split_points or all(map(_is_context, self._at_split_points.values())):
            guards = self._outside_changes(of_tensors=False)[0]
            guards += [
                guard for x in self._captured.inputs for guard in changes_in(x, of_tensors=False)
            ]
            self._at_split_points |= {guard.path: guard for guard in guards}
            self._changed_at += [(guard.path, source) for guard in guards]
            self._set_by_the_model += map(_current_value, filter(_is_context, guards))

    def finish(self) -> OutsideState:
        """Fill in `hazards` and `growth`, and return the outside state to guard."""
        captured, bodies = self._captured, self._bodies
        guards, self.grown = self._outside_changes(of_tensors=True)
        for guard in [*(guard for x in captured.inputs for guard in changes_in(x)), *guards]:
            line = captured.line_of(guard) or bodies.line_of(guard)
            self.changed.append((guard, changed(guard.path, line)))
        self.hazards += [reason for _, reason in self.changed[:1]]
        for guard in self.grown[:1]:
            self.growth = changed(guard.path, captured.line_of(guard))
            self.has_cached_tensors = holds_tensors(self.grown)
        for guard, position in captured.iterators:
            if position_of(guard.value) != position:
                self._note_change(guard, drawn_from(guard, captured.line_of(guard)))
        for path, guard in self._at_split_points.items():
            if not _is_context(guard) or self._reaches_a_body(guard.group.holder.source):
                self.hazards.append(reason := shared_with_a_body(guard, captured.line_of(guard)))
                self.shared_at |= {line: reason for each, line in self._changed_at if each == path}
        named = captured.attr_names | captured.used.lines.keys()
        # A body may store the value that is there already, and another on a later call. A line
        # that captured code has too is likely a branch not taken, so it is left to the check below.
        for guard, line in shared_stores(bodies, captured, whole_inputs=not self._trusts_bodies):
            is_constant = guard.value is not None and type(guard.value) in SCALARS
            is_elsewhere = captured.used.stores.get(guard.key) != line
            if not self._trusts_bodies and guard.key not in named:
                self.unread.append(guard)
            elif (is_constant and is_elsewhere) or not self._trusts_bodies:
                self._note_change(guard, shared_with_a_body(guard, line))
        ours = {
            id(group.holder)
            for group in captured.groups
            if group.owner is not None and _is_mutable(group)
        }
        shared = next((group.parent for group in bodies.groups if id(group.holder) in ours), None)
        if shared is None:
            return captured.outside_state(guards)
        cause = f"an op body has changed `{shared.path}` or other state that captured code reads."
        return captured.outside_state(guards, Reason(cause, PASS_TO_THE_OP, bodies.line_of(shared)))

    def _note_change(self, guard: Guard, reason: Reason) -> None:
        self.changed.append((guard, reason))
        self.hazards.append(reason)

    def _reaches_a_body(self, variable: Any) -> bool:
        """Whether an op body may get the model's value, and not only one from elsewhere."""
        if found := self._bodies.lookups.get(variable):
            return not {*map(id, found)}.isdisjoint(map(id, self._set_by_the_model))
        return any(value is variable for value in self._bodies.objects)

    def _outside_changes(self, *, of_tensors: bool) -> tuple[list[Guard], list[Guard]]:
        """Return the changes to outside state, and separately those that only add to a memo."""
        captured = self._captured
        guards = changes_in(captured, of_tensors=of_tensors)
        guards = [guard for guard in guards if not captured.is_in_a_library(guard)]
        return split_off_growth(captured, guards, captured.memos() if guards else [])


def split_off_growth(
    state: GuardSet, guards: list[Guard], memos: Collection[Any]
) -> tuple[list[Guard], list[Guard]]:
    """Return the changes that do more than add to one of the `memos`, and then the rest."""
    ids = {*map(id, memos)}

    def only_adds(guard: Guard) -> bool:
        if (
            id(guard.value) in ids
            and isinstance(guard.value, set)
            and _current_value(guard) is guard.value
        ):
            return guard.value.issuperset(state.members_before(guard.value))
        return guard.value is MISSING and id(guard.group.holder) in ids

    return [guard for guard in guards if not only_adds(guard)], [*filter(only_adds, guards)]


def shared_stores(
    writer: ReadSet,
    reader: ReadSet,
    names: Collection[str] | None = None,
    *,
    whole_inputs: bool = False,
) -> Iterator[tuple[Guard, str]]:
    """Yield each guard that the writer's code could store to and the reader's could read.

    Each comes with the line of the store. With `names`, only the stores to those names count.
    With `whole_inputs`, all of the reader's inputs count as read, as they are all in its key.
    """
    stores, mutations = (
        {name: line for name, line in table.items() if names is None or name in names}
        for table in (writer.used.stores, writer.used.mutations)
    )
    if not (stores or mutations):
        return

    def can_store(group: GuardGroup, name: str) -> bool:
        targets = writer.used.targets[name]
        if ITEM in targets and (group.owner is None or group.holder is group.owner):
            return True
        is_property = isinstance(group.owner, type) and is_code(group.holder.get(name))
        kinds = (group.owner if is_property else type(group.owner)).__mro__
        return None in targets or any(kind.__name__ in targets for kind in kinds)

    read = [
        *reader.guards,
        *(
            guard
            for x in reader.inputs
            for guard in x.guards
            if whole_inputs or guard.key in reader.attr_names
        ),
    ]
    sites = {_site(guard.group, guard.key) for guard in read}
    objects = {id(guard.value) for guard in read} - {id(memo) for memo in reader.memos()}
    for guard in (guard for state in (writer, *writer.inputs) for guard in state.guards):
        if guard.key in stores and _site(guard.group, guard.key) in sites:
            yield from [(guard, stores[guard.key])] if can_store(guard.group, guard.key) else ()
        elif id(guard.value) in objects and isinstance(guard.value, _MUTABLE):
            yield from [(guard, mutations[guard.key])] if guard.key in mutations else ()
    # A store may also create an attribute that has no guard yet.
    present = {guard.key for state in (writer, *writer.inputs) for guard in state.guards}
    on_self = {
        name for name in stores if whole_inputs and not {None, ITEM} & writer.used.targets[name]
    }
    holders = {id(group.holder): group for x in (reader, *reader.inputs) for group in x.groups}
    for group in (group for state in (writer, *writer.inputs) for group in state.groups):
        if (theirs := holders.get(id(group.holder))) and _is_mutable(group):
            for name in stores.keys() & {*(theirs.names or reader.attr_names | on_self)} - present:
                if (group.names is None or name in group.names) and can_store(group, name):
                    yield Guard(group, name, MISSING), stores[name]


@contextmanager
def undoing(states: Collection[GuardSet], caches: Collection[Any]) -> Iterator[None]:
    """On exit, restore the `states` and remove new entries from the `lru_cache`s."""
    entries = [(found := entries_of(cache), {*found}) for cache in caches]
    try:
        yield
    finally:
        with _torch.without_function_modes():
            for state in states:
                state.restore(changes_in(state, of_tensors=False))
        for found, keys in entries:
            for key in found.keys() - keys:
                del found[key]


def reachable_from(
    *functions: Callable[..., Any], values: Collection[Any] = (), running: Collection[Any] = ()
) -> ReadSet:
    """Return what the functions could read if they were given `values`, without running them.

    They are assumed not to call the functions that are `running` already.
    """
    read_set = ReadSet()
    read_set.never_run.update(
        id(each) for function in running for each in functions_behind(function)
    )
    with _torch.without_function_modes():
        for value in values:
            read_set.add_value(value)
        for function in functions:
            read_set.assume_runs(function)
    return read_set


def kernels_of(op: Any) -> list[Any]:
    """Return the Python functions that a custom op can run."""
    return [kernel for table in _torch.kernel_tables(op.name())[:1] for kernel in table.values()]


def _current_value(guard: Guard) -> Any:
    holder = guard.group.holder
    return holder.get(guard.key) if hasattr(holder, "get") else None


def _on_class(guard: Guard) -> Any:
    return _current_value(guard) if isinstance(guard.group.owner, type) else None


def _is_mutable(group: GuardGroup) -> bool:
    is_tensors = isinstance(group.owner, Tensor)
    return isinstance(group.holder, dict | list | deque) and not is_tensors


def _is_context(guard: Guard) -> bool:
    """Whether it guards a context variable, which transformers sets for a whole call."""
    return type(guard.group.holder) is Referent


def _site(group: GuardGroup, key: Any) -> Hashable:
    if type(group.holder) is Attributes:
        return id(group.holder.locations[key][0]), key
    return id(group.owner if type(group.holder) is types.MappingProxyType else group.holder), key
