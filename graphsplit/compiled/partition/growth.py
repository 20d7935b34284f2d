"""Find the sizes that keep changing, such as the length of a KV cache or a position in it.

A graph holds for one value of each size, so the nodes that use such a size run between graphs.
Results are right whichever sizes are chosen here: a wrong choice only costs speed.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.analysis.effects import Effects
from graphsplit.utils.nesting import leaves, tensors_in
from graphsplit.utils.nodes import calls, input_values, name_of, symbols_in, value_of, values_in
from graphsplit.utils.tensors import storage_ids

# A size that more of the work uses is a token count: with it, too little would stay in the pieces.
_MAX_SHARE_OF_WORK = 2 / 3


class Growth(NamedTuple):
    """How a graph's sizes change from call to call."""

    changing: set[sympy.Symbol]
    """The sizes that no piece may use."""
    suspects: dict[int, str]
    """The position and name of each other integer input that the pieces could do without."""


def find_growth(
    graph: fx.Graph, kernels: Mapping[fx.Node, Effects], seen_to_grow: Collection[str]
) -> Growth:
    """Return the sizes that the graph shows to grow, or that are among those `seen_to_grow`."""
    inputs = graph.find_nodes(op="placeholder")
    integers = {
        index: (value.node.expr, _torch.origin_of(node)[0])
        for index, node in enumerate(inputs)
        if isinstance(value := value_of(node), torch.SymInt) and value.node.expr.is_Symbol
    }
    leaf_calls = [node.meta["leaf_call"] for node in calls(graph) if "leaf_call" in node.meta]
    stateful = [call for call in leaf_calls if call.changes_state]
    varying = {symbol for call in stateful for symbol in call.varying}
    if not integers or not kernels:
        return Growth(varying, {})
    given = [*map(value_of, inputs)]
    work = [symbols_in([value_of(node), input_values(node)]) for node in _work(graph, kernels)]

    def is_minor(symbols: set[sympy.Symbol]) -> bool:
        return sum(bool(symbols & used) for used in work) <= _MAX_SHARE_OF_WORK * len(work)

    minor = {index: each for index, each in integers.items() if is_minor({each[0]})}
    growing = _returned_larger(given, values_in(graph.output_node().args))
    growing |= _positions_in_state(given, kernels.values())
    changing = {x for x, name in minor.values() if x in growing or name in seen_to_grow}
    if not changing and not stateful:
        return Growth(varying, {index: name for index, (_, name) in minor.items()})
    # What grows with a cache, such as the length of its mask, has no trace of that in the graph.
    for symbol, _ in minor.values():
        if is_minor(changing | {symbol}):
            changing.add(symbol)
    return Growth(changing | varying, {})


def may_grow(graph: fx.Graph) -> bool:
    """Whether a graph of static sizes returns an input with more appended, or fills part of one."""
    given = storage_ids([*map(value_of, graph.find_nodes(op="placeholder"))])
    returned = storage_ids(input_values(graph.output_node()))
    for node in calls(graph):
        is_cat = name_of(node) in ("cat", "concat") and storage_ids(value_of(node)) & returned
        is_write = name_of(node) in ("setitem", "copy_", "index_copy_")
        if (is_cat or is_write) and storage_ids(values_in(node.args[:1])) & given:
            return True
    return False


def _work(graph: fx.Graph, kernels: Collection[fx.Node]) -> Collection[fx.Node]:
    """Return the kernels that apply weights to other tensors, or all if there are none."""
    inputs = map(value_of, graph.find_nodes(op="placeholder"))
    weights = storage_ids([value for value in inputs if isinstance(value, torch.nn.Parameter)])
    found = []
    for node in kernels:
        used = storage_ids(input_values(node))
        if used and used <= weights and not symbols_in(value_of(node)):  # Such as a cast of one.
            weights |= storage_ids(value_of(node))
        elif used & weights:
            found.append(node)
    return found or kernels


def _returned_larger(given: Sequence[Any], outputs: Any) -> set[sympy.Symbol]:
    """Return the symbols of each size that the graph is given, and returns with something added."""
    found: set[sympy.Symbol] = set()
    returned = _sizes_in(outputs)
    for before in _sizes_in(given):
        for after in returned:
            if before.free_symbols & after.free_symbols and _is_step(step := after - before):
                found |= before.free_symbols - step.free_symbols
    return found


def _is_step(difference: Any) -> bool:
    """Whether it is a positive number, or a sum of that and sizes."""
    terms = difference.as_coefficients_dict()
    return bool(terms) and all(factor > 0 for factor in terms.values())


def _sizes_in(values: Any) -> set[Any]:
    sizes = leaves([x.shape if isinstance(x, Tensor) else x for x in leaves(values)])
    return {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}


def _positions_in_state(given: Sequence[Any], effects: Collection[Effects]) -> set[sympy.Symbol]:
    """Return the integer arguments that say which part of a mutated input a kernel uses."""
    tensors = tensors_in(given)
    state = storage_ids(tensors) & set().union(*(effect.writes for effect in effects))
    views = [
        tensor
        for effect in effects
        for tensor in tensors_in([(call.args, call.kwargs) for call in effect.ops])
        if _torch.storage_id(tensor) in state
    ]
    return _layout_symbols(views) - _layout_symbols(tensors)


def _layout_symbols(tensors: Sequence[Tensor]) -> set[sympy.Symbol]:
    return symbols_in([tensors, [tensor.storage_offset() for tensor in tensors]])
