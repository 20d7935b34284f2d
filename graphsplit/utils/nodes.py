"""Helpers for the FX nodes of Dynamo's graphs, which the partition and the passes share."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import sympy
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.errors import SPLIT_AROUND_IT, GraphsplitError, Reason
from graphsplit.utils.nesting import leaves, map_leaves, tensors_in
from graphsplit.utils.source import source_of_node
from graphsplit.utils.tensors import SYMBOLIC


class UnsplittableError(GraphsplitError):
    """The graph holds something that cutting could break, so it must run as it is."""

    def __init__(self, node: fx.Node, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.reason = Reason(cause, fix, source_of_node(node))


def value_of(node: fx.Node) -> Any:
    """Return the node's fake value, or None if it has none."""
    return node.meta.get("example_value")


def values_in(argument: Any) -> Any:
    """Return `argument` with each node replaced by its fake value."""
    return map_leaves(lambda leaf: value_of(leaf) if isinstance(leaf, fx.Node) else leaf, argument)


def argument_values(node: fx.Node) -> Any:
    """Return the node's args and kwargs, as fake values."""
    return values_in((node.args, node.kwargs))


def input_values(node: fx.Node) -> list[Any]:
    """Return the fake value of each node that `node` uses."""
    return [value_of(argument) for argument in node.all_input_nodes]


def calls(graph: fx.Graph) -> Iterator[fx.Node]:
    return (node for node in graph.nodes if node.op in ("call_function", "call_method"))


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def function_of(node: fx.Node) -> Callable[..., Any]:
    return node.target if callable(node.target) else method_caller(node.target)


def method_caller(name: str) -> Callable[..., Any]:
    """Return a function that calls the method `name` of its first argument."""

    def call_method(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, name)(*args, **kwargs)

    vars(call_method)["calls_method"] = name
    return call_method


def unpacked_from(node: fx.Node) -> fx.Node | None:
    """Return the node whose tuple or list `node` takes an item from, or else None."""
    if node.target is operator.getitem and isinstance(node.args[1], int):
        container = node.args[0]
        if isinstance(container, fx.Node) and isinstance(value_of(container), tuple | list):
            return container
    return None


def replace_uses(node: fx.Node, replacement: Any, users: Iterable[fx.Node] | None = None) -> None:
    """Replace the uses of `node` by another node, a constant, or a container of nodes."""
    for user in list(node.users if users is None else users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda arg: replacement if arg is node else arg
        )


def symbols_in(value: Any) -> set[sympy.Symbol]:
    """Return the symbols in the sizes, strides and symbolic numbers inside `value`."""
    found: set[sympy.Symbol] = set()
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            found |= symbols_in((*leaf.shape, *leaf.stride()))
        elif isinstance(leaf, SYMBOLIC):
            found |= leaf.node.expr.free_symbols
    return found


def run_on_fakes(
    node: fx.Node, tracker: AbstractContextManager[Any] | None = None, *, composites: bool = False
) -> Any:
    """Run `node` again on the fake values of its arguments.

    With `composites`, `tracker` sees ops such as `aten::linear` in place of those that they run.
    """
    args, kwargs = argument_values(node)
    fakes = tensors_in((args, kwargs, value_of(node)))
    mode = next((t.fake_mode for t in fakes if isinstance(t, _torch.FakeTensor)), None)
    if mode is None:
        return value_of(node)
    modes = replace(node.meta["modes"], grad=False, inference=composites)
    try:
        with (
            modes.entered(),
            _torch.fake_execution(mode),
            _torch.running_node(node),
            tracker or nullcontext(),
        ):
            return function_of(node)(*args, **kwargs)
    except Exception as error:
        raise UnsplittableError(
            node,
            f"`{name_of(node)}` could not be examined ({type(error).__name__}: {error}).",
            SPLIT_AROUND_IT,
        ) from error


def copy_graph(module: fx.GraphModule) -> fx.Graph:
    """Return a copy of the graph in which each attribute's node has the attribute as its value."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.find_nodes(op="get_attr"):
        node.meta["attribute"] = functools.reduce(getattr, str(node.target).split("."), module)
        if not isinstance(node.meta["attribute"], Tensor):
            node.meta["example_value"] = node.meta["attribute"]
    return graph
