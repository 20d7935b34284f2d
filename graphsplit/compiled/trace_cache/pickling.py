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
from graphsplit.compiled.hashing import NotStorableError, is_library_code, refuse_triton_launch
from graphsplit.compiled.program import Program
from graphsplit.errors import summary_of
from graphsplit.utils.nodes import method_caller
from graphsplit.utils.targets import Target, resolve
from graphsplit.utils.tensors import SYMBOLIC

# Symbolic sizes and this package's objects are unpickled by functions of these modules.
_TRUSTED_MODULES = ("graphsplit", "sympy", "copyreg")


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise NotStorableError(f"it cannot be pickled ({summary_of(error)})") from error
    return file.getvalue()


def without_code(program: Program) -> Program:
    """Return the program without compiled code, and with code numbers in place of fingerprints.

    Pieces that share code also share one module.
    """
    numbers, modules = program.code_numbers, {p.fingerprint: p.module for p in program.pieces}
    stripped = {
        piece: dataclasses.replace(
            piece,
            module=modules[piece.fingerprint],
            fingerprint=numbers[piece.fingerprint],
            compiled=None,
        )
        for piece in program.pieces
    }
    steps: Any = [stripped.get(step, step) for step in program.steps]  # type: ignore[arg-type]
    short = program.short and without_code(program.short)
    return dataclasses.replace(program, steps=steps, short=short)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return NotImplemented
        if isinstance(value, _torch.OpOverload | _torch.OpOverloadPacket):
            return _op, (str(value),)
        if isinstance(value, _torch.HigherOrderOperator):
            refuse_triton_launch(value)
            return _op, (f"higher_order.{value.__name__}",)
        if isinstance(value, Target) and value.function is not None:
            # A target's key is an address, so make it again.
            return resolve, (value.module_class or value.function,)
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
    if is_library_code(function) or str(function.__module__).startswith(_TRUSTED_MODULES):
        return NotImplemented
    raise NotStorableError(f"its graph calls {function.__qualname__}")


def _op(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.ops)


def _code(marshalled: bytes, constants: tuple[Any, ...]) -> types.CodeType:
    return marshal.loads(marshalled).replace(co_consts=constants)


@dataclasses.dataclass(frozen=True)
class _NodeIndex:
    position: int


def _nodes_of(module: fx.GraphModule) -> list[tuple[Any, ...]]:
    indices = {node: _NodeIndex(position) for position, node in enumerate(module.graph.nodes)}
    nodes = []
    for node in module.graph.nodes:
        target, extra = node.target, None
        if node.op == "get_attr":
            extra = functools.reduce(getattr, str(target).split("."), module)
        elif "function" in node.meta:
            target, extra = node.meta["function"], node.meta["modes"]
        arguments = fx.map_arg((node.args, node.kwargs), indices.__getitem__)  # type: ignore[arg-type]
        nodes.append((node.op, node.name, target, arguments, extra))
    return nodes


class _LazyModule:
    """A graph module that is unpickled on its first call. Few run where there is compiled code.

    torch's `GraphPickler` cannot pickle a node that runs under autocast or another of our `Modes`.
    """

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
                arguments, lambda x: made[x.position] if isinstance(x, _NodeIndex) else x
            )
            made.append(graph.create_node(op, target, args, kwargs, name))
        return fx.GraphModule(root, graph)
