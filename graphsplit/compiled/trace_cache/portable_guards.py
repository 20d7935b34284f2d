"""Express what a trace relied on in a form that another process can check.

Dynamo's guards say which values it read, but they compare addresses, which mean nothing in another
process. A portable guard is a stable hash of the part of the value that Dynamo's guard checks.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit._torch.frames import Frame
from graphsplit._torch.traces import GuardSpec, Trace, tensor_traits
from graphsplit.compiled.hashing import NotStorableError, StableHasher
from graphsplit.compiled.token_marks import TOKEN_DIM
from graphsplit.errors import summary_of
from graphsplit.guards.flatten import CONSTANTS
from graphsplit.guards.origins import is_standard
from graphsplit.utils.nesting import map_leaves
from graphsplit.utils.nodes import argument_values, calls, value_of
from graphsplit.utils.source import OUR_FOLDER, TORCH_FOLDER
from graphsplit.utils.targets import is_custom_op, sole_overload
from graphsplit.utils.tensors import SYMBOLIC

_BY_VALUE = "BOOL BUILTIN CLASS CLOSURE CONSTANT EQUALS FUNCTION ID NONE"
_BY_KEYS = "DICT_KEYS_MATCH DICT_VERSION MAPPING_KEYS_CHECK"
# These guards carry their expected result, so rebuilding them is enough to check them.
_SELF_CONTAINED = (
    "DICT_CONTAINS DICT_NOT_CONTAINS DUPLICATE_INPUT NOT_NONE_MATCH NOT_PRESENT_IN_GENERIC_DICT "
    "SET_CONTAINS SET_NOT_CONTAINS"
)
# These guards read no value of the frame. The entry's key or its size checks cover them.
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

# For each other kind of guard, the part of its value that is hashed.
_CHECKED_PARTS: dict[str, Callable[[Any], Any]] = {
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


def guard_hashes(frame: Frame, trace: Trace, hasher: StableHasher) -> Iterator[tuple[Any, str]]:
    """Yield each guard's source and hash lazily, so that a comparison can stop early."""
    frame.loader.add_globals(trace)
    first_seen: dict[int, int] = {}
    for index, guard in enumerate(trace.guards):
        if guard.kind in _GLOBAL:
            continue
        if guard.kind == "HASATTR":
            yield guard.source, str(_has_attribute(frame, guard))
            continue
        if guard.kind != "TENSOR_MATCH" and guard.kind not in _CHECKED_PARTS:
            raise NotStorableError(f"Dynamo has a guard of the kind {guard.kind} on it")
        value = frame.loader.value(guard.source)
        if guard.kind == "TENSOR_MATCH":
            part = _tensor_metadata(value, guard.source, trace.layouts[guard.source])
        elif guard.kind == "ID_MATCH" and isinstance(value, torch.nn.Module):
            part = _CHECKED_PARTS["TYPE_MATCH"](value)  # What is read of it has guards of its own.
        else:
            part = _CHECKED_PARTS[guard.kind](value)
        # The trace may depend on whether two values are the same object.
        is_shared = type(value) in CONSTANTS or isinstance(value, float | tuple)
        first = None if is_shared else first_seen.setdefault(id(value), index)
        yield guard.source, f"{hasher.hash(part)} {first}"
    for source in sorted(trace.ordered, key=lambda source: source.name):
        yield source, hasher.hash([*frame.loader.value(source)])


def check_coverage(frame: Frame, hasher: StableHasher) -> None:
    """Raise unless the hashes cover the code, classes and modules that have no guard."""
    for value in frame.unguarded:
        if not (hasher.covers(value) or _is_versioned(value)):
            name = value.co_qualname if isinstance(value, CodeType) else value.__name__
            raise NotStorableError(f"an edit to {name} could go unnoticed")


def _is_versioned(value: Any) -> bool:
    """Whether it is Python's, torch's or graphsplit's, and so covered by the entry's key."""
    if isinstance(value, CodeType):
        path = value.co_filename
        return is_standard(path) or path.startswith((TORCH_FOLDER, OUR_FOLDER))
    module = value.__module__ if isinstance(value, type) else value.__name__
    return module.partition(".")[0] in {*sys.stdlib_module_names, "torch", "graphsplit"}


def _names_in(value: Any) -> str:
    """List its keys or attributes: Dynamo guards neither failed lookups nor empty hook tables."""
    held = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    keys = dict.keys(held) if isinstance(held, dict) else ()
    return str(sorted(repr(key) if type(key) in CONSTANTS else str(type(key)) for key in keys))


def _globals_of(module: Any) -> str:
    """List a module's globals, since Dynamo does not guard a failed lookup.

    Submodules and dunder names are left out, because imports and Dynamo add those at any time.
    """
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


def _tensor_metadata(tensor: Tensor, source: Any, traced: dict[str, list[int | None]]) -> list[Any]:
    dims = [
        [None if fixed is None else size for size, fixed in zip(real, traced[name], strict=True)]
        for name, real in (("size", tensor.shape), ("stride", tensor.stride()))
    ]
    marks = getattr(tensor, TOKEN_DIM, None), tensor_traits(tensor, source)
    return [type(tensor), tensor.dtype, tensor.device, dims, marks]


@dataclass(frozen=True)
class _TensorMeta:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class CustomOpCall:
    """A call of a custom op, at the traced sizes.

    An op's fake function can call anything, so it is checked by running it again.
    """

    op: _torch.OpOverload
    arguments: Any

    def output_hash(self, hasher: StableHasher, mode: _torch.FakeTensorMode) -> str:
        """Hash the op and the layouts of the results that its fake function gives."""

        def fake(leaf: Any) -> Any:
            if not isinstance(leaf, _TensorMeta):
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
        return hasher.hash([self.op, map_leaves(_concrete, result)])


def custom_op_calls(*graphs: fx.Graph) -> list[CustomOpCall]:
    """Return the distinct calls of custom ops in the graphs and their subgraphs."""
    found: dict[str, CustomOpCall] = {}
    for graph in graphs:
        for node in calls(graph):
            op = sole_overload(node.target)
            if op is not None and is_custom_op(op):
                arguments = map_leaves(_concrete, argument_values(node))
                found[f"{op} {arguments}"] = CustomOpCall(op, arguments)
            elif op is None and _is_custom_packet(node.target):
                raise NotStorableError(f"it calls {node.target} without naming the overload")
        for node in graph.find_nodes(op="get_attr"):
            if isinstance(value_of(node), fx.GraphModule):
                found |= {f"{x.op} {x.arguments}": x for x in custom_op_calls(value_of(node).graph)}
    return list(found.values())


def _is_custom_packet(target: Any) -> bool:
    return isinstance(target, _torch.OpOverloadPacket) and not str(target).startswith("aten.")


def _concrete(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        shape, strides = (tuple(map(_concrete, dims)) for dims in (leaf.shape, leaf.stride()))
        return _TensorMeta(shape, strides, leaf.dtype, leaf.device)
    if isinstance(leaf, torch.Size):
        return tuple(map(_concrete, leaf))
    if isinstance(leaf, SYMBOLIC) and leaf.node.hint is None:
        raise NotStorableError("a size depends on the values in a tensor")
    return leaf.node.hint if isinstance(leaf, SYMBOLIC) else leaf
