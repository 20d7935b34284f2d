"""Identify the ops and functions to split at, and read what an op's schema says.

Names are compared whole, and functions by identity.
"""

import functools
import inspect
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.errors import GraphsplitError, suggest
from graphsplit.utils.nesting import tensors_in

_STATISTICS = ["running_mean", "running_var"]


@dataclass(frozen=True)
class Target:
    """Something to split at: an op or one of its overloads, a function, a method or a module class.

    The `function` of a class or a method is the one that its class defines.
    """

    key: Hashable
    name: str = field(compare=False)
    function: Any = field(default=None, compare=False)
    module_class: type | None = field(default=None, compare=False)
    """The class, if the split point is the `forward` of its instances, and not of any others."""

    @property
    def functions(self) -> list[Any]:
        """The functions whose calls may be calls of the split point. Subclasses have their own."""
        if self.module_class is None:
            return [] if self.function is None else [self.function]
        kinds = [self.module_class]
        for kind in kinds:
            kinds += kind.__subclasses__()
        forwards = (getattr(kind, "forward", None) for kind in kinds)
        return [*dict.fromkeys(filter(inspect.isfunction, forwards))]

    def covers(self, receiver: type | None) -> bool:
        """Whether a call of one of its `functions` counts, given its first argument's class."""
        kind = self.module_class
        return kind is None or (receiver is not None and issubclass(receiver, kind))

    @property
    def is_aten_op(self) -> bool:
        return self.function is None and self.name.startswith("aten::")

    @property
    def is_plain_function(self) -> bool:
        if self.module_class is not None:
            return True
        return self.function is not None and _torch.dynamo_would_inline(self.function)


def resolve(wanted: object) -> Target:
    """Return the target for an op, an overload, an op's name, a function, method or class."""
    if isinstance(wanted, str):
        wanted = _op_named(wanted)
    if isinstance(wanted, _torch.CustomOpDef):
        wanted = _torch.overload_of(wanted).overloadpacket
    if isinstance(wanted, _torch.OpOverloadPacket):
        name = _torch.packet_name(wanted)
        return Target(name, name)
    if isinstance(wanted, _torch.OpOverload):
        schema = _torch.schema_of(wanted)
        return Target((schema.name, schema.overload_name), schema.name)
    if isinstance(wanted, torch.nn.Module):
        wanted = _function_behind(wanted) or wanted
    if isinstance(wanted, type) and issubclass(wanted, torch.nn.Module):
        key = "forward", id(wanted)
        return Target(key, _function_name(wanted), wanted.forward, wanted)
    if inspect.ismethod(wanted) and isinstance(wanted.__self__, type):
        wanted = wanted.__func__  # A class method.
    if isinstance(wanted, torch.nn.Module | type) or inspect.ismethod(wanted):
        raise GraphsplitError(f"cannot split at {_what_to_name(wanted)}.")
    if not callable(wanted):
        raise GraphsplitError(
            f"cannot split at {wanted!r}. Give an op (torch.ops.ns.op), one of its overloads, "
            'its name ("ns::op"), a function, a method or a module class.'
        )
    return Target(id(wanted), aten_name(wanted) or _function_name(wanted), wanted)


def keys_of(node: fx.Node, ops: Iterable[_torch.OpOverload]) -> Iterator[Hashable]:
    """Yield the key of every target that `node` is a call of, given the ops that it runs."""
    called: Any = node.target
    if node.op == "call_method":
        called = getattr(Tensor, called, None)
    if not isinstance(called, _torch.OpOverload | _torch.OpOverloadPacket):
        yield id(called)
    if isinstance(called, _torch.OpOverloadPacket):
        yield _torch.packet_name(called)
    overload = sole_overload(called)
    for op in ops if overload is None else [overload, *ops]:
        schema = _torch.schema_of(op)
        yield schema.name
        yield schema.name, schema.overload_name


def sole_overload(op: Any) -> _torch.OpOverload | None:
    """Return the overload that `op` calls, or None if that depends on the arguments."""
    if isinstance(op, _torch.OpOverloadPacket) and len(overloads := op.overloads()) == 1:
        return getattr(op, overloads[0])
    return op if isinstance(op, _torch.OpOverload) else None


def is_custom_op(op: _torch.OpOverload) -> bool:
    return op.namespace not in ("aten", "prim", "prims")


def is_random(op: _torch.OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def custom_op(wanted: object) -> _torch.OpOverload:
    """Return a custom op's overload, given its definition, its name or its `torch.ops` entry."""
    found = _op_named(wanted) if isinstance(wanted, str) else wanted
    op = (
        _torch.overload_of(found) if isinstance(found, _torch.CustomOpDef) else sole_overload(found)
    )
    if op is None or not is_custom_op(op):
        raise GraphsplitError(
            f"{_function_name(found)} is not a custom op, or has several overloads. Make one with "
            "`@graphsplit.split_op` or `@torch.library.custom_op`, or name one overload."
        )
    return op


@functools.cache
def written_arguments(op: _torch.OpOverload) -> list[str]:
    """Return the names of the arguments that `op` may write to."""
    arguments = _torch.schema_of(op).arguments
    names = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    # These ops do not declare that they fill their first argument, or update running statistics.
    if op.namespace == "c10d" and op.overloadpacket.__name__.endswith("_"):
        return [arguments[0].name]
    return [*names, *_STATISTICS] if "batch_norm" in op.__name__ else names


@functools.cache
def _defaults(op: _torch.OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in _torch.schema_of(op).arguments}


def named_arguments(op: _torch.OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return every argument of a call by name, with the defaults filled in."""
    defaults = _defaults(op)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written_by(op: _torch.OpOverload, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the tensors that this call of `op` writes to."""
    if not (names := written_arguments(op)):
        return []
    given = named_arguments(op, args, kwargs)
    if names[-2:] == _STATISTICS and not given.get("training"):
        names = names[:-2]
    return tensors_in([given.get(name) for name in names])


def _function_behind(module: torch.nn.Module) -> Any:
    """Return the function that a decorator, such as that of `kernels`, made into `module`."""
    forward = type(module).forward
    if not inspect.isfunction(forward) or [*module.children()] or module.state_dict():
        return None
    enclosed = inspect.getclosurevars(forward).nonlocals.values()
    functions = [value for value in enclosed if inspect.isfunction(value)]
    if len(functions) != 1:
        return None
    home = inspect.getmodule(functions[0])
    return functions[0] if getattr(home, functions[0].__name__, None) is module else None


def _what_to_name(wanted: Any) -> str:
    """Say what is wrong with a module, a bound method or another class, and what to name."""
    if isinstance(wanted, type):
        return (
            f"{wanted.__name__}, which is a class but no module. "
            f"Name one of its methods, as in `{wanted.__name__}.update`"
        )
    if inspect.ismethod(wanted):
        name = f"{type(wanted.__self__).__name__}.{wanted.__name__}"
        return f"the method of one object. Name that of its class, `{name}`"
    return f"one module. Name its class, `{type(wanted).__name__}`"


def _find_op(name: str) -> Any:
    namespace, separator, rest = name.partition("::")
    if not separator:
        return None
    try:
        op = functools.reduce(getattr, [namespace, *rest.split(".")], torch.ops)
    except (AttributeError, RuntimeError):
        return None
    return op if isinstance(op, _torch.OpOverload | _torch.OpOverloadPacket) else None


def _op_named(name: str) -> Any:
    op = _find_op(name)
    if op is None:
        known = _torch.registered_op_names()
        dotted = name.removeprefix("torch.ops.").replace(".", "::", 1)
        meant = [full for full in known if full == dotted or full.endswith(f"::{name}")]
        hint = f" Did you mean {meant[0]!r}?" if meant else suggest(name, known)
        raise GraphsplitError(
            f"no op is named {name!r}.{hint} "
            'Names have the form "namespace::op", and the op must be registered first.'
        )
    return op


def aten_name(function: Any) -> str | None:
    """Return the name of the op that one of torch's C bindings stands for, or else None."""
    is_method = inspect.ismethoddescriptor(function) and issubclass(
        Tensor, getattr(function, "__objclass__", type)
    )
    is_function = inspect.isbuiltin(function) and (function.__module__ or "").startswith("torch")
    if (is_method or is_function) and _find_op(name := f"aten::{function.__name__}") is not None:
        return name
    return None


def _function_name(function: Any) -> str:
    named = function if hasattr(function, "__name__") else type(function)
    is_python = inspect.isfunction(named)
    name = named.__qualname__.rpartition("<locals>.")[2] if is_python else named.__name__
    return f"{getattr(named, '__module__', None) or 'torch'}.{name}"
