"""Mark ops and functions for every model: as split points, as safe to pad, or as fused."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from graphsplit import _torch
from graphsplit.analysis import hazards
from graphsplit.declarations import registry
from graphsplit.errors import GraphsplitError, suggest
from graphsplit.fusion.epilogue import Epilogue, outline_of, paired_arguments
from graphsplit.utils.op_bodies import unchecked_bodies
from graphsplit.utils.targets import custom_op, resolve

_Marked = TypeVar("_Marked")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def split_op(
    name: str,
    *,
    mutates_args: Iterable[str] = (),
    capturable: bool = True,
    device_types: str | Sequence[str] | None = None,
) -> Callable[[Callable[..., Any]], _torch.CustomOpDef]:
    """Turn a function into a `torch.library` custom op that runs between graphs.

    `name` is "namespace::op". `mutates_args` names the arguments that the body writes to.
    Describe the result with `@op.register_fake`. An op that is not `capturable` stays out of full
    graphs too.
    """
    if not isinstance(name, str) or not all(map(str.isidentifier, name.partition("::")[::2])):
        raise GraphsplitError(
            f'split_op needs a name, as in `@split_op("namespace::op")`, but got {name!r}.'
        )

    def define(function: Callable[..., Any]) -> _torch.CustomOpDef:
        mutated = _mutated_names(function, mutates_args)
        nested = hazards.nested_split_point(name)

        @functools.wraps(function)
        def body(*args: Any, **kwargs: Any) -> Any:
            scope = hazards.current_scope()
            if scope is not None and not (scope.is_full_graph and capturable):
                hazards.report(nested)
            return function(*args, **kwargs)

        unchecked_bodies[body] = function
        try:
            op = torch.library.custom_op(
                name,
                body,
                mutates_args=mutated,
                device_types=device_types,
                schema=torch.library.infer_schema(function, mutates_args=mutated),
                # Stock CUDA graphs must leave the op out too.
                tags=(torch.Tag.cudagraph_unsafe,),
            )
        except (ValueError, RuntimeError) as error:
            raise GraphsplitError(f"cannot define the split op {name}: {error}") from error
        target = resolve(op)
        registry.targets[target.key] = target
        registry.forget_op(name)
        if not capturable:
            registry.uncapturable.add(name)
        return op

    return define


def split_at(
    target: object,
    name: str | None = None,
    *,
    fake: Callable[..., Any] | None = None,
    capturable: bool = True,
) -> None:
    """Split every model at an existing op, function, method or module class.

    `target` is one of those, an overload or "namespace::op"; or a Python module or a class, and
    `name` a function in it. For Python code, `fake` can stand in while tracing: it takes the same
    arguments, with `self`, and returns empty tensors shaped like the results. A split point that
    is not `capturable` stays out of full graphs too.
    """
    resolved = resolve(target if name is None else _function_in(target, name))
    if fake is not None:
        if not resolved.is_plain_function:
            raise GraphsplitError(
                f"{resolved.name} is not a plain Python function, so it takes no `fake`. "
                "An op gets one through torch.library.register_fake."
            )
        registry.fakes[resolved] = fake
    if not capturable:
        registry.uncapturable.add(registry.op_key(resolved))
    if resolved.key not in registry.targets:
        registry.targets[resolved.key] = resolved
        registry.unmatched.add(resolved)
    elif fake is None and capturable:
        return
    registry.forget_compiled()


def allow_padding(target: _Marked) -> _Marked:
    """Vouch that padding rows cannot reach the real rows of this op's results, or any state.

    A custom op may then be given them inside a graph, and a split point inside a full graph.
    `graphsplit.token_count()` tells its body how many rows are real. Works as a decorator too.
    """
    registry.padding_safe.add(registry.op_key(resolve(target)))
    registry.forget_compiled()
    return target


def epilogue(op: object, *, fused: object) -> Callable[[_Function], _Function]:
    """Declare that `fused` computes `op`, and then the decorated function of its result.

    The function takes that result and its other operands. `fused` takes the arguments of `op`, and
    then those operands. Both are custom ops. A second declaration for `fused` replaces the first.
    """
    plain, whole = custom_op(op), custom_op(fused)
    shared, operands = paired_arguments(plain, whole)

    def declare(function: _Function) -> _Function:
        outline = outline_of(function, plain, whole, operands)
        registry.epilogues[whole.name()] = Epilogue(
            plain, whole, function, outline, shared, operands
        )
        registry.forget_compiled()
        return function

    return declare


def _function_in(owner: object, name: str) -> object:
    owner_name = getattr(owner, "__name__", type(owner).__name__)
    if not isinstance(name, str) or isinstance(owner, str):
        raise GraphsplitError(
            "split_at takes one op, function or class, or a Python module and a name in it. "
            "Call it once for each split point."
        )
    if not hasattr(owner, name):
        raise GraphsplitError(f"{owner_name} has no {name!r}.{suggest(name, dir(owner))}")
    return getattr(owner, name)


def _mutated_names(function: Callable[..., Any], given: Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    parameters = inspect.signature(function).parameters
    for name in names:
        if name not in parameters:
            raise GraphsplitError(
                f"mutates_args names {name!r}, but {function.__name__} has no such argument."
                f"{suggest(name, parameters)}"
            )
    return names
