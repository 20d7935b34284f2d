"""Find the Python state that some code can read, starting from the names in its bytecode.

Code is added before it runs, so each guard holds the value from before any store to it.
"""

import functools
import importlib.util
import io
import itertools
import operator
import os
import pickle
import random
import re
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from graphsplit import _torch
from graphsplit.errors import Reason
from graphsplit.guards.bytecode import CONSTRUCTORS, CodeNames, names_in
from graphsplit.guards.caches import MemoUses, guarded_parts, memo_uses_in
from graphsplit.guards.flatten import (
    CONSTANTS,
    MISSING,
    Hidden,
    IdentityKey,
    holders_of,
    items_of,
    native_base,
    per_class,
)
from graphsplit.guards.guard_set import Guard, GuardGroup, GuardSet
from graphsplit.guards.origins import (
    Origin,
    is_library_name,
    is_standard,
    is_users_module,
    origin_of,
)
from graphsplit.guards.outside_state import (
    DESCRIPTORS,
    LRU_CACHE,
    GuardRoot,
    NamedGuardSet,
    OutsideState,
    is_code,
)

# Python and torch look these up without any code naming them.
_IMPLIED = {"__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__"}
_IMPLIED |= {"__torch_function__", "forward", "training"}
_RUN_UNNAMED = ("forward", "__call__", "__getattr__", "__getitem__", "__enter__", "__exit__")
_METADATA = {"__doc__", "__module__", "__dict__", "__weakref__", "__annotations__", "__class__"}
_LEVEL_QUERIES = {"isEnabledFor", "getEffectiveLevel"}
_MAX_LABEL = 60
ENVIRONMENT: dict[Any, Any] = vars(os.environ)["_data"]


class ReadSet(NamedGuardSet):
    """A guard set of what some code can read. It grows as more code is added."""

    def __init__(
        self, has_run: Callable[[types.CodeType], bool] | None = None, hidden: Hidden | None = None
    ) -> None:
        """`has_run` tells whether code ran without a frame, as code that Dynamo traces does."""
        self.attr_names: set[str] = set(_IMPLIED)
        """The attribute names that any of the code uses. Only these are guarded on objects."""
        self.used = CodeNames()
        """The names in all the user's code so far. Its `globals` are not filled in."""
        self.inputs: list[GuardSet] = []
        """The guard sets of the model and the arguments."""
        self.iterators: list[tuple[Guard, Any]] = []
        """The iterators and random generators that the code names, each with its position."""
        self.caches: list[Any] = []
        """The functions under `functools.lru_cache` that the code names."""
        self.imported: list[types.ModuleType] = []
        """The user's modules that the code imports inside its functions."""
        self.lookups: defaultdict[Any, list[Any]] = defaultdict(list)
        """The values that the code was seen to get from each context variable."""
        self.never_run: set[int] = set()
        """The ids of the functions that `assume_runs` skips."""
        self._has_run = has_run
        self._memo_uses = MemoUses(set(), set())
        self._input_modules: set[int] = set()
        self._roots_by_id: dict[Hashable, tuple[Any, str, GuardGroup]] = {}
        # Work that waits until code uses a name, or until a code object runs.
        self._on_named: defaultdict[Any, list[Callable[[], Any]]] = defaultdict(list)
        self._on_run: defaultdict[int, list[Callable[[], Any]]] = defaultdict(list)
        self._discovered: dict[int, Any] = {}
        self._codes: dict[int, types.CodeType] = {}
        self._functions: defaultdict[int, list[Any]] = defaultdict(list)
        self._assumed: set[str] = set()
        self._to_assume: list[Any] = []
        self._on_assumed: defaultdict[str, list[Any]] = defaultdict(list)
        super().__init__(
            self.attr_names, is_reflective=False, known=self._input_modules, memos={}, hidden=hidden
        )
        self.discover(Tensor)

    def __contains__(self, object_id: object) -> bool:
        """Whether the code can reach the object with this id by its names."""
        return object_id in self._seen or object_id in self._discovered

    def add_inputs(self, inputs: GuardSet) -> None:
        """Add state that is guarded already, and follow its classes and deferred references."""
        self.inputs.append(inputs)
        self._input_modules.update(id(x) for x in inputs.objects if issubclass(type(x), nn.Module))
        deferred = {id(guard.value) for guard in inputs.deferred}
        for value in inputs.objects:
            if type(value) is types.FunctionType and id(value) not in deferred:
                # It is an argument, so its closure is in the key already.
                self._discovered[id(value)] = value
                self._functions[id(value.__code__)] += []
            self.discover(value if is_code(value) else type(value))
        for guard in inputs.guards:
            if _is_iterator(type(guard.value)):
                self._when_named(guard, _weak_partial(self._add_iterator, guard))
        for guard in inputs.deferred:
            if type(guard.value) is not types.FunctionType:
                add = _weak_partial(self.add_value, guard.value, guard.path)
                self._when_named(guard, _weak_partial(self._when_run, guard.value, add))

    def add_value(self, value: Any, label: str = "") -> None:
        if type(value) in CONSTANTS or issubclass(type(value), Tensor | float):
            return
        self.discover(value) if is_code(value) else self._root(value, label, None)

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Add code that is about to run, with its globals."""
        if id(code) in self._codes:
            return
        names, origin = names_in(code), origin_of(code.co_filename)
        codes = [code, *names.codes]
        self._codes.update({id(each): each for each in codes})
        if origin is Origin.USER:
            self._note_uses(names, memo_uses_in(code))
        if origin in (Origin.USER, Origin.TORCH_NN):
            # Dynamo's rewritten code has globals of its own.
            named = {name for name in names.globals if not name.startswith("__")}
            self._add_namespace(namespace, "", named)
            imported = _imported(names, namespace)
            self.imported += [x for x in imported if x is not None and is_users_module(x)]
            for value in [*map(namespace.get, named), *imported]:
                self._follow_modules(value, names)
        self.add_names([code.co_name, *names.attributes])
        for action in self._on_run.pop(id(code), ()):
            action()
        for function in [f for each in codes for f in self._functions.get(id(each), ())]:
            self._add_closure(function)

    def knows_closure_of(self, code: types.CodeType) -> bool:
        return id(code) in self._functions

    def functions_of(self, code: types.CodeType) -> list[Any]:
        """Return the known functions that have this code, and not their copies from a patch."""
        found = self._functions.get(id(code), ())
        return [*dict.fromkeys(vars(each).get("__copy_of__", each) for each in found)]

    def users_code(self) -> list[types.CodeType]:
        return [code for code in self._codes.values() if origin_of(code.co_filename) is Origin.USER]

    def has_code(self, code: types.CodeType) -> bool:
        return id(code) in self._codes

    def add_names(self, names: Iterable[str]) -> None:
        new = [
            name
            for name in dict.fromkeys(names)
            if name not in self.attr_names and name not in _METADATA
        ]
        self.attr_names.update(new)
        for name in new:
            for action in self._on_named.pop(name, ()):
                action()

    def add_variable(self, name: Any) -> None:
        """Add an environment variable."""
        with suppress(TypeError):
            self._add_namespace(ENVIRONMENT, "os.environ", {os.environ.encodekey(name)})

    def add_kernels(self, op: Any) -> None:
        """Guard a custom op's kernels, since a recording holds the body that it ran."""
        for table in _torch.kernel_tables(op):
            self._root(table, "its kernels", None)

    def assume_runs(self, *functions: Any, limit: int | None = None) -> None:
        """Add functions that will not be seen to run, and all that they may call by name.

        With a `limit`, only that many of the functions that they call are added, nearest first.
        """
        # The outermost call works through them, as a chain of calls may be deeper than the stack.
        is_outermost = not self._to_assume
        self._to_assume += functions
        if is_outermost:
            try:
                for each in itertools.islice(self._to_assume, limit and len(functions) + limit):
                    self._assume(each)
            finally:
                self._to_assume.clear()

    def _assume(self, function: Any) -> None:
        if type(function) is not types.FunctionType:
            self.add_value(function)
        self.add_names(_RUN_UNNAMED)
        self._assume_names(_RUN_UNNAMED)
        for each in functions_behind(function):
            self.discover(each)
            origin = origin_of(each.__code__.co_filename)
            if origin in (Origin.USER, Origin.TORCH_NN) and id(each) not in self.never_run:
                names = names_in(each.__code__)
                self.add_code(each.__code__, each.__globals__)
                self._assume_names([*names.globals, *names.attributes])
                self._assume_constructors(map(each.__globals__.get, names.globals))

    def discover(self, value: Any, guard: Guard | None = None) -> None:
        """Register a class, a Python module or a function. Other values are ignored."""
        kind = type(value)
        if kind is types.FunctionType or kind is LRU_CACHE or issubclass(kind, DESCRIPTORS):
            self._discover_functions(value, guard)
        elif id(value) in self._discovered:
            return
        elif issubclass(kind, type):
            self._discovered[id(value)] = value
            for base in value.__mro__:
                if native_base(base) is not base:
                    self._discover_class(base)
        elif kind is types.ModuleType and is_users_module(value):
            self._discovered[id(value)] = value
            self._root(vars(value), str(vars(value).get("__name__")), self.attr_names)

    def memos(self) -> list[Any]:
        """Return the dicts and sets that the code fills itself, and uses only for lookups."""
        return [guard.value for guard in self.guards if self._is_memo(guard)]

    def _is_memo(self, guard: Guard) -> bool:
        is_filled = guard.key in self._memo_uses.inserts and guard.key not in self._memo_uses.others
        return is_filled and issubclass(type(guard.value), dict | set)

    def outside_state(
        self, changed: Collection[Guard], if_changed: Reason | None = None
    ) -> OutsideState:
        """Return the state to guard on later calls.

        What has `changed` is left out, so that later calls which change it get the same key.
        """
        left_out = {(id(guard.group), guard.key) for guard in changed}
        code, data = [], []
        for owner, label, group in self._roots_by_id.values():
            keys = {*group.holder} if group.names is None else {*group.names}
            keys -= {key for number, key in left_out if number == id(group)}
            values = {key: group.holder[key] for key in keys if key in group.holder}
            others = frozenset(key for key, value in values.items() if not _is_fixed(value))
            if group.names is None and "" in group.before:
                data += [GuardRoot(IdentityKey(owner), label, None)] * bool(keys)
                continue
            is_function = type(owner) is types.FunctionType
            lasting = IdentityKey(vars(owner).get("__copy_of__", owner) if is_function else owner)
            data += [GuardRoot(lasting, label, others)] * bool(others)
            code += [GuardRoot(lasting, label, frozenset(keys - others))] * bool(keys - others)
        known = [x for x in self.objects if id(x) in self._input_modules]
        attributes = {guard.key for guard in changed if guard.group.names is self.attr_names}
        for guard in changed:
            if guard.key not in attributes or self.is_reflective:
                known += [x for x in (guard.group.owner, guard.value) if holders_of(x)]
        memos = [(IdentityKey(memo), frozenset(memo)) for memo in self.memos()]
        for cache in (x for x in self.caches if not is_library_name(str(x.__module__))):
            label = f"{getattr(cache, '__name__', '')}()"
            data += [
                GuardRoot(IdentityKey(part), label, keys) for part, keys in guarded_parts(cache)
            ]
        compared = (guard.value for guard in self.guards if guard.key in self.used.compared)
        namespaces = [vars(x) for x in compared if type(x) is types.SimpleNamespace]
        return OutsideState(
            (*code,),
            (*data,),
            frozenset(self.attr_names.union(*namespaces) - attributes),
            self.is_reflective,
            (*map(IdentityKey, known),),
            (*memos,),
            if_changed,
            self._hidden,
        )

    def functions(self) -> list[tuple[Any, bool]]:
        """Return the functions that have run, each with whether it is a method."""
        in_classes = {
            id(guard.value) for guard in self.guards if isinstance(guard.group.owner, type)
        }
        owners = (owner for owner, _, _ in self._roots_by_id.values())
        return [(x, id(x) in in_classes) for x in owners if type(x) is types.FunctionType]

    def is_in_a_library(self, guard: Guard) -> bool:
        """Whether the guard is in a module like `torch.ops`, which fills itself in on use."""
        group = [*guard.chain][-2].group
        name = group.holder.get("__name__") if type(group.holder) is dict else None
        return isinstance(name, str) and is_library_name(name)

    def line_of(self, guard: Guard) -> str | None:
        """Return the line that is likeliest to change or use the guarded value."""
        used, names = self.used, guard.names
        tables = used.stores, used.mutations, used.lines, used.variables
        return next(filter(None, (table.get(x) for x in names for table in tables)), None)

    def _note_uses(self, names: CodeNames, memo_uses: MemoUses) -> None:
        used = self.used
        used.lines.update(names.lines)  # The innermost code comes last.
        used.stores, used.mutations = names.stores | used.stores, names.mutations | used.mutations
        used.variables = names.variables | used.variables
        used.attached = names.attached | used.attached
        for name, targets in names.targets.items():
            used.targets[name] = used.targets.get(name, set()) | targets
        used.compared |= names.compared
        self._memo_uses.inserts.update(memo_uses.inserts)
        self._memo_uses.others.update(memo_uses.others)
        if not _LEVEL_QUERIES.isdisjoint(names.attributes):
            self.add_names(["level", "parent"])
        if names.is_reflective and not self.is_reflective:
            self.is_reflective = True
            roots = {id(group) for _, _, group in self._roots_by_id.values()}
            for group in [
                group
                for group in self.groups
                if group.names is self.attr_names and id(group) not in roots
            ]:
                counted = dict(items_of(group.owner, group.holder))
                self._add_late(group, [key for key in counted if key not in self.attr_names])

    def _discover_class(self, kind: type) -> None:
        methods = {name: x for name, x in vars(kind).items() if type(x) is types.FunctionType}
        if _is_patchable(kind):
            self._root(kind, kind.__name__, self.attr_names)
        for name, code in ((name, method.__code__) for name, method in methods.items()):
            origin = origin_of(code.co_filename)
            if origin is Origin.USER and name.startswith("__") and name != code.co_name:
                self.add_names([name])  # An operator calls it, and its frame has another name.
            elif origin is Origin.INTERNAL and is_standard(code.co_filename):
                # The tracer skips this code, which reads the object, as `Event.is_set` does.
                action = _weak_partial(self.add_names, code.co_names)
                action() if name in self.attr_names else self._on_named[name].append(action)

    def _add_attributes(self, function: Any, guard: Guard | None) -> None:
        """Guard a function's attributes. One that is not a method may get its first one later."""
        attributes = vars(function)
        if "dispatch" in attributes and "registry" in attributes:  # It is a `singledispatch`.
            self._root(attributes["registry"], function.__name__, None)
        elif origin_of(function.__code__.co_filename) is Origin.USER:
            is_named = guard is not None and not isinstance(guard.group.owner, type)
            if is_named or any(not name.startswith("__") for name in attributes):
                self._root(attributes, function.__name__, self.attr_names)

    def _follow_modules(self, value: Any, names: CodeNames) -> None:
        """Guard a Python module. In a library's or a lazy one, only this code's own names count."""
        kind = type(value)
        is_users = kind is types.ModuleType and is_users_module(value)
        if names.is_reflective and (is_users or issubclass(kind, type)):
            self.add_names(name for name in [*vars(value)] if not name.startswith("__"))
        if is_users:
            self.discover(value)
        modules, seen = [value], set()
        while modules:
            module = modules.pop()
            if issubclass(type(module), types.ModuleType) and id(module) not in seen:
                seen.add(id(module))
                namespace = vars(module)
                if type(module) is not types.ModuleType or not is_users_module(module):
                    self._add_namespace(namespace, str(namespace["__name__"]), names.attributes)
                modules += [namespace[name] for name in names.attributes & namespace.keys()]

    def _add_namespace(self, namespace: dict[Any, Any], label: str, names: set[Any]) -> None:
        group = self._root(namespace, label, set())
        assert isinstance(group.names, set)
        new = sorted(names - group.names)
        group.names.update(new)
        self._add_late(group, new)

    def _add_late(self, group: GuardGroup, keys: Iterable[Any]) -> None:
        """Guard more keys at their present values, which unseen code may have set meanwhile."""
        for key in keys:
            if key in group.holder:
                group.before[key] = group.holder[key]
                self._add_named(group, [key])

    def _root(self, owner: Any, label: str, names: Collection[Any] | None) -> GuardGroup:
        key = id(owner), names is self.attr_names
        if key not in self._roots_by_id:
            group = self.new_root(owner, label[:_MAX_LABEL], names)
            self._roots_by_id[key] = owner, label[:_MAX_LABEL], group
            self._add_named(group, self._guarded_keys(group))
        return self._roots_by_id[key][2]

    def _guarded_keys(self, group: GuardGroup) -> list[Any]:
        if group.names is self.attr_names:
            for key in group.before.keys() - self.attr_names:
                self._on_named[key].append(_weak_partial(self._add_late, group, [key]))
        return super()._guarded_keys(group)

    def _when_named(self, guard: Guard, action: Callable[[], Any]) -> None:
        """Run `action` once some code names the attribute that leads to the guarded value."""
        name = next(each.key for each in guard.chain if each.group.holder is not each.group.owner)
        is_argument = name == [*guard.chain][-1].key
        if name in self.attr_names or type(name) is not str or is_argument:
            action()
        else:
            self._on_named[name].append(action)

    def _when_run(self, value: Any, action: Callable[[], Any]) -> None:
        """Run `action` now, or for a user's bound method once that method runs.

        So the object of a method that captured code only passes to an op body is not guarded.
        """
        codes = (f.__code__ for f in functions_behind(value) if type(value) is types.MethodType)
        code = next((x for x in codes if origin_of(x.co_filename) is Origin.USER), None)
        if code is None or self.has_code(code):
            action()
        else:
            self._on_run[id(code)].append(action)

    def _visit(self, value: Any, in_object: bool, guard: Any) -> None:
        self.add_names(names_held_by(value, guard) if guard else ())
        super()._visit(value, in_object, guard)

    def _visit_object(self, value: Any, in_object: bool, guard: Any) -> None:
        # The members of a memo's set are only tested for.
        if not (type(guard.group.owner) is set and self._is_memo(guard.group.parent)):
            self.discover(value if is_code(value) else type(value), guard)
        if _is_iterator(type(value)):
            self._add_iterator(guard)
        super()._visit_object(value, in_object, guard)

    def _add_iterator(self, guard: Guard) -> None:
        self.iterators.append((guard, position_of(guard.value)))

    def _discover_functions(self, value: Any, guard: Guard | None) -> None:
        if type(value) is LRU_CACHE and id(value) not in self._discovered:
            self._discovered[id(value)] = value
            self.caches.append(value)
        if type(value) is types.FunctionType and id(value) not in self._discovered:
            self._add_attributes(value, guard)
        for function in functions_behind(value):
            code = function.__code__
            if origin_of(code.co_filename) not in (Origin.USER, Origin.TORCH_NN):
                continue
            if id(function) not in self._discovered:
                self._discovered[id(function)] = function
                self._functions[id(code)].append(function)
                if id(code) in self._codes:
                    self._add_closure(function)
                elif self._has_run and self._has_run(code):
                    self.add_code(code, function.__globals__)
            for name in guard.names[:1] if guard and id(code) not in self._codes else ():
                if name in self._assumed:
                    self.assume_runs(function)
                else:
                    self._on_assumed[name].append(function)

    def _add_closure(self, function: Any) -> None:
        """Guard the closure and the defaults of a function whose code runs."""
        if origin_of(function.__code__.co_filename) is Origin.TORCH_NN and not function.__closure__:
            return
        group = self._root(function, "", None)
        for value in group.before.values():
            self._follow_modules(value, names_in(function.__code__))

    def _assume_constructors(self, values: Iterable[Any]) -> None:
        kinds = (x for x in values if issubclass(type(x), type) and not issubclass(x, nn.Module))
        for table in (vars(base) for kind in kinds for base in kind.__mro__):
            for function in (f for name in CONSTRUCTORS for f in functions_behind(table.get(name))):
                code = function.__code__
                if origin_of(code.co_filename) is Origin.USER and not self.has_code(code):
                    self.assume_runs(function)

    def _assume_names(self, names: Iterable[str]) -> None:
        new = [name for name in names if name not in self._assumed]
        self._assumed.update(new)
        for function in [f for name in new for f in self._on_assumed.pop(name, ())]:
            self.assume_runs(function)


def _weak_partial(method: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """Bind a method weakly. A cycle would keep the call's tensors until a garbage collection."""
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]
    return lambda: function(owner(), *args)


def position_of(iterator: Any) -> Any:
    """Return a value that changes when `iterator` advances, or always if that cannot be seen."""
    if isinstance(iterator, itertools.count):
        return repr(iterator)
    if hasattr(iterator, "__length_hint__"):
        return operator.length_hint(iterator)
    if hasattr(iterator, "__next__"):
        return object()
    with suppress(NotImplementedError):  # `SystemRandom` has no state. The tracer sees it.
        return pickle.dumps(iterator)
    return None


def names_held_by(value: Any, guard: Guard | None = None) -> list[str]:
    """Return the names of the attributes that native code reads on behalf of the value."""
    if type(value) is operator.attrgetter or type(value) is operator.methodcaller:
        return re.findall(r"\w+", repr(value))
    return [*value] if guard and guard.key == "__match_args__" and type(value) is tuple else []


@per_class
def _is_iterator(kind: Any) -> bool:
    if issubclass(kind, random.Random) or str(kind.__module__).startswith("numpy.random"):
        return kind.__name__ in ("Generator", "RandomState") or issubclass(kind, random.Random)
    has_next = hasattr(native_base(kind), "__next__") and kind not in weakref.ProxyTypes
    return has_next and not issubclass(kind, io.IOBase)


def _is_patchable(kind: type) -> bool:
    if kind is RemovableHandle:  # It only counts the hooks that were ever registered.
        return False
    module = str(kind.__module__)  # It is "types" for a class from `make_dataclass`.
    return not is_library_name(module) or module.startswith(("torch", "types"))


def _is_fixed(value: Any) -> bool:
    is_descriptor = type(value) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    return is_code(value) or is_descriptor or (callable(value) and holders_of(value) is None)


def _imported(names: CodeNames, namespace: dict[str, Any]) -> list[Any]:
    is_own_named = "__name__" in names.globals and "modules" in names.attributes
    found = [sys.modules.get(namespace.get("__name__", ""))] * is_own_named
    for name in names.imports:
        with suppress(ImportError):
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
            found.append(sys.modules.get(name))
    return found


def functions_behind(value: Any) -> Iterator[Any]:
    """Yield the Python functions that calling `value` leads to, through library decorators."""
    pending, seen = [value], set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if kind is types.FunctionType:
            yield value
            if origin_of(value.__code__.co_filename) is not Origin.USER:
                for cell in value.__closure__ or ():
                    with suppress(ValueError):
                        pending.append(cell.cell_contents)
        elif issubclass(kind, (*DESCRIPTORS, LRU_CACHE, functools.partial, types.MethodType)):
            names = "fget", "func", "__func__", "__wrapped__"
            pending += [getattr(value, name, MISSING) for name in names]
