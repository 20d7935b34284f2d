"""Pickle a trace or a program, and refuse what could mean something else in another process."""

import dataclasses
import functools
import io
import marshal
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit._torch.traces import portable_source
from graphsplit.base.nodes import method_caller
from graphsplit.base.targets import Target, resolve
from graphsplit.base.tensors import SYMBOLIC
from graphsplit.compiled.caching import NotStorableError
from graphsplit.compiled.caching.naming import is_library_code
from graphsplit.compiled.programs.program import Program
from graphsplit.errors import summary_of

# What pickles of sizes and of this package's objects are made with.
_REBUILDERS = ("graphsplit", "sympy", "copyreg")


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise NotStorableError(f"it cannot be pickled ({summary_of(error)})") from error
    return file.getvalue()


def without_code(program: Program) -> Program:
    """Each piece has its code's number for a fingerprint, and twins have one module."""
    numbers, modules = program.code_numbers, {p.fingerprint: p.module for p in program.pieces}
    bare = {
        piece: dataclasses.replace(
            piece,
            module=modules[piece.fingerprint],
            fingerprint=numbers[piece.fingerprint],
            compiled=None,
        )
        for piece in program.pieces
    }
    return dataclasses.replace(program, steps=[bare.get(s, s) for s in program.steps])  # type: ignore[call-overload]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return NotImplemented
        if isinstance(value, _torch.OpOverload | _torch.OpOverloadPacket):
            return _op, (str(value),)
        if isinstance(value, _torch.HigherOrderOperator):
            if "triton" in value.__name__:
                raise NotStorableError("it launches a Triton kernel outside any custom op")
            return _op, (f"higher_order.{value.__name__}",)
        if isinstance(value, Target) and value.function is not None:
            return resolve, (value.function,)  # Its key is an address.
        if isinstance(value, fx.GraphModule):
            return _LazyModule, (dumps(_nodes_of(value)),)
        if isinstance(value, types.CodeType):
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, (Tensor, *SYMBOLIC)):
            raise NotStorableError("its graph holds a tensor or a size as a constant")
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            return _function(value)
        return portable_source(value) or NotImplemented


def _function(function: Any) -> Any:
    if name := getattr(function, "calls_method", None):
        return method_caller, (name,)
    if function.__name__ == "plain_function":
        raise NotStorableError("a split point is a plain Python function")
    if is_library_code(function) or str(function.__module__).startswith(_REBUILDERS):
        return NotImplemented
    raise NotStorableError(f"its graph calls {function.__qualname__}")


def _op(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.ops)


def _code(marshalled: bytes, constants: tuple[Any, ...]) -> types.CodeType:
    return marshal.loads(marshalled).replace(co_consts=constants)


@dataclasses.dataclass(frozen=True)
class _NodeAt:
    position: int


def _nodes_of(module: fx.GraphModule) -> list[tuple[Any, ...]]:
    places = {node: _NodeAt(position) for position, node in enumerate(module.graph.nodes)}
    nodes = []
    for node in module.graph.nodes:
        target, extra = node.target, None
        if node.op == "get_attr":
            extra = functools.reduce(getattr, str(target).split("."), module)
        elif "function" in node.meta:
            target, extra = node.meta["function"], node.meta["modes"]
        arguments = fx.map_arg((node.args, node.kwargs), places.__getitem__)  # type: ignore[arg-type]
        nodes.append((node.op, node.name, target, arguments, extra))
    return nodes


class _LazyModule:
    """Stands in for a graph module. Where there is compiled code, few ever run."""

    def __init__(self, nodes: bytes) -> None:
        self._nodes = nodes

    def forward(self, *args: Any) -> Any:
        return self._forward(*args)

    @functools.cached_property
    def _forward(self) -> Callable[..., Any]:
        return self.built().forward

    def built(self) -> fx.GraphModule:
        graph, root, made = fx.Graph(), torch.nn.Module(), list[fx.Node]()
        for op, name, target, arguments, extra in pickle.loads(self._nodes):
            if op == "get_attr":
                setattr(root, name, extra.built() if isinstance(extra, _LazyModule) else extra)
                target = name
            elif extra is not None:
                target = extra.around(target)
            args, kwargs = fx.node.map_aggregate(
                arguments, lambda x: made[x.position] if isinstance(x, _NodeAt) else x
            )
            made.append(graph.create_node(op, target, args, kwargs, name))
        return fx.GraphModule(root, graph)
