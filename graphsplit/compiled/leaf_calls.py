"""Keep Dynamo from inlining a plain Python function, so that its call is one node of the graph.

Only graphsplit compilations that split at the function are affected. The function object itself
is never changed.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from graphsplit import _torch
from graphsplit.declarations import registry
from graphsplit.declarations.infer_outputs import infer_outputs
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError, Reason
from graphsplit.events import warn
from graphsplit.utils.nesting import ArgumentTemplate, Slot, leaves, map_leaves, outline, tensors_in
from graphsplit.utils.source import source_of_stack
from graphsplit.utils.targets import Target
from graphsplit.utils.tensors import storage_ids

WeakModules = tuple[weakref.ref[torch.nn.Module], ...]


@dataclass(frozen=True)
class LeafCall:
    """What is known of one call, kept in its node's meta under "leaf_call"."""

    target: Target
    written_storages: frozenset[int]
    modules: WeakModules
    callers: frozenset[int]
    """The ids of the modules whose `forward` makes the call, as in `attend(self, query)`."""


_backends: list[Callable[..., Any]] = []


def register_backend(backend: Callable[..., Any]) -> None:
    """Keep split points whole in the graphs that are traced for `backend`."""
    if not _backends:
        _torch.intercept_calls(_choose_tracer)
    if not is_our_backend(backend):
        _backends.append(backend)


def is_our_backend(backend: Any) -> bool:
    return any(backend is ours for ours in _backends)


def _choose_tracer(function: Any, backend: Any, options: Any) -> _torch.Tracer | None:
    """Return the tracer for a call of `function`, or None to let Dynamo inline it."""
    if not is_our_backend(backend):
        return None
    try:
        target = registry.split_points(Options.parse(options)).get(id(function))
    except GraphsplitError:
        return None  # The backend reports it.
    return functools.partial(_trace, target) if target and target.is_plain_function else None


def _trace(target: Target, call: _torch.TracedCall) -> Any:
    """Add the call to Dynamo's graph as one node, or break the graph if that is impossible."""
    try:
        args, kwargs = call.arguments()
        fake_args, fake_kwargs = map_leaves(_fake_value, (args, kwargs))
        counts = [(t, _torch.write_count(t)) for t in tensors_in((fake_args, fake_kwargs))]
        function = registry.fakes.get(target, target.function)
        result = infer_outputs(function, fake_args, fake_kwargs, call.fake_mode)
    except ValueError as error:
        reason = Reason(
            f"{target.name} cannot be one step of a graph: {error}. "
            "It runs as a graph break instead.",
            "pass it only tensors, constants and modules, and return only new tensors. If it "
            "cannot run on fake tensors, give `graphsplit.split_at` a `fake` that can.",
            source_of_stack(call.stack),
        )
        if target not in registry.declined:
            registry.declined.add(target)
            warn(reason.message("not splitting at"))
        call.break_graph(reason.cause)
    written = [tensor for tensor, count in counts if _torch.write_count(tensor) != count]
    step, proxies, modules = _with_flat_arguments(target, args, kwargs)
    callers = frozenset(map(id, call.callers() if modules else ()))
    info = LeafCall(target, frozenset(storage_ids(written)), modules, callers)
    return call.emit(step, proxies, result, leaf_call=info)


def _fake_value(argument: Any) -> Any:
    return argument.node.meta["example_value"] if isinstance(argument, fx.Proxy) else argument


def _with_flat_arguments(
    target: Target, args: list[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[fx.Proxy], WeakModules]:
    """Return a function of the traced values alone, those values, and the module arguments.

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
    has_containers = any(isinstance(a, tuple | list | dict) for a in (*args, *kwargs.values()))

    def plain_function(*values: Any) -> Any:
        args, kwargs = arguments.filled([*values, *[module() for module in weak_modules]])
        before = has_containers and outline((args, kwargs))
        function = target.function  # The tracer finds it here, to guard its defaults.
        result = function(*args, **kwargs)
        if has_containers and outline((args, kwargs)) != before:
            raise GraphsplitError(
                f"the split point {target.name} changed a list or dict argument, which it did not "
                "do while it was traced. It gets a copy, so the change is lost. Keep such state "
                "in `graphsplit.metadata`, or on a module that it takes."
            )
        return result

    return plain_function, proxies, weak_modules
