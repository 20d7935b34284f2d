"""Guard what Dynamo assumes of Python's state when it traces a frame.

Dynamo takes classes, global module hooks and the environment to be constant. It also reads state
before the graph runs and stores to it afterwards, though op bodies run in between.
"""

import argparse
import os
import random
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from graphsplit import _torch
from graphsplit._torch.frames import Frame
from graphsplit.compiled.leaf_state import CONTAINERS
from graphsplit.declarations.context import metadata_fields
from graphsplit.errors import Reason
from graphsplit.guards.caches import entries_of, mutable_results_of
from graphsplit.guards.flatten import SCALARS, FlatInputs, IdentityKey, parts_of_function
from graphsplit.guards.guard_set import Guard, GuardChecker, GuardSet
from graphsplit.guards.mutations import (
    PASS_TO_THE_OP,
    drawn_from,
    kernels_of,
    reachable_from,
    shared_stores,
    shared_with_a_body,
)
from graphsplit.guards.origins import is_library_name
from graphsplit.guards.outside_state import GuardRoot, OutsideState
from graphsplit.guards.read_set import ENVIRONMENT, ReadSet
from graphsplit.utils.nodes import calls
from graphsplit.utils.source import name_and_line
from graphsplit.utils.targets import is_custom_op, sole_overload

_CHANGED = "a class, a global module, a hook for every module or the environment has changed"
_CHANGED_RESULT = (
    "a result that `lru_cache` holds has been changed, and Dynamo would make a new one."
)
_KEEP_IN_A_GLOBAL = "keep that object in a global, and have the function return it."
_READ_UNGUARDED = (argparse.Namespace, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)


class OpBodies(NamedTuple):
    """The Python code that a graph calls when it runs."""

    called: Collection[Any] = ()
    """The functions, and the modules that they are given."""
    running: Collection[Any] = ()
    """The `forward` of each module that hands itself to a body, which will not call it again."""
    ordered: Collection[int] = ()
    """The ids of the objects whose use by bodies and traced code is known to be in order."""


def bodies_in(graph: fx.Graph) -> OpBodies:
    called = bodies_of(filter(None, (sole_overload(node.target) for node in calls(graph))))
    running: set[Any] = set()
    others: set[Any] = set()
    ordered: set[int] = set()
    # A custom op's place in the trace is not known, so what it can reach is never in order.
    of_ops = reachable_from(*called, values=metadata_fields().values()).guards if called else []
    for opaque in filter(None, (node.meta.get("leaf_call") for node in calls(graph))):
        modules = [module() for module in opaque.modules]
        called += [opaque.target.function, *modules]
        ordered |= opaque.ordered
        for module in (inner for outer in modules for inner in outer.modules()):
            (running if id(module) in opaque.callers else others).add(type(module).forward)
    return OpBodies(called, running - others, ordered - {id(guard.value) for guard in of_ops})


def bodies_of(ops: Iterable[_torch.OpOverload]) -> list[Any]:
    return [kernel for op in dict.fromkeys(ops) if is_custom_op(op) for kernel in kernels_of(op)]


class Assumptions:
    """The unguarded assumptions behind the bytecode that Dynamo has just made for a frame."""

    def __init__(self, frame: Frame) -> None:
        assert frame.bytecode is not None
        self._frame = frame
        constants = (x for x in frame.bytecode.co_consts if type(x) is str)
        self._stored = {*frame.bytecode.co_names, *constants}
        """The names in the new bytecode, which are the only ones that it can store to."""
        self._traced = traced = ReadSet(frame.has_traced)
        traced.add_names(frame.traced_names)
        traced.add_code(frame.code, frame.globals)
        for name, value in frame.locals.items():
            traced.add_value(value, "self" if value is frame.subject else name)
        self._modules = [
            guard for guard in traced.guards if issubclass(type(guard.value), nn.Module)
        ]
        self._globals = [guard for guard in self._modules if self._is_global(guard)]
        """The guards on global modules. Dynamo misses a change in `self is CURRENT` for a child."""
        self.aliases = sorted(
            (guard.path, other.path)
            for guard in self._globals
            for other in self._modules
            if other.value is guard.value and other is not guard
        )
        """The pairs of paths to one module. A stored trace holds only where they are the same."""
        wrapped = [(x, getattr(x.__wrapped__, "__code__", None)) for x in traced.caches]
        self._caches = [_TracedCache(x) for x, code in wrapped if code and frame.has_traced(code)]

    def fallback_reason(self, bodies: OpBodies) -> Reason | None:
        """Return why the new code would be wrong, or None. Its graph calls the `bodies`."""
        traced = self._traced
        for guard, _ in traced.iterators if self._frame.draws_python_randoms else ():
            if isinstance(guard.value, random.Random):
                return drawn_from(guard, traced.line_of(guard))
        for cache in self._caches:
            if not cache.is_as_traced():
                return Reason(_CHANGED_RESULT, _KEEP_IN_A_GLOBAL, name_and_line(cache.function)[1])
        if not bodies.called:
            return None
        values = metadata_fields().values()
        read = reachable_from(*bodies.called, values=values, running=bodies.running)
        shared = (*shared_stores(traced, read, self._stored), *shared_stores(read, traced))
        # The trace's reads are followed through attributes only, not through a global or a cell.
        named = (x.value for x in traced.guards if x.group.parent is None)
        ordered = {*bodies.ordered} - {
            id(value) for value in named if isinstance(value, CONTAINERS)
        }
        for guard, line in shared:
            is_container = isinstance(guard.value, CONTAINERS)
            if id(guard.value if is_container else guard.group.owner) not in ordered:
                return shared_with_a_body(guard, line)
        return _lost_at_a_split_point(traced, read)

    def add_guards(self, result: Any) -> None:
        """Add guards for the assumptions to Dynamo's `result`."""
        known = [IdentityKey(guard.value) for guard in self._modules if self._globals]
        names = frozenset({*self._traced.attr_names, "data"} - self._stored_attributes())
        state = OutsideState((*self._roots(),), names=names, known=(*known,))
        key, caches = state.key(), self._caches
        self._frame.add_guard(result, lambda _: state.key() == key, _CHANGED)
        for cache in caches:
            self._frame.add_guard(result, cache.is_as_traced, _CHANGED_RESULT)

    def _stored_attributes(self) -> set[str]:
        return self._stored & self._traced.used.stores.keys()

    def _roots(self) -> Iterator[GuardRoot]:
        traced = self._traced
        outside = traced.outside_state(())
        yield from (root for root in outside.code if isinstance(root.owner.get(), type))
        for owner, label, names in outside.data:
            # Dynamo guards a class's other attributes, unless its code makes an instance.
            made_by = (
                getattr(vars(owner.get()).get("__init__"), "__code__", None)
                if isinstance(owner.get(), type)
                else None
            )
            if made_by and self._frame.has_traced(made_by):
                keys = {name for name in names or () if _is_constant(vars(owner.get())[name])}
                yield GuardRoot(owner, label, frozenset(keys - self._stored_attributes()))
        for value in traced.objects:
            if isinstance(value, _READ_UNGUARDED):
                yield GuardRoot(IdentityKey(value), "", None)
        yield from (
            GuardRoot(IdentityKey(table), "hooks", None) for table in _torch.global_hook_tables()
        )
        for function, is_method in traced.functions():
            # Dynamo guards the cells of other functions, and can make their numbers symbolic.
            parts = parts_of_function(function).items()
            keys = {name for name, x in parts if is_method and _is_constant(x)} - self._stored
            keys |= {"__defaults__"} if _is_constant(function.__defaults__) else set()
            yield from [GuardRoot(IdentityKey(function), "", frozenset(keys))] if keys else ()
        for namespace in map(vars, traced.imported):
            keys = {
                name
                for name in traced.attr_names & namespace.keys()
                if _is_constant(namespace[name])
            }
            yield GuardRoot(IdentityKey(namespace), "", frozenset(keys - self._stored))
        yield from (
            GuardRoot(IdentityKey(x.group.holder), "", frozenset([x.key])) for x in self._globals
        )
        if not traced.used.lines.keys().isdisjoint(["environ", "getenv"]):
            yield GuardRoot(IdentityKey(ENVIRONMENT), "os.environ", _variables_named(traced))

    def _is_global(self, guard: Guard) -> bool:
        *inner, top, _ = guard.chain
        is_outside = not any(isinstance(each.group.owner, nn.Module) for each in inner)
        is_named = top.group.names is not None and type(guard.group.holder) is dict
        return is_outside and is_named and guard.key not in self._stored


class _TracedCache:
    """An `lru_cache` that Dynamo has bypassed, tracing the function under it."""

    def __init__(self, cache: Any) -> None:
        self.function, self._cache = cache.__wrapped__, cache
        self._entries = entries_of(cache)
        self._keys: set[Any] = set()
        self._checker: GuardChecker | None = None

    def is_as_traced(self, _: Any = None) -> bool:
        """Whether each cached result still equals what the function would return."""
        is_known = self._entries.keys() == self._keys
        if is_known and (self._checker is None or self._checker.check() is not None):
            return True
        found = [*mutable_results_of(self._cache)]
        for args, kwargs, result in found:
            if FlatInputs(result).key != FlatInputs(self.function(*args, **kwargs)).key:
                return False
        self._keys = {*self._entries}
        self._checker = (
            GuardChecker(GuardSet({"": [result for *_, result in found]})) if found else None
        )
        return True


def _lost_at_a_split_point(traced: ReadSet, bodies: ReadSet) -> Reason | None:
    """Return a reason if a tensor's attribute or subclass would be lost in Dynamo's graph."""
    of_objects = {guard.key for guard in (*traced.guards, *bodies.guards)}
    for writer, reader in ((traced.used, bodies.used), (bodies.used, traced.used)):
        for name, line in writer.attached.items():
            is_read = name in reader.lines and reader.attached.get(name) != line
            if is_read and name not in of_objects and not hasattr(Tensor, name):
                cause = f"`{name}` is set on a value on one side of a split point, and read on "
                return Reason(f"{cause}the other.", PASS_TO_THE_OP, line)
    if cast := traced.used.lines.get("as_subclass"):
        for kind in (guard.value for guard in bodies.guards if issubclass(type(guard.value), type)):
            if issubclass(kind, Tensor) and not is_library_name(kind.__module__):
                cause = f"an op body would get a plain tensor in place of a {kind.__name__}."
                return Reason(cause, "tell the op of it with another argument.", cast)
    return None


def _variables_named(traced: ReadSet) -> frozenset[Any]:
    """Return the environment variables that the code may name.

    A name may be joined from a constant and a string attribute, in either order.
    """
    constants = {name for name in traced.used.lines if name.isascii()}
    values = {
        guard.value for guard in traced.guards if type(guard.value) is str and guard.value.isascii()
    }
    parts = [name for name in constants if name.isupper()]
    joined = (name for a in parts for b in values for name in (a + b, b + a))
    return frozenset(map(os.environ.encodekey, (*constants, *values, *joined)))


def _is_constant(value: Any) -> bool:
    items = value if type(value) is tuple else [value]
    return value is not None and all(type(item) in SCALARS for item in items)
