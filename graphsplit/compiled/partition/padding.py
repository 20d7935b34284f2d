"""Find the token count among a graph's sizes, and show that the graph can be padded."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import cast

import sympy
import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit.analysis.effects import Effects
from graphsplit.compiled.partition.normalize import add_before
from graphsplit.compiled.partition.roles import NodePlacement, Role
from graphsplit.compiled.program import TokenInputs
from graphsplit.compiled.token_marks import TOKEN_DIM
from graphsplit.declarations.options import AxisDims
from graphsplit.errors import Reason
from graphsplit.padding.analysis import WRITTEN_VIEW, PaddingAnalysis
from graphsplit.padding.attention import (
    attention_over_real_keys,
    axis_of_keys,
    empty_length,
    set_length,
)
from graphsplit.padding.plan import WRITES_TOKENS, PaddingPlan, depends_on_count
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
from graphsplit.utils.tensors import hint_of, memory_order, storage_ids

_COUNTS_KEYS = "attention is told how many of its keys are real, once in each call."


def plan_padding(
    graph: fx.Graph,
    placements: dict[fx.Node, NodePlacement],
    effects: dict[fx.Node, Effects],
    static: Collection[int],
    token_dims: Mapping[str | int, AxisDims],
) -> TokenInputs | None:
    """Return how to pad the graph, or None if no input has tokens.

    The nodes that mix rows become eager. Each node's meta gets a note of how to unpad its values.
    """
    inputs = graph.find_nodes(op="placeholder")
    count_dims, is_marked = _find_count_dims(inputs, static, token_dims)
    sizes = [[value_of(inputs[index]).shape[dim] for index, dim in dims] for dims in count_dims]
    if not any(sizes):
        return None
    mode = next(value_of(inputs[index]).fake_mode for dims in count_dims for index, _ in dims)
    symbols: dict[sympy.Symbol, int] = {}
    for axis, each in enumerate(sizes):
        is_symbolic = all(symbols_in(size) and size.node.expr.is_Symbol for size in each)
        if is_symbolic and symbols.keys() & symbols_in(each):  # The trace ties two axes together.
            return TokenInputs(count_dims, PaddingPlan(refusal=depends_on_count(None)))
        symbols |= dict.fromkeys(symbols_in(each) if is_symbolic else (), axis)
    if not symbols:
        is_specialised = is_marked and any(each and hint_of(each[0]) > 1 for each in sizes)
        refusal = depends_on_count(specializing_line(mode)) if is_specialised else None
        return TokenInputs(count_dims, PaddingPlan(refusal=refusal) if refusal else None)

    analysis = _NodeAnalysis(TokenSymbols(symbols), graph, placements, effects)
    try:
        layouts = _input_layouts(inputs, static, analysis.tokens)
        analysis.check_nodes()
    except UnpaddableError as error:
        return TokenInputs(count_dims, PaddingPlan(refusal=error.reason))
    placements.update(analysis.placements)
    for axis, nodes in analysis.attention.items():
        _mask_keys(nodes, sizes[axis][0], analysis, placements, effects)
    plan = PaddingPlan(symbols, calls=analysis.calls, trusts_an_op=analysis.trusts_an_op)
    fixed_axes = {*range(len(sizes))} - {*symbols.values()}
    return TokenInputs(count_dims, plan, layouts, mode, fixed_axes)


def _find_count_dims(
    inputs: Sequence[fx.Node], static: Collection[int], token_dims: Mapping[str | int, AxisDims]
) -> tuple[list[list[tuple[int, int]]], bool]:
    """Return each axis's token dims, as input position and dim, and whether `wrap` marked them.

    A wrong guess still gives right results, since all that follows from it is checked.
    """
    marked, named, guessed = [], [], []
    axis_count = len(next(iter(token_dims.values()), (0,)))
    for index, node in enumerate(inputs):
        value = value_of(node)
        if not isinstance(value, Tensor) or not value.dim() or (index in static and not token_dims):
            continue
        origin, real = _torch.origin_of(node)
        names = [n for n in re.findall(r"\['(\w+)'\]", origin) if n in token_dims]
        symbolic = [dim for dim, size in enumerate(value.shape) if symbols_in(size)]
        if hasattr(real, TOKEN_DIM):
            rank, dims = getattr(real, TOKEN_DIM)
            marked.append((rank, index, dims))
        elif names:
            dims = tuple(dim and dim % value.dim() for dim in token_dims[names[0]])
            named.append(([*token_dims].index(names[0]), index, dims))
        elif index not in static and not origin.startswith("G["):
            dims = symbolic[:axis_count] if token_dims else [0]
            if len(dims) == axis_count:
                guessed.append((dims[0] not in symbolic, index, dims))
    found = sorted(marked or named or guessed)

    def count_dims(axis: int) -> list[tuple[int, int]]:
        candidates = [(index, dims[axis]) for _, index, dims in found if dims[axis] is not None]
        sizes = [value_of(inputs[index]).shape[dim] for index, dim in candidates]
        kinds = [(hint_of(size), bool(symbols_in(size))) for size in sizes]
        return [each for each, kind in zip(candidates, kinds, strict=True) if kind == kinds[0]]

    return [*map(count_dims, range(axis_count))], bool(marked)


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


class _NodeAnalysis(PaddingAnalysis):
    """The padding analysis of FX nodes. It changes nothing but their meta."""

    def __init__(
        self,
        tokens: TokenSymbols,
        graph: fx.Graph,
        placements: Mapping[fx.Node, NodePlacement],
        effects: Mapping[fx.Node, Effects],
    ) -> None:
        super().__init__(tokens)
        self._graph, self._effects = graph, effects
        self.placements = dict(placements)
        """The placements, with the cuts that padding needs."""
        self.attention: dict[int, list[fx.Node]] = {}
        """The attention calls that must mask their padding keys, by the axis of the keys."""
        self._copied_views: dict[int, str | None] = {}
        """The storages of the views that have become cuts, each with the view's line."""

    def blamed_line(self) -> str | None:
        return source_of_node(self._node)

    def check_nodes(self) -> None:
        """Raise UnpaddableError if a node does something that no cut can keep right."""
        # The views that only the caller gets are taken from real rows.
        for_caller = {self._graph.output_node()}
        for node in reversed(list(calls(self._graph))):
            if self.placements[node].role is Role.DERIVED and for_caller.issuperset(node.users):
                for_caller.add(node)
        for node in calls(self._graph):
            self._node = node
            try:
                if node not in for_caller:
                    self._check_node(node)
            except UnpaddableError as error:
                raise error.at(self.blamed_line()) from None

    def _check_node(self, node: fx.Node) -> None:
        placement, effect, value = self.placements[node], self._effects[node], value_of(node)
        for storage in effect.writes & self._copied_views.keys():
            raise UnpaddableError(WRITTEN_VIEW, source=self._copied_views[storage])
        if whole := unpacked_from(node):
            placement = replace(placement, role=self.placements[whole].role)
        elif reason := self._why_cut(node):
            placement = replace(placement, role=Role.EAGER, reason=reason)
            if not effect.writes:
                self.check_copied_views(value, input_values(node))
                views = storage_ids(value) & storage_ids(input_values(node))
                self._copied_views |= dict.fromkeys(views, reason.source)
        self.placements[node] = placement

        results = [value] if isinstance(value, torch.Size) else leaves(value)
        is_eager = placement.role is Role.EAGER
        if is_eager and self.tokens.are_in([x for x in results if not isinstance(x, Tensor)]):
            raise UnpaddableError("the op returns a size.", "read it from a tensor's shape.")
        dims = [None if placement.is_loose else self.tokens.padded_dims(x) for x in results]
        node.meta["padded_dims"] = dims
        if is_eager and not whole:
            returned = storage_ids(value) if placement.split_at else set()
            loose = {id(value_of(x)) for x in node.all_input_nodes if self.placements[x].is_loose}
            arguments = flat_arguments(*argument_values(node))
            # The graph has replaced the result of an in-place op by its argument.
            keeps_nothing = placement.split_at is None and not node.users
            node.meta["padding"] = self.plan_call(
                arguments, effect.writes | returned, dims, loose=loose, keeps_nothing=keeps_nothing
            )

    def _why_cut(self, node: fx.Node) -> Reason | None:
        """Return why a node that is not eager yet must get real rows, or None."""
        placement, values = self.placements[node], [input_values(node), value_of(node)]
        if placement.split_at is not None or not self.tokens.are_in(values):
            return None
        if placement.role is Role.EAGER and not isinstance(node.target, _torch.HigherOrderOperator):
            return None
        if (axis := axis_of_keys(self.tokens, node.target, *argument_values(node))) is not None:
            self.attention.setdefault(axis, []).append(node)
            self.taint(value_of(node))
        elif not tensors_in(values):
            if self._effects[node].launches:
                self.cut("the op uses the token count as a number.")
        elif placement.is_loose and placement.role is Role.DERIVED:
            self.cut("it takes a view that has no fixed shape.")
        else:
            try:
                result = run_on_fakes(node, self.intercept_ops(), composites=True)
            except UnsplittableError as error:
                raise self.problem or UnpaddableError(error.reason.cause) from None
            if self.problem is not None:
                raise self.problem
            self.copy_marks(result, value_of(node))
        return self.take_cut()


def _mask_keys(
    attention: Sequence[fx.Node],
    count: torch.SymInt,
    analysis: PaddingAnalysis,
    placements: dict[fx.Node, NodePlacement],
    effects: dict[fx.Node, Effects],
) -> None:
    """Have these attention calls leave out the keys past the real `count`."""
    first, like = attention[0], value_of(attention[0])
    size = next(
        node
        for node in first.graph.find_nodes(op="placeholder")
        if isinstance(value_of(node), torch.SymInt) and value_of(node).node.expr == count.node.expr
    )
    with _torch.fake_execution(like.fake_mode):
        value = empty_length(like.device)
    start = next(calls(first.graph))
    length = add_before(start, first, empty_length, (like.device,), value)
    placements[length], effects[length] = NodePlacement(Role.SETUP), Effects()
    fill = add_before(start, first, set_length, (length, size), None)
    fill.meta["padding"] = analysis.plan_call([value, count], set(), [None])
    reason = Reason(_COUNTS_KEYS, "", source_of_node(first))  # Nothing needs fixing.
    placements[fill] = NodePlacement(Role.EAGER, reason=reason)
    effects[fill] = Effects(launches=True, writes=storage_ids(value), pure=False)
    for node in attention:
        node.target = attention_over_real_keys
        node.args = (length, memory_order(value_of(node)), *node.args)
