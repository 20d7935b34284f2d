"""Find the token count among a graph's sizes, and show that the graph can be padded."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.analysis.effects import Effects
from graphsplit.compiled.partition.roles import NodePlacement, Role
from graphsplit.compiled.program import TokenInputs
from graphsplit.compiled.token_marks import TOKEN_DIM
from graphsplit.padding.analysis import PaddingAnalysis
from graphsplit.padding.plan import WRITES_TOKENS, PaddedDims, PaddingPlan, depends_on_count
from graphsplit.padding.symbols import TokenSymbols, UnpaddableError, specializing_line
from graphsplit.runtime.output_specs import TensorOutput, spec_of_traced
from graphsplit.utils.nesting import flat_arguments, leaves, tensors_in
from graphsplit.utils.nodes import (
    UnsplittableError,
    argument_values,
    calls,
    input_values,
    run_on_fakes,
    symbols_in,
    unpacked_from,
    value_of,
)
from graphsplit.utils.source import source_of_node
from graphsplit.utils.tensors import storage_ids


class _NodeAnalysis(PaddingAnalysis):
    """The padding analysis of FX nodes. It blames the line of the current `node`."""

    node: fx.Node

    def blamed_line(self) -> str | None:
        return source_of_node(self.node)


def plan_padding(
    graph: fx.Graph,
    placements: dict[fx.Node, NodePlacement],
    effects: Mapping[fx.Node, Effects],
    static: Collection[int],
    token_dims: Mapping[str | int, int],
) -> TokenInputs | None:
    """Return how to pad the graph, or None if no input has tokens.

    This also notes in each node's meta how to unpad its values.
    """
    inputs = graph.find_nodes(op="placeholder")
    count_dims, is_marked = _find_count_dims(inputs, static, token_dims)
    if not count_dims:
        return None
    sizes = [value_of(inputs[index]).shape[dim] for index, dim in count_dims]
    mode = value_of(inputs[count_dims[0][0]]).fake_mode
    if not all(symbols_in(size) and size.node.expr.is_Symbol for size in sizes):
        is_specialised = is_marked and _hint(sizes[0]) > 1
        refusal = depends_on_count(specializing_line(mode)) if is_specialised else None
        return TokenInputs(count_dims, PaddingPlan(refusal=refusal) if refusal else None)

    tokens = TokenSymbols(symbols_in(sizes))
    analysis = _NodeAnalysis(tokens)
    try:
        layouts = _input_layouts(inputs, static, tokens)
        gathers = _check_nodes(graph, placements, effects, analysis)
    except UnpaddableError as error:
        return TokenInputs(count_dims, PaddingPlan(refusal=error.reason))
    placements.update(dict.fromkeys(gathers, NodePlacement(Role.EAGER)))
    plan = PaddingPlan(tokens.symbols, calls=analysis.calls, trusts_an_op=analysis.trusts_an_op)
    return TokenInputs(count_dims, plan, layouts, mode)


def _find_count_dims(
    inputs: Sequence[fx.Node], static: Collection[int], token_dims: Mapping[str | int, int]
) -> tuple[list[tuple[int, int]], bool]:
    """Return the input position and dim of each token dim, and whether `wrap` marked them.

    A wrong guess still gives right results, since all that follows from it is checked.
    """
    marked, named, guessed = [], [], []
    for index, node in enumerate(inputs):
        value = value_of(node)
        if not isinstance(value, Tensor) or not value.dim() or (index in static and not token_dims):
            continue
        origin, real = _torch.origin_of(node)
        names = [n for n in re.findall(r"\['(\w+)'\]", origin) if n in token_dims]
        symbolic = [dim for dim, size in enumerate(value.shape) if symbols_in(size)]
        if hasattr(real, TOKEN_DIM):
            rank, dim = getattr(real, TOKEN_DIM)
            marked.append((rank, index, dim))
        elif names:
            named.append(([*token_dims].index(names[0]), index, token_dims[names[0]] % value.dim()))
        elif index not in static and not origin.startswith("G["):
            dims = symbolic[:1] if token_dims else [0]
            guessed += [(dim not in symbolic, index, dim) for dim in dims]
    count_dims = [(index, dim) for _, index, dim in sorted(marked or named or guessed)]

    def size_at(count_dim: tuple[int, int]) -> Any:
        return value_of(inputs[count_dim[0]]).shape[count_dim[1]]

    is_symbolic = bool(count_dims and symbols_in(size_at(count_dims[0])))
    return [
        each
        for each in count_dims
        if _hint(size_at(each)) == _hint(size_at(count_dims[0]))
        and bool(symbols_in(size_at(each))) == is_symbolic
    ], bool(marked)


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _input_layouts(
    inputs: Sequence[fx.Node], static: Collection[int], tokens: TokenSymbols
) -> dict[int, TensorOutput]:
    """Return the symbolic layout of each input that has padded dims, by position."""
    layouts = {}
    for index, node in enumerate(inputs):
        value, source = value_of(node), source_of_node(next(iter(node.users), node))
        try:
            padded_dims = tokens.padded_dims(value)
        except UnpaddableError as error:
            raise error.at(source) from None
        if padded_dims and index in static:
            raise UnpaddableError(*WRITES_TOKENS, source)
        if padded_dims:
            layouts[index] = cast(TensorOutput, spec_of_traced(value))
    return layouts


def _check_nodes(
    graph: fx.Graph,
    placements: Mapping[fx.Node, NodePlacement],
    effects: Mapping[fx.Node, Effects],
    analysis: _NodeAnalysis,
) -> list[fx.Node]:
    """Check each node, and return those that need unpadded arguments but are no split points."""
    tokens, gathers = analysis.tokens, []
    # The views that only the caller gets are taken from real rows.
    for_caller = {graph.output_node()}
    for node in reversed(list(calls(graph))):
        if placements[node].role is Role.DERIVED and for_caller.issuperset(node.users):
            for_caller.add(node)

    for node in calls(graph):
        if node in for_caller:
            continue
        placement, effect, is_call = placements[node], effects[node], not unpacked_from(node)
        try:
            is_eager = is_call and placement.role is Role.EAGER
            if is_call and placement.split_at is None and _needs_unpadding(node, effect, analysis):
                gathers.append(node)
                is_eager = True
            dims = node.meta["padded_dims"] = _result_dims(node, placement, tokens)
            if is_eager:
                written = effect.writes | storage_ids(value_of(node))
                arguments = flat_arguments(*argument_values(node))
                node.meta["padding"] = analysis.plan_call(arguments, written, dims)
        except UnpaddableError as error:
            raise error.at(source_of_node(node)) from None
    return gathers


def _needs_unpadding(node: fx.Node, effect: Effects, analysis: _NodeAnalysis) -> bool:
    """Whether the node needs unpadded arguments, as a lookup with a negative index does.

    Raise UnpaddableError if it does anything else that padding would change.
    """
    if not analysis.tokens.are_in([input_values(node), value_of(node)]):
        return False
    if effect.launches and not tensors_in([input_values(node), value_of(node)]):
        raise UnpaddableError("the op uses the token count as a number.")
    analysis.node, before = node, analysis.ops_to_unpad
    try:
        result = run_on_fakes(node, analysis.intercept_ops(), composites=True)
        analysis.copy_taint(result, value_of(node))
    except UnsplittableError as error:
        raise analysis.problem or UnpaddableError(error.reason.cause) from None
    if analysis.problem is not None:
        raise analysis.problem
    if analysis.ops_to_unpad != before and effect.writes:
        raise UnpaddableError(*analysis.unpad_reason)
    return analysis.ops_to_unpad != before


def _result_dims(
    node: fx.Node, placement: NodePlacement, tokens: TokenSymbols
) -> list[PaddedDims | None]:
    """Return the padded dims of each result of `node`."""
    value = value_of(node)
    results = [value] if isinstance(value, torch.Size) else leaves(value)
    if placement.role is Role.EAGER and any(
        tokens.are_in(result) for result in results if not isinstance(result, Tensor)
    ):
        raise UnpaddableError("the op returns a size.", "read it from a tensor's shape.")
    return [*map(tokens.padded_dims, results)]
