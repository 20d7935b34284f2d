"""Find candidate matches of an epilogue. This goes by the names of calls, and proves nothing.

An *adaptor* is a call that only reshapes, copies or casts a tensor. The search looks through
adaptors in both the epilogue and the model. It also ignores constants, and the order of arguments.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from graphsplit.passes import Rewriting, usual_name
from graphsplit_passes.shapes import leaves, tensors_in

_CASTS = {"bfloat16", "double", "float", "half", "to", "to_copy", "type", "type_as"}
_ADAPTORS = _CASTS | {"alias", "broadcast_to", "clone", "contiguous", "detach", "expand"}
_ADAPTORS |= {"flatten", "ravel", "reshape", "reshape_as", "squeeze", "unflatten", "unsafe_view"}
_ADAPTORS |= {"expand_as", "unsqueeze", "view", "view_as", "dropout"}
_SIZES = {"device", "dim", "dtype", "ndim", "numel", "shape", "size"}
# The number of an operand's adaptors that are tried.
_MAX_ADAPTORS = 4

_Pairs = dict[fx.Node, Any]
"""A map from the epilogue's nodes to the model's nodes. An operand may also map to a number."""


@dataclass(frozen=True)
class Candidate:
    """A place where the model makes calls with the same names as the epilogue's."""

    calls: frozenset[fx.Node]
    """The model's nodes for the epilogue's calls, other than adaptors."""
    operands: Sequence[Sequence[Any]]
    """The possible values of each operand, the likeliest first."""
    results: Sequence[Sequence[fx.Node]]
    """The possible nodes of each result: one that is not an adaptor, then its adaptors."""


class GraphWalker:
    """Follows tensors through adaptors, in the graph of the epilogue or of the model."""

    def __init__(self, holds_tensors: Callable[[fx.Node], bool]) -> None:
        self._holds_tensors = holds_tensors

    def inputs(self, node: fx.Node) -> list[Any]:
        """Return the arguments that are tensors, or could be an operand."""
        return [
            argument
            for argument in leaves((node.args, node.kwargs))
            if isinstance(argument, int | float | fx.Node)
        ]

    def tensors(self, node: fx.Node) -> list[fx.Node]:
        return [x for x in self.inputs(node) if isinstance(x, fx.Node) and self._holds_tensors(x)]

    def adapted(self, node: Any) -> fx.Node | None:
        """Return the input of `node` if it is an adaptor, and otherwise None."""
        if not isinstance(node, fx.Node):
            return None
        name, tensors = usual_name(node), self.tensors(node)
        is_adaptor = name in _ADAPTORS or (name == "getitem" and len(tensors) == 1)
        return tensors[0] if is_adaptor and tensors else None

    def chain(self, node: Any) -> list[Any]:
        """Return `node`, then the input of each adaptor in turn, back to their origin."""
        return [node] if (adapted := self.adapted(node)) is None else [node, *self.chain(adapted)]

    def origin(self, node: Any) -> Any:
        return self.chain(node)[-1]

    def adaptations(self, node: fx.Node) -> list[fx.Node]:
        """Return `node`, and every node that adaptors make from it."""
        users = [user for user in node.users if self.adapted(user) is node]
        return [node, *(found for user in users for found in self.adaptations(user))]


def _is_tensor(node: fx.Node) -> bool:
    """Whether an epilogue's node holds a tensor rather than a size.

    The outline has no shapes, so this is told from the calls that made the value.
    """
    if node.op == "placeholder":
        return True
    inputs = node.all_input_nodes
    is_arithmetic = getattr(node.target, "__module__", None) == "_operator"
    return usual_name(node) not in _SIZES and (any(map(_is_tensor, inputs)) or not is_arithmetic)


def model_walker(rewriting: Rewriting) -> GraphWalker:
    return GraphWalker(lambda x: bool(tensors_in(rewriting.value(x))))


class CandidateFinder:
    """Matches an epilogue's outline, the pattern, against the nodes around a call."""

    def __init__(self, outline: fx.Graph, model: GraphWalker) -> None:
        self._pattern, self._model = GraphWalker(_is_tensor), model
        self._result, *self._operands = outline.find_nodes(op="placeholder")
        self._outputs = self._origins(outline.output_node())
        self._result_path: list[fx.Node] = []
        """The calls that depend on the op's result, other than adaptors."""
        for node in outline.nodes:
            is_call = usual_name(node) and _is_tensor(node) and not self._pattern.adapted(node)
            if is_call and {self._result, *self._result_path} & {*self._origins(node)}:
                self._result_path.append(node)

    def candidates(self, call: fx.Node) -> Iterator[Candidate]:
        for pairs in self._extended({self._result: call}, self._result_path):
            origins = [pairs.get(output) for output in self._outputs]
            if None in origins or not pairs.keys() >= {*self._operands}:
                continue
            yield Candidate(
                frozenset(
                    target for pattern, target in pairs.items() if pattern.op != "placeholder"
                ),
                [self._choices(operand, pairs[operand]) for operand in self._operands],
                [self._model.adaptations(origin) for origin in origins if origin],
            )

    def _origins(self, pattern: fx.Node) -> list[fx.Node]:
        return [*map(self._pattern.origin, self._pattern.tensors(pattern))]

    def _choices(self, operand: fx.Node, found: Any) -> list[Any]:
        """Return the nodes that could be this operand, the likeliest first.

        As a rule, the model has as many adaptors as the epilogue.
        """
        chain, depth = self._model.chain(found), len(self._pattern.adaptations(operand)) - 1
        return [
            chain[i]
            for i in sorted(range(len(chain)), key=lambda i: abs(i - depth))[:_MAX_ADAPTORS]
        ]

    def _extended(self, pairs: _Pairs, path: Sequence[fx.Node]) -> Iterator[_Pairs]:
        """Extend `pairs` forward from the op's result, along the calls in `path`."""
        if not path:
            yield pairs
            return
        earlier = next(x for x in self._origins(path[0]) if x in (self._result, *self._result_path))
        sources = self._model.adaptations(pairs[earlier])
        for user in dict.fromkeys(user for source in sources for user in source.users):
            if user not in sources:
                for more in self._paired(path[0], user, pairs):
                    yield from self._extended(more, path[1:])

    def _paired(self, pattern: fx.Node, target: Any, pairs: _Pairs) -> Iterator[_Pairs]:
        """Extend `pairs` backward from one call, through its inputs."""
        pattern, origin = self._pattern.origin(pattern), self._model.origin(target)
        if pattern in pairs:
            if self._model.origin(pairs[pattern]) == origin:
                yield pairs
        elif pattern.op == "placeholder":
            yield pairs | {pattern: target}
        elif isinstance(origin, fx.Node) and usual_name(origin) == usual_name(pattern):
            inputs = self._pattern.tensors(pattern)
            for order in itertools.permutations(self._model.inputs(origin), len(inputs)):
                yield from self._all_paired(inputs, order, pairs | {pattern: origin})

    def _all_paired(
        self, pattern: Sequence[fx.Node], target: Sequence[Any], pairs: _Pairs
    ) -> Iterator[_Pairs]:
        if not pattern:
            yield pairs
            return
        for more in self._paired(pattern[0], target[0], pairs):
            yield from self._all_paired(pattern[1:], target[1:], more)
