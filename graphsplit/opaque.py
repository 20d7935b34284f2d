"""Keep Dynamo from inlining a plain Python function, so that its call is one node of the graph.

Only graphsplit compilations that split at the function are affected. The function object itself
is never changed.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from graphsplit import _torch, registry
from graphsplit.errors import GraphsplitError, Reason, warn
from graphsplit.options import Options
from graphsplit.rehearsal import rehearse
from graphsplit.source import source_of_stack
from graphsplit.targets import Target
from graphsplit.tensors import map_leaves, tensors_in


@dataclass(frozen=True)
class OpaqueCall:
    """What is known of one call, kept in its node's meta under "opaque_call"."""

    target: Target
    written_storages: frozenset[int]


# The backends that want split points kept whole.
backends: list[Callable[..., Any]] = []

# Functions that could only be run as a graph break. They have been warned about.
declined: set[Target] = set()

_fakes: dict[Hashable, Callable[..., Any] | None] = {}


def is_plain_function(target: Target) -> bool:
    return target.function is not None and _torch.dynamo_would_inline(target.function)


def intercept(target: Target, fake: Callable[..., Any] | None = None) -> bool:
    """Returns whether Dynamo was inlining the function until now."""
    is_new = target.key not in _fakes
    _fakes[target.key] = fake or _fakes.get(target.key)
    if is_new:
        _torch.intercept_calls(
            target.function, lambda: _is_wanted(target), lambda call: _trace(target, call)
        )
    return is_new


def _is_wanted(target: Target) -> bool:
    backend, options = _torch.backend_being_used()
    if backend not in backends:
        return False
    try:
        return target.key in registry.split_points(Options.parse(options))
    except GraphsplitError:
        return False  # The backend reports it.


def _trace(target: Target, call: _torch.TracedCall) -> Any:
    try:
        args, kwargs = call.arguments()
        fakes = map_leaves(_fake_value, (args, kwargs))
        counts = [(tensor, _torch.write_count(tensor)) for tensor in tensors_in(fakes)]
        result = rehearse(_fakes[target.key] or target.function, *fakes, call.fake_mode)
    except ValueError as error:
        reason = Reason(
            f"{target.name} cannot be one step of a graph: {error}. "
            "It runs as a graph break instead.",
            "pass it only tensors, constants and modules, and return only tensors. If it cannot "
            "run on fake tensors, give `graphsplit.split_at` a `fake` that can.",
            source_of_stack(call.stack),
        )
        if target not in declined:
            declined.add(target)
            warn(reason.message("not splitting at"))
        call.break_graph(reason.cause)
    written = [tensor for tensor, count in counts if _torch.write_count(tensor) != count]
    return call.emit(
        *_without_modules(target.function, args, kwargs),
        result,
        opaque_call=OpaqueCall(target, frozenset(map(_torch.storage_id, written))),
    )


def _fake_value(argument: Any) -> Any:
    return argument.node.meta["example_value"] if isinstance(argument, fx.Proxy) else argument


def _without_modules(
    function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
    """A graph cannot hold modules, so move them into the function that it calls.

    They are held weakly: Dynamo's cache would otherwise keep the model alive. Its guards see to
    it that the graph runs only while they live.
    """
    positional = {i: weakref.ref(a) for i, a in enumerate(args) if isinstance(a, torch.nn.Module)}
    named = {k: weakref.ref(a) for k, a in kwargs.items() if isinstance(a, torch.nn.Module)}

    def plain_function(*rest: Any, **keywords: Any) -> Any:
        arguments = list(rest)
        for position, module in positional.items():
            arguments.insert(position, module())
        for name, module in named.items():
            keywords[name] = module()
        return function(*arguments, **keywords)

    return (
        plain_function,
        [arg for position, arg in enumerate(args) if position not in positional],
        {name: arg for name, arg in kwargs.items() if name not in named},
    )
