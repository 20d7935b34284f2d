"""Propose where an epilogue may follow a call. This goes by names alone, and proves nothing.

*Adaptors*, such as reshapes and casts, are looked through on both sides. So are constants, and the
order of arguments.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from graphsplit.passes import Rewriting, usual_name
from graphsplit_passes.epilogues.values import leaves, tensors_in

_CASTS = {"bfloat16", "double", "float", "half", "to", "to_copy", "type", "type_as"}
_ADAPTORS = _CASTS | {"alias", "broadcast_to", "clone", "contiguous", "detach", "expand"}
_ADAPTORS |= {"flatten", "ravel", "reshape", "reshape_as", "squeeze", "unflatten", "unsafe_view"}
_ADAPTORS |= {"expand_as", "unsqueeze", "view", "view_as", "dropout"}
_SIZES = {"device", "dim", "dtype", "ndim", "numel", "shape", "size"}
# How many adaptors of an operand are tried.
_REACH = 4

_Pairs = dict[fx.Node, Any]
"""From the epilogue's nodes to the model's nodes, or for an operand that is a number, to that."""


@dataclass(frozen=True)
class Proposal:
    calls: frozenset[fx.Node]
    """The model's nodes for the epilogue's calls, other than adaptors."""
    operands: Sequence[Sequence[Any]]
    """For each, what it may be, the likeliest first."""
    results: Sequence[Sequence[fx.Node]]
    """Likewise. The first of each is no adaptor, and the others are adaptors of it."""


class Side:
    """The calls of the epilogue, or of the model."""

    def __init__(self, holds_tensors: Callable[[fx.Node], bool]) -> None:
        self._holds_tensors = holds_tensors

    def inputs(self, node: fx.Node) -> list[Any]:
        """The arguments that are tensors, or could be an operand."""
        return [
            argument
            for argument in leaves((node.args, node.kwargs))
            if isinstance(argument, int | float | fx.Node)
        ]

    def tensors(self, node: fx.Node) -> list[fx.Node]:
        return [x for x in self.inputs(node) if isinstance(x, fx.Node) and self._holds_tensors(x)]

    def adapted(self, node: Any) -> fx.Node | None:
        """What `node` is an adaptor of."""
        if not isinstance(node, fx.Node):
            return None
        name, tensors = usual_name(node), self.tensors(node)
        is_adaptor = name in _ADAPTORS or (name == "getitem" and len(tensors) == 1)
        return tensors[0] if is_adaptor and tensors else None

    def chain(self, node: Any) -> list[Any]:
        """From `node` back through all adaptors."""
        return [node] if (adapted := self.adapted(node)) is None else [node, *self.chain(adapted)]

    def origin(self, node: Any) -> Any:
        return self.chain(node)[-1]

    def adaptations(self, node: fx.Node) -> list[fx.Node]:
        """`node`, and all that adaptors make of it."""
        users = [user for user in node.users if self.adapted(user) is node]
        return [node, *(found for user in users for found in self.adaptations(user))]


def _is_no_size(node: fx.Node) -> bool:
    """Without shapes, this can only be told from how the epilogue got the value."""
    if node.op == "placeholder":
        return True
    inputs = node.all_input_nodes
    is_arithmetic = getattr(node.target, "__module__", None) == "_operator"
    return usual_name(node) not in _SIZES and (any(map(_is_no_size, inputs)) or not is_arithmetic)


def model_side(rewriting: Rewriting) -> Side:
    return Side(lambda x: bool(tensors_in(rewriting.value(x))))


class Finder:
    def __init__(self, outline: fx.Graph, model: Side) -> None:
        self._ours, self._model = Side(_is_no_size), model
        self._result, *self._operands = outline.find_nodes(op="placeholder")
        self._outputs = self._origins(outline.output_node())
        self._spine: list[fx.Node] = []
        """The calls that depend on the op's result, other than adaptors."""
        for node in outline.nodes:
            is_call = usual_name(node) and _is_no_size(node) and not self._ours.adapted(node)
            if is_call and {self._result, *self._spine} & {*self._origins(node)}:
                self._spine.append(node)

    def proposals(self, call: fx.Node) -> Iterator[Proposal]:
        for pairs in self._extended({self._result: call}, self._spine):
            origins = [pairs.get(output) for output in self._outputs]
            if None in origins or not pairs.keys() >= {*self._operands}:
                continue
            yield Proposal(
                frozenset(theirs for ours, theirs in pairs.items() if ours.op != "placeholder"),
                [self._choices(operand, pairs[operand]) for operand in self._operands],
                [self._model.adaptations(origin) for origin in origins if origin],
            )

    def _origins(self, ours: fx.Node) -> list[fx.Node]:
        return [*map(self._ours.origin, self._ours.tensors(ours))]

    def _choices(self, operand: fx.Node, found: Any) -> list[Any]:
        """As a rule, the model has the same adaptors as the epilogue."""
        chain, depth = self._model.chain(found), len(self._ours.adaptations(operand)) - 1
        return [chain[i] for i in sorted(range(len(chain)), key=lambda i: abs(i - depth))[:_REACH]]

    def _extended(self, pairs: _Pairs, spine: Sequence[fx.Node]) -> Iterator[_Pairs]:
        """Go forward along the spine."""
        if not spine:
            yield pairs
            return
        earlier = next(x for x in self._origins(spine[0]) if x in (self._result, *self._spine))
        sources = self._model.adaptations(pairs[earlier])
        for user in dict.fromkeys(user for source in sources for user in source.users):
            if user not in sources:
                for more in self._paired(spine[0], user, pairs):
                    yield from self._extended(more, spine[1:])

    def _paired(self, ours: fx.Node, theirs: Any, pairs: _Pairs) -> Iterator[_Pairs]:
        """Go backward from one call."""
        ours, origin = self._ours.origin(ours), self._model.origin(theirs)
        if ours in pairs:
            if self._model.origin(pairs[ours]) == origin:
                yield pairs
        elif ours.op == "placeholder":
            yield pairs | {ours: theirs}
        elif isinstance(origin, fx.Node) and usual_name(origin) == usual_name(ours):
            inputs = self._ours.tensors(ours)
            for order in itertools.permutations(self._model.inputs(origin), len(inputs)):
                yield from self._all_paired(inputs, order, pairs | {ours: origin})

    def _all_paired(
        self, ours: Sequence[fx.Node], theirs: Sequence[Any], pairs: _Pairs
    ) -> Iterator[_Pairs]:
        if not ours:
            yield pairs
            return
        for more in self._paired(ours[0], theirs[0], pairs):
            yield from self._all_paired(ours[1:], theirs[1:], more)
