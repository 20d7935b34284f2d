"""What a trace has relied on, in a form that another process can check.

Dynamo's guards say which values it read. They compare by address, so they mean nothing elsewhere.
Here each becomes a fact: a name for the part of its value that it checks.
"""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit._torch.frames import Frame
from graphsplit._torch.traces import GuardSpec, Trace, tensor_traits
from graphsplit.base.nesting import map_leaves
from graphsplit.base.nodes import argument_values, calls, value_of
from graphsplit.base.source import OUR_FOLDER, TORCH_FOLDER
from graphsplit.base.targets import is_custom_op, sole_overload
from graphsplit.base.tensors import SYMBOLIC
from graphsplit.compiled.caching import NotStorableError
from graphsplit.compiled.caching.naming import Namer
from graphsplit.compiled.token_marks import TOKEN_DIM
from graphsplit.errors import summary_of
from graphsplit.guards.holders import CONSTANTS

_BY_VALUE = "BOOL BUILTIN CLASS CLOSURE CONSTANT EQUALS FUNCTION ID NONE"
_BY_KEYS = "DICT_KEYS_MATCH DICT_VERSION MAPPING_KEYS_CHECK"
# These carry what they expect, so they hold or fail when they are made again.
_SELF_CONTAINED = (
    "DICT_CONTAINS DICT_NOT_CONTAINS DUPLICATE_INPUT NOT_NONE_MATCH NOT_PRESENT_IN_GENERIC_DICT "
    "SET_CONTAINS SET_NOT_CONTAINS"
)
# These are of no value. The entry's key covers them, or its checks of sizes.
_GLOBAL = {
    "AUTOGRAD_SAVED_TENSORS_HOOKS",
    "DEFAULT_DEVICE",
    "DETERMINISTIC_ALGORITHMS",
    "DUAL_LEVEL",
    "FX_ANNOTATION",
    "GLOBAL_STATE",
    "GRAD_MODE",
    "SHAPE_ENV",
    "TORCH_FUNCTION_STATE",
}

_PARTS: dict[str, Callable[[Any], Any]] = {
    **{f"{kind}_MATCH": lambda value: value for kind in _BY_VALUE.split()},
    **dict.fromkeys(_BY_KEYS.split(), lambda value: (type(value), [*value])),
    **dict.fromkeys(_SELF_CONTAINED.split(), type),
    "MODULE_MATCH": lambda module: (module, _globals_of(module)),
    "TYPE_MATCH": lambda value: (type(value), _names_in(value)),
    "EMPTY_NN_MODULE_HOOKS_DICT": len,
    # A trace finds the items by their order of insertion, which `move_to_end` does not change.
    "ORDERED_DICT_ORDER_MATCH": lambda value: (type(value), [*value], [*dict.keys(value)]),
    "SEQUENCE_LENGTH": lambda value: (type(value), len(value)),
}
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def facts_of(frame: Frame, trace: Trace, namer: Namer) -> Iterator[tuple[Any, str]]:
    """Each with its source, and one by one, so that a comparison can stop at the first change."""
    frame.loader.add_globals(trace)
    first_seen: dict[int, int] = {}
    for index, guard in enumerate(trace.guards):
        if guard.kind in _GLOBAL:
            continue
        if guard.kind == "HASATTR":
            yield guard.source, str(_has_attribute(frame, guard))
            continue
        if guard.kind != "TENSOR_MATCH" and guard.kind not in _PARTS:
            raise NotStorableError(f"Dynamo has a guard of the kind {guard.kind} on it")
        value = frame.loader.value(guard.source)
        if guard.kind == "TENSOR_MATCH":
            part = _tensor_form(value, guard.source, trace.layouts[guard.source])
        elif guard.kind == "ID_MATCH" and isinstance(value, torch.nn.Module):
            part = _PARTS["TYPE_MATCH"](value)  # What is read of it has guards of its own.
        else:
            part = _PARTS[guard.kind](value)
        # The trace may have gone by whether two values are one object.
        is_shared = type(value) in CONSTANTS or isinstance(value, float | tuple)
        first = None if is_shared else first_seen.setdefault(id(value), index)
        yield guard.source, f"{namer.name(part)} {first}"
    for source in sorted(trace.ordered, key=lambda source: source.name):
        yield source, namer.name([*frame.loader.value(source)])


def check_coverage(frame: Frame, namer: Namer) -> None:
    """Dynamo has no guard on some of the code that it traces, nor on some classes and modules."""
    for value in frame.unguarded:
        if not (namer.covers(value) or _has_version(value)):
            name = value.co_qualname if isinstance(value, CodeType) else value.__name__
            raise NotStorableError(f"an edit to {name} could go unnoticed")


def _has_version(value: Any) -> bool:
    """Whether it is Python's, torch's or graphsplit's."""
    if isinstance(value, CodeType):
        path = value.co_filename
        is_standard = path.startswith((_STANDARD, "<frozen ")) and "-packages" not in path
        return is_standard or path.startswith((TORCH_FOLDER, OUR_FOLDER))
    module = value.__module__ if isinstance(value, type) else value.__name__
    return module.partition(".")[0] in {*sys.stdlib_module_names, "torch", "graphsplit"}


def _names_in(value: Any) -> str:
    """Dynamo has no guard on a lookup that raised, nor on a table of hooks that was empty."""
    held = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    keys = dict.keys(held) if isinstance(held, dict) else ()
    return str(sorted(repr(key) if type(key) in CONSTANTS else str(type(key)) for key in keys))


def _globals_of(module: Any) -> str:
    """For the same reason. Imports add a package's own modules to it, and Dynamo adds globals."""
    if module.__name__.partition(".")[0] in ("torch", "graphsplit"):
        return ""
    names = [name for name in vars(module) if not name.startswith("__")]
    return str(sorted(name for name in names if f"{module.__name__}.{name}" not in sys.modules))


def _has_attribute(frame: Frame, guard: GuardSpec) -> bool:
    if "attr" in guard.settings:
        return hasattr(frame.loader.value(guard.source), guard.settings["attr"])
    try:
        frame.loader.value(guard.source)
    except AttributeError:
        return False
    return True


def _tensor_form(tensor: Tensor, source: Any, traced: dict[str, list[int | None]]) -> list[Any]:
    dims = [
        [None if fixed is None else size for size, fixed in zip(real, traced[name], strict=True)]
        for name, real in (("size", tensor.shape), ("stride", tensor.stride()))
    ]
    marks = getattr(tensor, TOKEN_DIM, None), tensor_traits(tensor, source)
    return [type(tensor), tensor.dtype, tensor.device, dims, marks]


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class OpUse:
    """A custom op's fake function can call anything, so it is asked again, at the traced sizes."""

    op: _torch.OpOverload
    arguments: Any

    def fact(self, namer: Namer, mode: _torch.FakeTensorMode) -> str:
        def fake(leaf: Any) -> Any:
            if not isinstance(leaf, _Layout):
                return leaf
            return torch.empty_strided(
                leaf.shape, leaf.strides, dtype=leaf.dtype, device=leaf.device
            )

        try:
            with torch.no_grad(), _torch.fake_execution(mode):
                args, kwargs = map_leaves(fake, self.arguments)
                result = self.op(*args, **kwargs)
        except Exception as error:
            raise NotStorableError(f"{self.op.name()} raised {summary_of(error)}") from error
        return namer.name([self.op, map_leaves(_concrete, result)])


def op_uses(*graphs: fx.Graph) -> list[OpUse]:
    found: dict[str, OpUse] = {}
    for graph in graphs:
        for node in calls(graph):
            op = sole_overload(node.target)
            if op is not None and is_custom_op(op):
                arguments = map_leaves(_concrete, argument_values(node))
                found[f"{op} {arguments}"] = OpUse(op, arguments)
            elif op is None and _is_custom_packet(node.target):
                raise NotStorableError(f"it calls {node.target} without naming the overload")
        for node in graph.find_nodes(op="get_attr"):
            if isinstance(value_of(node), fx.GraphModule):
                found |= {f"{x.op} {x.arguments}": x for x in op_uses(value_of(node).graph)}
    return list(found.values())


def _is_custom_packet(target: Any) -> bool:
    return isinstance(target, _torch.OpOverloadPacket) and not str(target).startswith("aten.")


def _concrete(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        shape, strides = (tuple(map(_concrete, dims)) for dims in (leaf.shape, leaf.stride()))
        return _Layout(shape, strides, leaf.dtype, leaf.device)
    if isinstance(leaf, torch.Size):
        return tuple(map(_concrete, leaf))
    if isinstance(leaf, SYMBOLIC) and leaf.node.hint is None:
        raise NotStorableError("a size depends on the values in a tensor")
    return leaf.node.hint if isinstance(leaf, SYMBOLIC) else leaf
