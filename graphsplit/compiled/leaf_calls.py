"""Keep Dynamo from inlining a function, method or `forward`, so that its call is one node.

Only graphsplit compilations that split at the function are affected. The function object itself
is never changed.
"""

import functools
import operator
import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from graphsplit import _torch
from graphsplit.compiled.leaf_outputs import LeafInference
from graphsplit.compiled.leaf_state import BodyState, SharedObjects
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError, Reason
from graphsplit.events import warn
from graphsplit.utils.nesting import ArgumentTemplate, Slot, leaves, map_leaves, outline
from graphsplit.utils.source import source_of_stack
from graphsplit.utils.targets import Target

WeakModules = tuple[weakref.ref[torch.nn.Module], ...]


_PASS_WHAT_EXISTS = (
    'in "split_ops", name code that returns only tensors, and takes no object that the model makes '
    "or changes before it. If it cannot run on fake tensors, give `graphsplit.split_at` a `fake` "
    "that can. Or leave it out, and graphsplit places the cuts."
)
_NAME_THE_READER = (
    'in "split_ops", name a module class or method that holds that read too. Or leave it out, and '
    "graphsplit places the cuts."
)


@dataclass(frozen=True)
class LeafCall:
    """What is known of one call, kept in its node's meta under "leaf_call"."""

    target: Target
    """The split point, with the function that this call runs."""
    arguments: ArgumentTemplate
    """Its slots stand for the node's arguments, and then for the `modules`."""
    written_storages: frozenset[int]
    modules: WeakModules
    callers: frozenset[int]
    """The ids of the modules whose `forward` makes the call, as in `attend(self, query)`."""
    ordered: frozenset[int]
    """The ids of the objects that it shares with the trace, which uses them in the right order."""
    changes_state: bool
    kept_arguments: frozenset[int]
    kept_results: frozenset[int]
    varying: frozenset[sympy.Symbol]
    """These three are those of `LeafOutputs`."""


@dataclass
class FrameLeaves:
    """What the traces of one frame have found. Each new trace of it starts from that."""

    inlined: set[Target] = field(default_factory=set)
    varying: dict[Target, str | None] = field(default_factory=dict)
    """The split points with a result whose size varies, each with the line of a call."""

    def inline(self, target: Target, cause: str, fix: str, source: str | None) -> None:
        self.inlined.add(target)
        _decline(target, f"{cause}. It is traced like the code around it instead.", fix, source)

    def needs_another_trace(self, failures: Iterable[str]) -> bool:
        """Whether Dynamo has stumbled over such a size. Those split points are inlined from now."""
        blamed = self.varying.keys() - self.inlined
        if not (blamed and any(re.search(r"\bu\d+\b", text) for text in failures)):
            return False
        for target in blamed:
            cause = "a size of its result varies, and the model's Python depends on that size"
            self.inline(target, cause, _NAME_THE_READER, self.varying[target])
        return True


_backends: list[Callable[..., Any]] = []
_frames = WeakIdKeyDictionary()


def register_backend(backend: Callable[..., Any]) -> None:
    """Keep split points whole in the graphs that are traced for `backend`."""
    if not _backends:
        _torch.follow_reads()
        _torch.intercept_calls(_choose_tracer)
    if not is_our_backend(backend):
        _backends.append(backend)


def is_our_backend(backend: Any) -> bool:
    return any(backend is ours for ours in _backends)


def start_frame(code: CodeType) -> FrameLeaves:
    """Return the record for a new compilation of this code."""
    leaves = _frames[code] = FrameLeaves()
    return leaves


def _choose_tracer(function: Any, backend: Any, options: Any) -> _torch.Tracer | None:
    """Return the tracer for a call of `function`, or None to let Dynamo inline it."""
    if not is_our_backend(backend):
        return None
    try:
        points = registry.split_points(Options.parse(options)).values()
    except GraphsplitError:
        return None  # The backend reports it.
    targets = [
        replace(target, function=function)
        for target in points
        if any(each is function for each in target.functions) and target.is_plain_function
    ]
    return functools.partial(_trace, targets) if targets else None


def _trace(targets: list[Target], call: _torch.TracedCall) -> Any:
    """Add the call to Dynamo's graph as one node. If that is impossible, inline it or break."""
    frame = _frames.setdefault(call.code, FrameLeaves())
    target = next((each for each in targets if each.covers(call.receiver)), None)
    if call.can_inline and (target is None or target in frame.inlined):
        return None
    target, source = target or targets[0], source_of_stack(call.stack)
    try:
        if target in frame.inlined:
            raise ValueError("the model reads what it changes")
        return call.per_trace(functools.partial(_TraceLeaves, frame, call.fake_mode)).add(
            target, call
        )
    except ValueError as error:
        cause = str(error)
    # After a graph break in a loop over layers, Dynamo would give up on the whole frame.
    if call.can_inline and _is_method(target, call.receiver):
        frame.inline(target, cause, _PASS_WHAT_EXISTS, source)
        _torch.restart_trace()
    _decline(target, f"{cause}. It runs as a graph break instead.", _PASS_WHAT_EXISTS, source)
    call.break_graph(f"{target.name} cannot be one step of a graph: {cause}.")


def _is_method(target: Target, receiver: type | None) -> bool:
    members = (
        member for kind in getattr(receiver, "__mro__", ()) for member in vars(kind).values()
    )
    return any(member is target.function for member in members)


def _decline(target: Target, cause: str, fix: str, source: str | None) -> None:
    if target not in registry.declined:
        registry.declined.add(target)
        reason = Reason(f"{target.name} cannot be one step of a graph: {cause}", fix, source)
        warn(reason.message("not splitting at"))


class _TraceLeaves:
    """The calls of split points in one trace, and the state that they share."""

    def __init__(self, frame: FrameLeaves, mode: _torch.FakeTensorMode, output: Any) -> None:
        self._frame, self._inference = frame, LeafInference(mode)
        self._reads = _torch.TraceReads(output, self._check_order)
        self._shared = SharedObjects(self._reads)
        self._with_objects: dict[Target, str | None] = {}

    def add(self, target: Target, call: _torch.TracedCall) -> Any:
        """Emit the call's node. Raise ValueError if it cannot be one."""
        args, kwargs = call.arguments()
        objects, source = [*call.modules, *call.objects], source_of_stack(call.stack)
        self._shared.check_stores(state := BodyState(target.function, objects))
        # The next node after the inference must be the call's, which defines its new sizes.
        inputs = {id(each): call.input_for(each) for each in call.objects}
        function = registry.fakes.get(target, target.function)
        fake_args, fake_kwargs = map_leaves(_fake_value, (args, kwargs))
        outputs = self._inference.infer(function, fake_args, fake_kwargs, objects)
        self._shared.note_call(state, outputs.changes)
        if objects:
            self._with_objects.setdefault(target, source)
        if outputs.varying:
            self._frame.varying.setdefault(target, source)
        args, kwargs = map_leaves(lambda leaf: inputs.get(id(leaf), leaf), (args, kwargs))
        step, arguments, proxies, modules = _with_flat_arguments(target, args, kwargs)
        info = LeafCall(
            target,
            arguments,
            frozenset(outputs.written),
            modules,
            frozenset(map(id, call.callers() if modules else ())),
            frozenset(state.objects),
            bool(outputs.changes),
            frozenset(outputs.kept_arguments),
            frozenset(outputs.kept_results),
            frozenset(outputs.varying),
        )
        return call.emit(step, proxies, outputs.result, leaf_call=info)

    def _check_order(self) -> None:
        """Trace again with the calls inlined, if the trace has read what they change too early."""
        if (name := self._shared.stale_read()) is None:
            return
        for target, source in self._with_objects.items():
            cause = f"`{name}` is changed on one side of a split point, and read on the other"
            self._frame.inline(target, cause, _NAME_THE_READER, source)
        _torch.restart_trace()


def _fake_value(argument: Any) -> Any:
    return argument.node.meta["example_value"] if isinstance(argument, fx.Proxy) else argument


def _is_mutable(argument: Any) -> bool:
    if isinstance(argument, tuple):
        return any(map(_is_mutable, argument))
    return isinstance(argument, list | dict)


def _with_flat_arguments(
    target: Target, args: list[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], ArgumentTemplate, list[fx.Proxy], WeakModules]:
    """Return a function of the traced values alone, its arguments, those values, and the modules.

    Modules are held weakly: Dynamo's cache would otherwise keep the model alive. Its guards see
    to it that the graph runs only while they live.
    """
    flat = leaves((args, kwargs))
    proxies = [leaf for leaf in flat if isinstance(leaf, fx.Proxy)]
    modules = [leaf for leaf in flat if isinstance(leaf, torch.nn.Module)]
    slots = {id(leaf): Slot(index) for index, leaf in enumerate([*proxies, *modules])}
    arguments = ArgumentTemplate(
        *map_leaves(lambda leaf: slots.get(id(leaf), leaf), (args, kwargs))
    )
    weak_modules = tuple(weakref.ref(module) for module in modules)
    has_containers = any(map(_is_mutable, (*args, *kwargs.values())))

    def plain_function(*values: Any) -> Any:
        args, kwargs = arguments.filled([*values, *map(operator.call, weak_modules)])
        before = has_containers and outline((args, kwargs))
        function = target.function  # The tracer finds it here, to guard its defaults.
        result = function(*args, **kwargs)
        if has_containers and outline((args, kwargs)) != before:
            raise GraphsplitError(
                f"the split point {target.name} changed a list or dict argument, which it did not "
                "do while it was traced. It gets a copy, so the change is lost. Keep such state "
                "in `graphsplit.metadata`, or on an object that it takes."
            )
        return result

    return plain_function, arguments, proxies, weak_modules
