"""Put the fused op in a match's place."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit.passes import Epilogue, Rewriting
from graphsplit_passes.epilogues import NearMissError
from graphsplit_passes.epilogues.safety import Edit, Match
from graphsplit_passes.epilogues.values import is_dense, shape_of, steps_of, tensors_in


def substitute(
    rewriting: Rewriting,
    epilogue: Epilogue,
    match: Match,
    edit: Edit,
    operands: Sequence[Any],
    results: Any,
) -> None:
    """`operands` and `results` are the fused op's fake ones, which may have other shapes.

    Raises NearMissError, with the graph as it was.
    """
    call = match.call
    wanted = rewriting.value([*match.results])
    for new, old, node in zip(tensors_in(results), wanted, match.results, strict=True):
        is_alike = shape_of(new) == shape_of(old) and steps_of(new) == steps_of(old)
        if not (is_alike or (is_dense(new) and is_dense(old))):
            reason = f"its result has the strides {steps_of(old)}, the fused op's {steps_of(new)}."
            raise NearMissError(reason, node)
    pairs = zip(rewriting.value([*match.operands]), operands, strict=True)
    operand_sizes = [_new_sizes(rewriting, match, *pair) for pair in pairs]
    pairs = zip(tensors_in(results), wanted, strict=True)
    result_sizes = [_new_sizes(rewriting, match, *pair) for pair in pairs]

    def add(target: Any, *args: Any) -> fx.Node:
        return rewriting.insert(target, args, {}, before=call)

    def reshaped(node: Any, sizes: list[Any] | None) -> Any:
        if sizes is None:
            return node
        return add(
            torch.reshape, node, [x if isinstance(x, int) else add("size", *x) for x in sizes]
        )

    rewriting.note_fusion(call)
    for node in edit.moved:
        call.prepend(node)
    given = [*map(reshaped, match.operands, operand_sizes)]
    arguments = epilogue.fused_arguments(call.args, call.kwargs, given)
    fused = rewriting.insert(epilogue.fused, *arguments, before=call)
    items = [fused]
    if not isinstance(results, Tensor):
        items = [add(operator.getitem, fused, index) for index in range(len(results))]
    for node, item, sizes in zip(match.results, items, result_sizes, strict=True):
        rewriting.replace(node, reshaped(item, sizes))
    for node in reversed(edit.erased):
        rewriting.graph.erase_node(node)


def _new_sizes(rewriting: Rewriting, match: Match, value: Any, like: Any) -> list[Any] | None:
    """For a reshape before the call: numbers, or a node and its dim. None if it needs none."""
    if not isinstance(value, Tensor) or shape_of(value) == shape_of(like):
        return None
    sizes = [size if isinstance(size, int) else -1 for size in shape_of(like)]
    if sizes.count(-1) < 2:
        return sizes
    known = {
        size: (node, dim)
        for node in (*match.call.all_input_nodes, *match.operands)
        if isinstance(tensor := rewriting.value(node), Tensor)
        for dim, size in enumerate(shape_of(tensor))
    }
    found = [size if isinstance(size, int) else known.get(size, -1) for size in shape_of(like)]
    if found.count(-1) > 1:
        reason = f"it needs a reshape to {[*shape_of(like)]}, sizes that the op is not given."
        raise NearMissError(reason, match.call)
    return found
